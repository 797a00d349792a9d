"""pytest fixtures for moonlink's test brokers. They are async, so a test needs pytest-trio.

pytest loads this module in every project that has moonlink installed. It stands outside the
package, and imports it only inside the fixtures, so that it costs nothing until one is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from moonlink.testing import FaultProxy, NatsCluster, NatsPeer, NatsServer, StompPeer


def pytest_configure(config: pytest.Config) -> None:
    for fixture in ("nats_peer", "stomp_peer", "nats_server", "nats_cluster"):
        config.addinivalue_line(
            "markers",
            f"{fixture}(**options): the {fixture} fixture's options, "
            f"as for moonlink.testing.{fixture}()",
        )


def _options(request: pytest.FixtureRequest, marker: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    # The marks come nearest first, and the nearest has the last word.
    for mark in reversed(list(request.node.iter_markers(marker))):
        if mark.args:
            raise TypeError(f"the {marker} marker takes only keyword arguments, not {mark.args}")
        options |= mark.kwargs
    return options


@pytest.fixture
async def nats_peer(request: pytest.FixtureRequest) -> AsyncIterator[NatsPeer]:
    """An in-process NATS server, set up by ``@pytest.mark.nats_peer(...)``."""
    from moonlink import testing

    async with testing.nats_peer(**_options(request, "nats_peer")) as peer:
        yield peer


@pytest.fixture
async def stomp_peer(request: pytest.FixtureRequest) -> AsyncIterator[StompPeer]:
    """An in-process STOMP broker, set up by ``@pytest.mark.stomp_peer(...)``."""
    from moonlink import testing

    async with testing.stomp_peer(**_options(request, "stomp_peer")) as peer:
        yield peer


@pytest.fixture
def nats_server_executable() -> str | None:
    """The program for ``nats_server`` and ``nats_cluster``. Override this to provide your own."""
    return None


@pytest.fixture
async def nats_server(
    request: pytest.FixtureRequest, nats_server_executable: str | None
) -> AsyncIterator[NatsServer]:
    """The real nats-server, set up by ``@pytest.mark.nats_server(jetstream=..., config=...)``."""
    from moonlink import testing

    options = _options(request, "nats_server")
    options.setdefault("executable", nats_server_executable)
    async with testing.nats_server(**options) as server:
        yield server


@pytest.fixture
async def nats_cluster(
    request: pytest.FixtureRequest, nats_server_executable: str | None
) -> AsyncIterator[NatsCluster]:
    """A cluster of real nats-servers, set up by ``@pytest.mark.nats_cluster(size=..., ...)``."""
    from moonlink import testing

    options = _options(request, "nats_cluster")
    options.setdefault("executable", nats_server_executable)
    async with testing.nats_cluster(**options) as cluster:
        yield cluster


@pytest.fixture
async def fault_proxy(nats_server: NatsServer) -> AsyncIterator[FaultProxy]:
    """A fault proxy in front of the ``nats_server`` fixture."""
    from moonlink import testing

    async with testing.fault_proxy(nats_server.url) as proxy:
        yield proxy
