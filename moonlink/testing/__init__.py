"""Brokers, faults and messages for testing services that use moonlink."""

from moonlink._common.package import adopt_exports as _adopt_exports
from moonlink.testing._answers import Answer
from moonlink.testing._nats_cluster import NatsCluster, nats_cluster
from moonlink.testing._nats_messages import jetstream_message, nats_message, service_request
from moonlink.testing._nats_peer import NatsPeer, nats_peer
from moonlink.testing._nats_server import NatsServer, nats_server
from moonlink.testing._proxy import FaultProxy, fault_proxy
from moonlink.testing._stomp_messages import stomp_message
from moonlink.testing._stomp_peer.peer import StompPeer, stomp_peer

__all__ = [
    "Answer",
    "FaultProxy",
    "NatsCluster",
    "NatsPeer",
    "NatsServer",
    "StompPeer",
    "fault_proxy",
    "jetstream_message",
    "nats_cluster",
    "nats_message",
    "nats_peer",
    "nats_server",
    "service_request",
    "stomp_message",
    "stomp_peer",
]

_adopt_exports(__name__)
