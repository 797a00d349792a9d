"""What one NATS client keeps from link to link."""

from __future__ import annotations

import itertools
import secrets
from typing import TYPE_CHECKING

from ..._common.errors import ClientClosed
from ..._common.events import State
from ..._common.options import (
    MailboxLimits,
    require_count,
    require_flag,
    require_instance,
    require_seconds,
)
from ..._common.outcome import Outcome
from .._wire.encoder import encode_subject
from .interests import Interests
from .sender import Publisher

if TYPE_CHECKING:
    from ..._engine.connection import Connection
    from .protocol import NatsLink

_INBOX_RANDOM_BYTES = 12


class Session:
    def __init__(
        self,
        connection: Connection[NatsLink],
        *,
        limits: MailboxLimits,
        inbox_prefix: str,
        dedicated_inboxes: bool,
        ping_interval: float,
        max_missed_pings: int,
    ) -> None:
        require_instance("limits", limits, MailboxLimits)
        encode_subject(inbox_prefix, role="inbox_prefix")
        require_seconds("ping_interval", ping_interval)
        require_flag("dedicated_inboxes", dedicated_inboxes)
        require_count("max_missed_pings", max_missed_pings)
        self.connection = connection
        self.limits = limits
        self.dedicated_inboxes = dedicated_inboxes
        self.ping_interval = ping_interval
        self.max_missed_pings = max_missed_pings
        self.publisher = Publisher(connection)
        self.interests = Interests()
        self.sids = itertools.count(1)
        self.inbox_numbers = itertools.count(1)
        self.reply_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        """The start of the inboxes that the shared wildcard subscription covers."""
        self._inbox_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        connection.on_closed = self.interests.end_all

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}{next(self.inbox_numbers)}"

    def refuse_if_draining(self) -> None:
        if self.connection.state.value is State.DRAINING:
            raise ClientClosed(
                "the client is draining, and takes no new subscription or request",
                outcome=Outcome.NOT_SENT,
            )
