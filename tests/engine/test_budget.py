"""Room under a budget, and the line that waits for it."""

from types import SimpleNamespace

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink._engine import budget as budget_module
from moonlink._engine.budget import Budget


@pytest.fixture(autouse=True)
def real_time(monkeypatch):
    clock = SimpleNamespace(now=100.0)
    monkeypatch.setattr(budget_module, "clock", lambda: clock.now)
    return clock


class Line:
    """A full budget of 10 items and 100 bytes, whose waiters take their room when they get it."""

    def __init__(self, nursery):
        self.budget = Budget(10, 100)
        self.budget.charge(SimpleNamespace(items=10, size=100))
        self.open = True
        self.served = []
        self.turned_away = []
        self._nursery = nursery

    async def join(self, name, items, size):
        scope = trio.CancelScope()
        self._nursery.start_soon(self._wait, scope, name, items, size)
        await wait_all_tasks_blocked()
        return scope

    async def release(self, items, size):
        self.budget.release(SimpleNamespace(items=items, size=size))
        await wait_all_tasks_blocked()

    async def _wait(self, scope, name, items, size):
        with scope:
            if await self.budget.wait(items, size, lambda: self.open):
                self.budget.charge(SimpleNamespace(items=items, size=size))
                self.served.append(name)
            else:
                self.turned_away.append(name)


@pytest.fixture
def line(nursery):
    return Line(nursery)


def test_both_limits_are_inclusive():
    budget = Budget(10, 100)
    assert budget.admits(10, 100)
    assert not budget.admits(11, 0)
    assert not budget.admits(1, 101)


async def test_waiters_are_served_in_order_and_only_as_far_as_there_is_room(line):
    for name in "abcd":
        await line.join(name, 1, 10)
    await line.release(3, 100)
    assert line.served == ["a", "b", "c"]


async def test_a_large_waiter_is_not_starved_by_small_ones(line):
    await line.join("large", 1, 90)
    await line.join("small", 1, 1)
    await line.release(5, 50)
    assert line.served == []
    assert not line.budget.admits(1, 1)
    await line.release(5, 50)
    assert line.served == ["large", "small"]


@pytest.mark.parametrize("size", [1, 90], ids=["already woken", "too large"])
async def test_a_cancelled_waiter_makes_way(line, size):
    first = await line.join("first", 1, size)
    await line.join("second", 1, 1)
    first.cancel()
    await line.release(1, 1)
    assert line.served == ["second"]


async def test_serving_a_waiter_opens_a_turn_of_a_millisecond_in_which_nobody_queues(
    line, real_time
):
    await line.join("served", 1, 1)
    await line.join("large", 1, 100)
    await line.release(5, 50)
    assert line.budget.admits(1, 1)
    real_time.now += 0.0011
    assert not line.budget.admits(1, 1)


async def test_closing_turns_everybody_away(line):
    for name in "ab":
        await line.join(name, 1, 1)
    line.open = False
    line.budget.wake_all()
    await wait_all_tasks_blocked()
    assert (line.served, sorted(line.turned_away)) == ([], ["a", "b"])
