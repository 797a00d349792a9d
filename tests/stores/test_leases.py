"""Leases: one holder at a time, whatever becomes of the holder, the link or the leader."""

import itertools
import time

import pytest
import trio

from moonlink import nats
from tests.jetstream.helpers import newest_and_peer
from tests.jetstream.peer import connect_to, use_real_time
from tests.support import eventually, nats_cluster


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
    async with nats_cluster(jetstream=True) as cluster, trio.open_nursery() as nursery:
        async with nats.connect(cluster.urls) as nc:
            js = nats.JetStream(nc)
            await js.create_key_value("leases", replicas=3)
            leader = cluster[int((await js.stream_info("KV_leases")).cluster.leader[1:])]
        for node in cluster:
            nursery.start_soon(compete, node.url)
        await eventually(lambda: len(ready) == 3 and len(holders.tokens) >= 2)
        await leader.kill()
        before = len(holders.tokens)
        await eventually(lambda: len(holders.tokens) >= before + 3, timeout=45)
        over.set()
    holders.assert_tokens_rise()
