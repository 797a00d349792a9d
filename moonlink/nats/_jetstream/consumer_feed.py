"""The feed of a named consumer, whose messages wait for an acknowledgement."""

import math
from collections import deque
from contextlib import suppress

import trio

from ..._common.errors import Disconnected, MoonlinkError
from ..._common.events import State
from ..._engine.work import Hand
from .api import PARTING_WAIT
from .feed import Feed
from .message import JetStreamMsg
from .source import Source
from .window import Pace

_STALE = 1 / 3
"""The share of ``ack_wait`` after which what was fetched ahead is better given back."""
_RENEWAL = 1 / 6
"""The share after which what was pushed has its time renewed. A job may take the rest."""


class ConsumerFeed(Feed):
    """Fetches ahead as many as the source holds, or else nothing."""

    def __init__(self, source: Source, spare: deque[JetStreamMsg], fetches_ahead: bool) -> None:
        super().__init__(source.api, source.info.name)
        self.source = source
        self.stranded: str | None = None
        """What the user must be told of the unread messages, once it has been left."""
        self._now = source.api.nc._home.now
        self._spare = spare
        self._fetches_ahead = fetches_ahead
        self._closing = False

    async def serve_waiters(self) -> None:
        """Let the tasks that wait have the messages that are already on their way to them."""
        if not self._fetches_ahead and self._waiting:
            self._closing = True
            # The server loses what it is sending just as the inbox closes, so a pull that can be
            # served at once is left to finish.
            await self._let_waiters_finish()
            self.source.retire()
            await self._let_waiters_finish()

    async def _let_waiters_finish(self) -> None:
        with trio.move_on_after(PARTING_WAIT, shield=True):
            async with self._turn:  # which is fair, so all who wait now come first
                pass

    def _ahead(self) -> int:
        if self._readers is not None:
            # Less the place that the message just taken is about to fill.
            return max(self._readers.free_places - 1, 0)
        return self.source.max_messages if self._fetches_ahead else 0

    def _wanted(self) -> int:
        return self.source.max_messages if self._fetches_ahead else max(self._places_waiting(), 1)

    async def _start(self) -> None:
        try:
            await self.source.subscribe()
        except Disconnected:
            if self.api.nc.state is State.CLOSED:  # otherwise the first receive subscribes
                raise
        self.source.adopt(self._spare)

    async def _step(self) -> None:
        if self._closing and self.source.pull is None:
            self._end_as_asked()
        else:
            await super()._step()

    async def _recover(self) -> None:
        await self.source.inspect()

    async def _wind_down(self) -> None:
        await self.source.finish()
        # What was fetched for a task that still waits is as good as begun.
        self.source.hand_back(sparing=0 if self._fetches_ahead else self._places_waiting())

    def _places_waiting(self) -> int:
        return self._waiting if self._readers is None else self._readers.free_places

    async def _release(self) -> None:
        await self.source.finish()
        self.stranded = self.source.give_up_unread(self._spare)


class PushedFeed(ConsumerFeed):
    """Keeps the unread alive while its readers show life. Those of a stuck one go to others."""

    def __init__(self, source: Source, spare: deque[JetStreamMsg]) -> None:
        super().__init__(source, spare, fetches_ahead=True)
        self._renew_at = math.inf

    async def _start(self) -> None:
        if self.source.info.config.ack_policy != "none":
            self._renew_at = self._now() + self.source.ack_wait * _RENEWAL
        await super()._start()

    def take(self, hand: Hand) -> JetStreamMsg:
        if self._now() >= self._renew_at:
            self.note_still_working()
        return super().take(hand)

    def note_still_working(self) -> None:
        if (now := self._now()) >= self._renew_at:
            self._renew_at = now + self.source.ack_wait * _RENEWAL
            with suppress(MoonlinkError):  # In an outage, a repeat takes its original's place.
                for msg in self.source.messages:
                    self.api.publish_nowait(msg._reply, b"+WPI")


class PacedFeed(ConsumerFeed):
    """Fetches ahead what its readers will begin soon."""

    def __init__(self, source: Source, spare: deque[JetStreamMsg]) -> None:
        super().__init__(source, spare, fetches_ahead=True)
        self._pace = Pace(source.ack_wait)
        self._batch_size = 1
        self._stale_after = source.ack_wait * _STALE
        self._stale_at = math.inf
        self._watched: JetStreamMsg | None = None  # The newest that was held at the last look.

    def ask_for(self, count: int) -> Hand:
        self._batch_size, now = count, self._now()
        self._note_finished(self.hand(), now)
        if now >= self._stale_at and self.is_handing_out:
            self._give_back_stale(sparing=self._waiting)
        return self.ask()

    def take(self, hand: Hand) -> JetStreamMsg:
        now = self._now()
        self._note_finished(hand, now)
        if now >= self._stale_at and hand.held is not None:
            self._give_back_stale(sparing=1)
        msg = super().take(hand)
        msg._taken_at = now
        if self._watched is None or msg is self._watched or now >= self._stale_at:
            held = self.source.messages
            self._watched = held[-1] if held else None
            self._stale_at = now + self._stale_after
        return msg

    def _give_back_stale(self, sparing: int) -> None:
        """The jobs have suddenly become slow, and those that wait here would run twice."""
        self.source.retire()  # Or its wide pull would bring them straight back.
        self.source.hand_back(sparing)
        self._stale_at, self._watched = math.inf, None

    def _note_finished(self, hand: Hand, now: float) -> None:
        held = hand.held
        if type(held) is JetStreamMsg:
            self._pace.note_finished(1, now - held._taken_at)
        elif isinstance(held, tuple) and isinstance(held[0], JetStreamMsg):
            self._pace.note_finished(len(held), now - held[0]._taken_at)

    def _ahead(self) -> int:
        return self._pace.window(len(self.hands))

    def _wanted(self) -> int:
        return max(self._ahead(), self._waiting, self._batch_size)
