"""Who gets the messages of each subscription id on one link, and who hears of its refusal."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Protocol

from ..._common.errors import MoonlinkError, SlowConsumer
from ..._engine.mailbox import Mailbox
from ..._engine.timers import Timers
from .leftovers import Leftovers
from .message import AckMode, Message, Origin
from .sender import Sender
from .side_connection import QueueQuestions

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
            self.unsettled[message] = None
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
        self.leftovers = Leftovers(sender, timers, self._is_read)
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
            self.leftovers.unsubscribe(
                route.id,
                route.mailbox.subject,
                route.owed,
                is_queue=route.screen is None,
                returns_all=route.subscriber.is_exclusive,
            )

    def _is_read(self, destination: str) -> bool:
        return any(route.mailbox.subject == destination for route in self.by_id.values())

    def clear(self) -> None:
        self.leftovers.clear()
        while self.by_id:
            self.by_id.popitem()[1].close()
