"""Every deadline of one link, behind the single cancel scope round the reader's receive.

A scope of its own would cost a request more than all its other work. And since trio looks at
I/O before deadlines, a parked reader sees what arrived in time before any of these fire.

Callbacks run in the reader, so one that raises `Disconnected` ends the link with that cause.
"""

import heapq
import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import trio

from .._common.errors import Disconnected

SECOND_LOOK = 0.05
"""How long a verdict waits, so that a task held up by a blocked loop can still refute it."""

# Such a task needs a few passes of the scheduler to show its progress.
_LOOKS = 4
_BETWEEN_LOOKS = 0.001

Timer: TypeAlias = list[Any]
"""Deadline, tie-breaker and callback, as a list so that the heap compares them in C."""


class Timers:
    __slots__ = ("_armed_for", "_heap", "_order", "_scope", "live")

    def __init__(self) -> None:
        self.live = 0
        self._heap: list[Timer] = []
        self._order = itertools.count()
        self._scope = trio.CancelScope()
        self._armed_for = math.inf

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
