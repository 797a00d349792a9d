"""What became of a message that a publisher may send more than once."""

from dataclasses import dataclass

import trio

from ..._common.errors import MoonlinkError, restate
from ..._common.outcome import Outcome
from ..._engine.parcel import QUEUED
from ..._engine.tickets import Ticket
from ..._engine.waiting import WaitList
from .parcels import Send

_MAY_HAVE_ARRIVED = (Outcome.UNKNOWN, Outcome.WRITTEN)


@dataclass(slots=True)
class _Load:
    items: int
    size: int


class PublishTicket(Ticket):
    """What became of one message of a `Publisher`, over all of its attempts."""

    __slots__ = (
        "_attempt",
        "_doubts",
        "_error",
        "_final",
        "_frame",
        "_load",
        "_receipt",
        "_waiters",
        "_was_written",
    )

    def __init__(self, frame: bytes, receipt: str) -> None:
        self._frame = frame
        self._receipt = receipt
        self._load = _Load(1, len(frame))
        self._attempt: Send | None = None
        self._doubts = 0  # How many of its attempts may have arrived, unconfirmed.
        self._was_written = False
        self._final: Outcome | None = None
        self._error: MoonlinkError | None = None
        self._waiters = WaitList()

    @property
    def repeated(self) -> bool:
        """Whether it was sent again after an attempt that may have arrived."""
        is_confirmed = self._final is Outcome.CONFIRMED
        return self._doubts + (is_confirmed or self._attempt is not None) > 1

    @property
    def outcome(self) -> Outcome:
        return self._final or (Outcome.WRITTEN if self.local_write_complete else Outcome.PENDING)

    @property
    def done(self) -> bool:
        return self._final is not None

    @property
    def error(self) -> MoonlinkError | None:
        return self._error

    @property
    def local_write_complete(self) -> bool:
        return self._was_written or (self._attempt is not None and self._attempt.written)

    async def wait(self) -> Outcome:
        await trio.lowlevel.checkpoint()
        while not self.done:
            await self._waiters.wait()
        return self.outcome

    async def written(self) -> None:
        await trio.lowlevel.checkpoint()
        while not (self.done or self.local_write_complete):
            attempt = self._attempt
            await (self._waiters.wait() if attempt is None or attempt.done else attempt.watch())
        if not self.local_write_complete:
            self._raise_error()

    @property
    def _is_on_its_way(self) -> bool:
        attempt = self._attempt
        return attempt is not None and attempt.stage != QUEUED and not attempt.done

    def _begin_attempt(self) -> Send:
        self._attempt = Send(self._frame, self._receipt)
        self._waiters.wake_all()
        return self._attempt

    def _end_attempt(self) -> Outcome:
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return Outcome.NOT_SENT
        attempt.abandon()
        self._doubts += attempt.outcome in _MAY_HAVE_ARRIVED
        self._was_written |= attempt.written
        return attempt.outcome

    def _finish(self, cause: MoonlinkError | None) -> None:
        outcome = self._end_attempt()
        if cause is not None:
            if self._doubts:
                outcome = Outcome.WRITTEN if self._was_written else Outcome.UNKNOWN
            self._error = restate(cause, outcome)
        self._final, self._frame = outcome, b""
        self._waiters.wake_all()
