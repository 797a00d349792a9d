"""The last parcel in the outbox, while more messages may still be added to it.

Joining a parcel that is already in the channel is what makes a publish cheap: it costs no channel
operation, no parcel and, within one key, no ticket.
"""

from typing import ClassVar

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

    __slots__ = ("_growing_under", "_max_size")

    smallest_message: ClassVar[int]

    def __init__(self) -> None:
        Parcel.__init__(self, [], 0, ())
        self._max_size = 0
        self._growing_under: Budget | None = None

    def open(self, budget: Budget, first_size: int, max_size: int) -> None:
        """Let it take its first message, and grow to this size or as far as the budget allows."""
        items, size = budget.in_use()
        # One limit serves for both, since so many bytes cannot hold too many messages.
        for_the_places = first_size + (budget.max_items - items - 1) * self.smallest_message
        self._max_size = max(first_size, min(max_size, budget.max_bytes - size, for_the_places))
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
