"""A client's drain under JetStream's readers and the stores."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import ClientClosed, State, nats
from tests.jetstream.helpers import durable, reaches, sequences, span, store
from tests.jetstream.peer import connect_to
from tests.support import eventually


async def test_jobs_finish_with_any_call_and_the_rest_are_handed_back(server, js):
    async def work():
        async for msg in messages:
            begun.append(msg)
            if len(begun) == 4:
                all_busy.set()
            await nc.wait_state(State.DRAINING)
            await reaches(consumer, num_waiting=0)
            assert (await kv.get("k")).value == b"v"
            assert await kv.keys() == ["k"]
            await own.publish("s.out")
            await msg.ack(confirm=True)

    await store(js, 50)
    await (await js.create_key_value("b")).put("k", b"v")
    consumer = await durable(js, filter_subject="s.a", ack_wait=3600)
    begun, all_busy = [], trio.Event()
    async with connect_to(server, close_timeout=2) as nc:
        own = nats.JetStream(nc)
        kv = await own.key_value("b")
        async with (
            (await own.consumer("S", "c")).consume() as messages,
            trio.open_nursery() as nursery,
        ):
            for _ in range(4):
                nursery.start_soon(work)
            await all_busy.wait()
            await nc.drain()
    assert sorted(sequences(begun)) == span(1, 4)
    assert sorted(sequences(await consumer.fetch(46))) == span(5, 50)
    assert (await js.stream_info("S")).state.messages == 54
    assert await js.consumer_names("KV_b") == []


async def test_a_message_on_its_last_attempt_is_read_and_not_handed_back(nc, js):
    async def work():
        await nc.wait_state(State.DRAINING)
        received.extend([msg async for msg in messages])
        for msg in received:
            await msg.ack()

    await store(js, 5)
    received = []
    async with (await durable(js, max_deliver=1)).consume(max_messages=10) as messages:
        received.append(await messages.receive())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(nc.drain)
            await work()
    assert sequences(received) == span(1, 5)


@pytest.mark.parametrize("settling", ["ack", "nak", "term"])
async def test_a_message_that_was_passed_on_is_waited_for_until_it_is_settled(server, js, settling):
    async def read():
        async for msg in messages:
            nursery.start_soon(handle, msg)

    async def handle(msg):
        begun.set()
        await nc.wait_state(State.DRAINING)
        await reaches(consumer, num_waiting=0)
        for _ in range(10):
            await nc.rtt()
        await getattr(msg, settling)()

    await store(js, 1)
    consumer, begun = await durable(js), trio.Event()
    async with (
        connect_to(server, close_timeout=3600) as nc,
        (await nats.JetStream(nc).consumer("S", "c")).consume(max_messages=0) as messages,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(read)
        await begun.wait()
        await nc.drain()
    assert nc.state is State.CLOSED


async def test_a_read_that_a_job_had_begun_is_not_cut_short(nc, js):
    async def work():
        async for _ in jobs:
            async with objects.open("big") as stream:
                pieces.append(await stream.receive_some())
                begun.set()
                await nc.wait_state(State.DRAINING)
                pieces.extend([piece async for piece in stream])

    objects, pieces, begun = await js.create_object_store("o"), [], trio.Event()
    await objects.put("big", bytes(3000), chunk_size=1)
    async with nc.subscribe("jobs") as jobs, trio.open_nursery() as nursery:
        nursery.start_soon(work)
        await nc.publish("jobs")
        await begun.wait()
        await nc.drain()
    assert b"".join(pieces) == bytes(3000)


async def test_idle_readers_end_and_leave_no_consumer(server, js):
    async def follow(reader):
        async for _ in reader:
            pass

    await js.create_key_value("b")
    async with connect_to(server) as nc:
        own = nats.JetStream(nc)
        kv = await own.key_value("b")
        async with kv.watch() as watcher, own.ordered("S"), trio.open_nursery() as nursery:
            nursery.start_soon(follow, watcher)
            await wait_all_tasks_blocked()
            await nc.drain()
        with pytest.raises(ClientClosed):
            await kv.get("k")
        with pytest.raises(trio.ClosedResourceError):
            await watcher.receive()
    assert await js.consumer_names("KV_b") == await js.consumer_names("S") == []


async def test_another_thread_may_look_at_a_reader_and_not_read(js):
    await store(js, 3)
    async with (await durable(js)).consume(max_messages=8) as messages:
        await messages.receive()
        await eventually(lambda: messages.pending == 2)
        with pytest.raises(RuntimeError, match="from_thread"):
            await trio.to_thread.run_sync(messages.receive_nowait)
        assert await trio.to_thread.run_sync(lambda: messages.pending) == 2


async def test_what_was_fetched_for_a_task_that_gave_up_is_handed_back(server, js):
    consumer = await durable(js, max_deliver=5, ack_wait=3600)
    async with connect_to(server) as nc:
        own = await nats.JetStream(nc).consumer("S", "c")
        async with own.consume() as messages:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(messages.receive)
                await reaches(consumer, num_waiting=1)
                nursery.cancel_scope.cancel()
            await store(js, 1)
            await eventually(lambda: messages.pending)
            await nc.drain()
    assert sequences(await consumer.fetch()) == [1]
