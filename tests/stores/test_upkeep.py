"""Declaring, copying and tidying buckets, and what nats-py makes of the result."""

import pytest
import trio

from moonlink import PermissionDenied, nats
from moonlink.nats import ConsumerConfig, StreamConfig, StreamSource
from tests.deployments.places import documented_permissions, leaf, narrow
from tests.jetstream.helpers import not_on_peer
from tests.jetstream.peer import connect_to
from tests.services.nats_py import nats_py
from tests.stores.helpers import initial, noise, pairs
from tests.support import eventually


async def declare(js, text):
    await js.ensure_stream(StreamConfig(name="D", subjects=["d.>"], description=text))
    await js.ensure_consumer("D", ConsumerConfig(durable_name="C", description=text))
    await js.ensure_key_value("k", description=text, sources=[StreamSource(name="config")])
    await js.ensure_key_value("m", description=text, mirror=StreamSource(name="config"))
    await js.ensure_object_store("o", description=text)


@not_on_peer
async def test_ten_declare_at_once_and_then_nothing_is_written(nc, js, kv):
    for text in ("created", "updated"):
        async with trio.open_nursery() as nursery:
            for _ in range(10):
                nursery.start_soon(declare, js, text)
        found = [await js.stream_info(name) for name in ("D", "KV_k", "KV_m", "OBJ_o")]
        found.append(await js.consumer_info("D", "C"))
        assert {each.config.description for each in found} == {text}
    before = nc.statistics().messages_sent
    await declare(js, "updated")
    assert nc.statistics().messages_sent == before + 5


async def test_declaring_keeps_the_rest_and_names_what_is_forbidden(js, kv):
    await js.ensure_key_value("config", metadata={"a": "b"})
    status = await (await js.ensure_key_value("config", ttl=60, metadata={})).status()
    assert (status.history, status.ttl, status.metadata) == (5, 60, {})
    with pytest.raises(nats.JetStreamError, match="differs in storage"):
        await js.ensure_key_value("config", storage="memory")
    await js.ensure_consumer("KV_config", ConsumerConfig(durable_name="C"))
    with pytest.raises(nats.JetStreamError, match="differs in ack_policy"):
        await js.ensure_consumer("KV_config", ConsumerConfig(durable_name="C", ack_policy="all"))
    with pytest.raises(ValueError, match="durable_name"):
        await js.ensure_consumer("KV_config", ConsumerConfig())
    await js.create_stream(StreamConfig(name="OBJ_x", subjects=["x"]))
    with pytest.raises(nats.JetStreamError, match="no such bucket"):
        await js.ensure_object_store("x", ttl=1)


async def test_only_an_update_shortens_a_history(js, kv, caplog):
    for value in (b"1", b"2", b"3"):
        await kv.put("a", value)
    status = await (await js.ensure_key_value("config", history=2, description="new")).status()
    assert (status.history, status.description, len(await kv.history("a"))) == (5, "new", 3)
    [warning] = caplog.messages
    assert "its history," in warning
    assert "update_key_value" in warning
    status = await (await js.update_key_value("config", history=2)).status()
    assert (status.history, status.description, len(await kv.history("a"))) == (2, "new", 2)


async def test_only_an_update_expires_objects(js, store, caplog):
    async def is_empty():
        return (await store.status()).size == 0

    await store.put("a", b"data")
    await trio.sleep(0.2)
    await js.ensure_object_store("files", ttl=0.1)
    assert ((await store.status()).ttl, await store.get("a")) == (None, b"data")
    [warning] = caplog.messages
    assert "its ttl," in warning
    assert "update_object_store" in warning
    await js.update_object_store("files", ttl=0.1)
    await eventually(is_empty)


@pytest.mark.parametrize(("kind", "stream"), [("key_value", "KV_b"), ("object_store", "OBJ_b")])
async def test_mistaken_updates_and_options_are_named(js, kind, stream):
    for verb in ("create", "ensure", "update"):
        with pytest.raises(TypeError, match=rf"{verb}_{kind}\(\) .* 'max_age'"):
            await getattr(js, f"{verb}_{kind}")("b", max_age=1)
    update = getattr(js, f"update_{kind}")
    with pytest.raises(nats.StreamNotFound, match="bucket 'b'"):
        await update("b", ttl=1)
    await js.create_stream(StreamConfig(name=stream, subjects=["x"]))
    with pytest.raises(nats.JetStreamError, match="no such bucket"):
        await update("b", ttl=1)


async def test_watching_from_a_revision(kv):
    for value in (b"1", b"2", b"3"):
        await kv.put("a", value)
    async with kv.watch(from_revision=2) as watcher:
        assert pairs(await initial(watcher)) == [("a", b"2"), ("a", b"3")]
    async with kv.watch(from_revision=5) as watcher:
        assert await initial(watcher) == []
        await kv.put("a", b"4")
        await kv.put("a", b"5")
        assert (await watcher.receive()).revision == 5
    with pytest.raises(ValueError, match="from_revision"):
        kv.watch(from_revision=1, updates_only=True)


@pytest.mark.parametrize("storage", ["file", "memory"])
async def test_purging_markers_spares_a_value_written_meanwhile(js, storage, monkeypatch):
    kv = await js.create_key_value("b", history=5, storage=storage)
    for key in "abc":
        await kv.put(key, b"old")
    await kv.delete("a")
    await kv.purge("b")
    assert await kv.purge_deletes() == 0
    purge = js.purge_stream

    async def overtaken(stream, *, subject, before_seq):
        if subject.endswith(".a"):
            await kv.put("a", b"new")
        return await purge(stream, subject=subject, before_seq=before_seq)

    monkeypatch.setattr(js, "purge_stream", overtaken)
    assert await kv.purge_deletes(older_than=0) == 2
    async with kv.watch(include_history=True) as watcher:
        assert pairs(await initial(watcher)) == [("c", b"old"), ("a", b"new")]


@not_on_peer
async def test_a_consistent_get_passes_a_mirror_by(js, kv):
    await kv.put("a", b"1")
    await kv.put("b", b"2")
    origin = StreamSource(name="KV_config", filter_subject="$KV.config.b")
    await js.create_stream(nats.StreamConfig(name="KV_copy", mirror=origin, max_msgs_per_subject=1))
    mirror = await js.key_value("copy")
    await eventually(lambda: mirror.get("b"))
    assert await mirror.get("a") is None
    assert (await mirror.get("a", consistent=True)).value == b"1"


async def test_a_consistent_get_that_is_not_permitted_raises(series):
    async with narrow(series, documented_permissions()["Getting and writing keys"]) as place:
        kv = await place.js.key_value("B")
        await kv.put("a", b"1")
        for _ in range(2):
            with pytest.raises(PermissionDenied, match="consistent"):
                await kv.get("a", consistent=True)


@not_on_peer
async def test_nats_py_reads_copied_keys_and_a_renamed_object(server, js, kv, store):
    async def has_copied(bucket):  # A mirror's get may be answered by its origin.
        return (await bucket.status()).stream_info.state.messages

    await kv.put("eu.a", b"1")
    source = StreamSource(name="config", filter_subject="$KV.config.*.a")
    for copy in (
        await js.create_key_value("all", sources=[source]),
        await js.create_key_value("copy", mirror=StreamSource(name="config")),
    ):
        await eventually(lambda copy=copy: has_copied(copy))
    await store.put("a", b"data")
    await store.update("a", description="d")
    await store.update("a", new_name="b")
    await store.put("a", b"other")  # It must leave the renamed chunks alone.
    with pytest.raises(nats.AlreadyExists):
        await store.update("a", new_name="b")
    await store.seal()
    with pytest.raises(nats.JetStreamError, match="sealed"):
        await store.put("c", b"")

    async def read(theirs):
        found = await (await theirs.object_store("files")).get("b")
        entry = await (await theirs.key_value("all")).get("eu.a")
        mirrored = await theirs.get_last_msg("KV_copy", "$KV.config.eu.a")
        return found.data, found.info.description, entry.value, mirrored.data

    async with nats_py(server.url) as other:
        assert await other(read(other.js)) == (b"data", "d", b"1", b"1")


async def test_a_rename_that_is_overtaken_is_undone(js, store, monkeypatch):
    await store.put("a", b"old")
    rival, change = await js.object_store("files"), store._index.change

    async def overtaken(name, *args, **options):
        if name == "a":
            await rival.put("a", b"new")
        return await change(name, *args, **options)

    monkeypatch.setattr(store._index, "change", overtaken)
    with pytest.raises(nats.ObjectReplaced):
        await store.update("a", new_name="b")
    assert [each.name for each in await store.list()] == ["a"]
    assert await store.get("a") == b"new"


async def test_a_download_is_whole_or_absent(js, store, tmp_path):
    folder, data = trio.Path(tmp_path, "downloads"), noise(300_000)
    await folder.mkdir()
    path = folder / "file"
    await store.put("a", data)
    with trio.CancelScope() as scope:
        await store.download("a", path, progress=lambda _: scope.cancel())
    assert list(await folder.iterdir()) == []
    await path.touch(0o600)
    assert (await store.download("a", path)).size == len(data)
    await js.delete_message("OBJ_files", 2)
    with pytest.raises(nats.CorruptObject):
        await store.download("a", path)
    assert list(await folder.iterdir()) == [path]
    assert (await path.read_bytes(), (await path.stat()).st_mode & 0o777) == (data, 0o600)


async def test_a_rename_that_loses_its_client_says_how_to_mend_it(server, js, store, monkeypatch):
    await store.put("a", b"data")
    async with connect_to(server) as nc:
        far = await nats.JetStream(nc, timeout=0.5).object_store("files")
        change = far._index.change

        async def then_unreachable(*args, **options):
            earlier = await change(*args, **options)
            await nc.aclose()
            return earlier

        monkeypatch.setattr(far._index, "change", then_unreachable)
        with pytest.raises(nats.JetStreamError, match=r"purge '\$O.files.M.Yg=='") as caught:
            await far.update("a", new_name="b")
    assert caught.value.outcome_unknown
    await js.purge_stream("OBJ_files", subject="$O.files.M.Yg==")
    assert [each.name for each in await store.list()] == ["a"]
    assert await store.get("a") == b"data"


async def test_a_mirror_reaches_its_origin_in_a_domain(series):
    async with leaf(series) as place:
        js, hub = place.js, nats.ExternalStream(api="$JS.hub.API")
        mirror = await js.create_key_value("M", mirror=StreamSource(name="B", external=hub))
        await mirror.put("a", b"1")
        assert (await mirror.get("a", consistent=True)).value == b"1"
        second = await js.create_key_value("N", mirror=StreamSource(name="KV_M"))
        with pytest.raises(nats.JetStreamError, match="another mirror"):
            await second.get("a", consistent=True)


@not_on_peer
async def test_origins_are_checked_and_own_transforms_are_kept(js):
    origin = StreamSource(name="a", filter_subject="key")
    for options, cause in [
        ({"mirror": origin, "sources": [origin]}, "either"),
        ({"sources": origin}, "a list"),
        ({"sources": [origin]}, "must begin with"),
    ]:
        with pytest.raises(ValueError, match=cause):
            await js.create_key_value("b", **options)
    await js.create_stream(StreamConfig(name="E", subjects=["e.>"]))
    await js.publish("e.k", b"1")
    transforms = [nats.SubjectTransform(src="e.>", dest="$KV.b.>")]
    kv = await js.create_key_value(
        "b", sources=[StreamSource(name="E", subject_transforms=transforms)]
    )
    assert (await eventually(lambda: kv.get("k"))).value == b"1"
