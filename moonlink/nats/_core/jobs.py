"""A Core subscription as a worker's source. The server keeps nothing, so nothing is settled."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, Literal, NoReturn, TypeAlias

import trio

from ..._common.errors import BrokerError
from ..._engine.connection import Connection
from ..._engine.subscription import BaseSubscription, entered, registration_of
from ..._workers import records
from ..._workers.jobs import Job, JobChannel, Jobs
from .._wire import decoder
from .._wire.encoder import header_block
from .message import Msg
from .requests import ReplyTicket, Request

Submit: TypeAlias = Callable[[str, bytes, records.Pairs, float], Awaitable[Request]]
"""Queues a request with a subject, body, headers and timeout."""

_SECONDS_TO_SEND = 5.0
_WAIT_FOR_A_STREAM = 0.25
_MOST_HEADER_BYTES = 60 * 2**10  # A stream takes 64 KiB.
_ROOM_FOR_THE_SERVER = 1024
"""What storing a copy and reading it back may add to it."""


def is_servers(name: str) -> bool:
    """Whether this header would have a copy refused, expired or taken for a repeat."""
    return name.startswith("Nats-")


def copies_of(msg: decoder.Msg, id: str, notes: records.Pairs, limit: int) -> list[records.Copy]:
    """Return the messages of at most ``limit`` bytes that together hold all of a job."""
    notes = [*notes, *records.identifying_headers(id, msg.subject)]
    headers = [*notes, *records.renamed(msg.headers, is_servers)]
    room = limit - min(_ROOM_FOR_THE_SERVER, limit // 3)
    with suppress(ValueError):  # A header that cannot be sent goes into a part.
        size = len(header_block(headers))
        if not msg.headers.malformed and size <= min(room - len(msg.data), _MOST_HEADER_BYTES):
            return [records.Copy(headers, msg.data)]
    # Reading a part back makes it a third larger.
    return records.in_parts(id, notes, msg.header_block, msg.data, max(room * 2 // 3, 1))


class SubscriptionJobs(Jobs[Msg]):
    redelivers = False

    def __init__(
        self,
        connection: Connection[Any],
        subscription: BaseSubscription[Msg],
        submit: Submit,
        dead_letter: str | Literal[False] | None,
    ) -> None:
        super().__init__(connection)
        self.channel = JobChannel(
            subscription, registration_of(subscription), lambda m: _Job(self, m)
        )
        self._dead_letter = dead_letter
        self._connection = connection
        self._subscription = subscription
        self._submit = submit

    def open(self) -> AbstractAsyncContextManager[object]:
        return entered(self._subscription)

    def dead_letters(self) -> NoReturn:
        raise ValueError(
            "Core NATS keeps no dead letters. If a stream stores their subject, read that stream"
        )

    async def store_dead_letter(self, message: Msg, record: records.Record) -> str | None:
        subject = self._dead_letter
        # A source that takes its own dead letters would go round for ever.
        if not subject or subject == message.subject:
            return None
        notes = record.dead_letter_headers(message.subject)
        limit = self._connection.link.outbox.largest_message
        for copy in copies_of(message, records.new_id(), notes, limit):
            await self._send(subject, copy)
        return repr(subject)

    async def _send(self, subject: str, copy: records.Copy) -> None:
        # As a request, since only then does the server say that nobody listens. That, like a
        # denial, comes ahead of the next PONG. No reply is needed, but a stream may refuse it.
        ticket = ReplyTicket(await self._submit(subject, copy.body, copy.headers, _SECONDS_TO_SEND))
        try:
            await self._connection.link.protocol.round_trip()
            with trio.move_on_after(_WAIT_FOR_A_STREAM):
                await ticket.wait()
            if ticket.error is not None:
                raise ticket.error
            if ticket.reply is not None and ticket.reply.data.startswith(b'{"error":'):
                raise BrokerError(f"{subject!r} refused it: {ticket.reply.data[:200]!r}")
        finally:
            ticket.cancel()


class _Job(Job[Msg]):
    def __init__(self, jobs: SubscriptionJobs, message: Msg) -> None:
        super().__init__(message)
        self._jobs = jobs

    @property
    def origin(self) -> str:
        return self.message.subject

    async def store_dead_letter(self) -> str | None:
        return await self._jobs.store_dead_letter(self.message, self.record)
