"""A Core subscription as a worker's source. The server keeps nothing, so nothing is settled."""

from collections.abc import Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any

import trio

from ..._common.content import Headers
from ..._common.errors import BrokerError
from ..._engine.connection import Connection
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import DEAD_PREFIX, Jobs
from .message import Msg
from .requests import ReplyTicket

_WAIT_FOR_A_STREAM = 0.25


def users_headers(headers: Headers) -> list[tuple[str, str]]:
    """Leave out the server's, which would have a copy refused, expired or taken for a repeat."""
    return [pair for pair in headers.items() if not pair[0].startswith(("Nats-", DEAD_PREFIX))]


class SubscriptionJobs(Jobs[Msg]):
    def __init__(
        self,
        connection: Connection[Any],
        subscription: BaseSubscription[Msg],
        submit_request: Callable[..., Awaitable[ReplyTicket]],
    ) -> None:
        super().__init__(connection, subscription, subscription._intake)
        self._connection = connection
        self._subscription = subscription
        self._submit_request = submit_request

    def open(self) -> AbstractAsyncContextManager[object]:
        return self._subscription._entered()

    def origin(self, message: Msg) -> str:
        return message.subject

    async def store_dead_letter(
        self, message: Msg, destination: str, notes: Iterable[tuple[str, str]]
    ) -> None:
        # As a request, since only then does the server say that nobody listens. That, like a
        # denial, comes ahead of the next PONG. No reply is needed, but a stream may refuse it.
        headers = [*notes, *users_headers(message.headers)]
        ticket = await self._submit_request(destination, message.data, headers=headers)
        try:
            await self._connection.link.protocol.round_trip()
            with trio.move_on_after(_WAIT_FOR_A_STREAM):
                await ticket.wait()
            if ticket.error is not None:
                raise ticket.error
            if ticket.reply is not None and ticket.reply.data.startswith(b'{"error":'):
                raise BrokerError(f"{destination!r} refused it: {ticket.reply.data[:200]!r}")
        finally:
            ticket.cancel()
