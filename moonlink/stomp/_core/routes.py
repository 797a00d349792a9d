"""Who gets the messages of each subscription id on one link, and who hears of its refusal."""

from collections import deque
from typing import Protocol

from ..._common.errors import MoonlinkError
from ..._engine.mailbox import Mailbox
from .message import AckMode, Message, Origin
from .sender import Sender

_SPOILT_IDS_KEPT = 1024


class Subscriber(Protocol):
    """What a route needs of its subscription."""

    id: str
    mode: AckMode
    mailbox: Mailbox[Message]

    def end(self, error: MoonlinkError) -> None: ...
    def refuse(self, error: MoonlinkError) -> None: ...
    def note_full(self) -> None: ...
    def note_progress(self) -> None: ...


class Route(Origin):
    """One subscription on one link."""

    __slots__ = ("id", "mailbox", "subscriber")

    def __init__(self, sender: Sender, id: str, subscriber: Subscriber) -> None:
        super().__init__(sender, subscriber.mode, subscriber.note_progress)
        self.id = id
        """Its name on the wire."""
        self.mailbox = subscriber.mailbox
        self.subscriber = subscriber


class Routes:
    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.by_id: dict[bytes, Route] = {}
        # Of the latest subscriptions to end, where messages may still come under them.
        self._spoilt_ids: deque[str] = deque(maxlen=_SPOILT_IDS_KEPT)

    def add(self, subscriber: Subscriber) -> Route:
        id = subscriber.id
        if id in self._spoilt_ids:
            id = self.sender.new_id(f"{id}~")  # No id of a caller's has a tilde.
        route = self.by_id[id.encode()] = Route(self.sender, id, subscriber)
        return route

    def remove(self, route: Route) -> None:
        if route.is_open:  # Or its id may be another's by now.
            del self.by_id[route.id.encode()]
            if self.sender.dialect.renames_reused_ids and "~" not in route.id:
                self._spoilt_ids.append(route.id)
            route.close()

    def clear(self) -> None:
        while self.by_id:
            self.by_id.popitem()[1].close()
