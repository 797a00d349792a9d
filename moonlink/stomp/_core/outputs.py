"""What a handler sends, and its job therefore depends on.

A SEND to a RabbitMQ topic may have no receipt. It counts as confirmed by the next round trip of
its link, unless an ERROR that names no frame comes first.
"""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ..._common.errors import ClientClosed, MoonlinkError, Outcome, restate
from ..._engine.handler import RunningHandler, note_output
from .parcels import Send, SendTicket
from .sender import Sender


class Outputs:
    """Those of one link. ``round_trip`` is the protocol's, which a refusal cannot come after."""

    def __init__(self, sender: Sender, round_trip: Callable[[], Awaitable[None]]) -> None:
        self._sender = sender
        self._round_trip = round_trip
        self._latest: _SendsWithoutReceipt | None = None
        self._undecided: set[_SendsWithoutReceipt] = set()

    def note_sending(self, ticket: SendTicket, parcel: Send) -> Callable[[], None]:
        """Return a call, for once it is written, that makes the handler's job depend on it."""
        sender = self._sender
        if parcel.awaits_answer:
            return partial(note_output, ticket, sender.reports)
        if not sender.dialect.gives_receipts:
            return lambda: None
        return partial(note_output, self._sends_ending_with(ticket), sender.reports, 1)

    def note_submitted(self, job: RunningHandler, ticket: SendTicket, parcel: Send) -> None:
        """Make a job depend on a message that may yet fail by itself, before it is written."""

        def count_if_written(parcel: Send) -> None:
            if parcel.error is None:
                job.note_output(sends, reports, 1)

        reports = self._sender.reports
        if self._sender.dialect.gives_receipts:
            job.note_output(ticket, reports, 0)
            if not parcel.awaits_answer:
                job.note_output(sends := self._sends_ending_with(ticket), reports, 0)
                parcel.on_settled(count_if_written)

    def _sends_ending_with(self, ticket: SendTicket) -> "_SendsWithoutReceipt":
        if self._latest is None:
            self._latest = _SendsWithoutReceipt(self._sender, self._round_trip, ticket)
            self._undecided.add(self._latest)
        self._latest.last = ticket
        return self._latest

    def note_anonymous_error(self, error: MoonlinkError) -> None:
        for sends in self._undecided:
            sends.decide(error)
        self._latest, self._undecided = None, set()

    @contextmanager
    def confirming(self) -> Iterator[None]:
        """Put this round a round trip."""
        self._latest, covered = None, set(self._undecided)
        yield
        for sends in covered:
            sends.decide(None)
        self._undecided -= covered


class _SendsWithoutReceipt:
    """All that were admitted between the starts of two round trips."""

    def __init__(
        self, sender: Sender, round_trip: Callable[[], Awaitable[None]], last: SendTicket
    ) -> None:
        self.last = last
        self.done = False
        self._sender = sender
        self._round_trip = round_trip
        self._failure: MoonlinkError | None = None

    def decide(self, failure: MoonlinkError | None) -> None:
        if not self.done:
            self.done, self._failure = True, failure

    @property
    def error(self) -> MoonlinkError | None:
        failure = self._failure if self.done else self._loss()
        return failure and restate(failure, Outcome.WRITTEN)

    def _loss(self) -> MoonlinkError | None:
        """There is none if the handler has closed a client of its own, once all had been read."""
        cause = self._sender.outbox.cause
        is_read = self.last.local_write_complete and not self._sender.receipts.sends_in_doubt()
        return None if is_read and isinstance(cause, ClientClosed) else cause

    async def wait(self) -> Outcome:
        try:
            await self._round_trip()
        except MoonlinkError as error:
            self.decide(error if self._sender.outbox.cause is None else self._loss())
        return Outcome.WRITTEN
