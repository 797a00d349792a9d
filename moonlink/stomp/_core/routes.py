"""Who gets the messages of each subscription id on one link, and who hears of its refusal."""

import math
import re
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

import trio

from ..._common.errors import Disconnected, MoonlinkError, SlowConsumer
from ..._engine.mailbox import Mailbox
from ..._engine.timers import Timers
from .message import AckMode, Message, Origin, ack_state
from .requeuing import Requeuer
from .sender import Sender
from .side_connection import Kind, QueueQuestions, existing_queue

_SPOILT_IDS_KEPT = 1024


class Subscriber(Protocol):
    """What a route needs of its subscription."""

    id: str
    mode: AckMode
    is_exclusive: bool
    mailbox: Mailbox[Message]

    def end(self, error: MoonlinkError) -> None: ...
    def refuse(self, error: MoonlinkError) -> None: ...
    def note_full(self) -> None: ...


class Route(Origin):
    """One subscription on one link."""

    __slots__ = ("id", "mailbox", "screen", "subscriber")

    def __init__(self, sender: Sender, id: str, subscriber: Subscriber) -> None:
        super().__init__(sender, subscriber.mode)
        self.id = id
        """Its name on the wire."""
        self.mailbox = subscriber.mailbox
        self.subscriber = subscriber
        self.screen: Callable[[Message], bool] | None = None
        """While there is one it sees each message first, and says whether to hand it on now."""

    def hand_on(self, message: Message) -> None:
        """Pass on a message that was held back. The prefetch has kept its place."""
        if self.unsettled is not None:
            self.unsettled[ack_state(message)] = None
        if not self.mailbox.put(message):
            for _ in self.put_when_full(message):
                pass

    def put_when_full(self, message: Message) -> Iterator[Mailbox[Message]]:
        self.subscriber.note_full()
        yield from self.mailbox.put_when_full(message)
        if self.is_open and isinstance(self.mailbox.ending, SlowConsumer):
            self.subscriber.end(self.mailbox.ending)


class Routes:
    def __init__(self, sender: Sender, timers: Timers, questions: QueueQuestions) -> None:
        self.sender = sender
        self.questions = questions
        self.timers = timers
        self.by_id: dict[bytes, Route] = {}
        self.requeuer = Requeuer(sender, timers, self._is_read)
        # Of the latest subscriptions to end, where messages may still come under them.
        self._spoilt_ids: deque[str] = deque(maxlen=_SPOILT_IDS_KEPT)

    def add(self, subscriber: Subscriber) -> Route:
        id = subscriber.id
        if id in self._spoilt_ids:
            id = self.sender.new_id(f"{id}~{self.sender.token}-")
        route = self.by_id[id.encode()] = Route(self.sender, id, subscriber)
        return route

    def remove(self, route: Route, error: MoonlinkError | None) -> None:
        if route.is_open:  # Or its id may be another's by now.
            del self.by_id[route.id.encode()]
            if self.sender.dialect.renames_reused_ids and route.id == route.subscriber.id:
                self._spoilt_ids.append(route.id)
            route.close(error)

    def unsubscribe(self, route: Route) -> None:
        """Tell the broker of a route that has been removed."""
        if route.owed is None or route.is_stream or not self.sender.outbox.accepting:
            self.sender.post("UNSUBSCRIBE", {"id": route.id})
        else:
            self.requeuer.unsubscribe(
                route.id,
                route.mailbox.subject,
                route.owed,
                is_queue=route.screen is None,
                returns_all=route.subscriber.is_exclusive,
            )

    def _is_read(self, destination: str) -> bool:
        return any(route.mailbox.subject == destination for route in self.by_id.values())

    def clear(self) -> None:
        self.requeuer.clear()
        while self.by_id:
            self.by_id.popitem()[1].close()


# When RabbitMQ ends or refuses a subscription for a reason that will pass.
#
# After a silent cut it still has the old connection. Until it notices, it keeps that connection's
# exclusive queues locked, and when it does, it may delete an auto-delete queue just as the new link
# subscribes to it. Either refusal also costs the new link.


_INTERVALS_TO_NOTICE = 4  # It gives a client up after three silent heart-beat intervals.
_SHORTEST_TIMEOUT = 10.0
_TIMEOUT_WITHOUT_HEARTBEATS = 15 * 60.0
"""That leaves it to TCP, which takes about this long to give up on a write."""
_SECONDS_BETWEEN_QUESTIONS = 1.0

_LOCKED = re.compile(r"resource_locked: RESOURCE_LOCKED - [a-z ]+ locked queue '(.*?)' in vhost '")
_DELETED = "not_found: NOT_FOUND - no queue '"
_CANCELLED = "Server cancelled subscription"
_NAMED_QUEUE = re.compile(r"(?:/queue/|/amq/queue/|(?!/))(.+)", re.S)


class Resubscription:
    """The attempts to restore one subscription, since the last that succeeded."""

    def __init__(self) -> None:
        self._gives_up_at = math.inf
        self._locked_queue: str | None = None

    def will_retry(self, routes: Routes, destination: str, error: MoonlinkError) -> bool:
        """Note a refusal, and return whether the next link is to try again."""
        locked = _LOCKED.match(str(error))
        is_declared = not destination.startswith(("/amq/queue/", "/reply-queue/"))
        if not (locked or (is_declared and str(error).startswith(_DELETED))):
            return False
        self._locked_queue = existing_queue(locked[1]) if locked else None
        interval, now = routes.sender.agreement.send_interval, trio.current_time()
        timeout = _INTERVALS_TO_NOTICE * interval if interval else _TIMEOUT_WITHOUT_HEARTBEATS
        self._gives_up_at = min(self._gives_up_at, now + max(timeout, _SHORTEST_TIMEOUT))
        self._refusal = error
        return now < self._gives_up_at

    def when_possible(
        self,
        routes: Routes,
        is_wanted: Callable[[], bool],
        install: Callable[[], object],
        end: Callable[[MoonlinkError], None],
    ) -> None:
        """Subscribe once the queue is unlocked. The link carries the other traffic meanwhile."""
        if (queue := self._locked_queue) is None:
            install()
            return

        def on_answer(kind: Kind) -> None:
            if not (is_wanted() and routes.sender.outbox.accepting):
                return
            if kind != "locked":
                install()
            elif trio.current_time() < self._gives_up_at:
                routes.timers.after(_SECONDS_BETWEEN_QUESTIONS, ask)
            else:
                end(self._refusal)

        ask = partial(routes.questions.ask, queue, on_answer)
        ask()

    def note_success(self) -> None:
        self._gives_up_at, self._locked_queue = math.inf, None


def refuse_route(routes: Routes, route: Route, error: MoonlinkError) -> None:
    """Act on an ERROR that names a subscription.

    RabbitMQ 4.3 cancels a consumer that has passed its timeout, in the words for a deleted queue.
    But it frees that consumer and its id only with the connection. So the link is closed, as the
    other versions do themselves, and the next one subscribes again.
    """
    if not (routes.sender.dialect.cancels_slow_consumers and str(error).startswith(_CANCELLED)):
        route.subscriber.refuse(error)
        return
    held_messages, route.owed = bool(route.owed), None  # The broker has taken them back.

    def on_answer(kind: Kind) -> None:
        if kind == "queue" or (kind in ("unknown", "busy", "unanswered") and held_messages):
            raise Disconnected(
                f"{routes.sender.address} cancelled the subscription to {route.mailbox.subject!r}, "
                "as it does when a message is left unsettled past its consumer timeout"
            )
        if route.is_open:
            route.subscriber.refuse(error)

    if named := _NAMED_QUEUE.fullmatch(route.mailbox.subject):
        routes.questions.ask(f"/amq/queue/{named[1]}", on_answer)
    else:
        on_answer("unknown")
