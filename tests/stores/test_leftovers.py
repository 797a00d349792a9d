"""What killed uploads, downloads and renames leave, and how that goes away."""

import sys
from contextlib import suppress

import pytest
import trio

from moonlink import nats
from tests.jetstream.helpers import newest, newest_and_peer
from tests.jetstream.peer import PEER
from tests.stores.helpers import noise, stored_chunks
from tests.support import eventually

KILLED_DOWNLOAD = """
import os, sys, trio
from moonlink import nats

async def main(url, path):
    async with nats.connect(url) as nc:
        store = await nats.JetStream(nc).object_store("files")
        await store.download("a", path, progress=lambda _: os._exit(9))

trio.run(main, *sys.argv[1:])
"""


async def leave_chunks(js, nuid, count, size=1):
    for _ in range(count):
        await js.publish(f"$O.files.C.{nuid}", bytes(size))


async def test_only_chunks_that_no_object_names_are_reclaimed(js, store):
    kept = await store.put("a", b"abc", chunk_size=1)
    await store.update("a", new_name="b")
    await store.link("link", "b")
    await leave_chunks(js, "killed", 2)
    assert await store.reclaim(older_than=3600) == 0
    assert await store.reclaim(older_than=0) == 2
    assert await stored_chunks(js) == {kept.nuid: 3}
    assert await store.get("link") == b"abc"


@pytest.mark.parametrize("series", [PEER])
async def test_an_uploads_age_is_that_of_its_latest_chunk(js, store):
    await leave_chunks(js, "killed", 1)
    await leave_chunks(js, "slow", 1)
    await trio.sleep(100)
    await leave_chunks(js, "slow", 1)
    assert await store.reclaim(older_than=60) == 1
    assert await stored_chunks(js) == {"slow": 2}


async def test_an_upload_that_has_lost_chunks_replaces_nothing(js, store):
    async def pausing():
        yield b"ab"
        await eventually(lambda: store.reclaim(older_than=0))
        yield b"c"

    earlier = await store.put("a", b"earlier")
    with pytest.raises(nats.JetStreamError, match="reclaimed"):
        await store.put("a", pausing(), chunk_size=1)
    assert await store.get("a") == b"earlier"
    assert await stored_chunks(js) == {earlier.nuid: 1}


@pytest.mark.parametrize("step", ["create_consumer", "purge_stream"])
async def test_an_idle_upload_that_ends_during_a_reclaim_is_whole_or_replaces_nothing(
    js, store, monkeypatch, step
):
    async def pausing():
        yield b"ab"
        await may_end.wait()

    async def upload():
        with suppress(nats.JetStreamError):
            stored.append(await store.put("a", pausing(), chunk_size=1))
        has_ended.set()

    async def let_it_end_first(*args, **options):
        monkeypatch.undo()
        may_end.set()
        await has_ended.wait()
        return await getattr(store._index.js, step)(*args, **options)

    may_end, has_ended, stored = trio.Event(), trio.Event(), []
    await store.put("a", b"earlier")
    monkeypatch.setattr(store._index.js, step, let_it_end_first)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(upload)
        while not has_ended.is_set():
            await store.reclaim(older_than=0)
    was_claimed = step == "purge_stream"
    assert (len(stored), await store.get("a")) == ((0, b"earlier") if was_claimed else (1, b"ab"))


@pytest.mark.parametrize("series", [PEER])
async def test_a_cancelled_reclaim_can_be_repeated_and_its_consumer_goes(js, store, monkeypatch):
    async def cancel(*args, **options):
        scope.cancel()
        await trio.sleep_forever()

    kept = await store.put("a", b"abc", chunk_size=1)
    await leave_chunks(js, "killed", 2)
    for is_repeated in False, True:
        with monkeypatch.context() as patch, trio.CancelScope() as scope:
            patch.setattr(store._index.js, "purge_stream", cancel)
            await store.reclaim(older_than=0)
        assert len(await js.consumer_names("OBJ_files")) == 1
        assert await stored_chunks(js) == {kept.nuid: 3, "killed": 2}
        if is_repeated:
            assert await store.reclaim(older_than=0) == 2
        else:
            await trio.sleep(61)
        assert await js.consumer_names("OBJ_files") == []
    assert await stored_chunks(js) == {kept.nuid: 3}


@newest_and_peer
async def test_nothing_is_reclaimed_beside_a_record_that_cannot_be_read(js, store):
    await leave_chunks(js, "perhaps", 1)
    await js.publish("$O.files.M.YQ==", b'{"nuid": "perhaps", "size": "one"}')
    with pytest.raises(nats.CorruptObject):
        await store.reclaim(older_than=0)
    with pytest.raises(ValueError, match="older_than"):
        await store.reclaim(older_than=-1)
    assert await stored_chunks(js) == {"perhaps": 1}


async def test_a_full_store_names_the_way_out(js):
    store = await js.create_object_store("files", max_bytes=10_000)
    await leave_chunks(js, "killed", 9, size=1000)
    with pytest.raises(nats.JetStreamError, match=r"reclaim\(older_than") as caught:
        await store.put("a", bytes(5000), chunk_size=1000)
    assert caught.value.err_code == 10077
    await store.reclaim(older_than=0)
    await store.put("a", bytes(5000), chunk_size=1000)


@newest
async def test_the_next_download_removes_a_killed_ones_file(server, store, tmp_path):
    folder = trio.Path(tmp_path, "downloads")
    await folder.mkdir()
    await (folder / "users.part").touch()
    await store.put("a", noise(5000))
    command = [sys.executable, "-c", KILLED_DOWNLOAD, server.url, folder / "first"]
    assert (await trio.run_process(command, check=False)).returncode == 9
    assert len(list(await folder.iterdir())) == 2
    await store.download("a", folder / "second")
    assert {each.name for each in await folder.iterdir()} == {"users.part", "second"}


@newest
async def test_downloads_at_once_leave_each_others_files_alone(store, tmp_path):
    folder = trio.Path(tmp_path, "downloads")
    await folder.mkdir()
    await store.put("a", noise(200_000), chunk_size=1000)
    async with trio.open_nursery() as nursery:
        under_way = trio.Event()
        nursery.start_soon(
            lambda: store.download("a", folder / "a", progress=lambda _: under_way.set())
        )
        await under_way.wait()
        await store.download("a", folder / "a")
    assert [await each.read_bytes() for each in await folder.iterdir()] == [noise(200_000)]


def before_the_old_name_goes(monkeypatch, store, interruption):
    async def interrupted(name, *args, **options):
        if name == "a":
            monkeypatch.undo()
            await interruption()
        return await change(name, *args, **options)

    change = store._index.change
    monkeypatch.setattr(store._index, "change", interrupted)


@pytest.mark.parametrize(("first", "second"), ["ab", "ba"])
@pytest.mark.parametrize("is_overwritten", [False, True])
async def test_after_a_killed_rename_each_name_keeps_the_data(
    js, store, monkeypatch, first, second, is_overwritten
):
    async def die():
        raise SystemExit

    await store.put("a", b"data")
    before_the_old_name_goes(monkeypatch, store, die)
    with pytest.raises(SystemExit):
        await store.update("a", new_name="b")
    with pytest.raises(nats.AlreadyExists, match="unfinished rename"):
        await store.update(first, new_name="c")
    await (store.put(first, b"") if is_overwritten else store.delete(first))
    assert await store.get(second) == b"data"
    await store.delete(second)
    assert await stored_chunks(js) == {}


async def test_a_rename_that_is_overtaken_leaves_no_chunks(js, store, monkeypatch):
    await store.put("a", b"data")
    before_the_old_name_goes(monkeypatch, store, lambda: store.delete("a"))
    with pytest.raises(nats.ObjectReplaced):
        await store.update("a", new_name="b")
    assert (await store.list(), await stored_chunks(js)) == ([], {})
