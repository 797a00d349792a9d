"""What a `Worker` was given, and what all its calls of `serve` share."""

import heapq
from collections.abc import Awaitable, Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import trio

_ABOUT_A_DAY = (*(2**step for step in range(10)), *[600] * 162)
_JITTER = 0.25
"""Each of those delays is shortened at random, by up to this share."""
_IN_MEMORY = (1, 10, 60)
_MOST_WAITING_COUNTED = 1_000_000


@dataclass(frozen=True, kw_only=True, slots=True)
class Options:
    handle: Callable[[Any], Awaitable[object]]
    concurrency: int
    retry: tuple[float, ...] | None
    dead_letter: str | Literal[False] | None
    """A place that the user named, the broker's own way of giving up, or the worker's own place."""
    timeout: float | None
    reject_on: tuple[type[Exception], ...]
    on_error: Callable[[Any, Exception], object]
    key: Callable[[Any], Hashable] | None
    batch: int | None
    linger: float

    @property
    def most_running(self) -> int:
        """How many jobs of one source its handlers may have at once."""
        return self.concurrency * (self.batch or 1)

    def argument(self, messages: Sequence[Any]) -> object:
        """Return what the handler and ``on_error`` are given for these."""
        return messages[0] if self.batch is None else list(messages)

    def delay_after(self, failures: int, *, redelivers: bool, jitter: float) -> float | None:
        """Return the seconds until the next run, or `None` if there is to be none."""
        delays: Sequence[float] | None = self.retry
        if delays is None:
            delays = _ABOUT_A_DAY if redelivers else _IN_MEMORY
        if failures > len(delays):
            return None
        return delays[failures - 1] * (1 - _JITTER * jitter if delays is _ABOUT_A_DAY else 1)


@dataclass(slots=True)
class Activity:
    done: int = 0
    retried: int = 0
    postponed: int = 0
    dead: int = 0
    timed_out: int = 0
    paused_until: float = 0.0
    calls: dict[object, tuple[Sequence[Any], Sequence[int], float]] = field(default_factory=dict)
    """Each running handler's messages, how often each has failed, and when it began."""
    clock: Callable[[], float] = float
    """That of the latest `serve`, which can be read from any thread."""
    _due: list[float] = field(default_factory=list)  # A heap.

    def note_waiting(self, seconds: float) -> None:
        now = trio.current_time()
        while self._due and self._due[0] <= now:
            heapq.heappop(self._due)
        if len(self._due) < _MOST_WAITING_COUNTED:
            heapq.heappush(self._due, now + seconds)

    def count_waiting(self) -> int:
        now = self.clock() + 0.001  # A stored time is rounded to that.
        return sum(due > now for due in list(self._due))
