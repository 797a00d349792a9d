"""`Later`, and what a worker shows of its running and waiting jobs."""

import math

import pytest
import trio

from moonlink import Later, Worker
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import MOCKED, bodies, ignore, on_the_mock_clock, working


async def test_it_uses_up_no_retry_and_is_no_error(rig):
    async def handle(message):
        attempts.extend(job.attempt for job in worker.jobs())
        if len(attempts) == 2:
            async with trio.open_nursery():
                raise Later(0)
        if len(attempts) <= 5:
            raise Later(0.01)

    attempts, errors = [], []
    worker = Worker(handle, retry=[], on_error=lambda _, error: errors.append(error))
    async with working(rig, worker):
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done)
    counts = worker.statistics()
    assert (attempts, errors) == ([1] * 6, [])
    assert (counts.postponed, counts.retried, counts.dead) == (5, 0, 0)


@on_the_mock_clock
@pytest.mark.parametrize("pause", [False, True])
async def test_a_pause_leaves_the_api_in_peace(rig, pause):
    async def handle(message):
        times.append(round(trio.current_time() - began_at))
        if len(times) == 1:
            raise Later(30, pause=pause)

    times, began_at, worker = [], trio.current_time(), Worker(handle, concurrency=1)
    await rig.put(*bodies(3))
    async with working(rig, worker):
        await trio.sleep(10)
        assert worker.statistics().waiting == 1
        await trio.sleep(30)
    assert times == ([0, 30, 30, 30] if pause else [0, 0, 0, 30])
    assert worker.statistics().waiting == 0


@on(*MOCKED)
async def test_stopping_does_not_wait_for_a_pause_to_end(rig):
    async def handle(message):
        raise Later(3600, pause=True)

    worker = Worker(handle, concurrency=1)
    await rig.put(*bodies(3))
    with trio.fail_after(20):
        async with working(rig, worker):
            await trio.sleep(10)
    assert worker.statistics().postponed == 1
    await rig.assert_left(2)


@on("jetstream-peer")
async def test_jobs_shows_what_is_running(rig):
    async def handle(message):
        if message.data == b"0" and not worker.statistics().retried:
            raise KeyError
        await trio.sleep(100)

    worker = Worker(handle, retry=[10], on_error=ignore)
    await rig.put(*bodies(2))
    async with working(rig, worker):
        await trio.sleep(5)
        assert worker.statistics().waiting == 1
        await trio.sleep(25)
        seen = [(job.message.data, job.attempt, round(job.seconds)) for job in worker.jobs()]
    assert seen == [(b"1", 1, 30), (b"0", 2, 20)]
    assert worker.jobs() == []


@pytest.mark.parametrize("seconds", [-1, math.inf, math.nan, "30", True])
def test_a_bad_delay_is_named(seconds):
    with pytest.raises(ValueError, match="seconds"):
        Later(seconds)
