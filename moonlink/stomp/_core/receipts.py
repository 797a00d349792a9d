"""What one link still expects from the broker, and whom an ERROR is meant for.

Receipts are matched by id, since RabbitMQ answers out of order. An ERROR that names a receipt goes
to that call alone. One that names nothing could be about any frame on its way, so it leaves all
of them in doubt, and is kept for the next flush.
"""

from __future__ import annotations

from collections import OrderedDict
from typing import TYPE_CHECKING

import trio

from ..._common.errors import MoonlinkError, restate
from ..._common.outcome import Outcome
from ..._engine.parcel import Parcel
from .parcels import Marker, Outbound, Send, Submission
from .subscription import Subscribe

if TYPE_CHECKING:
    from .protocol import StompLink
    from .transaction import Ledger

MAX_PENDING = 16384
"""With this many receipts outstanding the writer waits, and so in turn do the callers."""

TRANSACTION_PREFIX = "tx"

_MAX_FAILURES_KEPT = 1024


class Receipts:
    def __init__(self, link: StompLink) -> None:
        self.pending: OrderedDict[str, Outbound] = OrderedDict()
        """The parcels that have been offered to the stream and not answered, oldest first."""
        self.transactions: dict[str, Ledger] = {}
        self._link = link
        self._sends = 0  # Offered without a receipt and outside any transaction.
        self._sends_read = 0  # How many of those came before a frame that has been answered.
        self._failures: list[Submission] = []

    def expect(self, parcels: list[Parcel]) -> None:
        for parcel in parcels:
            if parcel.awaits_answer:
                assert isinstance(parcel, Outbound)
                assert parcel.receipt is not None
                parcel.sends_before = self._sends
                self.pending[parcel.receipt] = parcel
            elif isinstance(parcel, Send) and not parcel.in_transaction:
                self._sends += 1
        if len(self.pending) >= MAX_PENDING:
            self._link.outbox.pause()

    def forget(self, receipt: str) -> Outbound | None:
        parcel = self.pending.pop(receipt, None)
        if len(self.pending) <= MAX_PENDING // 2:
            self._link.outbox.resume()
        return parcel

    def on_receipt(self, receipt: str) -> None:
        if (parcel := self._answered(receipt)) is not None:
            parcel.on_receipt()
        elif receipt in self.transactions:
            self.transactions[receipt].count(-1)

    def on_error(self, receipt: str | None, error: MoonlinkError) -> None:
        if receipt is None:
            self._on_anonymous_error(error)
        elif (parcel := self._answered(receipt)) is not None:
            parcel.reject(error)
        elif receipt in self.transactions:
            self.transactions[receipt].doom(restate(error, Outcome.REJECTED))
            self.transactions[receipt].count(-1)
        elif not receipt.startswith(TRANSACTION_PREFIX):  # An aborted one has lost nothing.
            self._link.reports.refused(error)

    def sends_in_doubt(self) -> int:
        """Count the SENDs that were written without a receipt, and may never have been read."""
        being_written = sum(
            isinstance(parcel, Send) and not (parcel.awaits_answer or parcel.in_transaction)
            for parcel in self._link.writing
        )
        return max(0, self._sends - self._sends_read - being_written)

    def note_failure(self, submission: Submission) -> None:
        if self._link.cause is None:  # A link that closes counts its own losses.
            if len(self._failures) >= _MAX_FAILURES_KEPT:
                self.report_unnoticed_failures()
            self._failures.append(submission)

    def report_unnoticed_failures(self) -> None:
        """Have the next flush raise what no ticket has told anyone."""
        failures, self._failures = self._failures, []
        for submission in failures:
            if not submission.noticed and submission.error is not None:
                self._link.reports.refused(submission.error)

    def _answered(self, receipt: str) -> Outbound | None:
        parcel = self.forget(receipt)
        if parcel is not None:
            self._sends_read = max(self._sends_read, parcel.sends_before)
        return parcel

    def _on_anonymous_error(self, error: MoonlinkError) -> None:
        # Frames are taken in order, so with no SEND unaccounted for ahead, it is the likely cause.
        oldest = next(iter(self.pending.values()), None)
        if isinstance(oldest, Subscribe) and oldest.sends_before <= self._sends_read:
            oldest.blame(error)
            return
        link = self._link
        link.reports.refused(restate(error, Outcome.UNKNOWN))
        for transaction in self.transactions.values():
            transaction.doom(restate(error, Outcome.NOT_SENT))
        for parcel in list(self.pending.values()):
            # A client that is leaving must still wait, or closing could lose the later writes.
            if link.outbox.accepting or not isinstance(parcel, Marker):
                # The ERROR may not be about it, so a write under way keeps the time that it had.
                parcel.give_up(error, grace=parcel.deadline - trio.current_time())
        self.report_unnoticed_failures()
