"""A STOMP broker inside the test's own process."""

import itertools
import re
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from moonlink._common.errors import ProtocolError
from moonlink.stomp import wire
from moonlink.testing._peer import DEFAULT_BUFFER_SIZE, Connection, Peer

_SET_BY_THE_BROKER = frozenset(
    ("destination", "subscription", "message-id", "ack", "redelivered", "receipt", "transaction")
)
_UNSUPPORTED_HEADERS = {
    "selector": "selectors",
    "durable": "durable subscriptions",
    "activemq.subscriptionName": "durable subscriptions",
}


class _Refusal(Exception):
    """Becomes an ERROR frame, after which the connection stays open."""


def _unsupported(feature: str) -> _Refusal:
    return _Refusal(f"stomp_peer() does not support {feature}: test against a real broker")


def _required(frame: wire.Frame, name: str) -> str:
    if not (value := frame.headers.get(name)):
        raise _Refusal(f"{frame.command} needs a {name} header")
    return value


@dataclass(frozen=True)
class _Message:
    number: int
    destination: str
    headers: list[tuple[str, str]]
    body: bytes
    redelivered: bool = False


@dataclass(eq=False)
class _Queue:
    waiting: deque[_Message] = field(default_factory=deque)
    consumers: deque["_Consumer"] = field(default_factory=deque)

    def put(self, message: _Message) -> None:
        self.waiting.append(message)
        self.dispatch()

    def put_back(self, messages: list[_Message]) -> None:
        self.waiting.extendleft(replace(each, redelivered=True) for each in reversed(messages))

    def dispatch(self) -> None:
        passed_over = 0
        while self.waiting and passed_over < len(self.consumers):
            consumer = self.consumers[0]
            self.consumers.rotate(-1)
            if len(consumer.unacknowledged) < consumer.prefetch:
                consumer.deliver(self.waiting.popleft())
                passed_over = 0
            else:
                passed_over += 1


@dataclass(eq=False)
class _Consumer:
    session: "_Session"
    id: str
    destination: str
    mode: str
    prefetch: int
    queue: _Queue
    unacknowledged: dict[str, _Message] = field(default_factory=dict)

    def deliver(self, message: _Message) -> None:
        headers = [
            ("subscription", self.id),
            ("destination", message.destination),
            ("message-id", str(message.number)),
        ]
        if self.mode != "auto":
            # Under 1.2 the two names differ, as on ActiveMQ, which shows up a mix-up.
            name = str(message.number)
            if self.session.version == "1.2":
                name = f"ack-{next(self.session.peer._numbers)}"
                headers.append(("ack", name))
            self.unacknowledged[name] = message
        if message.redelivered:
            headers.append(("redelivered", "true"))
        self.session.send("MESSAGE", headers + message.headers, message.body)

    def settle(self, name: str, requeue: bool) -> None:
        if name not in self.unacknowledged:
            return  # A transaction's ACK, for a message that has been settled or put back since.
        names = [name]
        if self.mode == "client":
            names[:0] = itertools.takewhile(name.__ne__, self.unacknowledged)
        messages = [self.unacknowledged.pop(each) for each in names]
        if requeue:
            self.queue.put_back(messages)
        self.queue.dispatch()


class _Session:
    """One client's connection."""

    def __init__(self, peer: "StompPeer", connection: Connection) -> None:
        self.peer = peer
        self.version: wire.Version = "1.2"
        self._connection = connection
        self._reply_prefix = f"/reply-queue/{next(peer._numbers)}/"
        self._consumers: dict[str, _Consumer] = {}
        self._transactions: dict[str, list[Callable[[], None]]] = {}

    def send(self, command: str, headers: list[tuple[str, str]], body: bytes = b"") -> None:
        # A publisher's header may hold what this consumer's version cannot carry.
        banned = "[\0\r]" if self.version == "1.1" else "\0"
        headers = [pair for pair in headers if pair[0] and not re.search(banned, "".join(pair))]
        self._connection.send(wire.encode(command, headers, body, version=self.version))

    async def run(self, nursery: trio.Nursery) -> None:
        decoder, connected = wire.Decoder(), False
        try:
            while data := await self._connection.receive():
                for frame in decoder.feed(data):
                    if connected:
                        self._answer(frame)
                    else:
                        self._greet(frame, nursery)
                        connected = True
                    if frame.command == "DISCONNECT":
                        return
        except ProtocolError as fault:
            self.send("ERROR", [("message", str(fault))])
        finally:
            consumers = list(self._consumers.values())
            # All leave first, so that no message is put back only to go to another of them.
            for consumer in consumers:
                consumer.queue.consumers.remove(consumer)
            for consumer in consumers:
                self._release(consumer)

    def _greet(self, frame: wire.Frame, nursery: trio.Nursery) -> None:
        if frame.command not in ("CONNECT", "STOMP"):
            raise ProtocolError(f"expected CONNECT, not {frame.command}")
        offered = frame.headers.get("accept-version", "1.0").split(",")
        if "1.2" not in offered:
            if "1.1" not in offered:
                raise ProtocolError(str(_unsupported("versions other than 1.2 and 1.1")))
            self.version = "1.1"
        offer = re.fullmatch(r"[0-9]+,([0-9]{1,12})", frame.headers.get("heart-beat", "0,0"))
        if offer is None:
            raise ProtocolError("heart-beat is not two numbers")
        heartbeat = ",".join(reversed(offer[0].split(",")))
        server = "moonlink-peer/1"
        self.send(
            "CONNECTED", [("version", self.version), ("server", server), ("heart-beat", heartbeat)]
        )
        if interval := int(offer[1]) / 1000:
            nursery.start_soon(self._beat, interval)

    async def _beat(self, interval: float) -> None:
        while True:
            await trio.sleep(interval / 2)
            self._connection.send(b"\n")

    def _answer(self, frame: wire.Frame) -> None:
        receipt = [("receipt-id", value) for value in frame.headers.get_all("receipt")[:1]]
        try:
            self._obey(frame)
        except _Refusal as refusal:
            self.send("ERROR", [("message", str(refusal)), *receipt])
        else:
            if receipt:
                self.send("RECEIPT", receipt)

    def _obey(self, frame: wire.Frame) -> None:
        match frame.command:
            case "SEND":
                self._now_or_at_commit(frame, partial(self.peer._route, self._message_of(frame)))
            case "ACK" | "NACK":
                self._now_or_at_commit(frame, self._settlement_of(frame))
            case "SUBSCRIBE":
                self._subscribe(frame)
            case "UNSUBSCRIBE":
                if (consumer := self._consumers.pop(_required(frame, "id"), None)) is None:
                    raise _Refusal("no such subscription")
                consumer.queue.consumers.remove(consumer)
                self._release(consumer)
            case "BEGIN":
                if (name := _required(frame, "transaction")) in self._transactions:
                    raise _Refusal(f"transaction {name} has already begun")
                self._transactions[name] = []
            case "COMMIT" | "ABORT":
                steps = self._steps_of(name := _required(frame, "transaction"))
                del self._transactions[name]
                for step in steps if frame.command == "COMMIT" else ():
                    step()
            case "DISCONNECT":
                pass
            case _:
                raise ProtocolError(f"a connected client may not send {frame.command}")

    def _steps_of(self, transaction: str) -> list[Callable[[], None]]:
        if transaction not in self._transactions:
            raise _Refusal(f"no such transaction: {transaction}")
        return self._transactions[transaction]

    def _now_or_at_commit(self, frame: wire.Frame, step: Callable[[], None]) -> None:
        if (transaction := frame.headers.get("transaction")) is None:
            step()
        else:
            self._steps_of(transaction).append(step)

    def _resolve(self, destination: str) -> str:
        return destination.replace("/temp-queue/", self._reply_prefix, 1)

    def _destination_of(self, frame: wire.Frame) -> str:
        destination = self._resolve(_required(frame, "destination"))
        if not destination.startswith(("/queue/", "/topic/", "/reply-queue/")):
            raise _unsupported(f"{destination!r}, only /queue/, /topic/ and /temp-queue/")
        return destination

    def _message_of(self, frame: wire.Frame) -> _Message:
        headers = [
            (name, self._resolve(value) if name == "reply-to" else value)
            for name, value in frame.headers.items()
            if name not in _SET_BY_THE_BROKER
        ]
        destination = self._destination_of(frame)
        if destination.startswith("/reply-queue/") and destination not in self.peer._queues:
            raise _Refusal(f"the destination {destination} does not exist")  # As on ActiveMQ.
        return _Message(next(self.peer._numbers), destination, headers, frame.body)

    def _settlement_of(self, frame: wire.Frame) -> Callable[[], None]:
        name = _required(frame, "id" if self.version == "1.2" else "message-id")
        requeue = frame.command == "NACK" and frame.headers.get("requeue") != "false"
        for consumer in self._consumers.values():
            named = frame.headers.get("subscription", consumer.id) == consumer.id
            if named and name in consumer.unacknowledged:
                return partial(consumer.settle, name, requeue)
        raise _Refusal(f"no message {name} awaits an acknowledgement")

    def _subscribe(self, frame: wire.Frame) -> None:
        name, destination = _required(frame, "id"), self._destination_of(frame)
        mode = frame.headers.get("ack", "auto")
        prefetch = frame.headers.get("prefetch-count", "1000")
        if name in self._consumers:
            raise _Refusal(f"subscription {name} already exists")
        if mode not in ("auto", "client", "client-individual"):
            raise _Refusal(f"no such ack mode: {mode}")
        if not re.fullmatch(r"[1-9][0-9]{0,8}", prefetch):
            raise _Refusal("prefetch-count must be a positive number")
        if re.search(r"[*>#]", destination):
            raise _unsupported("wildcards")
        for header, feature in _UNSUPPORTED_HEADERS.items():
            if frame.headers.get(header, "false") != "false":
                raise _unsupported(feature)
        queue = self.peer._attach(destination)
        consumer = _Consumer(self, name, destination, mode, int(prefetch), queue)
        self._consumers[name] = consumer
        queue.consumers.append(consumer)
        queue.dispatch()

    def _release(self, consumer: _Consumer) -> None:
        consumer.queue.put_back(list(consumer.unacknowledged.values()))
        consumer.unacknowledged.clear()
        consumer.queue.dispatch()
        self.peer._detach(consumer.destination, consumer.queue)


class StompPeer(Peer):
    """An in-process STOMP broker. See `stomp_peer`."""

    _scheme = "stomp"

    def __init__(self, *, buffer_size: int = DEFAULT_BUFFER_SIZE) -> None:
        super().__init__(buffer_size=buffer_size)
        self._numbers = itertools.count(1)
        # A /queue/ has one queue, which stays. Any other has one for each live subscription.
        self._queues: dict[str, list[_Queue]] = {}

    async def _serve(self, connection: Connection) -> None:
        async with trio.open_nursery() as nursery:
            await _Session(self, connection).run(nursery)
            nursery.cancel_scope.cancel()

    def _attach(self, destination: str) -> _Queue:
        queues = self._queues.setdefault(destination, [])
        if not (queues and destination.startswith("/queue/")):
            queues.append(_Queue())
        return queues[-1]

    def _detach(self, destination: str, queue: _Queue) -> None:
        if not destination.startswith("/queue/"):
            self._queues[destination].remove(queue)
            if not self._queues[destination]:
                del self._queues[destination]

    def _route(self, message: _Message) -> None:
        if message.destination.startswith("/queue/"):
            self._attach(message.destination)
        for queue in self._queues.get(message.destination, ()):
            queue.put(message)


@asynccontextmanager
async def stomp_peer(*, buffer_size: int = DEFAULT_BUFFER_SIZE) -> AsyncIterator[StompPeer]:
    """Run a STOMP 1.2 and 1.1 broker in this process, for the length of the block.

    Connect to ``peer.url``, or pass ``dial=peer.dial`` to use no socket and run under
    `trio.testing.MockClock`.

    It has ``/queue/``, ``/topic/`` and ``/temp-queue/`` destinations, all three ack modes,
    prefetch, redelivery, receipts, transactions and heart-beats. It lets any login in, never drops
    a silent client, and keeps nothing after the block. Selectors, wildcards, durable subscriptions
    and other kinds of destination get an ERROR that says so. Like RabbitMQ it requeues on a NACK,
    and like ActiveMQ it refuses a reply to a requester that has gone.

    Leaving the block, also by cancellation, drops every connection.

    Args:
        buffer_size: How many bytes a dialled connection holds before its writer blocks.
    """
    async with StompPeer(buffer_size=buffer_size)._running() as peer:
        yield peer
