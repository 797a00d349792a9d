"""Transactions, whose commit returns only if the broker took every part.

A COMMIT's receipt is not enough for that: RabbitMQ sends it before the SENDs have been tried, and
ActiveMQ commits what is left after a malformed one. So where the dialect says when the answers will
come, each SEND asks for a receipt under the transaction's own name, and they are counted.
"""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import TYPE_CHECKING, Literal

import trio

from ..._common.content import HeadersLike, Payload
from ..._common.errors import ClientClosed, MoonlinkError, Timeout, restate
from ..._common.outcome import Outcome
from .message import Message
from .parcels import Command, Send, SendTicket, Settlement
from .receipts import TRANSACTION_PREFIX
from .sender import Sender, deadline_after

if TYPE_CHECKING:
    from .protocol import StompLink


class Ledger:
    """What the broker has said about one transaction's SENDs."""

    def __init__(self) -> None:
        self.unanswered = 0
        self.failure: MoonlinkError | None = None
        self.changes = trio.lowlevel.ParkingLot()

    def count(self, change: int) -> None:
        self.unanswered += change
        if not self.unanswered:
            self.wake()

    def doom(self, error: MoonlinkError) -> None:
        self.failure = self.failure or error
        self.wake()

    def wake(self) -> None:
        self.changes.unpark_all()


class _Part(Send):
    __slots__ = ("ledger",)
    in_transaction = True

    ledger: Ledger | None

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        super().on_settled(link)
        if self.ledger is not None and self.outcome is Outcome.NOT_SENT:
            self.ledger.count(-1)


class Transaction:
    """Sends and acknowledgements that take effect together. See `Client.transaction`."""

    def __init__(self, link: StompLink, name: str) -> None:
        self._link = link
        self._sender = link.sender
        self._name = name
        self._header = (("transaction", name),)
        self._ledger = Ledger()
        self._acknowledged: list[Message] = []
        self._is_open = True

    async def send(
        self,
        destination: str,
        body: Payload,
        *,
        headers: HeadersLike | None = None,
        persistent: bool = False,
        receipt: Literal[False] = False,
        timeout: float = 5.0,
    ) -> SendTicket:
        """Send a message that consumers see only after the commit.

        This returns once the frame is written. The arguments, and what cancelling leaves behind,
        are those of `Client.send`. A frame that may have been written is part of the transaction.
        ``receipt=True`` is a `ValueError`: the commit is what confirms it.
        """
        if receipt:
            raise ValueError(
                "there are no receipts inside a transaction: its commit confirms the sends"
            )
        deadline, link = deadline_after(timeout), self._link
        name = self._name if link.dialect.transaction_receipts else None
        frame = self._sender.encode(destination, body, headers, persistent, name, self._header)
        parcel = _Part(frame, None, deadline)
        parcel.ledger = self._ledger if name else None
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._sender.wait_for_room_on(link, parcel, deadline)
        self._require_open()
        if name:
            self._ledger.count(+1)
        link.outbox.put(parcel)
        await parcel.attend()
        return SendTicket(parcel)

    async def ack(self, message: Message, *, timeout: float = 5.0) -> None:
        """Acknowledge a message at the commit. After an abort it can be settled again.

        A cancelled call has done nothing. It raises what `Message.ack` does, and `ValueError` for a
        message that has been settled outside this transaction.
        """
        if not isinstance(message, Message):
            raise TypeError(f"ack takes the received Message itself, not {type(message).__name__}")
        deadline, source = deadline_after(timeout), message._source
        await trio.lowlevel.checkpoint()
        self._sender.require_accepting(self._link)
        self._sender.require_accepting(source.link)
        if source.link is not self._link:
            raise ValueError("the message was delivered to another client")
        _, covered = await source.queue(message, "ACK", self._header, None, deadline, self)
        self._acknowledged += covered

    def _require_open(self) -> None:
        if not self._is_open:
            raise ClientClosed("the transaction's block has ended", outcome=Outcome.NOT_SENT)

    async def _commit(self, deadline: float) -> None:
        link, sender = self._link, self._sender
        name = sender.new_id()
        frame = link.encode("COMMIT", (*self._header, ("receipt", name)))
        commit = Settlement(frame, name, deadline)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if link.dialect.transaction_receipts == "before commit":
                await self._wait_for_answers(deadline, Outcome.NOT_SENT)
            sender.require_accepting(link)
            if self._ledger.failure is not None:
                raise self._ledger.failure
            if not all(message._source.is_open for message in self._acknowledged):
                raise ClientClosed(
                    "the transaction was aborted, as it acknowledges a message whose "
                    "subscription has ended: commit inside the subscription's block",
                    outcome=Outcome.NOT_SENT,
                )
            link.outbox.put(commit, charge=False)
            await commit.attend()
        finally:
            if commit.outcome in (Outcome.PENDING, Outcome.NOT_SENT):
                self._abort()
            elif commit.outcome is Outcome.REJECTED:
                self._reopen_messages()
            else:
                for message in self._acknowledged:
                    message._source.forget([message])
        await self._wait_for_answers(deadline, Outcome.WRITTEN)
        if self._ledger.failure is not None:
            raise restate(self._ledger.failure, Outcome.WRITTEN)

    async def _wait_for_answers(self, deadline: float, outcome: Outcome) -> None:
        ledger = self._ledger
        with trio.move_on_at(deadline):
            while ledger.unanswered and ledger.failure is None:
                if self._link.cause is not None:
                    raise restate(self._link.cause, outcome)
                await ledger.changes.park()
            return
        raise Timeout(
            "the timeout ran out before the broker had answered the transaction's sends",
            outcome=outcome,
        )

    def _abort(self) -> None:
        self._link.post("ABORT", self._header)
        self._reopen_messages()

    def _reopen_messages(self) -> None:
        for message in self._acknowledged:
            message._source.reopen(message)


@asynccontextmanager
async def open_transaction(sender: Sender, timeout: float) -> AsyncIterator[Transaction]:
    deadline, name = deadline_after(timeout), sender.new_id(TRANSACTION_PREFIX)
    begin = Command(sender.connection.link.encode("BEGIN", {"transaction": name}), None)
    await trio.lowlevel.checkpoint()
    link = await sender.connection.admission.wait_for_room(1, begin.size, deadline, control=True)
    link.outbox.put(begin)
    transaction = Transaction(link, name)
    link.receipts.transactions[name] = transaction._ledger
    try:
        try:
            yield transaction
        except BaseException:
            transaction._abort()
            raise
        finally:
            transaction._is_open = False
        await transaction._commit(deadline_after(timeout))
    finally:
        del link.receipts.transactions[name]
