"""The kinds of frame that STOMP hands to the outbox, and the receipts that settle them."""

import math
from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import ClassVar

import trio

from ..._common.errors import ClientClosed, MoonlinkError, Outcome, Timeout, restate, told
from ..._engine.handler import note_raised
from ..._engine.outbox import Outbox
from ..._engine.parcel import OUT, QUEUED, WRITING, Parcel, Ticket
from ..._engine.reports import Reports
from ..._engine.tasks import WaitList
from .headers import Pairs

_STILL = {QUEUED: "still queued", WRITING: "being written", OUT: "waiting for its answer"}

NO_RECEIPTS_HINT = (
    "; no RECEIPT has ever come on this link, so if the broker sends none, as Spring's simple "
    "broker does, use connect(receipts=False)"
)


class Outbound(Parcel):
    """Frames that share one fate, of which the last may ask for a receipt."""

    __slots__ = ("_receipts_come", "receipt", "sends_before")

    fails_flush = False  # Its caller is waiting, and hears of a failure first-hand.

    sends_before: int
    """How many SENDs that wait for no receipt had been offered before it."""

    def __init__(
        self, frames: bytes, receipt: str | None, deadline: float = math.inf, waits: bool = True
    ) -> None:
        """Unless it ``waits``, it is done once written, and its receipt is for `flush` alone."""
        awaits_answer = receipt is not None and bool(waits)
        Parcel.__init__(self, (frames,), len(frames), (None,), deadline, awaits_answer)
        self.receipt = receipt

    def note_offered(self, sends_before: int, receipts_come: bool) -> None:
        self.sends_before = sends_before
        self._receipts_come = receipts_come

    def on_receipt(self) -> None:
        self.confirm()

    def timed_out(self) -> Timeout:
        hint = NO_RECEIPTS_HINT if self.stage == OUT and not self._receipts_come else ""
        return Timeout(f"the timeout ran out with the frame {_STILL[self.stage]}{hint}")


class Command(Outbound):
    """Anything but a SEND."""

    __slots__ = ()
    is_message = False

    async def see_through(self, deadline: float = math.inf) -> None:
        """Like `attend`, for a frame that must go out even if its caller stops waiting."""
        try:
            with trio.move_on_at(deadline):
                while not self.done:
                    await self.watch()
        finally:
            if self.stage == QUEUED:
                self.awaits_answer = False  # So that a refusal goes to the next flush.
            else:
                self.expire()
        if not self.done:
            raise restate(self.timed_out(), Outcome.UNKNOWN)
        if self.error is not None:
            raise told(self.error)


class Marker(Command):
    """Frames that do nothing but bring a receipt."""

    __slots__ = ()
    tells_outcome = False


class Settlement(Command):
    """An ACK, NACK or COMMIT, which may consume the input that an earlier SEND was made from."""

    __slots__ = ()
    presumes_messages = True

    def count_at_most(self, size: int) -> None:
        self.size = min(self.size, size)


class Subscribe(Command):
    __slots__ = ("_end_subscription",)

    def __init__(
        self,
        frames: bytes,
        receipt: str | None,
        deadline: float = math.inf,
        end: Callable[[MoonlinkError], None] = lambda _: None,
    ) -> None:
        super().__init__(frames, receipt, deadline)
        self._end_subscription = end

    def blame(self, error: MoonlinkError) -> None:
        """Take an ERROR that names no frame for its refusal."""
        # That is a guess, and a subscription left with the broker would swallow messages.
        self._end_subscription(restate(error, Outcome.REJECTED))
        self.reject(error)


class Send(Outbound):
    __slots__ = ()
    bounds_write = True
    in_transaction: ClassVar[bool] = False
    is_request: ClassVar[bool] = False


class Submission(Send):
    """A SEND whose caller has gone on, and may never look at the ticket."""

    __slots__ = ("receipts",)
    fails_flush = True

    receipts: "Receipts"
    """Those of the link that has admitted it."""

    def on_failed(self, error: MoonlinkError) -> None:
        self.receipts.note_failed(error)


class HandlersSend(Submission):
    """A SEND whose caller goes on once it is written, and whose worker waits for the receipt."""

    __slots__ = ()

    def mark_written(self) -> None:
        super().mark_written()
        self.wake()

    def on_cancelled(self) -> None:
        super().on_cancelled()
        if self.error is not None:
            told(self.error)  # No flush reports a `send` that was cancelled.


class SendTicket(Ticket):
    """What became of one SEND.

    Without a receipt it is done at ``WRITTEN``, which is neither acceptance, persistence nor
    processing, and `confirmed` is a `ValueError`.
    """

    __slots__ = ()

    def cancel(self) -> bool:
        """Give up on the message, and return whether it is now certain never to be sent.

        A queued message ends ``NOT_SENT``. One that is being written ends ``UNKNOWN``, and the
        link closes unless that write finishes within 0.25 s. One that waits for its receipt ends
        ``WRITTEN``. A ticket that is done does not change.
        """
        if not self.done:
            self._parcel.abandon()
            assert self.error is not None
            told(self.error)  # The caller has asked for this, so no flush need report it.
            note_raised(self)
        return self.outcome is Outcome.NOT_SENT


# What one link still expects from the broker, and whom an ERROR is meant for.
#
# Receipts are matched by id, since RabbitMQ answers out of order. An ERROR that names a receipt
# goes to that call alone. One that names nothing leaves in doubt every frame that it could be
# about, and is kept for the next flush.
#
# A SEND may carry a receipt that its caller did not ask for and does not wait for. Only a flush
# does.


MAX_PENDING = 16384
"""With this many receipts outstanding the writer waits, and so in turn do the callers."""

TRANSACTION_PREFIX = "tx"


class TransactionState:
    """What one transaction takes up at the broker, and what that has said about its SENDs."""

    def __init__(self, most_frames: int) -> None:
        self.is_open = True
        self.begun: list[Pairs] = []
        """The headers of the broker's transactions for it, until they are committed or aborted."""
        self._most_frames = most_frames
        self._frames: Counter[str] = Counter()
        self.unanswered = 0
        self.failure: MoonlinkError | None = None
        self.changes = WaitList()

    def require_open(self) -> None:
        if not self.is_open:
            raise ClientClosed("the transaction's block has ended", outcome=Outcome.NOT_SENT)

    def admit(self, command: str, frames: int) -> None:
        """The broker that has a limit gets the SENDs and the ACKs as two transactions."""
        self.require_open()
        if self._frames[command] + frames > self._most_frames:
            raise ValueError(
                f"the broker takes at most {self._most_frames} {command} frames in one transaction"
            )
        self._frames[command] += frames

    def count(self, change: int) -> None:
        self.unanswered += change
        if not self.unanswered:
            self.changes.wake_all()

    def fail(self, error: MoonlinkError) -> None:
        self.failure = self.failure or error
        self.changes.wake_all()


class Receipts:
    def __init__(self, outbox: Outbox, reports: Reports, *, are_certain: bool = True) -> None:
        self.pending: OrderedDict[str | None, Outbound] = OrderedDict()
        """The parcels that have been offered to the stream and not answered, oldest first."""
        self.transactions: dict[str, TransactionState] = {}
        self._outbox = outbox
        self.reports = reports
        self._sends = 0  # Offered with no wait for a receipt, and outside any transaction.
        self._sends_written = 0
        self._sends_read = 0  # How many came before a frame that has been answered.
        self._unasked: OrderedDict[str, int] = OrderedDict()  # Receipt, and which SEND it is for.
        self._unasked_changes = WaitList()
        self._doubted: list[int] = []  # Taken out of those by an ERROR that may end the link.
        self._accused: dict[str | None, MoonlinkError] = {}  # Given the last anonymous ERROR.
        self.are_certain = are_certain
        """Whether the broker is known to send receipts at all."""
        self.was_asked_for_a_send = False

    def expect(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            if parcel.awaits_answer and isinstance(parcel, Outbound) and parcel.receipt:
                parcel.note_offered(self._sends, self.are_certain)
                parcel.on_settled(self._forget)
                self.pending[parcel.receipt] = parcel
                self.was_asked_for_a_send |= parcel.is_message
            elif isinstance(parcel, Send):
                if parcel.in_transaction:
                    self.was_asked_for_a_send = True
                    continue
                self._sends += 1
                if parcel.receipt:
                    self._unasked[parcel.receipt] = self._sends
                    self.was_asked_for_a_send = True
        if len(self.pending) + len(self._unasked) >= MAX_PENDING:
            self._outbox.pause()

    def note_written(self) -> None:
        self._sends_written = self._sends

    def on_receipt(self, receipt: str) -> None:
        if (parcel := self._answered(receipt)) is not None:
            parcel.on_receipt()
        elif receipt in self._unasked:
            self._note_read(self._unasked.pop(receipt))
            self._note_fewer_unasked()
        elif receipt in self.transactions:
            self.transactions[receipt].count(-1)
        elif receipt in self._accused:
            error = self._accused.pop(receipt)
            if not self._accused:  # So it was about a message whose sender has not been told.
                self.reports.refused(restate(error))

    def on_error(self, receipt: str | None, error: MoonlinkError, *, are_named: bool) -> None:
        if receipt is None:
            self._on_anonymous_error(error, are_named)
        elif (parcel := self._answered(receipt)) is not None:
            parcel.reject(error)
        elif receipt in self.transactions:
            self.transactions[receipt].fail(restate(error, Outcome.REJECTED))
            self.transactions[receipt].count(-1)
        elif not receipt.startswith(TRANSACTION_PREFIX):  # An aborted one has lost nothing.
            self._unasked.pop(receipt, None)
            self._note_fewer_unasked()
            self.reports.refused(error)

    def presume_read(self) -> None:
        """All is written, and the client is taking leave of a broker that never answers."""
        self._sends_read = self._sends

    async def wait_for_unasked(self, marker: Marker) -> None:
        """Wait for the receipts that the SENDs ahead of this marker carried unasked."""
        while self._unasked and next(iter(self._unasked.values())) <= marker.sends_before:
            if self._outbox.cause is not None:
                raise restate(self._outbox.cause)
            await self._unasked_changes.wait()

    def note_closed(self) -> None:
        self._unasked_changes.wake_all()
        for tx_state in self.transactions.values():
            tx_state.changes.wake_all()

    def sends_in_doubt(self) -> int:
        """Count the SENDs that ended as written, and may never have been read or taken."""
        unconfirmed = (*self._doubted, *self._unasked.values())
        overtaken = sum(each <= self._sends_read for each in unconfirmed)
        return overtaken + max(0, self._sends_written - self._sends_read)

    def note_failed(self, error: MoonlinkError) -> None:
        """Have the next flush report a `Submission`'s failure."""
        if isinstance(error, ClientClosed):
            return
        if self._outbox.cause is None:
            self.reports.refused(error)
        else:  # A link that closes counts its own losses.
            self.reports.excuse_if_told(error)

    def _forget(self, parcel: Outbound) -> None:
        self.pending.pop(parcel.receipt, None)
        self._resume_if_room()

    def _resume_if_room(self) -> None:
        if len(self.pending) + len(self._unasked) <= MAX_PENDING // 2:
            self._outbox.resume()

    def _note_fewer_unasked(self) -> None:
        self._unasked_changes.wake_all()
        self._resume_if_room()

    def _note_read(self, sends: int) -> None:
        self._sends_read = max(self._sends_read, sends)
        self._doubted.clear()
        self.are_certain = True

    def _answered(self, receipt: str) -> Outbound | None:
        parcel = self.pending.get(receipt)
        if parcel is not None:
            self._forget(parcel)
            self._note_read(parcel.sends_before)
        return parcel

    def _on_anonymous_error(self, error: MoonlinkError, others_are_named: bool) -> None:
        victims = [
            parcel
            for parcel in self.pending.values()
            if isinstance(parcel, Subscribe) or not others_are_named
        ]
        # Frames are taken in order, so with no SEND unaccounted for ahead, it is the likely cause.
        oldest = victims[0] if victims else None
        if isinstance(oldest, Subscribe) and oldest.sends_before <= self._sends_read:
            oldest.blame(error)
            return
        error = restate(error, Outcome.UNKNOWN)
        unanswered = max(self._sends - self._sends_read, len(self._unasked))
        # Any of these may never be answered now, and the ERROR is reported in their place.
        self._doubted = list(self._unasked.values())
        self._unasked.clear()
        self._note_fewer_unasked()
        if unanswered:
            error.add_note(
                f"The ERROR names no frame. It may be about one of {unanswered} earlier "
                "message(s) that asked for no receipt."
            )
            self._accused = {p.receipt: error for p in victims if isinstance(p, Send)}
        self.reports.refused(error, is_shared=unanswered > 0)
        for transaction in self.transactions.values():
            transaction.fail(restate(error, Outcome.NOT_SENT))
        for parcel in victims:
            # A client that is leaving must still wait, or closing could lose the later writes.
            if self._outbox.accepting or not isinstance(parcel, Marker):
                # The ERROR may not be about it, so a write under way keeps the time that it had.
                parcel.give_up(error, grace=parcel.deadline - trio.current_time())
