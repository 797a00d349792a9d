"""pytest fixtures for moonlink's test brokers. They are async, so a test needs pytest-trio.

pytest loads this module in every project that has moonlink installed. It stands outside the
package, and imports it only inside the fixtures, so that it costs nothing until one is used.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from moonlink.testing import FaultProxy, NatsPeer, NatsServer, StompPeer


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "nats_server(jetstream=False, config='', executable=None): "
        "options for the nats_server fixture",
    )


@pytest.fixture
async def nats_peer() -> AsyncIterator[NatsPeer]:
    """An in-process Core NATS server."""
    from moonlink import testing

    async with testing.nats_peer() as peer:
        yield peer


@pytest.fixture
async def stomp_peer() -> AsyncIterator[StompPeer]:
    """An in-process STOMP broker."""
    from moonlink import testing

    async with testing.stomp_peer() as peer:
        yield peer


@pytest.fixture
def nats_server_executable() -> str | None:
    """The program that ``nats_server`` runs. Override this to provide one in your own way."""
    return None


@pytest.fixture
async def nats_server(
    request: pytest.FixtureRequest, nats_server_executable: str | None
) -> AsyncIterator[NatsServer]:
    """The real nats-server, set up by ``@pytest.mark.nats_server(jetstream=..., config=...)``."""
    from moonlink import testing

    # The marks come nearest first, and the nearest has the last word.
    marks = reversed(list(request.node.iter_markers("nats_server")))
    options = {name: value for mark in marks for name, value in mark.kwargs.items()}
    options.setdefault("executable", nats_server_executable)
    async with testing.nats_server(**options) as server:
        yield server


@pytest.fixture
async def fault_proxy(nats_server: NatsServer) -> AsyncIterator[FaultProxy]:
    """A fault proxy in front of the ``nats_server`` fixture."""
    from moonlink import testing

    async with testing.fault_proxy(nats_server.url) as proxy:
        yield proxy
