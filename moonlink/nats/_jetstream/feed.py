"""An endless flow of messages, pulled at the pace of whoever reads it."""

import logging
import math
import sys
from abc import abstractmethod

import trio

from ..._common.errors import (
    ClientClosed,
    Disconnected,
    MoonlinkError,
    SlowConsumer,
    SubscriptionClosed,
    Unsubscribed,
    restate,
)
from ..._common.events import State
from ..._common.options import require_count, require_seconds
from ..._engine.work import Hand, Intake
from .api import Api
from .errors import is_transient
from .message import JetStreamMsg
from .source import Ending, Source

_logger = logging.getLogger("moonlink")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_HEALTHY = (Ending.SERVED, Ending.EXHAUSTED)


def check_window(max_messages: int, max_bytes: int, heartbeat: float) -> None:
    require_count("max_messages", max_messages)
    require_count("max_bytes", max_bytes)
    require_seconds("heartbeat", heartbeat)
    if math.isinf(heartbeat):
        raise ValueError("heartbeat must be finite")


class Feed(Intake):
    """What is behind a `Reader`. Its two kinds differ in how they start, recover and stop.

    It has no task. Of the tasks that wait for a message, one at a time drives the source.
    """

    source: Source

    def __init__(self, api: Api, name: str) -> None:
        super().__init__(api.nc._work, name)
        self.api = api
        self.pacer = api.nc._pacer
        self.noun = "these messages"
        """What errors call it."""
        self.is_handing_out = False
        self._turn = trio.Lock()
        self._driving = trio.CancelScope()
        self._window = sys.maxsize  # As it last was.
        self._waiting = 0
        self._is_used = self._is_open = self._is_wound_down = False
        self._end: MoonlinkError | None = None
        self._pause = 0.0
        self._resume_at = 0.0

    @abstractmethod
    async def _start(self) -> None:
        """Make the source, and subscribe it."""

    @abstractmethod
    async def _recover(self) -> None:
        """Make the source fit to pull after a bad ending, or raise."""

    @abstractmethod
    async def _wind_down(self) -> None:
        """End the pulling, even under cancellation. Only what must still be read stays."""

    @abstractmethod
    async def _release(self) -> None:
        """Release all that `_start` took or began to take, even under cancellation."""

    def _inbox_lost(self) -> None:
        """Allow for messages that were sent and did not arrive."""

    async def open(self) -> None:
        self.api.require_home()
        if self._is_used:
            raise RuntimeError(f"{self.noun} can be entered only once")
        self._is_used = True
        try:
            await self._start()
        except BaseException:
            await self._release()
            raise
        self._is_open = self.is_handing_out = True
        self._work.enter(self)

    async def leave(self) -> None:
        self.api.require_home()
        was_open, self._is_used = self._is_open, True
        self._is_open = self.is_handing_out = False
        self._end_as_asked()
        self._driving.cancel()
        try:
            with trio.CancelScope(shield=True):
                async with self._turn:
                    if was_open:
                        await self._release()
        finally:
            self._is_wound_down = True
            self._work.leave(self)

    def _end_as_asked(self) -> None:
        self._end = Unsubscribed(f"reading from {self.noun} has been stopped")

    def backlog(self) -> int:
        return len(self.source.messages) if self.is_handing_out else 0

    def is_arriving(self) -> bool:
        return not self._is_wound_down

    def stop_taking(self) -> None:
        self.is_handing_out = False
        self._driving.cancel()

    async def hand_back(self) -> None:
        """Whoever comes first does this: the drain, or a task that wants a message."""
        async with self._turn:
            if self._is_open and not self._is_wound_down:
                await self._wind_down()
                self._is_wound_down, self.is_handing_out = True, self._is_open
                self._end = self._end or SubscriptionClosed("the client is draining")
                self.note_progress()

    def ask_for(self, count: int) -> Hand:
        """Like `ask`, for a task that would take so many."""
        return self.ask()

    def take(self, hand: Hand) -> JetStreamMsg:
        """Put the next message in a hand, in place of what that had."""
        source = self.source
        hand.held = msg = source.take()
        msg._intake = self
        if source.pull is None and len(source.messages) * 2 <= self._window:
            self.top_up()
        return msg

    def top_up(self, at_least: int = 0) -> None:
        """Ask for more once half the window is free, so that it arrives before it is needed."""
        source, self._window = self.source, self._ahead()
        window, held = max(self._window, at_least), len(source.messages)
        if not window or held * 2 > window or source.held_bytes * 2 > source.max_bytes:
            return
        is_idle = source.pull is None and source.inbox is not None and source.ending in _HEALTHY
        if is_idle and self._end is None and not (self._turn.locked() or self.is_stopped):
            source.ask_nowait(window - held, source.max_bytes - source.held_bytes)
            self.pacer.end_turn()  # which lets the pull out

    def _ahead(self) -> int:
        """Return how many messages may be fetched that no task is waiting for."""
        return self.source.max_messages

    def _wanted(self) -> int:
        """Return how many to pull for the tasks that wait."""
        return self.source.max_messages

    def raise_if_ended(self) -> None:
        if self._end is not None:
            self.note_end_seen()
            raise restate(self._end)
        if not self._is_open:
            raise RuntimeError(f"enter {self.noun} with async with before reading")

    async def wait(self) -> None:
        """Return once there is a backlog, or raise the end."""
        self._waiting += 1
        try:
            while not self.backlog():
                if self.is_stopped and self._is_open and not self._is_wound_down:
                    await self.hand_back()
                    continue
                self.raise_if_ended()
                async with self._turn:
                    with trio.CancelScope() as self._driving:
                        await self._drive()
        finally:
            self._waiting -= 1

    async def _drive(self) -> None:
        while self._end is None and not (self.source.messages or self.is_stopped):
            try:
                await self._step()
            except MoonlinkError as error:
                self._note_failure(error)

    async def _step(self) -> None:
        source = self.source
        if source.pull is not None:
            await source.listen()
            if source.ending is Ending.INTERRUPTED:
                self._back_off(source.status)
            elif source.messages or source.ending is Ending.EXHAUSTED:
                self._pause = 0.0
        elif trio.current_time() < self._resume_at:
            await trio.sleep_until(self._resume_at)
        elif source.ending not in _HEALTHY and source.ending is not Ending.TOO_LARGE:
            await self._recover()
        elif source.inbox is None:
            await source.subscribe()
        elif source.ending is Ending.TOO_LARGE:
            await source.ask(1, None)
        else:
            await source.ask(min(self._wanted(), source.max_messages), source.max_bytes)

    def _note_failure(self, error: MoonlinkError) -> None:
        state = self.api.nc.state
        if isinstance(error, ClientClosed):
            self._end = SubscriptionClosed("the client was closed")
        elif state is State.CLOSED or not is_transient(error):
            self._end = error
        else:
            if isinstance(error, Disconnected | SlowConsumer):
                self._inbox_lost()
            self._back_off(str(error))

    def _back_off(self, reason: str) -> None:
        info = self.source.info
        is_lasting = self._pause < _LONGEST_PAUSE <= 2 * self._pause  # true once in an outage
        level = logging.WARNING if is_lasting else logging.DEBUG
        _logger.log(level, "waiting for consumer %s of %s: %s", info.name, info.stream_name, reason)
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._resume_at = trio.current_time() + self._pause
