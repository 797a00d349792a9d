"""What one NATS client keeps from link to link: its subscriptions and its inboxes' names."""

import itertools
import secrets

from ..._common.errors import MoonlinkError
from ..._common.options import require_flag
from ..._engine.protocol import BaseSession
from .._wire.encoder import encode_subject
from .interest import Interest
from .routes import Routes

_INBOX_RANDOM_BYTES = 12


class NatsSession(BaseSession):
    def __init__(self, *, inbox_prefix: str, dedicated_inboxes: bool) -> None:
        encode_subject(inbox_prefix, role="inbox_prefix")
        require_flag("dedicated_inboxes", dedicated_inboxes)
        self.dedicated_inboxes = dedicated_inboxes
        self.live: dict[str, Interest] = {}
        """The subscriptions that still accept messages."""
        self.sids = itertools.count(1)
        self.inbox_numbers = itertools.count(1)
        self.reply_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        """The start of the inboxes that the shared wildcard subscription covers."""
        self._inbox_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}{next(self.inbox_numbers)}"

    def is_inbox(self, subject: str) -> bool:
        return subject.startswith(self._inbox_prefix)

    def count_subscriptions(self) -> int:
        return len(self.live)

    def queue_members(self) -> list[Interest]:
        return [interest for interest in self.live.values() if interest.is_lasting_member]

    def restore(self, routes: Routes) -> None:
        for interest in self.live.values():
            if not interest.is_on(routes):
                interest.install(routes, charge=False)

    def detach(self, routes: Routes, cause: MoonlinkError) -> None:
        for interest in list(self.live.values()):
            if interest.is_on(routes):
                interest.link_lost(routes, cause)

    def end_all(self, error: MoonlinkError | None) -> None:
        for interest in list(self.live.values()):
            interest.end(error)
