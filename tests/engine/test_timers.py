"""Many deadlines behind one cancel scope."""

import tracemalloc

import pytest
import trio

from moonlink._engine.timers import Timers


@pytest.fixture
def timers():
    return Timers()


async def run(timers):
    """What the reader does while nothing arrives."""
    while True:
        timers.fire_due()
        with timers.until_next():
            await trio.sleep_forever()


def noting(fired, name):
    return lambda: fired.append((name, trio.current_time()))


async def test_timers_fire_at_their_deadlines_and_ties_in_order(timers, nursery, autojump_clock):
    fired = []
    for name, deadline in [("c", 3), ("a", 1), ("b", 1)]:
        timers.at(deadline, noting(fired, name))
    nursery.start_soon(run, timers)
    await trio.sleep(10)
    assert (fired, timers.live) == ([("a", 1), ("b", 1), ("c", 3)], 0)


@pytest.mark.parametrize("later", [[], [100]], ids=["idle", "armed"])
async def test_a_new_timer_wakes_a_parked_reader(timers, nursery, autojump_clock, later):
    fired = []
    for deadline in later:
        timers.at(deadline, noting(fired, "later"))
    nursery.start_soon(run, timers)
    await trio.sleep(1)
    timers.after(2, noting(fired, "new"))
    await trio.sleep(10)
    assert fired == [("new", 3)]


async def test_cancelling_one_timer_leaves_the_others(timers, nursery, autojump_clock):
    fired = []
    nursery.start_soon(run, timers)
    doomed = timers.at(1, noting(fired, "cancelled"))
    spent = timers.at(2, noting(fired, "spent"))
    timers.at(4, noting(fired, "last"))
    timers.cancel(doomed)
    await trio.sleep(3)
    timers.cancel(doomed)
    timers.cancel(spent)
    assert timers.live == 1
    await trio.sleep(10)
    assert fired == [("spent", 2), ("last", 4)]


async def test_a_callback_may_add_and_clear_timers(timers, nursery, autojump_clock):
    fired = []
    timers.at(1, lambda: timers.after(1, noting(fired, "added")))
    timers.at(3, timers.clear)
    cleared = timers.at(3, noting(fired, "cleared"))
    nursery.start_soon(run, timers)
    await trio.sleep(10)
    timers.cancel(cleared)
    assert (fired, timers.live) == ([("added", 2)], 0)


async def test_cancelled_timers_do_not_pile_up(timers, nursery, autojump_clock):
    fired = []
    timers.at(1, noting(fired, "kept"))
    tracemalloc.start()
    try:
        for _ in range(10_000):
            timers.cancel(timers.at(3600, print))
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 100_000
    nursery.start_soon(run, timers)
    await trio.sleep(2)
    assert fired == [("kept", 1)]
