"""Where brokers differ from the specification and from each other: one table, and its choice."""

import re
import sys
from dataclasses import dataclass, replace
from typing import Literal

from ..._common.options import require_choice, require_flag

# A broker sets these on a MESSAGE. On a SEND they are refused, or expire, delay or drop it,
# or declare its queue with settings that it does not have.
_FRAMES_HEADERS = (
    r"destination|subscription|message-id|ack|content-length|receipt|transaction"
    r"|redelivered|persistent"
)
_JMS_HEADERS = (
    r"destination-type|(ingress-)?timestamp|expires|original-destination|originalExpiration"
    r"|scheduledJobId|JMSXUserID|JMSXDeliveryCount|dlqDelivery.*|(__?AMQ_|AMQ_SCHEDULED_).*"
)
_AMQP_HEADERS = (
    r"expiration|user-id|durable|auto-delete|exclusive"
    r"|x-((delivery|acquired)-count|deduplication-header|delay|expires|message-ttl)"
    r"|x-stream-(offset|max-segment-size-bytes|filter-size-bytes)"
    r"|x-(overflow|death|(first|last)-death-.*|dead-letter-.*|max-(length.*|priority|age)|queue-.*)"
)

_VERSION = re.compile(r"/([0-9]{1,4})\.([0-9]{1,4})(?:\.([0-9]{1,4}))?")

# What an UNSUBSCRIBE may cause, and what asks nothing of anyone.
_RABBITMQ_NOISE = ("Subscription not found: There is no current", "No subscription found")
_ARTEMIS_NOISE = ("Cannot unsubscribe as no subscription exists",)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    """The defaults are for an unknown broker: the careful choice, or else the specification's."""

    name: str = "unknown"
    title: str = "this broker"
    is_known: bool = True

    # Sending.

    gives_receipts: bool = True
    unasked_receipts: Literal["except to topics", "always"] | None = None
    """Which SENDs ask for a receipt unbidden, as only that shows whether a queue took them."""
    expiry_header: Literal["expires", "expiration"] | None = None
    """The first is a time, the second a duration."""
    highest_priority: int | None = None
    quorum_priorities: int = 32
    """How many levels a quorum queue tells apart."""
    declares_queues: bool = False
    """Whether a SEND to ``/queue/`` says which features the queue has, such as priorities."""
    confirms_missing_queues: bool = False
    """Whether a SEND to an ``/amq/queue/`` that does not exist is confirmed, and dropped."""
    scheduler: Literal["always", "if declared"] | None = None
    delay_uses_up_ttl: bool = False
    text: Literal["utf-8", "java"] | None = None
    """How a JMS text message is encoded, where there is such a thing."""
    converts_text: bool = False
    """Whether it takes text as standard UTF-8 only, though what it delivers may be Java's."""
    own_headers: re.Pattern[str] = re.compile(f"{_FRAMES_HEADERS}|{_JMS_HEADERS}|{_AMQP_HEADERS}")
    """Those that it sets or acts on, so that a message is not sent on with them."""
    routes_by_header: bool = False
    """Whether ``/queue/`` and ``/topic/`` mean nothing without a header that says the same."""

    largest_frame: int = 60 * 2**20
    """What it is known to take, and a client with the default limits to receive."""

    # Subscribing.

    keeps_message_ids: bool = False
    """Whether a message has the same ``message-id`` each time that it is delivered."""
    locks: Literal["exclusive consumer", "exclusive queue"] | None = None
    """What keeps all but one subscription from a queue."""
    limits_holding: bool = True
    """Whether it may end a consumer that leaves a message unsettled for long."""
    cancels_slow_consumers: bool = False
    """Whether it does that in the words for a deleted queue, and leaves the connection open."""
    prefetch_unit: Literal["messages", "bytes"] = "messages"
    has_logs: bool = True
    """Whether it may have streams and quorum queues, which show in their messages' headers."""
    renames_reused_ids: bool = False
    """Whether MESSAGEs that were put back still follow an UNSUBSCRIBE, so its id is spoilt."""
    holds_after_unsubscribe: bool = False
    """Whether unacknowledged messages stay with the connection, unless they are given back."""
    empty_queue: str | None = None
    """A destination that anybody may subscribe to, and that delivers nothing."""
    selectors: Literal["filter", "ignored"] | None = None
    durables: Literal["named", "queue"] | None = None
    """A durable subscription is known by a name and the client-id, or is a queue of its own."""
    deletes_only_idle_durables: bool = False
    """Whether a plain UNSUBSCRIBE must precede the one that deletes a durable subscription."""

    # Settling.

    can_requeue: bool = False
    """Whether a NACK can put a message back on its queue."""
    counts_nacks: bool = True
    """Whether that brings a message nearer to a quorum queue's delivery limit."""
    nack_discards: bool = False
    """Whether a NACK is only an ACK, whatever dead letter queue the broker has."""
    nack_is_cumulative: bool = True
    """Whether a NACK in ``client`` mode covers the earlier messages too."""
    cumulative_ack_is_safe: bool = False
    """If not, ``client`` mode is carried out with one ACK for each message."""

    # Requests.

    replies: Literal["temporary queue", "implicit queue", "address"] = "temporary queue"
    """A temporary queue is subscribed to, and lasts as long as the connection. An implicit one
    comes of naming it in ``reply-to``. An address is an ordinary topic."""

    # Transactions.

    transaction_receipts: Literal["before commit", "after commit"] | None = None
    """When a SEND inside a transaction is answered, if that is known."""
    acks_in_transactions: bool = True
    most_transactions: int = sys.maxsize
    """How many may be open on one connection."""
    most_transaction_frames: int = sys.maxsize
    keeps_transaction_names: bool = False
    """Whether each name costs it memory until the connection closes, and may be used again."""

    # The connection, and its errors.

    unescapes_connect: bool = True
    """The specification says no, but most do."""
    idle_limit: float | None = None
    """After how many silent seconds it drops a client that offered no heart-beats."""
    errors_name_receipts: bool = False
    """Whether the ERROR for any frame but a SUBSCRIBE names the receipt that it asked for."""
    denial: re.Pattern[str] | None = None
    """How the ``message`` or the body of an ERROR begins when a permission is lacking."""
    noise: tuple[str, ...] = _RABBITMQ_NOISE + _ARTEMIS_NOISE
    """How the reasons of ERRORs begin that are to be ignored."""
    vague_reason: str | None = None
    """The reason of an ERROR that may come just ahead of the one that names the cause."""
    closing_labels: tuple[str, ...] = ()
    """The ``message`` headers of such causes, after each of which the broker hangs up."""
    fatal: tuple[str, ...] = ()
    """How those begin after which the link is of no more use."""
    silent_closes: str = ""
    """Why it may close a connection without an ERROR."""


_ACTIVEMQ = Dialect(
    name="activemq",
    title="ActiveMQ",
    expiry_header="expires",
    highest_priority=9,
    scheduler="if declared",
    text="java",
    keeps_message_ids=True,
    locks="exclusive consumer",
    limits_holding=False,
    own_headers=re.compile(f"{_FRAMES_HEADERS}|{_JMS_HEADERS}"),
    has_logs=False,
    renames_reused_ids=True,
    selectors="filter",
    durables="named",
    deletes_only_idle_durables=True,
    nack_is_cumulative=False,
    cumulative_ack_is_safe=True,
    transaction_receipts="before commit",
    errors_name_receipts=True,
    denial=re.compile(r"(java\.lang\.SecurityException: )?(User .* is )?not authorized\b"),
    noise=(),
)
_RABBITMQ = Dialect(
    name="rabbitmq",
    title="RabbitMQ",
    # It would hang up whenever a topic's subscriber leaves.
    unasked_receipts="except to topics",
    expiry_header="expiration",
    highest_priority=255,
    declares_queues=True,
    locks="exclusive queue",
    largest_frame=4 * 2**20,
    confirms_missing_queues=True,
    own_headers=re.compile(f"{_FRAMES_HEADERS}|{_AMQP_HEADERS}"),
    holds_after_unsubscribe=True,
    selectors="ignored",
    durables="queue",
    can_requeue=True,
    # It would also consume the earlier messages of the connection's other subscriptions.
    cumulative_ack_is_safe=False,
    replies="implicit queue",
    transaction_receipts="after commit",
    denial=re.compile(r"access_refused$|ACCESS_REFUSED - "),
    noise=_RABBITMQ_NOISE,
    vague_reason="Processing error",  # For a frame that finds its channel closed already.
    closing_labels=(
        "access_refused",
        "not_found",
        "precondition_failed",
        "resource_locked",
        "AMQP channel died",
    ),
    silent_closes=(
        "a message meets a full reject-publish queue or that of a subscriber who is leaving, "
        "a frame is over 4 MiB or 100 headers, a header's name or a correlation-id is over "
        "255 bytes, heart-beats were missed, or it is shutting down"
    ),
)
_ARTEMIS = Dialect(
    name="artemis",
    title="Artemis",
    expiry_header="expires",
    highest_priority=9,
    scheduler="always",
    delay_uses_up_ttl=True,
    text="utf-8",
    limits_holding=False,
    own_headers=re.compile(f"{_FRAMES_HEADERS}|{_JMS_HEADERS}"),
    routes_by_header=True,
    prefetch_unit="bytes",
    has_logs=False,
    renames_reused_ids=True,
    selectors="filter",
    durables="named",
    nack_discards=True,
    cumulative_ack_is_safe=True,
    replies="address",
    transaction_receipts="before commit",
    acks_in_transactions=False,
    keeps_transaction_names=True,
    unescapes_connect=False,
    idle_limit=60.0,
    errors_name_receipts=True,
    denial=re.compile(r"AMQ229(032|213)\b"),
    noise=_ARTEMIS_NOISE,
    # A subscription is dead, and the frame does not say which.
    fatal=("consumer with ID ",),
)
_PEER = Dialect(
    name="peer",
    title="moonlink-peer",
    locks="exclusive consumer",
    has_logs=False,
    can_requeue=True,
    cumulative_ack_is_safe=True,
    transaction_receipts="before commit",
    noise=(),
)
_UNKNOWN = Dialect(is_known=False, largest_frame=_RABBITMQ.largest_frame)

_BY_NAME = {each.name: each for each in (_ACTIVEMQ, _RABBITMQ, _ARTEMIS, _UNKNOWN)}
_BY_SERVER = {
    "ActiveMQ": _ACTIVEMQ,
    "RabbitMQ": _RABBITMQ,
    "ActiveMQ-Artemis": _ARTEMIS,
    "moonlink-peer": _PEER,
}


def _for_activemq(version: tuple[int, ...]) -> Dialect:
    has_fix = (5, 18, 6) <= version < (6,) or version >= (6, 1, 4)  # For AMQ-8398.
    return replace(_ACTIVEMQ, converts_text=has_fix)


def _for_rabbitmq(version: tuple[int, ...]) -> Dialect:
    dialect = _RABBITMQ
    if version >= (4, 4):  # Its STOMP plugin has been rewritten, and may lack the empty queue.
        dialect = replace(
            dialect, most_transactions=16, most_transaction_frames=1024, vague_reason=None
        )
    else:
        dialect = replace(dialect, empty_queue="/amq/queue/amq.rabbitmq.reply-to")
    if version >= (4, 3):
        dialect = replace(dialect, cancels_slow_consumers=True, counts_nacks=False)
    else:
        dialect = replace(dialect, quorum_priorities=2 if version >= (4, 0) else 1)
    if version < (3, 11):  # It confirms a SEND that meets a subscriber who is leaving.
        dialect = replace(dialect, unasked_receipts="always", largest_frame=Dialect.largest_frame)
    return dialect


class DialectChoice:
    """What the user has said about the broker, which counts for more than what that says."""

    def __init__(self, name: str | None, *, receipts: bool, scheduler: bool) -> None:
        if name is not None:
            name = name.strip().lower() if isinstance(name, str) else name
            require_choice("dialect", name, *_BY_NAME)
        require_flag("receipts", receipts)
        require_flag("scheduler", scheduler)
        self.named = None if name is None else _BY_NAME[name]
        self._receipts = receipts
        self._scheduler = scheduler

    def given(self, server: str) -> Dialect:
        """Choose, by the ``server`` header of CONNECTED, which reads ``name/version``."""
        dialect = self.named or _BY_SERVER.get(server.partition("/")[0], _UNKNOWN)
        if found := _VERSION.search(server):
            version = tuple(map(int, found.groups("0")))
            if dialect is _RABBITMQ:
                dialect = _for_rabbitmq(version)
            elif dialect is _ACTIVEMQ:
                dialect = _for_activemq(version)
        if self._scheduler and dialect.scheduler:
            dialect = replace(dialect, scheduler="always")
        return replace(dialect, gives_receipts=self._receipts)
