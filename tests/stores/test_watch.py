import pytest
import trio

from moonlink import Reconnect, SubscriptionClosed, nats
from moonlink.nats import KeyOperation
from tests.jetstream.peer import connect_to
from tests.stores.helpers import fill, initial, names, pairs, take
from tests.support import eventually

MORE_THAN_IS_FETCHED_AHEAD = 2500


async def test_first_what_is_there_and_then_what_changes(kv):
    for key, value in [("a.x", b"1"), ("a.x", b"2"), ("a.y", b"3"), ("b", b"4")]:
        await kv.put(key, value)
    async with kv.watch("a.>") as watcher:
        await kv.put("b", b"5")
        await kv.put("a.z", b"6")
        await kv.put("a.x", b"7")
        assert pairs(await initial(watcher)) == [("a.x", b"2"), ("a.y", b"3")]
        assert await initial(watcher) == []
        assert pairs(await take(watcher, 2)) == [("a.z", b"6"), ("a.x", b"7")]


async def test_initial_ends_when_there_is_nothing(kv):
    async with kv.watch() as watcher:
        assert await initial(watcher) == []
        await kv.put("a", b"1")
        assert pairs(await take(watcher, 1)) == [("a", b"1")]
    async with kv.watch("other.>") as watcher:
        assert await initial(watcher) == []


async def test_a_delete_is_told_apart_from_an_empty_value(kv):
    async with kv.watch() as watcher:
        await kv.put("a", b"")
        assert (await kv.get("a")).value == b""
        await kv.delete("a")
        entries = await take(watcher, 2)
        await kv.purge("a")
        entries += await take(watcher, 1)
    assert pairs(entries) == [("a", b"")] * 3
    assert [entry.operation.name for entry in entries] == ["PUT", "DELETE", "PURGE"]


async def test_the_options(kv):
    for key, value in [("a", b"1"), ("a", b"2"), ("b", b"3")]:
        await kv.put(key, value)
    await kv.delete("b")

    async def seen(**options):
        async with kv.watch(**options) as watcher:
            return pairs(await initial(watcher))

    assert await seen() == [("a", b"2"), ("b", b"")]
    assert await seen(ignore_deletes=True) == [("a", b"2")]
    assert await seen(keys_only=True) == [("a", b""), ("b", b"")]
    assert await seen(include_history=True) == [("a", b"1"), ("a", b"2"), ("b", b"3"), ("b", b"")]
    async with kv.watch(updates_only=True, ignore_deletes=True) as watcher:
        assert await initial(watcher) == []
        await kv.delete("a")
        await kv.put("c", b"4")
        assert pairs([await anext(watcher)]) == [("c", b"4")]


async def test_a_watcher_is_a_receive_channel(kv):
    await kv.delete("gone")
    await kv.put("a", b"1")

    def poll():
        try:
            return watcher.receive_nowait()
        except trio.WouldBlock:
            return None

    async with kv.watch(ignore_deletes=True) as watcher:
        assert pairs([await eventually(poll)]) == [("a", b"1")]
        assert await initial(watcher) == []
        await watcher.aclose()
        assert [entry async for entry in watcher] == []


async def test_closing_does_not_pass_for_the_end_of_the_initial_entries(kv):
    await kv.put("a", b"1")
    async with kv.watch() as watcher:
        await watcher.aclose()
        with pytest.raises(SubscriptionClosed):
            await initial(watcher)


@pytest.mark.parametrize("history", [1, 2])
async def test_initial_does_not_end_early_when_a_key_moves_behind_other_writes(js, history):
    kv, keys = await js.create_key_value("config", history=history), names(3000)
    await fill(js, keys)
    async with kv.watch() as watcher:
        entries = await take(watcher, 1)
        await fill(js, keys[:50] + [f"new.{key}" for key in keys[:50]])
        await fill(js, [keys[-2]] * history, b"moved")
        await kv.put("afterwards", b"")
        entries += await initial(watcher)
    seen = dict(pairs(entries))
    assert seen.keys() >= set(keys)
    assert seen[keys[-2]] == b"moved"
    assert "afterwards" not in seen


async def test_a_superseded_entry_does_not_stand_for_its_key(js, proxy):
    kv, keys = await js.create_key_value("config", history=2), names(MORE_THAN_IS_FETCHED_AHEAD)
    await fill(js, keys)
    await kv.delete("revived")
    await fill(js, [f"more.{key}" for key in keys])
    await fill(js, ["revived", "last"])
    async with connect_to(proxy) as nc:
        theirs = await nats.JetStream(nc).key_value("config")
        async with theirs.watch() as watcher:
            await take(watcher, 1)
            proxy.cut()  # It goes on by sequence, which shows the old deletion.
            operations = []
            async for entry in watcher.initial():
                if entry.key == "revived":
                    operations.append(entry.operation)
                    if entry.operation is KeyOperation.DELETE:
                        await fill(js, ["revived"] * 2)
    assert operations[:2] == [KeyOperation.DELETE, KeyOperation.PUT]


async def test_initial_ends_while_writers_outpace_the_reader(js, kv):
    keys, seen = names(20), set()
    await fill(js, keys)
    async with kv.watch() as watcher:
        async for entry in watcher.initial():
            await fill(js, [f"{entry.key}.a", f"{entry.key}.b"])
            seen.add(entry.key)
    assert seen == set(keys)


@pytest.mark.parametrize("history", [1, 2])
async def test_keys_are_complete_while_being_overwritten(js, history):
    kv, keys = await js.create_key_value("config", history=history), names(1500)
    await fill(js, keys)

    async def overwrite():
        while True:
            await fill(js, reversed(keys))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(overwrite)
        for _ in range(3):
            assert await kv.keys() == keys
        nursery.cancel_scope.cancel()


async def test_keys_removed_before_their_turn_do_not_stall_a_watch(js, kv):
    doomed = [f"doomed.{key}" for key in names(100)]
    await fill(js, names(MORE_THAN_IS_FETCHED_AHEAD) + doomed + ["last"])
    async with kv.watch() as watcher:
        await js.purge_stream("KV_config", subject="$KV.config.doomed.*")
        with trio.fail_after(15):
            keys = [entry.key for entry in await initial(watcher)]
    assert keys == [*names(MORE_THAN_IS_FETCHED_AHEAD), "last"]


async def test_initial_ends_if_everything_expired_before_its_turn(js, kv):
    await fill(js, names(MORE_THAN_IS_FETCHED_AHEAD))
    async with kv.watch() as watcher:
        await js.purge_stream("KV_config")
        assert len(await initial(watcher)) < MORE_THAN_IS_FETCHED_AHEAD
        await kv.put("next", b"1")
        assert pairs(await take(watcher, 1)) == [("next", b"1")]


async def test_initial_ends_if_a_key_expired_and_writers_never_pause(js, kv):
    keys = names(MORE_THAN_IS_FETCHED_AHEAD)
    await fill(js, [*keys, "doomed", "moved", "last"])
    async with kv.watch() as watcher:
        await js.purge_stream("KV_config", subject="$KV.config.doomed")
        await fill(js, ["moved"] * 5)
        later = []
        async for entry in watcher.initial():
            if entry.revision > len(keys):
                later.append(entry.key)
                assert len(later) < 50
                await kv.put("heartbeat", b"")
    assert {"moved", "last"} <= set(later)


async def test_large_values_are_all_there(js, kv):
    keys = names(60)
    await fill(js, [key for key in keys for _ in range(2)], bytes(300_000))
    async with kv.watch() as watcher:
        assert [(entry.key, entry.revision) async for entry in watcher.initial()] == [
            (key, 2 * number) for number, key in enumerate(keys, 1)
        ]


async def test_a_watcher_that_is_not_read_never_overflows(js, kv, nc):
    async with kv.watch() as watcher:
        await kv.put("first", b"")
        await watcher.receive()
        await fill(js, names(5000), bytes(4000))
        assert [entry.key for entry in await take(watcher, 5000)] == names(5000)
    assert nc.statistics().messages_dropped == 0


@pytest.mark.parametrize(
    ("there", "read", "options"),
    [(0, 0, {}), (3, 3, {}), (3, 0, {}), (3, 0, {"updates_only": True})],
    ids=["empty", "caught up", "unread", "updates only"],
)
async def test_a_watch_misses_no_change_across_a_restart(
    server, proxy, js, kv, there, read, options
):
    await fill(js, names(there))
    async with connect_to(proxy) as nc:
        theirs = await nats.JetStream(nc).key_value("config")
        async with theirs.watch(**options) as watcher:
            entries = await take(watcher, read)
            proxy.refuse()
            await server.restart()
            async with connect_to(server) as writer:
                bucket = await nats.JetStream(writer).key_value("config")
                await bucket.put("a", b"1")
                await bucket.put("a", b"2")
                await bucket.delete("a")
            proxy.resume()
            entries += await initial(watcher)
            changes = await take(watcher, 3)
    assert [entry.key for entry in entries] == ([] if options else names(there))
    assert pairs(changes) == [("a", b"1"), ("a", b"2"), ("a", b"")]
    assert changes[-1].operation is KeyOperation.DELETE


async def test_initial_waits_out_an_outage(js, kv, proxy):
    await fill(js, names(MORE_THAN_IS_FETCHED_AHEAD))
    async with connect_to(proxy, reconnect=Reconnect(when_down="reject")) as nc:
        theirs = await nats.JetStream(nc).key_value("config")
        async with theirs.watch() as watcher:
            proxy.refuse()
            proxy.cut()
            entries = []
            with trio.move_on_after(0.5) as outage:
                async for entry in watcher.initial():
                    entries.append(entry)
            assert outage.cancelled_caught
            proxy.resume()
            entries += await initial(watcher)
    assert [entry.key for entry in entries] == names(MORE_THAN_IS_FETCHED_AHEAD)


async def test_a_watch_raises_once_its_bucket_is_deleted(js, kv):
    await fill(js, names(MORE_THAN_IS_FETCHED_AHEAD))
    async with kv.watch() as reading, kv.watch(updates_only=True) as waiting:
        await js.delete_key_value("config")
        with pytest.raises(nats.StreamNotFound):
            await initial(reading)
        with pytest.raises(nats.StreamNotFound):
            await waiting.receive()


@pytest.mark.parametrize("in_an_outage", [False, True])
async def test_a_bucket_that_is_created_again_is_not_mistaken_for_the_old(
    js, kv, proxy, in_an_outage
):
    await fill(js, "abc")
    async with connect_to(proxy) as nc:
        watched = await nats.JetStream(nc).key_value("config")
        async with watched.watch() as watcher:
            await initial(watcher)
            if in_an_outage:
                proxy.refuse()
                proxy.cut()
            await js.delete_key_value("config")
            await js.create_key_value("config")
            await fill(js, "vwxyz")
            proxy.resume()
            with pytest.raises(nats.StreamNotFound, match="replaced"):
                await watcher.receive()


async def test_a_watcher_outside_its_block_says_so(kv):
    for use in (initial, lambda watcher: watcher.receive()):
        with pytest.raises(RuntimeError, match="watcher with async with"):
            await use(kv.watch())
    async with kv.watch() as watcher:
        pass
    with pytest.raises(SubscriptionClosed, match="watcher"):
        await watcher.receive()
