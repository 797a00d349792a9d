"""Heart-beats in both directions, as timers of the link."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import trio

from ..._common.errors import HeartbeatBackpressure, HeartbeatTimeout
from ..._common.options import require_instance
from ..._engine.outbox import Outbox
from ..._engine.timers import SECOND_LOOK, Timers
from ..._net.addresses import Address
from .._wire.agreement import Session as Agreement

# ActiveMQ's first beat comes after two intervals, and it drops a client that beats at 1.2.
_INTERVALS_OF_SILENCE = 2.75
_BEATS_PER_INTERVAL = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Heartbeat:
    """The heart-beat intervals to offer, in seconds. The broker may ask for longer ones."""

    send: float = 10.0
    """The longest that this client stays silent. Zero sends no heart-beats."""
    receive: float = 10.0
    """The same for the broker, whose link is dead after 2.75 silent intervals. Zero is never."""
    close_when_blocked: bool = True
    """Whether a socket that takes nothing for a whole ``send`` interval ends the link."""

    def __post_init__(self) -> None:
        for name, value in (("send", self.send), ("receive", self.receive)):
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and 0 <= value < math.inf):
                raise ValueError(f"{name} must be zero or more seconds, not {value!r}")
        require_instance("close_when_blocked", self.close_when_blocked, bool)

    def _offer(self) -> str:
        return ",".join(
            str(max(1, round(seconds * 1000)) if seconds else 0)
            for seconds in (self.send, self.receive)
        )


class Pulse:
    """Is told of what is heard and written, and keeps both sides to their intervals."""

    def __init__(
        self,
        address: Address,
        agreement: Agreement,
        close_when_blocked: bool,
        outbox: Outbox,
        timers: Timers,
        last_progress: Callable[[], float],
    ) -> None:
        self._address = address
        self._send_interval = agreement.send_interval
        self._silence = agreement.receive_interval * _INTERVALS_OF_SILENCE
        self._close_when_blocked = close_when_blocked
        self._outbox = outbox
        self._timers = timers
        self._last_progress = last_progress
        self._last_heard = trio.current_time()
        self._beat_owed = self._is_writing = False

    def start(self) -> None:
        self._beat()
        if self._silence:
            self._listen()

    def stop_beating(self) -> None:
        self._send_interval, self._beat_owed = 0.0, False

    def note_heard(self) -> None:
        self._last_heard = trio.current_time()

    def begin_write(self) -> bytes:
        """Return the beat, if one is owed. It ends the write, so it falls between whole frames."""
        owed, self._beat_owed, self._is_writing = self._beat_owed, False, True
        return b"\n" if owed else b""

    def end_write(self) -> None:
        self._is_writing = False

    def _beat(self) -> None:
        if not self._send_interval:
            return
        now, progress = trio.current_time(), self._last_progress()
        pause = self._send_interval / _BEATS_PER_INTERVAL
        if now < progress + pause:
            self._timers.at(progress + pause, self._beat)
            return
        self._timers.at(now + pause, self._beat)
        if not self._is_writing:
            self._beat_owed = True
            self._outbox.nudge()
        elif self._close_when_blocked and now >= progress + pause + pause:
            self._timers.fail_if_still(
                lambda: self._last_progress() == progress and self._is_writing,
                HeartbeatBackpressure(
                    f"a heart-beat is due, but {self._address} has taken no byte for "
                    f"{self._send_interval:g} s; Heartbeat(close_when_blocked=False) would wait"
                ),
            )

    def _listen(self) -> None:
        heard = self._last_heard
        if trio.current_time() < heard + self._silence:
            self._timers.at(heard + self._silence, self._listen)
            return
        self._timers.after(2 * SECOND_LOOK, self._listen)
        self._timers.fail_if_still(
            lambda: self._last_heard == heard,
            HeartbeatTimeout(f"{self._address} has been silent for {self._silence:g} s"),
        )
