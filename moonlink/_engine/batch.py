"""The last parcel in the outbox, while more messages may still be added to it.

Joining a parcel that is already in the channel is what makes a publish cheap: it costs no channel
operation, no parcel and, within one key, no ticket.
"""

from typing import ClassVar

from trio.lowlevel import enable_ki_protection

from .budget import Budget
from .parcel import Parcel

BATCH_BYTES = 64 * 1024
"""The narrowest write, and a batch on a slow link. It keeps UNKNOWN narrow and lets a PONG by."""


class Batch(Parcel):
    """Messages with no deadline, which a protocol's subclass collects.

    Once sealed it has no room, and is a parcel like any other.
    """

    __slots__ = ("_growing_under",)

    smallest_message: ClassVar[int]

    def __init__(self) -> None:
        Parcel.__init__(self, [], 0, ())
        self._growing_under: Budget | None = None

    def open(self, budget: Budget, first_size: int, max_size: int) -> None:
        """Let it take its first message, and grow to this size or as far as the budget allows."""
        items, size = budget.in_use()
        # One limit serves for both, since so many bytes cannot hold too many messages.
        for_the_places = first_size + (budget.max_items - items - 1) * self.smallest_message
        self.on_opened(max(first_size, min(max_size, budget.max_bytes - size, for_the_places)))
        self._growing_under = budget
        budget.follow(self)

    @enable_ki_protection
    def seal(self) -> None:
        budget = self._growing_under
        if budget is not None:
            self._growing_under = None
            self.items, self.size = self.load()
            self.on_sealed()
            self._budget = budget
            budget.charge(self)

    def on_opened(self, max_size: int) -> None:
        """Take messages from now on, up to this size in all."""
        raise NotImplementedError

    def load(self) -> tuple[int, int]:
        """Return its items and its size so far."""
        raise NotImplementedError

    def on_sealed(self) -> None:
        """Take no more, and make `parts` and `keys` what the writer and the answers need."""
        raise NotImplementedError
