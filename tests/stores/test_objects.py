import array
import base64
import hashlib
import io
import itertools
import json
import mmap
import tracemalloc
from datetime import UTC, datetime, timedelta

import pytest
import trio
from trio.testing import memory_stream_one_way_pair

from moonlink import Disconnected, MessageTooLarge, Outcome, State, Timeout, nats
from tests.jetstream.helpers import newest, newest_and_peer
from tests.jetstream.peer import connect_to
from tests.stores.helpers import initial, noise, stored_chunks, take
from tests.support import eventually, real_nats_server

CHUNK = 128 * 1024
MIB = 2**20


async def zeros(size):
    for _ in range(size // MIB):
        yield bytes(MIB)


class Pieces:
    """A source that gives some data, and then awaits ``finale``."""

    def __init__(self, count, finale):
        self.count, self.finale = count, finale

    async def read(self, size):
        self.count -= 1
        return bytes(size) if self.count >= 0 else await self.finale()


def record_subject(name):
    return "$O.files.M." + base64.urlsafe_b64encode(name.encode()).decode()


async def test_stores_are_created_opened_listed_and_deleted(js, kv):
    await js.create_object_store("files", description="things", ttl=3600)
    store = await js.object_store("files")
    assert repr(store) == "<ObjectStore 'files'>"
    await store.put("a", bytes(1000))
    status = await store.status()
    assert (status.bucket, status.description, status.ttl) == ("files", "things", 3600)
    assert status.size > 1000
    assert [each.bucket for each in await js.list_object_stores()] == ["files"]
    await js.delete_object_store("files")
    with pytest.raises(nats.StreamNotFound):
        await js.object_store("files")


async def test_objects_of_any_size_come_back(store):
    for size, chunks in [(0, 0), (1, 1), (CHUNK, 1), (CHUNK + 1, 2), (3 * MIB, 24)]:
        data = noise(size)
        info = await store.put("a", data)
        digest = base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode()
        assert (info.size, info.chunks, info.digest) == (size, chunks, f"SHA-256={digest}")
        assert await store.get("a") == data


async def test_any_unicode_name(store):
    given = ["a b/c.txt", "*", ">", ".", "\r\nPUB x 0", "\0", "Zoë 🌙 月", "???>>>", "x" * 2000]
    for name in given:
        await store.put(name, name.encode())
    assert [await store.get(name) for name in given] == [name.encode() for name in given]
    assert [info.name for info in await store.list()] == sorted(given)


async def test_info_has_what_was_put(store):
    headers = [("Tag", "a"), ("Tag", "b"), ("Type", "é")]
    put = await store.put(
        "a", bytes(25), description="d", headers=headers, metadata={"k": "v"}, chunk_size=10
    )
    info = await store.info("a")
    assert (info.description, info.headers.items(), info.metadata) == ("d", headers, {"k": "v"})
    assert (info.bucket, info.nuid, info.chunks, info.chunk_size) == ("files", put.nuid, 3, 10)
    assert abs(datetime.now(UTC) - info.modified) < timedelta(minutes=5)
    assert await store.list() == [info]


@newest_and_peer
async def test_every_kind_of_source(store, tmp_path):
    data = noise(2 * CHUNK + 5)
    (tmp_path / "file").write_bytes(data)
    sender, receiver = memory_stream_one_way_pair()
    await sender.send_all(data)
    await sender.aclose()

    async def one_buffer_reused():
        buffer = bytearray()
        for start, end in itertools.pairwise([0, 7, 7, CHUNK + 100, len(data)]):
            buffer[:] = data[start:end]
            yield buffer

    await store.put("original", data, chunk_size=1000)
    async with (
        await trio.open_file(tmp_path / "file", "rb") as file,
        store.open("original") as same,
    ):
        for source in (
            bytearray(data),
            memoryview(data),
            array.array("B", data),
            file,
            receiver,
            one_buffer_reused(),
            same,
        ):
            assert (await store.put("a", source)).chunks == 3
            assert await store.get("a") == data


@newest_and_peer
async def test_a_failed_put_lets_go_of_its_source(store):
    with pytest.raises(ZeroDivisionError), mmap.mmap(-1, 8 * MIB) as mapped:
        await store.put("a", mapped, progress=lambda size: 1 / 0)
    assert mapped.closed


async def test_progress_counts_bytes_both_ways(store):
    stored, read = [], []
    await store.put("a", bytes(25), chunk_size=10, progress=stored.append)
    await store.get("a", progress=read.append)
    assert stored == read == [10, 20, 25]


@newest
async def test_streaming_holds_a_window_and_not_the_object(store):
    tracemalloc.start()
    try:
        await store.put("big", zeros(96 * MIB))
        async with store.open("big") as stream:
            size = sum([len(piece) async for piece in stream])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size == 96 * MIB
    assert peak < 32 * MIB


@newest_and_peer
async def test_a_reader_is_a_receive_stream(store):
    await store.put("a", b"0123456789", chunk_size=4)
    reader = store.open("a")
    async with reader as stream:
        assert stream.info.size == 10
        with trio.CancelScope() as scope:
            scope.cancel()
            await stream.receive_some(3)
        pieces = [await stream.receive_some(3) for _ in range(7)]
        assert pieces == [b"012", b"3", b"456", b"7", b"89", b"", b""]
        with pytest.raises(ValueError, match="max_bytes"):
            await stream.receive_some(0)
        await stream.aclose()
        with pytest.raises(trio.ClosedResourceError):
            await stream.receive_some()
    with pytest.raises(RuntimeError, match="once"):
        await reader.__aenter__()


@newest_and_peer
async def test_a_waiting_read_is_exclusive_and_ends_on_close(js, store):
    info = await store.put("a", b"x")
    await js.purge_stream("OBJ_files", subject=f"$O.files.C.{info.nuid}")

    async def wait_in_vain():
        with pytest.raises(trio.ClosedResourceError):
            await stream.receive_some()

    async with store.open("a") as stream, trio.open_nursery() as nursery:
        nursery.start_soon(wait_in_vain)
        await trio.testing.wait_all_tasks_blocked()
        with pytest.raises(trio.BusyResourceError):
            await stream.receive_some()
        await stream.aclose()


async def test_overwriting_and_deleting_leave_no_chunks(js, store):
    await store.put("a", bytes(3 * CHUNK))
    kept = await store.put("b", b"b")
    latest = await store.put("a", b"new")
    assert await stored_chunks(js) == {latest.nuid: 1, kept.nuid: 1}
    await store.delete("a")
    assert await stored_chunks(js) == {kept.nuid: 1}
    assert [info.name for info in await store.list()] == ["b"]
    for name, call in itertools.product(("a", "never"), (store.get, store.info, store.delete)):
        with pytest.raises(nats.ObjectNotFound, match=name):
            await call(name)
    await store.put("a", b"back")
    assert await store.get("a") == b"back"


async def test_puts_that_race_leave_one_whole_object(js, store):
    async with trio.open_nursery() as nursery:
        for number in range(8):
            nursery.start_soon(store.put, "a", bytes([number]) * 2 * CHUNK)
    assert len(set(await store.get("a"))) == 1
    assert await stored_chunks(js) == {(await store.info("a")).nuid: 2}


async def test_a_failed_put_leaves_the_earlier_version_and_no_chunks(js):
    store = await js.create_object_store("files", max_bytes=8 * MIB)
    earlier = await store.put("a", b"earlier")

    async def fail():
        raise OSError("the disk is on fire")

    for error, attempt in [
        (OSError, lambda: store.put("a", Pieces(40, fail))),
        (nats.JetStreamError, lambda: store.put("a", bytes(12 * MIB))),
        (ZeroDivisionError, lambda: store.put("a", bytes(4 * MIB), progress=lambda size: 1 / 0)),
        (MessageTooLarge, lambda: store.put("a", b"x", description="x" * 2 * MIB)),
        (MessageTooLarge, lambda: store.put("a", bytes(2 * MIB), chunk_size=2 * MIB)),
    ]:
        with pytest.raises(error):
            await attempt()
        assert await store.get("a") == b"earlier"
        assert await stored_chunks(js) == {earlier.nuid: 1}


async def test_a_put_that_is_cut_off_removes_its_chunks_over_the_next_link(js, store, proxy):
    earlier = await store.put("a", b"earlier")

    async def cut():
        proxy.cut()
        return b""

    async def some_are_stored():
        return len(await stored_chunks(js)) == 2

    async def pause_then_cut():
        await eventually(some_are_stored)
        proxy.pause()
        source.finale = cut
        return bytes(CHUNK)

    async with connect_to(proxy) as nc, trio.open_nursery() as nursery:

        async def heal():
            await nc.wait_state(State.RECONNECTING)
            proxy.resume()

        nursery.start_soon(heal)
        source = Pieces(3, pause_then_cut)  # too few to fill the window and wait for an ack
        theirs = await nats.JetStream(nc).object_store("files")
        with pytest.raises(Disconnected):
            await theirs.put("a", source)
    assert await store.get("a") == b"earlier"
    assert await stored_chunks(js) == {earlier.nuid: 1}


class CancelAtStep(trio.abc.Instrument):
    """Cancels a scope when the present task has been woken so many times."""

    def __init__(self, steps):
        self.steps, self.scope = steps, trio.CancelScope()
        self.task = trio.lowlevel.current_task()

    def after_task_step(self, task):
        self.steps -= task is self.task
        if self.steps == 0:
            self.scope.cancel()


async def cancelled_at(step, call):
    """Whether the call was cancelled, and not finished first."""
    instrument = CancelAtStep(step)
    trio.lowlevel.add_instrument(instrument)
    try:
        with instrument.scope:
            await call()
    finally:
        trio.lowlevel.remove_instrument(instrument)
    return instrument.scope.cancelled_caught


async def test_a_put_cancelled_at_any_point_did_not_happen(js, store):
    earlier = await store.put("a", b"earlier")
    for step in itertools.count(1):
        if not await cancelled_at(step, lambda: store.put("a", bytes(4 * CHUNK))):
            break
        assert await store.get("a") == b"earlier"
        assert await stored_chunks(js) == {earlier.nuid: 1}
    assert step > 3
    assert await store.get("a") == bytes(4 * CHUNK)
    assert list((await stored_chunks(js)).values()) == [4]


async def test_reads_cancelled_at_any_point_leave_no_consumer_or_subscription(js, nc, store, kv):
    await store.put("a", bytes(4 * CHUNK))
    await kv.put("a", b"1")
    subscriptions = nc.statistics().subscriptions
    for read in (lambda: store.get("a"), store.list, kv.keys, lambda: kv.history("a")):
        for step in itertools.count(1):
            cancelled = await cancelled_at(step, read)
            assert nc.statistics().subscriptions == subscriptions
            assert (
                await js.consumer_names("OBJ_files") == await js.consumer_names("KV_config") == []
            )
            if not cancelled:
                break
        assert step > 3


class Unlucky(nats.JetStream):
    """Each write of a record meets the next of the ``fates``."""

    fates = ()

    async def publish(self, subject, *args, **options):
        fate = self.fates.pop(0) if self.fates else "fine"
        if fate == "fine":
            return await super().publish(subject, *args, **options)
        if fate == "ack lost":
            await super().publish(subject, *args, **options)
        if fate == "overtaken":
            await (await self.object_store("files")).put("a", b"rival")
        raise Timeout("no acknowledgement", outcome=Outcome.WRITTEN)


@newest_and_peer
@pytest.mark.parametrize("fate", ["lost", "ack lost"])
async def test_a_record_in_doubt_is_settled(js, nc, store, fate):
    await store.put("a", b"earlier")
    unlucky = Unlucky(nc)
    unlucky.fates = [fate]
    info = await (await unlucky.object_store("files")).put("a", b"later")
    assert await store.get("a") == b"later"
    assert await stored_chunks(js) == {info.nuid: 1}


@newest_and_peer
@pytest.mark.parametrize(
    ("fates", "survivor"),
    [(["lost", "lost"], b"earlier"), (["lost", "ack lost"], b"later"), (["overtaken"], b"rival")],
)
async def test_a_record_that_stays_in_doubt_leaves_a_whole_object(nc, store, fates, survivor):
    await store.put("a", b"earlier")
    unlucky = Unlucky(nc)
    unlucky.fates = list(fates)
    with pytest.raises(nats.JetStreamError, match="may or may not") as caught:
        await (await unlucky.object_store("files")).put("a", b"later")
    assert caught.value.outcome_unknown
    assert await store.get("a") == survivor


class Unpurgeable(nats.JetStream):
    """Its next purges are lost with their link."""

    losses = 0

    async def purge_stream(self, *args, **options):
        if self.losses:
            self.losses -= 1
            raise Disconnected("the link was lost", outcome=Outcome.WRITTEN)
        return await super().purge_stream(*args, **options)


async def unpurgeable(nc, losses):
    js = Unpurgeable(nc)
    js.losses = losses
    return await js.object_store("files")


@newest_and_peer
async def test_a_purge_that_is_lost_with_its_link_is_repeated(js, nc, store):
    await store.put("a", b"earlier")
    info = await (await unpurgeable(nc, 1)).put("a", b"later")
    assert await stored_chunks(js) == {info.nuid: 1}


@newest_and_peer
async def test_a_failed_put_names_the_chunks_that_it_could_not_remove(js, nc, store, caplog):
    with pytest.raises(ZeroDivisionError) as caught:
        await (await unpurgeable(nc, 99)).put("a", b"x", progress=lambda size: 1 / 0)
    [nuid] = await stored_chunks(js)
    [note] = caught.value.__notes__
    assert f"$O.files.C.{nuid}" in note
    assert not caplog.records


@newest_and_peer
async def test_a_delete_raises_if_the_contents_stay(nc, store):
    info = await store.put("a", b"x")
    with pytest.raises(nats.JetStreamError, match=f"is deleted.*C.{info.nuid}") as caught:
        await (await unpurgeable(nc, 99)).delete("a")
    assert caught.value.outcome is Outcome.CONFIRMED
    assert await store.list() == []


@newest_and_peer
async def test_a_put_with_no_error_to_raise_warns_of_chunks_that_stay(js, nc, store, caplog):
    theirs = await unpurgeable(nc, 99)
    await store.put("a", b"earlier")
    kept = await theirs.put("a", b"later")
    with trio.CancelScope() as scope:
        await theirs.put("a", b"cancelled", progress=lambda size: scope.cancel())
    assert await store.get("a") == b"later"
    unused = (await stored_chunks(js)).keys() - {kept.nuid}
    assert [f"$O.files.C.{nuid}" in caplog.text for nuid in unused] == [True, True]


async def test_the_digest_is_checked_before_the_last_chunk_is_handed_out(js, store):
    info = await store.put("a", b"aaaabbbb", chunk_size=4)
    await js.delete_message("OBJ_files", 2)
    with pytest.raises(nats.CorruptObject, match="missing"):
        await store.get("a")
    await js.publish(f"$O.files.C.{info.nuid}", b"bbbB")
    async with store.open("a") as stream:
        assert await stream.receive_some() == b"aaaa"
        for _ in range(2):
            with pytest.raises(nats.CorruptObject, match="digest"):
                await stream.receive_some()


async def test_a_reader_learns_that_its_object_was_replaced(store):
    await store.put("a", zeros(24 * MIB))
    async with store.open("a") as stream:
        await stream.receive_some()
        await store.put("a", b"new")
        with pytest.raises(nats.ObjectReplaced):
            await store.put("copy", stream)


class Overwriting(nats.JetStream):
    """Overwrites an object right after each of the next look-ups."""

    times = 0

    async def get_message(self, *args, **options):
        stored = await super().get_message(*args, **options)
        if self.times and stored.subject == record_subject("a"):
            self.times -= 1
            await self.rival.put("a", b"%d" % self.times)
        return stored


@newest_and_peer
async def test_get_starts_again_when_overwritten_but_not_for_ever(nc, store):
    await store.put("a", b"first")
    js = Overwriting(nc)
    js.rival, js.times = store, 1
    theirs = await js.object_store("files")
    assert await theirs.get("a") == b"0"
    js.times = 100
    with pytest.raises(nats.ObjectReplaced):
        await theirs.get("a")


async def test_reading_carries_on_across_a_restart(server, store):
    data = noise(20 * MIB)
    await store.put("a", data)
    async with store.open("a") as stream:
        first = await stream.receive_some()
        await server.restart()
        assert first + b"".join([piece async for piece in stream]) == data


async def test_links(js, store):
    other = await js.create_object_store("other")
    await store.put("a", b"here")
    await other.put("b", b"there")
    await store.link("l", "a")
    assert await store.get("l") == b"here"
    await store.link("l", "b", bucket="other")
    assert (await store.info("l")).link == nats.ObjectLink(bucket="other", name="b")
    await other.put("b", b"changed")
    assert await store.get("l") == b"changed"
    assert (await store.link_store("dir", "other")).link == nats.ObjectLink(bucket="other")

    for error, text, attempt in [
        (nats.JetStreamError, "whole store", lambda: store.get("dir")),
        (nats.JetStreamError, "itself a link", lambda: store.link("m", "l")),
        (nats.ObjectNotFound, "absent", lambda: store.link("m", "absent")),
        (nats.StreamNotFound, "absent", lambda: store.link_store("m", "absent")),
        (nats.AlreadyExists, "is an object", lambda: store.link("a", "b", bucket="other")),
    ]:
        with pytest.raises(error, match=text):
            await attempt()

    await other.delete("b")
    with pytest.raises(nats.ObjectNotFound, match="'b'"):
        await store.get("l")
    await store.link("l", "a")
    await store.delete("l")
    assert await store.get("a") == b"here"


async def test_watch(store):
    assert await store.list() == []
    await store.put("a", b"1")
    async with (
        store.watch() as watcher,
        store.watch(updates_only=True, ignore_deletes=True) as additions,
    ):
        assert [info.name for info in await initial(watcher)] == ["a"]
        await store.delete("a")
        await store.put("b", b"22")
        changes = [(info.name, info.size, info.deleted) for info in await take(watcher, 2)]
        assert changes == [("a", 0, True), ("b", 2, False)]
        assert (await additions.receive()).name == "b"


def bad_record(**fields):
    return json.dumps({"name": "bad", "bucket": "files"} | fields).encode()


@newest_and_peer
async def test_a_broken_record_spoils_only_itself(js, store, caplog):
    await store.put("good", b"1")
    for record in [
        b"junk",
        b"null",
        b"{}",
        b"[" * 100_000,
        bad_record(nuid=">"),
        bad_record(nuid="n", size=-1),
        bad_record(size=1),
    ]:
        await js.publish(record_subject("bad"), record)
        for read in (store.get, store.info):
            with pytest.raises(nats.CorruptObject, match="cannot be read"):
                await read("bad")
        listed = [(info.name, info.malformed) for info in await store.list()]
        assert listed == [("bad", True), ("good", False)]
        await store.put("bad", b"2")
        assert [await store.get(name) for name in ("good", "bad")] == [b"1", b"2"]
    assert not caplog.records


@newest_and_peer
async def test_a_broken_record_can_be_deleted(js, store):
    await js.publish(record_subject("bad"), b"junk")
    await js.publish("$O.files.M.not-base64!", b"junk")
    await store.delete("bad")
    assert [(info.name, info.malformed) for info in await store.list()] == [("not-base64!", True)]


@newest
async def test_chunks_fit_a_small_max_payload(series):
    async with (
        real_nats_server(series=series, jetstream=True, config="max_payload: 4096") as server,
        nats.connect(server.url) as nc,
    ):
        store = await nats.JetStream(nc).create_object_store("files")
        assert (await store.put("a", noise(10_000))).chunks == 3
        assert await store.get("a") == noise(10_000)


@newest_and_peer
async def test_mistakes_store_nothing(js, store):
    for source in ("text", io.BytesIO(b"x"), None):
        with pytest.raises(TypeError, match="source"):
            await store.put("a", source)

    async def lines():
        yield "text"

    for source, text in [
        (trio.wrap_file(io.StringIO("text")), "text mode"),
        (io.StringIO("text"), "text mode"),
        (trio.Path("a"), r"trio\.open_file"),
        (pieces := lines(), "not str"),
    ]:
        with pytest.raises(TypeError, match=text):
            await store.put("a", source)
    await pieces.aclose()
    for name, text in [("", "name"), (b"a", "name"), ("\ud800", "surrogate")]:
        with pytest.raises(ValueError, match=text):
            await store.put(name, b"x")
    for option, value in [("chunk_size", 0), ("metadata", {"a": 1}), ("description", 5)]:
        with pytest.raises(ValueError, match=option):
            await store.put("a", b"x", **{option: value})
    assert (await store.status()).stream_info.state.last_seq == 0
