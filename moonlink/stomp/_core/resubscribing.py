"""When RabbitMQ ends or refuses a subscription for a reason that will pass.

After a silent cut it still has the old connection. Until it notices, it keeps that connection's
exclusive queues locked, and when it does, it may delete an auto-delete queue just as the new link
subscribes to it. Either refusal also costs the new link.
"""

import math
import re
from collections.abc import Callable
from functools import partial

import trio

from ..._common.errors import Disconnected, MoonlinkError
from .routes import Route, Routes
from .side_connection import Kind, existing_queue

_INTERVALS_TO_NOTICE = 4  # It gives a client up after three silent heart-beat intervals.
_SHORTEST_PATIENCE = 10.0
_PATIENCE_WITHOUT_HEARTBEATS = 15 * 60.0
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
        patience = _INTERVALS_TO_NOTICE * interval if interval else _PATIENCE_WITHOUT_HEARTBEATS
        self._gives_up_at = min(self._gives_up_at, now + max(patience, _SHORTEST_PATIENCE))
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
        if kind == "queue" or (kind == "unknown" and held_messages):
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
