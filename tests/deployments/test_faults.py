"""What went wrong only on a cluster, behind a leaf node, or under load."""

import json
import os
import signal
from contextlib import aclosing

import pytest
import trio

from moonlink import Disconnected, State, Timeout, nats
from moonlink.nats._jetstream.prefetch import PullByteBudget
from tests.deployments.places import cluster, cluster_with_a_node_down, insist, leaf
from tests.stores.helpers import initial
from tests.support import real_nats_server

pytestmark = pytest.mark.slow


async def fill(js, subjects, size=0):
    async with js.publisher() as publisher:
        for subject in subjects:
            await publisher.publish(subject, bytes(size), timeout=30)


@pytest.mark.timeout(120)
async def test_a_node_that_is_catching_up_shortens_nothing_and_replays_nothing():
    async def backlog():
        async with js.ordered("KV_B", filter_subjects="$KV.B.few.*") as messages:
            return len([message async for message in messages.backlog()])

    async def watch():
        async with kv.watch("few.*") as watcher:
            return len(await initial(watcher))

    async def keys():
        return len(await kv.keys("few.*"))

    async def count(read):
        counts.append(await insist(read))

    async def listen():
        async with kv.watch("few.*", updates_only=True) as watcher:
            with trio.move_on_after(1.5):
                replayed.append(await watcher.receive())

    counts, replayed = [], []
    async with cluster_with_a_node_down("2.15") as place:
        js, kv = place.js, await place.js.key_value("B")
        await fill(js, [f"$KV.B.bulk.{number}" for number in range(8000)], size=2000)
        await fill(js, [*(f"$KV.B.few.{number}" for number in range(10)), "$KV.B.last"])
        await place.servers[2].start()
        async with trio.open_nursery() as nursery:
            for _ in range(20):
                for read in (backlog, watch, keys):
                    nursery.start_soon(count, read)
                nursery.start_soon(insist, listen)
                await trio.sleep(0.05)  # To spread them over the time that it catches up.
    assert (counts, replayed) == ([10] * 60, [])


async def test_a_put_fails_soon_after_its_leader_freezes():
    async with cluster("2.15") as place:
        number = int((await place.js.stream_info("OBJ_B")).cluster.leader[1:])
        leader, frozen_at = place.servers[number], []

        def progress(size):
            if not frozen_at:
                os.kill(leader.pid, signal.SIGSTOP)
                frozen_at.append(trio.current_time())

        async with nats.connect(place.servers[number - 1].url) as nc:
            store = await insist(lambda: nats.JetStream(nc, timeout=1).object_store("B"))
            try:
                with pytest.raises(Timeout, match="no chunk was stored for timeout=1"):
                    await store.put("a", bytes(30 * 2**20), progress=progress)
            finally:
                os.kill(leader.pid, signal.SIGCONT)


@pytest.mark.parametrize("allow_direct", [True, False])
async def test_no_call_on_a_store_makes_a_leaf_drop_its_link(allow_direct):
    async with leaf("2.15") as place:
        await place.admin.update_stream(nats.StreamConfig(name="KV_B", allow_direct=allow_direct))
        await fill(place.admin, [f"$KV.B.user.{number:050}" for number in range(20_000)])
        kv, value = await place.js.key_value("B"), bytes(900_000)
        revision = await kv.put("large", value)
        assert len(await kv.keys()) == 20_001
        async with kv.watch() as watcher:
            assert len(await initial(watcher)) == 20_001
        assert [entry.value for entry in await kv.history("large")] == [value]
        assert (await kv.get("large")).value == value
        assert (await kv.get("large", revision=revision)).value == value
        assert await kv.get("large", revision=1) is await kv.get("absent") is None
        with pytest.raises(nats.KeyExists):
            await kv.create("large", b"")
        store = await place.js.object_store("B")
        await store.put("wordy", b"", description="d" * 900_000)
        assert len((await store.info("wordy")).description) == 900_000


async def test_features_are_judged_by_jetstream_and_not_by_the_leaf():
    async with leaf("2.10", leaf_series="2.15") as place:
        with pytest.raises(nats.NotSupported, match=r"2\.11 or later, and this is 2\.10"):
            await (await place.js.key_value("B")).create("a", b"", ttl=1)
    async with leaf("2.15", leaf_series="2.10") as place:
        kv = await place.js.create_key_value("brief", marker_ttl=5)
        assert (await kv.status()).marker_ttl == 5


@pytest.mark.parametrize(("readers", "chunk_size"), [(24, 2**17), (100, 2**20)])
async def test_many_reads_at_once_do_not_get_the_client_dropped(readers, chunk_size):
    async def read():
        async with store.open("a") as stream:
            sizes.append(sum([len(piece) async for piece in stream]))

    sizes, size = [], 200 // readers * 2**20
    async with real_nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        store = await nats.JetStream(nc).create_object_store("B")
        await store.put("a", bytes(size), chunk_size=chunk_size)
        async with trio.open_nursery() as nursery:
            for _ in range(readers):
                nursery.start_soon(read)
        assert (sizes, nc.statistics().reconnects) == ([size] * readers, 0)
        assert not nats.JetStream(nc)._api.pull_budget.is_shared


async def test_many_direct_gets_at_once_do_not_get_the_client_dropped():
    async def get():
        counts.append(len(await js.get_messages("S")))

    counts = []
    async with real_nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        js = nats.JetStream(nc, timeout=30)
        await js.create_stream(nats.StreamConfig(name="S", allow_direct=True))
        await fill(js, ["S"] * 8, size=10**6)
        async with trio.open_nursery() as nursery:
            for _ in range(24):
                nursery.start_soon(get)
        assert (counts, nc.statistics().reconnects) == ([8] * 24, 0)


def test_busy_readers_soon_have_equal_shares_of_a_bounded_budget():
    budget, shares = PullByteBudget(), {}
    for reader in list(range(24)) * 20:
        budget.release(reader)
        shares[reader] = budget.share(for_backlog=True)
        budget.reserve(reader, shares[reader], for_backlog=True)
        assert sum(shares.values()) < 33 * 2**20
    assert max(shares.values()) < 2 * min(shares.values())


async def test_a_watchers_first_pulls_allow_for_the_large_values_that_come_later():
    async with real_nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        js = nats.JetStream(nc)
        kv = await js.create_key_value("B")
        await fill(js, [f"$KV.B.small.{number}" for number in range(20)])
        await fill(js, [f"$KV.B.large.{number}" for number in range(30)], size=900_000)
        async with kv.watch() as watcher, nc.subscribe("$JS.API.CONSUMER.MSG.NEXT.>") as pulls:
            assert len(await initial(watcher)) == 50
            batches = [json.loads(pulls.receive_nowait().data) for _ in range(pulls.pending)]
    assert 0 < max(each["batch"] for each in batches if "max_bytes" not in each) < 10


async def test_a_put_fails_soon_after_the_clients_own_server_dies():
    async def source():
        yield bytes(2**17 + 1)
        await server.kill()
        await nc.wait_state(State.RECONNECTING)
        yield bytes(2**20)

    async with real_nats_server(jetstream=True) as server, nats.connect(server.url) as nc:
        await nats.JetStream(nc).create_object_store("B")
        store = await nats.JetStream(nc, timeout=0.5).object_store("B")
        async with aclosing(source()) as pieces:
            with pytest.raises((Timeout, Disconnected)), trio.fail_after(6):
                await store.put("a", pieces)
