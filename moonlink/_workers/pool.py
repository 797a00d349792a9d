"""Tasks that share one source of messages, each of which receives and handles one at a time.

Each runs an ``async for``, which is what a drain waits for. No message is taken before there is a
task to begin it.
"""

import contextvars
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import trio

from .._common.errors import MoonlinkError
from .._engine.drain import DRAIN_VARIABLES, Drainable
from .._engine.tasks import Line

_MessageT = TypeVar("_MessageT")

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
