"""The peer with no dialect, which stands for no broker in particular."""

import itertools
import re
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from moonlink.stomp import wire
from moonlink.testing._peer import Connection
from moonlink.testing._stomp_peer.queues import Consumer, Message, Queue
from moonlink.testing._stomp_peer.session import Broker, Refusal, Session, Step, unsupported

_SET_BY_THE_BROKER = frozenset(
    ("destination", "subscription", "message-id", "ack", "redelivered", "receipt", "transaction")
)
_UNSUPPORTED_HEADERS = {
    "selector": "selectors",
    "durable": "durable subscriptions",
    "activemq.subscriptionName": "durable subscriptions",
}


class Plain(Broker):
    """Each destination is a topic. A ``/queue/`` has one queue, which stays."""

    def __init__(self) -> None:
        super().__init__()
        self._front = itertools.count(-1, -1)

    def session(self, connection: Connection) -> Session:
        return _Session(self, connection)

    def queue_for(self, destination: str) -> Queue:
        if destination.startswith("/queue/") and destination in self.topics:
            return self.topics.queues_of(destination)[0]
        return self.topics.bind(destination, Queue())

    def route(self, message: Message) -> None:
        if message.destination.startswith("/queue/"):
            self.queue_for(message.destination)
        self.topics.publish(message.destination, message)

    def _forget_what_is_in_memory(self) -> None:
        for queue in self.topics.queues:
            queue.restart()

    def requeue(self, queue: Queue, messages: Iterable[Message]) -> None:
        latest_first = reversed(list(messages))
        queue.put_back(replace(each.returned(), place=next(self._front)) for each in latest_first)


class _Session(Session):
    server = "moonlink-peer/1"

    def __init__(self, broker: Plain, connection: Connection) -> None:
        super().__init__(broker, connection)
        self._broker = broker

    def _carry_out(self, frame: wire.Frame, step: Step) -> None:
        step()
        self._confirm(frame)

    def _resolve(self, destination: str) -> str:
        return destination.replace("/temp-queue/", f"/reply-queue/{self._number}/", 1)

    def _destination_of(self, frame: wire.Frame) -> str:
        destination = self._resolve(super()._destination_of(frame))
        if not destination.startswith(("/queue/", "/topic/", "/reply-queue/")):
            raise unsupported(f"{destination!r}, only /queue/, /topic/ and /temp-queue/")
        return destination

    def _check_send(self, frame: wire.Frame) -> Step:
        headers = [
            (name, self._resolve(value) if name == "reply-to" else value)
            for name, value in frame.headers.items()
            if name not in _SET_BY_THE_BROKER
        ]
        destination = self._destination_of(frame)
        if destination.startswith("/reply-queue/") and destination not in self._broker.topics:
            raise Refusal(f"the destination {destination} does not exist")  # As on ActiveMQ.
        message = Message(next(self._broker.numbers), destination, headers, frame.body)
        return partial(self._broker.route, message)

    def _check_settlement(self, frame: wire.Frame, name: str) -> Step:
        consumer = self._holder_of(frame, name)
        requeue = frame.command == "NACK" and frame.headers.get("requeue") != "false"

        def settle() -> None:
            messages = consumer.release(consumer.covered_by(name))
            self._broker.requeue(consumer.queue, messages if requeue else ())

        return settle

    def _new_consumer(self, frame: wire.Frame, id: str, destination: str, mode: str) -> Consumer:
        prefetch = frame.headers.get("prefetch-count", "1000")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", prefetch):
            raise Refusal("prefetch-count must be a positive number")
        if re.search(r"[*>#]", destination):
            raise unsupported("wildcards")
        for header, feature in _UNSUPPORTED_HEADERS.items():
            if frame.headers.get(header, "false") != "false":
                raise unsupported(feature)
        queue = self._broker.queue_for(destination)
        consumer = Consumer(id, destination, mode, queue, int(prefetch), self._deliver)
        consumer.is_exclusive = frame.headers.get("activemq.exclusive") == "true"
        return consumer

    def _deliver(self, consumer: Consumer, message: Message) -> None:
        name = id = str(message.number)
        if consumer.mode != "auto":
            # Under 1.2 the two names differ, as on ActiveMQ, which shows up a mix-up.
            if self._version == "1.2":
                name = f"ack-{next(self._broker.numbers)}"
            consumer.hold(name, message)
        headers = self._envelope(consumer, message, id, name)
        if message.returns:
            headers.append(("redelivered", "true"))
        self._send("MESSAGE", headers + message.headers, message.body)

    def _let_go(self, consumer: Consumer, *, is_closing: bool) -> None:
        self._broker.requeue(consumer.queue, consumer.release_all())
        if not consumer.destination.startswith("/queue/"):
            self._broker.topics.delete(consumer.queue)
