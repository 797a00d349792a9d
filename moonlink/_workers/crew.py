"""Tasks that share one source of messages, each of which receives and handles one at a time.

A task that has received a message has it in hand, so a drain needs to be told nothing more. No
message is taken before there is a task to begin it.
"""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from .._common.errors import MoonlinkError
from .._engine.work import Intake

_MessageT = TypeVar("_MessageT")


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
    ) -> None:
        self.stopped = trio.Event()
        """Set once the source takes on nothing new."""
        self._source = source
        self._intake = intake
        self._handle = handle
        self._size = size
        self._hired = self._idle = 0
        self._disbanded = trio.Event()
        self._name = name
        self._on_end = on_end
        self._context = contextvars.copy_context()

    @property
    def free_places(self) -> int:
        return self._size - self._hired + self._idle

    def note_stopped(self) -> None:
        self.stopped.set()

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
