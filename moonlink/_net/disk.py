"""Reading the files that a connection needs, without blocking the loop."""

from collections.abc import Callable
from typing import TypeVar

import trio

_GivenT = TypeVar("_GivenT")
_ResultT = TypeVar("_ResultT")


async def off_loop(read: Callable[[_GivenT], _ResultT], given: _GivenT) -> _ResultT:
    # Under a limiter of its own, or a program with many busy threads could not reconnect.
    limiter = trio.CapacityLimiter(1)
    return await trio.to_thread.run_sync(read, given, abandon_on_cancel=True, limiter=limiter)
