"""What a drain stops, and what it waits for.

Two things are `Work`, and hold a drain for as long as they last: an ``async for`` over a source,
and a call of ``serve``. If a loop's own task holds the source's block, the drain also waits for
that block, since the loop may have started a task for each message. What is only perhaps work
holds it for at most ``close_timeout``: a message that is unread or unanswered, and a task that has
called ``receive`` and has not seen the end.

Context variables say which work and which blocks a caller is inside. A drain spares the sources
that work has opened, and does not wait for the work that has called it.
"""

from __future__ import annotations

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, Protocol, TypeVar

import trio
from trio.lowlevel import Task, current_task

from .._common.errors import ClientClosed, MoonlinkError, Outcome, restate
from .._common.events import State
from .handler import running_handler
from .lifecycle import Lifecycle, Phase
from .reports import logger

_T = TypeVar("_T")

_SECONDS_BEFORE_LOGGING = 5.0
_MOST_NAMES_LOGGED = 10
_MOST_RECEIVERS = 64

_enclosing_work: ContextVar[tuple[Work, ...]] = ContextVar("moonlink.work", default=())
_latest_blocks: ContextVar[tuple[tuple[Task, int], ...]] = ContextVar("moonlink.blocks", default=())
"""For each task that this context comes from, the number of the last block that it had entered."""
_block_numbers = itertools.count()

DRAIN_VARIABLES = (_enclosing_work, _latest_blocks)
"""What one handler leaves in these does not mislead the next."""


class Work:
    """A loop over a source, or with none a call of ``serve``. The calling task is now inside it."""

    __slots__ = ("handler", "is_over", "saw_end", "source", "task")

    def __init__(self, source: Drainable | None) -> None:
        self.source = source
        self.task = current_task()
        self.handler = running_handler.get()
        self.is_over = self.saw_end = False
        _enclosing_work.set((*(work for work in enclosing_work() if not work.is_over), self))


def enclosing_work() -> tuple[Work, ...]:
    """Return the work that the caller is, or was started by."""
    found, handler = _enclosing_work.get(), running_handler.get()
    if handler is not None and not handler.messages:  # This task has outlived its handler.
        return tuple(work for work in found if work.handler is handler)
    return tuple(work for work in found if not (work.is_over and work.task is current_task()))


class Loop(AsyncIterator[_T]):
    """The iterator of one ``async for``. Python drops it when the loop is left, by any way."""

    __slots__ = ("_source", "_step", "_work")

    def __init__(self, source: Drainable, step: Callable[[], Awaitable[_T]]) -> None:
        self._source, self._step, self._work = source, step, Work(source)
        source.loops[self._work] = None

    def __anext__(self) -> Awaitable[_T]:
        return self._step()  # No coroutine, whose frame a traceback could keep, and this with it.

    def __del__(self) -> None:
        with suppress(AttributeError):  # It was made outside trio, which has raised already.
            self._source.end_loop(self._work)


class Pool(Protocol):
    """The tasks of a worker or service that read one source."""

    @property
    def free_places(self) -> int:
        """How many more messages they could begin now."""

    def add_place(self) -> None:
        """Go beyond the limit, because every task waits for the drain."""

    def note_stopped(self) -> None:
        """Their source takes on nothing new."""


class Drainable(ABC):
    """A source of messages: a subscription, or a JetStream reader."""

    __slots__ = (
        "awaits_exit",
        "block_number",
        "ends_by_itself",
        "entered_by",
        "grace_until",
        "has_left",
        "is_stopped",
        "loops",
        "name",
        "opened_by",
        "pool",
        "receivers",
        "tracker",
        "unanswered",
    )

    def __init__(self, tracker: DrainTracker, name: str) -> None:
        self.tracker = tracker
        self.name = name
        self.ends_by_itself = False
        """Whether it brings the answers to one call, or a set number of messages."""
        self.is_stopped = self.has_left = False
        self.pool: Pool | None = None
        # Dicts serve as sets here, since an empty one takes less than a third of the memory.
        self.loops: dict[Work, None] = {}
        self.receivers: dict[Task | None, None] = {}
        """The tasks that have received and have not seen the end. `None` stands for many more."""
        self.unanswered = 0
        """How many messages it has handed out that still await a reply or an acknowledgement."""
        self.grace_until = -math.inf
        """When what is only perhaps work ceases to hold a drain."""
        self.opened_by: tuple[Work, ...] = ()
        self.entered_by: Task | None = None
        self.block_number = 0
        self.awaits_exit = False
        """Whether a stop has ended a loop of the task that entered it, which is still inside."""

    @abstractmethod
    def stop_taking(self) -> None:
        """Take on nothing new. This is called once."""

    @abstractmethod
    def is_arriving(self) -> bool:
        """Whether the backlog may still change by itself."""

    @abstractmethod
    def backlog(self) -> int:
        """Count the messages that still have to be read."""

    @abstractmethod
    def take_batch(self, most: int) -> list[Any]:
        """Take up to so many of those, for a task that is reading it."""

    def failure(self) -> MoonlinkError | None:
        """Return the error that has cut it short, if one has."""
        return None

    async def hand_back(self) -> None:  # noqa: B027
        """Return to the broker what nobody has begun, if `stop_taking` could not."""

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self.extend_grace()
            self.stop_taking()
            if self.pool is not None:
                self.pool.note_stopped()
            self.note_progress()

    def extend_grace(self) -> None:
        self.grace_until = trio.current_time() + self.tracker.close_timeout

    def assign(self, pool: Pool | None) -> None:
        self.pool = pool
        self.note_progress()

    def note_receiver(self) -> None:
        """The calling task has taken a message with ``receive``."""
        if self.pool is None:
            self.receivers[current_task() if len(self.receivers) < _MOST_RECEIVERS else None] = None

    def note_answered(self) -> None:
        if self.unanswered:
            self.unanswered -= 1
        if self.is_stopped and not self.unanswered:
            self.note_progress()

    def note_end_seen(self) -> None:
        task = current_task()
        for loop in self._forget(task):
            loop.saw_end = True
            self.awaits_exit |= self.is_stopped and not self.has_left and task is self.entered_by
        self.note_progress()

    def note_left(self) -> None:
        """The calling task has closed it. Other tasks' loops may still be in a step."""
        self.is_stopped = self.has_left = True
        self.awaits_exit, self.opened_by = False, ()
        self._forget(current_task())
        if self.pool is not None:
            self.pool.note_stopped()
        self.note_progress()

    def end_loop(self, loop: Work) -> None:
        """The garbage collector may call this, in any thread."""
        if not loop.is_over:
            loop.is_over = True
            self.loops.pop(loop, None)
            self.receivers.pop(loop.task, None)
            self.tracker.call_soon(self.note_progress)

    def note_progress(self) -> None:
        self.tracker.note_progress(self)

    def _forget(self, task: Task) -> list[Work]:
        self.receivers.pop(task, None)
        loops = [loop for loop in list(self.loops) if loop.task is task]
        for loop in loops:
            loop.is_over = True
            self.loops.pop(loop, None)
        return loops


class _Drain:
    """One call of ``drain``, and where it was made."""

    def __init__(self, close_timeout: float, *, closes: bool) -> None:
        self.closes = closes
        self.task = current_task()
        self.work = enclosing_work()
        self.blocks = dict(_latest_blocks.get())
        self.began_at = self.excuses_at = trio.current_time()
        self.has_logged = False
        # Work that has started the calling task may be waiting for it, or may soon end without.
        if not any(work.task is self.task for work in self.work):
            self.excuses_at += close_timeout


class DrainTracker:
    """One client's sources and calls of ``serve``, and the drains that wait for them."""

    def __init__(self, lifecycle: Lifecycle) -> None:
        self.close_timeout = lifecycle.close_timeout
        self._lifecycle = lifecycle
        self._token: trio.lowlevel.TrioToken  # A client may be made before trio runs.
        self._sources: dict[Drainable, None] = {}
        self._serving: dict[Work, str] = {}
        self._drains: list[_Drain] = []
        self._progress = trio.Event()
        self._is_drained = False
        self._spares_answers_until = math.inf

    # What it is told.

    def enter(self, source: Drainable) -> None:
        """Track a source whose block the calling task is entering."""
        task = current_task()
        self._token = trio.lowlevel.current_trio_token()
        source.entered_by, source.block_number = block = task, next(_block_numbers)
        _latest_blocks.set((*(each for each in _latest_blocks.get() if each[0] is not task), block))
        source.opened_by = enclosing_work()
        self._sources[source] = None
        self._progress.set()

    def ignore(self, source: Drainable) -> None:
        """Have drains neither stop nor wait for a source that serves work, and brings none."""
        self._sources.pop(source, None)
        self._progress.set()

    @contextmanager
    def serving(self, name: str) -> Iterator[Work]:
        """Have drains wait for the block. They stop each source that has a pool."""
        if self._lifecycle.phase is Phase.DRAINING:
            raise _refusal()
        self._serving[work := Work(None)] = name
        try:
            yield work
        finally:
            work.is_over = True
            del self._serving[work]
            self._progress.set()

    def note_progress(self, source: Drainable | None = None) -> None:
        if source is not None and source.has_left and not source.loops:
            may_be_work = source.unanswered or source.receivers
            if not (may_be_work and self._lifecycle.phase is Phase.DRAINING):
                self._sources.pop(source, None)
        self._progress.set()

    def call_soon(self, function: Callable[[], None]) -> None:
        with suppress(trio.RunFinishedError):
            self._token.run_sync_soon(function, idempotent=True)

    # What it is asked.

    def backlog(self) -> int:
        return sum(source.backlog() for source in list(self._sources))

    def refuse_if_drained(self) -> None:
        """Raise in place of a request, once a drain waits for no more work."""
        if self._is_drained and self._lifecycle.phase is Phase.DRAINING:
            raise _refusal()

    def refuse_if_draining(self, source: Drainable) -> None:
        """Raise in place of opening a source that would bring new work."""
        self.refuse_if_drained()
        is_draining = self._lifecycle.phase is Phase.DRAINING
        if is_draining and self._spared_until(source, enclosing_work()) <= trio.current_time():
            raise _refusal()

    # Drains.

    async def drain_one(self, source: Drainable) -> None:
        """Stop a source, and wait until all that it took on is finished or left to the caller."""
        with self._draining(closes=False) as drain:
            source.stop()
            await trio.lowlevel.checkpoint()
            while source.failure() is None and self._lifecycle.state is not State.CLOSED:
                self._renew_event()
                if not await self._wait(drain, list(self._holds(source, self._drains))):
                    break
        if (failure := source.failure()) is not None:
            raise restate(failure)

    async def drain_all(self) -> None:
        """Stop every source, and wait until all work is finished or the client has closed."""
        with self._draining(closes=True) as drain:
            self._spares_answers_until = drain.began_at + self.close_timeout
            while self._lifecycle.state is not State.CLOSED:
                progress = self._renew_event()
                holds = self._stop_all_but_the_spared()
                await trio.lowlevel.checkpoint()
                for source in [each for each in self._sources if each.is_stopped]:
                    if source.is_arriving():
                        await source.hand_back()
                if progress.is_set():
                    continue
                drains = self._closing()
                for source in list(self._sources):
                    self._require_reader(source, drain)
                    holds += self._holds(source, drains)
                holds += [(name, _until(work, drains)) for work, name in self._serving.items()]
                if await self._wait(drain, holds):
                    continue
                if all(source.is_stopped for source in self._sources):
                    self._is_drained = True
                    if unread := self.backlog():
                        logger.warning("a drain is closing with %d message(s) unread", unread)
                    return

    @contextmanager
    def _draining(self, *, closes: bool) -> Iterator[_Drain]:
        self._drains.append(drain := _Drain(self.close_timeout, closes=closes))
        self._progress.set()
        try:
            yield drain
        finally:
            self._drains.remove(drain)

    def _closing(self) -> list[_Drain]:
        return [drain for drain in self._drains if drain.closes]

    def _renew_event(self) -> trio.Event:
        if self._progress.is_set():
            self._progress = trio.Event()
        return self._progress

    def _stop_all_but_the_spared(self) -> list[tuple[str, float]]:
        """Return those that are spared, each with the time when that runs out."""
        spared = []
        for source in [each for each in self._sources if not each.is_stopped]:
            until = self._spared_until(source, source.opened_by)
            if source.pool is not None or until <= trio.current_time():
                source.stop()
            else:
                spared.append((f"the end of {source.name!r}", until))
        return spared

    def _spared_until(self, source: Drainable, opened_by: tuple[Work, ...]) -> float:
        times = [self._spares_until(work, source) for work in opened_by]
        if source.ends_by_itself and source.is_arriving():
            times.append(self._spares_answers_until)  # Whoever opened it is perhaps at work.
        return max(times, default=-math.inf)

    def _spares_until(self, work: Work, opened: Drainable) -> float:
        if not work.is_over or (source := work.source) is None or not work.saw_end:
            return _until(work, self._closing())
        # The loop has ended, but the tasks that it started may not have.
        if opened.ends_by_itself and _waits_for_exit(source, self._closing()):
            return math.inf
        return source.grace_until if source.unanswered else -math.inf

    def _holds(self, source: Drainable, drains: list[_Drain]) -> Iterator[tuple[str, float]]:
        """Yield each thing about a source that may hold a drain, and until when."""
        if not source.is_stopped:
            return
        name, grace_until = repr(source.name), source.grace_until
        if source.is_arriving():
            yield f"the broker to end {name}", math.inf
        for loop in list(source.loops):
            yield f"task {loop.task.name}, which is reading {name}", _until(loop, drains)
        if _waits_for_exit(source, drains):
            yield f"the block of {name} to be left", math.inf
        if source.backlog() and not _is_left_to(source, drains):
            yield f"a reader of {name}", grace_until if source.pool is None else math.inf
        if source.unanswered:
            yield f"the answers to {source.unanswered} message(s) from {name}", grace_until
        if set(source.receivers).difference(drain.task for drain in drains):
            yield f"a task that has received from {name}", grace_until

    def _require_reader(self, source: Drainable, drain: _Drain) -> None:
        """See that a backlog is not left to tasks that wait for the drain."""
        drains = self._closing()
        if source.is_arriving() or not source.backlog():
            return
        if source.pool is not None:
            is_stuck = all(_until(each, drains) <= trio.current_time() for each in source.loops)
            if is_stuck and not source.pool.free_places:
                source.pool.add_place()
        elif _is_left_to(source, drains) and drain.task in _readers(source):
            raise RuntimeError(
                f"drain() would wait for ever for its own task to read the rest of "
                f"{source.name!r}: read that first, or drain from another task"
            )

    async def _wait(self, drain: _Drain, holds: list[tuple[str, float]]) -> bool:
        """Wait for a change and return true, or return false if there is nothing to wait for."""
        now, log_at = trio.current_time(), drain.began_at + _SECONDS_BEFORE_LOGGING
        if not (holds := [hold for hold in holds if hold[1] > now]):
            return False
        if now >= log_at and not drain.has_logged:
            drain.has_logged = True
            names = list(dict.fromkeys(name for name, _ in holds))[:_MOST_NAMES_LOGGED]
            logger.warning("a drain is still waiting for %s", "; ".join(names))
        deadline = min(until for _, until in holds)
        with trio.move_on_at(deadline if drain.has_logged else min(deadline, log_at)):
            await self._progress.wait()
        return True


def _until(work: Work, drains: list[_Drain]) -> float:
    """Return when it ceases to hold these drains, if it does not end first."""
    if work.is_over:
        return -math.inf
    return min((drain.excuses_at for drain in drains if work in drain.work), default=math.inf)


def _waits_for_exit(source: Drainable, drains: list[_Drain]) -> bool:
    task, number = source.entered_by, source.block_number
    if task is None or not source.awaits_exit:
        return False
    return all(drain.blocks.get(task, -1) < number for drain in drains)


def _readers(source: Drainable) -> set[Task | None]:
    return {*source.receivers, *(loop.task for loop in list(source.loops))}


def _is_left_to(source: Drainable, drains: list[_Drain]) -> bool:
    """Whether only the tasks that are draining have been reading it."""
    readers = _readers(source)
    return source.pool is None and bool(readers) and readers <= {drain.task for drain in drains}


def _refusal() -> ClientClosed:
    return ClientClosed("the client is draining, and takes no new work", outcome=Outcome.NOT_SENT)
