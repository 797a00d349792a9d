"""Putting tasks to sleep and waking them: the engine's only use of trio's scheduler interface.

Each wake-up here costs the same however many tasks wait, and less than a `ParkingLot`'s.
"""

from collections import OrderedDict
from collections.abc import Awaitable, Callable

from trio.lowlevel import (
    Abort,
    Task,
    current_task,
    enable_ki_protection,
    reschedule,
    wait_task_rescheduled,
)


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
