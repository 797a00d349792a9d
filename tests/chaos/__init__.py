"""Random faults under load, with every outcome checked against a witness at the broker.

``python -m tests.chaos`` is the long run, and test_chaos.py the quick one. A seed fixes the faults
and each task's choices. It cannot fix the timing of real sockets.
"""
