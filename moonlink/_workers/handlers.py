"""Running the user's handlers, for services and for workers."""

import contextvars
import inspect
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from threading import get_ident
from typing import Any, Generic, TypeVar

import trio

from .._common.errors import MoonlinkError, Reject, Timeout
from .._engine.drain import DRAIN_VARIABLES, Drainable
from .._engine.handler import RunningHandler, running_handler, running_jobs
from .._engine.reports import Reports
from .._engine.tasks import Line
from .jobs import Activity, Options

# What services and workers both do with the user's functions.


_MessageT = TypeVar("_MessageT")


def require_async(role: str, handler: object) -> None:
    # Also an object with an async __call__, and what a decorator has made of an async function.
    candidates = (
        [handler, type(handler).__call__, inspect.unwrap(handler)] if callable(handler) else []
    )
    if not any(map(inspect.iscoroutinefunction, candidates)):
        raise TypeError(f"{role} must be an 'async def', and {handler!r} is not")


def run_handler(
    handler: Callable[[_MessageT], Awaitable[object]], message: _MessageT, reports: Reports
) -> Awaitable[object]:
    if reports.telemetry is None:
        return handler(message)

    async def traced() -> object:
        assert reports.telemetry is not None
        with reports.telemetry.handling(message):
            return await handler(message)

    return traced()


async def tell(
    on_error: Callable[[_MessageT, Exception], object], message: _MessageT, error: Exception
) -> Exception | None:
    """Call the user's plain or async hook, and return what that itself raises."""
    try:
        if inspect.isawaitable(result := on_error(message, error)):
            await result
    except Exception as failure:
        return failure
    return None


def rejection(error: BaseException, kinds: tuple[type[Exception], ...] = ()) -> Exception | None:
    """Return the refusal that an error amounts to, also from within a handler's own nursery."""
    if isinstance(error, Exception) and isinstance(error, (Reject, *kinds)):
        return error
    if isinstance(error, BaseExceptionGroup):
        found = [rejection(each, kinds) for each in error.exceptions]
        return found[0] if None not in found else None
    return None


class EarlyStop:
    """Keeps a ``stop()`` that finds nothing running from missing its ``serve()``."""

    def __init__(self) -> None:
        self._ever_served = self._is_owed = False

    async def note(self) -> None:
        """Keep it for the first ``serve()``, and let one that has just been scheduled begin."""
        self._is_owed = not self._ever_served
        # A task that is already scheduled runs in the next round, but maybe after this one.
        for _ in range(2):
            await trio.lowlevel.cancel_shielded_checkpoint()

    def take(self) -> bool:
        """Return whether the ``serve()`` that now begins is to stop at once."""
        is_owed, self._is_owed, self._ever_served = self._is_owed, False, True
        return is_owed


# One call of a worker's handler, and what it says about each of its jobs.


def nak_error() -> MoonlinkError:
    """Return what a run has failed with whose handler called ``nak`` or ``nack``."""
    return MoonlinkError("the handler asked for the job to be delivered again")


async def call_handler(
    options: Options,
    activity: Activity,
    reports: Reports,
    messages: tuple[Any, ...],
    failures: tuple[int, ...],
    has_span: bool = False,
) -> dict[object, float | None]:
    """Run messages that have failed so often. Return those it refused, with their delays.

    This raises what the handler does, and also if what it has sent is not confirmed.
    """
    argument = options.argument(messages)
    if reports.telemetry is not None and not has_span:
        with reports.telemetry.handling(argument):
            return await call_handler(options, activity, reports, messages, failures, True)
    handler = RunningHandler(messages)
    activity.calls[handler] = messages, failures, activity.clock()
    try:
        token, running_jobs[handler] = running_handler.set(handler), get_ident()
        try:
            if options.timeout is None:
                await options.handle(argument)
            else:
                await _call_with_timeout(options, activity, argument, options.timeout)
        finally:
            del running_jobs[handler]
            running_handler.reset(token)
            handler.messages = ()
        if handler.outputs:
            await handler.confirm_outputs()
    finally:
        del activity.calls[handler]
    return handler.naks


async def _call_with_timeout(
    options: Options, activity: Activity, argument: object, timeout: float
) -> None:
    with trio.move_on_after(timeout):
        await options.handle(argument)
        return
    activity.timed_out += 1
    raise Timeout(f"the handler did not finish within timeout={timeout:g} s")


# Tasks that share one source of messages, each of which receives and handles one at a time.
#
# Each runs an ``async for``, which is what a drain waits for. No message is taken before there is a
# task to begin it.


_MOST_EXTRA_PLACES = 1024
_MOST_EXTRA_BYTES = 64 * 2**20


class HandlerPool(Generic[_MessageT]):
    """Starts tasks as they are needed, up to ``size``. ``handle`` must raise no `Exception`."""

    def __init__(
        self,
        messages: trio.abc.ReceiveChannel[_MessageT],
        source: Drainable,
        handle: Callable[[_MessageT], Awaitable[None]],
        *,
        size: int,
        name: object,
        on_end: Callable[[MoonlinkError | None], None],
        on_stop: Callable[[], None] = lambda: None,
        on_added_place: Callable[[], None] = lambda: None,
    ) -> None:
        self.note_stopped = on_stop
        self._messages = messages
        self._source = source
        self._handle = handle
        self._size = size
        self._tasks = self._idle = self._extra_places = self._extra_bytes = 0
        self._finished = trio.Event()
        self._name = name
        self._on_end = on_end
        self._on_added_place = on_added_place
        self._context = contextvars.copy_context()

    @property
    def free_places(self) -> int:
        return max(self._size - self._tasks + self._idle, 0)

    @contextmanager
    def extra_place(self, size: int) -> Iterator[None]:
        """Let another message be begun while one of this size only waits, as memory allows."""
        if self._extra_places >= _MOST_EXTRA_PLACES or self._extra_bytes >= _MOST_EXTRA_BYTES:
            yield
            return
        self._resize(+1, size)
        try:
            yield
        finally:
            self._resize(-1, -size)

    def note_let_go(self) -> None:
        """A place is free as soon as its ``handle`` has returned."""

    def _resize(self, places: int, size: int) -> None:
        self._size += places
        self._extra_places += places
        self._extra_bytes += size
        if not self._idle and self._tasks < self._size:
            self._start_task()

    async def run(self, nursery: trio.Nursery) -> None:
        """Return once the source has ended, and every handler has."""
        self._nursery = nursery
        self._source.assign(self)
        try:
            self._start_task()
            await self._finished.wait()
        finally:
            self._source.assign(None)

    def add_place(self) -> None:
        self._size += 1
        self._on_added_place()
        self._start_task()

    def _start_task(self) -> None:
        self._tasks += 1
        self._idle += 1
        self._context.run(lambda: self._nursery.start_soon(self._read, name=self._name))

    async def _read(self) -> None:
        messages = aiter(self._messages)
        context = trio.lowlevel.current_task().context
        count = len(context)
        settings = [each for each in context.items() if each[0] not in DRAIN_VARIABLES]
        try:
            async for message in messages:
                self._idle -= 1
                if not self._idle and self._tasks < self._size:
                    self._start_task()
                await self._handle(message)
                del message
                self._idle += 1
                if self._tasks > self._size:
                    break
                if len(context) != count or (settings and _has_changed(context, settings)):
                    self._start_task()  # What one handler has set must not be seen by the next.
                    break
            else:
                self._on_end(None)
        except MoonlinkError as ending:
            self._on_end(ending)
        finally:
            del messages  # A traceback may keep this frame, and the loop is over once it is gone.
        self._tasks -= 1
        self._idle -= 1
        if not self._tasks:
            self._finished.set()


def _has_changed(
    context: contextvars.Context, settings: list[tuple[contextvars.ContextVar[Any], object]]
) -> bool:
    for variable, value in settings:  # noqa: SIM110 (a generator would be dear here)
        if context[variable] is not value:
            return True
    return False


class HandlerLimiter:
    """The places of handlers that may run at once. They are given out in the order of asking."""

    def __init__(self, places: int) -> None:
        self._free = places
        self._line = Line()
        self._is_open = True

    def acquire_nowait(self, places: int) -> bool:
        if self._free < places or self._line:
            return False
        self._free -= places
        return True

    async def acquire(self, places: int) -> bool:
        """Return false in place of waiting, once it is closed."""
        if not await self._line.wait(lambda: self._free >= places, lambda: self._is_open):
            return False
        self._free -= places
        return True

    def release(self, places: int) -> None:
        self._free += places
        if self._line:
            self._line.wake_first()

    def close(self) -> None:
        self._is_open = False
        self._line.wake_all()
