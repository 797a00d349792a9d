"""Atomic batches: messages that a stream stores all together, or not at all."""

import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import NamedTuple, Unpack

import trio

from ..._common.blocks import async_block
from ..._common.content import HeadersLike, Payload, snapshot
from ..._common.errors import MessageTooLarge, MoonlinkError, NoResponders, Outcome, restate
from ..._common.options import require_seconds
from ..._engine.reports import traceable
from .._core.message import Msg
from .._core.sender import require_payload_fits
from .._wire.encoder import header_block, publish_head
from .api import Api
from .errors import JetStreamError, NotSupported
from .publishing import (
    BatchPublishOptions,
    PubAck,
    acknowledgement,
    no_stream,
    publish_headers,
)

_INCOMPLETE = 10176


class _Message(NamedTuple):
    subject: str
    data: bytes
    fields: list[tuple[str, str]]


class _Staging:
    """One batch, as its stream holds it until the commit."""

    def __init__(self, api: Api, timeout: float, *, holds_back: bool) -> None:
        self._api = api
        self._timeout = timeout
        self._holds_back = holds_back
        """Before 2.14 only a message can commit, so the latest one waits here."""
        self._id = secrets.token_hex(16)
        self._turn = trio.Lock()
        self._latest: _Message | None = None
        self._staged = 0
        self._first_subject: str | None = None
        """Set for as long as the server may be holding the batch open."""
        self._is_open = True
        self._failure: MoonlinkError | None = None
        self.ack: PubAck | None = None

    async def add(self, message: _Message) -> None:
        try:
            await self._add(message)
        except trio.Cancelled:
            self._failure = self._failure or JetStreamError(
                "the batch was not stored: a publish was cancelled", outcome=Outcome.NOT_SENT
            )
            raise

    async def _add(self, message: _Message) -> None:
        async with self._turn:
            if not self._is_open:
                raise RuntimeError("a batch takes messages only inside its block")
            self._raise_if_failed()
            if self._holds_back:  # It is sent by a later call, which must not fail in its place.
                self._require_sendable(message)
            if due := (self._latest if self._holds_back else message):
                await self._stage(due)
            self._latest = message

    def _require_sendable(self, message: _Message) -> None:
        api, own = self._api, [*self._numbered(self._staged + 2), ("Nats-Batch-Commit", "1")]
        publish_head(message.subject)
        size = len(header_block(own + message.fields, api.sender.utf8_headers)) + len(message.data)
        require_payload_fits(api.connection.link.outbox, size)

    async def _stage(self, message: _Message) -> None:
        if not self._staged:
            publish_head(message.subject)  # Closing the batch must not fail on a bad one.
            self._first_subject = message.subject
        try:
            reply = await self._send(message)
            if reply.data:  # A stream that keeps the message for the commit answers with nothing.
                ack = self._read(message, reply)
                raise NotSupported(
                    f"{ack.stream!r} has stored one message of a batch by itself: "
                    "a batch needs nats-server 2.12 or later",
                    outcome=Outcome.CONFIRMED,
                )
        except MoonlinkError as error:
            if not (self._staged or error.outcome_unknown):
                self._first_subject = None
            if isinstance(error, MessageTooLarge):
                raise
            if error.outcome_unknown:  # Whatever became of this message, no commit follows it.
                error.outcome = Outcome.NOT_SENT
            self._failure = restate(error)
            raise
        self._staged += 1

    async def commit(self) -> None:
        async with self._turn:
            self._is_open = False
            self._raise_if_failed()
            if (last := self._latest) is None:
                return
            if not self._holds_back:
                last = _Message(last.subject, b"", [])
            commit = ("Nats-Batch-Commit", "1" if self._holds_back else "eob")
            self.ack = self._read(last, await self._send(last, commit))

    def close(self) -> None:
        self._is_open = False
        if self.ack is None and self._first_subject is not None:
            # A stream has few places for open batches. A gap in the numbers frees this one now.
            with suppress(MoonlinkError):  # Failing that, the server's own timer does.
                gap = self._numbered(self._staged + 3)
                self._api.publish_nowait(self._first_subject, headers=gap)
        self._latest = None

    def _raise_if_failed(self) -> None:
        if self._failure is not None:
            raise restate(self._failure)

    def _numbered(self, number: int) -> list[tuple[str, str]]:
        return [("Nats-Batch-Id", self._id), ("Nats-Batch-Sequence", str(number))]

    async def _send(self, message: _Message, *commit: tuple[str, str]) -> Msg:
        # A message that is copied from another batch must not end this one.
        given = [pair for pair in message.fields if not pair[0].startswith("Nats-Batch-")]
        fields = [*self._numbered(self._staged + 1), *commit, *given]
        try:
            return await self._api.request(
                message.subject, message.data, headers=fields, timeout=self._timeout
            )
        except NoResponders:
            raise no_stream(message.subject) from None

    def _read(self, message: _Message, reply: Msg) -> PubAck:
        try:
            return acknowledgement(message.subject, reply)
        except JetStreamError as error:
            if error.err_code == _INCOMPLETE:
                error.args = (
                    f"{error}. The server has abandoned the batch: it was idle for too long (10 s "
                    "by default), its subjects are in several streams, or the leader has changed",
                )
            raise


class Batch:
    """Messages for one stream that are stored together, made by `JetStream.batch`."""

    def __init__(self, api: Api, staging: _Staging) -> None:
        self._reports = api.reports
        self._staging = staging

    @property
    def ack(self) -> PubAck | None:
        """The acknowledgement of the last message. `None` until committed, and if it was empty."""
        return self._staging.ack

    @traceable
    async def publish(
        self,
        subject: str,
        data: Payload = b"",
        *,
        headers: HeadersLike | None = None,
        **options: Unpack[BatchPublishOptions],
    ) -> None:
        """Add a message. Its `BatchPublishOptions` count at the commit.

        Only the first message may have ``expected_last_seq``. A bad argument or `MessageTooLarge`
        leaves the batch as it was. After any other error, or a cancellation, nothing of the batch
        is stored, and its block raises too.
        """
        fields = publish_headers(headers, options, BatchPublishOptions)
        return await self._staging.add(_Message(subject, snapshot(data), fields or []))


@async_block
async def open_batch(api: Api, timeout: float) -> AsyncIterator[Batch]:
    require_seconds("timeout", timeout)
    await api.require_level(2, "an atomic batch")
    try:
        await api.require_level(4, "a commit with no message")
    except NotSupported:
        holds_back = True
    else:
        holds_back = False
    staging = _Staging(api, timeout, holds_back=holds_back)
    try:
        yield Batch(api, staging)
        await staging.commit()
    finally:
        staging.close()
