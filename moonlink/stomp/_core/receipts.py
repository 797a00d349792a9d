"""What one link still expects from the broker, and whom an ERROR is meant for.

Receipts are matched by id, since RabbitMQ answers out of order. An ERROR that names a receipt goes
to that call alone. One that names nothing leaves in doubt every frame that it could be about, and
is kept for the next flush.

A SEND may carry a receipt that its caller did not ask for and does not wait for. Only a flush does.
"""

from collections import Counter, OrderedDict

import trio

from ..._common.errors import ClientClosed, MoonlinkError, restate
from ..._common.outcome import Outcome
from ..._engine.outbox import Outbox
from ..._engine.parcel import Parcel
from ..._engine.reports import Reports
from ..._engine.waiting import WaitList
from .parcels import Marker, Outbound, Send, Submission, Subscribe
from .spelling import Pairs

MAX_PENDING = 16384
"""With this many receipts outstanding the writer waits, and so in turn do the callers."""

TRANSACTION_PREFIX = "tx"


class Ledger:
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

    def doom(self, error: MoonlinkError) -> None:
        self.failure = self.failure or error
        self.changes.wake_all()


class Receipts:
    def __init__(self, outbox: Outbox, reports: Reports, *, are_certain: bool = True) -> None:
        self.pending: OrderedDict[str | None, Outbound] = OrderedDict()
        """The parcels that have been offered to the stream and not answered, oldest first."""
        self.transactions: dict[str, Ledger] = {}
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

    def expect(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            if parcel.awaits_answer and isinstance(parcel, Outbound) and parcel.receipt:
                parcel.note_offered(self._sends, self.are_certain)
                parcel.on_settled(self._forget)
                self.pending[parcel.receipt] = parcel
            elif isinstance(parcel, Send) and not parcel.in_transaction:
                self._sends += 1
                if parcel.receipt:
                    self._unasked[parcel.receipt] = self._sends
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
            self.transactions[receipt].doom(restate(error, Outcome.REJECTED))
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
        for ledger in self.transactions.values():
            ledger.changes.wake_all()

    def sends_in_doubt(self) -> int:
        """Count the SENDs that ended as written, and may never have been read or taken."""
        unconfirmed = (*self._doubted, *self._unasked.values())
        overtaken = sum(each <= self._sends_read for each in unconfirmed)
        return overtaken + max(0, self._sends_written - self._sends_read)

    def note_if_failed(self, submission: Submission) -> None:
        error = submission.error
        if error is None or isinstance(error, ClientClosed):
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
            transaction.doom(restate(error, Outcome.NOT_SENT))
        for parcel in victims:
            # A client that is leaving must still wait, or closing could lose the later writes.
            if self._outbox.accepting or not isinstance(parcel, Marker):
                # The ERROR may not be about it, so a write under way keeps the time that it had.
                parcel.give_up(error, grace=parcel.deadline - trio.current_time())
