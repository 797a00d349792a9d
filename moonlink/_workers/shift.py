"""One call of `Worker.serve`: what becomes of each job, from its first run until it is settled."""

import math
import traceback
from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeAlias

import trio

from .._common.content import printable
from .._common.errors import Disconnected, MoonlinkError, Reject, Timeout
from .._engine.sidekick import open_bare_nursery, sidekick
from .crew import Crew
from .handlers import rejection, run_handler, runs_under, tell
from .jobs import DEAD_PREFIX, Jobs, JobT

_BURIAL_PAUSE = 5.0
"""The wait after a dead letter could not be stored."""
_MAX_REASON_CHARACTERS = 1000
_UNBURIED_KEPT = 1024

_Notes: TypeAlias = list[tuple[str, str]]


@dataclass(frozen=True, kw_only=True, slots=True)
class Policy(Generic[JobT]):
    handle: Callable[[JobT], Awaitable[object]]
    concurrency: int
    retry: tuple[float, ...]
    dead_letter: str | None
    timeout: float | None
    reject_on: tuple[type[Exception], ...]
    on_error: Callable[[JobT, Exception], object]


@dataclass(slots=True)
class Tally:
    running: int = 0
    done: int = 0
    retried: int = 0
    dead: int = 0
    timed_out: int = 0


class Shift(Generic[JobT]):
    def __init__(self, policy: Policy[JobT], jobs: Jobs[JobT], tally: Tally) -> None:
        self.finished = trio.Event()
        self._policy = policy
        self._jobs = jobs
        self._tally = tally
        self._entry = trio.CancelScope()
        self._nursery: trio.Nursery | None = None
        self._failure: Exception | None = None
        self._is_asked_to_stop = False
        self._unburied: dict[Hashable, _Notes] = {}  # They come again, but are not to be run.
        self._crew = Crew(
            jobs.messages,
            jobs.intake,
            self._see_through,
            size=policy.concurrency,
            name=policy.handle,
            on_end=self._note_end,
        )

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with self._entry:
            async with self._jobs.open(), open_bare_nursery() as self._nursery:
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                await self._crew.run(self._nursery)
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
            self._jobs.intake.stop()

    def _note_end(self, error: MoonlinkError | None) -> None:
        # A link that is lost while it stops costs no more than one that is lost while it runs.
        is_harmless = isinstance(error, Disconnected) and self._is_asked_to_stop
        self._failure = self._failure or (None if is_harmless else error)
        self._jobs.intake.stop()

    def is_callers(self) -> bool:
        return runs_under(self._nursery)

    async def _see_through(self, message: JobT) -> None:
        jobs, tally = self._jobs, self._tally
        attempt = jobs.begin(message)
        try:
            if self._unburied and (notes := self._unburied.pop(jobs.identity(message), None)):
                await self._store(message, notes, attempt)
                return
            while True:
                tally.running += 1
                try:
                    if self._policy.timeout is None:
                        await run_handler(self._policy.handle, message, jobs.reports)
                    else:
                        await run_handler(self._run_with_timeout, message, jobs.reports)
                    break
                except Exception as error:
                    failure = error
                finally:
                    tally.running -= 1
                if not await self._deal_with(message, failure, attempt):
                    return
                attempt += 1
        except BaseException:
            await jobs.put_back(message)
            raise
        tally.done += 1
        await jobs.finish(message)

    async def _run_with_timeout(self, message: JobT) -> None:
        with trio.move_on_after(self._policy.timeout or math.inf):
            await self._policy.handle(message)
            return
        self._tally.timed_out += 1
        raise Timeout(f"the handler did not finish within timeout={self._policy.timeout:g} s")

    async def _deal_with(self, message: JobT, error: Exception, attempt: int) -> bool:
        """Return whether to run it again, here and now."""
        policy, jobs = self._policy, self._jobs
        await self._report(message, error)
        # An error in the clean-up of a cancelled handler says nothing about the job.
        await trio.lowlevel.checkpoint_if_cancelled()
        refusal = rejection(error, policy.reject_on)
        if not jobs.is_open(message):
            await jobs.finish(message)
        elif refusal or attempt > len(policy.retry) or attempt >= (jobs.max_attempts or math.inf):
            await self._bury(message, refusal or error, attempt)
        else:
            self._tally.retried += 1
            delay = policy.retry[attempt - 1]
            return not jobs.postpone(message, delay) and await self._wait(message, delay)
        return False

    async def _wait(self, message: JobT, delay: float) -> bool:
        """Hold on to a job for so long, and return whether it is still to be seen to."""
        jobs = self._jobs

        async def end_on_stop() -> None:
            await (self._crew.stopped.wait if jobs.takes_back else trio.sleep_forever)()
            waiting.cancel()

        with trio.move_on_after(delay) as waiting:
            async with sidekick(end_on_stop, "moonlink.retry"):
                await jobs.wait_until_out_of_reach()
        if not jobs.is_open(message):
            return False
        if jobs.is_closed or (jobs.takes_back and jobs.intake.is_stopped):
            await jobs.put_back(message)
            return False
        return True

    async def _bury(self, message: JobT, error: Exception, attempts: int) -> None:
        jobs, destination = self._jobs, self._policy.dead_letter
        reason = _reason_of(error)
        # A source that takes its own dead letters would go round for ever.
        if destination is None or destination == jobs.origin(message):
            self._tally.dead += 1
            await jobs.give_up(message, reason)
            return
        notes = {
            "Reason": reason,
            "Attempts": str(attempts),
            "Origin": printable(jobs.origin(message)),
        }
        if isinstance(error, Reject) and error.code is not None:
            notes["Code"] = str(error.code)
        await self._store(message, [(DEAD_PREFIX + k, v) for k, v in notes.items()], attempts)

    async def _store(self, message: JobT, notes: _Notes, attempt: int) -> None:
        jobs, destination = self._jobs, self._policy.dead_letter
        assert destination is not None
        while True:
            try:
                await jobs.store_dead_letter(message, destination, notes)
                break
            except (MoonlinkError, ValueError) as failure:
                fate = "stays on the broker" if jobs.takes_back else "may be lost"
                failure.add_note(
                    f"The dead letter for {destination!r} was not stored, so the job {fate}."
                )
                await self._report(message, failure)
                may_pass = (
                    isinstance(failure, Disconnected | Timeout) and not jobs.intake.is_stopped
                )
            # After its last delivery the broker would never bring it again.
            if attempt < (jobs.max_attempts or math.inf) and jobs.postpone(message, _BURIAL_PAUSE):
                self._unburied[jobs.identity(message)] = notes
                if len(self._unburied) > _UNBURIED_KEPT:
                    del self._unburied[next(iter(self._unburied))]
                return
            if not ((jobs.takes_back or may_pass) and await self._wait(message, _BURIAL_PAUSE)):
                return
        self._tally.dead += 1
        await jobs.finish(message)

    async def _report(self, message: JobT, error: Exception) -> None:
        if (failure := await tell(self._policy.on_error, message, error)) is not None:
            self.stop(failure)


def _reason_of(error: Exception) -> str:
    is_own_words = isinstance(error, Reject)
    text = str(error) if is_own_words else "".join(traceback.format_exception_only(error)).strip()
    return printable(text[:_MAX_REASON_CHARACTERS])
