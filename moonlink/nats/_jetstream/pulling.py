"""Pull requests and their accounting, beneath `fetch`, `consume` and `ordered`.

A `Puller` has at most one pull open, and each pull is limited in messages and in bytes, so the
server can never send more than was asked for.
"""

import itertools
import logging
import math
from contextlib import suppress

from ..._common.errors import MoonlinkError
from .._core.inbox import Inbox
from .._core.message import Msg
from .api import Api, encode
from .info import ConsumerInfo
from .mapping import Json, nanoseconds
from .message import JetStreamMsg, ack_tokens, count_in
from .source import Ending, Pull, Source

GRACE = 1.0
"""How long past its expiry a pull's last word is awaited."""

_HEARTBEATS_PER_PULL = 6
_BRIEF_PULL = 0.25
_BRIEF_HEARTBEAT = 0.02
_IDLE_BYTES = 64 * 2**10
_PIN = "Nats-Pin-Id"


class Puller(Source):
    def __init__(
        self,
        api: Api,
        info: ConsumerInfo,
        *,
        max_messages: int,
        max_bytes: int,
        heartbeat: float,
        selector: Json | None = None,
    ) -> None:
        super().__init__(
            api, info, max_messages=max_messages, max_bytes=max_bytes, heartbeat=heartbeat
        )
        self.asked_bytes: int | None = None
        """The limit that the last pull really had."""
        self.lingers: float | None = None
        """Ends a pull that does not wait, of which ``max_ack_pending`` would leave no word."""
        self._selector = selector or {}
        self._pull_numbers = itertools.count()
        self._past_snapshot = info.config.deliver_policy != "last_per_subject"
        self.largest = 0
        """The most that a message of a snapshot is expected to cost."""
        self._last_cost = self._replies = 0
        self._last_reply = ""

    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        """Open a fresh inbox, which no earlier pull can reach."""
        self.use(await self.api.nc._open_inbox(self.absorb, timeout, drains=drains))

    def use(self, inbox: Inbox) -> None:
        self.inbox, inbox.absorb = inbox, self.absorb
        inbox.on_end = lambda: self.api.allowance.release(self)

    async def ask(
        self, batch: int, max_bytes: int | None, seconds: float = math.inf, wait: bool = True
    ) -> None:
        allowance = self.api.allowance
        request, size = self._limits(batch, max_bytes)
        try:
            if size is None:
                await allowance.reserve_one(self, self.api.nc.max_payload, 2 * self._heartbeat)
                seconds = min(seconds, _BRIEF_PULL)  # Others wait for the place.
            else:
                allowance.reserve(self, size)
            subject, pull = self._complete(request, seconds, wait)
            pull.ticket = await self.api.publish(subject, encode(request), reply=pull.inbox)
        except BaseException:
            allowance.release(self)
            raise
        self._open_pull(pull)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        request, size = self._limits(batch, max_bytes)
        if size is not None:
            subject, pull = self._complete(request, math.inf, wait=True)
            with suppress(MoonlinkError):
                pull.ticket = self.api.publish_nowait(subject, encode(request), reply=pull.inbox)
                self.api.allowance.reserve(self, size)
                self._open_pull(pull)

    def _limits(self, batch: int, max_bytes: int | None) -> tuple[Json, int | None]:
        """Return them, and the bytes that may come: `None` for one message that needs a place."""
        config, allowance = self.info.config, self.api.allowance
        batch = 1 if self.api.has_one_reply else min(batch, config.max_batch or batch)
        if max_bytes is not None:
            max_bytes = min(max_bytes, config.max_bytes or max_bytes)
        if max_bytes is None or self.ending is Ending.TOO_LARGE:
            return {"batch": 1, "max_bytes": max_bytes}, None
        size = min(max_bytes, allowance.share())
        if allowance.is_shared:  # A pull that stays open must not sit on much of it.
            if pending := self.pending():
                batch = min(batch, pending)
            else:
                size = min(size, max(_IDLE_BYTES, 4 * self._last_cost))
        if not self._in_snapshot():
            return {"batch": batch, "max_bytes": size}, size
        fitting = size // (self.largest or self.api.nc.max_payload)
        return {"batch": min(batch, fitting) or 1, "max_bytes": None}, size if fitting else None

    def pending(self) -> int:
        with suppress(ValueError):  # There may have been no message yet, or a stray.
            return int(ack_tokens(self._last_reply)[7])
        return self.info.num_pending

    def _complete(self, request: Json, seconds: float, wait: bool) -> tuple[str, Pull]:
        """Add the rest to a request's limits, and return its subject and its record."""
        assert self.inbox is not None
        config, heartbeat, patience = self.info.config, self._heartbeat, GRACE
        request |= self._selector | {"id": self.pin}
        if wait:
            # Such a pull has more than one reply, whatever becomes of it.
            is_trial = self.api.has_one_reply is None
            if is_trial or self._wants_quick_word():
                seconds, heartbeat = min(seconds, _BRIEF_PULL), min(heartbeat, _BRIEF_HEARTBEAT)
            seconds = min(
                seconds,
                self._heartbeat * (2 if self.api.has_one_reply else _HEARTBEATS_PER_PULL),
                config.max_expires or seconds,
                (config.priority_timeout or 2 * seconds) / 2,  # only a new pull renews the pin
            )
            request["expires"], patience = max(nanoseconds(seconds), 1), seconds + GRACE
            if seconds > 2 * heartbeat and not self.api.has_one_reply:
                request["idle_heartbeat"] = nanoseconds(heartbeat)
                patience = patience if is_trial else 2 * self._heartbeat
        else:
            request["no_wait"] = True
            if self.lingers is not None:
                request["expires"] = nanoseconds(self.lingers)
        pull = Pull(
            patience=patience,
            inbox=f"{self.inbox.prefix}{next(self._pull_numbers)}",
            batch=request["batch"],
            max_bytes=request["max_bytes"],
            owed=request["batch"],
        )
        self.asked_bytes, self._replies = pull.max_bytes, 0
        path = f"CONSUMER.MSG.NEXT.{self.info.stream_name}.{self.info.name}"
        return f"{self.api.prefix}.{path}", pull

    def _wants_quick_word(self) -> bool:
        """Whether the owner must hear soon that there is nothing to deliver."""
        return False

    def _in_snapshot(self) -> bool:
        """Whether the consumer may still be giving each subject's last message.

        One of those that does not fit a pull's ``max_bytes`` is skipped by the server, for good
        and with no gap in any sequence. So they are pulled by count, judging by the sizes so far.
        """
        if not self._past_snapshot and self._last_reply:
            with suppress(ValueError):
                stored_at = int(ack_tokens(self._last_reply)[6]) / 1e9
                self._past_snapshot = stored_at > self.info.created.timestamp()
        return not self._past_snapshot

    def _close_pull(self, ending: Ending) -> None:
        super()._close_pull(ending)
        self.api.allowance.release(self)

    def _give_up_pull(self) -> None:
        if self.api.has_one_reply is None and self._replies == 1 and self.inbox is not None:
            self.api.has_one_reply = True
            self.api.reports.log(
                "OneReply",
                logging.WARNING,
                f"each pull under {self.api.prefix} gets one reply, so messages are fetched one "
                "by one: give the export of $JS.API.> the setting 'response_type: stream'",
            )
        self.retire()

    def says_idle(self, msg: Msg) -> bool:
        return not msg.reply and msg.status == 408 and self.ending is Ending.EXHAUSTED

    def absorb(self, msg: Msg) -> None:
        pull, reply = self.pull, msg.reply
        self._has_heard = True
        if self.api.has_one_reply is None:
            self._replies += 1
            if self._replies > 1:
                self.api.has_one_reply = False
        # A stored message may bear a status line too. What marks it is its ack subject.
        if reply:
            self._admit(msg, reply, self._note_pin(msg) if self._selector else 0)
            if pull is None:
                return
            pull.owed -= 1
        elif pull is None:
            return
        elif msg.subject == pull.inbox and msg.status not in (None, 100):
            self._note_ending(pull, msg)
        # Nothing announces the end of a pull that got exactly what it asked for.
        if (pull.owed <= 0 or self._bytes_since_pull == pull.max_bytes) and not self._retiring:
            self._close_pull(pull.ending)

    def _hold(self, msg: JetStreamMsg) -> None:
        self.messages.append(msg)
        self.held_bytes += msg._cost
        self._last_reply, self._last_cost = msg._reply, msg._cost
        if msg._cost > self.largest:
            self.largest = msg._cost

    def _note_pin(self, msg: Msg) -> int:
        """Remember the pin, and return its header's size, which the server does not count."""
        pins = msg.headers.get_all(_PIN)
        if not pins or self.info.config.priority_policy != "pinned_client":
            return 0
        self.pin = pins[-1]
        block = len("NATS/1.0\r\n\r\n") if len(msg.headers) == 1 else 0
        return block + len(f"{_PIN}: {self.pin}\r\n")

    def _note_ending(self, pull: Pull, msg: Msg) -> None:
        text = msg.description.lower()
        unserved = count_in(msg.headers.get("Nats-Pending-Messages", ""))
        # On a replicated consumer the status can overtake messages, so its count is trusted.
        pull.owed = 0 if unserved is None else pull.owed - unserved
        self.status = f"{msg.status} {msg.description}".strip()
        if msg.status in (404, 408):
            pull.ending = Ending.EXHAUSTED
        elif msg.status == 423:
            self.pin = None
        elif "exceeds maxbytes" in text:
            if unserved == pull.batch:
                pull.ending = Ending.TOO_LARGE
        elif "consumer deleted" in text:
            pull.ending = Ending.DELETED
        elif msg.status in (400, 412) or "push based" in text:
            pull.ending = Ending.REFUSED
        elif "batch completed" not in text:
            pull.ending, pull.owed = Ending.INTERRUPTED, 0
