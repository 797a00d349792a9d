"""Transactions, whose commit returns only if the broker took every part.

A COMMIT's receipt is not enough for that: RabbitMQ sends it before the SENDs have been tried, and
ActiveMQ commits what is left after a malformed one. So where the dialect says when the answers will
come, each SEND asks for a receipt, all under one id, and they are counted.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Unpack

import trio

from ..._common.content import HeadersLike, Payload
from ..._common.errors import ClientClosed, Timeout, restate, told
from ..._common.outcome import Outcome
from ..._engine.connection import Connection
from .message import Message
from .parcels import Command, Send, SendTicket, Settlement
from .protocol import StompProtocol
from .receipts import TRANSACTION_PREFIX, Ledger
from .sender import Sender, deadline_after
from .spelling import SendOptions

_BEGIN_BYTES = 64  # No name of ours makes the frame longer.


class _Part(Send):
    __slots__ = ()
    in_transaction = True


class Transaction:
    """Sends and acknowledgements that take effect together. See `Client.transaction`."""

    def __init__(self, sender: Sender, id: str) -> None:
        self._sender = sender
        is_answered = sender.dialect.gives_receipts and sender.dialect.transaction_receipts
        self._receipt = id if is_answered else None
        self._name = sender.spare_transaction_names.pop() if sender.spare_transaction_names else id
        self._header = (("transaction", self._name),)
        self._ledger = Ledger()
        self._acknowledged: list[Message] = []

    async def send(
        self,
        destination: str,
        body: Payload | str,
        *,
        headers: HeadersLike | None = None,
        persistent: bool = True,
        timeout: float = 5.0,
        **options: Unpack[SendOptions],
    ) -> SendTicket:
        """Send a message that consumers see only after the commit.

        This returns once the frame is written. The arguments, and what cancelling leaves behind,
        are those of `Client.send`. A frame that may have been written is part of the transaction.
        """
        deadline, sender = deadline_after(timeout), self._sender
        if (telemetry := sender.reports.telemetry) and (traced := telemetry.intercept(self.send)):
            return await traced(
                destination,
                body,
                headers=headers,
                persistent=persistent,
                timeout=timeout,
                **options,
            )
        name = self._receipt
        frame = sender.encode_send(
            destination, body, headers, persistent, options, name, self._header
        )
        parcel = _Part(frame, None, deadline)
        sender.outbox.home.require()
        await trio.lowlevel.checkpoint_if_cancelled()
        await sender.wait_for_room(parcel, deadline)
        self._ledger.require_open()
        if name:
            self._ledger.count(+1)
            parcel.on_settled(self._uncount_if_withdrawn)
        sender.outbox.put(parcel)
        await parcel.attend()
        return SendTicket(parcel)

    async def ack(self, message: Message, *, timeout: float = 5.0) -> None:
        """Acknowledge a message at the commit. After an abort it can be settled again.

        A cancelled call has done nothing. It raises what `Message.ack` does, and `ValueError` for a
        message that has been settled outside this transaction, or on Artemis.
        """
        if not isinstance(message, Message):
            raise TypeError(f"ack takes the received Message itself, not {type(message).__name__}")
        if not (dialect := self._sender.dialect).acks_in_transactions:
            raise ValueError(
                f"{dialect.title} acts on an ACK at once, even if its transaction then aborts: "
                "call message.ack() after the transaction's block"
            )
        deadline, origin = deadline_after(timeout), message._origin
        self._sender.outbox.home.require()
        await trio.lowlevel.checkpoint()
        self._sender.require_accepting()
        origin.sender.require_accepting()
        if origin.sender is not self._sender:
            raise ValueError("the message was delivered to another client")
        _, covered = await origin.queue(message, "ACK", self._header, None, deadline, self._ledger)
        self._acknowledged += covered

    def _uncount_if_withdrawn(self, part: _Part) -> None:
        if part.outcome is Outcome.NOT_SENT:
            self._ledger.count(-1)

    async def _commit(self, deadline: float) -> None:
        sender = self._sender
        commit = Settlement(*sender.confirmed("COMMIT", self._header), deadline)
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            if sender.dialect.transaction_receipts == "before commit":
                await self._wait_for_answers(deadline, Outcome.NOT_SENT)
            sender.require_accepting()
            if self._ledger.failure is not None:
                raise told(self._ledger.failure)
            if not all(message._origin.is_open for message in self._acknowledged):
                raise ClientClosed(
                    "the transaction was aborted, as it acknowledges a message whose "
                    "subscription has ended: commit inside the subscription's block",
                    outcome=Outcome.NOT_SENT,
                )
            sender.outbox.put(commit, charge=False)
            await commit.attend()
        finally:
            if commit.outcome in (Outcome.PENDING, Outcome.NOT_SENT):
                self._abort()
            elif commit.outcome is Outcome.REJECTED:
                self._reopen_messages()
            else:
                for message in self._acknowledged:
                    message._origin.forget([message])
        self._spare_name()
        await self._wait_for_answers(deadline, Outcome.WRITTEN)
        if self._ledger.failure is not None:
            raise told(restate(self._ledger.failure, Outcome.WRITTEN))

    async def _wait_for_answers(self, deadline: float, outcome: Outcome) -> None:
        ledger = self._ledger
        with trio.move_on_at(deadline):
            while ledger.unanswered and ledger.failure is None:
                if (cause := self._sender.outbox.cause) is not None:
                    raise restate(cause, outcome)
                await ledger.changes.wait()
            return
        raise Timeout(
            "the timeout ran out before the broker had answered the transaction's sends",
            outcome=outcome,
        )

    def _abort(self) -> None:
        self._sender.post("ABORT", self._header)
        self._spare_name()
        self._reopen_messages()

    def _spare_name(self) -> None:
        if self._sender.dialect.keeps_transaction_names:
            self._sender.spare_transaction_names.append(self._name)

    def _reopen_messages(self) -> None:
        for message in self._acknowledged:
            message._origin.reopen(message)


@asynccontextmanager
async def open_transaction(
    connection: Connection[StompProtocol], timeout: float
) -> AsyncIterator[Transaction]:
    connection.home.require()
    deadline = deadline_after(timeout)
    await trio.lowlevel.checkpoint()
    link = await connection.wait_for_room(1, _BEGIN_BYTES, deadline, control=True)
    sender = link.protocol.sender
    id = sender.new_id(TRANSACTION_PREFIX)
    transaction = Transaction(sender, id)
    link.outbox.put(Command(sender.encode("BEGIN", transaction._header), None))
    sender.receipts.transactions[id] = transaction._ledger
    try:
        try:
            yield transaction
        except BaseException:
            transaction._abort()
            raise
        finally:
            transaction._ledger.is_open = False
        await transaction._commit(deadline_after(timeout))
    finally:
        del sender.receipts.transactions[id]
