"""The last parcel in the outbox, while more messages may still be added to it.

Joining a parcel that is already in the channel is what makes a publish cheap: it costs no channel
operation, no parcel and, within one key, no ticket.
"""

from collections.abc import Hashable

from trio.lowlevel import enable_ki_protection

from .budget import Budget
from .parcel import Parcel
from .tickets import ParcelTicket

BATCH_BYTES = 64 * 1024
"""The most that is joined into one write. It keeps UNKNOWN narrow and lets a PONG through."""

_new_ticket = ParcelTicket.__new__


class Batch(Parcel):
    """Messages with no deadline. Once sealed it has no room, and is a parcel like any other."""

    __slots__ = ("_free_bytes", "_free_items", "_growing_under", "_key", "_ticket")
    can_be_hurried = True

    parts: list[bytes]
    keys: list[Hashable]

    def __init__(self) -> None:
        super().__init__([], 0, [])
        self._free_bytes = self._free_items = 0
        self._growing_under: Budget | None = None
        self._key: Hashable = None
        self._ticket: ParcelTicket | None = None

    def open(self, budget: Budget, width: int) -> None:
        """Let it grow to this many bytes, or as far as the budget allows now."""
        items, size = budget.in_use()
        self._free_items = budget.max_items - items
        self._free_bytes = min(width, budget.max_bytes - size)
        self._growing_under = budget
        budget.follow(self)

    @enable_ki_protection
    def append(self, key: Hashable, parts: tuple[bytes, ...], size: int) -> ParcelTicket | None:
        """Add a message, or return `None` if there is no room for it here."""
        size += self.size
        if size > self._free_bytes or self.items == self._free_items:
            return None
        self.size = size
        self.items += 1
        self.parts += parts
        self.keys.append(key)
        if key != self._key:
            self._key = key
            # Past __init__, which would be a fifth of the cost of a publish to a new subject.
            ticket = self._ticket = _new_ticket(ParcelTicket)
            ticket._parcel, ticket._key = self, key
        return self._ticket

    @enable_ki_protection
    def seal(self) -> None:
        budget = self._growing_under
        if budget is not None:
            self._growing_under = self._ticket = None
            self._free_bytes = 0
            self._budget = budget
            budget.charge(self)
