"""The target for what reaches a JetStream reader's inbox: ack subjects and statuses."""

from types import SimpleNamespace

from moonlink.nats import ConsumerInfo, JetStreamError
from moonlink.nats._jetstream.allowance import Allowance
from moonlink.nats._jetstream.catching_up import CatchUp
from moonlink.nats._jetstream.in_order import OrderedPuller, OrderedPusher
from moonlink.nats._jetstream.mapping import load
from moonlink.nats._jetstream.pulling import Puller
from moonlink.nats._jetstream.pushing import NamedPusher
from moonlink.nats._jetstream.source import Pull

from .jetstream import ANSWER
from .properties import only, parts, target, text_of
from .wires import nats_message

CONSUMER = load(ANSWER, ConsumerInfo)


@target(
    *("|", "$JS.ACK.", "$JS.ACK.S.c.1.1.1.", "$JS.ACK._.h.S.c.2.1.1.", "0.0", ".", "1", "9" * 30),
    *("|100 ", "|404 ", "|409 ", "|423 ", "Consumer Deleted", "Exceeds MaxBytes", "²", "-"),
    *("\r\nNats-Pending-Messages: ", "\r\nNats-Last-Stream: ", "\r\nNats-Last-Consumer: 0"),
    *("\r\nNats-Consumer-Stalled: ", "|408 \r\nNats-Pending-Messages: "),
)
def deliveries(data):
    reply, status = parts(data, 2)
    message = nats_message(b"NATS/1.0 %b\r\n\r\n" % status, reply=text_of(reply) or None)
    api = SimpleNamespace(nc=None, allowance=Allowance(), has_one_reply=False)
    for kind in Puller, NamedPusher, OrderedPuller, OrderedPusher:
        source = kind(api, CONSUMER, max_messages=9, max_bytes=2**20, heartbeat=1)
        source.catch_up = CatchUp()
        source.pull = Pull(patience=1, inbox=message.subject, batch=9, owed=9)
        # This runs in the client's reader, which any error would end.
        source.absorb(message)
        source.absorb(message)
        while source.messages:
            taken = source.take()
            repr(taken)
            with only(JetStreamError):
                assert taken.metadata.timestamp.tzinfo
