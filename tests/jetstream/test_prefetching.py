"""What readers fetch ahead: its age, their shares of it, and links with a long round trip.

All on the peer, whose clock jumps.
"""

import math
from collections import Counter
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import pytest
import trio

from moonlink import Worker, nats
from moonlink.testing._peer import Peer
from tests.jetstream.helpers import durable, reaches, read, sequences, span, store
from tests.jetstream.peer import PEER, connect_to

pytestmark = pytest.mark.parametrize("series", [PEER])


class Distance(Peer):
    """Holds back the server's bytes for `round_trip`."""

    round_trip = 0

    def __init__(self, server):
        super().__init__()
        self._server = server

    async def _serve(self, connection):
        async def collect():
            async for data in upstream:
                sent.send_nowait((trio.current_time() + self.round_trip, data))

        async def deliver():
            async for when, data in due:
                await trio.sleep_until(when)
                connection.send(data)

        sent, due = trio.open_memory_channel(math.inf)
        async with await self._server.dial("", 0) as upstream, trio.open_nursery() as nursery:
            nursery.start_soon(collect)
            nursery.start_soon(deliver)
            with suppress(trio.BrokenResourceError):
                while data := await connection.receive():
                    await upstream.send_all(data)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def distant(server, **options):
    async with Distance(server)._running() as link, connect_to(link, **options) as nc:
        yield link, nc, nats.JetStream(nc)


@pytest.mark.parametrize("shows_life", [True, False])
@pytest.mark.parametrize("max_messages", [None, 50])
async def test_a_message_whose_ack_wait_has_run_out_is_not_handed_out(
    js, nursery, max_messages, shows_life
):
    async def work():
        async with (await js.consumer("S", "c")).consume(max_messages=max_messages) as messages:
            async for msg in messages:
                runs[seq := msg.metadata.stream_seq] += 1
                if seq == 100:
                    if not shows_life:
                        await msg.ack()
                    nursery.start_soon(work)
                    for _ in range(10):
                        await trio.sleep(0.25)
                        if shows_life:
                            await msg.in_progress()
                await msg.ack()

    consumer, runs = await durable(js, ack_wait=1), Counter()
    await store(js, 200)
    nursery.start_soon(work)
    await trio.sleep(10)
    await reaches(consumer, num_pending=0, num_ack_pending=0)
    assert runs == Counter(span(1, 200))


async def test_what_was_asked_for_by_max_messages_is_kept_alive_through_slow_jobs(js):
    consumer = await durable(js, ack_wait=1, max_deliver=2)
    await store(js, 20)
    async with consumer.consume(max_messages=20) as messages:
        for seq in span(1, 20):
            msg = await messages.receive()
            assert (msg.metadata.stream_seq, msg.metadata.num_delivered) == (seq, 1)
            await trio.sleep(0.6)
            await msg.ack()


async def test_an_expired_message_that_would_not_come_again_is_still_handed_out(js):
    consumer = await durable(js, ack_wait=1, max_deliver=1)
    await store(js, 5)
    async with consumer.consume(max_messages=5) as messages:
        assert await read(messages, 1) == [1]
        await trio.sleep(5)
        assert await read(messages, 4) == span(2, 5)


async def test_leaving_does_not_refuse_what_has_since_gone_to_another_reader(js):
    consumer = await durable(js, ack_wait=1)
    await store(js, 3)
    async with consumer.consume(max_messages=3) as messages:
        await read(messages, 1, ack=True)
        await trio.sleep(1.5)
        assert sequences(await consumer.fetch(2)) == [2, 3]
    assert await consumer.fetch(timeout=0.2) == []


async def test_idle_readers_take_nothing_from_one_with_a_backlog(nc, js, nursery):
    async def follow(task_status):
        async with js.ordered("idle") as messages:
            async for _ in messages:
                task_status.started()

    await js.create_stream(nats.StreamConfig(name="idle"))
    await js.publish("idle", bytes(300_000))
    for _ in range(60):
        await nursery.start(follow)
    await store(js, 200, size=8000)
    await trio.sleep(70)  # Each has renewed its pull among all the others.
    async with (await durable(js)).consume(max_messages=200) as messages:
        before = nc.statistics().messages_sent
        assert await read(messages, 200) == span(1, 200)
        await nc.flush()
        assert 1 <= nc.statistics().messages_sent - before <= 3


async def test_a_distant_reader_is_kept_busy(js, server):
    await durable(js)
    await store(js, 600)
    async with distant(server) as (link, _, far):
        consumer = await far.consumer("S", "c")
        link.round_trip = 0.3
        async with consumer.consume() as messages:
            for number in range(500):
                if number == 300:
                    start = trio.current_time()
                msg = await messages.receive()
                await trio.sleep(0.01)
                await msg.ack()
            assert trio.current_time() - start == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("kind", ["watch", "ordered", "consume"])
async def test_a_drain_takes_no_more_round_trips_for_many_idle_readers(js, server, kind):
    async def round_trips_to_drain(count):
        async with distant(server) as (link, nc, far), AsyncExitStack() as stack:
            kv, consumer = await far.key_value("b"), await far.consumer("S", "c")
            readers = {
                "watch": kv.watch,
                "ordered": lambda: far.ordered("S"),
                "consume": consumer.consume,
            }
            for _ in range(count):
                reader = await stack.enter_async_context(readers[kind]())
                with trio.move_on_after(0.01):
                    await reader.receive()
            link.round_trip, start = 0.01, trio.current_time()
            await nc.drain()
            return round((trio.current_time() - start) / link.round_trip)

    await durable(js)
    await js.create_key_value("b")
    assert 0 < await round_trips_to_drain(200) == await round_trips_to_drain(1)
    assert await js.consumer_names("KV_b") + await js.consumer_names("S") == ["c"]


@pytest.mark.parametrize("stopping", ["leave", "drain", "worker"])
async def test_stopping_on_a_slow_link_hands_back_what_is_on_its_way(js, server, stopping):
    consumer = await durable(js, ack_wait=3600)
    async with distant(server) as (link, nc, far), trio.open_nursery() as nursery:
        same = await far.consumer("S", "c")
        async with AsyncExitStack() as stack:
            if stopping == "worker":
                worker = Worker(nats.JetStreamMsg.ack, concurrency=5)
                await nursery.start(worker.serve, same)
            else:
                messages = await stack.enter_async_context(same.consume(max_messages=5))
                with suppress(trio.WouldBlock):
                    messages.receive_nowait()
            await reaches(consumer, num_waiting=1)
            link.round_trip = 2
            await store(js, 5)
            await reaches(consumer, num_ack_pending=5)
            if stopping == "worker":
                await worker.stop()
            elif stopping == "drain":
                await nc.drain()
    left = await consumer.fetch(5, timeout=1)
    assert len(left) == (await consumer.info()).num_ack_pending == (stopping != "worker") * 5


@pytest.mark.parametrize(("is_cancelled", "seconds"), [(False, 3), (True, 0.5)])
async def test_a_silent_server_holds_up_an_exit_only_so_long(js, server, is_cancelled, seconds):
    await durable(js)
    async with distant(server, close_timeout=3) as (link, _, far):
        with trio.CancelScope() as scope:
            async with (await far.consumer("S", "c")).consume() as messages:
                with trio.move_on_after(1):
                    await messages.receive()
                link.round_trip, start = 4, trio.current_time()
                if is_cancelled:
                    scope.cancel()
        assert trio.current_time() - start == pytest.approx(seconds)
        link.round_trip = 0
        await trio.sleep(4)


async def test_many_readers_are_closed_together(js, server):
    consumer = await durable(js)
    await js.create_key_value("b")
    async with distant(server) as (link, nc, far), AsyncExitStack() as stack:
        kv, same = await far.key_value("b"), await far.consumer("S", "c")
        for _ in range(20):
            await stack.enter_async_context(kv.watch())
            await stack.enter_async_context(far.ordered("S"))
            with suppress(trio.WouldBlock):
                (await stack.enter_async_context(same.consume())).receive_nowait()
        await reaches(consumer, num_waiting=20)
        link.round_trip, start = 0.1, trio.current_time()
        await nc.drain()
        assert trio.current_time() - start < 0.55
    assert (await js.consumer_names("KV_b"), await js.consumer_names("S")) == ([], ["c"])


async def test_a_message_tells_how_it_was_first_settled(js):
    await store(js, 4)
    batch = await (await durable(js)).fetch(4)
    await batch[0].ack()
    await batch[1].nak(delay=7)
    await batch[2].term()
    await batch[2].ack()
    await batch[3].in_progress()
    assert [msg.settlement for msg in batch] == ["ack", "nak", "term", None]
