"""Did the stream remove messages before an ordered reader got to them?

With no filter, any jump in the stream sequence says so. With one, jumps are ordinary, and only the
stream's first sequence tells. Nothing can be missed while a pull is open, so that is asked for
along with each new pull, and the pull's first message waits for the answer.
"""

from contextlib import suppress
from typing import NamedTuple

from ..._common.errors import MoonlinkError, PermissionDenied
from .._core.requests import ReplyTicket
from .api import endpoint
from .inbox import ConsumerInbox, Ending
from .info import StreamInfo
from .mapping import load
from .message import JetStreamMsg

_AT_ONCE = 0.25


class _Check(NamedTuple):
    searched: int
    stream_info: ReplyTicket


class GapFinder:
    def __init__(self, inbox: ConsumerInbox, stream: str, *, is_filtered: bool) -> None:
        self.searched = 0
        """The stream sequence up to which the consumer is known to have looked."""
        self.undecided: dict[JetStreamMsg, _Check] = {}
        self._inbox = inbox
        self._path = endpoint("STREAM.INFO", stream)
        self._is_filtered = is_filtered
        self._check: _Check | None = None  # For the next message.

    def note_asking(self) -> None:
        inbox, check = self._inbox, self._check
        if not self._is_filtered or inbox.api.is_denied(self._path):
            return
        if inbox.ending is Ending.EXHAUSTED and inbox.now() - inbox.heard_at < _AT_ONCE:
            return  # It only takes the place of one that found nothing more.
        if check is None or (check.stream_info.done and not self._shows_gap(check)):
            with suppress(MoonlinkError):  # Then the pull fails too.
                self._check = _Check(self.searched, inbox.api.submit_nowait(self._path))

    def note_message(self, msg: JetStreamMsg, sequence: int) -> None:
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

    def decide(self, msg: JetStreamMsg) -> bool:
        """Set its ``gap_before``, or return false if the answer has yet to come."""
        if (check := self.undecided.get(msg)) is not None:
            if not check.stream_info.done:
                return False
            msg.gap_before = self._shows_gap(self.undecided.pop(msg))
        return True

    async def wait_for_answer(self, msg: JetStreamMsg) -> None:
        if (check := self.undecided.get(msg)) is not None:
            await check.stream_info.wait()

    def _shows_gap(self, check: _Check) -> bool:
        api = self._inbox.api
        if isinstance(check.stream_info.error, PermissionDenied):
            api.note_denied(self._path)
        with suppress(MoonlinkError):
            info = load(api.answer(self._path, check.stream_info), StreamInfo)
            return info.state.first_seq > check.searched + 1
        return False
