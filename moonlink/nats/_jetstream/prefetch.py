"""How much to ask for: each reader's rule for messages, and the client's budget of bytes."""

import math
from collections import deque
from typing import Protocol

import trio

from ..._engine.tasks import Line

MAX_PREFETCH = 512

_LOOKAHEAD = 0.25
_ROUND_TRIPS_AHEAD = 2.5  # A reader asks again at half, and that half must outlast a round trip.
_MOST_OF_ACK_WAIT = 1 / 4

_BACKLOG_BYTES = 32 * 2**20
_WAITING_BYTES = 8 * 2**20
_SINGLE_BYTES = 16 * 2**20
_LEAST_SHARE = 4 * 2**10


class Prefetch(Protocol):
    """The ``demand`` is how many messages would be begun at once, if they were here."""

    fetches_ahead: bool
    """If not, each message is fetched for somebody who is free, and so is as good as begun."""

    def ahead(self, demand: int) -> int:
        """Return how many messages may be fetched that no task is waiting for."""


class FixedPrefetch:
    def __init__(self, count: int) -> None:
        self.fetches_ahead = count > 0
        self._count = count

    def ahead(self, demand: int) -> int:
        return self._count


class WorkerPrefetch:
    """One for each free place, less the place that the message just taken is about to fill."""

    fetches_ahead = False

    def ahead(self, demand: int) -> int:
        return max(demand - 1, 0)


class PacedPrefetch:
    """As many as will be begun within a moment, going by how fast they have been taken.

    The moment is short, so that a reader which joins finds work left on the server, but it covers
    the round trip. The count starts at nothing, and grows by one for each message after which the
    next was wanted within that moment. Time spent waiting for the server is left out.
    """

    fetches_ahead = True

    def __init__(self, ack_wait: float) -> None:
        self.batch_size = 1
        """How many the latest task to wait would take."""
        self._longest = ack_wait * _MOST_OF_ACK_WAIT
        self._shortest = self._lookahead = min(_LOOKAHEAD, self._longest / 2)
        self._round_trips = deque([0.0], maxlen=4)
        self._busy_since = -math.inf
        self._last_count = 0
        self._start_over()

    def _start_over(self) -> None:
        self._taken = self._busy = 0.0
        self._limit = -1  # Of tasks that all wait, the last to be served looks like a quick one.

    def ahead(self, demand: int) -> int:
        count = self._lookahead * self._taken / self._busy if self._busy else MAX_PREFETCH
        if self._taken > 64:  # Older messages count for less and less.
            self._taken, self._busy = self._taken / 2, self._busy / 2
        return max(int(min(count, self._limit, MAX_PREFETCH)), 0)

    def note_round_trip(self, seconds: float) -> None:
        self._round_trips.append(seconds)  # The least counts, as a pull may have been held up.
        needed = _ROUND_TRIPS_AHEAD * min(self._round_trips)
        self._lookahead = min(max(self._shortest, needed), self._longest)

    def note_taken(self, count: int, now: float) -> None:
        """Whatever was taken before is finished with, or at least holds nobody up."""
        busy = now - self._busy_since
        if busy > self._lookahead:
            self._start_over()
        else:
            self._busy += busy
            self._taken += self._last_count
            self._limit += self._last_count
        self._last_count, self._busy_since = count, now

    def note_waiting(self, batch_size: int, now: float, others: int) -> None:
        self.batch_size = batch_size
        if not others:
            if (busy := now - self._busy_since) > self._lookahead:
                self._start_over()
                self._last_count = 0
            else:
                self._busy += busy

    def note_waited(self, now: float, others: int) -> None:
        self._busy_since = now
        if others:  # That shows how many tasks there are and not how fast, so the limit stays.
            self._taken += self._last_count
            self._last_count = 0


class PullByteBudget:
    """The bytes that all of one client's pulls may have on their way.

    A server drops a client for which it has more than ``max_pending``, by default 64 MiB, unsent.
    Each pull gets a quarter of what is free, so busy readers soon have equal shares, and none has
    to wait for one. Pulls that wait for new messages stay open for long. They have a pool of their
    own, so that no number of them takes anything from those that read a backlog. A message that
    exceeds its share is pulled alone, in its turn.
    """

    def __init__(self) -> None:
        self._shares: dict[object, tuple[int, bool]] = {}
        self._free = {True: _BACKLOG_BYTES, False: _WAITING_BYTES}
        self._singles: set[object] = set()
        self._line = Line()

    @property
    def is_shared(self) -> bool:
        return bool(self._shares)

    def share(self, for_backlog: bool) -> int:
        return max(self._free[for_backlog] // 4, _LEAST_SHARE)

    def reserve(self, holder: object, size: int, for_backlog: bool) -> None:
        self._shares[holder] = size, for_backlog
        self._free[for_backlog] -= size

    async def reserve_one(self, holder: object, size: int, timeout: float) -> None:
        places = max(_SINGLE_BYTES // size, 1)
        # A pull that a dead server never answers keeps its place until its owner looks at it.
        with trio.move_on_after(timeout):
            await self._line.wait(lambda: len(self._singles) < places, lambda: True)
        self._singles.add(holder)

    def release(self, holder: object) -> None:
        size, for_backlog = self._shares.pop(holder, (0, True))
        self._free[for_backlog] += size
        if holder in self._singles:
            self._singles.remove(holder)
            self._line.wake_first()
