"""One workload, run once by one contestant in a fresh process."""

import math
import multiprocessing
from contextlib import contextmanager
from dataclasses import replace

import trio

from . import worker
from .job import TrialFailed
from .raw import PATIENCE
from .workloads import Bound


@contextmanager
def _process(protocol, name):
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    credit = context.Semaphore(0)
    process = context.Process(target=worker.serve, args=(protocol, name, far_end, credit))
    with far_end:
        process.start()
    try:
        yield process, pipe, credit
    finally:
        process.kill()
        process.join()
        pipe.close()


async def run_trial(workload, name, broker, *, seconds, profile_file=None):
    """Return a race's `Result`, or a bound's figure."""

    async def run(job, profile_file=None):
        while credit.acquire(block=False):  # What the last job left over.
            pass
        # nats-core 0.2.0 sends a batch twice if a second flush starts while the first is blocked.
        job = replace(job, may_repeat=name == "nats-core", **broker.address)
        with workload.arena.counterpart(job, broker, credit) as job:
            try:
                pipe.send((job, profile_file))
                with trio.fail_after(patience):
                    await trio.lowlevel.wait_readable(pipe)
                answer = pipe.recv()
                if isinstance(answer, TrialFailed):
                    raise answer
            except BaseException:
                process.kill()  # Or the counterpart could wait on its socket for ever.
                raise
        return answer

    # Only a bound's jobs are of a fixed size, which may take long. cProfile slows a run down.
    patience = PATIENCE if isinstance(workload, Bound) else 15 + 15 * seconds
    with _process(workload.arena.protocol, name) as (process, pipe, credit):
        try:
            if isinstance(workload, Bound):
                return workload.figure([await run(job, profile_file) for job in workload.jobs])
            job = await _warm_up(run, workload.job, seconds)
            return await run(job, profile_file)
        except trio.TooSlowError:
            raise TrialFailed(f"not finished in {patience:.0f} s: were messages lost?") from None
        except (EOFError, OSError) as error:
            raise TrialFailed(f"a process or connection ended: {error!r}") from error


async def _warm_up(run, job, seconds):
    """Run ever longer jobs, and return one that should last about ``seconds``."""
    unit = max(job.tasks, job.batch, 10)
    count = max(unit, job.subjects)
    while True:
        result = await run(replace(job, count=count))
        # Any shorter, and one delayed TCP acknowledgement (40 ms) could pass for a slow client.
        if result.seconds >= 0.1:
            return replace(job, count=math.ceil(result.rate * seconds / unit) * unit)
        count = math.ceil(min(result.rate * 0.15, count * 30) / unit) * unit
