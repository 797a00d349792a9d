"""A mailbox's limits, and how long the reader waits for a full one."""

from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import trio
from hypothesis import given
from hypothesis import strategies as st
from trio.testing import MockClock, wait_all_tasks_blocked

from moonlink import Disconnected, MailboxLimits, SlowConsumer, SubscriptionClosed
from moonlink._engine.drain import DrainTracker
from moonlink._engine.lifecycle import Lifecycle
from moonlink._engine.mailbox import Mailbox, SlowConsumerPolicy
from moonlink._engine.reports import Reports
from moonlink._engine.subscription import BaseRegistration, BaseSubscription
from moonlink._engine.tasks import Pacer, ThreadGuard


@dataclass
class Letter:
    number: int
    size: int = 1
    gap_before: bool = False


class Unheard(BaseRegistration):
    """A subscription that no broker knows."""

    def end(self, error=None):
        self.mailbox.end(error)

    def take(self):
        return self.mailbox.take()

    def stop_taking(self):
        self.end()


class Box(BaseSubscription):
    """Both sides of a mailbox: a consumer's, and `deliver`, which does as the reader does."""

    def __init__(self, **limits):
        mailbox = Mailbox("orders", MailboxLimits(**limits), Reports())
        super().__init__(
            SimpleNamespace(thread_guard=ThreadGuard(), pacer=Pacer(ThreadGuard())),
            Unheard(DrainTracker(Lifecycle(5)), mailbox),
            None,
        )
        self._opened = True
        self._sent = 0
        self._policy = SlowConsumerPolicy()
        self.end = mailbox.end

    async def _install(self):
        pass

    async def deliver(self, count=1, size=1):
        """Return how long the reader was held up."""
        started = trio.current_time()
        for _ in range(count):
            letter = Letter(self._sent, size)
            self._sent += 1
            if not self._mailbox.put(letter):
                for full in self._mailbox.put_when_full(letter):
                    await self._policy.wait_for_room(full)
        return trio.current_time() - started

    def unread(self):
        return [self.receive_nowait().number for _ in range(self.pending)]

    async def take_slowly(self, pause):
        while True:
            await trio.sleep(pause)
            await self.receive()


async def test_the_reader_waits_50_ms_for_a_stuck_consumer_and_then_ends_it(autojump_clock):
    box = Box(max_messages=3)
    assert await box.deliver(3) == 0
    assert await box.deliver(100) == pytest.approx(0.05)
    assert box.unread() == [0, 1, 2]
    with pytest.raises(SlowConsumer, match=r"'orders'.* 3 messages.*MailboxLimits\(max_messages="):
        await box.receive()


@pytest.mark.parametrize("limit", [{"max_messages": 10}, {"max_bytes": 10}])
async def test_the_reader_goes_on_when_half_is_gone(autojump_clock, nursery, limit):
    box = Box(**limit)
    nursery.start_soon(box.take_slowly, 0.003)
    assert await box.deliver(11) == pytest.approx(5 * 0.003)
    assert (box.pending, box.dropped) == (6, 0)


async def test_the_reader_waits_for_more_than_half_if_the_message_needs_it(autojump_clock, nursery):
    box = Box(max_bytes=10)
    await box.deliver(10)
    nursery.start_soon(box.take_slowly, 0.003)
    assert await box.deliver(size=8) == pytest.approx(8 * 0.003)
    assert box.unread() == [8, 9, 10]


async def test_after_one_vain_wait_there_is_none_until_the_mailbox_has_emptied(autojump_clock):
    box = Box(max_messages=4, on_overflow="drop_newest")
    assert await box.deliver(100) == pytest.approx(0.05)
    await box.receive_batch(3)
    assert await box.deliver(100) == 0
    box.unread()
    await trio.sleep(1)
    assert await box.deliver(100) == pytest.approx(0.05)


async def test_time_in_which_the_loop_was_blocked_does_not_count(autojump_clock, nursery):
    async def block_the_loop_and_then_keep_up():
        await wait_all_tasks_blocked()
        autojump_clock.jump(60)
        await box.take_slowly(0.003)

    box = Box(max_messages=10)
    nursery.start_soon(block_the_loop_and_then_keep_up)
    assert await box.deliver(11) == pytest.approx(60 + 5 * 0.003)
    assert box.dropped == 0


@pytest.mark.parametrize("policy", ["drop_oldest", "drop_newest"])
async def test_a_message_that_can_never_fit_costs_no_wait_and_no_other(autojump_clock, policy):
    box = Box(max_bytes=10, on_overflow=policy)
    assert await box.deliver() + await box.deliver(size=11) + await box.deliver() == 0
    assert await box.receive_batch(9) == [Letter(0), Letter(2, gap_before=True)]


async def test_accepted_messages_come_before_the_first_ending(autojump_clock):
    box = Box()
    await box.deliver(2)
    box.end(Disconnected("first"))
    box.end()
    await box.deliver()
    assert (box.unread(), box.dropped) == ([0, 1], 0)
    with pytest.raises(Disconnected, match="first"):
        await anext(box)


async def test_a_clean_end_stops_iteration_and_is_raised_by_every_other_way():
    box = Box()
    box.end()
    assert [letter async for letter in box] == []
    with pytest.raises(SubscriptionClosed):
        box.receive_nowait()
    with pytest.raises(SubscriptionClosed):
        await box.receive_batch(1)
    with pytest.raises(ValueError, match="max_messages"):
        await box.receive_batch(0)


@pytest.mark.parametrize("cancel_first", [True, False])
async def test_a_cancellation_that_races_a_message_loses_nothing(nursery, cancel_first):
    async def receive(scope):
        with scope:
            received.append(await box.receive())

    box, received, scopes = Box(), [], [trio.CancelScope(), trio.CancelScope()]
    for scope in scopes:
        nursery.start_soon(receive, scope)
        await wait_all_tasks_blocked()
    if cancel_first:
        scopes[0].cancel()
    await box.deliver()
    scopes[0].cancel()
    await wait_all_tasks_blocked()
    assert received == [Letter(0)]


@given(
    st.sampled_from(["drop_oldest", "drop_newest"]),
    st.lists(st.none() | st.integers(0, 12), max_size=40),
)
def test_limits_hold_and_every_drop_is_counted_and_marked(policy, steps):
    async def main():
        box, received = Box(max_messages=3, max_bytes=10, on_overflow=policy), []
        for size in steps:
            if size is not None:
                await box.deliver(size=size)
            elif box.pending:
                received.append(box.receive_nowait())
            assert box.pending <= 3
            assert sum(letter.size for letter in box._mailbox.messages) <= 10
        received += [box.receive_nowait() for _ in range(box.pending)]
        assert len(received) + box.dropped == len(steps) - steps.count(None)
        previous = -1
        for letter in received:
            assert letter.number > previous
            assert letter.gap_before == (letter.number > previous + 1)
            previous = letter.number

    trio.run(main, clock=MockClock(autojump_threshold=0))
