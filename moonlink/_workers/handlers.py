"""Calling the user's functions, for services and for workers."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import trio

from .._common.errors import MoonlinkError, Reject, Timeout
from .._engine.handler import RunningHandler, running_handler
from .._engine.reports import Reports
from .options import Activity, Options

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
    handler = RunningHandler(reports, messages)
    activity.calls[handler] = messages, failures, activity.clock()
    try:
        token = running_handler.set(handler)
        try:
            if options.timeout is None:
                await options.handle(argument)
            else:
                await _call_with_timeout(options, activity, argument, options.timeout)
        finally:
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
