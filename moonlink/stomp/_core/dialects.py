"""Where brokers differ from the specification and from each other. No other module names one."""

import re
from dataclasses import dataclass
from typing import Literal

from ..._common.errors import (
    AuthenticationFailed,
    BrokerError,
    ConnectFailed,
    MoonlinkError,
    PermissionDenied,
)
from ..._common.outcome import Outcome
from .._wire.frame import Frame

# Each broker ignores the other's, and RabbitMQ reuses the last value where none is given.
PREFETCH_HEADERS = ("activemq.prefetchSize", "prefetch-count")
MAX_PREFETCH = 2**16 - 1  # RabbitMQ counts in 16 bits.

# A destination under /temp-queue/ belongs to one connection, on both brokers.
REPLY_QUEUE = "/temp-queue/moonlink-replies"

# ActiveMQ makes a JMS TextMessage of a SEND with this header, or without a content-length.
TEXT_MESSAGE = ("amq-msg-type", "text")

# A broker sets these on a MESSAGE. On a SEND they are refused, or expire, delay or drop it,
# or declare its queue with settings that it does not have.
_BROKERS_HEADERS = re.compile(
    r"destination|subscription|message-id|ack|content-length|receipt|transaction|redelivered"
    r"|persistent|timestamp|expires|expiration|user-id|original-destination|durable|auto-delete"
    r"|exclusive|scheduledJobId|JMSXUserID|JMSXDeliveryCount|(_AMQ_|AMQ_SCHEDULED_).*"
    r"|x-(delivery-count|stream-offset|deduplication-header|delay|expires|message-ttl|overflow)"
    r"|x-(death|(first|last)-death-.*|dead-letter-.*|max-(length.*|priority|age)|queue-.*)"
)

_DENIED = re.compile(r"access.refused|not authorized|permission", re.IGNORECASE)
_BAD_LOGIN = re.compile(
    r"access.(refused|denied)|password|passcode|login|credential|authenticat|authoriz|security",
    re.IGNORECASE,
)
_REQUESTER_GONE = re.compile(r"destination .*(temp|reply)-queue.* does not exist")
_STACK_TRACE = re.compile(r"\n\tat ")
_MAX_REASON_CHARACTERS = 500


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The defaults are what the specification says, or the safe guess where it is silent."""

    name: str

    can_requeue: bool = False
    """Whether a NACK can put a message back on its queue."""
    nack_is_cumulative: bool = True
    """Whether a NACK in ``client`` mode covers the earlier messages too."""
    cumulative_ack_is_safe: bool = True
    """If not, ``client`` mode is carried out with one ACK for each message."""

    replies_need_subscribe: bool = True
    """If not, naming a temporary queue in ``reply-to`` subscribes to it, under that name as id."""

    transaction_receipts: Literal["before commit", "after commit"] | None = None
    """When a SEND inside a transaction is answered, if that is known."""

    renames_reused_ids: bool = False
    """Whether MESSAGEs that were put back still follow an UNSUBSCRIBE, so its id is spoilt."""

    holds_after_unsubscribe: bool = False
    """Whether unacknowledged messages go back only when the connection closes."""

    deletes_only_idle_durables: bool = False
    """Whether a plain UNSUBSCRIBE must precede the one that deletes a durable subscription."""

    unsubscribe_noise: tuple[str, ...] = ()
    """How the reasons begin of ERRORs that an UNSUBSCRIBE causes and that ask nothing of anyone."""


_DIALECTS = (
    Dialect(
        name="ActiveMQ",
        nack_is_cumulative=False,
        transaction_receipts="before commit",
        renames_reused_ids=True,
        deletes_only_idle_durables=True,
    ),
    Dialect(
        name="RabbitMQ",
        can_requeue=True,
        # It would also consume the earlier messages of the connection's other subscriptions.
        cumulative_ack_is_safe=False,
        replies_need_subscribe=False,
        transaction_receipts="after commit",
        holds_after_unsubscribe=True,
        unsubscribe_noise=("Subscription not found: There is no current", "No subscription found"),
    ),
    Dialect(name="moonlink-peer", can_requeue=True, transaction_receipts="before commit"),
)
_UNKNOWN = Dialect(name="this broker")


def dialect_of(server: str) -> Dialect:
    """Choose by the ``server`` header of CONNECTED, which reads ``name/version``."""
    name = server.partition("/")[0]
    return next((dialect for dialect in _DIALECTS if dialect.name == name), _UNKNOWN)


def is_the_brokers(header: str) -> bool:
    return _BROKERS_HEADERS.fullmatch(header) is not None


def for_connect(value: str) -> str:
    """Both brokers unescape CONNECT, against the specification, and before we know who is there."""
    return value.replace("\\", "\\\\")


def reason_of(error: Frame) -> str:
    """Say in one line what an ERROR says. RabbitMQ's header is a label, ActiveMQ's body a trace."""
    label = error.headers.get("message", "")
    body = error.body[: 4 * _MAX_REASON_CHARACTERS].decode(errors="replace")
    detail = _STACK_TRACE.split(body, maxsplit=1)[0]
    reason = detail if label in detail else f"{label}: {detail}" if detail.strip() else label
    return " ".join(reason.split())[:_MAX_REASON_CHARACTERS] or "an ERROR frame with no reason"


def error_of(error: Frame) -> MoonlinkError:
    reason = reason_of(error)
    return (PermissionDenied if _DENIED.search(reason) else BrokerError)(reason)


def refusal_of(error: Frame, *, gave_login: bool) -> ConnectFailed:
    """The same for an ERROR in answer to CONNECT."""
    reason = reason_of(error)
    if not _BAD_LOGIN.search(reason):
        return ConnectFailed(reason)
    hint = "" if gave_login else " (no login was given: pass user= and password=)"
    return AuthenticationFailed(reason + hint)


def requester_has_gone(error: BrokerError) -> bool:
    """Whether a reply was refused only because its temporary queue has been deleted."""
    return error.outcome is Outcome.REJECTED and bool(_REQUESTER_GONE.search(str(error)))
