"""Random faults under load, with every outcome checked against a witness at the broker.

``python -m tools.chaos`` is the long run, and the tests here are quick ones. A seed fixes the
faults and each task's choices. It cannot fix the timing of real sockets.
"""
