"""A limit on queued work, and the line of tasks that wait for room under it."""

from collections.abc import Callable
from typing import Protocol

from .._common.errors import BudgetExceeded, MessageTooLarge, Outcome
from .tasks import TURN, Line, clock


class Load(Protocol):
    items: int
    size: int


class Growing(Protocol):
    def load(self) -> tuple[int, int]:
        """Return its items and its size so far."""


class Budget:
    """Counts items and bytes from admission until they are written or withdrawn.

    Waiters are served in order, so a large one cannot starve. Serving one opens a short turn in
    which nobody has to queue: admitting strictly one by one costs a task switch per message.
    """

    __slots__ = (
        "_bytes",
        "_growing",
        "_is_awaited",
        "_items",
        "_line",
        "_turn_ends",
        "max_bytes",
        "max_items",
    )

    def __init__(self, max_items: int, max_bytes: int) -> None:
        self.max_items = max_items
        self.max_bytes = max_bytes
        self._items = 0
        self._bytes = 0
        self._growing: Growing | None = None
        self._line = Line()
        self._is_awaited = False  # Whether the first in line has looked, and gone back to sleep.
        self._turn_ends = 0.0

    def in_use(self) -> tuple[int, int]:
        """Return the items and the bytes."""
        growing = self._growing
        if growing is None:
            return self._items, self._bytes
        items, size = growing.load()
        return self._items + items, self._bytes + size

    def admits(self, items: int, size: int) -> bool:
        """Whether this fits, and may go ahead of whoever is waiting."""
        if self._line and clock() >= self._turn_ends:
            return False
        if self._growing is not None:
            return self._fits(items, size)
        return self._items + items <= self.max_items and self._bytes + size <= self.max_bytes

    def widen(self, max_bytes: int) -> None:
        self.max_bytes = max(self.max_bytes, max_bytes)

    def follow(self, load: Growing) -> None:
        """Count a load that is still growing, until it is charged."""
        self._growing = load

    def charge(self, load: Load) -> None:
        self._growing = None
        self._items += load.items
        self._bytes += load.size

    def release(self, load: Load) -> None:
        self._items -= load.items
        self._bytes -= load.size
        if self._is_awaited:
            self._is_awaited = False
            self._line.wake_first()

    async def wait(self, items: int, size: int, is_open: Callable[[], bool]) -> bool:
        """Wait in line until this fits, and return true; or return false once not `is_open`."""

        def fits() -> bool:
            self._is_awaited = not self._fits(items, size)
            return not self._is_awaited

        is_served = await self._line.wait(fits, is_open)
        self._turn_ends = clock() + TURN
        return is_served

    def wake_all(self) -> None:
        self._line.wake_all()

    def require_possible(self, items: int, size: int) -> None:
        if items > self.max_items:
            excess = f"{items} messages can never fit SendBudget(max_items={self.max_items})"
        elif size > self.max_bytes:
            excess = f"{size} bytes can never fit SendBudget(max_bytes={self.max_bytes})"
        else:
            return
        raise MessageTooLarge(excess, outcome=Outcome.NOT_SENT)

    def exceeded(self) -> BudgetExceeded:
        items, size = self.in_use()
        return BudgetExceeded(
            f"the send budget is full: {items} of max_items={self.max_items} and "
            f"{size} of max_bytes={self.max_bytes} are in use",
            outcome=Outcome.NOT_SENT,
        )

    def _fits(self, items: int, size: int) -> bool:
        used_items, used_bytes = self.in_use()
        return used_items + items <= self.max_items and used_bytes + size <= self.max_bytes
