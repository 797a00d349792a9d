"""RabbitMQ's three kinds of queue: how they are declared, and where their dead letters go."""

import heapq
import math
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

import trio

from moonlink.testing._stomp_peer.queues import Message, Queue, Topics
from moonlink.testing._stomp_peer.session import Refusal, integer
from moonlink.testing._stomp_peer.timers import Timers

_EXCHANGE, _KEY = "x-dead-letter-exchange", "x-dead-letter-routing-key"
_NUMBERS = ("x-max-priority", "x-message-ttl")
ARGUMENTS = (_EXCHANGE, _KEY, "x-queue-type", *_NUMBERS)
OFFSET = "x-stream-offset"
_DELIVERY_COUNT = "x-delivery-count"
_DELIVERY_LIMIT = 20

Settings = Mapping[str, str | bool]


def channel_error(code: str, reason: str) -> Refusal:
    return Refusal(code, f"{code.upper()} - {reason}", closes=True)


def destination_of(queue: str) -> str:
    return f"/queue/{queue.replace('/', '%2F')}"


class ClassicQueue(Queue):
    """A message expires only at its head, and there on time."""

    def __init__(self, host: "VirtualHost", name: str, settings: Settings, owner: int | None):
        super().__init__(partial(host.bury, self, "expired"))
        self.name = name
        self.settings = settings
        self.owner = owner
        """The one connection that may use it, if it is exclusive."""
        self._timers = host.timers
        self._alarm = math.inf

    def put(self, message: Message) -> None:
        limits = (message.header("expiration"), self.settings.get("x-message-ttl"))
        # With a limit of zero it still reaches a consumer that is ready.
        ttl = min((max(int(each), 1) / 1000 for each in limits if each), default=math.inf)
        rank = self._rank_of(int(message.header("priority") or 0))
        super().put(replace(message, rank=rank, expires_at=trio.current_time() + ttl))

    def requeue(self, messages: Iterable[Message]) -> None:
        self.put_back(each.returned() for each in messages)

    def _rank_of(self, priority: int) -> int:
        return min(priority, int(self.settings.get("x-max-priority", 0)))

    def dispatch(self) -> None:
        super().dispatch()
        while self._waiting and self._waiting[0][2].expires_at <= trio.current_time():
            self._on_expired(heapq.heappop(self._waiting)[2])
        if self._waiting and self._waiting[0][2].expires_at < self._alarm:
            self._alarm = self._waiting[0][2].expires_at
            self._timers.call_at(self._alarm, self._ring)

    def _ring(self) -> None:
        self._alarm = math.inf
        self.dispatch()


class QuorumQueue(ClassicQueue):
    """It stores every message, counts how often each comes back, and has two priorities.

    The real one lets a normal message through after every two of high priority.
    """

    def __init__(self, host: "VirtualHost", name: str, settings: Settings, owner: int | None):
        super().__init__(host, name, settings, owner)
        self._give_up_on = partial(host.bury, self, "delivery_limit")

    def requeue(self, messages: Iterable[Message]) -> None:
        kept = []
        for message in (each.returned() for each in messages):
            if message.returns > _DELIVERY_LIMIT:
                self._give_up_on(message)
            else:
                headers = dict(message.headers) | {_DELIVERY_COUNT: str(message.returns)}
                kept.append(replace(message, headers=list(headers.items())))
        self.put_back(kept)

    def restart(self) -> None:
        pass

    def _rank_of(self, priority: int) -> int:
        return int(priority > 4)


class Stream(ClassicQueue):
    """It keeps every message, and gives each reader a queue of copies."""

    def __init__(self, host: "VirtualHost", name: str, settings: Settings, owner: int | None):
        super().__init__(host, name, settings, owner)
        self._log: list[tuple[float, Message]] = []
        self._readers: list[Queue] = []

    def put(self, message: Message) -> None:
        headers = [(OFFSET, str(len(self._log))), *message.headers]
        self._log.append((time.time(), message := replace(message, headers=headers)))
        self._readers = [each for each in self._readers if each.consumers]
        for reader in self._readers:
            reader.put(message)

    def open_reader(self, start: str) -> Queue:
        kind, _, number = start.partition("=")
        if kind == "timestamp" and is_count(number):
            first = sum(when < int(number) for when, _ in self._log)
        elif kind == "offset" and is_count(number):
            first = int(number)
        else:
            first = {"first": 0, "last": -1}.get(start, len(self._log))
        self._readers.append(reader := Queue())
        for _, message in self._log[first:]:
            reader.put(message)
        return reader


_KINDS = {"classic": ClassicQueue, "quorum": QuorumQueue, "stream": Stream}


class VirtualHost:
    """The queues, and the two exchanges that ``/queue/`` and ``/topic/`` stand for."""

    def __init__(self, timers: Timers, topics: Topics) -> None:
        self.timers = timers
        self.topics = topics
        self.queues: dict[str, ClassicQueue] = {}
        self.on_deleted: list[Callable[[ClassicQueue], None]] = []

    def declare(self, name: str, settings: Settings, connection: int) -> ClassicQueue:
        owner = connection if settings["exclusive"] else None
        if name not in self.queues:
            _require_valid(name, settings)
            kind = _KINDS[str(settings.get("x-queue-type", "classic"))]
            self.queues[name] = kind(self, name, settings, owner)
        queue = self.queues[name]
        if queue.owner != owner:
            raise _locked(name)
        for key in ("durable", "auto_delete", *ARGUMENTS):
            default = "classic" if key == "x-queue-type" else "none"
            given, current = settings.get(key, default), queue.settings.get(key, default)
            if given != current:
                raise channel_error(
                    "precondition_failed",
                    f"inequivalent arg '{key}' for queue '{name}' in vhost '/': "
                    f"received {given!r} but current is {current!r}",
                )
        return queue

    def find(self, name: str, connection: int) -> ClassicQueue:
        if (queue := self.queues.get(name)) is None:
            raise channel_error("not_found", f"no queue '{name}' in vhost '/'")
        if queue.owner not in (None, connection):
            raise _locked(name)
        return queue

    def delete(self, queue: ClassicQueue) -> None:
        if self.queues.get(queue.name) is queue:
            del self.queues[queue.name]
            self.topics.delete(queue)
            for tell in self.on_deleted:
                tell(queue)

    def restart(self) -> None:
        for queue in list(self.queues.values()):
            if queue.settings["durable"]:
                queue.restart()
            else:
                self.delete(queue)

    def route(self, exchange: str, key: str, message: Message) -> None:
        """What no queue takes is dropped, and so is what would go round for ever by expiring."""
        if exchange:
            queues, destination = self.topics.queues_of(key), f"/topic/{key}"
        else:
            queues = [self.queues[key]] if key in self.queues else []
            destination = destination_of(key)
        been_through = [self.queues.get(name) for name in message.expired_in]
        for queue in queues:
            if queue not in been_through:
                queue.put(replace(message, destination=destination))

    def bury(self, queue: ClassicQueue, reason: str, message: Message) -> None:
        exchange = queue.settings.get(_EXCHANGE)
        if exchange is None or self.queues.get(queue.name) is not queue:
            return
        kind, _, key = message.destination[1:].partition("/")
        came_by = "amq.topic" if kind == "topic" else ""
        headers = dict(message.headers)
        headers.pop("expiration", None)
        for fact, value in (("exchange", came_by), ("queue", queue.name), ("reason", reason)):
            headers.setdefault(f"x-first-death-{fact}", value)
            headers[f"x-last-death-{fact}"] = value
        trail = message.expired_in | {queue.name} if reason == "expired" else frozenset()
        letter = replace(message, headers=list(headers.items()), returns=0, expired_in=trail)
        self.route(str(exchange), str(queue.settings.get(_KEY, key.replace("%2F", "/"))), letter)


def _locked(name: str) -> Refusal:
    return channel_error(
        "resource_locked", f"cannot obtain exclusive access to locked queue '{name}' in vhost '/'"
    )


def _require_valid(name: str, settings: Settings) -> None:
    faults = [key for key in _NUMBERS if not is_count(str(settings.get(key, 0)))]
    if _KEY in settings and _EXCHANGE not in settings:
        faults.append(_KEY)
    if settings.get("x-queue-type") == "quorum":
        if settings["auto_delete"] or settings["exclusive"] or not settings["durable"]:
            reason = f"invalid property for queue '{name}' in vhost '/': it must be durable, "
            raise channel_error("precondition_failed", reason + "and not auto-delete or exclusive")
        if "x-max-priority" in settings:
            faults.append("x-max-priority")
    if faults:
        raise channel_error(
            "precondition_failed", f"invalid arg '{faults[0]}' for queue '{name}' in vhost '/'"
        )


def is_count(text: str) -> bool:
    return (number := integer(text)) is not None and number >= 0
