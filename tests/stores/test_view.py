"""A view agrees with its bucket, or says that it cannot."""

import math
from contextlib import suppress

import pytest
import trio

from moonlink import ClientClosed, Disconnected, State, nats
from tests.jetstream.helpers import newest_and_peer
from tests.jetstream.peer import PEER, connect_to
from tests.stores.helpers import fill, names

on_the_peer = pytest.mark.parametrize("series", [PEER])


async def becomes(view, expected, within=20):
    with trio.fail_after(within):
        while view != expected:
            await view.changed()


async def test_it_is_complete_on_entry_and_follows_its_keys(js, kv):
    await fill(js, [f"flags.{name}" for name in names(2000)], b"on")
    await kv.put("other", b"")
    await kv.delete("flags.k00000")
    expected = {f"flags.{name}": b"on" for name in names(2000)[1:]}
    async with kv.view("flags.>") as flags, kv.view() as whole:
        assert (flags, whole) == (expected, expected | {"other": b""})
        await kv.put("flags.new", b"")
        await kv.put("flags.k00001", b"off")
        await kv.delete("flags.k00002")
        await kv.purge("flags.k00003")
        del expected["flags.k00002"], expected["flags.k00003"]
        await becomes(flags, expected | {"flags.new": b"", "flags.k00001": b"off"})
        with pytest.raises(TypeError):
            flags["flags.new"] = b"mine"
    assert repr(flags) == "<KeyValueView of <KeyValue 'config'>>"
    with pytest.raises(trio.ClosedResourceError):
        flags.get("flags.new")


@on_the_peer
async def test_changed_wakes_every_waiter_for_a_change_and_none_otherwise(kv):
    async def wait():
        await flags.changed()
        seen.append(dict(flags))

    seen = []
    await kv.put("a", b"1")
    async with kv.view("a") as flags, trio.open_nursery() as nursery:
        nursery.start_soon(wait)
        nursery.start_soon(wait)
        await kv.put("a", b"1")
        await kv.put("b", b"2")
        await trio.sleep(100)
        assert seen == []
        await kv.put("a", b"2")
    assert seen == [{"a": b"2"}] * 2


@on_the_peer
async def test_a_loop_that_awaits_is_not_disturbed(js, kv):
    for loop in (iter, nats.KeyValueView.items, nats.KeyValueView.values):
        await fill(js, "abc")
        async with kv.view() as flags:
            count = 0
            for _ in loop(flags):
                count += 1
                await kv.delete("c")
                await becomes(flags, {"a": b"", "b": b""})
            assert (count, len(flags)) == (3, 2)


async def test_keys_expire_in_a_bucket_with_no_markers(js):
    kv = await js.create_key_value("brief", ttl=1)
    await kv.put("early", b"")
    async with kv.view() as flags:
        await becomes(flags, {})
        async with trio.open_nursery() as nursery:
            nursery.start_soon(kv.put, "late", b"")
            await flags.changed()
        await becomes(flags, {})


@on_the_peer
async def test_each_key_expires_at_its_own_time(js):
    kv = await js.create_key_value("brief", ttl=20, marker_ttl=1)
    await kv.put("old", b"")
    await kv.put("renewed", b"")
    await trio.sleep(5)
    began, ends = trio.current_time(), {}
    async with kv.view() as flags:
        await kv.create("own", b"", ttl=2)
        await kv.create("lasting", b"", ttl=math.inf)
        for _ in range(20):
            await kv.put("renewed", b"")
        with trio.move_on_after(100):
            while True:
                before = set(flags)
                await flags.changed()
                ends |= dict.fromkeys(before - set(flags), round(trio.current_time() - began))
        assert (ends, list(flags)) == ({"own": 2, "old": 15, "renewed": 20}, ["lasting"])


@on_the_peer
async def test_a_ttl_that_is_raised_brings_keys_back(js):
    kv = await js.create_key_value("brief", ttl=10)
    await kv.put("a", b"1")
    async with kv.view() as flags:
        await js.ensure_key_value("brief", ttl=100)
        await trio.sleep(90)
        assert flags == {"a": b"1"}
        await becomes(flags, {}, within=11)


async def test_after_a_reconnect_it_agrees_even_if_a_marker_was_purged(kv, proxy):
    for key in ("kept", "changed", "gone"):
        await kv.put(key, b"1")
    async with connect_to(proxy) as nc:
        far = await nats.JetStream(nc).key_value("config")
        async with far.view() as flags:
            proxy.pause()
            await kv.delete("gone")
            await kv.purge_deletes(older_than=0)
            await kv.put("changed", b"2")
            proxy.cut()
            proxy.resume()
            await becomes(flags, {"kept": b"1", "changed": b"2"})


@on_the_peer
async def test_a_purge_of_the_stream_is_noticed_and_a_quiet_bucket_costs_little(js, nc, kv):
    await kv.put("a", b"1")
    async with kv.view() as flags:
        await js.purge_stream("KV_config")
        await becomes(flags, {}, within=31)
        async with nc.subscribe("$JS.API.CONSUMER.CREATE.>") as creations:
            await trio.sleep(300)
            assert creations.pending == 0


async def test_the_block_raises_when_the_bucket_goes_away(js, kv):
    await kv.put("a", b"1")
    with pytest.raises(nats.StreamNotFound):  # noqa: PT012
        async with kv.view() as flags:
            await js.delete_key_value("config")
            await trio.sleep_forever()
    with pytest.raises(nats.StreamNotFound):
        flags["a"]


@newest_and_peer
async def test_the_block_raises_when_the_client_fails(kv, proxy):
    with suppress(Disconnected):
        async with connect_to(proxy, reconnect=None) as nc:
            far = await nats.JetStream(nc).key_value("config")
            with pytest.raises(Disconnected):  # noqa: PT012
                async with far.view():
                    proxy.cut()
                    await trio.sleep_forever()


@newest_and_peer
@pytest.mark.parametrize("close", ["drain", "aclose"])
async def test_closing_the_client_cancels_nothing_but_ends_the_view(nc, kv, close):
    await kv.put("a", b"1")
    async with kv.view() as flags:
        await getattr(nc, close)()
        with pytest.raises(ClientClosed):
            flags["a"]
        with pytest.raises(ClientClosed):
            await flags.changed()
        await trio.sleep(0.1)


@on_the_peer
async def test_a_job_that_a_drain_waits_for_can_read_it(nc, kv):
    async def work(jobs, task_status):
        async for _ in jobs:
            task_status.started()
            await nc.wait_state(State.DRAINING)
            await kv.put("a", b"2")
            await trio.sleep(100)
            read.append(flags["a"])

    read = []
    await kv.put("a", b"1")
    async with kv.view() as flags, nc.subscribe("jobs") as jobs, trio.open_nursery() as nursery:
        await nc.publish("jobs")
        await nursery.start(work, jobs)
        await nc.drain()
    assert read == [b"2"]
