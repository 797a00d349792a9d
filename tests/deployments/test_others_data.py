"""Other tools' buckets, values that the server replaces, and answers of the wrong shape."""

import math
from datetime import UTC, datetime, timedelta

import pytest
import trio

from moonlink import MoonlinkError, Outcome, nats
from moonlink.nats import ConsumerConfig, StreamConfig
from tests.jetstream.conftest import js, nc, series, server
from tests.jetstream.helpers import durable, newest, oldest
from tests.stores.helpers import initial, pairs
from tests.support import eventually

__all__ = ["js", "nc", "series", "server"]


async def test_a_bucket_with_other_tools_defaults_is_no_conflict(js):
    layout = {"subjects": ["$KV.b.>"], "max_msgs_per_subject": 1, "discard": "new"}
    await js.create_stream(
        StreamConfig(name="KV_b", allow_direct=False, placement=nats.Placement(), **layout)
    )
    kv = await js.create_key_value("b", history=1, compression=False, replicas=1)
    await kv.put("a", b"1")
    assert (await kv.get("a")).value == b"1"
    with pytest.raises(nats.AlreadyExists, match="storage, max_age"):
        await js.create_key_value("b", ttl=5, storage="memory")


@pytest.mark.parametrize("key", ["user:42", "Müller@example.org", "a+b"])
async def test_whatever_is_listed_can_be_read_and_removed(js, key):
    kv = await js.create_key_value("b")
    await js.publish(f"$KV.b.{key}", b"theirs")
    assert await kv.keys() == await kv.keys(key) == [key]
    await kv.update(key, b"ours", (await kv.get(key)).revision)
    assert pairs(await kv.history(key)) == [(key, b"ours")]
    await kv.delete(key)
    assert await kv.keys() == []
    with pytest.raises(ValueError, match="a key is"):
        await kv.put(key, b"")


async def mirror_of_b(js, **source):
    mirror = nats.StreamSource(name="KV_b", **source)
    await js.create_stream(
        StreamConfig(name="KV_m", max_msgs_per_subject=1, allow_direct=True, mirror=mirror)
    )
    return await js.key_value("m")


async def test_a_mirror_through_a_transform_has_its_keys(js):
    await js.create_key_value("b")
    transform = nats.SubjectTransform(src="$KV.b.>", dest="$KV.m.>")
    mirror = await mirror_of_b(js, subject_transforms=[transform])
    await mirror.put("a", b"1")
    assert await eventually(mirror.keys) == ["a"]
    assert (await mirror.get("a")).value == b"1"
    async with mirror.watch() as watcher:
        assert pairs(await initial(watcher)) == [("a", b"1")]


async def test_create_ends_on_a_mirror_that_lacks_the_key(js):
    await (await js.create_key_value("b")).put("us.lock", b"held")
    mirror = await mirror_of_b(js, filter_subject="$KV.b.eu.>")
    with pytest.raises(nats.KeyExists, match="cannot be read from here"):
        await mirror.create("us.lock", b"mine")


@pytest.mark.parametrize("size", [0, 3000])
async def test_an_object_can_be_deleted_from_a_full_store(js, size):
    store = await js.create_object_store("o")
    await store.put("a", bytes(size))
    await store.put("b", bytes(size))
    await js.update_stream(StreamConfig(name="OBJ_o", max_bytes=(await store.status()).size))
    await store.delete("a")
    assert [info.name for info in await store.list()] == ["b"]
    if size:
        await store.put("c", bytes(size // 2))
        assert await store.get("c") == bytes(size // 2)


async def test_the_duplicate_window_follows_max_age_down(js):
    info = await js.update_stream(StreamConfig(name="S", max_age=30))
    assert info.config.duplicate_window == 30
    with pytest.raises(nats.JetStreamError, match="duplicates window"):
        await js.update_stream(StreamConfig(name="S", max_age=10, duplicate_window=20))


async def test_an_ack_wait_that_backoff_would_replace_is_refused(js):
    with pytest.raises(ValueError, match="ack_wait=60"):
        await durable(js, ack_wait=60, backoff=[0.5, 5], max_deliver=5)
    await durable(js, backoff=[0.5, 5], max_deliver=5)
    with pytest.raises(ValueError, match="ack_wait=60"):
        await js.update_consumer("S", ConsumerConfig(durable_name="c", ack_wait=60))


@newest
async def test_no_limit_is_not_taken_for_a_field_that_was_ignored(js):
    consumer = await durable(js, max_batch=-1, max_bytes=-1)
    assert (await consumer.info()).config.max_batch is None


async def test_any_other_replaced_value_is_told_of(js, caplog):
    await js.update_stream(StreamConfig(name="S", sealed=True, max_age=600))
    assert "stream 'S' has max_age=0.0, and not 600" in caplog.text


@newest
async def test_an_update_changes_and_ends_a_pause(js):
    soon = datetime.now(UTC) + timedelta(seconds=100)
    await durable(js, pause_until=soon)
    later = ConsumerConfig(durable_name="c", pause_until=soon + timedelta(hours=1))
    consumer = await js.update_consumer("S", later)
    assert (await consumer.info()).pause_remaining > 3600
    await js.update_consumer("S", ConsumerConfig(durable_name="c"), reset=["pause_until"])
    assert not (await consumer.info()).paused


@newest
async def test_a_ttl_that_the_server_would_raise_is_not_reported_as_accepted(js, nc):
    kv = await js.create_key_value("b", history=5, marker_ttl=60)
    with pytest.raises(ValueError, match="marker_ttl, 60"):
        await kv.create("lock", b"", ttl=1)
    assert await kv.keys() == []
    with pytest.raises(nats.JetStreamError, match="for 60 s and not 1") as caught:
        await nats.JetStream(nc).publish("$KV.b.lock", b"", ttl=1)
    assert caught.value.outcome is Outcome.CONFIRMED
    with pytest.raises(nats.JetStreamError, match="for 60 s and not 2"):
        async with js.publisher() as publisher:
            await publisher.publish("$KV.b.lock", b"", ttl=2)


@pytest.mark.parametrize(
    "answer",
    [
        b'{"error": "boom"}',
        b'{"error": {"err_code": []}}',
        b"[" * 100_000,
        b"{}",
        b'{"streams": 7, "consumers": 7, "state": 7, "config": 7, "message": 7, "purged": []}',
        b'{"streams": [7], "consumers": [7], "total": null, "missing": 7}',
    ],
    ids=range(6),
)
async def test_an_answer_of_the_wrong_shape_is_a_moonlink_error(nats_peer, answer):
    async def pretend(requests):
        async for request in requests:
            await request.respond(answer)

    async with (
        nats.connect(dial=nats_peer.dial) as nc,
        nc.subscribe("api.>") as requests,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(pretend, requests)
        js = nats.JetStream(nc, api_prefix="api")
        for call, *arguments in [
            (js.account_info,),
            (js.stream_names,),
            (js.list_streams,),
            (js.list_consumers, "S"),
            (js.stream_info, "S"),
            (js.create_stream, StreamConfig(name="S")),
            (js.update_stream, StreamConfig(name="S")),
            (js.update_consumer, "S", ConsumerConfig(name="c")),
            (js.consumer, "S", "c"),
            (js.purge_stream, "S"),
            (js.get_message, "S", 1),
            (js.key_value, "b"),
            (js.publish, "api.a"),
        ]:
            with pytest.raises(MoonlinkError):
                await call(*arguments)
        await requests.aclose()


async def test_a_mirror_that_would_hide_its_origins_keys_is_refused(js):
    await js.create_key_value("b")
    part = nats.StreamSource(name="b", filter_subject="$KV.b.eu.>")
    with pytest.raises(ValueError, match="sources="):
        await js.create_key_value("m", mirror=part)


async def test_ensure_sees_a_nested_field_that_is_gone_and_not_the_servers_defaults(js, nc):
    def copying(**fields):
        return StreamConfig(name="T", sources=[nats.StreamSource(name="S", **fields)])

    await js.ensure_stream(copying(filter_subject="s.a"))
    assert (await js.ensure_stream(copying())).config.sources[0].filter_subject is None
    config = ConsumerConfig(
        durable_name="c", ack_wait=1, backoff=[5, 10], max_deliver=5, max_ack_pending=0
    )
    await js.ensure_consumer("S", config)
    async with nc.subscribe("$JS.API.CONSUMER.CREATE.>") as writes:
        await js.ensure_consumer("S", config)
        assert writes.pending == 0


async def test_ensure_removes_a_ttl_and_says_when_the_server_keeps_a_value(js):
    await js.ensure_object_store("o", ttl=100)
    store = await js.ensure_object_store("o", ttl=math.inf)
    assert (await store.status()).ttl is None
    await store.seal()
    with pytest.raises(nats.JetStreamError, match="differs in max_age"):
        await js.ensure_object_store("o", ttl=100)


@oldest
async def test_a_field_that_the_server_ignores_is_named_with_its_version(js):
    with pytest.raises(nats.NotSupported, match=r"allow_atomic.* needs nats-server 2\.12"):
        await js.create_stream(StreamConfig(name="T", allow_atomic=True))
