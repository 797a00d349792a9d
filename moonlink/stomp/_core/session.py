"""What one STOMP client keeps from link to link: its subscriptions, and its supply of names."""

import itertools

from ..._common.errors import MoonlinkError
from ..._engine.protocol import BaseSession
from .interest import Interest
from .routes import Routes


class StompSession(BaseSession):
    def __init__(self, *, reconnects: bool, client_id: str | None) -> None:
        self.client_id = client_id
        self.live: dict[str, Interest] = {}
        """The subscriptions that the broker has, or will be asked for again."""
        self._reconnects = reconnects
        self._numbers = itertools.count(1)

    def new_id(self, prefix: str = "") -> str:
        """Return a name for a receipt, subscription or transaction that is never used again."""
        return f"{prefix}{next(self._numbers)}"

    def count_subscriptions(self) -> int:
        return len(self.live)

    def restore(self, routes: Routes) -> None:
        for interest in self.live.values():
            interest.restore(routes)

    def detach(self, cause: MoonlinkError) -> None:
        for interest in list(self.live.values()):
            interest.link_lost(cause, reconnects=self._reconnects)

    def end_all(self, error: MoonlinkError | None) -> None:
        for interest in list(self.live.values()):
            interest.end(error)
