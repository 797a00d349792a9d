"""Transactions, whose commit returns only if the broker took every part.

A COMMIT's receipt is not enough for that: RabbitMQ sends it before the SENDs have been tried, and
ActiveMQ commits what is left after a malformed one. So where the dialect says when the answers will
come, each SEND asks for a receipt, all under one id, and they are counted.

RabbitMQ would also carry out the ACKs of a transaction whose SEND it then refuses. So there they go
into a second transaction, which is committed once the SENDs of the first are confirmed.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Unpack

import trio

from ..._common.content import HeadersLike, Payload
from ..._common.errors import (
    BrokerError,
    ClientClosed,
    MoonlinkError,
    Outcome,
    Timeout,
    restate,
    told,
)
from ..._engine.connection import Connection
from ..._engine.reports import traceable
from .headers import Pairs, SendOptions
from .message import AckState, Message, Origin, ack_state, forwarded, origin_of
from .parcels import TRANSACTION_PREFIX, Command, Send, SendTicket, Settlement, TransactionState
from .protocol import StompProtocol
from .sender import Sender, deadline_after

_BEGIN_BYTES = 64  # No name of ours makes the frame longer.


class _Part(Send):
    __slots__ = ()
    in_transaction = True


class Transaction:
    """Sends and acknowledgements that take effect together. See `Client.transaction`."""

    def __init__(self, transaction: "_OpenTransaction") -> None:
        self._open = transaction
        self._reports = transaction.sender.reports

    @traceable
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
        deadline, sender = deadline_after(timeout), self._open.sender
        frame = sender.encode_send(
            destination, body, headers, persistent, options, self._open.receipt, self._open.header
        )
        parcel = _Part(frame, None, deadline)
        sender.outbox.thread_guard.require()
        await trio.lowlevel.checkpoint_if_cancelled()
        await sender.wait_for_room(parcel, deadline)
        self._open.tx_state.admit("SEND", 1)
        if sender.known_queues is not None and sender.known_queues.must_wait_for(destination):
            self._open.unchecked.add(destination)
        await self._open.put(parcel)
        return SendTicket(parcel)

    async def forward(
        self,
        message: Message,
        destination: str,
        *,
        headers: HeadersLike | None = None,
        persistent: bool = True,
        timeout: float = 5.0,
        **options: Unpack[SendOptions],
    ) -> SendTicket:
        """`send` a copy of a message, as `Client.forward` makes it. With `ack`, that moves it.

        Cancelling it is like cancelling `send`.
        """
        body, copied = forwarded(message, self._open.sender.dialect, headers, options)
        return await self.send(
            destination, body, headers=copied, persistent=persistent, timeout=timeout, **options
        )

    async def ack(self, message: Message, *, timeout: float = 5.0) -> None:
        """Acknowledge a message at the commit. After an abort it can be settled again.

        A cancelled call has done nothing. It raises what `Message.ack` does, and `ValueError` for a
        message that has been settled outside this transaction, or on Artemis.
        """
        if not isinstance(message, Message):
            raise TypeError(f"ack takes the received Message itself, not {type(message).__name__}")
        if not (dialect := self._open.sender.dialect).acks_in_transactions:
            raise ValueError(
                f"{dialect.title} acts on an ACK at once, even if its transaction then aborts: "
                "call message.ack() after the transaction's block"
            )
        await self._open.ack(message, timeout)


class _OpenTransaction:
    """One transaction, from its BEGIN to its COMMIT or ABORT."""

    def __init__(self, sender: Sender, id: str) -> None:
        self.sender = sender
        is_answered = sender.dialect.gives_receipts and sender.dialect.transaction_receipts
        self.receipt = id if is_answered else None
        self._name = sender.spare_transaction_names.pop() if sender.spare_transaction_names else id
        self.header: Pairs = (("transaction", self._name),)
        self._acks_go_last = is_answered == "after commit"
        self._ack_header: Pairs = self.header
        self.unchecked: set[str] = set()  # Queues that may not exist.
        self.tx_state = TransactionState(sender.dialect.most_transaction_frames)
        self._begun = self.tx_state.begun
        self._begun.append(self.header)
        self._acknowledged: list[tuple[Origin, AckState]] = []

    async def put(self, parcel: _Part, *, charge: bool = True) -> None:
        if self.receipt:
            self.tx_state.count(+1)
            parcel.on_settled(self._uncount_if_withdrawn)
        self.sender.outbox.put(parcel, charge=charge)
        await parcel.attend()

    async def ack(self, message: Message, timeout: float) -> None:
        deadline, origin = deadline_after(timeout), origin_of(message)
        self.sender.outbox.thread_guard.require()
        await trio.lowlevel.checkpoint()
        self.sender.require_accepting()
        origin.sender.require_accepting()
        if origin.sender is not self.sender:
            raise ValueError("the message was delivered to another client")
        self.tx_state.require_open()
        if self._acks_go_last and self._ack_header is self.header:
            _require_free_transaction(self.sender)
            self._ack_header = (("transaction", f"{self._name}acks"),)
            self._begun.append(self._ack_header)
            self.sender.post("BEGIN", self._ack_header)
        header = self._ack_header
        _, covered = await origin.queue(
            ack_state(message), "ACK", header, None, deadline, self.tx_state
        )
        self._acknowledged += [(origin, each) for each in covered]

    def _uncount_if_withdrawn(self, part: _Part) -> None:
        if part.outcome is Outcome.NOT_SENT:
            self.tx_state.count(-1)

    async def commit(self, timeout: float) -> None:
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            deadline = deadline_after(timeout)
            if (known_queues := self.sender.known_queues) is not None:
                for destination in self.unchecked:
                    await known_queues.require(destination, deadline)
            if self.sender.dialect.transaction_receipts == "before commit":
                await self._wait_for_answers(deadline, Outcome.NOT_SENT)
            self.sender.require_accepting()
            if self.tx_state.failure is not None:
                raise told(self.tx_state.failure)
            await self._send_commit(self.header, deadline)
            await self._confirm_sends(deadline)
            if self._ack_header in self._begun:
                await self._commit_acks(deadline)
        finally:
            self.abort()

    async def _confirm_sends(self, deadline: float) -> None:
        try:
            await self._wait_for_answers(deadline, Outcome.WRITTEN)
            if self.tx_state.failure is not None:
                raise told(self.tx_state.failure)
        except MoonlinkError as error:
            acks = ", and acknowledged nothing" if self._ack_header in self._begun else ""
            raise _in_part(error, f"may have delivered some of its sends{acks}") from error

    async def _commit_acks(self, deadline: float) -> None:
        try:
            self.sender.require_accepting()
            await self._send_commit(self._ack_header, deadline)
        except MoonlinkError as error:
            effect = "delivered its sends, but the messages that it acknowledged may come again"
            raise _in_part(error, effect) from error

    async def _send_commit(self, header: Pairs, deadline: float) -> None:
        if not all(origin.is_open for origin, _ in self._acknowledged):
            raise ClientClosed(
                "the transaction acknowledges a message whose subscription has ended: "
                "commit inside the subscription's block",
                outcome=Outcome.NOT_SENT,
            )
        commit = Settlement(*self.sender.confirmed("COMMIT", header), deadline)
        commit.on_settled(partial(self._note_commit, header))
        self.sender.outbox.put(commit, charge=False)
        await commit.attend()

    def _note_commit(self, header: Pairs, commit: Settlement) -> None:
        if commit.outcome is Outcome.NOT_SENT:
            return
        self._begun.remove(header)
        if commit.error is None:
            self._spare_name()
        if header is self._ack_header and commit.outcome is not Outcome.REJECTED:
            for origin, state in self._acknowledged:
                origin.forget([state])
            self._acknowledged.clear()

    async def _wait_for_answers(self, deadline: float, outcome: Outcome) -> None:
        tx_state = self.tx_state
        with trio.move_on_at(deadline):
            while tx_state.unanswered and tx_state.failure is None:
                if (cause := self.sender.outbox.cause) is not None:
                    raise restate(cause, outcome)
                await tx_state.changes.wait()
            return
        raise Timeout(
            "the timeout ran out before the broker had answered the transaction's sends",
            outcome=outcome,
        )

    def abort(self) -> None:
        """Undo whatever has not been committed."""
        for header in self._begun:
            self.sender.post("ABORT", header)
            self._spare_name()
        for origin, state in self._acknowledged:
            origin.reopen(state)

    def _spare_name(self) -> None:
        if self.sender.dialect.keeps_transaction_names:
            self.sender.spare_transaction_names.append(self._name)


def _require_free_transaction(sender: Sender) -> None:
    """The broker's own refusal names no frame, and so would fail every open transaction."""
    if sender.count_free_transactions() <= 0:
        raise BrokerError(
            f"{sender.dialect.title} allows {sender.dialect.most_transactions} open transactions "
            "on a connection, and one that acknowledges messages counts as two",
            outcome=Outcome.NOT_SENT,
        )


def _in_part(cause: MoonlinkError, effect: str) -> MoonlinkError:
    error = restate(cause, Outcome.WRITTEN)
    error.args = (f"the commit may have taken effect in part: it {effect}: {cause}",)
    return told(error)


@asynccontextmanager
async def open_transaction(
    connection: Connection[StompProtocol], timeout: float
) -> AsyncIterator[Transaction]:
    async with _begin(connection, timeout) as transaction:
        yield Transaction(transaction)


@asynccontextmanager
async def _begin(
    connection: Connection[StompProtocol], timeout: float
) -> AsyncIterator[_OpenTransaction]:
    connection.thread_guard.require()
    deadline = deadline_after(timeout)
    await trio.lowlevel.checkpoint()
    link = await connection.wait_for_room(1, _BEGIN_BYTES, deadline, control=True)
    sender = link.protocol.sender
    _require_free_transaction(sender)
    id = sender.new_id(TRANSACTION_PREFIX)
    transaction = _OpenTransaction(sender, id)
    link.outbox.put(Command(sender.encode("BEGIN", transaction.header), None))
    sender.receipts.transactions[id] = transaction.tx_state
    try:
        try:
            yield transaction
        except BaseException:
            transaction.abort()
            raise
        finally:
            transaction.tx_state.is_open = False
        await transaction.commit(timeout)
    finally:
        del sender.receipts.transactions[id]


async def replace_message(
    connection: Connection[StompProtocol],
    message: Message | None,
    frames: list[Callable[[Pairs], bytes]],
    timeout: float,
) -> None:
    """Send a worker's copies and acknowledge their original in one step.

    Each frame is made with the transaction's headers. The worker's concurrency is their budget.
    """
    async with _begin(connection, timeout) as transaction:
        headers = (*transaction.header, ("receipt", transaction.receipt or ""))
        for encode_with in frames:
            transaction.sender.require_accepting()
            part = _Part(encode_with(headers), None, deadline_after(timeout))
            await transaction.put(part, charge=False)
        if message is not None:
            await Transaction(transaction).ack(message, timeout=timeout)
