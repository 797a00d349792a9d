"""A stream with no leader is described by any of its replicas, however far behind that is."""

import math

import pytest
import trio

from moonlink import Worker, nats
from moonlink.nats._jetstream.api import Api
from tests.jetstream.helpers import durable, read, store
from tests.jetstream.peer import PEER
from tests.support import eventually
from tests.workers.rigs import ignore, reject

pytestmark = pytest.mark.parametrize("series", [PEER])


@pytest.fixture
def lose_leader(monkeypatch):
    """For so many seconds, have an empty replica answer for every stream."""

    def from_replica(path, reply):
        nonlocal spared
        if path.startswith("STREAM.INFO.") and trio.current_time() < until:
            spared -= 1
            if spared < 0:
                reply["cluster"] = {"name": "c"}
                reply["state"] |= {"messages": 0, "bytes": 0, "first_seq": 0, "last_seq": 0}
                reply["state"].pop("subjects", None)
        return reply

    async def call_replica(api, path, /, **fields):
        return from_replica(path, await call(api, path, **fields))

    def answer_as_node(api, path, ticket):
        reply = answer(api, path, ticket) | {"cluster": {"name": "c", "leader": "n1"}}
        return from_replica(path, reply)

    def begin(seconds, *, after_answers=0):
        nonlocal until, spared
        until, spared = trio.current_time() + seconds, after_answers
        return until

    call, answer, until, spared = Api.call, Api.answer, -math.inf, 0
    monkeypatch.setattr(Api, "answer", answer_as_node)
    monkeypatch.setattr(Api, "call", call_replica)
    return begin


async def watched(kv):
    async with kv.watch() as watcher:
        return [entry.key async for entry in watcher.initial()]


@pytest.mark.parametrize("listing", [nats.KeyValue.keys, watched])
async def test_a_listing_waits_for_a_leader(kv, lose_leader, listing):
    await kv.put("a", b"")
    elected_at = lose_leader(2)
    assert await listing(kv) == ["a"]
    assert trio.current_time() >= elected_at
    lose_leader(math.inf)
    with pytest.raises(nats.JetStreamError, match="no leader") as caught:
        await listing(kv)
    assert caught.value.code == 503


async def test_a_reader_needs_a_leader_only_for_the_end_of_its_backlog(js, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    await store(js, 2)
    elected_at = lose_leader(8)
    async with js.ordered("S") as messages:
        assert await read(messages, 2) == [1, 2]
        with pytest.raises(nats.JetStreamError, match="no leader"):
            await anext(messages.backlog())
        assert [msg async for msg in messages.backlog()] == []
        assert trio.current_time() == pytest.approx(elected_at, abs=0.2)


async def test_a_reader_does_not_take_its_stream_for_replaced(js, server, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    await store(js, 2)
    async with js.ordered("S") as messages:
        first = await read(messages, 2)
        lose_leader(math.inf)
        await server.restart()
        await store(js, 1)
        assert first + await read(messages, 1) == [1, 2, 3]


async def test_a_replica_cannot_rule_out_a_gap(js, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], max_msgs=2))
    await store(js, 5)
    lose_leader(math.inf)
    async with js.ordered("S", filter_subjects="s.a", opt_start_seq=1) as messages:
        assert [(await messages.receive()).gap_before for _ in range(2)] == [True, False]


async def test_an_upload_has_its_chunks_counted_by_the_leader(js, lose_leader):
    files = await js.create_object_store("files")
    elected_at = lose_leader(2)
    await files.put("a", bytes(300), chunk_size=100)
    assert trio.current_time() >= elected_at
    assert await files.get("a") == bytes(300)


async def test_no_dead_letter_is_left_out(js, nursery, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    consumer, worker = await durable(js), Worker(reject, on_error=ignore)
    await store(js, 1)
    await nursery.start(worker.serve, consumer)
    await eventually(lambda: worker.statistics().dead)
    await worker.stop()
    lose_leader(2)
    async with worker.dead_letters(consumer) as letters:
        assert [letter.reason async for letter in letters] == ["no"]


async def test_declaring_deletes_nothing_that_a_replica_lacks(js, lose_leader):
    config = nats.StreamConfig(name="S", subjects=["s.>"])
    await js.create_stream(config)
    await store(js, 3)
    elected_at = lose_leader(2)
    await js.ensure_stream(config)
    assert trio.current_time() < elected_at
    await js.ensure_stream(nats.StreamConfig(name="S", max_msgs=1))
    assert (await js.stream_info("S")).state.messages == 3


async def test_nor_when_the_leader_goes_before_the_subjects_are_counted(js, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
    await store(js, 3, "s.a")
    await store(js, 1, "s.b")
    lose_leader(2, after_answers=1)
    await js.ensure_stream(nats.StreamConfig(name="S", max_msgs_per_subject=2))
    assert (await js.stream_info("S")).state.messages == 4


async def test_nor_does_a_narrower_filter_on_an_interest_stream(js, lose_leader):
    await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], retention="interest"))
    await durable(js, filter_subject="s.>")
    await store(js, 3)
    lose_leader(2)
    config = nats.ConsumerConfig(durable_name="c", filter_subject="s.other")
    assert (await (await js.ensure_consumer("S", config)).info()).num_pending == 3
