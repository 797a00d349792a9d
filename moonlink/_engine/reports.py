"""Where bad news goes that no single call can raise: to `flush`, the events and the log."""

import logging
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import trio

from .._common.errors import MoonlinkError, Unconfirmed, restate
from .._common.events import Event, LinkRestored, MessagesDropped
from .telemetry import Telemetry

logger = logging.getLogger("moonlink")

_EVENTS_KEPT = 256
_LOG_PERIOD = 10.0
_LOG_LINES = 10
"""How many lines of one kind are logged in one period."""


@dataclass(slots=True)
class Losses:
    not_sent: int = 0
    in_doubt: int = 0


@dataclass(slots=True)
class Failures(Losses):
    """All that has gone wrong since a flush last raised."""

    cause: MoonlinkError | None = None
    refusal: MoonlinkError | None = None

    def as_error(self) -> MoonlinkError | None:
        if self.cause is None:
            return self.refusal and restate(self.refusal)
        error = Unconfirmed(
            f"{self.not_sent} message(s) not sent and {self.in_doubt} in doubt: {self.cause}",
            not_sent=self.not_sent,
            in_doubt=self.in_doubt,
        )
        error.__cause__ = self.cause
        if self.refusal is not None:
            error.add_note(f"The broker also refused a message: {self.refusal}")
        return error


@dataclass(slots=True)
class _LogAllowance:
    renews_at: float = -math.inf
    lines: int = 0
    skipped: int = 0


class Reports:
    def __init__(self) -> None:
        self.telemetry: Telemetry | None = None
        self.failures = Failures()
        self.fresh_drops: Counter[str] = Counter()
        self.messages_sent = self.messages_received = 0
        self.bytes_sent = self.bytes_received = 0
        self.messages_dropped = self.events_dropped = self.reconnects = 0
        self._listeners: dict[trio.MemorySendChannel[Event], trio.MemoryReceiveChannel[Event]] = {}
        self._allowances: dict[str, _LogAllowance] = {}
        self._closed = False

    def lost(self, losses: Losses, cause: MoonlinkError) -> None:
        """Make the next flush raise `Unconfirmed`, if anything was lost."""
        if losses.not_sent or losses.in_doubt:
            self.failures.not_sent += losses.not_sent
            self.failures.in_doubt += losses.in_doubt
            self.failures.cause = self.failures.cause or cause

    def refused(self, error: MoonlinkError) -> None:
        """Make the next flush raise this."""
        self.failures.refusal = self.failures.refusal or error

    def raise_once(self, failures: Failures) -> None:
        """Raise these failures, if any, and spare the flushes that have not yet begun."""
        error = failures.as_error()
        if error is not None:
            if failures is self.failures:
                self.failures = Failures()
            raise error

    def dropped(self, subject: str) -> None:
        self.messages_dropped += 1
        self.fresh_drops[subject] += 1

    def announce_drops(self) -> None:
        while self.fresh_drops:
            self.announce(MessagesDropped(*self.fresh_drops.popitem()))

    def announce(self, event: Event) -> None:
        level = logging.INFO if isinstance(event, LinkRestored) else logging.WARNING
        self.log(type(event).__name__, level, event)
        for send_side, receive_side in list(self._listeners.items()):
            try:
                send_side.send_nowait(event)
            except trio.WouldBlock:
                receive_side.receive_nowait()
                send_side.send_nowait(event)
                self.events_dropped += 1
            except trio.BrokenResourceError:  # The user closed it before leaving its block.
                del self._listeners[send_side]

    def log(self, kind: str, level: int, text: object) -> None:
        """Log a line, unless a flood of this kind has used up the period's allowance."""
        allowance = self._allowances.setdefault(kind, _LogAllowance())
        now = trio.current_time()
        if now >= allowance.renews_at:
            self._own_up(kind, allowance)
            allowance.renews_at, allowance.lines = now + _LOG_PERIOD, _LOG_LINES
        if allowance.lines:
            allowance.lines -= 1
            logger.log(level, "%s", text)
        else:
            allowance.skipped += 1

    @contextmanager
    def listen(self) -> Iterator[trio.MemoryReceiveChannel[Event]]:
        send_side, receive_side = trio.open_memory_channel[Event](_EVENTS_KEPT)
        with send_side, receive_side:
            if self._closed:
                send_side.close()
            else:
                self._listeners[send_side] = receive_side
            try:
                yield receive_side
            finally:
                self._listeners.pop(send_side, None)

    def close(self) -> None:
        self.announce_drops()
        self._closed = True
        while self._listeners:
            self._listeners.popitem()[0].close()
        for kind, allowance in self._allowances.items():
            self._own_up(kind, allowance)

    def _own_up(self, kind: str, allowance: _LogAllowance) -> None:
        if allowance.skipped:
            logger.warning("%d more %s line(s) were left out", allowance.skipped, kind)
            allowance.skipped = 0
