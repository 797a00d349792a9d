"""The public worker."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterable
from dataclasses import asdict, dataclass
from typing import Generic, Literal, cast

import trio

from .._common.options import require_count, require_instance, require_seconds
from .._engine.reports import logger
from .handlers import EarlyStop, require_async
from .jobs import Jobs, JobSource, MessageT
from .run import Counters, Policy, WorkerRun


@dataclass(frozen=True, kw_only=True, slots=True)
class WorkerStatistics:
    """A worker's counters, over all its calls of `Worker.serve`.

    A job that is delivered again counts again.
    """

    running: int
    """Handlers that are running now."""
    done: int
    """Jobs whose handler has returned, and whose outputs are confirmed."""
    retried: int
    """Failures after which the job was to run again."""
    dead: int
    """Jobs that were given up."""
    timed_out: int
    """Runs that passed ``timeout``. Each is also a failure."""


def _log_traceback(message: object, error: Exception) -> None:
    logger.error("the job %r failed", message, exc_info=error)


class Worker(Generic[MessageT]):
    """Runs a handler for each message of a source, and settles the message by what it does.

    A job leaves its source only when its handler has returned and what that sent through the same
    client is confirmed, when a whole copy is stored elsewhere, or when you have said to let it go.
    Making a worker does no I/O.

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
            logged. If it raises, the worker stops and `serve` raises that.
    """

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
    ) -> None:
        require_async("a worker's handler", handle)
        require_count("concurrency", concurrency)
        if dead_letter is not False:
            require_instance("dead_letter", dead_letter, str, optional=True)
        if timeout is not None:
            require_seconds("timeout", timeout)
        if on_error is not None and not callable(on_error):
            raise ValueError(f"on_error must be a function, not {on_error!r}")
        self._policy = Policy(
            handle=handle,
            concurrency=concurrency,
            retry=None if retry is None else _checked_delays(retry),
            dead_letter=dead_letter,
            timeout=timeout,
            reject_on=_checked_types(reject_on),
            on_error=on_error or _log_traceback,
        )
        self._counters = Counters()
        self._runs: list[WorkerRun[MessageT]] = []
        self._early_stop = EarlyStop()

    async def serve(
        self,
        source: JobSource[MessageT],
        *,
        task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
    ) -> None:
        """Run the jobs of a JetStream consumer, or of a NATS or STOMP subscription.

        A subscription that has not been entered is entered here, and ``nursery.start`` returns
        after that. This returns after `stop`, or once the client drains or closes. If the source
        ends with an error, the running jobs finish, and then this raises it.

        Cancelling it cancels the running handlers. Their jobs go back to the broker, and keep all
        their retries.

        Raises:
            ValueError: The ``dead_letter`` is known not to keep what is sent to it.
        """
        if not hasattr(source, "_jobs"):
            raise TypeError(
                "serve takes a JetStream Consumer itself, or a NATS or STOMP subscription, "
                f"not {type(source).__name__}"
            )
        jobs = cast(
            Jobs[MessageT], source._jobs(self._policy.concurrency, self._policy.dead_letter)
        )
        jobs.home.require()
        run = WorkerRun(self._policy, jobs, self._counters)
        if self._early_stop.take():
            run.stop()
        self._runs.append(run)
        try:
            await run.run(task_status)
        finally:
            self._runs.remove(run)
            run.finished.set()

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

    def statistics(self) -> WorkerStatistics:
        """Return the worker's counters as they are now."""
        return WorkerStatistics(**asdict(self._counters))

    def __repr__(self) -> str:
        return f"<Worker, {self._counters.running} running>"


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
