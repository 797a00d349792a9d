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
    Later,
    LockedOut,
    MessageTooLarge,
    MoonlinkError,
    NoResponders,
    Outcome,
    PermissionDenied,
    ProtocolError,
    Reject,
    SlowConsumer,
    SubscriptionClosed,
    Timeout,
    TlsHandshakeFailed,
    Unconfirmed,
    Unsubscribed,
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
from ._common.options import MailboxLimits, Provided, Reconnect, Secret, SendBudget, Tls
from ._common.package import adopt_exports as _adopt_exports
from ._engine.parcel import Ticket
from ._net.transport import Dial
from ._speedups import HAS_SPEEDUPS
from ._workers.dead_letters import DeadLetter
from ._workers.jobs import JobSource
from ._workers.worker import RunningJob, Worker, WorkerStatistics

__all__ = [
    "HAS_SPEEDUPS",
    "AuthenticationFailed",
    "BrokerComplaint",
    "BrokerError",
    "BudgetExceeded",
    "ClientClosed",
    "ConnectFailed",
    "DeadLetter",
    "Dial",
    "Disconnected",
    "Event",
    "Headers",
    "HeadersLike",
    "HeartbeatBackpressure",
    "HeartbeatTimeout",
    "JobSource",
    "LameDuck",
    "Later",
    "LinkLost",
    "LinkRestored",
    "LockedOut",
    "MailboxLimits",
    "MessageTooLarge",
    "MessagesDropped",
    "MoonlinkError",
    "NoResponders",
    "Outcome",
    "Payload",
    "PermissionDenied",
    "ProtocolError",
    "Provided",
    "Reconnect",
    "Reject",
    "RunningJob",
    "Secret",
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
    "Unsubscribed",
    "Worker",
    "WorkerStatistics",
]

_adopt_exports(__name__)
