"""Where bad news goes that no single call can raise: to `flush`, the events and the log."""

import inspect
import logging
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from types import MethodType
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar, cast

import trio

from .._common.errors import MoonlinkError, Outcome, Unconfirmed, restate, when_told
from .._common.events import Event, LinkRestored, MessagesDropped

_P = ParamSpec("_P")
_T = TypeVar("_T")
_FunctionT = TypeVar("_FunctionT", bound=Callable[..., Any])


class Telemetry(Protocol):
    """The one hook that `moonlink.otel` has in a client: ``reports.telemetry``, mostly `None`.

    What runs a handler asks here, and so does each method that is `traceable`.
    """

    def sending(self, function: Callable[..., Any], owner: object) -> Callable[..., Any]:
        """Return what to call in place of this method of ``owner``."""

    def handling(self, message: object) -> AbstractContextManager[object]:
        """Return what goes round one run of a handler."""

    def storing(self, message: object) -> AbstractContextManager[object]:
        """Return what goes round one attempt to store a job's dead letter."""


def traceable(function: _FunctionT) -> _FunctionT:
    """Mark a method that sends a message with ``headers``. Its object must have ``_reports``."""

    def call(self: Any, /, *args: object, **kwargs: object) -> Any:
        if (telemetry := self._reports.telemetry) is None:
            return function(self, *args, **kwargs)
        return telemetry.sending(function, self)(*args, **kwargs)

    async def call_and_wait(self: Any, /, *args: object, **kwargs: object) -> object:
        if (telemetry := self._reports.telemetry) is None:
            return await function(self, *args, **kwargs)
        return await telemetry.sending(function, self)(*args, **kwargs)

    wrapper = call_and_wait if inspect.iscoroutinefunction(function) else call
    return cast(_FunctionT, wraps(function)(wrapper))


def untraced(function: Callable[Concatenate[Any, _P], _T], owner: object) -> Callable[_P, _T]:
    """Bind a `traceable` method to its object so that it makes no span."""
    return MethodType(inspect.unwrap(function), owner)


logger = logging.getLogger("moonlink")

_EVENTS_KEPT = 256
_REFUSALS_KEPT = 1024
_LOG_PERIOD = 10.0
_LOG_LINES = 10
"""How many lines of one kind are logged in one period."""


@dataclass(slots=True)
class Losses:
    not_sent: int = 0
    in_doubt: int = 0


@dataclass(slots=True)
class Failures(Losses):
    """All that has gone wrong since a flush last raised, and that no call has raised."""

    cause: MoonlinkError | None = None
    refusals: dict[object, MoonlinkError] = field(default_factory=dict)
    shared_refusal: MoonlinkError | None = None
    """One that a call has raised, but that may also be about others. Only a flush repeats it."""

    def excuse(self, error: MoonlinkError, count: int) -> None:
        """Take messages that this error has cut off out of the count."""
        if error.outcome is Outcome.NOT_SENT:
            self.not_sent -= min(count, self.not_sent)
        else:
            self.in_doubt -= min(count, self.in_doubt)

    def as_error(self, *, is_flush: bool = False) -> MoonlinkError | None:
        refusal = next(iter(self.refusals.values()), self.shared_refusal if is_flush else None)
        if not (self.not_sent or self.in_doubt):
            return refusal and restate(refusal)
        error = Unconfirmed(
            f"{self.not_sent} message(s) not sent and {self.in_doubt} in doubt: {self.cause}",
            not_sent=self.not_sent,
            in_doubt=self.in_doubt,
        )
        error.__cause__ = self.cause
        if refusal is not None:
            error.add_note(f"The broker also refused a message: {refusal}")
        return error


@dataclass(slots=True)
class _LogRateLimit:
    renews_at: float = -math.inf
    lines: int = 0
    skipped: int = 0


class Reports:
    def __init__(self) -> None:
        self.telemetry: Telemetry | None = None
        self.failures = Failures()
        self.fresh_drops: Counter[str] = Counter()
        self.messages_sent = self.messages_received = 0
        self.messages_consumed = 0
        """How many the program has taken from its subscriptions and readers."""
        self.bytes_sent = self.bytes_received = 0
        self.messages_dropped = self.events_dropped = self.reconnects = 0
        self._listeners: dict[trio.MemorySendChannel[Event], trio.MemoryReceiveChannel[Event]] = {}
        self._rate_limits: dict[str, _LogRateLimit] = {}
        self._closed = False

    def lost(self, losses: Losses, cause: MoonlinkError) -> None:
        """Make the next flush raise `Unconfirmed`, if anything was lost."""
        if losses.not_sent or losses.in_doubt:
            self.failures.not_sent += losses.not_sent
            self.failures.in_doubt += losses.in_doubt
            self.failures.cause = self.failures.cause or cause

    def excuse_if_told(self, error: MoonlinkError) -> None:
        """Leave one message out of what `lost` counts, once a call raises this error for it."""
        failures, count = self.failures, 1

        def excuse() -> None:
            nonlocal count
            failures.excuse(error, count)
            count = 0

        when_told(error, excuse)

    def refused(self, error: MoonlinkError, *, is_shared: bool = False) -> Callable[[], object]:
        """Make the next flush raise this, unless a call does first. Return what calls that off."""
        refusals, key = self.failures.refusals, object()
        if is_shared:
            self.failures.shared_refusal = self.failures.shared_refusal or error
        # Beyond the limit one stands for all the rest, and cannot be called off.
        refusals.setdefault(key if len(refusals) < _REFUSALS_KEPT else None, error)
        call_off = partial(refusals.pop, key, None)
        when_told(error, call_off)
        return call_off

    def raise_once(self, failures: Failures, *, is_flush: bool = False) -> None:
        """Raise these failures, if any, and spare the flushes that have not yet begun."""
        error = failures.as_error(is_flush=is_flush)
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
        allowance = self._rate_limits.setdefault(kind, _LogRateLimit())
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
        for kind, allowance in self._rate_limits.items():
            self._own_up(kind, allowance)

    def _own_up(self, kind: str, allowance: _LogRateLimit) -> None:
        if allowance.skipped:
            logger.warning("%d more %s line(s) were left out", allowance.skipped, kind)
            allowance.skipped = 0
