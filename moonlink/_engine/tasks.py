"""How the engine uses trio: its thread, parking and waking, checkpoints and side tasks."""

from collections import OrderedDict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from threading import get_ident
from time import perf_counter
from typing import TypeVar

import trio
from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)

from .._speedups import Turn

# Where a client may be used: under trio, in the thread that entered its block.


class ThreadGuard:
    __slots__ = ("now", "thread")

    def __init__(self) -> None:
        self.thread = get_ident()
        self.now: Callable[[], float] = trio.current_time
        """`trio.current_time`, less the two calls with which that finds the clock."""

    def move_in(self) -> None:
        """Make the calling task's thread the client's."""
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                "moonlink needs trio, and this is not a trio task: start the program with "
                "trio.run(). To come from asyncio, see docs/threads.md in the manual"
            )
        self.thread, self.now = get_ident(), trio.lowlevel.current_clock().current_time

    def require(self) -> None:
        """Refuse another thread, which would take a task off its wait list and never wake it."""
        if get_ident() != self.thread:
            raise wrong_thread_error()


def wrong_thread_error() -> RuntimeError:
    return RuntimeError(
        "this call must be made in the client's own trio thread: from another, use "
        "trio.from_thread.run() or trio.from_thread.run_sync()"
    )


# Putting tasks to sleep and waking them: the engine's only use of trio's scheduler interface.
#
# Each wake-up here costs the same however many tasks wait, and less than a `ParkingLot`'s.


class Waiter:
    """Where one task at a time sleeps."""

    __slots__ = ("_task",)

    def __init__(self) -> None:
        self._task: Task | None = None

    def sleep(self) -> Awaitable[None]:
        """Await this at once, in a frame that is protected from Ctrl-C."""
        self._task = current_task()
        return wait_task_rescheduled(self._abort)  # noqa: ASYNC105 - a frame less to wake

    @enable_ki_protection
    def wake(self) -> None:
        task = self._task
        if task is not None:
            self._task = None
            reschedule(task)

    def on_cancelled(self) -> None:
        """Act at the moment of a cancellation. Other tasks may run before the sleeper does."""

    def _abort(self, _: object) -> Abort:
        self._task = None
        self.on_cancelled()
        return Abort.SUCCEEDED


class WaitList(OrderedDict[Task, None]):
    """Sleeping tasks, oldest first. It is a mapping so that testing for one costs no call."""

    __slots__ = ()

    @enable_ki_protection
    async def wait(self) -> None:
        def abort(_: object) -> Abort:
            del self[task]
            return Abort.SUCCEEDED

        task = current_task()
        self[task] = None
        await wait_task_rescheduled(abort)

    @enable_ki_protection
    def wake_one(self) -> None:
        reschedule(self.popitem(last=False)[0])

    @enable_ki_protection
    def wake_all(self) -> None:
        while self:
            reschedule(self.popitem(last=False)[0])


class Line(OrderedDict[Waiter, None]):
    """Tasks that want a share of one thing. They are served in order, and only the first looks."""

    __slots__ = ()

    @enable_ki_protection
    async def wait(self, is_ready: Callable[[], bool], is_open: Callable[[], bool]) -> bool:
        """Return true once first in line and `is_ready`, or false once not `is_open`."""
        place = Waiter()
        self[place] = None
        try:
            while is_open():
                if next(iter(self)) is place and is_ready():
                    return True
                await place.sleep()
            return False
        finally:
            del self[place]
            self.wake_first()

    def wake_first(self) -> None:
        if self:
            next(iter(self)).wake()

    def wake_all(self) -> None:
        for place in self:
            place.wake()


# Checkpoints cheap enough to take for every message.


TURN = 0.001
"""How long one task may keep the loop, in real seconds: a test may have frozen trio's clock."""

_CALLS_PER_TURN = 1024

clock = perf_counter


class Pacer:
    """Says when a hot loop owes the scheduler a yield, which costs as much as five messages.

    Use it as follows, so that cancellation is still checked on every call::

        await (checkpoint_if_cancelled if pacer.has_turn() else pacer.rest)()

    One task runs at a time, so a client's tasks share one. Another thread never has a turn, and so
    comes to `rest`, which refuses it.
    """

    __slots__ = ("_thread_guard", "_turn", "has_turn")

    def __init__(self, thread_guard: ThreadGuard) -> None:
        self._thread_guard = thread_guard
        self._turn = Turn()
        self.has_turn = self._turn.has_turn

    async def rest(self) -> None:
        """Let every task that is ready run before the next turn."""
        self._thread_guard.require()
        # trio runs the tasks of one pass in any order, so a single yield may come back first.
        await trio.lowlevel.checkpoint()
        await trio.lowlevel.checkpoint()
        self.begin_turn()

    async def yield_once(self) -> None:
        """For a call that yields every time, and so never uses up a turn."""
        self._thread_guard.require()
        await trio.lowlevel.checkpoint()
        self.begin_turn()

    def begin_turn(self) -> None:
        self._turn.start(clock, TURN, _CALLS_PER_TURN - 1)

    def note_woken(self) -> None:
        """A task that has just waited owes no yield."""
        if not self.has_turn():
            self.begin_turn()

    def end_turn(self) -> None:
        self._turn.start(clock, 0.0, 0)


# A task that runs beside a block, without wrapping the block's exception in a group.


@asynccontextmanager
async def open_bare_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which a lone exception comes out bare, with the context that it had."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        real = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        if len(real) > 1:
            raise
        failure = (real or group.exceptions)[0]
        del real
    context = failure.__context__
    try:
        raise failure
    finally:
        failure.__context__ = context
        del failure, context  # Or the error and its traceback would form a cycle.


@asynccontextmanager
async def background_task(
    function: Callable[[], Awaitable[object]], name: str
) -> AsyncIterator[None]:
    """Run a task for exactly as long as the block, through the clean-up of a cancelled one too."""

    async def run() -> None:
        with scope:
            await function()

    scope = trio.CancelScope(shield=True)
    async with open_bare_nursery() as nursery:
        nursery.start_soon(run, name=name)
        try:
            yield
        finally:
            scope.cancel()


async def finish_despite_cancellation(
    function: Callable[[], Awaitable[object]], seconds: float
) -> None:
    """Call it, and give it so many more seconds if the caller is cancelled meanwhile."""

    async def run() -> None:
        with scope:
            await function()
        is_done.set()

    scope, is_done = trio.CancelScope(shield=True), trio.Event()
    async with open_bare_nursery() as nursery:
        nursery.start_soon(run)
        try:
            await is_done.wait()
        finally:
            scope.deadline = trio.current_time() + seconds


# Reading the files that a connection needs, without blocking the loop.


_GivenT = TypeVar("_GivenT")
_ResultT = TypeVar("_ResultT")


async def off_loop(read: Callable[[_GivenT], _ResultT], given: _GivenT) -> _ResultT:
    # Under a limiter of its own, or a program with many busy threads could not reconnect.
    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(read, given, abandon_on_cancel=True, limiter=limiter)
