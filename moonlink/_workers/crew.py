"""Tasks that share one source of messages, each of which receives and handles one at a time.

A task that has received a message has it in hand, so a drain needs to be told nothing more. No
message is taken before there is a task to begin it.
"""

import contextvars
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import trio

from .._common.errors import MoonlinkError
from .._engine.waiting import Line
from .._engine.work import Intake

_MessageT = TypeVar("_MessageT")

_MOST_EXTRA_PLACES = 1024
_MOST_EXTRA_BYTES = 64 * 2**20


class Crew(Generic[_MessageT]):
    """Starts tasks as they are needed, up to ``size``. ``handle`` must raise no `Exception`."""

    def __init__(
        self,
        source: trio.abc.ReceiveChannel[_MessageT],
        intake: Intake,
        handle: Callable[[_MessageT], Awaitable[None]],
        *,
        size: int,
        name: object,
        on_end: Callable[[MoonlinkError | None], None],
        on_stop: Callable[[], None] = lambda: None,
    ) -> None:
        self.note_stopped = on_stop
        self._source = source
        self._intake = intake
        self._handle = handle
        self._size = size
        self._hired = self._idle = self._extra_places = self._extra_bytes = 0
        self._disbanded = trio.Event()
        self._name = name
        self._on_end = on_end
        self._context = contextvars.copy_context()

    @property
    def free_places(self) -> int:
        return max(self._size - self._hired + self._idle, 0)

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

    def _resize(self, places: int, size: int) -> None:
        self._size += places
        self._extra_places += places
        self._extra_bytes += size
        if not self._idle and self._hired < self._size:
            self.hire()

    async def run(self, nursery: trio.Nursery) -> None:
        """Return once the source has ended, and every handler has."""
        self._nursery = nursery
        self._intake.assign(self)
        try:
            self.hire()
            await self._disbanded.wait()
        finally:
            self._intake.assign(None)

    def hire(self) -> None:
        self._hired += 1
        self._idle += 1
        self._context.run(lambda: self._nursery.start_soon(self._work, name=self._name))

    async def _work(self) -> None:
        context = trio.lowlevel.current_task().context
        while self._is_untouched(context):
            try:
                message = await self._source.__anext__()
            except StopAsyncIteration:
                self._on_end(None)
                break
            except MoonlinkError as ending:
                self._on_end(ending)
                break
            self._idle -= 1
            if not self._idle and self._hired < self._size:
                self.hire()
            await self._handle(message)
            del message
            self._idle += 1
            if self._hired > self._size:
                break
        else:
            self.hire()  # What one handler has set must not be seen by the next.
        self._hired -= 1
        self._idle -= 1
        if not self._hired:
            self._disbanded.set()

    def _is_untouched(self, context: contextvars.Context) -> bool:
        original = self._context
        if len(context) != len(original):
            return False
        for variable, value in original.items():  # noqa: SIM110 (a generator would be dear here)
            if context.get(variable, self) is not value:
                return False
        return True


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
