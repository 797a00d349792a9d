"""The kinds of frame that STOMP hands to the outbox, and the ticket for a SEND."""

import math
from collections.abc import Callable
from typing import ClassVar

import trio

from ..._common.errors import MoonlinkError, Timeout, restate, told
from ..._common.outcome import Outcome
from ..._engine.parcel import OUT, QUEUED, WRITING, Parcel
from ..._engine.tickets import ParcelTicket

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
        awaits_answer = waits and receipt is not None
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

    __slots__ = ()
    fails_flush = True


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


class SendTicket(ParcelTicket):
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
        return self.outcome is Outcome.NOT_SENT
