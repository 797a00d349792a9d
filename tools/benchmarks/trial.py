"""One contestant's process, which is kept for all its rounds of one workload."""

import math
import multiprocessing
from dataclasses import replace

import trio

from . import worker
from .job import TrialFailed
from .raw import PATIENCE
from .workloads import Bound


class Runner:
    def __init__(self, workload, name, broker, *, seconds, baseline):
        self._workload, self._name, self._broker, self._seconds = workload, name, broker, seconds
        self._job = self._failure = None
        self._messages_so_far = 0
        context = multiprocessing.get_context("spawn")
        self._pipe, far_end = context.Pipe()
        self._credit = context.Semaphore(0)
        arguments = workload.arena.protocol, name, far_end, self._credit, baseline
        self._process = context.Process(target=worker.serve, args=arguments)
        with far_end:
            self._process.start()

    def close(self):
        self._process.kill()
        self._process.join()
        self._pipe.close()

    async def wait_until_ready(self):
        """Wait for its imports, which would take processor time from another's round."""
        await trio.lowlevel.wait_readable(self._pipe)
        self._failure = self._pipe.recv()

    async def round(self, profile_file=None):
        """Return a race's `Result`, or a bound's figure."""
        if self._failure:
            raise self._failure
        workload = self._workload
        try:
            if isinstance(workload, Bound):
                return workload.figure([await self._run(j, profile_file) for j in workload.jobs])
            self._job = self._job or await self._warm_up(workload.job)
            return await self._run(self._job, profile_file)
        except trio.TooSlowError:
            raise TrialFailed("not finished in time: were messages lost?") from None
        except (EOFError, OSError) as error:
            raise TrialFailed(f"a process or connection ended: {error!r}") from error

    async def _run(self, job, profile_file=None):
        while self._credit.acquire(block=False):  # What the last job left over.
            pass
        job = replace(
            job,
            # nats-core 0.2.0 sends a batch twice if a second flush starts while one is blocked.
            may_repeat=self._name == "nats-core",
            first_number=self._messages_so_far,
            **self._broker.address,
        )
        self._messages_so_far += job.count
        # Only a bound's jobs are of a fixed size, which may take long. cProfile slows a run down.
        patience = PATIENCE if isinstance(self._workload, Bound) else 15 + 15 * self._seconds
        with self._workload.arena.counterpart(job, self._broker, self._credit) as job:
            try:
                self._pipe.send((job, profile_file))
                with trio.fail_after(patience):
                    await trio.lowlevel.wait_readable(self._pipe)
                answer = self._pipe.recv()
                if isinstance(answer, TrialFailed):
                    raise answer
            except BaseException:
                self._process.kill()  # Or the counterpart could wait on its socket for ever.
                raise
        return answer

    async def _warm_up(self, job):
        """Run ever longer jobs, and return one that should last about as long as a round."""
        unit = max(job.tasks, job.batch, 10)
        count = max(unit, job.subjects)
        await self._run(replace(job, count=count))  # The first pays for what is set up once.
        while True:
            result = await self._run(replace(job, count=count))
            # Any shorter, and one delayed TCP acknowledgement (40 ms) could pass for a slow client.
            if result.seconds >= 0.1:
                return replace(job, count=math.ceil(result.rate * self._seconds / unit) * unit)
            count = math.ceil(min(result.rate * 0.15, count * 30) / unit) * unit
