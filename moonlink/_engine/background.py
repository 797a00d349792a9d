"""A task that runs beside a block, without wrapping the block's exception in a group."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

import trio


@asynccontextmanager
async def open_bare_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery from which a lone exception comes out bare, with the context that it had."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        real = [each for each in group.exceptions if not isinstance(each, trio.Cancelled)]
        if len(real) > 1:
            raise
        failure = (real or group.exceptions)[0]
        del real
    context = failure.__context__
    try:
        raise failure
    finally:
        failure.__context__ = context
        del failure, context  # Or the error and its traceback would form a cycle.


@asynccontextmanager
async def background_task(
    function: Callable[[], Awaitable[object]], name: str
) -> AsyncIterator[None]:
    """Run a task for exactly as long as the block, through the clean-up of a cancelled one too."""

    async def run() -> None:
        with scope:
            await function()

    scope = trio.CancelScope(shield=True)
    async with open_bare_nursery() as nursery:
        nursery.start_soon(run, name=name)
        try:
            yield
        finally:
            scope.cancel()


async def finish_despite_cancellation(
    function: Callable[[], Awaitable[object]], seconds: float
) -> None:
    """Call it, and give it so many more seconds if the caller is cancelled meanwhile."""

    async def run() -> None:
        with scope:
            await function()
        is_done.set()

    scope, is_done = trio.CancelScope(shield=True), trio.Event()
    async with open_bare_nursery() as nursery:
        nursery.start_soon(run)
        try:
            await is_done.wait()
        finally:
            scope.deadline = trio.current_time() + seconds
