"""Every parcel of one link from its admission until it is settled, and their deadlines.

Nearly all are settled long before their deadline. So they share one timer, set for the earliest,
and only those still here when it fires get a timer of their own. For a parcel that awaits no
answer, even the shared one is set only if the writer, which checks deadlines too, is held up.
"""

import math
from itertools import takewhile

from .parcel import Parcel
from .timers import Timer, Timers


class PendingFrames:
    __slots__ = (
        "_is_held_up",
        "_parcels",
        "_shared_deadline",
        "_shared_timer",
        "_timers",
        "_unwatched",
    )

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._parcels: dict[Parcel, Timer | None] = {}
        self._is_held_up = False
        self._unwatched = math.inf  # No deadline that is left to the writer is earlier.
        self._shared_timer: Timer | None = None
        self._shared_deadline = math.inf

    def __len__(self) -> int:
        return len(self._parcels)

    def parcels(self) -> list[Parcel]:
        """Return them in the order of their admission."""
        return list(self._parcels)

    def add(self, parcel: Parcel) -> None:
        self._parcels[parcel] = None
        if parcel.awaits_answer or self._is_held_up:
            if parcel.deadline < self._shared_deadline:
                self._set_shared_timer(parcel.deadline)
        elif parcel.deadline < self._unwatched:
            self._unwatched = parcel.deadline

    def note_held_up(self) -> None:
        self._is_held_up = True
        if self._unwatched < self._shared_deadline:
            self._set_shared_timer(self._unwatched)
        self._unwatched = math.inf

    def note_flowing(self) -> None:
        self._is_held_up = False

    def remove(self, parcel: Parcel) -> None:
        if (timer := self._parcels.pop(parcel)) is not None:
            self._timers.cancel(timer)
        if self._timers.live == 1:
            self.rest_if_idle()

    def rest_if_idle(self) -> None:
        """Setting the timer for each call would be dear, so it stays unless it is the only one."""
        if self._timers.live == 1 and not self._parcels:
            self._cancel_shared_timer()

    def _set_shared_timer(self, deadline: float) -> None:
        self._cancel_shared_timer()
        self._shared_deadline = deadline
        self._shared_timer = self._timers.at(deadline, self._give_each_a_timer)

    def _give_each_a_timer(self) -> None:
        self._cancel_shared_timer()
        parcels = self._parcels
        newcomers = list(takewhile(lambda parcel: parcels[parcel] is None, reversed(parcels)))
        for parcel in reversed(newcomers):
            parcels[parcel] = self._timers.at(parcel.deadline, parcel.expire)

    def _cancel_shared_timer(self) -> None:
        if self._shared_timer is not None:
            self._timers.cancel(self._shared_timer)
            self._shared_timer, self._shared_deadline = None, math.inf
