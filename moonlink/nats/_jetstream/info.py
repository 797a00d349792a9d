"""What the server reports about accounts, streams and consumers. Times are seconds."""

from dataclasses import dataclass, field
from datetime import datetime

from .config import ConsumerConfig, StreamConfig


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
