"""A STOMP subscription as a worker's source."""

import math
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeAlias

import trio

from ..._common.errors import MoonlinkError
from ..._common.events import State
from ..._engine.connection import Connection
from ..._engine.lifecycle import STATES
from ..._engine.parcel import GRACE
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import Jobs
from .interest import Interest
from .message import Message

Forward: TypeAlias = Callable[..., Awaitable[object]]
"""The client's `forward`."""


class SubscriptionJobs(Jobs[Message]):
    def __init__(
        self,
        connection: Connection[Any],
        subscription: BaseSubscription[Message],
        interest: Interest,
        forward: Forward,
    ) -> None:
        super().__init__(connection, subscription, interest)
        self._interest = interest
        self._connection = connection
        self._subscription = subscription
        self._forward = forward
        self._will_unsubscribe = not subscription._opened

    @property
    def takes_back(self) -> bool:  # type: ignore[override]
        return self._interest.mode != "auto" and not self._interest.is_stream

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with self._subscription._entered():
            yield
        if self._connection.link.outbox.accepting:
            # So that whoever has waited for the worker finds its acknowledgements read.
            with (
                trio.move_on_after(self._connection.lifecycle.close_timeout),
                suppress(MoonlinkError),
            ):
                await self._connection.link.protocol.round_trip()

    def origin(self, message: Message) -> str:
        return message.destination

    def is_open(self, message: Message) -> bool:
        return not self.takes_back or (message._verdict is None and message._origin.is_open)

    async def wait_until_out_of_reach(self) -> None:
        endings = (State.CLOSED, State.RECONNECTING) if self.takes_back else (State.CLOSED,)
        await self._lifecycle.wait_for(lambda phase: STATES[phase] in endings)

    async def finish(self, message: Message) -> None:
        await self._settle(message, message.ack)

    async def give_up(self, message: Message, reason: str) -> None:
        await self._settle(message, partial(message.nack, requeue=False))

    async def put_back(self, message: Message) -> None:
        if not self.takes_back:
            await super().put_back(message)
        elif message._origin.sender.dialect.can_requeue and not self._will_unsubscribe:
            await self._settle(message, partial(message.nack, requeue=True))

    async def store_dead_letter(
        self, message: Message, destination: str, notes: Iterable[tuple[str, str]]
    ) -> None:
        await self._forward(message, destination, headers=notes, persistent=True)

    async def _settle(self, message: Message, settle: Callable[..., Awaitable[None]]) -> None:
        if self._interest.mode == "auto" or message._verdict is not None:
            return
        try:
            await settle(timeout=math.inf)
        except MoonlinkError as error:
            self.warn(
                f"a job from {message.destination!r} was not settled, and will come again: {error}"
            )
        except trio.Cancelled:
            with trio.move_on_after(GRACE, shield=True), suppress(MoonlinkError):
                await settle()
            raise
