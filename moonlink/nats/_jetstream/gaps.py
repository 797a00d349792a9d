"""Did the stream remove messages before an ordered reader got to them?

With no filter, any jump in the stream sequence says so. With one, jumps are ordinary, and only the
stream's first sequence tells. The consumer keeps up while a pull is open, so that is asked for with
each new pull, and the pull's first message waits for the answer. The question follows the pull: a
late one may report a gap that is none, where an early one could hide a gap. Without an answer that
can be trusted, a jump counts as a gap.
"""

from contextlib import suppress
from dataclasses import dataclass

import trio

from ..._common.errors import BudgetExceeded, MoonlinkError, NoResponders, PermissionDenied
from .._core.requests import ReplyTicket
from .api import Api, endpoint, has_leader
from .config import StreamInfo
from .inbox import Ending, Request
from .mapping import load
from .message import Delivery

_AT_ONCE = 0.25


@dataclass(slots=True)
class _Check:
    """Has the stream's start moved beyond ``searched``?"""

    searched: int
    stream_info: ReplyTicket | None = None  # Once there has been room to ask.
    has_failed: bool = False  # It could not be asked.

    @property
    def done(self) -> bool:
        return self.has_failed or (self.stream_info is not None and self.stream_info.done)


class GapFinder:
    def __init__(self, api: Api, stream: str, *, is_filtered: bool) -> None:
        self.searched = 0
        """The stream sequence up to which the consumer is known to have looked."""
        self.undecided: dict[Delivery, _Check] = {}
        self._api = api
        self._path = endpoint("STREAM.INFO", stream)
        self._is_filtered = is_filtered
        self._check: _Check | None = None  # For the next message.
        self._request: Request | None = None

    def note_pause(self) -> None:
        """The consumer may have stood still, so its next message needs a check."""
        if not self._is_filtered or self._api.is_denied(self._path):
            return
        if (last := self._check) is None or (shows_gap := self._shows_gap(last)) is False:
            self._check = _Check(self.searched)
        elif shows_gap is None:  # That question is still open.
            self._check = _Check(last.searched)

    def note_request(self, request: Request) -> None:
        last, self._request = self._request, request
        has_just_expired = (
            last is not None
            and last.ending is Ending.EXHAUSTED
            and trio.current_time() < last.expires_at + _AT_ONCE
        )
        if not has_just_expired:  # Or else it takes the place of one that found nothing more.
            self.note_pause()
        self.send_checks()

    def send_checks(self) -> None:
        """Send those that there is room for. The others go when their message is wanted."""
        for check in (*self.undecided.values(), self._check):
            if check is not None:
                self._ask_nowait(check)

    def note_message(self, msg: Delivery, sequence: int) -> None:
        if not self._is_filtered:
            msg.gap_before = sequence > self.searched + 1
        elif self._check is not None:
            if sequence > self._check.searched + 1:
                self.undecided[msg] = self._check
            self._check = None
        self.searched = sequence

    def note_heartbeat(self, searched: int) -> None:
        if self._is_filtered:
            self.searched = max(self.searched, searched)

    def decide(self, msg: Delivery) -> bool:
        """Set its ``gap_before``, or return false if the answer has yet to come."""
        if (check := self.undecided.get(msg)) is not None:
            self._ask_nowait(check)
            if not check.done:
                return False
            msg.gap_before = self._shows_gap(self.undecided.pop(msg)) is not False
        return True

    async def wait_for_answer(self, msg: Delivery) -> None:
        if (check := self.undecided.get(msg)) is not None:
            try:
                check.stream_info = check.stream_info or await self._api.submit(self._path)
            except MoonlinkError:
                check.has_failed = True
            else:
                await check.stream_info.wait()

    def _ask_nowait(self, check: _Check) -> None:
        if check.stream_info is None:
            try:
                check.stream_info = self._api.submit_nowait(self._path)
            except MoonlinkError as error:
                check.has_failed |= not isinstance(error, BudgetExceeded)

    def _shows_gap(self, check: _Check) -> bool | None:
        """Return `None` if there is no answer, or only a replica's, which may be behind."""
        if (ticket := check.stream_info) is None or not ticket.done:
            return None
        if isinstance(ticket.error, PermissionDenied):
            self._api.note_denied(self._path)
        if isinstance(ticket.error, PermissionDenied | NoResponders):
            return False  # It may never be answered, and then every pull would begin with a gap.
        with suppress(MoonlinkError):
            info = load(self._api.answer(self._path, ticket), StreamInfo)
            if info.state.first_seq > check.searched + 1:
                return True
            if has_leader(info):
                return False
        return None
