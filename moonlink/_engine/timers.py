"""Every deadline of one link, behind the single cancel scope round the reader's receive.

A scope of its own would cost a request more than all its other work. And since trio looks at
I/O before deadlines, a parked reader sees what arrived in time before any of these fire.

Callbacks run in the reader, so one that raises `Disconnected` ends the link with that cause.
"""

import heapq
import itertools
import math
import time
from collections.abc import Callable
from typing import Any, TypeAlias

import trio

from .._common.errors import Disconnected

SECOND_LOOK = 0.05
"""How long a verdict waits, so that a task held up by a blocked loop can still refute it."""

# Such a task needs a few passes of the scheduler to show its progress.
_LOOKS = 4
_BETWEEN_LOOKS = 0.001

_FROZEN_AFTER = 1.0
"""A timer that is later than this shows that the process has stood still."""

Timer: TypeAlias = list[Any]
"""Deadline, tie-breaker and callback, as a list so that the heap compares them in C."""


class Timers:
    __slots__ = ("_armed_for", "_has_been_late", "_heap", "_order", "_scope", "_slept", "live")

    def __init__(self) -> None:
        self.live = 0
        self._heap: list[Timer] = []
        self._order = itertools.count()
        self._scope = trio.CancelScope()
        self._armed_for = math.inf
        self._has_been_late = False
        self._slept = _time_asleep()

    def were_frozen(self, now: float) -> bool:
        """Whether the process has stood still through a deadline, since `forget_freeze`.

        Keep-alives are among the timers, so the broker may then have given the link up.
        """
        if self._has_been_late or not self._heap:
            return self._has_been_late
        deadline: float = self._heap[0][0]
        return now + (_time_asleep() - self._slept) > deadline + _FROZEN_AFTER

    def forget_freeze(self) -> None:
        self._has_been_late, self._slept = False, _time_asleep()

    def at(self, deadline: float, callback: Callable[[], object]) -> Timer:
        timer = [deadline, next(self._order), callback]
        heapq.heappush(self._heap, timer)
        self.live += 1
        if deadline < self._armed_for:
            self._armed_for = self._scope.deadline = deadline
        return timer

    def after(self, seconds: float, callback: Callable[[], object]) -> Timer:
        return self.at(trio.current_time() + seconds, callback)

    def fail_if_still(
        self,
        is_wrong: Callable[[], bool],
        cause: Disconnected,
        after: float = SECOND_LOOK,
        looks: int = _LOOKS,
    ) -> Timer:
        """End the link if something that looks wrong now still does a moment later."""

        def look() -> None:
            if not is_wrong():
                return
            if looks == 1:
                raise cause
            self.fail_if_still(is_wrong, cause, _BETWEEN_LOOKS, looks - 1)

        return self.after(after, look)

    def cancel(self, timer: Timer) -> None:
        if timer[2] is None:
            return
        timer[2] = None
        self.live -= 1
        if not self.live:  # A link with no keep-alive then has nothing to wake up for.
            self._heap.clear()
            self._armed_for = self._scope.deadline = math.inf
        elif len(self._heap) > 2 * self.live + 256:
            self._heap = [entry for entry in self._heap if entry[2] is not None]
            heapq.heapify(self._heap)

    def clear(self) -> None:
        for timer in self._heap:
            timer[2] = None
        self._heap = []
        self.live = 0

    def fire_due(self) -> None:
        now = trio.current_time()
        self._has_been_late, self._slept = self.were_frozen(now), _time_asleep()
        while self._heap and (self._heap[0][0] <= now or self._heap[0][2] is None):
            timer = heapq.heappop(self._heap)
            callback, timer[2] = timer[2], None
            if callback is not None:
                self.live -= 1
                callback()

    def until_next(self) -> trio.CancelScope:
        """Return a scope that ends at the earliest deadline, even one that is set later."""
        self._armed_for = self._heap[0][0] if self._heap else math.inf
        self._scope = trio.CancelScope(deadline=self._armed_for)
        return self._scope


def _time_asleep() -> float:
    """This grows while the machine is suspended, which stops trio's clock and not the wall's.

    It also grows when the wall clock is set forward, and that costs one needless round trip.
    """
    return time.time() - time.monotonic()
