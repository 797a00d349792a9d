"""A hot loop yields after a millisecond of real time or 1,024 calls, and never by trio's clock."""

import pytest
import trio
from trio.testing import assert_checkpoints

from moonlink._engine import tasks
from moonlink._engine.tasks import ThreadGuard


class RealTime:
    now = 100.0


@pytest.fixture
def real_time(monkeypatch):
    clock = RealTime()
    monkeypatch.setattr(tasks, "clock", lambda: clock.now)
    return clock


@pytest.fixture
def pacer(real_time):
    pacer = tasks.Pacer(ThreadGuard())
    pacer.begin_turn()
    return pacer


async def test_a_turn_ends_with_its_1024th_call_and_a_rest_begins_the_next(pacer):
    for _ in range(2):
        assert [not pacer.has_turn() for _ in range(1025)] == [False] * 1023 + [True] * 2
        with assert_checkpoints():
            await pacer.rest()


async def test_a_task_that_is_ready_runs_before_the_next_turn(pacer):
    async def note(number):
        ran.append(number)

    ran = []
    async with trio.open_nursery() as nursery:
        for number in range(50):  # trio would put the two in either order.
            nursery.start_soon(note, number)
            await pacer.rest()
            assert ran[-1:] == [number]


def test_a_turn_ends_after_a_millisecond(pacer, real_time):
    real_time.now += 0.0009
    assert pacer.has_turn()
    real_time.now += 0.0002
    assert not pacer.has_turn()


async def test_trios_clock_has_no_say(pacer, autojump_clock):
    await trio.sleep(3600)
    assert pacer.has_turn()


async def test_a_loop_that_never_waits_still_meets_its_deadline(pacer, mock_clock):
    with trio.move_on_after(1) as scope:
        mock_clock.jump(2)
        for _ in range(1024):
            await (
                pacer.rest() if not pacer.has_turn() else trio.lowlevel.checkpoint_if_cancelled()
            )
    assert scope.cancelled_caught
