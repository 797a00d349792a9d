"""The last parcel in the outbox, while more messages may still be added to it.

Joining a parcel that is already in the channel is what makes a publish cheap: it costs no channel
operation, no parcel and, within one key, no ticket.
"""

from trio.lowlevel import enable_ki_protection

from .budget import Budget
from .parcel import Parcel

BATCH_BYTES = 64 * 1024
"""How far a batch grows, and the narrowest write. It keeps UNKNOWN narrow and lets a PONG by."""

PARTS_EACH = 3


class Batch(Parcel):
    """Messages with no deadline, which a protocol's subclass adds as three parts each.

    Once sealed it has no room, and is a parcel like any other.
    """

    __slots__ = ("_growing_under", "_max_parts", "_max_size")

    def __init__(self) -> None:
        Parcel.__init__(self, [], 0, ())
        self._max_parts = self._max_size = 0
        self._growing_under: Budget | None = None

    def open(self, budget: Budget, max_size: int) -> None:
        """Let it grow to this size, or as far as the budget allows now."""
        items, size = budget.in_use()
        self._max_parts = PARTS_EACH * (budget.max_items - items)
        self._max_size = min(max_size, budget.max_bytes - size)
        self._growing_under = budget
        budget.follow(self)

    @enable_ki_protection
    def seal(self) -> None:
        budget = self._growing_under
        if budget is not None:
            self._growing_under, self._max_size = None, 0
            self.items = self.load()[0]
            self.on_sealed()
            self._budget = budget
            budget.charge(self)

    def load(self) -> tuple[int, int]:
        return len(self.parts) // PARTS_EACH, self.size

    def on_sealed(self) -> None:
        """Make `parts` and `keys` what the writer and the broker's answers need."""
