"""A limit on queued work, and the line of tasks that wait for room under it."""

from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter

import trio

from .pacing import TURN


class Budget:
    """Counts items and bytes from admission until they are written or withdrawn.

    Waiters are served in order, so a large one cannot starve. Serving one opens a short turn in
    which nobody has to queue: admitting strictly one by one costs a task switch per message.
    """

    __slots__ = (
        "_catch_up",
        "_line",
        "_needs_waking",
        "_turn_ends",
        "bytes",
        "items",
        "max_bytes",
        "max_items",
    )

    def __init__(
        self, max_items: int, max_bytes: int, catch_up: Callable[[], None] = lambda: None
    ) -> None:
        self.max_items = max_items
        self.max_bytes = max_bytes
        self.items = 0
        self.bytes = 0
        self._catch_up = catch_up  # Books what the owner has admitted and not yet charged.
        self._line: OrderedDict[trio.lowlevel.ParkingLot, None] = OrderedDict()
        self._turn_ends = 0.0
        self._needs_waking = False  # One write releases many frames, and one wake-up is enough.

    def fits(self, items: int, size: int) -> bool:
        self._catch_up()
        return self.items + items <= self.max_items and self.bytes + size <= self.max_bytes

    def admits(self, items: int, size: int) -> bool:
        """Whether this fits, and may go ahead of whoever is waiting."""
        return self.fits(items, size) and (not self._line or perf_counter() < self._turn_ends)

    def release(self, items: int, size: int) -> None:
        self.items -= items
        self.bytes -= size
        if self._needs_waking and self._line:
            self._wake_first()

    @trio.lowlevel.enable_ki_protection
    async def wait(self, items: int, size: int, is_open: Callable[[], bool]) -> bool:
        """Wait in line until this fits, and return true; or return false once not `is_open`."""
        place = trio.lowlevel.ParkingLot()
        self._line[place] = None
        try:
            while is_open():
                if next(iter(self._line)) is place and self.fits(items, size):
                    self._turn_ends = perf_counter() + TURN
                    return True
                self._needs_waking = True
                await place.park()
            return False
        finally:
            del self._line[place]
            if self._line:
                self._wake_first()

    def wake_all(self) -> None:
        for place in self._line:
            place.unpark()

    def _wake_first(self) -> None:
        self._needs_waking = False
        next(iter(self._line)).unpark()
