"""What order by key needs of JetStream: one active worker, which has every unfinished job.

The server delivers new jobs ahead of those that a dead worker or a lost link has left pending. A
gap in the count of deliveries shows that there may be such jobs, and those that come after the gap
wait until the worker holds as many as the server has pending.
"""

import secrets
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple

import trio

from ..._common.errors import MoonlinkError, NoResponders
from ..._engine.tasks import background_task
from .config import ConsumerConfig
from .errors import is_transient
from .job_store import JobStore

_MOST_PENDING = 65536
_SAFE_SHARE = 0.9
"""The holder counts its time from before it wrote, and stops after this share of it."""
_RENEWALS_PER_TTL = 4
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 1.0
_SECONDS_UNTIL_SAVED = 1.0
"""The server confirms an ack at once, but saves a consumer's state only ten times a second."""


def require_fit_for_keys(config: ConsumerConfig, *, lasts: bool) -> None:
    hazards = {
        "ack_policy='none' delivers nothing again": config.ack_policy == "none",
        "a restart forgets its place: give it a durable_name": not lasts,
        "at max_deliver the server skips a job, which may only have been waiting for its turn: "
        "leave that out, and bound the runs with retry=": (config.max_deliver or -1) > 0,
        "the worker has to hold all that is pending: give it a max_ack_pending of at most "
        f"{_MOST_PENDING}": not 0 < (config.max_ack_pending or 0) <= _MOST_PENDING,
    }
    for hazard, applies in hazards.items():
        if applies:
            raise ValueError(f"key= cannot keep the order on this consumer, as {hazard}")


class ConsumerLock:
    def __init__(
        self, store: JobStore, stand_by: Callable[[float], Awaitable[None]], close_timeout: float
    ) -> None:
        self._store = store
        self._close_timeout = close_timeout
        self._stand_by = stand_by
        self._holder = secrets.token_hex(16)
        self._block = trio.CancelScope()

    @property
    def is_lost(self) -> bool:
        return self._block.cancel_called

    @asynccontextmanager
    async def hold(self, ttl: float, on_standby: Callable[[], None]) -> AsyncIterator[None]:
        """Wait for the lock. The block is cancelled if it cannot be renewed within ``ttl``."""

        async def keep_renewing() -> None:
            while True:
                await trio.sleep(ttl / _RENEWALS_PER_TTL)
                with trio.move_on_after(ttl / _RENEWALS_PER_TTL), suppress(MoonlinkError):
                    await self._claim(ttl)

        await self._stand_by(0)
        while not await self._claim(ttl):
            on_standby()
            await self._stand_by(min(ttl / _RENEWALS_PER_TTL, _LONGEST_PAUSE))
        try:
            with self._block:
                async with background_task(keep_renewing, "moonlink.lock"):
                    yield
        finally:
            seconds = _LONGEST_PAUSE if self.is_lost else min(self._close_timeout, ttl)
            with trio.move_on_after(seconds, shield=True), suppress(MoonlinkError):
                await self._store.release()

    async def _claim(self, ttl: float) -> bool:
        asked_at = trio.current_time()
        try:
            if not await self._store.claim(self._holder, ttl):
                return False
        except MoonlinkError as error:
            if is_transient(error) or isinstance(error, NoResponders):
                return False
            raise
        if (until := asked_at + ttl * _SAFE_SHARE) > trio.current_time():
            self._block.deadline = until
        return until > trio.current_time()


class Gaps:
    def __init__(self, has_all_pending: Callable[[], Awaitable[bool]]) -> None:
        self._has_all_pending = has_all_pending
        self._next_delivery: int | None = None
        self._seen = self._closed = 0
        self._turn = trio.Lock()

    def note_delivery(self, consumer_seq: int) -> bool:
        """Return whether it comes after a gap that is still open."""
        self._seen += consumer_seq != self._next_delivery
        self._next_delivery = consumer_seq + 1
        return self._seen > self._closed

    async def wait_until_closed(self) -> None:
        pause = _FIRST_PAUSE
        async with self._turn:
            while self._seen > self._closed:
                seen = self._seen
                with suppress(MoonlinkError):
                    if await self._has_all_pending():
                        self._closed = seen
                        continue
                await trio.sleep(pause)
                pause = min(2 * pause, _LONGEST_PAUSE)


class Ack(NamedTuple):
    position: int
    subject: str
    arrived_at: float


class RecentAcks:
    """Those that a server which is killed may forget, though it has confirmed them.

    If it then took a later ack, their jobs would run again after that one, in the next worker.
    """

    def __init__(self) -> None:
        self._recent: deque[tuple[float, Ack]] = deque()
        self._in_doubt: set[Ack] = set()
        self._sure_of_link: int | None = None

    def note_confirmed(self, ack: Ack) -> None:
        now = trio.current_time()
        self._recent.append((now, ack))
        while self._recent[0][0] < now - _SECONDS_UNTIL_SAVED:
            self._recent.popleft()

    def note_unanswered(self) -> None:
        """The consumer's server may have restarted behind the one that the link goes to."""
        self._sure_of_link = None

    def take_in_doubt(self, link: int, before: int) -> list[Ack]:
        """Return those that have to be repeated ahead of the ack for this position."""
        if link != self._sure_of_link:
            self._sure_of_link = link
            self._in_doubt.update(ack for _, ack in self._recent)
        earlier = sorted(ack for ack in self._in_doubt if ack.position < before)
        self._in_doubt.difference_update(earlier)
        return earlier
