"""Starting and stopping the tasks that take a source's jobs, for one call of `Worker.serve`.

With ``key`` there is one run for each time that the worker has the source to itself.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Generic

import trio

from .._common.errors import Disconnected, MoonlinkError
from .._engine.background import open_bare_nursery
from .._engine.drain import Work, enclosing_work
from .._engine.waiting import WaitList
from .batches import Batches, BatchFeeder
from .jobs import JobChannel, Jobs, MessageT
from .options import Activity, Options
from .policy import Policy
from .pool import HandlerPool
from .records import Memory


class WorkerRun(Generic[MessageT]):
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
        with jobs.tracker.serving(name) as self._work, self._entry, jobs.reports.serving_a_worker():
            async with jobs.exclusively(started), jobs.open(), open_bare_nursery() as nursery:
                self._nursery = nursery
                if self._options.batch is not None:
                    self._batches = Batches(self._options, self._activity, self._policy, nursery)
                    self._policy.add_to_batch = self._batches.add
                nursery.start_soon(self._serve_source, nursery.cancel_scope)
                nursery.start_soon(jobs.read_waiting, self._serve)
                started()
        if self._failure is not None:
            raise self._failure
        return (self._is_to_begin_again or jobs.has_lost_lock) and not self._is_asked_to_stop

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
        on_end = self._note_end if is_source else lambda _: channel.source.stop()
        if policy.stopped.is_set() or channel.source.is_stopped:
            channel.source.stop()
            on_stop()
        if self._batches is not None:
            return BatchFeeder(channel, policy, self._batches, size, on_stop, on_end)

        def handle(message: MessageT) -> Awaitable[None]:
            job = channel.take(message)
            return policy.see_through(job, None if policy.admit(job, pool) else policy.prepare)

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

    def _note_end(self, error: MoonlinkError | None) -> None:
        # A link that is lost while it stops costs no more than one that is lost while it runs.
        is_expected = self._is_asked_to_stop or self._jobs.has_lost_lock
        if not (isinstance(error, Disconnected) and is_expected):
            self._failure = self._failure or error
        self._jobs.channel.source.stop()
