"""moonlink's own ``consume`` and ``ack``, which show what a worker costs."""

from . import moonlink_nats


class Contestant(moonlink_nats.Contestant):
    jetstream_worker = jetstream_batch_worker = moonlink_nats.Contestant.jetstream_consume
