"""What a client has written, it can read: from any replica, and through a leaf node."""

import pytest
import trio

from moonlink import MessageTooLarge, Outcome, PermissionDenied, nats
from moonlink.nats._stores.kv import writes
from tests.deployments.places import cluster, documented_permissions, leaf, narrow
from tests.jetstream.helpers import newest, newest_and_peer, not_on_peer


def lag(monkeypatch, js, answer):
    """Have every direct get answered by a replica that has only this message, or none."""

    async def get_lagging(stream, seq=None, *, subject=None, direct=False):
        if not direct:
            return await get(stream, seq, subject=subject)
        if answer is None:
            raise nats.MessageNotFound
        return answer

    get = js.get_message
    monkeypatch.setattr(js, "get_message", get_lagging)


async def test_a_replica_that_lags_is_passed_by(nc, js, kv, monkeypatch):
    other_handle = await nats.JetStream(nc).key_value("config")
    await kv.put("a", b"old")
    lag(monkeypatch, js, await js.get_message("KV_config", 1))
    revision = await other_handle.put("a", b"new")
    assert (await kv.get("a")).value == b"new"
    await kv.update("a", b"newer", revision)
    assert (await kv.get("a")).value == b"newer"
    await kv.delete("a")
    assert await kv.get("a") is None
    lag(monkeypatch, js, None)
    revision = await kv.create("b", b"1")
    assert (await kv.get("b")).value == (await kv.get("b", revision=revision)).value == b"1"


@newest_and_peer
async def test_so_it_is_for_more_keys_than_are_remembered(js, kv, monkeypatch):
    monkeypatch.setattr(writes, "_MOST_KEYS", 2)
    lag(monkeypatch, js, None)
    for key in "abcde":
        await kv.put(key, key.encode())
    assert b"".join([(await kv.get(key)).value for key in "abcde"]) == b"abcde"


@newest_and_peer
async def test_the_leader_is_asked_only_in_doubt_and_only_once(nc, js, kv):
    async def requests_for_a_get():
        before = nc.statistics().messages_sent
        await kv.get("a")
        return nc.statistics().messages_sent - before

    await kv.put("a", b"1")
    assert await requests_for_a_get() == 1
    await js.purge_stream("KV_config")
    assert [await requests_for_a_get() for _ in range(2)] == [2, 1]


@not_on_peer
async def test_a_mirror_gives_what_it_has_yet_to_copy(js, kv):
    origin = nats.StreamSource(name="KV_config", opt_start_seq=1000)
    await js.create_stream(nats.StreamConfig(name="KV_copy", mirror=origin, max_msgs_per_subject=1))
    mirror = await js.key_value("copy")
    await mirror.put("a", b"1")
    assert (await mirror.get("a")).value == b"1"


@newest
async def test_a_user_who_may_not_ask_the_leader(series, monkeypatch):
    async with narrow(series, documented_permissions()["Getting and writing keys"]) as place:
        kv = await place.js.key_value("B")
        await kv.put("gone", b"1")
        await place.admin.purge_stream("KV_B")
        assert await kv.get("gone") is None
        old = await place.admin.get_message("KV_B", await kv.put("a", b"old"))
        await kv.put("a", b"new")
        lag(monkeypatch, place.js, old)
        with pytest.raises(PermissionDenied, match="older than this client has written"):
            await kv.get("a")


@pytest.mark.slow
@newest
async def test_on_three_replicas_a_get_has_the_put_before_it(series):
    async def put_and_get(key):
        for _ in range(600):
            revision = await kv.put(key, b"")
            assert (await kv.get(key)).revision == revision

    async with cluster(series) as place, trio.open_nursery() as nursery:
        kv = await place.js.key_value("B")
        for key in "abcdefgh":
            nursery.start_soon(put_and_get, key)


@newest
async def test_the_largest_value_is_read_through_a_leaf_and_a_larger_is_refused(series):
    async with leaf(series) as place:
        kv, key = await place.js.key_value("B"), "k" * 1000
        most = place.nc.max_payload - 512 - len(f"KV_B$KV.B.{key}")
        for write in (kv.put, kv.create, lambda key, value: kv.update(key, value, 0)):
            with pytest.raises(MessageTooLarge, match="max_payload") as caught:
                await write(key, bytes(most + 1))
            assert caught.value.outcome is Outcome.NOT_SENT
        await kv.create(key, bytes(most))
        assert len((await kv.get(key)).value) == most


@newest
async def test_an_object_whose_record_could_not_be_read_is_refused(nc, store):
    with pytest.raises(MessageTooLarge, match="headers of a get"):
        await store.put("a", b"data", description="x" * (nc.max_payload - 400))
    assert (await store.status()).stream_info.state.messages == 0
