"""Brokers and faults for testing services that use moonlink."""

from moonlink.testing._nats_peer import NatsPeer, nats_peer
from moonlink.testing._nats_server import NatsServer, nats_server
from moonlink.testing._proxy import FaultProxy, fault_proxy

__all__ = [
    "FaultProxy",
    "NatsPeer",
    "NatsServer",
    "fault_proxy",
    "nats_peer",
    "nats_server",
]
