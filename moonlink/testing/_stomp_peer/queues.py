"""Messages, the queues that they wait in, and the consumers that take them."""

import heapq
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from moonlink.testing._stomp_peer.timers import Timers

Pairs = list[tuple[str, str]]

_SWEEP_SECONDS = 30


def wall_millis() -> int:
    return round(time.time() * 1000)


def seconds_until(millis: int) -> float:
    """Headers hold wall time, which a mock clock does not move."""
    return millis / 1000 - time.time()


@dataclass(frozen=True)
class Message:
    number: int
    destination: str
    headers: Pairs
    body: bytes
    rank: int = 0
    """The highest leaves a queue first."""
    expires_at: float = math.inf
    returns: int = 0
    """How often it has come back from a consumer, by the broker's count."""
    place: int = 0
    """In its queue, which it keeps while a consumer has it."""
    expired_in: frozenset[str] = frozenset()
    """The queues that it has been through since a consumer last saw it."""

    def header(self, name: str) -> str | None:
        return next((value for each, value in self.headers if each == name), None)

    @property
    def is_persistent(self) -> bool:
        return self.header("persistent") == "true"

    def returned(self) -> "Message":
        return replace(self, returns=self.returns + 1)


class Queue:
    """Shares its messages in turn among the consumers that have room.

    While there are exclusive consumers, the oldest of them gets all the messages.
    """

    def __init__(self, on_expired: Callable[[Message], None] = lambda _: None) -> None:
        self.consumers: deque[Consumer] = deque()
        self._exclusive: list[Consumer] = []
        self._on_expired = on_expired
        self._waiting: list[tuple[int, int, Message]] = []
        self._places = itertools.count()
        self._is_deleted = False

    def put(self, message: Message) -> None:
        self.put_back([replace(message, place=next(self._places))])

    def put_back(self, messages: Iterable[Message]) -> None:
        if not self._is_deleted:
            for message in messages:
                self._add(message)
            self.dispatch()

    def attach(self, consumer: "Consumer") -> None:
        self.consumers.append(consumer)
        if consumer.is_exclusive:
            self._exclusive.append(consumer)
        self.dispatch()

    def detach(self, consumer: "Consumer") -> None:
        self.consumers.remove(consumer)
        if consumer.is_exclusive:
            self._exclusive.remove(consumer)

    def dispatch(self) -> None:
        unwanted = []
        while self._waiting and any(map(self._is_ready, self.consumers)):
            message = heapq.heappop(self._waiting)[2]
            if message.expires_at <= trio.current_time():
                self._on_expired(message)
                continue
            for _ in range(len(self.consumers)):
                self.consumers.rotate(-1)
                if self._is_ready(consumer := self.consumers[-1]) and consumer.selects(message):
                    consumer.deliver(consumer, message)
                    break
            else:
                unwanted.append(message)
        for message in unwanted:
            self._add(message)

    def remove(self, matches: Callable[[Message], bool]) -> list[Message]:
        entries = sorted(self._waiting)  # A sorted list is a heap.
        self._waiting = [entry for entry in entries if not matches(entry[2])]
        return [entry[2] for entry in entries if matches(entry[2])]

    def restart(self) -> None:
        """Forget the messages that were only in memory."""
        self.remove(lambda each: not each.is_persistent)

    def delete(self) -> None:
        self._is_deleted = True
        self._waiting.clear()

    def _is_ready(self, consumer: "Consumer") -> bool:
        return consumer.has_room and (not self._exclusive or self._exclusive[0] is consumer)

    def _add(self, message: Message) -> None:
        heapq.heappush(self._waiting, (-message.rank, message.place, message))


class SweptQueue(Queue):
    """Also looks for expired messages twice a minute, as both of Apache's brokers do."""

    def __init__(self, timers: Timers, on_expired: Callable[[Message], None]) -> None:
        super().__init__(on_expired)
        self._timers = timers
        self._sweeps: set[float] = set()

    def _add(self, message: Message) -> None:
        super()._add(message)
        if message.expires_at < math.inf:
            earliest = max(message.expires_at, trio.current_time())
            when = (earliest // _SWEEP_SECONDS + 1) * _SWEEP_SECONDS
            if when not in self._sweeps:
                self._sweeps.add(when)
                self._timers.call_at(when, partial(self._sweep, when))

    def _sweep(self, when: float) -> None:
        self._sweeps.remove(when)
        for message in self.remove(lambda each: each.expires_at <= when):
            self._on_expired(message)


@dataclass(eq=False)
class Consumer:
    id: str
    destination: str
    mode: str
    queue: Queue
    window: float
    """It gets another message for as long as it has spent less than this."""
    deliver: Callable[["Consumer", Message], None]
    selects: Callable[[Message], bool] = field(default=lambda _: True)
    is_exclusive: bool = False
    spent: int = 0
    unacknowledged: dict[str, tuple[Message, int]] = field(default_factory=dict)
    """Each with what it cost, by the name that settles it, oldest first."""

    @property
    def has_room(self) -> bool:
        return self.spent < self.window

    def hold(self, name: str, message: Message, cost: int = 1) -> None:
        self.unacknowledged[name] = message, cost
        self.spent += cost

    def covered_by(self, name: str) -> list[str]:
        """What an ACK of this name settles."""
        if self.mode != "client" or name not in self.unacknowledged:
            return [name]
        return [*itertools.takewhile(name.__ne__, self.unacknowledged), name]

    def release(self, names: Iterable[str]) -> list[Message]:
        """Give up these messages. A transaction may name some that have gone since."""
        held = [self.unacknowledged.pop(name) for name in names if name in self.unacknowledged]
        self.spent -= sum(cost for _, cost in held)
        return [message for message, _ in held]

    def release_all(self) -> list[Message]:
        return self.release(list(self.unacknowledged))


class Topics:
    """Which queues get a copy of what is sent to each topic."""

    def __init__(self) -> None:
        self._queues: dict[str, list[Queue]] = {}
        self._topics: dict[Queue, str] = {}

    def __contains__(self, topic: str) -> bool:
        return topic in self._queues

    @property
    def queues(self) -> list[Queue]:
        return list(self._topics)

    def bind(self, topic: str, queue: Queue) -> Queue:
        if queue not in self._topics:
            self._topics[queue] = topic
            self._queues.setdefault(topic, []).append(queue)
        return queue

    def topic_of(self, queue: Queue) -> str | None:
        return self._topics.get(queue)

    def queues_of(self, topic: str) -> list[Queue]:
        return list(self._queues.get(topic, ()))

    def publish(self, topic: str, message: Message) -> None:
        for queue in self.queues_of(topic):
            queue.put(message)

    def delete(self, queue: Queue) -> None:
        queue.delete()
        if (topic := self._topics.pop(queue, None)) is not None:
            self._queues[topic].remove(queue)
            if not self._queues[topic]:
                del self._queues[topic]
