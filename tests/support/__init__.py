"""What the tests share. tests/conftest.py lists it."""

from tests.support.certificates import Certificates
from tests.support.executables import nats_executable
from tests.support.servers import eventually, monitor, port_of, real_nats_cluster, real_nats_server

__all__ = [
    "Certificates",
    "eventually",
    "monitor",
    "nats_executable",
    "port_of",
    "real_nats_cluster",
    "real_nats_server",
]
