"""The order of a named consumer: none, as the server delivers again what is not acknowledged.

What is left to do is to look after the unread messages, whose ``ack_wait`` is already running.
"""

import math
from collections import deque
from contextlib import suppress
from typing import Literal

from ..._common.errors import Disconnected, MoonlinkError
from ..._common.events import State
from .._core.message import Msg
from .inbox import ConsumerInbox
from .message import JetStreamMsg, ack_tokens, count_in, note_renewed, received_at
from .push import Pusher
from .reader import Source

_REVIEW_AFTER = {"renew": 1 / 6, "hand_back": 1 / 3}  # In shares of ack_wait. A job has the rest.
_EXPIRED_AFTER = 0.9  # The server's timer began earlier, and a renewal takes time to reach it.


class AnyOrder:
    """``when_stale`` says what becomes of messages that have long been unread.

    That is done when the reader shows life, so those of a stuck one go to others. With `None`, the
    owner keeps them alive.
    """

    needs_acks = True

    def __init__(
        self,
        inbox: ConsumerInbox,
        stranded: deque[JetStreamMsg],
        when_stale: Literal["renew", "hand_back"] | None = None,
    ) -> None:
        self.review_after = self._expired_after = math.inf
        self.warning: str | None = None
        """What the user must be told of the unread messages, after `leave`."""
        self._inbox = inbox
        self._stranded = stranded
        self._when_stale = when_stale
        # A push consumer sends repeats however many are unread.
        self.accept = inbox.append_or_replace if inbox.info.config.deliver_subject else inbox.append
        self._follow_ack_wait()

    def _follow_ack_wait(self) -> None:
        inbox = self._inbox
        if self._when_stale is not None and inbox.info.config.ack_policy != "none":
            self.review_after = inbox.ack_wait * _REVIEW_AFTER[self._when_stale]
            self._expired_after = inbox.ack_wait * _EXPIRED_AFTER

    async def start(self, source: Source) -> Source:
        try:
            await source.subscribe()
        except Disconnected:
            if self._inbox.api.nc.state is State.CLOSED:  # otherwise the first receive subscribes
                raise
        self.take_over_stranded()
        return source

    def note_asking(self) -> None:
        pass

    def note_status(self, msg: Msg, says_idle: bool) -> None:
        pass

    def note_failure(self, error: MoonlinkError) -> bool:
        return False

    async def recover(self, source: Source) -> Source:
        await self._inbox.check_consumer()
        self._follow_ack_wait()
        if isinstance(source, Pusher):
            source.follow_consumer()
        return source

    def review(self, now: float) -> bool:
        if self._when_stale == "hand_back":
            self._inbox.begin_unsubscribing()  # Or the open pull would bring them straight back.
            self._hand_back(keep=0)
        else:
            self._renew(now)
        return bool(self._inbox.unread)

    async def wait_for_review(self) -> None:
        pass

    def _renew(self, now: float) -> None:
        inbox = self._inbox
        while inbox.unread and self._has_expired(inbox.unread[0], now):
            inbox.popleft()
        with suppress(MoonlinkError):  # In an outage they expire, and come again.
            for msg in inbox.unread:
                if not self._has_expired(msg, now):
                    inbox.api.publish_nowait(msg.ack_subject, b"+WPI")
                    note_renewed(msg, now)

    def _has_expired(self, msg: JetStreamMsg, now: float) -> bool:
        """Then it may be with another reader, whose delivery any answer from here would hit."""
        return now - received_at(msg) >= self._expired_after and self._will_come_again(msg)

    def _will_come_again(self, msg: JetStreamMsg) -> bool:
        attempts = self._inbox.attempts
        return attempts is None or (count_in(ack_tokens(msg.ack_subject)[3]) or 0) < attempts

    def _hand_back(self, keep: int) -> None:
        """Have unread messages delivered again at once. Those that never would be stay here."""
        inbox, now = self._inbox, self._inbox.now()
        for place, msg in enumerate(inbox.pop_all()):
            if place < keep or not self._will_come_again(msg):
                inbox.append(msg)
            elif not self._has_expired(msg, now):
                with suppress(MoonlinkError):  # then ack_wait brings it back
                    inbox.api.publish_nowait(msg.ack_subject, b"-NAK")

    def begin_closing(self) -> None:
        self._inbox.begin_closing()

    async def wait_closed(self) -> None:
        await self._inbox.wait_closed()

    def close(self, keep: int) -> None:
        self._inbox.unsubscribe()
        self._hand_back(keep)

    def leave(self) -> None:
        """Leave to the next reader what the server would not deliver again."""
        self.close(keep=0)
        info, left = self._inbox.info, self._inbox.pop_all()
        self._stranded.extendleft(reversed(left))
        if left:
            sequences = [msg.metadata.stream_seq for msg in left]
            self.warning = (
                f"consumer {info.name!r} of {info.stream_name!r} will not deliver these "
                f"unread messages again: stream sequences {sequences}. "
                "Only the next fetch or consume on the same Consumer object still gets them"
            )

    def take_over_stranded(self) -> None:
        """Start with as many messages as fit from those that an earlier reader left."""
        inbox, stranded = self._inbox, self._stranded
        while stranded and len(inbox.unread) < inbox.max_messages:
            if inbox.unread and inbox.unread_bytes + stranded[0].size > inbox.max_bytes:
                break
            inbox.append(stranded.popleft())
