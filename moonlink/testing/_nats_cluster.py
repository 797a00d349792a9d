"""A cluster of real nats-servers on loopback.

Its state is read from the monitoring pages, which answer whatever logins the config asks for.
"""

import http.client
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any, TypeVar

import trio

from moonlink import MoonlinkError, Timeout, nats
from moonlink._common.options import require_count, require_instance
from moonlink.testing._nats_server import NatsServer, find_executable, prepared_server, read_page
from moonlink.testing._ports import LOOPBACK, reserved_port

_TIMEOUT_SECONDS = 60.0
"""An election begins after 4 to 9 s of silence, and may have to be repeated."""
_POLL_SECONDS = 0.02
_STATISTICS_SPREAD_SECONDS = 2.0
_IMPOSSIBLE_STREAM = b'{"name":"PROBE","placement":{"tags":["nowhere"]}}'
# nats-server 2.10 starts the goroutine that sends its Raft messages just before it stores the
# account that this needs. If another thread runs it first, that node is never heard by its peers.
_ONE_THREAD = {"GOMAXPROCS": "1"}

_T = TypeVar("_T")


class NatsCluster:
    """A running `nats_cluster`."""

    def __init__(self, nodes: dict[str, NatsServer], jetstream: bool) -> None:
        self._nodes = nodes
        self._jetstream = jetstream

    @property
    def nodes(self) -> list[NatsServer]:
        """The servers, which are named ``n0``, ``n1`` and so on. Each can be ended and started."""
        return list(self._nodes.values())

    @property
    def urls(self) -> list[str]:
        """The nodes' addresses for clients, whether they are running or not."""
        return [node.url for node in self.nodes]

    async def leader(self, stream: str, consumer: str | None = None) -> NatsServer:
        """Return the node that leads a stream, or one of its consumers.

        It waits for an election to end, and raises `RuntimeError` after a minute without a leader.
        If no running node holds the stream or the consumer, that is a `LookupError`. Cancelling
        changes nothing.
        """
        what = f"stream {stream!r}"
        if consumer is not None:
            what = f"consumer {consumer!r} of {what}"

        async def sole_leader() -> NatsServer | None:
            views = [
                (name, leader)
                for name, node in self._running().items()
                for group, leader in _leaders(await _jetstream_page(node))
                if group == (stream, consumer)
            ]
            if not views:
                raise LookupError(f"no running node holds the {what}")
            # The others go on naming a dead leader, so only a node's word about itself counts.
            claims = [name for name, leader in views if leader == name]
            return self._nodes[claims[0]] if len(claims) == 1 else None

        return await _poll(sole_leader, f"the {what} has no single leader")

    async def wait_ready(self) -> None:
        """Wait until the running nodes have found each other, elected leaders and caught up.

        It raises `RuntimeError` after a minute, as when most nodes are down. Cancelling changes
        nothing.
        """
        await _poll(self._is_routed, "the nodes have not found each other")
        if self._jetstream:
            await _poll(self._is_led, "JetStream has no leader")
            await _poll(self._has_caught_up, "a stream or a consumer lacks a leader or is behind")
            if self._running() == self._nodes:
                await _poll(self._can_place_streams, "JetStream counts a node as offline")

    async def rolling_restart(self) -> None:
        """Restart the nodes one after another, as an upgrade does. All must be running.

        Each enters lame duck mode, restarts when its clients have left, and catches up before the
        next one's turn. Cancelling may leave one node in lame duck mode, stopped or starting.
        """
        if stopped := sorted(self._nodes.keys() - self._running().keys()):
            raise RuntimeError(f"a rolling restart needs every node: start {', '.join(stopped)}")
        await self.wait_ready()
        for node in self.nodes:
            await _retire(node)
            await node.restart()
            await self.wait_ready()

    def _running(self) -> dict[str, NatsServer]:
        return {name: node for name, node in self._nodes.items() if node.running}

    async def _is_routed(self) -> bool:
        nodes = self._running().values()
        for node in nodes:
            routes = (await read_page(node, "/routez"))["routes"] or []
            # From 2.10 a pair of servers has a pool of routes, and one for the system account.
            pool = (await read_page(node, "/varz"))["cluster"].get("pool_size", 0)
            if len(routes) != (len(nodes) - 1) * (max(pool, 0) + 1):
                return False
        return True

    async def _is_led(self) -> bool:
        views = {
            name: (await read_page(node, "/jsz")).get("meta_cluster", {})
            for name, node in self._running().items()
        }
        leaders = {view.get("leader") for view in views.values()}
        if len(leaders) != 1 or (leader := leaders.pop()) not in views:
            return False
        current = {peer["name"] for peer in views[leader].get("replicas", []) if peer["current"]}
        return current | {leader} >= views.keys()

    async def _has_caught_up(self) -> bool:
        running = self._running()
        for node in running.values():
            if any(leader not in running for _, leader in _leaders(await _jetstream_page(node))):
                return False
            if (await read_page(node, "/healthz"))["status"] != "ok":
                return False
        return True

    async def _can_place_streams(self) -> bool:
        # The leader passes over a node until its statistics come, up to a second after Raft is
        # ready. No monitoring page shows that, but the refusal of an impossible stream does.
        try:
            async with nats.connect(self.urls) as nc:
                refusal = await nc.request("$JS.API.STREAM.CREATE.PROBE", _IMPOSSIBLE_STREAM)
        except Timeout:
            return False
        except MoonlinkError:
            pass
        else:
            if b"peer offline" in refusal.data or b"temporarily unavailable" in refusal.data:
                return False
            if b"tags not matched" in refusal.data:
                return True
        # The config keeps a client with no login from asking.
        await trio.sleep(_STATISTICS_SPREAD_SECONDS)
        return True


async def _jetstream_page(node: NatsServer) -> Any:
    return await read_page(node, "/jsz?accounts=true&streams=true&consumers=true")


def _leaders(page: Any) -> Iterator[tuple[tuple[str, str | None], str | None]]:
    """Yield each stream and consumer that a node holds, with the leader that it knows of."""
    for account in page.get("account_details", ()):
        for stream in account.get("stream_detail", ()):
            yield (stream["name"], None), stream.get("cluster", {}).get("leader")
            for consumer in stream.get("consumer_detail", ()):
                yield (stream["name"], consumer["name"]), consumer.get("cluster", {}).get("leader")


async def _retire(node: NatsServer) -> None:
    """Put a node in lame duck mode, and wait until it has handed over its work."""

    async def has_clients() -> bool:
        return bool((await read_page(node, "/connz?limit=1"))["total"])

    async def is_done() -> bool:
        # It hands its streams over before it warns its clients, and then waits 10 s even if they
        # have all left. With no client it exits by itself.
        return not node.running or (had_clients and not await has_clients())

    had_clients = await has_clients()
    await node.lame_duck()
    await _poll(is_done, "a node in lame duck mode still has clients")


async def _poll(look: Callable[[], Awaitable[_T | None]], failure: str) -> _T:
    with trio.move_on_after(_TIMEOUT_SECONDS):
        while True:
            with suppress(OSError, http.client.HTTPException):  # A node is ending or starting.
                if found := await look():
                    return found
            await trio.sleep(_POLL_SECONDS)
    raise RuntimeError(f"after {_TIMEOUT_SECONDS:g} s, {failure}")


@asynccontextmanager
async def nats_cluster(
    size: int = 3,
    *,
    jetstream: bool = True,
    config: str = "",
    executable: str | os.PathLike[str] | None = None,
) -> AsyncIterator[NatsCluster]:
    """Run ``size`` real nats-servers as one cluster, and wait until it is ready for use.

    Each node is a `nats_server` with these options. The cluster adds ``server_name`` and the
    ``cluster`` block to ``config``. It needs the real clock. Leaving the block, also by
    cancellation, kills the nodes and deletes their stores.
    """
    require_count("size", size)
    if size < 2:
        raise ValueError("size must be at least 2: for one server, use nats_server()")
    require_instance("jetstream", jetstream, bool)
    program = find_executable(executable)
    async with AsyncExitStack() as stack:
        addresses = [f"{LOOPBACK}:{stack.enter_context(reserved_port())}" for _ in range(size)]
        routes = ", ".join(f'"nats://{address}"' for address in addresses)
        nodes = {}
        for index, address in enumerate(addresses):
            name = f"n{index}"
            membership = (
                f"server_name: {name}\n"
                f'cluster {{ name: tests, listen: "{address}", routes: [{routes}] }}\n'
            )
            node = prepared_server(
                program, jetstream, config, membership, _ONE_THREAD if jetstream else {}
            )
            nodes[name] = await stack.enter_async_context(node)
        try:
            # All at once: a node that calls its first election alone waits 4 to 9 s for the next.
            async with trio.open_nursery() as nursery:
                for each in nodes.values():
                    nursery.start_soon(each.start)
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None  # The nodes are alike, and so are their errors.
        cluster = NatsCluster(nodes, jetstream)
        await cluster.wait_ready()
        yield cluster
