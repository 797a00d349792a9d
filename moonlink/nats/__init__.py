"""The NATS client: Core NATS, and JetStream, key-value, objects and services above it."""

from .._common.package import adopt_exports as _adopt_exports
from . import wire
from ._core.auth import Credentials
from ._core.client import Client
from ._core.connect import connect, connect_context
from ._core.errors import ServiceError
from ._core.message import Msg
from ._core.protocol import ServerInfo
from ._core.requests import ReplyTicket
from ._core.subscription import Subscription
from ._facade import JetStream
from ._jetstream.batch import Batch
from ._jetstream.config import (
    AccountInfo,
    AccountLimits,
    AccountUsage,
    ApiStats,
    ClusterInfo,
    ConsumerConfig,
    ConsumerInfo,
    ConsumerLimits,
    DeliverPolicy,
    ExternalStream,
    PeerInfo,
    Placement,
    PriorityGroupState,
    Republish,
    SequenceInfo,
    SourceError,
    SourceInfo,
    StreamConfig,
    StreamInfo,
    StreamSource,
    StreamState,
    SubjectTransform,
)
from ._jetstream.consumer import Consumer, Messages
from ._jetstream.errors import (
    AlreadyExists,
    ConsumerNotFound,
    JetStreamError,
    JetStreamNotEnabled,
    MessageNotFound,
    NotFound,
    NotSupported,
    PublishFailed,
    StreamNotFound,
    WrongLastSequence,
)
from ._jetstream.message import JetStreamMsg, MsgMetadata, StoredMsg
from ._jetstream.ordered import OrderedMessages
from ._jetstream.publisher import Publisher, PublishTicket
from ._jetstream.publishing import BatchPublishOptions, PubAck, PublishOptions
from ._service.discovery import (
    EndpointInfo,
    EndpointStats,
    ServiceDirectory,
    ServiceIdentity,
    ServiceInfo,
    ServiceStats,
)
from ._service.endpoints import ServiceGroup, ServiceHandler, ServiceRequest
from ._service.service import Service
from ._stores.buckets import BucketOptions, BucketStatus
from ._stores.kv.entries import KeyExists, KeyOperation, KeyValueEntry
from ._stores.kv.lease import Lease, LeaseLost
from ._stores.kv.management import KeyValueOptions
from ._stores.kv.store import KeyValue, KeyValueStatus
from ._stores.kv.view import KeyValueView
from ._stores.objects.index import (
    ChangeInDoubt,
    CorruptObject,
    ObjectInfo,
    ObjectLink,
    ObjectNotFound,
    ObjectReplaced,
)
from ._stores.objects.reader import ObjectReader
from ._stores.objects.store import ObjectStore
from ._stores.objects.upload import AsyncFile, ObjectSource, Progress
from ._stores.watcher import Watcher

__all__ = [
    "AccountInfo",
    "AccountLimits",
    "AccountUsage",
    "AlreadyExists",
    "ApiStats",
    "AsyncFile",
    "Batch",
    "BatchPublishOptions",
    "BucketOptions",
    "BucketStatus",
    "ChangeInDoubt",
    "Client",
    "ClusterInfo",
    "Consumer",
    "ConsumerConfig",
    "ConsumerInfo",
    "ConsumerLimits",
    "ConsumerNotFound",
    "CorruptObject",
    "Credentials",
    "DeliverPolicy",
    "EndpointInfo",
    "EndpointStats",
    "ExternalStream",
    "JetStream",
    "JetStreamError",
    "JetStreamMsg",
    "JetStreamNotEnabled",
    "KeyExists",
    "KeyOperation",
    "KeyValue",
    "KeyValueEntry",
    "KeyValueOptions",
    "KeyValueStatus",
    "KeyValueView",
    "Lease",
    "LeaseLost",
    "MessageNotFound",
    "Messages",
    "Msg",
    "MsgMetadata",
    "NotFound",
    "NotSupported",
    "ObjectInfo",
    "ObjectLink",
    "ObjectNotFound",
    "ObjectReader",
    "ObjectReplaced",
    "ObjectSource",
    "ObjectStore",
    "OrderedMessages",
    "PeerInfo",
    "Placement",
    "PriorityGroupState",
    "Progress",
    "PubAck",
    "PublishFailed",
    "PublishOptions",
    "PublishTicket",
    "Publisher",
    "ReplyTicket",
    "Republish",
    "SequenceInfo",
    "ServerInfo",
    "Service",
    "ServiceDirectory",
    "ServiceError",
    "ServiceGroup",
    "ServiceHandler",
    "ServiceIdentity",
    "ServiceInfo",
    "ServiceRequest",
    "ServiceStats",
    "SourceError",
    "SourceInfo",
    "StoredMsg",
    "StreamConfig",
    "StreamInfo",
    "StreamNotFound",
    "StreamSource",
    "StreamState",
    "SubjectTransform",
    "Subscription",
    "Watcher",
    "WrongLastSequence",
    "connect",
    "connect_context",
    "wire",
]

_adopt_exports(__name__)
