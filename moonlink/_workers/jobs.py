"""A worker's options, and what it asks of a source. Each protocol answers in its own ``jobs.py``.

A protocol says only how a job is kept alive, finished, set aside and stored. When each of those
happens is decided in ``policy.py``. The defaults here are for a broker that keeps nothing.
"""

import heapq
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import trio

from .._common.content import Headers
from .._common.errors import ClientClosed, Disconnected, MoonlinkError
from .._common.events import State
from .._engine.connection import Connection
from .._engine.drain import Drainable
from .._engine.lifecycle import STATES
from .records import Record

# What a `Worker` was given, and what all its calls of `serve` share.


_ABOUT_A_DAY = (*(2**step for step in range(10)), *[600] * 162)
_JITTER = 0.25
"""Each of those delays is shortened at random, by up to this share."""
_IN_MEMORY = (1, 10, 60)
_MOST_WAITING_COUNTED = 1_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    handle: Callable[[Any], Awaitable[object]]
    concurrency: int
    retry: tuple[float, ...] | None
    dead_letter: str | Literal[False] | None
    """A place that the user named, the broker's own way of giving up, or the worker's own place."""
    timeout: float | None
    reject_on: tuple[type[Exception], ...]
    on_error: Callable[[Any, Exception], object]
    key: Callable[[Any], Hashable] | None
    batch: int | None
    linger: float

    @property
    def most_running(self) -> int:
        """How many jobs of one source its handlers may have at once."""
        return self.concurrency * (self.batch or 1)

    def argument(self, messages: Sequence[Any]) -> object:
        """Return what the handler and ``on_error`` are given for these."""
        return messages[0] if self.batch is None else list(messages)

    def delay_after(self, failures: int, *, redelivers: bool, jitter: float) -> float | None:
        """Return the seconds until the next run, or `None` if there is to be none."""
        delays: Sequence[float] | None = self.retry
        if delays is None:
            delays = _ABOUT_A_DAY if redelivers else _IN_MEMORY
        if failures > len(delays):
            return None
        return delays[failures - 1] * (1 - _JITTER * jitter if delays is _ABOUT_A_DAY else 1)


@dataclass(slots=True)
class Activity:
    done: int = 0
    retried: int = 0
    postponed: int = 0
    dead: int = 0
    timed_out: int = 0
    paused_until: float = 0.0
    calls: dict[object, tuple[Sequence[Any], Sequence[int], float]] = field(default_factory=dict)
    """Each running handler's messages, how often each has failed, and when it began."""
    clock: Callable[[], float] = float
    """That of the latest `serve`, which can be read from any thread."""
    _due: list[float] = field(default_factory=list)  # A heap.

    def note_waiting(self, seconds: float) -> None:
        now = trio.current_time()
        while self._due and self._due[0] <= now:
            heapq.heappop(self._due)
        if len(self._due) < _MOST_WAITING_COUNTED:
            heapq.heappush(self._due, now + seconds)

    def count_waiting(self) -> int:
        now = self.clock() + 0.001  # A stored time is rounded to that.
        return sum(due > now for due in list(self._due))


# Jobs, and their sources.


class _Message(Protocol):
    @property
    def size(self) -> int: ...


MessageT = TypeVar("MessageT", bound=_Message)
_SuppliedT = TypeVar("_SuppliedT", covariant=True)

_ENDINGS = (State.DRAINING, State.CLOSED)
_CLEAN_RECORD = Record()


class Holder(Protocol):
    """Whoever has taken a job from its channel, and limits how many it takes."""

    def extra_place(self, size: int) -> AbstractContextManager[object]:
        """Take another job while one of this size only waits."""

    def note_let_go(self) -> None: ...


class Job(ABC, Generic[MessageT]):
    """One delivery of a job, which the worker holds until one of these calls lets go of it.

    The calls that store something raise `MoonlinkError` or `ValueError` if they cannot, and the
    worker then still holds the job.
    """

    holder: Holder
    position = 0
    """Its place in the source's order, where deliveries may come in another."""
    is_after_gap = False
    """With ``key``: whether jobs that are ahead of it may not have reached the worker yet."""
    must_move = False
    """Whether a crash under this delivery would lose the job, or go uncounted."""
    wakes_at = 0.0
    """Until when, by `records.now`, it is to be held before anything is decided."""
    held_until = math.inf
    """Until when, by trio's clock, the broker lets it go unsettled."""
    key_error: Exception | None = None
    is_replaced = False
    """Whether a copy has taken its place, so that it needs only an ack if it comes again."""
    known_until = math.inf
    """Until when, once it has been let go, a repeat with its id is taken to be this job."""

    def __init__(self, message: MessageT, is_copy: bool = False, id: str = "") -> None:
        self.message = message
        """What the handler is given."""
        self.is_copy = is_copy
        """Whether it has come back from where it was set aside."""
        self.id = id
        """The same for every delivery and copy of one job."""
        self.record = _CLEAN_RECORD
        self.is_duplicate = False
        """Whether it is held already, and whatever settles that delivery settles this one."""
        self.is_repeat = False
        """Whether it may have a past. If not, running it needs nothing to be read or written."""
        self.is_finished = False

    @property
    @abstractmethod
    def origin(self) -> str:
        """The subject or destination that it was sent to."""

    @property
    def is_open(self) -> bool:
        """Whether it is still the worker's to settle."""
        return True

    @property
    def is_settled(self) -> bool:
        """Whether the handler has acknowledged or terminated it."""
        return False

    @property
    def is_near_delivery_limit(self) -> bool:
        """Whether its source will drop it after a few more returns."""
        return False

    async def wait_for_earlier_jobs(self) -> None:
        """Return once the worker has every unfinished job that is ahead of it."""

    async def recall(self) -> None:
        """Read a repeat's record, and give `message` the form that it was first sent in."""

    async def save(self, record: Record) -> None:
        """Write down a record, where that can be done while the job is held. It never raises."""

    async def set_aside(self) -> bool:
        """Let go of it once a copy, which it may itself be, waits. Return false if it stays."""
        return False

    def postpone(self, delay: float) -> bool:
        """Let go of it, for its source to deliver it again later. Return false if that cannot."""
        return False

    async def expiry(self) -> float:
        """Return when, by `records.now`, its source will remove it."""
        return math.inf

    @abstractmethod
    async def store_dead_letter(self) -> str | None:
        """Return where its dead letter is now kept. `None` is nowhere. `finish` follows."""

    async def discard(self) -> bool:
        """Give it up in the broker's own way. Return false if that must wait for a redelivery."""
        return True

    def finish_nowait(self) -> bool:
        """Acknowledge it, or return false if that needs `finish`. It may come again even so."""
        return False

    async def finish(self) -> bool:
        """Acknowledge it, also under cancellation. Return whether it may come again even so.

        With ``key``, it can no longer come after the next job once this has returned.
        """
        return False

    async def put_back(self) -> None:
        """Let go of it unfinished, also under cancellation."""


@dataclass(frozen=True, slots=True)
class JobChannel(Generic[MessageT]):
    """One way by which jobs arrive: from the source, or back from where they have waited."""

    messages: trio.abc.ReceiveChannel[MessageT]
    source: Drainable
    take: Callable[[MessageT], Job[MessageT]]
    """Make a job of a message, and keep it alive."""


@dataclass(frozen=True, slots=True)
class StoredLetter(Generic[MessageT]):
    headers: Headers
    """The dead letter's own."""
    message: MessageT
    """The job, as its handler saw it."""
    require_there: Callable[[], Awaitable[None]]
    """Raise if it is gone, or if this listing can no longer delete it."""
    delete: Callable[[], Awaitable[None]]


class Jobs(ABC, Generic[MessageT]):
    """One source, for one call of `Worker.serve`."""

    channel: JobChannel[MessageT]
    redelivers: bool
    """Whether the broker keeps a job that is left unsettled, and delivers it again."""
    waits_hold_up_others = True
    """Whether a job that waits in the worker has to keep its place among those that may run."""
    most_held_by_key = 1000
    """With ``key``: how many jobs the worker holds, of which most may be waiting for their turn."""

    def __init__(self, connection: Connection[Any]) -> None:
        self.thread_guard = connection.thread_guard
        self.reports = connection.reports
        self.tracker = connection.tracker
        self.max_attempts = math.inf
        """The source's own limit on the failed runs of a job."""
        self._lifecycle = connection.lifecycle

    @property
    def is_closed(self) -> bool:
        return STATES[self._lifecycle.phase] is State.CLOSED

    @property
    def has_lost_lock(self) -> bool:
        return False

    def exclusively(self, on_standby: Callable[[], None]) -> AbstractAsyncContextManager[object]:
        """With ``key``: wait until no other worker serves the source, and keep it so.

        If that can no longer be vouched for, the block is cancelled and `has_lost_lock` is true.
        """
        return nullcontext()

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[object]:
        """Check the place for dead letters, enter the source, and run what keeps jobs alive."""

    async def read_waiting(self, serve: Callable[[JobChannel[MessageT]], Awaitable[None]]) -> None:
        """Have each channel served by which jobs that were set aside come back, until cancelled."""

    @abstractmethod
    def dead_letters(self) -> AbstractAsyncContextManager[AsyncIterator[StoredLetter[MessageT]]]:
        """List this source's, without removing any. It needs no `open`."""

    async def wait_until_out_of_reach(self) -> None:
        """Return once the jobs that are held now can no longer be seen through."""
        await self._lifecycle.wait_for(lambda phase: STATES[phase] is State.CLOSED)

    async def stand_by(self, seconds: float) -> None:
        """Sleep, and then wait for a link. Raise if the client closes or drains meanwhile."""
        with trio.move_on_after(seconds):
            await self._lifecycle.wait_for(lambda phase: STATES[phase] in _ENDINGS)
        await self._lifecycle.wait_for(lambda phase: STATES[phase] is not State.RECONNECTING)
        self._lifecycle.raise_if_ending()
        if self._lifecycle.state is State.DRAINING:
            raise ClientClosed("the client is draining")

    def warn(self, text: str) -> None:
        self.reports.log("Worker", logging.WARNING, text)

    def warn_of_unread_retries(self, error: MoonlinkError) -> None:
        """The worker goes on with new jobs, and looks for the waiting ones again later."""
        if not isinstance(error, Disconnected | ClientClosed):
            self.warn(f"the jobs that wait for a retry cannot be read just now: {error}")


class _Channel(Protocol[_SuppliedT]):
    @property
    def messages(self) -> trio.abc.ReceiveChannel[_SuppliedT]: ...


class _Supply(Protocol[_SuppliedT]):
    """The covariant part of `Jobs`, so that a handler for several kinds fits a source of one."""

    @property
    def channel(self) -> _Channel[_SuppliedT]: ...


class JobSource(Protocol[_SuppliedT]):
    """What a `Worker` can serve: a JetStream consumer, or a NATS or STOMP subscription."""

    def _jobs(self, options: Options) -> _Supply[_SuppliedT]: ...
