"""What every broker does with a connection. Each overrides where it differs.

A frame is first checked, which yields its step. The step is taken at once, or at a COMMIT.
"""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

import trio

from moonlink._common.errors import ProtocolError
from moonlink.stomp import wire
from moonlink.testing._peer import Connection
from moonlink.testing._stomp_peer.queues import Consumer, Message, Pairs, Topics
from moonlink.testing._stomp_peer.selectors import parse_selector
from moonlink.testing._stomp_peer.timers import Timers

Step = Callable[[], None]


def nothing() -> None:
    """The step of a frame that leaves nothing to do."""


class Refusal(Exception):
    """Becomes an ERROR frame."""

    def __init__(self, message: str, body: str = "", *, closes: bool = False) -> None:
        super().__init__(message)
        self.body = body
        self.closes = closes


class HangUp(Exception):
    """Ends the connection with no further word."""


def unsupported(feature: str) -> Refusal:
    return Refusal(f"stomp_peer() does not support {feature}: test against a real broker")


def refuse_unsupported(text: str, features: Mapping[str, str]) -> None:
    for pattern, feature in features.items():
        if re.fullmatch(pattern, text, re.DOTALL):
            raise unsupported(feature)


def integer(text: str) -> int | None:
    return int(text) if re.fullmatch(r"-?[0-9]{1,18}", text) else None


def first_values(frame: wire.Frame) -> dict[str, str]:
    return {name: frame.headers[name] for name, _ in frame.headers.items()}


def receipt_id(frame: wire.Frame) -> Pairs:
    return [("receipt-id", value) for value in frame.headers.get_all("receipt")[:1]]


@dataclass(frozen=True, kw_only=True)
class Wording:
    """The ERROR for each of a client's mistakes: its ``message``, and after a newline its body."""

    no_header: str = "{command} needs a {name} header"
    no_message: str = "no message {name} awaits an acknowledgement"
    no_subscription: str = "no such subscription"
    no_transaction: str = "no such transaction: {name}"
    subscription_exists: str = "subscription {name} already exists"
    transaction_exists: str = "transaction {name} has already begun"


def mistake(wording: str, name: str, command: str = "") -> Refusal:
    message, _, body = wording.partition("\n")
    return Refusal(*(part.format(name=name, command=command) for part in (message, body)))


class Broker(ABC):
    """What outlasts a connection."""

    def __init__(self) -> None:
        self.numbers = itertools.count(1)
        self.timers = Timers()
        self.topics = Topics()
        self.sessions: list[Session] = []

    @abstractmethod
    def session(self, connection: Connection) -> "Session": ...

    def restart(self) -> None:
        # No message is to be put back by one session only to go to another.
        for session in self.sessions:
            session.stop_delivering()
        for session in list(self.sessions):
            session.close()
        self._forget_what_is_in_memory()

    @abstractmethod
    def _forget_what_is_in_memory(self) -> None: ...


class Session(ABC):
    """One client's connection."""

    server: ClassVar[str]
    wording: ClassVar[Wording] = Wording()
    shortest_heartbeat: ClassVar[int] = 0
    has_selectors: ClassVar[bool] = False
    unsupported_headers: ClassVar[Mapping[str, Mapping[str, str]]] = {}
    """By command: patterns for ``name:value``, and the feature that each asks for."""

    def __init__(self, broker: Broker, connection: Connection) -> None:
        self._number = next(broker.numbers)
        self._version: wire.Version = "1.2"
        self._connection = connection
        self._consumers: dict[str, Consumer] = {}
        self._transactions: dict[str, list[Step]] = {}
        self._life = trio.CancelScope()
        self._sessions = broker.sessions
        self._sessions.append(self)

    @abstractmethod
    def _check_send(self, frame: wire.Frame) -> Step: ...

    @abstractmethod
    def _check_settlement(self, frame: wire.Frame, name: str) -> Step:
        """An ACK or a NACK, of the message with that name."""

    @abstractmethod
    def _new_consumer(self, frame: wire.Frame, id: str, destination: str, mode: str) -> Consumer:
        """Make a consumer, and its queue if need be."""

    @abstractmethod
    def _let_go(self, consumer: Consumer, *, is_closing: bool) -> None:
        """Deal with the messages and the queue of a consumer that has left."""

    async def run(self, nursery: trio.Nursery) -> None:
        with self._life:
            await self._answer_frames(nursery)

    def stop_delivering(self) -> None:
        for consumer in self._consumers.values():
            consumer.window = 0

    def close(self) -> None:
        """Give up at once all that the connection holds, and take no more of its frames."""
        if self._is_open:
            self._life.cancel()
            self._sessions.remove(self)
            self._close()

    @property
    def _is_open(self) -> bool:
        return not self._life.cancel_called

    async def _answer_frames(self, nursery: trio.Nursery) -> None:
        decoder, connected = wire.Decoder(), False
        try:
            while (data := await self._connection.receive()) and self._is_open:
                for frame in decoder.feed(data):
                    if connected:
                        self._answer(frame)
                    else:
                        self._greet(frame, nursery)
                        connected = True
                    if frame.command == "DISCONNECT":
                        return
                self._caught_up()
        except ProtocolError as fault:
            self._send("ERROR", [("message", str(fault))])
        except HangUp:
            pass
        finally:
            self.close()

    def _send(self, command: str, headers: Pairs, body: bytes = b"", *, text: bool = False) -> int:
        """Send a frame, and return its size. One of text has no ``content-length``."""
        # A publisher's header may hold what this consumer's version cannot carry.
        banned = "[\0\r]" if self._version == "1.1" else "\0"
        headers = [pair for pair in headers if pair[0] and not re.search(banned, "".join(pair))]
        if text:
            data = wire.encode(command, headers, version=self._version)[:-1] + body + b"\0"
        else:
            data = wire.encode(command, headers, body, version=self._version)
        self._connection.send(data)
        return len(data)

    def _caught_up(self) -> None:  # noqa: B027
        """Every frame that has arrived has been dealt with."""

    def _close(self) -> None:
        # All leave first, so that no message is put back only to go to another of them.
        for consumer in self._consumers.values():
            consumer.queue.detach(consumer)
        for consumer in self._consumers.values():
            self._let_go(consumer, is_closing=True)

    def _greet(self, frame: wire.Frame, nursery: trio.Nursery) -> None:
        if frame.command not in ("CONNECT", "STOMP"):
            raise ProtocolError(f"expected CONNECT, not {frame.command}")
        offered = frame.headers.get("accept-version", "1.0").split(",")
        if "1.2" not in offered:
            if "1.1" not in offered:
                raise ProtocolError(str(unsupported("versions other than 1.2 and 1.1")))
            self._version = "1.1"
        offer = re.fullmatch(r"([0-9]+),([0-9]{1,12})", frame.headers.get("heart-beat", "0,0"))
        if offer is None:
            raise ProtocolError("heart-beat is not two numbers")
        self._admit(frame)
        ours, theirs = map(self._heartbeat_for, (offer[2], offer[1]))
        agreed = [("version", self._version), ("server", self.server)]
        self._send("CONNECTED", [*agreed, ("heart-beat", f"{ours},{theirs}")])
        if interval := int(ours) / 1000:
            nursery.start_soon(self._beat, interval)

    def _admit(self, frame: wire.Frame) -> None:  # noqa: B027
        """Take note of a CONNECT, or refuse it."""

    def _heartbeat_for(self, offer: str) -> str:
        is_too_short = 0 < (integer(offer) or 0) < self.shortest_heartbeat
        return str(self.shortest_heartbeat) if is_too_short else offer

    async def _beat(self, interval: float) -> None:
        while True:
            await trio.sleep(interval / 2)
            self._connection.send(b"\n")

    def _answer(self, frame: wire.Frame) -> None:
        try:
            if features := self.unsupported_headers.get(frame.command):
                for name, value in frame.headers.items():
                    refuse_unsupported(f"{name}:{value}", features)
            self._carry_out(frame, self._check(frame))
        except Refusal as refusal:
            self._refuse(frame, refusal)
            if refusal.closes:
                raise HangUp from None

    def _carry_out(self, frame: wire.Frame, step: Step) -> None:
        self._confirm(frame)
        step()

    def _confirm(self, frame: wire.Frame) -> None:
        if receipt := receipt_id(frame):
            self._send("RECEIPT", receipt)

    def _refuse(self, frame: wire.Frame, refusal: Refusal) -> None:
        self._send_error(refusal, receipt_id(frame))

    def _send_error(self, refusal: Refusal, headers: Pairs) -> None:
        self._send("ERROR", [("message", str(refusal)), *headers], refusal.body.encode())

    def _required(self, frame: wire.Frame, name: str) -> str:
        if not (value := frame.headers.get(name)):
            raise mistake(self.wording.no_header, name, frame.command)
        return value

    def _check(self, frame: wire.Frame) -> Step:
        match frame.command:
            case "SEND":
                return self._now_or_at_commit(frame, self._check_send(frame))
            case "ACK" | "NACK":
                name = self._required(frame, "id" if self._version == "1.2" else "message-id")
                return self._now_or_at_commit(frame, self._check_settlement(frame, name))
            case "SUBSCRIBE":
                return self._check_subscribe(frame)
            case "UNSUBSCRIBE":
                return self._check_unsubscribe(frame)
            case "BEGIN":
                self._begin(self._required(frame, "transaction"))
                return nothing
            case "COMMIT" | "ABORT":
                name = self._required(frame, "transaction")
                steps = self._steps_of(name, frame.command)
                del self._transactions[name]
                return partial(self._finish, name, steps if frame.command == "COMMIT" else [])
            case "DISCONNECT":
                return nothing
            case _:
                raise ProtocolError(f"a connected client may not send {frame.command}")

    def _begin(self, transaction: str) -> None:
        if transaction in self._transactions:
            raise mistake(self.wording.transaction_exists, transaction)
        self._transactions[transaction] = []

    def _finish(self, transaction: str, steps: list[Step]) -> None:
        for step in steps:
            step()

    def _steps_of(self, transaction: str, command: str) -> list[Step]:
        if transaction not in self._transactions:
            raise mistake(self.wording.no_transaction, transaction, command)
        return self._transactions[transaction]

    def _now_or_at_commit(self, frame: wire.Frame, step: Step) -> Step:
        if (transaction := frame.headers.get("transaction")) is None:
            return step
        self._steps_of(transaction, frame.command).append(step)
        return nothing

    def _holder_of(self, frame: wire.Frame, name: str) -> Consumer:
        for consumer in self._consumers.values():
            is_named = frame.headers.get("subscription", consumer.id) == consumer.id
            if is_named and name in consumer.unacknowledged:
                return consumer
        raise mistake(self.wording.no_message, name)

    def _destination_of(self, frame: wire.Frame) -> str:
        return self._required(frame, "destination")

    def _check_subscribe(self, frame: wire.Frame) -> Step:
        id, destination = self._required(frame, "id"), self._destination_of(frame)
        mode = frame.headers.get("ack", "auto")
        if id in self._consumers:
            raise self._id_in_use(id)
        if mode not in ("auto", "client", "client-individual"):
            raise Refusal(f"no such ack mode: {mode}")
        selects = self._selector_of(frame)
        consumer = self._consumers[id] = self._new_consumer(frame, id, destination, mode)
        consumer.selects = selects
        return partial(consumer.queue.attach, consumer)

    def _selector_of(self, frame: wire.Frame) -> Callable[[Message], bool]:
        if not (self.has_selectors and (text := frame.headers.get("selector"))):
            return lambda _: True
        try:
            return parse_selector(text)
        except ValueError:
            raise unsupported("selectors other than comparisons of headers with text") from None

    def _id_in_use(self, id: str) -> Refusal:
        return mistake(self.wording.subscription_exists, id)

    def _check_unsubscribe(self, frame: wire.Frame) -> Step:
        if (id := self._required(frame, "id")) not in self._consumers:
            raise mistake(self.wording.no_subscription, id)
        return partial(self._unsubscribe, id)

    def _unsubscribe(self, id: str) -> None:
        consumer = self._consumers.pop(id)
        consumer.queue.detach(consumer)
        self._let_go(consumer, is_closing=False)

    def _envelope(self, consumer: Consumer, message: Message, id: str, ack: str) -> Pairs:
        """The headers that every MESSAGE begins with."""
        headers = [("subscription", consumer.id), ("destination", message.destination)]
        needs_ack = consumer.mode != "auto" and self._version == "1.2"
        return [*headers, ("message-id", id), *([("ack", ack)] if needs_ack else [])]
