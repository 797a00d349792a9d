"""The last parcel in the outbox, while small messages may still be added to it.

Joining a parcel that is already in the channel is what makes a publish cheap: it costs no channel
operation, no parcel and, within one key, no ticket.
"""

from collections.abc import Callable, Hashable
from typing import TypeAlias

import trio

from .parcel import Parcel
from .tickets import ParcelTicket

BATCH_BYTES = 64 * 1024
"""The most that is joined into one write. It keeps UNKNOWN narrow and lets a PONG through."""

# Large messages would go two or three to a write, and spend their time in system calls. So their
# batches are wider, except behind a blocked write, which is when the narrow ones matter.
_FEWEST_MESSAGES = 16
_WIDEST_BATCH = 4 * BATCH_BYTES

_NO_RUN = object()

Framer: TypeAlias = Callable[[list[bytes]], list[bytes]]


class Batch:
    """One for each outbox, opened and sealed again and again. While sealed it has no room.

    The end of an open batch may be a *run*: bare bodies under one key, which are framed together
    later, for far less than one by one. A protocol extends a run itself, to save even the call: if
    `room` covers a body and `framing`, and `bodies` is shorter than `places`, it takes that much
    off `room` and appends to `bodies`.
    """

    __slots__ = (
        "_framer",
        "_key",
        "_keys",
        "_parts",
        "_room_before_run",
        "bodies",
        "framing",
        "parcel",
        "places",
        "room",
        "run_key",
        "ticket",
    )

    ticket: ParcelTicket
    """The ticket of the last message."""
    framing: int
    """The most that framing adds to a body of the run."""
    _framer: Framer
    _key: Hashable
    _keys: list[Hashable]
    _parts: list[bytes]
    _room_before_run: int

    def __init__(self) -> None:
        self.parcel: Parcel | None = None
        self.room = 0
        self.places = 0
        self.run_key: Hashable = _NO_RUN
        self.bodies: list[bytes] = []

    def open(
        self, key: Hashable, frame: bytes, max_bytes: int, max_items: int, *, may_widen: bool
    ) -> Parcel:
        # Its size is the most that it may grow to, until it is sealed.
        self._parts, self._keys, self._key = [frame], [key], key
        capacity = BATCH_BYTES
        if may_widen:
            capacity = max(capacity, min(_FEWEST_MESSAGES * len(frame), _WIDEST_BATCH))
        parcel = self.parcel = Parcel(self._parts, max(len(frame), min(capacity, max_bytes)))
        parcel.keys = self._keys
        self.room = parcel.size - len(frame)
        self.places = max_items - 1
        self.ticket = ParcelTicket(parcel, key)
        return parcel

    @trio.lowlevel.enable_ki_protection
    def append(self, key: Hashable, frame: bytes) -> ParcelTicket | None:
        """Add a message, or return `None` if there is no room for it here."""
        if self.run_key is not _NO_RUN:
            self._end_run()
        room = self.room - len(frame)
        if room < 0 or not self.places:
            return None
        self.room = room
        self.places -= 1
        self._parts.append(frame)
        self._keys.append(key)
        if key != self._key:
            self._key = key
            # Past __init__, which would be a fifth of the cost of a publish to a new subject.
            ticket = self.ticket = object.__new__(ParcelTicket)
            ticket._parcel, ticket._key = self.parcel, key  # type: ignore[assignment]
        return self.ticket

    def begin_run(self, framer: Framer, framing: int) -> None:
        """Let bare bodies follow the last message, under its key."""
        self.run_key, self._framer, self.framing = self._key, framer, framing
        self._room_before_run = self.room

    def seal(self) -> Parcel:
        """Let nothing more into the open parcel, and return it."""
        parcel = self.parcel
        assert parcel is not None
        self._end_run()
        parcel.size -= self.room
        parcel.items = len(parcel.keys)
        self.parcel, self.room, self.places = None, 0, 0
        self._parts, self._keys = [], []
        return parcel

    def _end_run(self) -> None:
        self.run_key = _NO_RUN
        if bodies := self.bodies:
            self.bodies = []
            parts = self._framer(bodies)
            self._parts += parts
            self._keys += [self._key] * len(bodies)
            self.places -= len(bodies)
            self.room = self._room_before_run - sum(map(len, parts))
