"""Looking at dead letters, running them again and deleting them."""

from collections.abc import AsyncIterator
from typing import Generic, Self

import trio

from .._common.errors import MoonlinkError
from .._engine.reports import Reports
from .handlers import call_handler, nak_error
from .jobs import Activity, MessageT, Options, StoredLetter
from .records import DEAD_PREFIX


class DeadLetter(Generic[MessageT]):
    """A job that has failed for good. It can be used inside the block of `Worker.dead_letters`."""

    message: MessageT
    """The job, with its original subject or destination, headers and body."""
    reason: str
    """Why it was given up, with backslash escapes for all but printable ASCII."""
    attempts: int
    """How many of its runs have failed."""
    code: int | None
    """The ``code`` of its `Reject`."""

    def __init__(self, stored: StoredLetter[MessageT], listing: "DeadLetters[MessageT]") -> None:
        attempts, code = (stored.headers.get(DEAD_PREFIX + n, "") for n in ("Attempts", "Code"))
        self.message = stored.message
        self.reason = stored.headers.get(DEAD_PREFIX + "Reason", "")
        self.attempts = int(attempts) if attempts.isdecimal() else 0
        self.code = int(code) if code.isdecimal() else None
        self._stored = stored
        self._listing = listing
        self._has_run = self._is_deleted = False

    async def run(self) -> None:
        """Call the worker's handler with the job, here and now, and then delete the letter.

        If the handler raises, or what it has sent is not confirmed, this raises that and the letter
        stays. So it does if this is cancelled, unless the deletion was already under way.

        If the letter is gone, or went back to its STOMP queue with a lost link, this raises without
        calling the handler. If only the deletion has failed, a second call only deletes.
        """
        self._listing.require_open()
        if self._is_deleted:
            raise RuntimeError("this dead letter has been run or deleted already")
        await trio.lowlevel.checkpoint()
        if not self._has_run:
            await self._stored.require_there()
            await self._listing.call_handler(self.message, self.attempts)
            self._has_run = True
        try:
            await self.delete()
        except MoonlinkError as error:
            error.add_note("The job is done, but its dead letter may be listed again.")
            raise

    async def delete(self) -> None:
        """Remove the letter for good. If this is cancelled, it may have been removed."""
        self._listing.require_open()
        await trio.lowlevel.checkpoint()
        if not self._is_deleted:
            await self._stored.delete()
            self._is_deleted = True

    def __repr__(self) -> str:
        return f"<DeadLetter of {self.message!r}: {self.reason}>"


class DeadLetters(Generic[MessageT]):
    def __init__(
        self,
        stored: AsyncIterator[StoredLetter[MessageT]],
        options: Options,
        activity: Activity,
        reports: Reports,
    ) -> None:
        self.is_open = True
        self._stored = stored
        self._options = options
        self._activity = activity
        self._reports = reports

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> DeadLetter[MessageT]:
        self.require_open()
        await trio.lowlevel.checkpoint()
        return DeadLetter(await anext(self._stored), self)

    def require_open(self) -> None:
        if not self.is_open:
            raise RuntimeError("dead letters can be used only inside their async with block")

    async def call_handler(self, message: MessageT, failures: int) -> None:
        if await call_handler(
            self._options, self._activity, self._reports, (message,), (failures,)
        ):
            raise nak_error()
