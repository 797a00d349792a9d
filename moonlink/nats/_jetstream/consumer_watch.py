"""Following a worker's consumer, so that its settings are current and no ack hits another job."""

import math
from collections.abc import Callable, Sized

import trio

from ..._common.errors import MoonlinkError
from ..._common.events import State
from ..._engine.tasks import WaitList
from .api import endpoint
from .config import ConsumerInfo
from .errors import NotFound, is_transient
from .inbox import Ending
from .mapping import load
from .reader import Reader

FRESH = 0.5
"""For how many seconds the consumer is taken to be what it was."""
SECONDS_BETWEEN_LOOKS = 30.0
_DELETED = Ending.DELETED


class ConsumerWatch:
    """A consumer may be edited, or deleted and made again, under its worker."""

    def __init__(self, reader: Reader, on_change: Callable[[float], None]) -> None:
        """``on_change`` is given the ``ack_wait`` that held before."""
        self.created = reader.info.created
        self.is_busy = False
        """Whether a job has been taken since the consumer was last looked at."""
        self._inbox = reader.inbox
        self._api = reader.api
        self._nc = reader.api.nc
        self._now = reader.inbox.now
        self._on_change = on_change
        self._until_busy = WaitList()
        self._refreshing = trio.Lock()
        self._refreshed_at = self._replaced_at = -math.inf
        self._checked_link = self._nc.statistics().reconnects

    def note_busy(self) -> None:
        self.is_busy = True
        self._until_busy.wake_all()

    async def follow(self, held: Sized) -> None:
        """Look often while jobs come, seldom while some are only held, and never while idle."""
        while True:
            with trio.move_on_after(SECONDS_BETWEEN_LOOKS if held else math.inf):
                if not self.is_busy:
                    await self._until_busy.wait()
            self.is_busy = False
            await self.refresh()
            await trio.sleep(2 * FRESH)

    async def refresh(self, *, fresh: float = FRESH) -> bool:
        """Look at the consumer unless that has just been done. Return false if it failed."""
        async with self._refreshing:
            if self._nc.state not in (State.CONNECTED, State.DRAINING):
                return False
            if self._now() - self._refreshed_at < fresh:
                return True
            path = endpoint("CONSUMER.INFO", self._inbox.info.stream_name, self._inbox.info.name)
            try:
                self._adopt(load(await self._api.call(path), ConsumerInfo))
            except NotFound:
                self._replaced_at = self._now()
            except MoonlinkError as error:
                return not is_transient(error)
            finally:
                self._refreshed_at = self._now()
            return True

    def _adopt(self, info: ConsumerInfo) -> None:
        if info.created != self.created:
            self.created, self._replaced_at = info.created, self._now()
        ack_wait, self._inbox.info = self._inbox.ack_wait, info
        self._on_change(ack_wait)

    def is_surely_current(self, arrived_at: float) -> bool:
        """Whether `is_current`, and it or the latest look is so recent that no other is needed."""
        fresh_since = self._now() - FRESH
        is_recent = arrived_at >= fresh_since or self._refreshed_at >= fresh_since
        return is_recent and arrived_at > self._replaced_at and self._inbox.ending is not _DELETED

    def is_current(self, arrived_at: float) -> bool:
        """Whether an answer to a message that arrived then can reach only that message."""
        return arrived_at > self._replaced_at and self._inbox.ending is not _DELETED

    async def may_repeat(self, arrived_at: float) -> bool:
        """The same after a lost link, during which anything may have happened."""
        if arrived_at == math.inf:
            return True
        link = self._nc.statistics().reconnects
        while self._checked_link != link or self._nc.state is State.RECONNECTING:
            await self._nc.wait_state(State.CONNECTED, State.DRAINING)
            link = self._nc.statistics().reconnects
            if await self.refresh(fresh=0):
                self._checked_link = link
            else:
                await trio.sleep(FRESH)
        return self.is_current(arrived_at)
