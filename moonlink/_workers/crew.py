"""Tasks that share one source of messages, each of which receives and handles one at a time.

A task that has received a message has it in hand, so a drain needs to be told nothing more. No
message is taken before there is a task to begin it.
"""

import contextvars
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import trio

from .._common.errors import MoonlinkError, SubscriptionClosed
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
        self._source = source
        self._intake = intake
        self._handle = handle
        self._size = size
        self._hired = self._idle = 0
        self._disbanded = trio.Event()
        self._name = name
        self._on_end = on_end
        self._context = contextvars.copy_context()

    async def run(self, nursery: trio.Nursery) -> None:
        """Return once the source has ended, and every handler has."""
        self._nursery = nursery
        self._intake.mark_iterated(self._hire)
        try:
            self._hire()
            await self._disbanded.wait()
        finally:
            self._intake.mark_iterated()

    def _hire(self) -> None:
        self._hired += 1
        self._idle += 1
        self._context.run(lambda: self._nursery.start_soon(self._work, name=self._name))

    async def _work(self) -> None:
        context = trio.lowlevel.current_task().context
        while self._is_untouched(context):
            try:
                message = await self._source.receive()
            except MoonlinkError as ending:
                self._on_end(None if isinstance(ending, SubscriptionClosed) else ending)
                break
            self._idle -= 1
            if not self._idle and self._hired < self._size:
                self._hire()
            await self._handle(message)
            del message
            self._idle += 1
        else:
            self._hire()  # What one handler has set must not be seen by the next.
        self._hired -= 1
        self._idle -= 1
        if not self._hired:
            self._disbanded.set()

    def _is_untouched(self, context: contextvars.Context) -> bool:
        original = self._context
        return len(context) == len(original) and all(
            context.get(variable, self) is value for variable, value in original.items()
        )
