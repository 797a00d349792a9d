"""Heart-beats in both directions, as timers of the link."""

import math
from dataclasses import dataclass

import trio

from ..._common.errors import HeartbeatBackpressure, HeartbeatTimeout
from ..._common.options import require_instance
from ..._engine.link import Link
from ..._engine.parcel import SECOND_LOOK
from ..wire import Session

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
    def __init__(self, link: Link, session: Session, close_when_blocked: bool) -> None:
        self._link = link
        self._send_interval = session.send_interval
        self._silence = session.receive_interval * _INTERVALS_OF_SILENCE
        self._close_when_blocked = close_when_blocked
        self._beat_owed = False

    def start(self) -> None:
        self._beat()
        if self._silence:
            self._listen()

    def stop_beating(self) -> None:
        self._send_interval, self._beat_owed = 0.0, False

    def take_beat(self) -> bytes:
        """Return the beat, if one is owed. It ends a write, so it falls between whole frames."""
        owed, self._beat_owed = self._beat_owed, False
        return b"\n" if owed else b""

    def _beat(self) -> None:
        if not self._send_interval:
            return
        link, now = self._link, trio.current_time()
        pause = self._send_interval / _BEATS_PER_INTERVAL
        progress = link.transport.last_progress
        if now < progress + pause:
            link.timers.at(progress + pause, self._beat)
            return
        link.timers.at(now + pause, self._beat)
        if not link.writing:
            self._beat_owed = True
            link.outbox.nudge()
        elif self._close_when_blocked and now >= progress + pause + pause:
            link.close_if_still(
                lambda: link.transport.last_progress == progress and bool(link.writing),
                HeartbeatBackpressure(
                    f"a heart-beat is due, but {link.address} has taken no byte for "
                    f"{self._send_interval:g} s; Heartbeat(close_when_blocked=False) would wait"
                ),
            )

    def _listen(self) -> None:
        link, now = self._link, trio.current_time()
        heard = link.last_heard
        if now < heard + self._silence:
            link.timers.at(heard + self._silence, self._listen)
            return
        link.timers.after(2 * SECOND_LOOK, self._listen)
        link.close_if_still(
            lambda: link.last_heard == heard,
            HeartbeatTimeout(f"{link.address} has been silent for {self._silence:g} s"),
        )
