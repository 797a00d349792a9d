"""With no options, `consume` fetches ahead only what its readers will soon begin."""

from collections import Counter

import pytest
import trio

from moonlink import State, nats
from moonlink.nats._jetstream.prefetch import MAX_PREFETCH, PacedPrefetch
from tests.jetstream.helpers import (
    durable,
    newest_and_peer,
    reaches,
    read,
    span,
    store,
)
from tests.jetstream.peer import connect_to
from tests.support import eventually

pytestmark = newest_and_peer


async def work(consumer, runs, *, tasks, seconds, until):
    async def read_on(messages):
        async for message in messages:
            runs[message.data] += 1
            await trio.sleep(seconds(int(message.data)))
            await message.ack()

    async with consumer.consume() as messages, trio.open_nursery() as nursery:
        for _ in range(tasks):
            nursery.start_soon(read_on, messages)
        await until()
        await messages.aclose()


async def test_slow_jobs_on_many_tasks_run_once_each(js):
    consumer, runs = await durable(js, ack_wait=1.5), Counter()
    await store(js, 160)

    async def until():
        await reaches(consumer, num_pending=0, num_ack_pending=0)

    await work(consumer, runs, tasks=16, seconds=lambda _: 0.4, until=until)
    assert (len(runs), runs.total()) == (160, 160)


async def test_jobs_that_suddenly_become_slow_run_once_each(js):
    consumer, runs = await durable(js, ack_wait=1.5), Counter()
    await store(js, 1060)

    async def until():
        await reaches(consumer, num_pending=0, num_ack_pending=0)

    await work(consumer, runs, tasks=8, seconds=lambda n: 0.3 * (n >= 1000), until=until)
    assert (len(runs), runs.total()) == (1060, 1060)


async def test_a_second_client_that_joins_gets_its_share(js, server):
    consumer, first, second = await durable(js), Counter(), Counter()
    await store(js, 100)

    async def until():
        await reaches(consumer, num_pending=0, num_ack_pending=0)

    async def run(consumer, runs):
        await work(consumer, runs, tasks=4, seconds=lambda _: 0.1, until=until)

    async with connect_to(server) as nc, trio.open_nursery() as nursery:
        same = await nats.JetStream(nc).consumer("S", "c")
        nursery.start_soon(run, consumer, first)
        await eventually(lambda: len(first) >= 8)
        nursery.start_soon(run, same, second)
    assert len(second) >= 25
    assert first.total() + second.total() == 100


async def test_with_max_messages_0_nothing_is_fetched_ahead(js):
    consumer = await durable(js)
    await store(js, 50)
    async with consumer.consume(max_messages=0) as messages:
        assert await read(messages, 20, ack=True) == span(1, 20)
        await reaches(consumer, num_pending=30, num_ack_pending=0)


@pytest.mark.parametrize("value", [False, 0.0, "0"])
async def test_only_a_whole_number_is_a_count(js, value):
    with pytest.raises(ValueError, match="max_messages"):
        (await durable(js)).consume(max_messages=value)


async def test_a_lost_in_progress_fails_no_flush_and_no_exit(js, proxy):
    await durable(js)
    await store(js, 1)
    async with connect_to(proxy) as nc:
        [message] = await (await nats.JetStream(nc).consumer("S", "c")).fetch()
        proxy.pause()
        await message.in_progress()
        await trio.testing.wait_all_tasks_blocked()
        proxy.cut()
        proxy.resume()
        await eventually(lambda: nc.statistics().reconnects and nc.state is State.CONNECTED)
        await nc.flush()
        assert message.metadata.num_delivered == 1


async def test_the_prefetch_follows_the_pace_and_the_round_trip(series):
    def take(count, every):
        nonlocal now
        for _ in range(count):
            pace.note_taken(1, now := now + every)
            ahead = pace.ahead(0)
        return ahead

    pace, now = PacedPrefetch(ack_wait=30), 0
    assert take(1, every=0) == 0
    assert take(1000, every=0.00001) == MAX_PREFETCH
    assert take(500, every=0.025) == pytest.approx(10, abs=1)
    pace.note_round_trip(9)  # One pull that was held up.
    assert take(1, every=0.025) == pytest.approx(10, abs=1)
    for _ in range(4):
        pace.note_round_trip(0.4)
    assert take(1, every=0.025) == pytest.approx(40, abs=2)
    assert take(1, every=2) == 0
