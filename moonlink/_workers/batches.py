"""Gathering jobs into batches, and finding out which of them a failed batch has failed for.

A batch that fails is split in halves, one call after another, down to the jobs that fail alone. No
job is given up unless it has failed alone. An outage would make every call fail, so after two
failures in a row single jobs are tried, picked at random. If three of those fail too, the rest wait
for their retry together.
"""

import contextvars
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from operator import attrgetter
from typing import Generic

import trio

from .._common.errors import Later, MoonlinkError
from .._engine.reports import Reports
from .._engine.tasks import WaitList
from .handlers import call_handler, nak_error
from .jobs import Activity, Job, JobChannel, MessageT, Options
from .policy import Policy

_message, _failures = attrgetter("message"), attrgetter("record.failures")

_TAKEN_AT_ONCE = 128
_FAILURES_BEFORE_SINGLES = 2
_FAILURES_OF_AN_OUTAGE = _FAILURES_BEFORE_SINGLES + 3


class Batches(Generic[MessageT]):
    """Each batch has a task, from its first job until each of its jobs has an outcome."""

    def __init__(
        self,
        options: Options,
        activity: Activity,
        reports: Reports,
        policy: Policy[MessageT],
        nursery: trio.Nursery,
    ) -> None:
        self._call = partial(call_handler, options, activity, reports)
        self._options = options
        self._activity = activity
        self._policy = policy
        self._nursery = nursery
        self._context = contextvars.copy_context()
        self._open: list[Job[MessageT]] | None = None
        self._lingering = trio.CancelScope()

    def add(self, job: Job[MessageT]) -> None:
        if self._open is None:
            self._open, self._lingering = [], trio.move_on_after(self._options.linger)
            task = partial(self._run, self._open, self._lingering)
            # What one handler has set in its context must not be seen by the next.
            self._context.run(lambda: self._nursery.start_soon(task, name=self._options.handle))
        self._open.append(job)
        if len(self._open) == self._options.batch:
            self._open = None
            self._lingering.cancel()

    async def _run(self, batch: list[Job[MessageT]], lingering: trio.CancelScope) -> None:
        policy, parts = self._policy, [batch]
        try:
            with lingering:
                await policy.stopped.wait()
            # It goes on filling while it waits for a place.
            if await policy.acquire(1, batch[0].held_until):
                try:
                    self._close(batch)
                    await self._note_runs(batch)
                    await self._call_in_parts(parts)
                finally:
                    policy.release_places(1)
        finally:
            self._close(batch)
            for job in (job for part in parts for job in part):
                self._nursery.start_soon(policy.see_through, job, policy.put_back)

    def _close(self, batch: list[Job[MessageT]]) -> None:
        if self._open is batch:
            self._open = None

    async def _note_runs(self, batch: list[Job[MessageT]]) -> None:
        if repeats := [job for job in batch if job.is_repeat]:
            async with trio.open_nursery() as nursery:
                for job in repeats:
                    nursery.start_soon(self._policy.note_run, job)

    async def _call_in_parts(self, parts: list[list[Job[MessageT]]]) -> None:
        """A job stays in ``parts`` until something else has taken it over."""
        policy, failures = self._policy, 0
        while parts:
            part = parts[-1]
            try:
                naks = await self._call(tuple(map(_message, part)), tuple(map(_failures, part)))
            except Exception as raised:
                error = policy.note_error(raised)
            else:
                failures = 0
                await self._finish(parts.pop()[::-1], naks)
                continue
            await policy.report(part, error)
            await trio.lowlevel.checkpoint_if_cancelled()
            if isinstance(error, Later):
                self._fail(parts, error, lambda _: True)
                continue
            failures = 0 if policy.is_rejection(error) else failures + 1
            if len(part) == 1:
                self._fail(parts, error, part.__contains__)
            else:
                parts[-1:] = part[len(part) // 2 :], part[: len(part) // 2]
                self._fail(parts, error, lambda job: job.is_settled)
            if failures >= _FAILURES_OF_AN_OUTAGE:
                self._fail(parts, error, policy.has_retry_left)
            if failures >= _FAILURES_BEFORE_SINGLES and parts:
                [other] = random.choices(parts, [len(each) for each in parts])
                parts.append([other.pop(random.randrange(len(other)))])
                parts[:] = filter(None, parts)

    async def _finish(self, done: list[Job[MessageT]], naks: dict[object, float | None]) -> None:
        policy = self._policy
        try:
            while done:
                job = done.pop()
                if job.message in naks:
                    self._nursery.start_soon(policy.see_through, job, partial(self._refuse, naks))
                    continue
                self._activity.done += 1
                if job.is_repeat or self._options.key is not None:  # That takes a round trip.
                    self._nursery.start_soon(policy.see_through, job, policy.finish)
                elif policy.finish_nowait(job):
                    policy.release(job)
                else:
                    await policy.see_through(job, policy.finish)
        finally:
            for job in done:  # They are acknowledged even under cancellation.
                step = policy.put_back if job.message in naks else policy.finish
                self._nursery.start_soon(policy.see_through, job, step)

    async def _refuse(self, naks: dict[object, float | None], job: Job[MessageT]) -> bool:
        error = nak_error()
        await self._policy.report([job], error)
        return await self._policy.fail(error, random.random(), job, naks[job.message])

    def _fail(
        self,
        parts: list[list[Job[MessageT]]],
        error: Exception,
        is_affected: Callable[[Job[MessageT]], bool],
    ) -> None:
        fail = partial(self._policy.fail, error, random.random())
        affected = {job for part in parts for job in part if is_affected(job)}
        for part in parts:
            for job in filter(affected.__contains__, part):
                self._nursery.start_soon(self._policy.see_through, job, fail)
        parts[:] = filter(None, ([job for job in part if job not in affected] for part in parts))


class BatchFeeder(Generic[MessageT]):
    """Stands in for a `HandlerPool`: it takes up to ``size`` jobs, with no task for each."""

    def __init__(
        self,
        channel: JobChannel[MessageT],
        policy: Policy[MessageT],
        batches: Batches[MessageT],
        size: int,
        on_stop: Callable[[], None],
        on_end: Callable[[MoonlinkError | None], None],
    ) -> None:
        self.note_stopped = on_stop
        self.free_places = self._size = size
        self._channel = channel
        self._policy = policy
        self._batches = batches
        self._on_end = on_end
        self._fewer = WaitList()

    async def run(self, nursery: trio.Nursery) -> None:
        """Return once the channel has ended, and every job of it is let go."""
        self._channel.source.assign(self)
        try:
            await self._read(nursery)
            while self.free_places < self._size:
                await self._fewer.wait()
        finally:
            self._channel.source.assign(None)

    async def _read(self, nursery: trio.Nursery) -> None:
        channel, policy = self._channel, self._policy
        try:
            async for message in channel.messages:
                others = channel.source.take_batch(min(self.free_places, _TAKEN_AT_ONCE) - 1)
                self.free_places -= 1 + len(others)
                for each in message, *others:
                    if policy.admit(job := channel.take(each), self):
                        self._batches.add(job)
                    else:
                        nursery.start_soon(policy.see_through, job, policy.prepare)
                while not self.free_places:
                    await self._fewer.wait()
        except MoonlinkError as ending:
            self._on_end(ending)
        else:
            self._on_end(None)

    def add_place(self) -> None:
        self._size += 1
        self._policy.release_places(1)
        self.note_let_go()

    def extra_place(self, size: int) -> AbstractContextManager[object]:
        return nullcontext()

    def note_let_go(self) -> None:
        self.free_places += 1
        if self._fewer:
            self._fewer.wake_all()
