"""Changing and tidying stores when the link is cut, the store expires, or it is sealed."""

from contextlib import asynccontextmanager

import pytest
import trio

from moonlink import Disconnected, Outcome, nats
from tests.jetstream.helpers import newest
from tests.stores.helpers import initial, noise, stored_chunks
from tests.support import eventually
from tests.support.streams import ForwardingStream

pytestmark = newest


class Cutter(ForwardingStream):
    """A link that breaks at the write which holds `Plan.marker`: before it, or before its reply."""

    def __init__(self, stream, plan):
        super().__init__(stream)
        self.plan, self.is_doomed = plan, False

    async def send_all(self, data):
        if self.plan.strikes(bytes(data)):
            self.is_doomed = True
            if not self.plan.is_served:
                await self.stream.send_eof()
                return
        if not self.is_doomed or self.plan.is_served:
            await self.stream.send_all(data)

    async def receive_some(self, max_bytes=None):
        data = await self.stream.receive_some(max_bytes)
        while self.is_doomed and data and b"MSG " not in data:
            data = await self.stream.receive_some(max_bytes)
        return b"" if self.is_doomed else data


class Plan:
    def __init__(self, marker, is_served, after):
        self.marker, self.is_served, self.left = marker, is_served, after

    def strikes(self, data):
        if self.marker not in data:
            return False
        self.left -= 1
        return self.left == -1


@asynccontextmanager
async def cut_at(server, marker, is_served, after=0):
    plan = Plan(marker, is_served, after)

    async def dial(host, port):
        return Cutter(await trio.open_tcp_stream(host, port), plan)

    async with nats.connect(server.url, dial=dial) as nc:
        yield nats.JetStream(nc)
    assert plan.left < 0, "the link was never cut"


either_way = pytest.mark.parametrize("is_served", [False, True])


@either_way
@pytest.mark.parametrize(("new_name", "after"), [("a", 0), ("b", 0), ("b", 1), ("b", 2)])
async def test_an_update_is_finished_on_the_next_link(server, store, is_served, new_name, after):
    await store.put("a", b"data")
    async with cut_at(server, b"PUB $O.files.M.", is_served, after) as js:
        theirs = await js.object_store("files")
        await theirs.update("a", new_name=new_name, description="new")
    assert [(each.name, each.description) for each in await store.list()] == [(new_name, "new")]
    assert await store.get(new_name) == b"data"


@either_way
async def test_a_seal_that_is_cut_off_is_in_doubt_and_can_be_repeated(server, store, is_served):
    async with cut_at(server, b"STREAM.UPDATE", is_served) as js:
        theirs = await js.object_store("files")
        with pytest.raises(Disconnected) as caught:
            await theirs.seal()
        assert caught.value.outcome_unknown
        assert bool((await store.status()).stream_info.config.sealed) is is_served
        await theirs.seal()
    assert (await store.status()).stream_info.config.sealed


@either_way
@pytest.mark.parametrize("marker", [b"MSG.NEXT", b"CONSUMER.DELETE"])
async def test_a_download_outlasts_its_link(server, js, store, tmp_path, marker, is_served):
    async def has_no_consumer():
        return not (await js.stream_info("OBJ_files")).state.consumer_count

    folder = trio.Path(tmp_path, "folder")
    await folder.mkdir()
    await store.put("a", noise(5000), chunk_size=1000)
    async with cut_at(server, marker, is_served) as theirs:
        await (await theirs.object_store("files")).download("a", folder / "a")
    assert [await each.read_bytes() for each in await folder.iterdir()] == [noise(5000)]
    await eventually(has_no_consumer)


@either_way
async def test_purging_deletes_can_be_taken_up_again(server, kv, is_served):
    for key in "abc":
        await kv.delete(key)
    await kv.put("kept", b"1")
    async with cut_at(server, b"STREAM.PURGE", is_served, after=1) as js:
        theirs = await js.key_value("config")
        with pytest.raises(Disconnected) as caught:
            await theirs.purge_deletes(older_than=0)
        assert caught.value.outcome_unknown
        assert await theirs.purge_deletes(older_than=0) == (1 if is_served else 2)
    async with kv.watch() as watcher:
        assert [entry.key for entry in await initial(watcher)] == ["kept"]


@pytest.mark.parametrize("change", [{"description": "new"}, {"new_name": "b"}])
async def test_an_update_that_would_outlive_its_data_is_refused(js, change):
    store = await js.create_object_store("files", ttl=60)
    await store.put("a", b"data")
    before = await store.list()
    with pytest.raises(nats.JetStreamError, match="has a ttl"):
        await store.update("a", **change)
    assert await store.list() == before
    await store.put("empty", b"")
    assert (await store.update("empty", description="new")).description == "new"


async def test_a_put_into_a_sealed_store_speaks_of_no_chunks(js, store):
    await store.seal()
    with pytest.raises(nats.JetStreamError, match="sealed") as caught:
        await store.put("a", noise(5000), chunk_size=1000)
    assert caught.value.outcome is Outcome.REJECTED
    assert not hasattr(caught.value, "__notes__")
    assert await stored_chunks(js) == {}


async def test_a_readers_consumer_goes_once_every_chunk_has_come(js, store):
    async def has_no_consumer():
        return not (await js.stream_info("OBJ_files")).state.consumer_count

    await store.put("a", b"abc", chunk_size=1)
    async with store.open("a") as stream:
        assert await stream.receive_some() == b"a"
        await eventually(lambda: stream._chunks.pending == 2)
        assert await stream.receive_some() == b"b"
        await eventually(has_no_consumer)
        assert [piece async for piece in stream] == [b"c"]
