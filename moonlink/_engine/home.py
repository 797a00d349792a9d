"""Where a client may be used: under trio, in the thread that entered its block."""

from collections.abc import Callable
from threading import get_ident

import trio


class Home:
    __slots__ = ("now", "thread")

    def __init__(self) -> None:
        self.thread = get_ident()
        self.now: Callable[[], float] = trio.current_time
        """`trio.current_time`, less the two calls with which that finds the clock."""

    def move_in(self) -> None:
        """Make the calling task's thread the client's."""
        if not trio.lowlevel.in_trio_task():
            raise RuntimeError(
                "moonlink needs trio, and this is not a trio task: start the program with "
                "trio.run(). To come from asyncio, see docs/threads.md in the manual"
            )
        self.thread, self.now = get_ident(), trio.lowlevel.current_clock().current_time

    def require(self) -> None:
        """Refuse another thread, which would take a task off its wait list and never wake it."""
        if get_ident() != self.thread:
            raise away_from_home()


def away_from_home() -> RuntimeError:
    return RuntimeError(
        "this call must be made in the client's own trio thread: from another, use "
        "trio.from_thread.run() or trio.from_thread.run_sync()"
    )
