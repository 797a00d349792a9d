"""A STOMP subscription as a worker's source."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import trio

from ..._common.content import printable
from ..._common.errors import MoonlinkError
from ..._common.events import State
from ..._engine.connection import Connection
from ..._engine.lifecycle import STATES
from ..._engine.parcel import GRACE
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import DEAD_PREFIX, Jobs
from .dialects import is_the_brokers
from .message import Message

_UNSENDABLE = re.compile(r"[\0\r]")


class SubscriptionJobs(Jobs[Message]):
    def __init__(
        self,
        connection: Connection[Any],
        subscription: BaseSubscription[Message],
        send: Callable[..., Awaitable[object]],
        *,
        acknowledges: bool,
    ) -> None:
        super().__init__(connection, subscription, subscription._intake)
        self.takes_back = acknowledges
        self._connection = connection
        self._subscription = subscription
        self._send = send
        self._will_unsubscribe = not subscription._opened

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
        headers = [
            (_sendable(name), _sendable(value))
            for name, value in message.headers.items()
            if name and not (is_the_brokers(name) or name.startswith(DEAD_PREFIX))
        ]
        await self._send(
            destination, message.body, headers=[*notes, *headers], persistent=True, receipt=True
        )

    async def _settle(self, message: Message, settle: Callable[..., Awaitable[None]]) -> None:
        if not self.takes_back or message._verdict is not None:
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


def _sendable(text: str) -> str:
    return _UNSENDABLE.sub(lambda found: printable(found[0]), text)
