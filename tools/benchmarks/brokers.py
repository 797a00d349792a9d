"""The real brokers, each running only while a workload needs it."""

import tempfile
from contextlib import asynccontextmanager, closing
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import trustme

from moonlink import testing
from tests.stomp.brokers import LOGIN, activemq

from .job import Job
from .raw import RawNats, RawStomp


@dataclass(frozen=True)
class Broker:
    address: dict = field(default_factory=dict)
    """The fields of a `Job` that lead to it."""
    monitor_port: int | None = None
    version: str | None = None


@asynccontextmanager
async def _nats(config="", **address):
    config += "\nmax_pending: 2GB"  # For the feeder that does not wait.
    async with testing.nats_server(jetstream=True, config=config) as server:
        address["port"] = urlsplit(server.url).port
        with closing(RawNats(Job("", **address))) as raw:
            version = raw.version
        yield Broker(address, urlsplit(server.monitor_url).port, version)


@asynccontextmanager
async def _nats_with_tls():
    with tempfile.TemporaryDirectory() as name:
        ca_file, server_file, authority = (
            Path(name, "ca.pem"),
            Path(name, "server.pem"),
            trustme.CA(),
        )
        authority.cert_pem.write_to_path(ca_file)
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(server_file)
        config = f'tls {{ cert_file: "{server_file}", key_file: "{server_file}" }}'
        async with _nats(config, tls=True, ca_file=str(ca_file)) as broker:
            yield broker


@asynccontextmanager
async def _activemq():
    with activemq() as broker:
        address = {"port": broker.port, **LOGIN}
        # Let the JVM compile its hot paths now, not in the first contestant's time.
        with closing(RawStomp(Job("", **address))) as raw:
            raw.fill(20_000)
            raw.empty()
        yield Broker(address, version=raw.version)


@asynccontextmanager
async def _no_broker():
    yield Broker()


LAUNCHERS = {"nats": _nats, "nats-tls": _nats_with_tls, "activemq": _activemq, None: _no_broker}
