from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
import trio

from moonlink import nats
from moonlink.nats import KeyOperation
from moonlink.testing._ports import reserved_port
from tests.jetstream.helpers import newest, newest_and_peer, not_on_peer, oldest
from tests.stores.helpers import initial, pairs
from tests.support import eventually, real_nats_cluster, real_nats_server


async def test_buckets_are_created_opened_listed_and_deleted(js):
    await js.create_stream(nats.StreamConfig(name="KV_pretender"))
    await js.create_object_store("files")
    options = {"history": 3, "ttl": 90, "description": "settings", "metadata": {"owner": "ops"}}
    await (await js.create_key_value("my_config", **options)).put("a", b"1")
    await js.create_key_value("my_config", **options)
    await js.create_key_value("my_config")
    with pytest.raises(nats.AlreadyExists, match="max_msgs_per_subject"):
        await js.create_key_value("my_config", history=1)
    await js.create_key_value("plain", storage="memory")

    kv = await js.key_value("my_config")
    assert repr(kv) == "<KeyValue 'my_config'>"
    status = await kv.status()
    assert {name: getattr(status, name) for name in options} == options
    assert (status.bucket, status.entries, status.marker_ttl) == ("my_config", 1, None)
    assert status.size > 0
    listed = {each.bucket: each for each in await js.list_key_values()}
    assert listed.keys() == {"my_config", "plain"}
    plain = listed["plain"]
    assert (plain.ttl, plain.description, plain.metadata, plain.history) == (None, "", {}, 1)
    with pytest.raises(nats.JetStreamError, match="not a key-value bucket"):
        await js.key_value("pretender")

    await js.delete_key_value("my_config")
    for call in (js.key_value, js.delete_key_value):
        with pytest.raises(nats.StreamNotFound):
            await call("my_config")
    with pytest.raises(nats.StreamNotFound):
        await kv.get("a")


async def test_put_and_get_also_by_revision(kv):
    assert await kv.get("a.b") is None
    first, other, second = [await kv.put(key, key.encode()) for key in ("a.b", "x/y=-_", "a.b")]
    entry = await kv.get("a.b")
    assert (entry.key, entry.value, entry.revision) == ("a.b", b"a.b", second)
    assert entry.operation is KeyOperation.PUT
    assert abs(datetime.now(UTC) - entry.created) < timedelta(minutes=5)
    assert (await kv.get("a.b", revision=first)).revision == first
    assert await kv.get("a.b", revision=other) is None
    assert await kv.get("a.b", revision=99) is None


async def test_create_needs_a_key_without_a_value(kv):
    await kv.create("a", b"")
    with pytest.raises(nats.KeyExists, match="revision 1"):
        await kv.create("a", b"2")
    for remove in (kv.delete, kv.purge):
        await remove("a")
        revision = await kv.create("a", b"again")
        assert (await kv.get("a")).revision == revision


async def test_of_many_who_create_a_deleted_key_one_wins(kv):
    await kv.delete("lock")
    winners = []

    async def compete(name):
        try:
            await kv.create("lock", name)
        except nats.KeyExists:
            return
        winners.append(name)

    async with trio.open_nursery() as nursery:
        for number in range(10):
            nursery.start_soon(compete, b"%d" % number)
    assert winners == [(await kv.get("lock")).value]


async def test_update_delete_and_purge_by_revision(kv):
    stale = await kv.put("a", b"1")
    current = await kv.update("a", b"2", stale)
    for attempt in (
        lambda: kv.update("a", b"3", stale),
        lambda: kv.delete("a", revision=stale),
        lambda: kv.purge("a", revision=stale),
    ):
        with pytest.raises(nats.WrongLastSequence):
            await attempt()
    assert (await kv.get("a")).value == b"2"
    await kv.purge("a", revision=await kv.delete("a", revision=current))
    assert await kv.get("a") is None


async def test_delete_keeps_history_and_purge_does_not(kv):
    assert await kv.history("a") == []
    for number in range(7):
        last = await kv.put("a", b"%d" % number)
    await kv.put("b", b"other")
    deletion = await kv.delete("a")
    assert await kv.get("a") is None
    assert await kv.get("a", revision=deletion) is None
    assert (await kv.get("a", revision=last)).value == b"6"
    history = await kv.history("a")
    assert [entry.value for entry in history] == [b"3", b"4", b"5", b"6", b""]
    assert history[-1].operation is KeyOperation.DELETE
    await kv.purge("a")
    assert [entry.operation for entry in await kv.history("a")] == [KeyOperation.PURGE]


async def test_keys_are_those_with_a_value(kv):
    assert await kv.keys() == []
    for key in ("b.2", "a.1", "b.1", "c", "gone", "purged"):
        await kv.put(key, b"")
    await kv.delete("gone")
    await kv.purge("purged")
    assert await kv.keys() == ["a.1", "b.1", "b.2", "c"]
    assert await kv.keys("b.*", "c") == ["b.1", "b.2", "c"]
    assert await kv.keys("z.>") == []


async def test_a_bucket_ttl_expires_keys(js):
    kv = await js.create_key_value("config", ttl=0.3)
    await kv.put("a", b"1")

    async def expired():
        return await kv.get("a") is None

    await eventually(expired)
    assert await kv.keys() == []


@newest_and_peer
async def test_keys_and_purges_have_ttls_of_their_own(js):
    kv = await js.create_key_value("config", marker_ttl=60)
    assert (await kv.status()).marker_ttl == 60
    await kv.put("lasting", b"1")
    async with kv.watch("lease", updates_only=True) as watcher:
        await kv.purge("purged", ttl=1)
        await kv.create("lease", b"mine", ttl=1)
        operations = [(await watcher.receive()).operation for _ in range(2)]
    assert operations == [KeyOperation.PUT, KeyOperation.PURGE]
    assert await kv.get("lease") is None
    assert await kv.keys() == ["lasting"]
    await kv.create("lease", b"yours")
    assert (await js.get_message("KV_config", subject="$KV.config.lease")).data == b"yours"

    async def purge_has_expired():
        return all(entry.revision != 2 for entry in await kv.history("purged"))

    await eventually(purge_has_expired)


@oldest
async def test_an_old_server_refuses_ttls_that_it_would_ignore(js, kv):
    with pytest.raises(nats.NotSupported):
        await js.create_key_value("leases", marker_ttl=1)
    with pytest.raises(nats.NotSupported):
        await kv.create("a", b"1", ttl=1)
    assert [each.bucket for each in await js.list_key_values()] == ["config"]
    assert await kv.keys() == []


async def test_limits_refuse_a_write_and_lose_nothing(js):
    kv = await js.create_key_value("config", max_value_size=600, max_bytes=1000, compression=True)
    await kv.put("a", bytes(500))
    for value in (bytes(601), bytes(550)):
        with pytest.raises(nats.JetStreamError, match="exceed"):
            await kv.put("b", value)
    assert await kv.keys() == ["a"]


@not_on_peer
async def test_a_mirror_is_read_and_its_origin_written(js, kv):
    origin = nats.StreamSource(name="KV_config")
    await js.create_stream(nats.StreamConfig(name="KV_copy", mirror=origin, max_msgs_per_subject=1))
    mirror = await js.key_value("copy")
    async with mirror.watch() as watcher:
        await mirror.put("a", b"1")
        assert pairs([await watcher.receive()]) == [("a", b"1")]
    assert (await kv.get("a")).value == (await mirror.get("a")).value == b"1"


async def test_stores_in_the_domain_of_a_leaf_nodes_hub(series, tmp_path):
    hub_config = f"""
        jetstream {{ domain: hub, store_dir: "{tmp_path}" }}
        leafnodes {{ listen: "127.0.0.1:%d" }}
    """
    with reserved_port() as port:
        leaf_config = f'leafnodes {{ remotes: [{{ url: "nats://127.0.0.1:{port}" }}] }}'
        async with (
            real_nats_server(series=series, config=hub_config % port),
            real_nats_server(series=series, config=leaf_config) as leaf,
            nats.connect(leaf.url) as nc,
        ):
            js = nats.JetStream(nc, domain="hub")

            async def reachable():
                with suppress(nats.JetStreamNotEnabled):
                    return await js.account_info()

            await eventually(reachable)
            kv = await js.create_key_value("config")
            await kv.put("a", b"1")
            assert (await kv.get("a")).value == b"1"
            assert await kv.keys() == ["a"]


@newest
async def test_replicated_buckets_lose_no_update(series):
    async def add_one(kv):
        while True:
            entry = await kv.get("count")
            with suppress(nats.WrongLastSequence):
                if entry is None:
                    return await kv.create("count", b"1")
                return await kv.update("count", b"%d" % (int(entry.value) + 1), entry.revision)

    async with (
        real_nats_cluster(series=series) as cluster,
        nats.connect(cluster.urls) as nc,
    ):
        js = nats.JetStream(nc)
        kv = await js.create_key_value("config", replicas=3)
        store = await js.create_object_store("files", replicas=3)
        async with kv.watch() as watcher:
            assert await initial(watcher) == []
            async with trio.open_nursery() as nursery:
                for number in range(10):
                    nursery.start_soon(add_one, kv)
                    nursery.start_soon(store.put, "contested", bytes([number]) * 300_000)
            while (await watcher.receive()).value != b"10":
                pass
        assert len(set(await store.get("contested"))) == 1
        assert (await store.status()).stream_info.state.messages == 3 + 1


@newest_and_peer
async def test_mistakes_are_refused_before_any_io(js, kv, nc):
    sent = nc.statistics().messages_sent
    for key in ("", ".a", "a.", "a..b", "a b", "a.*", ">", "a\n", None):
        for call in (kv.get, kv.delete, kv.purge, kv.history):
            with pytest.raises(ValueError, match="a key is"):
                await call(key)
    for pattern in ("", ">.a", "a*", "a b"):
        with pytest.raises(ValueError, match="pattern"):
            kv.watch(pattern)
    for bucket in ("", "a.b", "a b", "*"):
        with pytest.raises(ValueError, match="bucket"):
            await js.create_key_value(bucket)
    for option in ("history", "ttl", "marker_ttl", "max_value_size", "max_bytes", "replicas"):
        with pytest.raises(ValueError, match=option):
            await js.create_key_value("b", **{option: 0})
    with pytest.raises(ValueError, match="64"):
        await js.create_key_value("b", history=65)
    with pytest.raises(ValueError, match="revision"):
        await kv.update("a", b"", None)
    with pytest.raises(ValueError, match="revision"):
        await kv.get("a", revision=0)
    with pytest.raises(ValueError, match="either"):
        kv.watch(updates_only=True, include_history=True)
    with pytest.raises(TypeError, match="encode"):
        await kv.put("a", "text")
    await nc.flush()
    assert nc.statistics().messages_sent == sent


async def test_updating_revision_0_expects_no_entry(kv):
    assert await kv.update("a", b"1", 0) == 1
    with pytest.raises(nats.WrongLastSequence):
        await kv.update("a", b"2", 0)


@newest_and_peer
async def test_a_missing_bucket_is_called_a_bucket(js):
    for call in (js.key_value, js.delete_key_value, js.object_store, js.delete_object_store):
        with pytest.raises(nats.StreamNotFound, match="bucket 'no'") as caught:
            await call("no")
        assert caught.value.err_code == 10059
