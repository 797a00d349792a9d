"""Leases: one holder at a time, whatever becomes of the holder, the link or the leader."""

import itertools
import time

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import Disconnected, Reconnect, State, nats
from tests.jetstream.helpers import newest, newest_and_peer
from tests.jetstream.peer import PEER, connect_to, use_real_time
from tests.support import eventually, real_nats_cluster

on_the_peer = pytest.mark.parametrize("series", [PEER])


class Holders:
    """Fails as soon as two tasks are in their blocks at once."""

    def __init__(self):
        self.tokens, self.lost, self.inside = [], 0, False

    async def hold(self, kv, ttl, body, task_status=trio.TASK_STATUS_IGNORED):
        try:
            async with kv.lease("leader", ttl=ttl) as lease:
                assert not self.inside
                self.inside = True
                self.tokens.append(lease.revision)
                task_status.started()
                try:
                    await body()
                finally:
                    self.inside = False
        except nats.LeaseLost:
            self.lost += 1

    def assert_tokens_rise(self):
        assert all(a < b for a, b in itertools.pairwise(self.tokens))


async def test_a_release_hands_over_at_once_and_the_token_rises(kv):
    holders = Holders()
    with trio.fail_after(10):  # Far less than one ttl.
        async with trio.open_nursery() as nursery:
            for _ in range(6):
                nursery.start_soon(holders.hold, kv, 600, kv.status)
    assert (len(holders.tokens), holders.lost) == (6, 0)
    holders.assert_tokens_rise()


async def test_it_is_renewed_and_a_waiter_does_not_poll(kv, server):
    holders = Holders()
    async with connect_to(server) as nc, trio.open_nursery() as nursery:
        same = await nats.JetStream(nc).key_value("config")
        await nursery.start(holders.hold, kv, 1, lambda: trio.sleep(2.5))
        nursery.start_soon(holders.hold, same, 1, trio.lowlevel.checkpoint)
        await trio.sleep(0.5)
        sent = nc.statistics().messages_sent
        await trio.sleep(1.5)
        assert (len(holders.tokens), nc.statistics().messages_sent) == (1, sent)
    assert (len(holders.tokens), holders.lost) == (2, 0)


async def test_on_a_silent_network_the_body_ends_before_a_waiter_takes_over(kv, proxy):
    holders = Holders()
    async with connect_to(proxy) as nc:
        async with trio.open_nursery() as nursery:
            cut_off = await nats.JetStream(nc).key_value("config")
            await nursery.start(holders.hold, cut_off, 1, trio.sleep_forever)
            proxy.pause()
            with trio.fail_after(3):
                await holders.hold(kv, 1, trio.lowlevel.checkpoint)
        proxy.resume()
    assert (len(holders.tokens), holders.lost) == (2, 1)
    holders.assert_tokens_rise()


async def test_a_cut_link_does_not_cost_the_lease(kv, proxy):
    async with connect_to(proxy) as nc:
        same = await nats.JetStream(nc).key_value("config")
        async with same.lease("a", ttl=1.5) as lease:
            proxy.cut()
            await trio.sleep(2)
            assert (await kv.get("a")).revision > lease.revision


@newest_and_peer
async def test_after_a_stalled_loop_the_first_checkpoint_cancels_the_body(kv):
    use_real_time()
    reached = []
    with pytest.raises(nats.LeaseLost, match="'a'"):  # noqa: PT012
        async with kv.lease("a", ttl=0.5):
            time.sleep(0.6)
            await trio.lowlevel.checkpoint()
            reached.append("the next line")
    assert not reached


@newest_and_peer
async def test_a_key_that_somebody_overwrites_is_lost_and_left_as_it_is(kv):
    with pytest.raises(nats.LeaseLost, match="changed or removed"):  # noqa: PT012
        async with kv.lease("a", ttl=0.9):
            await kv.put("a", b"mine")
            await trio.sleep_forever()
    with trio.move_on_after(1) as waiting:
        async with kv.lease("a", ttl=0.2):
            pass
    assert waiting.cancelled_caught
    assert (await kv.get("a")).value == b"mine"


@newest_and_peer
async def test_an_exception_or_a_cancellation_releases_it(kv):
    with pytest.raises(KeyError):
        async with kv.lease("a", ttl=600):
            raise KeyError
    with trio.CancelScope() as scope:
        async with kv.lease("a", ttl=600):
            scope.cancel()
            await trio.sleep_forever()
    assert await kv.keys() == []


@newest_and_peer
@pytest.mark.parametrize(
    ("options", "setting"), [({"ttl": 5}, "max_age"), ({"storage": "memory"}, "storage='file'")]
)
async def test_a_bucket_that_cannot_be_safe_is_refused(js, options, setting):
    kv = await js.create_key_value("unsafe", **options)
    with pytest.raises(ValueError, match=setting):
        async with kv.lease("a", ttl=10):
            pass


@newest_and_peer
async def test_update_takes_a_ttl(js):
    kv = await js.create_key_value("brief", marker_ttl=1)
    await kv.update("a", b"2", await kv.put("a", b"1"), ttl=1)
    assert (await kv.get("a")).value == b"2"

    async def is_gone():
        return await kv.keys() == []

    await eventually(is_gone)


@pytest.mark.parametrize("remove", ["delete", "purge"])
@pytest.mark.parametrize("was_waiting", [True, False])
@newest_and_peer
async def test_removing_a_held_key_makes_no_second_holder(js, remove, was_waiting):
    kv, holders = await js.create_key_value("locks"), Holders()
    async with trio.open_nursery() as nursery:
        await nursery.start(holders.hold, kv, 1, trio.sleep_forever)
        if was_waiting:
            nursery.start_soon(holders.hold, kv, 1, trio.lowlevel.checkpoint)
            await eventually(lambda: is_watched(kv))
        await getattr(kv, remove)("leader")
        if not was_waiting:
            await holders.hold(kv, 1, trio.lowlevel.checkpoint)
    assert (len(holders.tokens), holders.lost) == (2, 1)


async def is_watched(kv):
    return (await kv.status()).stream_info.state.consumer_count


@on_the_peer
async def test_after_a_deletion_a_waiter_goes_by_the_holders_ttl(kv):
    holders = Holders()
    async with trio.open_nursery() as nursery:
        await nursery.start(holders.hold, kv, 600, trio.sleep_forever)
        nursery.start_soon(holders.hold, kv, 1, trio.lowlevel.checkpoint)
        await trio.sleep(10)
        await kv.delete("leader")
    assert (len(holders.tokens), holders.lost) == (2, 1)


@on_the_peer
@pytest.mark.parametrize("removals", [["delete"], ["purge"], ["delete", "purge"]])
async def test_so_does_a_newcomer_and_the_marker_stays_for_that_long(kv, removals):
    holders = Holders()
    async with trio.open_nursery() as nursery:
        await nursery.start(holders.hold, kv, 600, trio.sleep_forever)
        for remove in removals:
            await getattr(kv, remove)("leader")
        await kv.purge_deletes(older_than=0)
        await holders.hold(kv, 1, trio.lowlevel.checkpoint)
    assert (len(holders.tokens), holders.lost) == (2, 1)


@newest_and_peer
async def test_only_the_marker_of_a_held_lease_is_spared(js):
    kv = await js.create_key_value("locks", marker_ttl=1)
    await kv.put("plain", b'{"holder": 1, "ttl": 600}')
    await kv.delete("plain")
    async with kv.lease("held", ttl=600), kv.lease("released", ttl=600):
        await kv.purge("held", ttl=1)
    assert await kv.purge_deletes(older_than=0) == 2
    [marker] = await kv.history("held")
    assert marker.headers["Moonlink-Lease-Ttl"] == "600.0"
    assert marker.headers["Nats-TTL"].rstrip("s") == "600"


@on_the_peer
async def test_an_old_deletion_and_an_expiry_hold_nobody_up(js):
    kv = await js.create_key_value("locks", marker_ttl=600)
    await kv.delete("deleted")
    await kv.create("expired", b"", ttl=60)
    await trio.sleep(61)
    with trio.fail_after(1):
        async with kv.lease("deleted", ttl=60), kv.lease("expired", ttl=60):
            assert await kv.keys() == ["deleted", "expired"]


@on_the_peer
async def test_a_hand_over_costs_the_same_however_many_wait(js, nc):
    async def cost_with(waiters):
        kv = await js.create_key_value(f"locks{waiters}")
        holders, turns = Holders(), trio.Semaphore(0)
        async with trio.open_nursery() as nursery:
            for _ in range(waiters):
                nursery.start_soon(holders.hold, kv, 600, turns.acquire)
            await trio.sleep(1)
            before = nc.statistics().messages_sent
            turns.release()
            await trio.sleep(1)
            cost = nc.statistics().messages_sent - before
            assert len(holders.tokens) == 2
            nursery.cancel_scope.cancel()
        return cost

    assert await cost_with(3) == await cost_with(100)


async def hold_many(nursery, kv, count):
    async def hold(key, task_status):
        async with kv.lease(key, ttl=600):
            task_status.started()
            await trio.sleep_forever()

    for number in range(count):
        await nursery.start(hold, f"key{number}")


async def hold_many_until_cancelled(nc, task_status):
    async with trio.open_nursery() as nursery:
        await hold_many(nursery, await nats.JetStream(nc).key_value("config"), 200)
        task_status.started(nursery.cancel_scope)


@pytest.mark.slow
@newest
async def test_thousands_of_leases_that_end_at_once_are_all_released(kv, server):
    async with connect_to(server, close_timeout=60) as nc, trio.open_nursery() as nursery:
        await hold_many(nursery, await nats.JetStream(nc).key_value("config"), 6000)
        nursery.cancel_scope.cancel()
    assert await kv.keys() == []


@on_the_peer
async def test_slow_releases_end_within_close_timeout(kv, server, monkeypatch):
    async def publish_slowly(*args, **options):
        await trio.sleep(0.5)
        return await publish(*args, **options)

    async with connect_to(server, close_timeout=1.2) as nc:
        js = nats.JetStream(nc)
        publish = js.publish
        async with trio.open_nursery() as nursery:
            await hold_many(nursery, await js.key_value("config"), 200)
            monkeypatch.setattr(js, "publish", publish_slowly)
            began = trio.current_time()
            nursery.cancel_scope.cancel()
        assert trio.current_time() - began == pytest.approx(1.2)


@on_the_peer
async def test_a_silent_server_holds_up_many_releases_no_longer_than_one(kv, proxy):
    async with connect_to(proxy) as nc:
        async with trio.open_nursery() as nursery:
            await hold_many(nursery, await nats.JetStream(nc).key_value("config"), 200)
            proxy.pause()
            began = trio.current_time()
            nursery.cancel_scope.cancel()
        assert trio.current_time() - began == pytest.approx(5)
        proxy.resume()


@on_the_peer
@pytest.mark.parametrize(("stall", "options"), [(4, {}), (20, {"close_timeout": 60})])
async def test_releases_outlast_a_stall(kv, proxy, stall, options):
    async with connect_to(proxy, **options) as nc, trio.open_nursery() as nursery:
        holders = await nursery.start(hold_many_until_cancelled, nc)
        proxy.pause()
        holders.cancel()
        await trio.sleep(stall)
        proxy.resume()
    assert await kv.keys() == []


@on_the_peer
async def test_a_release_outlasts_a_lost_link(kv, proxy):
    async with connect_to(proxy, reconnect=Reconnect()) as nc, trio.open_nursery() as nursery:
        holders = await nursery.start(hold_many_until_cancelled, nc)
        proxy.pause()
        holders.cancel()
        await wait_all_tasks_blocked()
        proxy.cut()
        proxy.resume()
    assert await kv.keys() == []


@on_the_peer
async def test_a_release_is_not_waited_for_once_the_key_is_free_anyway(kv, proxy):
    async with connect_to(proxy) as nc:
        async with (await nats.JetStream(nc).key_value("config")).lease("leader", ttl=2):
            proxy.pause()
            began = trio.current_time()
            await trio.sleep(1.5)
        assert trio.current_time() - began == pytest.approx(2)
        proxy.resume()


@on_the_peer
async def test_a_release_is_not_tried_again_on_a_client_that_has_given_up(kv, proxy):
    async def hold():
        async with connect_to(proxy, reconnect=None) as nc:
            bucket = await nats.JetStream(nc).key_value("config")
            async with bucket.lease("leader"):
                proxy.cut()
                await nc.wait_state(State.CLOSED)

    began = trio.current_time()
    with pytest.raises(Disconnected):
        await hold()
    assert trio.current_time() == began


async def test_a_full_bucket_raises_what_the_server_said(js):
    kv = await js.create_key_value("locks", max_bytes=1000)
    await kv.put("a", bytes(900))
    with pytest.raises(nats.JetStreamError, match="maximum bytes") as caught:
        async with kv.lease("leader"):
            pass
    assert caught.value.err_code == 10077


@pytest.mark.slow
async def test_killing_the_leader_never_makes_two_holders():
    holders = Holders()

    async def compete(url):
        async with nats.connect([url, *cluster.urls]) as nc:
            kv = await nats.JetStream(nc).key_value("leases")
            ready.append(url)
            while not over.is_set():
                await holders.hold(kv, 1, lambda: trio.sleep(0.4))

    ready, over = [], trio.Event()
    async with real_nats_cluster() as cluster, trio.open_nursery() as nursery:
        async with nats.connect(cluster.urls) as nc:
            js = nats.JetStream(nc)
            await js.create_key_value("leases", replicas=3)
            leader = await cluster.leader("KV_leases")
        for node in cluster.nodes:
            nursery.start_soon(compete, node.url)
        await eventually(lambda: len(ready) == 3 and len(holders.tokens) >= 2)
        await leader.kill()
        before = len(holders.tokens)
        await eventually(lambda: len(holders.tokens) >= before + 3, timeout=45)
        over.set()
    holders.assert_tokens_rise()
