"""The server's date and its timers, both driven by trio's clock."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

MILLISECOND = 10**6
SECOND = 10**9
_TICK = 1000  # Whole microseconds survive both a float of seconds and a datetime.

Callback = Callable[[], None]


class Clock:
    """Starts at the real date. A callback may be called early, so it looks at the time itself."""

    def __init__(self) -> None:
        self._started = trio.current_time()
        self._epoch = time.time_ns() // _TICK * _TICK
        self._last_stamp = 0
        self._ready: dict[Callback, None] = {}
        self._timers: dict[Callback, int] = {}
        self._earliest = math.inf
        self._is_busy = False
        self._sleep = trio.CancelScope()
        # Like the peer's connections, it goes on while a cancelled client cleans up.
        self._running = trio.CancelScope(shield=True)

    def now(self) -> int:
        return self._epoch + round((trio.current_time() - self._started) * SECOND / _TICK) * _TICK

    def stamp(self) -> int:
        """The time for a record. No two are equal, even while a mock clock stands still."""
        self._last_stamp = max(self.now(), self._last_stamp + _TICK)
        return self._last_stamp

    def call_soon(self, callback: Callback) -> None:
        """Call it once the present operation is complete."""
        self._ready[callback] = None
        self._set_alarm()

    def call_by(self, due: int, callback: Callback) -> None:
        """Call it once: at ``due``, or at an earlier time that it is already set for."""
        due = -(-due // _TICK) * _TICK
        self._timers[callback] = min(due, self._timers.get(callback, due))
        self._earliest = min(self._earliest, due)
        self._set_alarm()

    def cancel(self, *callbacks: Callback) -> None:
        for callback in callbacks:
            self._ready.pop(callback, None)
            self._timers.pop(callback, None)

    @contextmanager
    def operation(self) -> Iterator[None]:
        """Make the calls that are due before it, and then those that it brings about."""
        self._is_busy = True
        try:
            self._catch_up()
            yield
        finally:
            self._catch_up()
            self._is_busy = False
            self._set_alarm()

    def _catch_up(self) -> None:
        while self._ready or self._earliest <= self.now():
            if self._ready:
                callback = next(iter(self._ready))
                del self._ready[callback]
                callback()
                continue
            now = self.now()
            due = [callback for callback, at in self._timers.items() if at <= now]
            for callback in sorted(due, key=self._timers.__getitem__):
                del self._timers[callback]
                self._ready[callback] = None
            self._earliest = min(self._timers.values(), default=math.inf)

    def _set_alarm(self) -> None:
        due = -math.inf if self._ready else self._earliest
        deadline = self._started + (due - self._epoch) / SECOND
        if not self._is_busy and deadline != self._sleep.deadline:
            self._sleep.deadline = deadline

    async def run(self) -> None:
        """Sleep from one timer to the next, until `stop`."""
        with self._running:
            while True:
                self._is_busy = True
                self._catch_up()
                self._is_busy = False
                self._sleep = trio.CancelScope()
                self._set_alarm()
                with self._sleep:
                    await trio.sleep_forever()

    def stop(self) -> None:
        self._running.cancel()
