"""The unit that the outbox carries: bytes that go out together and share one fate.

A parcel is one frame, one control exchange, or a batch of messages. It moves one way, QUEUED,
WRITING, OUT, and is settled exactly once. Whoever stops believing in it (a timer, a cancelled
caller, a dying link) calls `Parcel.give_up`, and the stage alone decides the outcome, which is why
no outcome can lie. Only the parcel's own methods assign its fields.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, ClassVar, Final, Protocol, Self

import trio
from trio.lowlevel import enable_ki_protection

from .._common.errors import MoonlinkError, Outcome, Timeout, restate, told
from .budget import Budget
from .handler import note_raised
from .tasks import ThreadGuard, Waiter, WaitList
from .timers import SECOND_LOOK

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


class ParcelQueue(Protocol):
    """All that a parcel knows of the outbox that has admitted it."""

    thread_guard: ThreadGuard

    def withdraw(self, parcel: Parcel) -> None:
        """It will never be written."""

    def limit_write(self, parcel: Parcel, seconds: float) -> None:
        """Nobody wants the write that it is in, which must still end."""

    def empty_write(self, *, urgent: bool = False) -> None:
        """Make the writer write, and if urgent ask the broker for an answer."""

    def forget(self, parcel: Parcel) -> None:
        """It is settled."""


class Parcel(Waiter):
    """Protocols subclass this to say what kind of thing it carries, and what answers it."""

    __slots__ = (
        "_budget",
        "_callbacks",
        "_queue",
        "_scope_deadline",
        "_watchers",
        "awaits_answer",
        "deadline",
        "done",
        "error",
        "items",
        "keys",
        "outcome",
        "parts",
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
    presumes_messages: ClassVar[bool] = False
    """Whether it must not go out once a message ahead of it has been discarded."""
    can_be_hurried: ClassVar[bool] = False
    """Whether its answer comes only when the protocol asks for one."""

    def __init__(
        self,
        parts: Sequence[bytes],
        size: int,
        keys: Collection[Hashable] = (None,),
        deadline: float = math.inf,
        awaits_answer: bool = True,
    ) -> None:
        self.parts = parts
        self.size = size
        self.keys = keys  # One for each message: what a refusal would name.
        self.items = len(keys)
        self.deadline = deadline
        self.awaits_answer = awaits_answer
        self.verdicts: dict[Hashable, MoonlinkError] | None = None
        self.stage = QUEUED
        self.outcome = _PENDING
        self.error: MoonlinkError | None = None
        self.done = self.written = self.urgent = False
        self._task = None
        self._scope_deadline = math.inf
        self._queue: ParcelQueue | None = None
        self._budget: Budget | None = None
        self._callbacks: tuple[Callable[[Any], object], ...] = ()
        self._watchers: dict[Hashable, WaitList] | None = None

    def timed_out(self) -> Timeout:
        """Return the error for a deadline that passed."""
        return Timeout("the timeout ran out")

    def on_failed(self, error: MoonlinkError) -> None:
        """Act on having been settled with this error."""

    def on_settled(self, callback: Callable[[Self], object]) -> None:
        """Have whatever refers to this parcel told, once, that it is settled."""
        self._callbacks += (callback,)

    def admit(self, queue: ParcelQueue, budget: Budget | None) -> None:
        self._queue = queue
        if budget is not None:
            self._budget = budget
            budget.charge(self)

    def begin_write(self, now: float) -> bool:
        """Say whether it may be written now. If not, it is either withdrawn or to be asked again.

        The second takes one pass of the scheduler, which alone knows whether the caller's scope
        has been extended since. After that pass it is withdrawn, or the call goes on.
        """
        if now >= self.deadline:
            self.expire()
        if self.stage != QUEUED:
            return False
        if now >= self._scope_deadline:
            self._scope_deadline = math.inf
            return False
        self.stage = WRITING
        return True

    def mark_written(self) -> None:
        queue = self._queue  # Which it has until it is settled.
        if self.bounds_write and queue is not None and queue.thread_guard.now() > self.deadline:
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
            self._wake_watchers()

    def hurry(self) -> None:
        """Somebody has begun to wait for its answer."""
        if self.can_be_hurried and self._queue is not None:
            if self.stage == QUEUED:
                self.urgent = True
            else:
                self._queue.empty_write(urgent=True)

    def confirm(self) -> None:
        """The broker has read it."""
        self.answer(_CONFIRMED)
        self.keys = ()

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
        if self._watchers is not None and key in self._watchers:
            self._watchers.pop(key).wake_all()

    def undecided(self) -> int:
        """Count the messages that have no verdict of their own."""
        if self.verdicts is None:
            return self.items
        return sum(key not in self.verdicts for key in self.keys)

    def expire(self) -> None:
        if not self.done:  # The writer also comes across those that were withdrawn.
            self.give_up(self.timed_out(), SECOND_LOOK)

    def abandon(self) -> None:
        self.require_own_thread()
        self.give_up(MoonlinkError("cancelled by the caller"))

    @enable_ki_protection
    def give_up(self, cause: MoonlinkError, grace: float = GRACE) -> None:
        """Settle it with the worst that may have happened so far."""
        queue = self._queue
        if queue is None:
            return
        outcome = self.worst_outcome()
        if self.stage == QUEUED:
            self.stage = WITHDRAWN
            queue.withdraw(self)
            self.release()
        elif self.stage == WRITING and self.bounds_write:
            queue.limit_write(self, grace)
        self.settle(outcome, restate(cause, outcome if self.tells_outcome else None))

    def worst_outcome(self) -> Outcome:
        """Return the outcome that giving up now would have."""
        if self.stage == QUEUED:
            return Outcome.NOT_SENT
        return Outcome.UNKNOWN if self.stage == WRITING else _WRITTEN

    def settle(self, outcome: Outcome, error: MoonlinkError | None = None) -> None:
        self.done = True
        self.outcome = outcome
        self.error = error
        # A ticket that is kept must not keep the link.
        queue, self._queue = self._queue, None
        callbacks, self._callbacks = self._callbacks, ()
        if queue is not None:
            queue.forget(self)
        if error is not None:
            self.on_failed(error)
        for callback in callbacks:
            callback(self)
        if self._task is not None:
            self.wake()
        if self._watchers is not None:
            self._wake_watchers()

    def release(self) -> None:
        """Give back its memory and its share of the budget."""
        self.parts = ()
        if self._budget is not None:
            self._budget.release(self)
            self._budget = None

    @enable_ki_protection
    async def attend(self) -> None:
        """Wait until it is settled, give up on it if cancelled, and raise its error.

        Call this straight after admission, with no checkpoint between.
        """
        if not self.done:
            self._scope_deadline = trio.current_effective_deadline()
            await self.sleep()
        if self.error is not None:
            if isinstance(self.error, Timeout):
                # A blocked loop may have carried the clock past a scope's deadline too.
                await trio.lowlevel.checkpoint_if_cancelled()
            # The caller of a mere barrier may be the client itself, which tells nobody.
            raise told(self.error) if self.tells_outcome else self.error

    def on_cancelled(self) -> None:
        # Here and not under `except Cancelled`: the writer could run before the caller does.
        self.abandon()

    async def watch(self, key: Hashable = None) -> None:
        """Wait for its next step, or a verdict on this key. Cancelling this leaves it alone."""
        if self._watchers is None:
            self._watchers = {}
        await self._watchers.setdefault(key, WaitList()).wait()

    def require_own_thread(self) -> None:
        if (queue := self._queue) is not None:
            queue.thread_guard.require()

    def _wake_watchers(self) -> None:
        watchers, self._watchers = self._watchers or {}, None
        for each in watchers.values():
            each.wake_all()


class Control(Parcel):
    """A parcel of the protocol's own, which never competes with messages for room."""

    __slots__ = ()
    is_message = False
    fails_flush = False
    tells_outcome = False


class EmptyWrite(Control):
    """No bytes, for the sake of what the protocol adds to each write."""

    __slots__ = ()

    def __init__(self, urgent: bool) -> None:
        super().__init__((), 0, awaits_answer=False)
        self.urgent = urgent


async def wait_until_settled(parcels: Sequence[Parcel]) -> None:
    # The last first: answers mostly come in order, so that a waiter is mostly woken for one.
    for parcel in reversed(parcels):
        while not parcel.done:
            await parcel.watch()


# The caller's view of an outbound message.


class Ticket:
    """What became of an outbound message.

    It stays readable after a cancellation, and after the client has closed.
    """

    # It shows the messages under one key in one parcel, which share its fate unless refused by key.
    __slots__ = ("_key", "_parcel")

    def __init__(self, parcel: Parcel, key: Hashable = None) -> None:
        # `_speedups.Frames` sets these fields itself.
        self._parcel = parcel
        self._key = key

    @property
    def outcome(self) -> Outcome:
        """How far the message is known to have got."""
        verdict = self._verdict()
        if verdict is None or verdict.outcome is None:
            return self._parcel.outcome
        return verdict.outcome

    @property
    def done(self) -> bool:
        """Whether the outcome is final."""
        return self._parcel.done or self._verdict() is not None

    @property
    def error(self) -> MoonlinkError | None:
        """Why the message got no further, if something went wrong."""
        return self._verdict() or self._parcel.error

    @property
    def local_write_complete(self) -> bool:
        """Whether the operating system took all of the message."""
        return self._parcel.written or self._verdict() is not None

    @property
    def broker_receipt(self) -> bool:
        """Whether the broker confirmed the message."""
        return self.outcome is Outcome.CONFIRMED

    async def wait(self) -> Outcome:
        """Wait until the outcome is final, and return it. This raises no error of the message's.

        Cancelling the wait does nothing to the message.
        """
        self._parcel.require_own_thread()
        if self.done:
            await trio.lowlevel.checkpoint()
        else:
            self._parcel.hurry()
        while not self.done:
            await self._parcel.watch(self._key)
        return self.outcome

    async def written(self) -> None:
        """Return once the operating system has taken the message, or raise `error`.

        Cancelling the wait does nothing to the message.
        """
        self._parcel.require_own_thread()
        await trio.lowlevel.checkpoint()
        while not (self.done or self.local_write_complete):
            await self._parcel.watch(self._key)
        if not self.local_write_complete:
            self._raise_error()

    async def confirmed(self) -> None:
        """Return once the broker has confirmed the message, or raise `error`.

        Cancelling the wait does nothing to the message.
        """
        if not self._parcel.awaits_answer:
            raise ValueError("this message asked for no receipt, so nothing will confirm it")
        await self.wait()
        self._raise_error()

    def _verdict(self) -> MoonlinkError | None:
        """Return its own failure, where that is not the parcel's."""
        verdicts = self._parcel.verdicts
        return None if verdicts is None else verdicts.get(self._key)

    def _raise_error(self) -> None:
        if (error := self.error) is not None:
            note_raised(self)
            # Many messages may share this error, and each raise would lengthen its traceback.
            raise told(error).with_traceback(None)

    def __repr__(self) -> str:
        return f"<Ticket {self.outcome.name}{'' if self.error is None else f': {self.error}'}>"
