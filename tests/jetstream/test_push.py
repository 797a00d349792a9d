"""Push consumers, most of them made by nats-py."""

import asyncio

import nats as nats_py
import pytest
import trio

from moonlink import Worker, nats
from tests.jetstream.helpers import (
    durable,
    newest_and_peer,
    not_on_peer,
    reaches,
    read,
    sequences,
    span,
    store,
)
from tests.jetstream.peer import PEER
from tests.support import eventually


async def made_by_nats_py(js, server, **options):
    url = server.url

    async def subscribe_and_leave():
        async with await nats_py.connect(url) as nc:
            await nc.jetstream().subscribe("s.>", durable="c", **options)

    await trio.to_thread.run_sync(asyncio.run, subscribe_and_leave())
    return await js.consumer("S", "c")


async def pushing(js, **fields):
    return await durable(js, deliver_subject="pushed", **fields)


@pytest.mark.parametrize("options", [{}, {"flow_control": True, "idle_heartbeat": 0.5}])
async def test_a_consumer_that_nats_py_made_is_read(js, server, options):
    consumer = await made_by_nats_py(js, server, **options)
    await store(js, 3000, size=2000)
    async with consumer.consume() as messages:
        assert await read(messages, 3000, ack=True) == span(1, 3000)
    await reaches(consumer, num_pending=0, num_ack_pending=0)
    with pytest.raises(nats.JetStreamError, match=r"push based.*consume"):
        await consumer.fetch()


@newest_and_peer
async def test_flow_control_is_answered_only_as_messages_are_read(js, nc):
    await store(js, 20_000, size=4096)
    consumer = await pushing(js, ack_policy="none", flow_control=True, idle_heartbeat=0.2)
    seen, most = [], 0
    async with consumer.consume() as messages:
        for busy in (1.0, 0.5, 0.5, 0):  # Each is more than two heartbeats.
            await trio.sleep(busy)
            most = max(most, messages.pending)
            seen += await read(messages, 5000)
    assert seen == span(1, 20_000)
    assert 0 < most * 4096 < 50 * 2**20
    assert nc.statistics().reconnects == 0


async def test_a_repeat_of_an_unread_message_is_left_out(js):
    consumer = await pushing(js, ack_wait=0.3)
    await store(js, 5)
    async with consumer.consume() as messages:
        await reaches(consumer, num_redelivered=5)
        await js.account_info()
        assert messages.pending == 5
        assert (await messages.receive()).metadata.num_delivered > 1


@pytest.mark.parametrize("series", [PEER])
@pytest.mark.parametrize("steps", [1, 5], ids=["short jobs", "jobs that say they go on"])
async def test_readers_that_keep_working_keep_their_unread_messages(js, steps):
    async def work(messages):
        async for message in messages:
            runs.append(message.metadata.num_delivered)
            for step in range(steps):
                if step:
                    await message.in_progress()
                await trio.sleep(0.5)
            await message.ack()
            if len(runs) == count:
                nursery.cancel_scope.cancel()

    runs, count = [], 16 if steps == 1 else 4
    consumer = await pushing(js, deliver_group="g", ack_wait=2)
    async with consumer.consume() as first, consumer.consume() as second:
        await store(js, count)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(work, first)
            nursery.start_soon(work, second)
    assert runs == [1] * count


@newest_and_peer
async def test_missed_heartbeats_are_noticed_by_the_consumers_own_interval(js):
    async with (await pushing(js, idle_heartbeat=0.1)).consume(heartbeat=3600) as messages:
        await js.delete_consumer("S", "c")  # Which a push consumer's reader is not told.
        await durable(js, deliver_subject="elsewhere")
        await store(js, 1)
        with trio.fail_after(20):
            assert await read(messages, 1) == [1]


@newest_and_peer
async def test_a_consumer_that_is_made_again_for_another_subject_is_followed(js):
    async with (await pushing(js)).consume(heartbeat=0.1) as messages:
        await js.delete_consumer("S", "c")
        await durable(js, deliver_subject="elsewhere")
        await store(js, 1)
        assert await read(messages, 1) == [1]


async def test_a_worker_keeps_waiting_jobs_alive_and_hands_them_back(js):
    async def handle(message):
        runs.append(message.metadata.num_delivered)
        await trio.sleep(0.5)
        if len(runs) == 4:
            await worker.stop()

    runs, worker = [], Worker(handle, concurrency=1)
    consumer = await pushing(js, ack_wait=0.9)
    await store(js, 10)
    await worker.serve(consumer)
    assert (runs, (await consumer.info()).delivered.consumer_seq) == ([1] * 4, 10)
    async with consumer.consume() as messages:
        rest = [await messages.receive() for _ in range(6)]
    assert sorted(sequences(rest)) == span(5, 10)
    assert {message.metadata.num_delivered for message in rest} == {2}


@pytest.mark.parametrize("fields", [{}, {"idle_heartbeat": 0.1}])
async def test_a_deletion_is_noticed(js, fields):
    consumer = await pushing(js, **fields)
    async with consumer.consume(heartbeat=0.1) as messages:
        with trio.move_on_after(0.5):  # Silence alone is no fault.
            await messages.receive()
        await js.delete_consumer("S", "c")
        with pytest.raises(nats.ConsumerNotFound):
            await messages.receive()


async def test_reading_carries_on_across_a_cut(js, proxy, proxied):
    await pushing(js, flow_control=True, idle_heartbeat=1, ack_wait=1)
    async with (await proxied.consumer("S", "c")).consume() as messages:
        proxy.cut()
        await store(js, 3)
        assert sorted(await read(messages, 3)) == [1, 2, 3]


@newest_and_peer
async def test_readers_share_a_group_and_a_second_one_without_is_refused(js):
    shared = await js.create_consumer(
        "S", nats.ConsumerConfig(durable_name="shared", deliver_subject="to.all", deliver_group="g")
    )
    async with shared.consume() as first, shared.consume() as second:
        await store(js, 100)
        await eventually(lambda: first.pending + second.pending == 100)
        assert min(first.pending, second.pending) > 0
    single = await pushing(js)
    async with single.consume() as messages:
        await messages.receive()
        with pytest.raises(nats.JetStreamError, match="deliver_group"):
            await single.consume().__aenter__()


@newest_and_peer
async def test_a_reader_that_nothing_protects_is_told_when_it_falls_behind(js, monkeypatch):
    monkeypatch.setattr("moonlink.nats._jetstream.sources._MOST_UNCONTROLLED", 10)
    consumer = await pushing(js, ack_policy="none")
    async with consumer.consume() as messages:
        await store(js, 20)
        await eventually(lambda: messages._reader.inbox.subscription.ending)
        assert await read(messages, 10) == span(1, 10)
        with pytest.raises(nats.JetStreamError, match="flow_control"):
            await messages.receive()


@not_on_peer
async def test_a_push_consumer_is_declared_with_a_field_that_moonlink_does_not_know(js):
    fields = {"durable_name": "c", "deliver_subject": "out", "extra": {"rate_limit_bps": 2**30}}
    await js.ensure_consumer("S", nats.ConsumerConfig(**fields))
    consumer = await js.ensure_consumer("S", nats.ConsumerConfig(**fields, max_ack_pending=7))
    config = (await consumer.info()).config
    assert (config.max_ack_pending, config.extra) == (7, {"rate_limit_bps": 2**30})
