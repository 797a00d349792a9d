"""The NATS and STOMP client for trio services.

The clients are in `moonlink.nats` and `moonlink.stomp`. This is the vocabulary they share.
"""

from ._common.content import Headers, HeadersLike, Payload
from ._common.errors import (
    AuthenticationFailed,
    BrokerError,
    BudgetExceeded,
    ClientClosed,
    ConnectFailed,
    Disconnected,
    HeartbeatBackpressure,
    HeartbeatTimeout,
    MessageTooLarge,
    MoonlinkError,
    NoResponders,
    PermissionDenied,
    ProtocolError,
    SlowConsumer,
    SubscriptionClosed,
    Timeout,
    TlsHandshakeFailed,
    Unconfirmed,
)
from ._common.events import (
    BrokerComplaint,
    Event,
    LameDuck,
    LinkLost,
    LinkRestored,
    MessagesDropped,
    State,
    Statistics,
)
from ._common.options import MailboxLimits, Reconnect, SendBudget, Tls
from ._common.outcome import Outcome
from ._engine.tickets import Ticket

__all__ = [
    "AuthenticationFailed",
    "BrokerComplaint",
    "BrokerError",
    "BudgetExceeded",
    "ClientClosed",
    "ConnectFailed",
    "Disconnected",
    "Event",
    "Headers",
    "HeadersLike",
    "HeartbeatBackpressure",
    "HeartbeatTimeout",
    "LameDuck",
    "LinkLost",
    "LinkRestored",
    "MailboxLimits",
    "MessageTooLarge",
    "MessagesDropped",
    "MoonlinkError",
    "NoResponders",
    "Outcome",
    "Payload",
    "PermissionDenied",
    "ProtocolError",
    "Reconnect",
    "SendBudget",
    "SlowConsumer",
    "State",
    "Statistics",
    "SubscriptionClosed",
    "Ticket",
    "Timeout",
    "Tls",
    "TlsHandshakeFailed",
    "Unconfirmed",
]
