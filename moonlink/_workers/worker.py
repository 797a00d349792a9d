"""The public worker, and the tasks that each of its calls of `serve` runs."""

import inspect
import math
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Literal, cast, overload

import trio

from .._common.blocks import async_block
from .._common.errors import ClientClosed, Disconnected, MoonlinkError
from .._common.options import require_count, require_instance, require_seconds
from .._engine.drain import Work, enclosing_work
from .._engine.reports import logger
from .._engine.tasks import WaitList, open_bare_nursery
from .batches import Batches, BatchFeeder
from .dead_letters import DeadLetter, DeadLetters
from .handlers import EarlyStop, HandlerPool, require_async
from .jobs import Activity, JobChannel, Jobs, JobSource, MessageT, Options
from .policy import Policy
from .records import Memory


class WorkerRun(Generic[MessageT]):
    """Starts and stops the tasks that take a source's jobs, for one call of `Worker.serve`.

    With ``key`` there is one run for each time that the worker has the source to itself.
    """

    def __init__(
        self, options: Options, activity: Activity, memory: Memory, jobs: Jobs[MessageT]
    ) -> None:
        self.finished = trio.Event()
        self._options = options
        self._activity = activity
        self._jobs = jobs
        self._policy = Policy(options, activity, memory, jobs, self.stop, self._begin_again)
        self._entry = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self._work: Work | None = None
        self._batches: Batches[MessageT] | None = None
        self._channels: set[JobChannel[MessageT]] = set()
        self._fewer_channels = WaitList()
        self._failure: Exception | None = None
        self._is_asked_to_stop = self._is_to_begin_again = False

    async def run(self, started: Callable[[], None]) -> bool:
        """Return whether another run is to follow."""
        jobs = self._jobs
        name = f"the worker of {jobs.channel.source.name!r}"
        with jobs.tracker.serving(name) as self._work, self._entry:
            async with jobs.exclusively(started), jobs.open(), open_bare_nursery() as nursery:
                self._nursery = nursery
                if self._options.batch is not None:
                    self._batches = Batches(
                        self._options, self._activity, jobs.reports, self._policy, nursery
                    )
                    self._policy.add_to_batch = self._batches.add
                nursery.start_soon(self._serve_source, nursery.cancel_scope)
                nursery.start_soon(jobs.read_waiting, self._serve)
                started()
        if self._failure is not None:
            raise self._failure
        if jobs.has_lost_lock:
            jobs.warn(
                f"{name} lost the lock that key= needs, so its jobs were cut short and will run "
                "again. The link was lost, or a handler kept the event loop from running"
            )
        return (self._is_to_begin_again or jobs.has_lost_lock) and not self._is_asked_to_stop

    def stop(self, failure: Exception | None = None) -> None:
        self._jobs.thread_guard.require()
        self._failure = self._failure or failure
        self._is_asked_to_stop = True
        if self._nursery is None:
            self._entry.cancel()
        else:
            self._jobs.channel.source.stop()

    def is_callers(self) -> bool:
        return self._work in enclosing_work()

    def _begin_again(self) -> None:
        self._is_to_begin_again = True
        self._jobs.channel.source.stop()

    async def _serve_source(self, everything: trio.CancelScope) -> None:
        await self._serve(self._jobs.channel)
        while self._channels:
            await self._fewer_channels.wait()
        everything.cancel()

    async def _serve(self, channel: JobChannel[MessageT]) -> None:
        """Return once a channel has ended, and all its jobs are let go."""
        self._channels.add(channel)
        try:
            async with open_bare_nursery() as nursery:
                await self._new_pool(channel).run(nursery)
        finally:
            self._channels.remove(channel)
            self._fewer_channels.wake_all()

    def _new_pool(
        self, channel: JobChannel[MessageT]
    ) -> HandlerPool[MessageT] | BatchFeeder[MessageT]:
        options, policy, jobs = self._options, self._policy, self._jobs
        is_source = channel is jobs.channel
        size = jobs.most_held_by_key if options.key and is_source else options.most_running
        on_stop = self._note_stopped if is_source else lambda: None
        on_end = self._note_end if is_source else partial(self._note_end_of_waiting, channel)
        if policy.stopped.is_set() or channel.source.is_stopped:
            channel.source.stop()
            on_stop()
        if self._batches is not None:
            return BatchFeeder(channel, policy, self._batches, size, on_stop, on_end)

        def handle(message: MessageT) -> Awaitable[None]:
            job = channel.take(message)
            return policy.see_through(
                job, policy.run if policy.admit(job, pool) else policy.prepare
            )

        pool = HandlerPool(
            channel.messages,
            channel.source,
            handle,
            size=size,
            name=options.handle,
            on_added_place=partial(policy.release_places, 1),
            on_stop=on_stop,
            on_end=on_end,
        )
        return pool

    def _note_stopped(self) -> None:
        self._policy.note_stopped()
        for channel in list(self._channels):
            channel.source.stop()

    def _note_end_of_waiting(
        self, channel: JobChannel[MessageT], error: MoonlinkError | None
    ) -> None:
        if error is not None:
            self._jobs.warn_of_unread_retries(error)
        channel.source.stop()

    def _note_end(self, error: MoonlinkError | None) -> None:
        # A link that is lost while it stops costs no more than one that is lost while it runs.
        is_expected = self._is_asked_to_stop or self._jobs.has_lost_lock
        if not (isinstance(error, Disconnected) and is_expected):
            self._failure = self._failure or error
        self._jobs.channel.source.stop()


# The public worker.


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerStatistics:
    """A worker's counters, over all its calls of `Worker.serve`.

    A job that is delivered again counts again.
    """

    running: int
    """Handlers that are running now."""
    waiting: int = 0
    """Jobs that have failed or been postponed in this worker, and whose next run is not yet due."""
    done: int
    """Jobs whose handler has returned, and whose outputs are confirmed."""
    retried: int
    """Failures after which the job was to run again."""
    postponed: int = 0
    """Runs that have raised `Later`."""
    dead: int
    """Jobs that were given up."""
    timed_out: int
    """Runs that passed ``timeout``. Each is also a failure."""


@dataclass(frozen=True, kw_only=True, slots=True)
class RunningJob(Generic[MessageT]):
    """A job whose handler is running. Made by `Worker.jobs`."""

    message: MessageT
    """What the handler was given."""
    attempt: int
    """1 for its first run, and one more for each run that has failed."""
    seconds: float
    """For how long this run has lasted."""


def _log_traceback(message: object, error: Exception) -> None:
    what = f"a batch of {len(message)}" if isinstance(message, list) else f"the job {message!r}"
    logger.error("%s failed", what, exc_info=error)


class Worker(Generic[MessageT]):
    """Runs a handler for each message of a source, and settles the message by what it does.

    A job leaves its source only when its handler has returned and what that sent is confirmed,
    when a whole copy is stored elsewhere, or when you have said to let it go. Making a worker does
    no I/O.

    Args:
        handle: An async function that takes the message.
        concurrency: How many jobs run at once, for each source.
        retry: The seconds to wait before each further run: ``[1, 10]`` is three runs in all. Left
            out, the delay grows from a second to ten minutes, for about a day. For a source that
            cannot keep a job, such as a Core NATS subscription, it is then ``[1, 10, 60]``.
        dead_letter: The subject or destination that gets a job which has failed for good. Left
            out, the worker makes a place of its own. `False` stores no dead letter, and gives the
            job up in the broker's own way, with ``term`` or ``nack``.
        timeout: The seconds after which a run is cancelled, and fails with `Timeout`.
        reject_on: Exception types that, like `Reject`, are not worth another run.
        on_error: A plain or async function that is given the message and the exception, for each
            failed run and whenever a copy could not be stored. By default the traceback is
            logged. If it raises, the worker stops and `serve` raises that. With ``batch`` it is
            given a list, as the handler is.
        key: A function from a message to its key. Jobs with one key run one at a time and in order,
            and of several workers on one source only one is active.
        batch: Give the handler a list of up to so many messages. ``concurrency`` then counts lists.
        linger: For how many seconds a batch may wait to be filled.
    """

    @overload
    def __init__(
        self,
        handle: Callable[[MessageT], Awaitable[object]],
        *,
        concurrency: int = 16,
        retry: Collection[float] | None = None,
        dead_letter: str | Literal[False] | None = None,
        timeout: float | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        on_error: Callable[[MessageT, Exception], object] | None = None,
        key: Callable[[MessageT], Hashable] | None = None,
        batch: None = None,
    ) -> None: ...

    @overload
    def __init__(
        self,
        handle: Callable[[list[MessageT]], Awaitable[object]],
        *,
        concurrency: int = 16,
        retry: Collection[float] | None = None,
        dead_letter: str | Literal[False] | None = None,
        timeout: float | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        on_error: Callable[[list[MessageT], Exception], object] | None = None,
        key: Callable[[MessageT], Hashable] | None = None,
        batch: int,
        linger: float = 1.0,
    ) -> None: ...

    def __init__(
        self,
        handle: Callable[[Any], Awaitable[object]],
        *,
        concurrency: int = 16,
        retry: Collection[float] | None = None,
        dead_letter: str | Literal[False] | None = None,
        timeout: float | None = None,
        reject_on: type[Exception] | Iterable[type[Exception]] = (),
        on_error: Callable[[Any, Exception], object] | None = None,
        key: Callable[[MessageT], Hashable] | None = None,
        batch: int | None = None,
        linger: float = 1.0,
    ) -> None:
        require_async("a worker's handler", handle)
        require_count("concurrency", concurrency)
        if dead_letter is not False:
            require_instance("dead_letter", dead_letter, str, optional=True)
        if timeout is not None:
            require_seconds("timeout", timeout)
        for name, function in ("on_error", on_error), ("key", key):
            if function is not None and not callable(function):
                raise ValueError(f"{name} must be a function, not {function!r}")
        if inspect.iscoroutinefunction(key):
            raise ValueError("key must be a plain function, and not an 'async def'")
        if batch is not None:
            require_count("batch", batch)
        if linger != 0:
            require_seconds("linger", linger)
        self._options = Options(
            handle=handle,
            concurrency=concurrency,
            retry=None if retry is None else _checked_delays(retry),
            dead_letter=dead_letter,
            timeout=timeout,
            reject_on=_checked_types(reject_on),
            on_error=on_error or _log_traceback,
            key=key,
            batch=batch,
            linger=linger,
        )
        self._activity = Activity()
        self._runs: list[WorkerRun[MessageT]] = []
        self._early_stop = EarlyStop()

    async def serve(
        self,
        source: JobSource[MessageT],
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Run the jobs of a JetStream consumer, or of a NATS or STOMP subscription.

        A subscription that has not been entered is entered here. ``nursery.start`` returns after
        that, or with ``key`` once the worker stands by. This returns after `stop`, or once the
        client drains or closes. If the source ends with an error, the running jobs finish, and then
        this raises it.

        Cancelling it cancels the running handlers. Their jobs go back to the broker, and keep all
        their retries.

        Raises:
            ValueError: The ``dead_letter`` is known not to keep what is sent to it, or the source
                cannot be served safely with these options.
        """
        has_started, memory = False, Memory()

        def started() -> None:
            nonlocal has_started
            if not has_started:
                has_started = True
                task_status.started()

        try:
            while await self._run(source, memory, started):
                pass
        except ClientClosed:
            if not has_started:
                raise
        started()  # It may have been stopped before it had its source.

    async def _run(
        self, source: JobSource[MessageT], memory: Memory, started: Callable[[], None]
    ) -> bool:
        run = WorkerRun(self._options, self._activity, memory, self._jobs_of(source))
        if self._early_stop.take():
            run.stop()
        self._runs.append(run)
        try:
            return await run.run(started)
        finally:
            self._runs.remove(run)
            run.finished.set()

    def _jobs_of(self, source: JobSource[MessageT]) -> Jobs[MessageT]:
        if not hasattr(source, "_jobs"):
            raise TypeError(
                "a worker takes a JetStream Consumer itself, or a NATS or STOMP subscription, "
                f"not {type(source).__name__}"
            )
        jobs = cast(Jobs[MessageT], source._jobs(self._options))  # noqa: SLF001
        jobs.thread_guard.require()
        self._activity.clock = jobs.thread_guard.now
        return jobs

    async def stop(self) -> None:
        """Start no other job, and wait until the running ones are finished.

        Messages that the broker cannot take back are run first. Called from a handler it does not
        wait. Cancelling it stops only the waiting. If the worker has never served, the first
        `serve` returns at once.
        """
        if not self._runs:
            await self._early_stop.note()
        runs = list(self._runs)
        for run in runs:
            run.stop()
        await trio.lowlevel.checkpoint()
        if not any(run.is_callers() for run in runs):
            for run in runs:
                await run.finished.wait()

    @async_block
    async def dead_letters(
        self, source: JobSource[MessageT]
    ) -> AsyncIterator[AsyncIterator[DeadLetter[MessageT]]]:
        """List the dead letters that a source has now: ``async with`` this, and ``async for``.

        ``source`` is what `serve` takes, and no job is taken from it. The worker need not be
        serving. The letters come from the worker's own place, and from its ``dead_letter``. Looking
        at them, and cancelling that, removes none.

        Raises:
            ValueError: The place cannot be listed, or not without harm.
        """
        jobs = self._jobs_of(source)
        async with jobs.dead_letters() as stored:
            letters = DeadLetters(stored, self._options, self._activity, jobs.reports)
            try:
                yield letters
            finally:
                letters.is_open = False

    def jobs(self) -> list[RunningJob[MessageT]]:
        """Return the jobs that are running now, the longest-running first."""
        now = self._activity.clock()
        return [
            RunningJob(message=message, attempt=failed + 1, seconds=now - began_at)
            for messages, failures, began_at in list(self._activity.calls.values())
            for message, failed in zip(messages, failures, strict=True)
        ]

    def statistics(self) -> WorkerStatistics:
        """Return the worker's counters as they are now."""
        activity = self._activity
        return WorkerStatistics(
            running=len(activity.calls),
            waiting=activity.count_waiting(),
            done=activity.done,
            retried=activity.retried,
            postponed=activity.postponed,
            dead=activity.dead,
            timed_out=activity.timed_out,
        )

    def __repr__(self) -> str:
        return f"<Worker, {len(self._activity.calls)} running>"


def _checked_delays(retry: Collection[float]) -> tuple[float, ...]:
    # An endless iterator must be refused, and not collected.
    delays = tuple(retry) if isinstance(retry, Collection) and not isinstance(retry, str) else None
    if delays is None or not all(
        isinstance(each, int | float) and not isinstance(each, bool) and 0 <= each < math.inf
        for each in delays
    ):
        raise ValueError(f"retry must be a list of seconds, such as [1, 10], not {retry!r}")
    return delays


def _checked_types(
    given: type[Exception] | Iterable[type[Exception]],
) -> tuple[type[Exception], ...]:
    kinds = tuple(given) if isinstance(given, Iterable) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise ValueError(f"reject_on must be exception types, not {given!r}")
    return kinds
