"""The NATS client: Core NATS, and JetStream, key-value, objects and services above it."""

from . import wire
from ._client import Client
from ._connect import connect
from ._jetstream.config import (
    ConsumerConfig,
    ConsumerLimits,
    ExternalStream,
    Placement,
    Republish,
    StreamConfig,
    StreamSource,
    SubjectTransform,
)
from ._jetstream.consumer import Consumer, Messages
from ._jetstream.context import JetStream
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
from ._jetstream.info import (
    AccountInfo,
    AccountLimits,
    AccountUsage,
    ApiStats,
    ClusterInfo,
    ConsumerInfo,
    PeerInfo,
    PriorityGroupState,
    SequenceInfo,
    SourceError,
    SourceInfo,
    StreamInfo,
    StreamState,
)
from ._jetstream.message import JetStreamMsg, MsgMetadata, StoredMsg
from ._jetstream.ordered import OrderedMessages
from ._jetstream.publishing import PubAck, Publisher, PublishTicket
from ._kv.buckets import BucketStatus
from ._kv.entries import KeyExists, KeyOperation, KeyValueEntry
from ._kv.store import KeyValue, KeyValueStatus
from ._kv.watcher import Watcher
from ._message import Msg
from ._objects.errors import CorruptObject, ObjectNotFound, ObjectReplaced
from ._objects.reader import ObjectReader
from ._objects.records import ObjectInfo, ObjectLink
from ._objects.store import ObjectStore
from ._requests import ReplyTicket
from ._server_info import ServerInfo
from ._service.discovery import ServiceDirectory
from ._service.endpoints import ServiceGroup, ServiceRequest
from ._service.errors import ServiceError
from ._service.reports import (
    EndpointInfo,
    EndpointStats,
    ServiceIdentity,
    ServiceInfo,
    ServiceStats,
)
from ._service.service import Service
from ._subscription import Subscription

__all__ = [
    "AccountInfo",
    "AccountLimits",
    "AccountUsage",
    "AlreadyExists",
    "ApiStats",
    "BucketStatus",
    "Client",
    "ClusterInfo",
    "Consumer",
    "ConsumerConfig",
    "ConsumerInfo",
    "ConsumerLimits",
    "ConsumerNotFound",
    "CorruptObject",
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
    "KeyValueStatus",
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
    "ObjectStore",
    "OrderedMessages",
    "PeerInfo",
    "Placement",
    "PriorityGroupState",
    "PubAck",
    "PublishFailed",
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
    "wire",
]
