"""The peer in the place of a server, so that one test runs on both."""

import math
from contextlib import asynccontextmanager, suppress

import pytest
import trio
import trio.testing

from moonlink import nats, testing
from moonlink.testing._peer import Peer


def _run_on_mock_clock(main, clock, instruments):
    clock = clock or trio.testing.MockClock(autojump_threshold=0)
    return trio.run(main, clock=clock, instruments=instruments)


PEER = pytest.param("peer", marks=pytest.mark.trio(run=_run_on_mock_clock))


def use_real_time():
    """For sockets, threads and stalls, for which a mock clock would not wait."""
    clock = trio.lowlevel.current_clock()
    if isinstance(clock, trio.testing.MockClock):
        clock.autojump_threshold, clock.rate = math.inf, 1


class PeerAsServer:
    def __init__(self, peer):
        self._peer = peer
        self.dial = peer.dial

    @property
    def url(self):
        use_real_time()
        return self._peer.url

    async def restart(self):
        self._peer.restart()
        await trio.testing.wait_all_tasks_blocked()

    async def subscription_count(self):
        return sum(map(len, self._peer._by_prefix.values()))


class _Relay(Peer):
    """A `fault_proxy` with no socket."""

    def __init__(self, server):
        super().__init__()
        self._server = server

    async def _serve(self, connection):
        async def pass_back():
            async for data in upstream:
                connection.send(data)
            nursery.cancel_scope.cancel()

        async with await self._server.dial("", 0) as upstream, trio.open_nursery() as nursery:
            nursery.start_soon(pass_back)
            with suppress(trio.BrokenResourceError):
                while data := await connection.receive():
                    await upstream.send_all(data)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def peer_as_server():
    async with testing.nats_peer(jetstream=True) as peer:
        yield PeerAsServer(peer)


def proxy_for(server):
    if isinstance(server, PeerAsServer):
        return _Relay(server)._running()
    return testing.fault_proxy(server.url)


def connect_to(place, **options):
    """To a server or a proxy. The peer's need no socket, so the mock clock stays."""
    if hasattr(place, "dial"):
        return nats.connect("nats://127.0.0.1:4222", dial=place.dial, **options)
    return nats.connect(place.url, **options)
