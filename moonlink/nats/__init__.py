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
from ._message import Msg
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
    "Client",
    "ClusterInfo",
    "Consumer",
    "ConsumerConfig",
    "ConsumerInfo",
    "ConsumerLimits",
    "ConsumerNotFound",
    "EndpointInfo",
    "EndpointStats",
    "ExternalStream",
    "JetStream",
    "JetStreamError",
    "JetStreamMsg",
    "JetStreamNotEnabled",
    "MessageNotFound",
    "Messages",
    "Msg",
    "MsgMetadata",
    "NotFound",
    "NotSupported",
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
    "WrongLastSequence",
    "connect",
    "wire",
]
