"""How many messages a feed fetches ahead, while their ``ack_wait`` is already running."""

WIDEST = 512

_LONGEST_WAIT = 0.25
_SHARE_OF_ACK_WAIT = 1 / 8


class Pace:
    """Allows what the readers will begin within a moment, going by their latest jobs.

    The moment is short, so that a reader which joins finds work left on the server. It starts at
    nothing, and grows by one for each job that took less than that moment.
    """

    __slots__ = ("_busy", "_jobs", "_moment", "_streak")

    def __init__(self, ack_wait: float) -> None:
        self._moment = min(ack_wait * _SHARE_OF_ACK_WAIT, _LONGEST_WAIT)
        self._streak = 0
        self._jobs = self._busy = 0.0

    def note_finished(self, jobs: int, seconds: float) -> None:
        if seconds > self._moment:
            self._streak, self._jobs, self._busy = 0, 0, 0.0
        else:
            self._streak += jobs
            self._jobs += jobs
            self._busy += seconds

    def window(self, readers: int) -> int:
        affordable = readers * self._moment * self._jobs / self._busy if self._busy else WIDEST
        if self._jobs > 64:  # Older jobs count for less and less.
            self._jobs, self._busy = self._jobs / 2, self._busy / 2
        return int(min(affordable, self._streak, WIDEST))
