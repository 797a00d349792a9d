"""The unit that the outbox carries: bytes that go out together and share one fate.

A parcel is one frame, one control exchange, or a batch of small messages. It moves one way,
QUEUED, WRITING, OUT, and is settled exactly once. Whoever stops believing in it (a timer, a
cancelled caller, a dying link) calls `Parcel.give_up`, and the stage alone decides the outcome,
which is why no outcome can lie.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, ClassVar, Final

import trio

from .._common.errors import MoonlinkError, Timeout, restate
from .._common.outcome import Outcome

if TYPE_CHECKING:
    from .budget import Budget
    from .link import Link
    from .timers import Timer

# Plain constants: looking up an enum member costs as much as a function call on Python 3.11.
QUEUED: Final = 0
WRITING: Final = 1
OUT: Final = 2
WITHDRAWN: Final = 3

_PENDING = Outcome.PENDING
_WRITTEN = Outcome.WRITTEN
_CONFIRMED = Outcome.CONFIRMED

GRACE = 0.25
"""How long a write may go on once its caller has been cancelled."""

SECOND_LOOK = 0.05
"""How long a verdict waits, so that a task held up by a blocked loop can still refute it."""


class Parcel:
    """Protocols subclass this to say what answers a parcel, and what to clean up after it."""

    __slots__ = (
        "_caller",
        "_timer",
        "_watchers",
        "awaits_answer",
        "budget",
        "deadline",
        "done",
        "error",
        "items",
        "keys",
        "link",
        "outcome",
        "parts",
        "scope_deadline",
        "size",
        "stage",
        "urgent",
        "verdicts",
        "written",
    )

    is_message: ClassVar[bool] = True
    """Whether it carries the user's messages, and so draws on the send budget."""
    fails_flush: ClassVar[bool] = True
    """Whether ``flush()`` must report its loss, as no call is certain to."""
    tells_outcome: ClassVar[bool] = True
    """Whether its errors say how far it got. A mere barrier's would be taken for a message's."""
    bounds_write: ClassVar[bool] = False
    """Whether its deadline covers the write, so that a write which stays blocked ends the link."""

    def __init__(
        self,
        parts: list[bytes],
        size: int,
        *,
        items: int = 1,
        deadline: float = math.inf,
        awaits_answer: bool = True,
    ) -> None:
        self.parts: Sequence[bytes] = parts
        self.size = size
        self.items = items
        self.deadline = deadline
        self.scope_deadline = math.inf
        self.awaits_answer = awaits_answer
        self.keys: Sequence[Hashable] = ()  # One for each message: what a refusal would name.
        self.verdicts: dict[Hashable, MoonlinkError] | None = None
        self.stage = QUEUED
        self.outcome = _PENDING
        self.error: MoonlinkError | None = None
        self.done = False
        self.written = False
        self.urgent = False
        self.link: Link | None = None
        self.budget: Budget | None = None
        self._timer: Timer | None = None
        self._caller: trio.lowlevel.Task | None = None
        self._watchers: trio.lowlevel.ParkingLot | None = None

    def on_settled(self, link: Link) -> None:
        """Drop whatever refers to this parcel. Called once, if it was ever admitted."""

    def timed_out(self) -> Timeout:
        """Return the error for a deadline that passed."""
        return Timeout("the timeout ran out")

    def admit(self, link: Link) -> None:
        self.link = link
        if self.deadline != math.inf:
            self._timer = link.timers.at(self.deadline, self.expire)

    def mark_written(self) -> None:
        if self.bounds_write and not self.done and trio.current_time() > self.deadline:
            self.settle(Outcome.UNKNOWN, restate(self.timed_out(), Outcome.UNKNOWN))
        self.stage = OUT
        self.release()
        if self.done:
            return
        self.written = True
        if not self.awaits_answer:
            self.settle(_WRITTEN)
            return
        self.outcome = _WRITTEN
        if self._watchers is not None:
            self._watchers.unpark_all()

    def confirm(self) -> None:
        """The broker has read it."""
        self.answer(_CONFIRMED)

    def reject(self, error: MoonlinkError) -> None:
        """The broker has refused all of it."""
        self.answer(Outcome.REJECTED, restate(error, Outcome.REJECTED))

    def answer(self, outcome: Outcome, error: MoonlinkError | None = None) -> None:
        # An answer can overtake the writer's return from the write, which it proves.
        if not self.done:
            self.written = True
            if self.stage != OUT:
                self.release()
            self.settle(outcome, error)

    def judge(self, key: Hashable, error: MoonlinkError) -> None:
        """Give the messages under one key their own end, which is ``error.outcome``."""
        if self.verdicts is None:
            self.verdicts = {}
        self.verdicts.setdefault(key, error)
        if self._watchers is not None:
            self._watchers.unpark_all()

    def undecided(self) -> int:
        """Count the messages that have no verdict of their own."""
        if self.verdicts is None:
            return self.items
        return sum(key not in self.verdicts for key in self.keys)

    def expire(self) -> None:
        if not self.done:  # The writer also comes across those that were withdrawn.
            self.give_up(self.timed_out(), SECOND_LOOK)

    def abandon(self) -> None:
        self.give_up(MoonlinkError("cancelled by the caller"))

    @trio.lowlevel.enable_ki_protection
    def give_up(self, cause: MoonlinkError, grace: float = GRACE) -> None:
        """Settle it with the worst that may have happened so far."""
        link = self.link
        if self.done or link is None:
            return
        if self.stage == QUEUED:
            outcome = Outcome.NOT_SENT
            link.outbox.withdraw(self)
        elif self.stage == WRITING:
            outcome = Outcome.UNKNOWN
            if self.bounds_write:
                link.require_write_within(grace)
        else:
            outcome = _WRITTEN
        self.settle(outcome, restate(cause, outcome if self.tells_outcome else None))

    def settle(self, outcome: Outcome, error: MoonlinkError | None = None) -> None:
        self.done = True
        self.outcome = outcome
        self.error = error
        link, self.link = self.link, None  # A ticket that is kept must not keep the link.
        if link is not None:
            if self._timer is not None:
                link.timers.cancel(self._timer)
            self.on_settled(link)
        if self._caller is not None:
            trio.lowlevel.reschedule(self._caller)
            self._caller = None
        if self._watchers is not None:
            self._watchers.unpark_all()

    def release(self) -> None:
        """Give back its memory and its share of the budget."""
        self.parts = ()
        if self.budget is not None:
            self.budget.release(self.items, self.size)
            self.budget = None

    @trio.lowlevel.enable_ki_protection
    async def attend(self) -> None:
        """Wait until it is settled, give up on it if cancelled, and raise its error.

        Call this straight after admission, with no checkpoint between.
        """
        if not self.done:
            self.scope_deadline = trio.current_effective_deadline()
            self._caller = trio.lowlevel.current_task()
            await trio.lowlevel.wait_task_rescheduled(self._abort)
        if self.error is not None:
            if isinstance(self.error, Timeout):
                # A blocked loop may have carried the clock past a scope's deadline too.
                await trio.lowlevel.checkpoint_if_cancelled()
            raise self.error

    async def watch(self) -> None:
        """Wait for its next step. Cancelling this leaves the parcel alone."""
        if self._watchers is None:
            self._watchers = trio.lowlevel.ParkingLot()
        await self._watchers.park()

    def _abort(self, _: object) -> trio.lowlevel.Abort:
        # Here and not under `except Cancelled`: the writer could run before the caller does.
        self._caller = None
        self.abandon()
        return trio.lowlevel.Abort.SUCCEEDED


class Control(Parcel):
    """A parcel of the protocol's own, which never competes with messages for room."""

    __slots__ = ()
    is_message = False
    fails_flush = False
    tells_outcome = False
