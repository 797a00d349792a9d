"""An endless flow of messages, pulled at the pace of whoever reads it."""

import logging
import math
from abc import abstractmethod
from types import TracebackType
from typing import Self

import trio

from ..._common.errors import (
    ClientClosed,
    Disconnected,
    MoonlinkError,
    SlowConsumer,
    SubscriptionClosed,
    restate,
)
from ..._common.events import State
from ..._common.options import require_count, require_seconds
from ..._engine.pacing import Pacer
from .api import Api
from .message import JetStreamMsg
from .pulling import Ending, Puller, is_transient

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


class Reader(trio.abc.ReceiveChannel[JetStreamMsg]):
    """What `Messages` and `OrderedMessages` share. They differ in how they start and recover."""

    _puller: Puller
    _noun = "these messages"
    """What errors call it."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._pacer = Pacer(api.nc._home)
        self._turn = trio.Lock()  # of the tasks that wait, one at a time drives the puller
        self._driving = trio.CancelScope()
        self._fetches_ahead = True
        self._waiting = 0  # tasks that wait for a message
        self._used = False
        self._reading = False
        self._end: MoonlinkError | None = None
        self._pause = 0.0
        self._resume_at = 0.0

    @abstractmethod
    async def _start(self) -> None:
        """Make the puller, and subscribe it."""

    @abstractmethod
    async def _recover(self) -> None:
        """Make the puller fit to pull after a bad ending, or raise."""

    @abstractmethod
    async def _stop(self) -> None:
        """Release all that `_start` took or began to take, even under cancellation."""

    def _inbox_lost(self) -> None:
        """Allow for messages that were sent and did not arrive."""

    @property
    def pending(self) -> int:
        """How many messages have arrived and are not yet read."""
        if not self._reading:
            return 0
        if not self._turn.locked():  # or its holder would sleep on, waiting for what was taken
            self._puller.poll()
        return len(self._puller.messages)

    async def receive(self) -> JetStreamMsg:
        """Return the next message, waiting through reconnects and elections if need be.

        After an error, the messages that had arrived come first. After `aclose` this raises
        `SubscriptionClosed`, which ends ``async for``. A cancelled call takes nothing.
        """
        pacer = self._pacer
        await (trio.lowlevel.checkpoint_if_cancelled() if not pacer.due() else pacer.rest())
        while not (self._reading and self._puller.messages):
            await self._wait()
        return self._take()

    def receive_nowait(self) -> JetStreamMsg:
        """Return a message that has already arrived, or raise `trio.WouldBlock`.

        It cannot stand in for `receive` for good: only a call that may wait resumes after a
        reconnect, or finds that the consumer is gone.
        """
        if self.pending:
            return self._take()
        self._check_open()
        self._top_up(self._puller.max_messages if self._fetches_ahead else 1)
        raise trio.WouldBlock

    async def receive_batch(self, max_messages: int) -> list[JetStreamMsg]:
        """Wait for one message, and return it with those that have arrived behind it.

        A cancelled call takes nothing.
        """
        require_count("max_messages", max_messages)
        batch = [await self.receive()]
        batch += [self._take() for _ in range(min(self.pending, max_messages - 1))]
        return batch

    async def __anext__(self) -> JetStreamMsg:
        if self._reading and self._puller.messages and not self._pacer.due():
            await trio.lowlevel.checkpoint_if_cancelled()  # as `receive`, less one coroutine
            return self._take()
        try:
            return await self.receive()
        except SubscriptionClosed:
            raise StopAsyncIteration from None

    def _take(self) -> JetStreamMsg:
        puller = self._puller
        msg = puller.take()
        if self._fetches_ahead and len(puller.messages) * 2 <= puller.max_messages:
            self._top_up(puller.max_messages)
        return msg

    def _top_up(self, window: int) -> None:
        """Ask for more once half the window is free, so that it arrives before it is needed."""
        puller = self._puller
        if self._turn.locked() or self._end is not None:
            return
        puller.poll()
        if puller.pull is None and puller.sub is not None and puller.ending in _HEALTHY:
            held = len(puller.messages)
            if held * 2 <= window and puller.held_bytes * 2 <= puller.max_bytes:
                puller.ask_nowait(window - held, puller.max_bytes - puller.held_bytes)
                self._pacer.end_turn()  # which lets the pull out

    def _check_open(self) -> None:
        if self._end is not None:
            raise restate(self._end)
        if not self._reading:
            raise RuntimeError(f"enter {self._noun} with async with before reading")

    async def _wait(self) -> None:
        self._check_open()
        self._waiting += 1
        try:
            async with self._turn:
                with trio.CancelScope() as self._driving:
                    while self._end is None and not self._puller.messages:
                        try:
                            await self._step()
                        except MoonlinkError as error:
                            self._note_failure(error)
        finally:
            self._waiting -= 1

    async def _step(self) -> None:
        puller = self._puller
        if puller.pull is not None:
            await puller.listen()
            if puller.ending is Ending.INTERRUPTED:
                self._back_off(puller.status)
            elif puller.messages or puller.ending is Ending.EXHAUSTED:
                self._pause = 0.0
        elif trio.current_time() < self._resume_at:
            await trio.sleep_until(self._resume_at)
        elif puller.ending not in _HEALTHY and puller.ending is not Ending.TOO_LARGE:
            await self._recover()
        elif puller.sub is None:
            await puller.subscribe()
        elif puller.ending is Ending.TOO_LARGE:
            await puller.ask(1, None)
        else:
            wanted = puller.max_messages if self._fetches_ahead else self._waiting
            await puller.ask(min(wanted, puller.max_messages), puller.max_bytes)

    def _note_failure(self, error: MoonlinkError) -> None:
        state = self._api.nc.state
        if isinstance(error, ClientClosed):
            self._end = SubscriptionClosed("the client was closed")
        elif state is State.CLOSED or not is_transient(error):
            self._end = error
        else:
            if isinstance(error, Disconnected | SlowConsumer):
                self._inbox_lost()
            self._back_off(str(error))

    def _back_off(self, reason: str) -> None:
        info = self._puller.info
        is_lasting = self._pause < _LONGEST_PAUSE <= 2 * self._pause  # true once in an outage
        level = logging.WARNING if is_lasting else logging.DEBUG
        _logger.log(level, "waiting for consumer %s of %s: %s", info.name, info.stream_name, reason)
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._resume_at = trio.current_time() + self._pause

    async def aclose(self) -> None:
        """Stop reading, as leaving the block does. Tasks that wait for a message see the end.

        This finishes even if it is cancelled, in well under a second.
        """
        await self._leave()
        await trio.lowlevel.checkpoint()

    def _closed(self) -> SubscriptionClosed:
        return SubscriptionClosed(f"reading from {self._noun} has been stopped")

    async def _leave(self) -> None:
        reading, self._reading, self._used = self._reading, False, True
        self._end = self._closed()
        self._driving.cancel()
        with trio.CancelScope(shield=True):
            async with self._turn:
                if reading:
                    await self._stop()

    async def __aenter__(self) -> Self:
        if self._used:
            raise RuntimeError(f"{self._noun} can be entered only once")
        self._used = True
        try:
            await self._start()
        except BaseException:
            await self._stop()
            raise
        self._reading = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._leave()
