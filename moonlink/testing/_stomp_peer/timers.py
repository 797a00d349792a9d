"""Calls that a broker makes later, by trio's clock."""

import heapq
import itertools
import math
from collections.abc import Callable

import trio


class Timers:
    def __init__(self) -> None:
        self._calls: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._life = trio.CancelScope()
        self._sleep = trio.CancelScope()

    def call_at(self, when: float, call: Callable[[], None]) -> None:
        """Make the call then, or at once if that time has come."""
        if when <= trio.current_time():
            call()
        else:
            heapq.heappush(self._calls, (when, next(self._order), call))
            self._sleep.deadline = self._calls[0][0]

    async def run(self) -> None:
        with self._life:
            while True:
                with trio.move_on_at(self._calls[0][0] if self._calls else math.inf) as self._sleep:
                    await trio.sleep_forever()
                while self._calls and self._calls[0][0] <= trio.current_time():
                    heapq.heappop(self._calls)[2]()

    def stop(self) -> None:
        self._life.cancel()
