"""The kinds of frame that STOMP hands to the outbox, and the ticket for a SEND."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, ClassVar, cast

import trio

from ..._common.errors import MoonlinkError, Timeout, restate
from ..._common.outcome import Outcome
from ..._engine.link import Link
from ..._engine.parcel import GRACE, OUT, QUEUED, WRITING, Parcel
from ..._engine.tickets import ParcelTicket

if TYPE_CHECKING:
    from .message import Message
    from .protocol import StompLink

_STILL = {QUEUED: "still queued", WRITING: "being written", OUT: "waiting for its answer"}


class Outbound(Parcel):
    """Frames that share one fate, of which the last may ask for a receipt."""

    __slots__ = ("receipt", "sends_before")

    fails_flush = False  # Its caller is waiting, and hears of a failure first-hand.

    sends_before: int
    """How many SENDs without a receipt had been offered before it."""

    def __init__(self, frames: bytes, receipt: str | None, deadline: float = math.inf) -> None:
        Parcel.__init__(
            self, [frames], len(frames), deadline=deadline, awaits_answer=receipt is not None
        )
        self.receipt = receipt

    def on_receipt(self) -> None:
        self.confirm()

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        if self.receipt is not None:
            link.receipts.forget(self.receipt)

    def timed_out(self) -> Timeout:
        return Timeout(f"the timeout ran out with the frame {_STILL[self.stage]}")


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
            raise self.error


class Marker(Command):
    """Frames that do nothing but bring a receipt."""

    __slots__ = ()
    tells_outcome = False


class Settlement(Command):
    """An ACK, NACK or COMMIT, which may consume the input that an earlier SEND was made from."""

    __slots__ = ()


class ReplySubscribe(Command):
    """The SUBSCRIBE to the queue on which replies come."""

    __slots__ = ()

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        super().on_settled(link)
        if self.error is not None and self.outcome is Outcome.REJECTED:
            link.fail_requests(self.error)


class Send(Outbound):
    __slots__ = ()
    bounds_write = True
    in_transaction: ClassVar[bool] = False

    def admit(self, link: StompLink) -> None:  # type: ignore[override]
        if self.receipt is not None:
            Parcel.admit(self, link)
            return
        # Nearly all are written long before their deadline, so only stragglers get a timer.
        self.link = link
        if self.deadline < link.next_roll_call:
            link.call_roll_at(self.deadline)

    def needs_timer(self, link: Link) -> None:
        if self._timer is None and not self.done:
            Parcel.admit(self, link)

    def give_up(self, cause: MoonlinkError, grace: float = GRACE) -> None:
        link = cast("StompLink | None", self.link)
        super().give_up(cause, grace)
        if link is not None:
            link.dismiss_idle_roll_call()


class Submission(Send):
    """A SEND whose caller has gone on, and may never look at the ticket."""

    __slots__ = ("noticed",)
    fails_flush = True

    noticed: bool
    """Once it has failed: whether its ticket has told anyone."""

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        Outbound.on_settled(self, link)
        if self.error is not None:
            self.noticed = False
            link.receipts.note_failure(self)


class Request(Send):
    """A SEND that a reply answers. Its receipt only rules out that an ERROR is about it."""

    __slots__ = ("reply",)

    reply: Message

    def admit(self, link: StompLink) -> None:  # type: ignore[override]
        assert self.receipt is not None
        link.requests[self.receipt] = self
        super().admit(link)

    def on_receipt(self) -> None:
        pass

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        assert self.receipt is not None
        del link.requests[self.receipt]
        super().on_settled(link)


class SendTicket(ParcelTicket):
    """What became of one SEND.

    Without a receipt it is done at ``WRITTEN``, which is neither acceptance, persistence nor
    processing, and `confirmed` is a `ValueError`.
    """

    __slots__ = ()

    @property
    def outcome(self) -> Outcome:
        self._notice()
        return self._parcel.outcome

    @property
    def error(self) -> MoonlinkError | None:
        self._notice()
        return self._parcel.error

    def cancel(self) -> bool:
        """Give up on the message, and return whether it is now certain never to be sent.

        A queued message ends ``NOT_SENT``. One that is being written ends ``UNKNOWN``, and the
        link closes unless that write finishes within 0.25 s. One that waits for its receipt ends
        ``WRITTEN``. A ticket that is done does not change.
        """
        self._parcel.abandon()
        return self.outcome is Outcome.NOT_SENT

    def _notice(self) -> None:
        if self._parcel.error is not None and isinstance(self._parcel, Submission):
            self._parcel.noticed = True
