"""A consumer that sends unasked. Its flow control is answered only as messages are read."""

import math
from contextlib import suppress

from ..._common.errors import MoonlinkError
from .._core.message import Msg
from .._wire.encoder import answer_head
from .api import Api
from .info import ConsumerInfo
from .source import Ending, Pull, Source


class Pusher(Source):
    deliver_subject: str

    def __init__(
        self, api: Api, info: ConsumerInfo, *, max_messages: int, max_bytes: int, heartbeat: float
    ) -> None:
        super().__init__(
            api, info, max_messages=max_messages, max_bytes=max_bytes, heartbeat=heartbeat
        )
        self._most_messages = math.inf  # The server's flow control counts bytes alone.
        self._answer_to: str | None = None

    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        subject = self.deliver_subject
        self.inbox = await self.api.nc._open_inbox(
            self.absorb, timeout, drains=drains, subject=subject
        )

    async def ask(self, batch: int, max_bytes: int | None) -> None:
        ticket = None
        if (subject := self._answer_to) is not None:
            ticket = await self.api.nc._sender.send(answer_head(subject), b"", b"", False)
        self._resume(Pull(patience=self._patience, ticket=ticket), answered=subject)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        with suppress(MoonlinkError):
            ticket = None
            if (subject := self._answer_to) is not None:
                ticket = self.api.nc._sender.send_nowait(answer_head(subject), b"", b"", False)
            self._resume(Pull(patience=self._patience, ticket=ticket), answered=subject)

    def _resume(self, pull: Pull, answered: str | None) -> None:
        if self._answer_to == answered:  # Or else the next request has come meanwhile.
            self._answer_to = None
            self._open_pull(pull)

    @property
    def _patience(self) -> float:
        return 2 * self._heartbeat

    def says_idle(self, msg: Msg) -> bool:
        return msg.status == 100 and not msg.reply and self._answer_to is None

    def absorb(self, msg: Msg) -> None:
        self._has_heard = True
        if is_delivery(msg):
            self._admit(msg, msg.reply or "")
        elif msg.status == 100:
            # A heartbeat repeats a request that has not been answered.
            if request := msg.reply or msg.headers.get("Nats-Consumer-Stalled"):
                self._answer_to = request
                if not self._retiring:
                    self._close_pull(self.ending)
        elif "consumer deleted" in msg.description.lower():
            self.status = f"{msg.status} {msg.description}"
            self._close_pull(Ending.DELETED)


def is_delivery(msg: Msg) -> bool:
    """A stored message may bear a status line too. What marks it is its ack subject."""
    return bool(msg.reply) and not (msg.status == 100 and (msg.reply or "").startswith("$JS.FC."))
