"""One call of a worker's handler, and what it says about each of its jobs."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import trio

from .._common.errors import MoonlinkError, Timeout
from .._engine.handler import RunningHandler, running_handler
from .._engine.reports import Reports
from .options import Activity, Options

_NO_SPAN = nullcontext()


class Refused(MoonlinkError):
    """What a run has failed with whose handler called ``nak`` or ``nack``."""

    def __init__(self, delay: float | None) -> None:
        super().__init__("the handler asked for the job to be delivered again")
        self.delay = delay


async def call_handler(
    options: Options, activity: Activity, reports: Reports, runs: Sequence[tuple[Any, int]]
) -> dict[object, float | None]:
    """Run these messages, each with its attempt. Return those it refused, with their delays.

    This raises what the handler does, and also if what it has sent is not confirmed.
    """
    messages = [message for message, _ in runs]
    handler, argument = RunningHandler(reports, messages), options.argument(messages)
    activity.calls[handler] = runs, activity.clock()
    try:
        with _NO_SPAN if reports.telemetry is None else reports.telemetry.handling(argument):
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
