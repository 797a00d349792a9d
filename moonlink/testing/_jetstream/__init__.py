"""The JetStream of `nats_peer`: a model of one nats-server 2.15, in memory and on trio's clock.

It shares no code with the client, so that a mistake there is not mirrored here. Times are integer
nanoseconds, as on the wire. Where it looks odd it follows the server, to which tests compare it.
"""
