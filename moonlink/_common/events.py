"""What a client tells its users about itself."""

import enum
from dataclasses import dataclass
from typing import TypeAlias

from .errors import MoonlinkError


class State(enum.Enum):
    """Where a client is in its life."""

    CONNECTED = "connected"
    """There is a link."""
    RECONNECTING = "reconnecting"
    """There is no link, and the next one is being dialled."""
    DRAINING = "draining"
    """Consumers are finishing, and then the client closes."""
    CLOSED = "closed"
    """There will be no more links."""


@dataclass(frozen=True, slots=True)
class LinkLost:
    """A link ended before the client was closed."""

    server: str
    cause: MoonlinkError
    not_sent: int
    """Messages that never left."""
    in_doubt: int
    """Messages that may or may not have reached the broker."""

    def __str__(self) -> str:
        counts = f"{self.not_sent} not sent, {self.in_doubt} in doubt"
        return f"lost the link to {self.server} ({counts}): {self.cause}"


@dataclass(frozen=True, slots=True)
class LinkRestored:
    """A new link is up, and subscriptions are being restored ahead of any new message."""

    server: str

    def __str__(self) -> str:
        return f"reconnected to {self.server}"


@dataclass(frozen=True, slots=True)
class LameDuck:
    """The server is about to shut down. The client moves if it can reach another."""

    server: str

    def __str__(self) -> str:
        return f"{self.server} is about to shut down"


@dataclass(frozen=True, slots=True)
class MessagesDropped:
    """A mailbox was full."""

    subject: str
    """The subscription's subject or destination."""
    count: int
    """How many were dropped since its last such event."""

    def __str__(self) -> str:
        return f"dropped {self.count} message(s) for {self.subject!r}, whose mailbox was full"


@dataclass(frozen=True, slots=True)
class BrokerComplaint:
    """The broker reported an error. A call or subscription that it belongs to is told as well."""

    error: MoonlinkError

    def __str__(self) -> str:
        return f"the broker complained: {self.error}"


Event: TypeAlias = LinkLost | LinkRestored | LameDuck | MessagesDropped | BrokerComplaint


@dataclass(frozen=True, kw_only=True, slots=True)
class Statistics:
    """A client's counters, over all of its links."""

    server: str | None
    """The ``host:port`` of the present link, if there is one."""
    messages_sent: int
    messages_received: int
    bytes_sent: int
    """Bytes on the wire, framing included."""
    bytes_received: int
    pending_sends: int
    """Messages admitted and not yet written."""
    pending_send_bytes: int
    pending_requests: int
    subscriptions: int
    messages_dropped: int
    events_dropped: int
    """Events that an ``events()`` reader was too slow for."""
    reconnects: int
