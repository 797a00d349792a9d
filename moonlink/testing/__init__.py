"""Brokers and faults for testing services that use moonlink."""

from moonlink.testing._proxy import FaultProxy, fault_proxy

__all__ = [
    "FaultProxy",
    "fault_proxy",
]
