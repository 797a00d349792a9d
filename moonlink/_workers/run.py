"""One call of `Worker.serve`: what becomes of each job, from its delivery until it is let go.

The rule is that a job leaves its source only when its handler has returned and its outputs are
confirmed, when a whole copy is kept elsewhere, or when the user has said to let it go. Whenever
something cannot be stored, the job stays where it is and ``on_error`` is told.

A process that dies writes nothing down, so a run is counted as a crash before it begins, and the
count is cleared when it ends. That is done only for repeats: a first delivery costs nothing.
"""

import math
import random
import traceback
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic

import trio

from .._common.content import printable
from .._common.errors import Disconnected, MoonlinkError, Reject, Timeout
from .._engine.background import background_task, open_bare_nursery
from .._engine.drain import Work, enclosing_work
from .._engine.handler import RunningHandler, running_handler
from .._engine.waiting import WaitList
from .handlers import rejection, run_handler, tell
from .jobs import DeadLetter, Job, JobChannel, Jobs, MessageT
from .pool import HandlerLimiter, HandlerPool
from .records import CRASHES_TO_RUN_ALONE, Record, now

_ABOUT_A_DAY = (*(2**step for step in range(10)), *[600] * 162)
_JITTER = 0.75
"""Each of those delays is shortened at random, down to this share."""
_IN_MEMORY = (1, 10, 60)

_CRASHES_TO_GIVE_UP = CRASHES_TO_RUN_ALONE + 3

_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
"""The wait after something could not be stored or read."""
_PUT_BACK_SECONDS = 1.0
_SECONDS_BEFORE_EXPIRY = 1.0
_SECONDS_BETWEEN_COMPLAINTS = 60.0
_MAX_REASON_CHARACTERS = 1000
_FINISHED_KEPT = 4096
_RECORDS_KEPT = 100_000
_RECORD_LIFETIME = 86400.0


@dataclass(frozen=True, kw_only=True, slots=True)
class Policy(Generic[MessageT]):
    handle: Callable[[MessageT], Awaitable[object]]
    concurrency: int
    retry: tuple[float, ...] | None
    dead_letter: DeadLetter
    timeout: float | None
    reject_on: tuple[type[Exception], ...]
    on_error: Callable[[MessageT, Exception], object]

    def delay_after(self, failures: int, *, redelivers: bool) -> float | None:
        """Return the seconds until the next run, or `None` if there is to be none."""
        delays: Sequence[float] | None = self.retry
        if delays is None:
            delays = _ABOUT_A_DAY if redelivers else _IN_MEMORY
        if failures > len(delays):
            return None
        return delays[failures - 1] * (random.uniform(_JITTER, 1) if delays is _ABOUT_A_DAY else 1)


@dataclass(slots=True)
class Counters:
    running: int = 0
    done: int = 0
    retried: int = 0
    dead: int = 0
    timed_out: int = 0


class _Refused(MoonlinkError):
    """What a run has failed with whose handler called ``nak`` or ``nack``."""

    def __init__(self, delay: float | None) -> None:
        super().__init__("the handler asked for the job to be delivered again")
        self.delay = delay


class WorkerRun(Generic[MessageT]):
    def __init__(self, policy: Policy[MessageT], jobs: Jobs[MessageT], counters: Counters) -> None:
        self.finished = trio.Event()
        self._policy = policy
        self._jobs = jobs
        self._counters = counters
        self._limiter = HandlerLimiter(policy.concurrency)
        self._entry = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self._work: Work | None = None
        self._channels: dict[JobChannel[MessageT], HandlerPool[MessageT]] = {}
        self._stopped = trio.Event()
        self._failure: Exception | None = None
        self._is_asked_to_stop = False
        self._complained_at = -math.inf
        self._held: dict[str, Job[MessageT]] = {}
        self._let_go = WaitList()
        self._finished: OrderedDict[str, None] = OrderedDict()
        # Of the jobs that will come again, and whose records the broker may not have.
        self._records: OrderedDict[str, Record] = OrderedDict()

    # Starting and stopping.

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        jobs = self._jobs
        name = f"the worker of {jobs.channel.source.name!r}"
        with jobs.tracker.serving(name) as self._work, self._entry, jobs.reports.serving_a_worker():
            async with jobs.open(), open_bare_nursery() as self._nursery:
                self._nursery.start_soon(self._serve_source, self._nursery.cancel_scope)
                self._nursery.start_soon(jobs.read_waiting, self._serve)
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
        task_status.started()  # It may have been stopped before it had its source.
        if self._failure is not None:
            raise self._failure

    def stop(self, failure: Exception | None = None) -> None:
        self._jobs.home.require()
        self._failure = self._failure or failure
        self._is_asked_to_stop = True
        if self._nursery is None:
            self._entry.cancel()
        else:
            self._jobs.channel.source.stop()

    def is_callers(self) -> bool:
        return self._work in enclosing_work()

    async def _serve_source(self, everything: trio.CancelScope) -> None:
        await self._serve(self._jobs.channel)
        while self._channels:
            await self._let_go.wait()
        everything.cancel()

    async def _serve(self, channel: JobChannel[MessageT]) -> None:
        """Return once a channel has ended, and all its jobs are let go."""
        is_source = channel is self._jobs.channel
        pool = self._channels[channel] = HandlerPool(
            channel.messages,
            channel.source,
            partial(self._see_through, channel),
            size=self._policy.concurrency,
            name=self._policy.handle,
            on_added_place=partial(self._limiter.release, 1),
            on_stop=self._note_stopped if is_source else lambda: None,
            on_end=self._note_end if is_source else lambda _: channel.source.stop(),
        )
        if self._stopped.is_set() or channel.source.is_stopped:
            channel.source.stop()
            pool.note_stopped()
        try:
            async with open_bare_nursery() as nursery:
                await pool.run(nursery)
        finally:
            del self._channels[channel]
            self._let_go.wake_all()

    def _note_stopped(self) -> None:
        self._stopped.set()
        if self._jobs.redelivers:
            self._limiter.close()
        for channel in list(self._channels):
            channel.source.stop()

    def _note_end(self, error: MoonlinkError | None) -> None:
        # A link that is lost while it stops costs no more than one that is lost while it runs.
        is_harmless = isinstance(error, Disconnected) and self._is_asked_to_stop
        self._failure = self._failure or (None if is_harmless else error)
        self._jobs.channel.source.stop()

    # One job. Each step returns whether the worker still holds it.

    async def _see_through(self, channel: JobChannel[MessageT], message: MessageT) -> None:
        job = channel.take(message)
        try:
            while job.is_repeat and job.id in self._held:  # Never two copies side by side.
                await self._let_go.wait()
            self._held[job.id] = job
            if job.is_repeat:
                is_held = await self._resume(job, channel)
            else:
                self._finished.pop(job.id, None)
                is_held = True
            while is_held:
                if job.record.due and job.record.due > now():
                    is_held = await self._wait(job, channel)
                elif job.record.reason is not None:
                    is_held = await self._give_up(job)
                else:
                    is_held = await self._run(job, channel)
        except BaseException:
            await self._put_back(job)
            raise
        finally:
            if self._held.get(job.id) is job:
                del self._held[job.id]
                if self._let_go:
                    self._let_go.wake_all()

    async def _resume(self, job: Job[MessageT], channel: JobChannel[MessageT]) -> bool:
        """Find out how far a repeat has got."""
        try:
            await job.recall()
        except (MoonlinkError, ValueError) as error:
            error.add_note("A job that waits for its retry could not be read, and stays there.")
            await self._report(job, error)
            if not job.postpone(_LONGEST_PAUSE / 10):
                await self._hold(job, channel, math.inf)
            return False
        if job.id in self._finished:
            del self._finished[job.id]
            await self._finish(job)
            return False
        if (remembered := self._records.pop(job.id, None)) is not None:
            job.record = max(remembered, job.record, key=lambda record: record.failures)
        if job.wakes_at > now() and not await self._hold(job, channel, job.wakes_at):
            return False
        if job.record.crashes >= _CRASHES_TO_GIVE_UP and job.record.reason is None:
            alone = job.record.crashes - CRASHES_TO_RUN_ALONE
            reason = f"the job kills its process, which died {alone} times while running it alone"
            await self._report(job, MoonlinkError(reason))
            attempts = job.record.failures + job.record.crashes
            job.record = Record(failures=attempts, reason=reason)
        is_to_run = job.record.reason is None and job.record.due <= now()
        return not (job.must_move and is_to_run and await self._set_aside(job))

    async def _run(self, job: Job[MessageT], channel: JobChannel[MessageT]) -> bool:
        places = self._policy.concurrency if job.record.runs_alone else 1
        if not (self._limiter.acquire_nowait(places) or await self._limiter.acquire(places)):
            await self._put_back(job)
            return False
        try:
            if job.is_repeat:
                await job.save(replace(job.record, crashes=job.record.crashes + 1))
                if not job.is_open:
                    await self._put_back(job)
                    return False
            self._counters.running += 1
            try:
                await run_handler(self._call_handler, job.message, self._jobs.reports)
                failure = None
            except Exception as error:
                failure = error
            finally:
                self._counters.running -= 1
        finally:
            self._limiter.release(places)
        if failure is not None:
            return await self._fail(job, channel, failure)
        self._counters.done += 1
        await self._finish(job)
        return False

    async def _call_handler(self, message: MessageT) -> None:
        timeout, handler = self._policy.timeout, RunningHandler(self._jobs.reports, (message,))
        token = running_handler.set(handler)
        try:
            if timeout is None:
                await self._policy.handle(message)
            else:
                with trio.move_on_after(timeout) as scope:
                    await self._policy.handle(message)
                if scope.cancelled_caught:
                    self._counters.timed_out += 1
                    raise Timeout(f"the handler did not finish within timeout={timeout:g} s")
        finally:
            running_handler.reset(token)
            handler.messages = ()
        if handler.naks:
            raise _Refused(handler.naks[message])
        if handler.outputs:
            await handler.confirm_outputs()

    async def _fail(
        self, job: Job[MessageT], channel: JobChannel[MessageT], error: Exception
    ) -> bool:
        policy, failures = self._policy, job.record.failures + 1
        await self._report(job, error)
        # An error in the clean-up of a cancelled handler says nothing about the job.
        await trio.lowlevel.checkpoint_if_cancelled()
        if job.is_settled:
            await self._finish(job)
            return False
        refusal = rejection(error, policy.reject_on)
        delay = policy.delay_after(failures, redelivers=self._jobs.redelivers)
        if refusal is not None or delay is None or failures >= self._jobs.max_attempts:
            code = refusal.code if isinstance(refusal, Reject) else None
            job.record = Record(failures=failures, reason=_reason_of(refusal or error), code=code)
            return True
        if isinstance(error, _Refused) and error.delay is not None:
            delay = error.delay
        self._counters.retried += 1
        job.record = Record(failures=failures, due=now() + delay)
        return await self._wait(job, channel)

    async def _wait(self, job: Job[MessageT], channel: JobChannel[MessageT]) -> bool:
        """Have a job wait until it is due: set aside if possible, else on its source, else here."""
        record = job.record
        if record.reason is None and job.is_open:
            if await self._set_aside(job):
                return False
            if record.due >= await job.expiry() - _SECONDS_BEFORE_EXPIRY:
                reason = "the job would expire on its source before its next run"
                job.record = replace(record, due=0, reason=reason)
                return True
            await job.save(record)
        if self._has_room_to_remember() and job.postpone(record.due - now()):
            self._records[job.id] = record
            return False
        return await self._hold(job, channel, record.due)

    async def _set_aside(self, job: Job[MessageT]) -> bool:
        """Return whether that has let go of it."""
        try:
            return await job.set_aside()
        except (MoonlinkError, ValueError) as error:
            if trio.current_time() >= self._complained_at + _SECONDS_BETWEEN_COMPLAINTS:
                self._complained_at = trio.current_time()
                error.add_note("The job was not set aside, so it may hold up others as it waits.")
                await self._report(job, error)
            return False

    async def _hold(self, job: Job[MessageT], channel: JobChannel[MessageT], until: float) -> bool:
        jobs, pool = self._jobs, self._channels[channel]

        async def end_on_stop() -> None:
            await (self._stopped.wait if jobs.redelivers else trio.sleep_forever)()
            waiting.cancel()

        left = job.held_until - trio.current_time()
        seconds = until - now()
        with (
            trio.move_on_after(max(min(seconds, left), 0)) as waiting,
            nullcontext() if jobs.waits_hold_up_others else pool.extra_place(job.message.size),
        ):
            if job.is_open:
                async with background_task(end_on_stop, "moonlink.retry"):
                    await jobs.wait_until_out_of_reach()
        is_stopping = jobs.redelivers and self._stopped.is_set()
        if is_stopping or jobs.is_closed or not job.is_open or left < seconds:
            await self._put_back(job)
            return False
        if until >= job.record.due:  # Whatever a clock that was stepped may say.
            job.record = replace(job.record, due=0)
        return True

    async def _give_up(self, job: Job[MessageT]) -> bool:
        jobs, record = self._jobs, job.record
        if not job.is_open:
            await self._put_back(job)
            return False
        try:
            if self._policy.dead_letter is not False:
                telemetry = jobs.reports.telemetry
                with telemetry.storing(job.message) if telemetry else nullcontext():
                    place = await job.store_dead_letter()
                if place is not None:
                    jobs.warn(f"a job from {job.origin!r} is a dead letter in {place}")
            elif not await job.discard():
                self._remember(job)
                return False
        except (MoonlinkError, ValueError) as error:
            may_pass = isinstance(error, Disconnected | Timeout) and not self._stopped.is_set()
            fate = "stays on the broker" if jobs.redelivers else "may be lost"
            error.add_note(f"The dead letter was not stored, so the job {fate}.")
            await self._report(job, error)
            pause = min(_FIRST_PAUSE * 2 ** min(record.refusals, 10), _LONGEST_PAUSE)
            job.record = replace(record, due=now() + pause, refusals=record.refusals + 1)
            if jobs.redelivers or may_pass:
                return True
            await job.finish()
            return False
        self._counters.dead += 1
        await self._finish(job)
        return False

    async def _finish(self, job: Job[MessageT]) -> None:
        if await job.finish():
            self._finished[job.id] = None
            if len(self._finished) > _FINISHED_KEPT:
                self._finished.popitem(last=False)

    async def _put_back(self, job: Job[MessageT]) -> None:
        """Let go of a job so that this delivery counts neither as a failure nor as a crash."""
        if not self._jobs.redelivers:
            self._jobs.warn(f"a job from {job.origin!r} was cut short, and will not come again")
        else:
            self._remember(job)
        with (
            trio.move_on_after(_PUT_BACK_SECONDS, shield=True),
            suppress(MoonlinkError, ValueError),
        ):
            await job.put_back()

    def _remember(self, job: Job[MessageT]) -> None:
        if self._has_room_to_remember():
            self._records[job.id] = replace(job.record, due=max(job.record.due, now()))

    def _has_room_to_remember(self) -> bool:
        records = self._records
        # Another worker has seen those jobs through.
        while records and next(iter(records.values())).due < now() - _RECORD_LIFETIME:
            records.popitem(last=False)
        return len(records) < _RECORDS_KEPT

    async def _report(self, job: Job[MessageT], error: Exception) -> None:
        if (failure := await tell(self._policy.on_error, job.message, error)) is not None:
            self.stop(failure)


def _reason_of(error: Exception) -> str:
    is_own_words = isinstance(error, Reject | _Refused)
    text = str(error) if is_own_words else "".join(traceback.format_exception_only(error)).strip()
    return printable(text[:_MAX_REASON_CHARACTERS])
