"""Handlers that take a list."""

import contextvars

import pytest
import trio

from moonlink import Later, Reject, Worker, nats
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import (
    bodies,
    ignore,
    on_acknowledging,
    on_the_mock_clock,
    until_deployed_again,
    working,
)


def numbers(messages):
    return [int(message.data) for message in messages]


async def test_batches_are_filled_and_concurrency_counts_them(rig):
    async def handle(messages):
        assert leaked.get(None) is None
        leaked.set("from an earlier batch")
        seen.append(numbers(messages))
        await gate.wait()

    seen, gate, leaked = [], trio.Event(), contextvars.ContextVar("leaked")
    worker = Worker(handle, batch=10, linger=600, concurrency=2, retry=[])
    async with working(rig, worker):
        await rig.put(*bodies(50))
        await eventually(lambda: len(worker.jobs()) == 20)
        assert worker.statistics().running == 2
        gate.set()
        await eventually(lambda: worker.statistics().done == 50)
    assert sorted(seen) == [list(range(at, at + 10)) for at in range(0, 50, 10)]
    await rig.assert_left(0)


@on_the_mock_clock
async def test_a_batch_lingers_from_its_first_job_and_is_kept_alive(rig):
    async def handle(messages):
        seen.append((round(trio.current_time() - began_at), numbers(messages)))
        await trio.sleep(100)

    seen, began_at = [], trio.current_time()
    async with working(rig, Worker(handle, batch=10, linger=50)):
        for body in bodies(4):
            await rig.put(body)
            await trio.sleep(20)
        await trio.sleep(200)
    assert seen == [(50, [0, 1, 2]), (110, [3])]
    if hasattr(rig, "js"):
        assert (await rig.consumer.info()).delivered.consumer_seq == 4


@on_the_mock_clock
@pytest.mark.parametrize("error", [KeyError, Reject("no")])
@pytest.mark.parametrize("bad", [{137}, {0, 1, 2, 3, 499}])
async def test_bad_rows_take_no_others_with_them(rig, error, bad):
    async def handle(messages):
        calls.append(len(messages))
        if bad & set(numbers(messages)):
            raise error
        done.extend(numbers(messages))

    calls, done, worker = [], [], Worker(handle, batch=500, retry=[], on_error=ignore)
    await rig.put(*bodies(500))
    async with working(rig, worker):
        await trio.sleep(10)
    assert sorted(done) == sorted(set(range(500)) - bad)
    assert set(numbers(await rig.own_dead_letters())) == bad
    assert calls[0] == 500
    assert len(calls) < 35 * len(bad)


@on_the_mock_clock
async def test_an_outage_costs_a_few_calls_for_each_retry(rig):
    async def handle(messages):
        calls.append(len(messages))
        await trio.sleep(0.1)
        if trio.current_time() < mended_at:
            raise OSError("the database is down")

    calls, errors, mended_at = [], [], trio.current_time() + 20
    worker = Worker(handle, batch=100, on_error=lambda messages, _: errors.append(len(messages)))
    await rig.put(*bodies(100))
    async with working(rig, worker):
        await trio.sleep(100)
    assert (worker.statistics().done, worker.statistics().dead) == (100, 0)
    assert calls[:5] == errors[:5] == [100, 50, 1, 1, 1]
    assert len(calls) < 70
    await rig.assert_none_waits()


@on("jetstream-peer")
async def test_later_postpones_all_and_a_nak_or_an_ack_only_its_own_job(rig):
    async def handle(messages):
        seen.append(sorted(numbers(messages)))
        if len(seen) == 1:
            raise Later(10)
        if len(seen) == 2:
            by_number = dict(zip(numbers(messages), messages, strict=True))
            await by_number[1].nak(delay=5)
            await by_number[2].ack()

    seen, worker = [], Worker(handle, batch=3, on_error=ignore)
    await rig.put(*bodies(3))
    async with working(rig, worker):
        await trio.sleep(30)
    counts = worker.statistics()
    assert seen == [[0, 1, 2], [0, 1, 2], [1]]
    assert (counts.postponed, counts.retried, counts.done) == (3, 1, 3)


@pytest.mark.parametrize("how", ["stop", "drain"])
async def test_stopping_runs_a_batch_that_is_partly_filled(rig, how):
    async def handle(messages):
        await trio.sleep(0.01)
        seen.extend(numbers(messages))

    seen, worker = [], Worker(handle, batch=10, linger=600)
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await client.flush()
        await rig.put(*bodies(3))
        await eventually(lambda: client._connection.reports.messages_consumed >= 3)
        await (worker.stop() if how == "stop" else client.drain())
    assert seen == [0, 1, 2]
    await rig.assert_left(0)


@on_acknowledging
async def test_cancelled_batches_go_back_whole(rig):
    async def handle(messages):
        await trio.sleep_forever()

    await rig.put(*bodies(13))
    async with until_deployed_again(rig, worker := Worker(handle, batch=10, linger=600)):
        await eventually(lambda: worker.statistics().running)
    await rig.assert_left(13)


@on("jetstream-peer")
async def test_an_output_that_fails_fails_its_batch(rig):
    async def handle(messages):
        for number in numbers(messages):
            await publisher.publish("dead.a", expected_stream="other" if number == 2 else "S")

    worker = Worker(handle, batch=4, retry=[], on_error=ignore)
    async with working(rig, worker) as client:
        with pytest.raises(nats.PublishFailed):  # noqa: PT012
            async with nats.JetStream(client).publisher() as publisher:
                await rig.put(*bodies(4))
                await trio.sleep(5)
    assert numbers(await rig.own_dead_letters()) == [2]


@on("jetstream-peer")
async def test_a_handler_may_empty_the_list_that_it_is_given(rig):
    async def handle(messages):
        runs.append(message := messages.pop())
        if len(runs) == 1:
            await message.nak()

    runs, worker = [], Worker(handle, batch=5, on_error=ignore)
    await rig.put(b"0")
    async with working(rig, worker):
        await trio.sleep(100)
    assert (worker.statistics().retried, worker.statistics().done) == (1, 1)
