"""Real nats-servers, alone and in clusters."""

import inspect
import shlex
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import trio

from moonlink import nats, testing
from moonlink.testing._ports import LOOPBACK, reserved_port
from tests.support.executables import nats_executable


def real_nats_server(*, series=None, **options):
    """`testing.nats_server` with the tests' own program."""
    return testing.nats_server(executable=nats_executable(series), **options)


def port_of(url):
    return urlsplit(url).port


async def monitor(server, path):
    """A monitoring page such as "/varz", parsed."""
    return await server._monitor(path)


async def eventually(condition, timeout=20):
    """Poll a plain or async function until it gives something true, for what has no event."""
    with trio.fail_after(timeout):
        while True:
            result = condition()
            if inspect.isawaitable(result):
                result = await result
            if result:
                return result
            await trio.sleep(0.01)


class Cluster(list):
    """The servers of a cluster, which are named n0, n1 and so on."""

    def __init__(self, jetstream):
        self._jetstream = jetstream

    @property
    def urls(self):
        return [server.url for server in self]

    async def wait_ready(self):
        """Wait until the running servers all have routes to each other, and can hold a stream."""
        await eventually(self._routed)
        if self._jetstream:
            await eventually(self._led)
            if all(server.running for server in self):
                await eventually(self._all_online)

    def _running(self):
        return {f"n{index}": server for index, server in enumerate(self) if server.running}

    async def _routed(self):
        servers = self._running().values()
        for server in servers:
            routes = (await monitor(server, "/routez"))["routes"] or []
            varz = await monitor(server, "/varz")
            others = len(servers) - 1
            # From 2.10 a pair of servers has a pool of routes, and one for the system account.
            pool = varz["cluster"].get("pool_size", 0)
            if len(routes) != others * (max(pool, 0) + 1):
                return False
        return True

    async def _led(self):
        running = self._running()
        views = {
            name: (await monitor(server, "/jsz")).get("meta_cluster", {})
            for name, server in running.items()
        }
        leader, *others = {view.get("leader") for view in views.values()}
        if others or leader not in running:
            return False
        current = {peer["name"] for peer in views[leader].get("replicas", []) if peer["current"]}
        return current | {leader} >= running.keys()

    async def _all_online(self):
        # The leader passes over a peer until its statistics come, up to a second after Raft is
        # ready. No monitoring page shows that, but the refusal of an impossible stream does.
        impossible = b'{"name":"PROBE","placement":{"tags":["nowhere"]}}'
        async with nats.connect(self.urls) as nc:
            refusal = await nc.request("$JS.API.STREAM.CREATE.PROBE", impossible)
        return b"tags not matched" in refusal.data and b"peer offline" not in refusal.data


@contextmanager
def _one_thread_at_a_time(executable):
    """A launcher that keeps nats-server 2.10 out of a race in its own start-up.

    The goroutine that sends its Raft messages is started just before the system account that it
    needs is stored. If it gets there first, as it may on a busy machine, that server is never
    heard by its peers.
    """
    with tempfile.TemporaryDirectory() as directory:
        launcher = Path(directory, "nats-server")
        launcher.write_text(f'#!/bin/sh\nGOMAXPROCS=1 exec {shlex.quote(str(executable))} "$@"\n')
        launcher.chmod(0o700)
        yield launcher


@asynccontextmanager
async def nats_cluster(size=3, *, jetstream=False, config="", series=None):
    """A cluster that is ready for use. Every server gets ``config``."""
    async with AsyncExitStack() as stack:
        addresses = [f"{LOOPBACK}:{stack.enter_context(reserved_port())}" for _ in range(size)]
        routes = ", ".join(f'"nats://{address}"' for address in addresses)
        executable = nats_executable(series)
        if jetstream and series in ("2.10", None):  # the default program may be a 2.10 too
            executable = stack.enter_context(_one_thread_at_a_time(executable))
        nodes = {}

        async def start(index):
            membership = f"""
                server_name: n{index}
                cluster {{ name: tests, listen: "{addresses[index]}", routes: [{routes}] }}
            """
            node = testing.nats_server(
                executable=executable, jetstream=jetstream, config=membership + config
            )
            nodes[index] = await stack.enter_async_context(node)

        # All at once: a server that calls its first election alone waits 4 to 9 s for the next.
        async with trio.open_nursery() as nursery:
            for index in range(size):
                nursery.start_soon(start, index)
        cluster = Cluster(jetstream)
        cluster.extend(nodes[index] for index in range(size))
        await cluster.wait_ready()
        yield cluster
