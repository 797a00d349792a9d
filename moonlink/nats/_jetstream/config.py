"""Streams and consumers as they are configured, and as the server reports them."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal, TypeAlias

from .mapping import check_fields

# How streams and consumers are configured.
#
# Fields bear the server's names. One left at `None` has its default when creating, and keeps its
# present value when updating.


DeliverPolicy: TypeAlias = Literal[
    "all", "last", "new", "by_start_sequence", "by_start_time", "last_per_subject"
]

# A name becomes one token of an API subject, and a directory on the server.
_NAME = re.compile(r"[^\s.*>/\\\x00-\x1f\x7f]{1,255}")


def checked_name(kind: str, name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise ValueError(
            f"a {kind} name is 1 to 255 characters, without whitespace, control characters "
            f"or any of . * > / \\, and {name!r} is not"
        )
    return name


def require_known_options(call: str, options: Mapping[str, object], known: type) -> None:
    """Refuse a keyword that the `TypedDict` lacks, as Python would for a plain signature."""
    for name in options:
        if name not in known.__annotations__:
            raise TypeError(f"{call}() got an unexpected keyword argument {name!r}")


class _Checked:
    __slots__ = ()
    __post_init__ = check_fields


@dataclass(frozen=True, kw_only=True, slots=True)
class SubjectTransform(_Checked):
    """A mapping from subjects that match ``src`` to ``dest``."""

    src: str | None = None
    dest: str
    """May refer to wildcards of ``src``, as in ``archive.{{wildcard(1)}}``."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Republish(_Checked):
    """Which stored messages are published again over Core NATS, and where."""

    src: str | None = None
    dest: str
    headers_only: bool | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class Placement(_Checked):
    """Which servers may hold a stream."""

    cluster: str | None = None
    tags: list[str] | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ExternalStream(_Checked):
    """How to reach a source in another account or domain."""

    api: str
    """Its API prefix, such as ``$JS.hub.API``."""
    deliver: str | None = None
    """The prefix under which its messages are imported."""


@dataclass(frozen=True, kw_only=True, slots=True)
class StreamSource(_Checked):
    """A stream that another one mirrors or takes messages from."""

    name: str
    opt_start_seq: int | None = None
    opt_start_time: datetime | None = None
    filter_subject: str | None = None
    subject_transforms: list[SubjectTransform] | None = None
    external: ExternalStream | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ConsumerLimits(_Checked):
    """Defaults and ceilings for a stream's consumers."""

    inactive_threshold: float | None = None
    max_ack_pending: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class StreamConfig:
    """A stream's configuration. Times are seconds, and a limit of -1 means none."""

    name: str
    description: str | None = None
    subjects: list[str] | None = None
    """What the stream stores. By default, the one subject that equals its name."""
    retention: Literal["limits", "interest", "workqueue"] | None = None
    storage: Literal["file", "memory"] | None = None
    num_replicas: int | None = None
    """By default three, where the cluster and the account allow that, and otherwise one."""
    max_consumers: int | None = None
    max_msgs: int | None = None
    max_bytes: int | None = None
    max_age: float | None = None
    """How long a message is kept. 0 is for ever."""
    max_msgs_per_subject: int | None = None
    max_msg_size: int | None = None
    discard: Literal["old", "new"] | None = None
    """At a limit, whether the oldest message goes or the new one is refused. The default is
    ``"new"`` for a work queue or an interest stream without schedules, and otherwise ``"old"``."""
    discard_new_per_subject: bool | None = None
    """Whether ``discard="new"`` holds for ``max_msgs_per_subject`` too. By default it does in a
    work queue or an interest stream."""
    duplicate_window: float | None = None
    """How long a ``msg_id`` is remembered. Two minutes by default, but a stream with ``sources``
    may remember none unless this is set."""
    no_ack: bool | None = None
    placement: Placement | None = None
    mirror: StreamSource | None = None
    sources: list[StreamSource] | None = None
    subject_transform: SubjectTransform | None = None
    republish: Republish | None = None
    compression: Literal["none", "s2"] | None = None
    first_seq: int | None = None
    allow_direct: bool | None = None
    """Whether any replica may answer ``get_message(direct=True)``."""
    mirror_direct: bool | None = None
    sealed: bool | None = None
    deny_delete: bool | None = None
    deny_purge: bool | None = None
    allow_rollup_hdrs: bool | None = None
    consumer_limits: ConsumerLimits | None = None
    metadata: dict[str, str] | None = None
    allow_msg_ttl: bool | None = None
    """Whether messages may be published with ``ttl=``. From server 2.11."""
    subject_delete_marker_ttl: float | None = None
    """How long a marker stands in for a subject's last, expired message. From server 2.11."""
    allow_msg_counter: bool | None = None
    """Whether each subject is a counter, for `JetStream.increment`. From server 2.12."""
    allow_atomic: bool | None = None
    """Whether it takes a `JetStream.batch`. From server 2.12."""
    allow_msg_schedules: bool | None = None
    """Whether messages may be published with ``schedule=``. From server 2.12."""
    persist_mode: Literal["default", "async"] | None = None
    """From server 2.12."""
    extra: dict[str, object] | None = None
    """Fields that moonlink does not know, exactly as they are in the server's JSON."""

    def __post_init__(self) -> None:
        checked_name("stream", self.name)
        check_fields(self)


@dataclass(frozen=True, kw_only=True, slots=True)
class ConsumerConfig:
    """A consumer's configuration. Times are seconds, and a limit of -1 means none."""

    durable_name: str | None = None
    """The name of a consumer that stays until it is deleted."""
    name: str | None = None
    """The name of one that is deleted when it is idle, which needs an ``inactive_threshold``."""
    description: str | None = None
    deliver_policy: DeliverPolicy | None = None
    """Where in the stream to start. By default, at its first message."""
    opt_start_seq: int | None = None
    opt_start_time: datetime | None = None
    ack_policy: Literal["explicit", "all", "none"] | None = None
    """Left out, a new consumer gets ``"explicit"``: each message needs its own ack."""
    ack_wait: float | None = None
    """How long after delivery an unacknowledged message is delivered again. 30 by default."""
    max_deliver: int | None = None
    backoff: list[float] | None = None
    """An ``ack_wait`` for each successive delivery. The first may not be below ``ack_wait``."""
    filter_subject: str | None = None
    filter_subjects: list[str] | None = None
    replay_policy: Literal["instant", "original"] | None = None
    sample_freq: str | None = None
    max_waiting: int | None = None
    """How many pulls may wait at once."""
    max_ack_pending: int | None = None
    """How many messages may be unacknowledged, over all workers. 1,000 by default."""
    headers_only: bool | None = None
    max_batch: int | None = None
    """The most that one pull may ask for. moonlink keeps to this and the next two by itself."""
    max_expires: float | None = None
    max_bytes: int | None = None
    inactive_threshold: float | None = None
    """How long it may go unread before the server deletes it. A consumer with neither name gets
    one made up, and five seconds by default."""
    num_replicas: int | None = None
    mem_storage: bool | None = None
    metadata: dict[str, str] | None = None
    pause_until: datetime | None = None
    """From server 2.11, as are the three fields below."""
    priority_groups: list[str] | None = None
    priority_policy: Literal["none", "overflow", "pinned_client", "prioritized"] | None = None
    priority_timeout: float | None = None
    """How long a pinned client may go without pulling before it loses the pin."""
    deliver_subject: str | None = None
    """Makes it a push consumer, which sends to this subject without being asked."""
    deliver_group: str | None = None
    """The queue group in which readers of a push consumer share its messages."""
    flow_control: bool | None = None
    """Whether a push consumer waits for its reader, at most 32 MiB ahead. It needs an
    ``idle_heartbeat``."""
    idle_heartbeat: float | None = None
    """How often a push consumer with nothing to send says so. After two in silence, a reader
    outside a ``deliver_group`` subscribes afresh and asks whether the consumer still exists."""
    extra: dict[str, object] | None = None
    """Fields that moonlink does not know, exactly as they are in the server's JSON."""

    def __post_init__(self) -> None:
        names = {name for name in (self.durable_name, self.name) if name is not None}
        for name in names:
            checked_name("consumer", name)
        if len(names) > 1:
            raise ValueError(f"name {self.name!r} and durable_name {self.durable_name!r} differ")
        if self.filter_subject and self.filter_subjects:
            raise ValueError("give either filter_subject or filter_subjects")
        check_fields(self)


def require_stated_lifetime(config: ConsumerConfig) -> None:
    """Either guess does harm: a consumer that is kept for nobody fills an interest stream."""
    if config.name is not None and config.durable_name is None and not config.inactive_threshold:
        raise ValueError(
            f"the server would delete consumer {config.name!r} after five idle seconds, and forget "
            f"its place: give durable_name={config.name!r} to keep it, or an inactive_threshold"
        )


def least_ttl(config: StreamConfig) -> float:
    """Return what the server silently raises a shorter ``ttl`` of a message to."""
    return 0 if config.max_msgs_per_subject == 1 else config.subject_delete_marker_ttl or 0


# What the server reports about accounts, streams and consumers. Times are seconds.


@dataclass(frozen=True, kw_only=True, slots=True)
class AccountLimits:
    """What an account may use. A limit of -1 means none."""

    max_memory: int
    max_storage: int
    max_streams: int
    max_consumers: int
    max_ack_pending: int
    memory_max_stream_bytes: int
    storage_max_stream_bytes: int
    max_bytes_required: bool


@dataclass(frozen=True, kw_only=True, slots=True)
class AccountUsage:
    """What an account uses, in all or in one tier."""

    memory: int
    storage: int
    reserved_memory: int = 0
    reserved_storage: int = 0
    streams: int
    consumers: int
    limits: AccountLimits


@dataclass(frozen=True, kw_only=True, slots=True)
class ApiStats:
    """The account's calls to the JetStream API."""

    level: int = 0
    """The server's API level: 0 for 2.10, 1 for 2.11, and rising."""
    total: int
    errors: int


@dataclass(frozen=True, kw_only=True, slots=True)
class AccountInfo(AccountUsage):
    """An account's use of JetStream."""

    domain: str | None = None
    api: ApiStats
    tiers: dict[str, AccountUsage] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class PeerInfo:
    """A replica other than the leader."""

    name: str
    current: bool
    offline: bool = False
    active: float
    """How long ago it was heard from."""
    lag: int = 0


@dataclass(frozen=True, kw_only=True, slots=True)
class ClusterInfo:
    """Which servers hold a stream or a consumer."""

    name: str | None = None
    leader: str | None = None
    replicas: list[PeerInfo] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, slots=True)
class SourceError:
    """Why a mirror or a source is not being copied."""

    code: int
    err_code: int | None = None
    description: str = ""


@dataclass(frozen=True, kw_only=True, slots=True)
class SourceInfo:
    """How far the copying of a mirror or a source has got."""

    name: str
    lag: int
    active: float
    """How long ago it was heard from. Negative if never."""
    filter_subject: str | None = None
    error: SourceError | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class StreamState:
    """What a stream holds."""

    messages: int
    bytes: int
    first_seq: int
    first_ts: datetime | None = None
    last_seq: int
    last_ts: datetime | None = None
    num_subjects: int = 0
    subjects: dict[str, int] = field(default_factory=dict)
    """Messages per subject, if `JetStream.stream_info` was given a ``subjects_filter``."""
    num_deleted: int = 0
    consumer_count: int


@dataclass(frozen=True, kw_only=True, slots=True)
class StreamInfo:
    """A stream, as the server saw it when asked."""

    config: StreamConfig
    created: datetime
    state: StreamState
    domain: str | None = None
    cluster: ClusterInfo | None = None
    mirror: SourceInfo | None = None
    sources: list[SourceInfo] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, slots=True)
class SequenceInfo:
    """One point in a consumer's progress, by its own count and by the stream's."""

    consumer_seq: int
    stream_seq: int
    last_active: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class PriorityGroupState:
    """Who is pinned in a priority group."""

    group: str
    pinned_client_id: str | None = None
    pinned_ts: datetime | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class ConsumerInfo:
    """A consumer, as the server saw it when asked."""

    stream_name: str
    name: str
    created: datetime
    config: ConsumerConfig
    delivered: SequenceInfo
    ack_floor: SequenceInfo
    """Everything up to here is acknowledged."""
    num_ack_pending: int
    """Delivered and not yet acknowledged."""
    num_redelivered: int
    num_waiting: int
    """Pulls that wait for messages."""
    num_pending: int
    """Not yet delivered."""
    cluster: ClusterInfo | None = None
    paused: bool = False
    pause_remaining: float = 0.0
    priority_groups: list[PriorityGroupState] = field(default_factory=list)


def filters_of(config: ConsumerConfig) -> list[str]:
    return config.filter_subjects or [config.filter_subject or ">"]


def covers(filters: Iterable[str], subject: str) -> bool:
    """Whether one of these matches all that ``subject`` does, which may have wildcards too."""
    wildcards = {"*": r"(?!>$)[^.]+", ">": ".+"}
    patterns = (
        r"\.".join(wildcards.get(token) or re.escape(token) for token in each.split("."))
        for each in filters
    )
    return any(re.fullmatch(pattern, subject) for pattern in patterns)
