import math
from contextlib import suppress

import pytest
import trio

import moonlink
from moonlink import nats
from moonlink.nats import JetStream, StreamConfig
from tests.jetstream.helpers import (
    durable,
    newest,
    newest_and_peer,
    reaches,
    read,
    sequences,
    span,
    store,
)
from tests.jetstream.peer import connect_to
from tests.support import eventually, real_nats_server


async def test_workers_share_the_messages_and_all_see_the_end(js):
    consumer = await durable(js)
    await store(js, 3000)
    seen = []

    async def work(messages):
        async for msg in messages:
            seen.append(msg.metadata.stream_seq)
            await msg.ack()
            if len(seen) == 3000:
                await messages.aclose()

    async with consumer.consume(max_messages=64) as messages, trio.open_nursery() as nursery:
        for _ in range(4):
            nursery.start_soon(work, messages)
    assert seen == span(1, 3000)
    await reaches(consumer, num_ack_pending=0, num_redelivered=0)
    with pytest.raises(moonlink.SubscriptionClosed):
        await messages.receive()
    assert messages.pending == 0


@pytest.mark.parametrize(
    ("size", "window", "ahead"),
    [
        (10, {"max_messages": 8}, 8),
        (10_000, {"max_bytes": 45_000}, 4),
        (10_000, {"max_bytes": 9}, 1),
    ],
)
async def test_the_server_is_never_more_than_a_window_ahead(js, size, window, ahead):
    consumer = await durable(js)
    await store(js, 30, size=size)
    async with consumer.consume(**window) as messages:
        for taken in span(1, 30):
            assert await read(messages, 1) == [taken]
            assert (await consumer.info()).delivered.consumer_seq <= taken + ahead


async def test_a_message_larger_than_a_default_mailbox(series):
    async with (
        real_nats_server(series=series, jetstream=True, config="max_payload: 10MB") as server,
        nats.connect(server.url, budget=moonlink.SendBudget(max_bytes=2**25)) as nc,
    ):
        js = JetStream(nc)
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"], storage="memory"))
        sizes = [1, 9 * 2**20, 1]
        for size in sizes:
            await js.publish("s.a", bytes(size))
        async with (await durable(js)).consume() as messages:
            assert [len((await messages.receive()).data) for _ in sizes] == sizes


async def test_leaving_hands_back_what_was_not_read(js, server):
    consumer = await durable(js, ack_wait=1000)
    await store(js, 20)
    before = await server.subscription_count()
    with trio.CancelScope() as scope:
        async with consumer.consume() as messages:
            await read(messages, 1, ack=True)
            scope.cancel()
            await messages.receive()
    assert sorted(sequences(await consumer.fetch(19, timeout=30))) == span(2, 20)
    await consumer.info()
    assert await server.subscription_count() == before


async def test_receive_nowait_and_receive_batch(js):
    consumer = await durable(js)
    await store(js, 5)
    messages = consumer.consume(max_messages=8)
    with pytest.raises(RuntimeError, match="async with"):
        await messages.receive()
    async with messages:
        with pytest.raises(trio.WouldBlock):
            messages.receive_nowait()
        await eventually(lambda: messages.pending == 5)
        assert messages.receive_nowait().metadata.stream_seq == 1
        assert sequences(await messages.receive_batch(3)) == [2, 3, 4]
        assert sequences(await messages.receive_batch(3)) == [5]
    with pytest.raises(RuntimeError, match="once"):
        await messages.__aenter__()


async def test_heartbeats_expiries_and_impatient_readers_disturb_nothing(js):
    consumer = await durable(js)
    async with consumer.consume(heartbeat=0.02) as messages:
        for _ in range(20):
            with trio.move_on_after(0.01) as scope:
                await messages.receive()
            assert scope.cancelled_caught
        await store(js, 2)
        assert await read(messages, 2) == [1, 2]


@pytest.mark.parametrize("waiting", [True, False])
@pytest.mark.parametrize("error", [nats.ConsumerNotFound, nats.StreamNotFound])
async def test_deletion_is_raised_after_what_had_arrived(js, error, waiting):
    consumer = await durable(js)
    await store(js, 3)
    async with consumer.consume(max_messages=100 if waiting else 3) as messages:
        assert await read(messages, 1) == [1]
        await reaches(consumer, num_pending=0, num_waiting=int(waiting))
        await (
            js.delete_stream("S") if error is nats.StreamNotFound else js.delete_consumer("S", "c")
        )
        assert await read(messages, 2) == [2, 3]
        for _ in range(2):
            with pytest.raises(error):
                await messages.receive()


@pytest.mark.parametrize("when_down", ["wait", "reject"])
async def test_it_carries_on_across_a_restart(js, server, when_down):
    await durable(js)
    await store(js, 2)
    async with connect_to(server, reconnect=moonlink.Reconnect(when_down=when_down)) as nc:
        consumer = await JetStream(nc).consumer("S", "c")
        async with consumer.consume(heartbeat=1000) as messages, trio.open_nursery() as nursery:
            for _ in range(2):
                await (await messages.receive()).ack(confirm=True)

            async def restart():
                await server.restart()
                await store(js, 2)

            nursery.start_soon(restart)
            assert await read(messages, 2) == [3, 4]


@newest_and_peer
async def test_a_pull_that_vanishes_is_made_again(js, nursery):
    consumer = await durable(js, max_waiting=1)
    async with consumer.consume(heartbeat=0.05) as second:
        async with consumer.consume(heartbeat=1000) as first:
            with suppress(trio.WouldBlock):
                first.receive_nowait()
            await reaches(consumer, num_waiting=1)
            with suppress(trio.WouldBlock):
                second.receive_nowait()  # the server drops this pull without a word
            await consumer.info()
        await store(js, 1)
        assert await read(second, 1) == [1]


@newest_and_peer
async def test_a_link_lost_for_good_is_raised(js, proxy):
    await durable(js)
    with pytest.raises(moonlink.Disconnected):  # noqa: PT012
        async with connect_to(proxy, reconnect=None, close_timeout=1000) as nc:
            consumer = await JetStream(nc).consumer("S", "c")
            async with consumer.consume() as messages:
                proxy.cut()
                await messages.receive()


@newest_and_peer
@pytest.mark.parametrize("ending", ["drain", "aclose"])
async def test_closing_the_client_ends_the_iteration(js, nc, ending):
    consumer = await durable(js)
    await store(js, 3)
    seen = []
    async with consumer.consume() as messages, trio.open_nursery() as nursery:
        async for msg in messages:
            seen.append(msg)
            if len(seen) == 3:
                nursery.start_soon(getattr(nc, ending))
    assert sequences(seen) == [1, 2, 3]


@newest
async def test_a_denied_pull_is_raised(series):
    config = """authorization { users: [
        {user: u, password: p, permissions: {publish: {deny: "$JS.API.CONSUMER.MSG.>"}}}
    ] }"""
    async with (
        real_nats_server(series=series, jetstream=True, config=config) as server,
        nats.connect(server.url, user="u", password="p") as nc,
    ):
        js = JetStream(nc)
        await js.create_stream(StreamConfig(name="S"))
        async with (await durable(js)).consume(heartbeat=1000) as messages:
            with pytest.raises(moonlink.PermissionDenied):
                await messages.receive()


async def test_last_per_subject_skips_nothing_at_a_byte_limit(js):
    for _ in range(2):
        await store(js, 20, "s.{}", size=1000)
    consumer = await durable(js, deliver_policy="last_per_subject", filter_subject="s.>")
    with pytest.raises(moonlink.MessageTooLarge):
        await consumer.fetch(max_bytes=500)
    batch = await consumer.fetch(9, max_bytes=2500)
    assert len(batch) == 2
    async with consumer.consume(max_bytes=2500) as messages:
        assert sorted(sequences(batch) + await read(messages, 18)) == span(21, 40)


@newest
async def test_the_pinned_reader_gets_everything_until_it_is_unpinned(js):
    consumer = await durable(js, priority_policy="pinned_client", priority_groups=["g"])
    async with consumer.consume(max_bytes=500) as first, consumer.consume(group="g") as standby:
        await store(js, 1)
        assert await read(first, 1, ack=True) == [1]
        with suppress(trio.WouldBlock):
            standby.receive_nowait()
        await store(js, 50)
        assert await read(first, 50, ack=True) == span(2, 51)
        assert (first.pinned, standby.pinned, standby.pending) == (True, False, 0)
        assert (await consumer.info()).priority_groups[0].pinned_client_id
        await js.unpin_consumer("S", "c", group="g")
        await store(js, 1)
        assert await read(standby, 1) == [52]
        assert standby.pinned

        def unpinned():
            with suppress(trio.WouldBlock):
                first.receive_nowait()
            return not first.pinned

        await store(js, 1)
        await eventually(unpinned)


@newest
async def test_fetch_keeps_its_pin_between_calls(js):
    consumer = await durable(js, priority_policy="pinned_client", priority_groups=["g"])
    rival = await js.consumer("S", "c")
    await store(js, 3)
    assert sequences(await consumer.fetch()) == [1]
    assert await rival.fetch(timeout=0.05) == []
    assert sequences(await consumer.fetch()) == [2]


@newest
async def test_overflow_waits_for_a_backlog(js):
    consumer = await durable(js, priority_policy="overflow", priority_groups=["g"])
    await store(js, 4)
    assert await consumer.fetch(min_pending=5, timeout=0.05) == []
    assert sequences(await consumer.fetch(min_pending=4)) == [1]
    for options in (
        {"group": "other"},
        {"priority": 1},
        {"max_messages": -1},
        {"heartbeat": math.inf},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            consumer.consume(**options)


@newest
async def test_the_lowest_priority_number_is_served_first(js):
    consumer = await durable(js, priority_policy="prioritized", priority_groups=["g"])
    async with (
        consumer.consume(priority=5) as second,
        consumer.consume(priority=1, max_messages=8) as first,
    ):
        for messages in (second, first):
            with suppress(trio.WouldBlock):
                messages.receive_nowait()
        await reaches(consumer, num_waiting=2)
        await store(js, 3)
        assert await read(first, 3) == [1, 2, 3]
        await first.aclose()
        await store(js, 1)
        assert await read(second, 1) == [4]


@pytest.mark.parametrize("config", [{"max_deliver": 3}, {"ack_policy": "none"}])
async def test_restarts_use_up_no_attempts_of_jobs_that_nobody_saw(js, config):
    await durable(js, **config)
    await store(js, 20)
    for turn in span(1, 4):
        consumer = await js.consumer("S", "c")
        async with consumer.consume() as messages:
            assert await read(messages, 2, ack=True) == [2 * turn - 1, 2 * turn]
            assert (await consumer.info()).delivered.consumer_seq == 2 * turn
    assert sequences(await (await js.consumer("S", "c")).fetch(12)) == span(9, 20)


async def test_with_limited_attempts_one_message_is_fetched_for_each_receiver(js):
    consumer = await durable(js, max_deliver=1)
    await store(js, 20)
    async with consumer.consume() as messages:
        async with trio.open_nursery() as nursery:
            for _ in range(5):
                nursery.start_soon(messages.receive)
        assert (await consumer.info()).delivered.consumer_seq == 5
        with pytest.raises(trio.WouldBlock):
            messages.receive_nowait()
        await eventually(lambda: messages.pending)
        assert sequences([messages.receive_nowait()]) == [6]
    assert (await consumer.info()).delivered.consumer_seq == 6


@newest_and_peer
async def test_closing_gives_waiting_workers_what_is_on_its_way(js):
    async def work(messages):
        async for msg in messages:
            seen.append(msg)

    consumer = await durable(js, max_deliver=1)
    await store(js, 500)
    seen = []
    for steps in range(30):
        async with consumer.consume() as messages, trio.open_nursery() as nursery:
            for _ in range(3):
                nursery.start_soon(work, messages)
            for _ in range(steps):
                await trio.lowlevel.checkpoint()
            await messages.aclose()
    assert seen
    assert sequences(seen) == span(1, (await consumer.info()).delivered.stream_seq)


@newest_and_peer
@pytest.mark.parametrize("leaving", ["normally", "after aclose", "by exception", "cancelled"])
async def test_stranding_messages_on_their_last_attempt_is_loud(js, leaving, caplog):
    async def read_one():
        with trio.CancelScope() as scope:
            async with consumer.consume(max_messages=3) as messages:
                await read(messages, 1)
                if leaving == "after aclose":
                    await messages.aclose()
                elif leaving == "by exception":
                    raise KeyError
                elif leaving == "cancelled":
                    scope.cancel()
                    await trio.lowlevel.checkpoint()

    consumer = await durable(js, max_deliver=1)
    await store(js, 3)
    if leaving in ("normally", "after aclose"):
        with pytest.raises(nats.JetStreamError, match=r"sequences \[2, 3\]"):
            await read_one()
        assert not caplog.records
    else:
        with suppress(KeyError):
            await read_one()
        assert "sequences [2, 3]" in caplog.text
    assert sequences(await consumer.fetch(2)) == [2, 3]


@newest_and_peer
async def test_a_link_lost_on_entry_is_waited_out(js, proxy, proxied, nursery):
    async def cut():
        await trio.testing.wait_all_tasks_blocked()
        proxy.cut()
        proxy.resume()

    await durable(js)
    await store(js, 1)
    consumer = await proxied.consumer("S", "c")
    proxy.pause()
    nursery.start_soon(cut)
    async with consumer.consume() as messages:
        assert await read(messages, 1) == [1]


async def test_a_consumer_that_is_configured_otherwise_says_so(js):
    await durable(js)
    with pytest.raises(nats.AlreadyExists, match="configuration differs") as caught:
        await durable(js, ack_wait=5)
    assert caught.value.err_code == 10148
