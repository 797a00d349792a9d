"""What becomes of each job, from its delivery until the worker lets go of it.

The rule is that a job leaves its source only when its handler has returned and its outputs are
confirmed, when a whole copy is kept elsewhere, or when the user has said to let it go. Whenever
something cannot be stored, the job stays where it is and ``on_error`` is told.

A process that dies writes nothing down, so a run is counted as a crash before it begins, and the
count is cleared when it ends. That is done only for repeats: a first delivery costs nothing.

Each step of a job returns whether the worker still holds it.
"""

import bisect
import math
import random
import traceback
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from typing import Any, Generic

import trio

from .._common.content import printable
from .._common.errors import Disconnected, Later, MoonlinkError, Reject, Timeout
from .._engine.tasks import WaitList, background_task
from .handlers import HandlerLimiter, call_handler, nak_error, rejection, tell
from .jobs import Activity, Holder, Job, Jobs, MessageT, Options
from .records import CRASHES_TO_RUN_ALONE, Memory, Record, now

_CRASHES_TO_GIVE_UP = CRASHES_TO_RUN_ALONE + 3
_FIRST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
"""The wait after a dead letter could not be stored."""
_PAUSE_AFTER_UNREADABLE = 30.0
_PUT_BACK_SECONDS = 2.0
_SECONDS_BEFORE_EXPIRY = 1.0
_SECONDS_BETWEEN_REPORTS = 60.0
_MAX_REASON_CHARACTERS = 1000


class KeyOrder:
    """Of the jobs that a worker holds, only the first of each key may go on."""

    def __init__(self) -> None:
        self._queues: dict[Hashable, list[Job[Any]]] = {}
        self._entries: dict[Job[Any], tuple[Hashable, WaitList]] = {}
        self._is_open = True

    def __contains__(self, job: Job[Any]) -> bool:
        return job in self._entries

    def enter(self, job: Job[Any], key: Hashable) -> None:
        """Call this in the order of delivery, which counts among jobs with no position."""
        bisect.insort(self._queues.setdefault(key, []), job, key=lambda each: each.position)
        self._entries[job] = key, WaitList()

    async def wait_for_turn(self, job: Job[Any]) -> bool:
        """Return false if it is closed first."""
        key, turn = self._entries[job]
        while self._is_open and self._queues[key][0] is not job:
            await turn.wait()
        return self._is_open

    def leave(self, job: Job[Any]) -> None:
        if job in self._entries:
            key, _ = self._entries.pop(job)
            self._queues[key].remove(job)
            if self._queues[key]:
                self._entries[self._queues[key][0]][1].wake_all()
            else:
                del self._queues[key]

    def close(self) -> None:
        """Let no other job go on. One that is put back unfinished must not be overtaken."""
        self._is_open = False
        for _, turn in self._entries.values():
            turn.wake_all()


class Policy(Generic[MessageT]):
    """``stop`` ends the run with an error, and ``begin_again`` so that another follows."""

    def __init__(
        self,
        options: Options,
        activity: Activity,
        memory: Memory,
        jobs: Jobs[MessageT],
        stop: Callable[[Exception], None],
        begin_again: Callable[[], None],
    ) -> None:
        self.add_to_batch: Callable[[Job[MessageT]], None] | None = None
        """With ``batch``: what takes over a job that is ready to run, until it is let go."""
        self.stopped = trio.Event()
        self._options = options
        self._activity = activity
        self._memory = memory
        self._jobs = jobs
        self._stop = stop
        self._begin_again = begin_again
        self._limiter = HandlerLimiter(options.concurrency)
        self._keys = KeyOrder()
        self._reported_at = -math.inf
        self._by_id: dict[str, Job[MessageT]] = {}
        self._let_go = WaitList()

    def note_stopped(self) -> None:
        """Begin no more of the jobs that the broker can take back."""
        self.stopped.set()
        if self._jobs.redelivers:
            self._limiter.close()
            self._keys.close()

    # From step to step.

    def admit(self, job: Job[MessageT], holder: Holder) -> bool:
        """Begin to hold a job. Return true if it is ready to run, and needs no `prepare`."""
        job.holder = holder
        if not job.is_repeat:
            self._by_id[job.id] = job
            self._memory.take_finished(job.id)
        if self._options.key is not None and not (job.is_duplicate or job.is_copy):
            try:
                self._keys.enter(job, self._options.key(job.message))
            except Exception as error:
                job.key_error = error
            return False
        return not job.is_repeat

    async def see_through(
        self, job: Job[MessageT], first_step: Callable[[Job[MessageT]], Awaitable[bool]]
    ) -> None:
        """Take the steps of a job until it is let go, or has joined a batch."""
        try:
            is_held = await first_step(job)
            while is_held:
                if job.record.due and job.record.due > now():
                    is_held = await self._wait(job)
                elif job.record.reason is not None:
                    is_held = await self._give_up(job)
                elif not job.is_open:  # Its link was lost while it waited, so it comes again.
                    is_held = await self.put_back(job)
                elif self.add_to_batch is None or job.record.runs_alone:
                    is_held = await self.run(job)
                else:
                    self.add_to_batch(job)
                    return
        except BaseException:
            await self.put_back(job)
            self.release(job)
            raise
        self.release(job)

    def release(self, job: Job[MessageT]) -> None:
        job.holder.note_let_go()
        if job.is_replaced:
            self._memory.note_finished(job.id, job.known_until)
        if self._options.key is not None:
            self._keys.leave(job)
        if self._by_id.get(job.id) is job:
            del self._by_id[job.id]
            if self._let_go:
                self._let_go.wake_all()

    # Before a run.

    async def prepare(self, job: Job[MessageT]) -> bool:
        """Wait for a job's turn, and find out how far a repeat has got."""
        if job.is_duplicate:
            return False
        if job in self._keys and not await self._wait_for_key(job):
            return await self.put_back(job)
        if job.is_repeat and not await self._resume(job):
            return False
        if job.key_error is not None and job.record.reason is None:
            await self.report([job], job.key_error)
            job.record = Record(reason=_reason_of(job.key_error))
        is_to_run = job.record.reason is None and job.record.due <= now()
        return not (job.must_move and is_to_run and await self._set_aside(job))

    async def _wait_for_key(self, job: Job[MessageT]) -> bool:
        async def end_on_stop() -> None:
            await self._wait_until_handing_back()
            waiting.cancel()

        if job.is_after_gap:
            with trio.CancelScope() as waiting:
                async with background_task(end_on_stop, "moonlink.order"):
                    await job.wait_for_earlier_jobs()
        with trio.move_on_at(job.held_until):
            return await self._keys.wait_for_turn(job) and not self._jobs.has_lost_lock
        return False

    async def _resume(self, job: Job[MessageT]) -> bool:
        while job.id in self._by_id:  # Never two copies side by side.
            await self._let_go.wait()
        self._by_id[job.id] = job
        try:
            await job.recall()
        except (MoonlinkError, ValueError) as error:
            error.add_note("A job that waits for its retry could not be read, and stays there.")
            await self.report([job], error)
            return not job.postpone(_PAUSE_AFTER_UNREADABLE) and await self._hold(job, math.inf)
        if self._memory.take_finished(job.id):
            return await self.finish(job)
        if (remembered := self._memory.records.pop(job.id, None)) is not None:
            job.record = max(remembered, job.record, key=lambda record: record.failures)
        if job.wakes_at > now() and not await self._hold(job, job.wakes_at):
            return False
        if job.record.crashes >= _CRASHES_TO_GIVE_UP and job.record.reason is None:
            alone = job.record.crashes - CRASHES_TO_RUN_ALONE
            reason = f"the job kills its process, which died {alone} times while running it alone"
            await self.report([job], MoonlinkError(reason))
            job.record = Record(failures=job.record.failures + job.record.crashes, reason=reason)
        return True

    # A run.

    async def run(self, job: Job[MessageT]) -> bool:
        options, activity = self._options, self._activity
        places = options.concurrency if job.is_repeat and job.record.runs_alone else 1
        is_free = not activity.paused_until and self._limiter.acquire_nowait(places)
        if not (is_free or await self.acquire(places, job.held_until)):
            return await self.put_back(job)
        failure = naks = None
        try:
            if job.is_repeat:
                await self.note_run(job)
            messages, failures = (job.message,), (job.record.failures,)
            naks = await call_handler(options, activity, self._jobs.reports, messages, failures)
        except Exception as error:
            failure = self.note_error(error)
        finally:
            self._limiter.release(places)
        if failure is None and not naks:
            activity.done += 1
            return not self.finish_nowait(job) and await self.finish(job)
        failure = failure or nak_error()
        await self.report([job], failure)
        return await self.fail(failure, random.random(), job, (naks or {}).get(job.message))

    async def acquire(self, places: int, deadline: float) -> bool:
        """Wait for so many of the handlers' places, and for a pause to end."""
        activity = self._activity
        with trio.move_on_at(deadline):
            while self._limiter.acquire_nowait(places) or await self._limiter.acquire(places):
                if activity.paused_until <= trio.current_time():
                    activity.paused_until = 0.0
                    return True
                self._limiter.release(places)
                with trio.move_on_at(activity.paused_until):
                    await self._wait_until_handing_back()
                    break
        return False

    def release_places(self, places: int) -> None:
        self._limiter.release(places)

    async def note_run(self, job: Job[MessageT]) -> None:
        await job.save(replace(job.record, crashes=job.record.crashes + 1))

    # After a run.

    def note_error(self, error: Exception) -> Exception:
        """Begin any pause that a handler's error asks for, and return what the error amounts to."""
        if (later := _postponement(error)) is not None and later.pause:
            until = trio.current_time() + later.seconds
            self._activity.paused_until = max(self._activity.paused_until, until)
        return later or error

    def has_retry_left(self, job: Job[MessageT]) -> bool:
        return self._delay_after_failure(job, 0) is not None

    def is_rejection(self, error: Exception) -> bool:
        return rejection(error, self._options.reject_on) is not None

    def _delay_after_failure(self, job: Job[MessageT], jitter: float) -> float | None:
        failures, jobs = job.record.failures + 1, self._jobs
        if failures >= jobs.max_attempts:
            return None
        return self._options.delay_after(failures, redelivers=jobs.redelivers, jitter=jitter)

    async def fail(
        self, error: Exception, jitter: float, job: Job[MessageT], nak_delay: float | None = None
    ) -> bool:
        """Jobs that fail together get one ``jitter``, from 0 to 1, so that they come back so."""
        # An error in the clean-up of a cancelled handler says nothing about the job.
        await trio.lowlevel.checkpoint_if_cancelled()
        if job.is_settled:
            # It is not remembered as done. If the handler's ack is lost, it has to run again.
            job.is_finished = True
            await job.finish()
            return False
        failures, refusal = job.record.failures + 1, rejection(error, self._options.reject_on)
        delay = self._delay_after_failure(job, jitter)
        if isinstance(error, Later):
            failures, delay = job.record.failures, error.seconds
            self._activity.postponed += 1
        elif refusal is not None or delay is None:
            code = refusal.code if isinstance(refusal, Reject) else None
            job.record = Record(failures=failures, reason=_reason_of(refusal or error), code=code)
            return True
        else:
            delay = delay if nak_delay is None else nak_delay
            self._activity.retried += 1
        self._activity.note_waiting(delay)
        job.record = Record(failures=failures, due=now() + delay)
        return await self._wait(job)

    async def _wait(self, job: Job[MessageT]) -> bool:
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
        if self._options.key is None and self._memory.keep(job.id, record):
            if job.postpone(record.due - now()):
                return False
            del self._memory.records[job.id]
        return await self._hold(job, record.due)

    async def _set_aside(self, job: Job[MessageT]) -> bool:
        """Return whether that has let go of it."""
        try:
            return self._options.key is None and await job.set_aside()
        except (MoonlinkError, ValueError) as error:
            if trio.current_time() >= self._reported_at + _SECONDS_BETWEEN_REPORTS:
                self._reported_at = trio.current_time()
                error.add_note("The job was not set aside, so it may hold up others as it waits.")
                await self.report([job], error)
            return False

    async def _hold(self, job: Job[MessageT], until: float) -> bool:
        jobs, holder = self._jobs, job.holder

        async def end_on_stop() -> None:
            await self._wait_until_handing_back()
            waiting.cancel()

        left, seconds = job.held_until - trio.current_time(), until - now()
        with (
            trio.move_on_after(max(min(seconds, left), 0)) as waiting,
            nullcontext() if jobs.waits_hold_up_others else holder.extra_place(job.message.size),
        ):
            if job.is_open:
                async with background_task(end_on_stop, "moonlink.retry"):
                    await jobs.wait_until_out_of_reach()
        is_handing_back = jobs.redelivers and self.stopped.is_set()
        if is_handing_back or jobs.is_closed or not job.is_open or left < seconds:
            return await self.put_back(job)
        if until >= job.record.due:  # Whatever a clock that was stepped may say.
            job.record = replace(job.record, due=0)
        return True

    async def _wait_until_handing_back(self) -> None:
        """A source that takes nothing back has all its jobs run, even after a stop."""
        await (self.stopped.wait if self._jobs.redelivers else trio.sleep_forever)()

    async def _give_up(self, job: Job[MessageT]) -> bool:
        jobs, record = self._jobs, job.record
        if not job.is_open:
            return await self.put_back(job)
        try:
            if self._options.dead_letter is not False:
                telemetry = jobs.reports.telemetry
                with telemetry.storing(job.message) if telemetry else nullcontext():
                    place = await job.store_dead_letter()
                if place is not None:
                    jobs.warn(f"a job from {job.origin!r} is a dead letter in {place}")
            elif not await job.discard():
                return False
        except (MoonlinkError, ValueError) as error:
            may_pass = isinstance(error, Disconnected | Timeout) and not self.stopped.is_set()
            fate = "stays on the broker" if jobs.redelivers else "may be lost"
            error.add_note(f"The dead letter was not stored, so the job {fate}.")
            await self.report([job], error)
            pause = min(_FIRST_PAUSE * 2 ** min(record.refusals, 10), _LONGEST_PAUSE)
            # Only at the end of its hold, since each restart of the worker is a return too.
            is_last_try = trio.current_time() + pause >= job.held_until
            if is_last_try and job.is_near_delivery_limit and not may_pass:
                error.add_note("The worker stops, as it would return the job until it is dropped.")
                self._stop(error)
            job.record = replace(record, due=now() + pause, refusals=record.refusals + 1)
            return jobs.redelivers or may_pass or await self.finish(job)
        self._activity.dead += 1
        return await self.finish(job)

    # Letting go.

    def finish_nowait(self, job: Job[MessageT]) -> bool:
        """Return false if that needs `finish`."""
        if job.finish_nowait():
            job.is_finished = True
            self._memory.note_finished(job.id)
        return job.is_finished

    async def finish(self, job: Job[MessageT]) -> bool:
        job.is_finished = True
        if await job.finish():
            self._memory.note_finished(job.id, job.known_until)
        return False

    async def put_back(self, job: Job[MessageT]) -> bool:
        """Let go of a job so that this delivery counts neither as a failure nor as a crash."""
        if job.is_finished or job.is_duplicate:
            return False
        if not self._jobs.redelivers:
            self._jobs.warn(f"a job from {job.origin!r} was cut short, and will not come again")
            return False
        if self._by_id.get(job.id) is job:  # Or its record has not been read yet.
            self._memory.keep(job.id, job.record)
        if self._options.key is not None and not self.stopped.is_set():
            self._keys.close()
            self._begin_again()  # All the jobs go back, so that they come again in order.
        with (
            trio.move_on_after(_PUT_BACK_SECONDS, shield=True),
            suppress(MoonlinkError, ValueError),
        ):
            await job.put_back()
        return False

    async def report(self, jobs: Sequence[Job[MessageT]], error: Exception) -> None:
        if not isinstance(error, Later):
            argument = self._options.argument([job.message for job in jobs])
            if (failure := await tell(self._options.on_error, argument, error)) is not None:
                self._stop(failure)


def _postponement(error: BaseException) -> Later | None:
    """Return the longest `Later` that an error amounts to, also from a handler's own nursery."""
    if isinstance(error, BaseExceptionGroup):
        found = [_postponement(each) for each in error.exceptions]
        laters = [later for later in found if later is not None]
        return max(laters, key=lambda later: later.seconds) if laters == found else None
    return error if isinstance(error, Later) else None


def _reason_of(error: Exception) -> str:
    is_own_words = isinstance(error, Reject) or type(error) is MoonlinkError
    text = str(error) if is_own_words else "".join(traceback.format_exception_only(error)).strip()
    return printable(text[:_MAX_REASON_CHARACTERS])
