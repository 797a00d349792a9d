"""The target for what reaches a JetStream reader's inbox: ack subjects and statuses."""

from collections import deque
from functools import partial
from itertools import product
from types import SimpleNamespace

from moonlink.nats import ConsumerConfig, ConsumerInfo, JetStreamError
from moonlink.nats._jetstream.consumer import AnyOrder
from moonlink.nats._jetstream.inbox import ConsumerInbox, Request
from moonlink.nats._jetstream.mapping import load
from moonlink.nats._jetstream.ordered import StrictOrder
from moonlink.nats._jetstream.prefetch import FixedPrefetch, PullByteBudget
from moonlink.nats._jetstream.reader import Reader
from moonlink.nats._jetstream.sources import Puller, Pusher

from .jetstream import ANSWER
from .properties import only, parts, target, text_of
from .wires import nats_message

CONSUMER = load(ANSWER, ConsumerInfo)
CONNECTION = SimpleNamespace(thread_guard=SimpleNamespace(now=float), pacer=None, tracker=None)
SOURCES = Puller, partial(Pusher, is_own=False)
ORDERS = (
    partial(AnyOrder, stranded=deque()),
    partial(StrictOrder, stream="S", config=ConsumerConfig()),
)


@target(
    *("|", "$JS.ACK.", "$JS.ACK.S.c.1.1.1.", "$JS.ACK._.h.S.c.2.1.1.", "0.0", ".", "1", "9" * 30),
    *("|100 ", "|404 ", "|409 ", "|423 ", "Consumer Deleted", "Exceeds MaxBytes", "²", "-"),
    *("\r\nNats-Pending-Messages: ", "\r\nNats-Last-Stream: ", "\r\nNats-Last-Consumer: 0"),
    *("\r\nNats-Consumer-Stalled: ", "|408 \r\nNats-Pending-Messages: "),
)
def deliveries(data):
    reply, status = parts(data, 2)
    message = nats_message(b"NATS/1.0 %b\r\n\r\n" % status, reply=text_of(reply) or None)
    api = SimpleNamespace(
        connection=CONNECTION, sender=None, pull_budget=PullByteBudget(), has_one_reply=False
    )
    for source, order in product(SOURCES, ORDERS):
        inbox = ConsumerInbox(api, max_messages=9, max_bytes=2**20, heartbeat=1)
        inbox.info = CONSUMER
        Reader("c", inbox, source(inbox), FixedPrefetch(9), order(inbox))
        inbox.open_request(Request(silence_limit=1, reply=message.subject, batch=9, owed=9))
        # This runs in the client's reader, which any error would end.
        inbox.absorb(message)
        inbox.absorb(message)
        for taken in inbox.pop_all():
            repr(taken)
            with only(JetStreamError):
                assert taken.metadata.timestamp.tzinfo
