"""How much the writer offers at once, and lets the kernel hold unsent.

Wide writes save system calls, but all of one is in doubt if the link is lost, and a PONG waits
behind it. So a write is what the link has lately carried in a moment. That is measured by what the
broker has confirmed, since buffers on the way swallow the start of any burst at full speed.
"""

from .batch import BATCH_BYTES

WIDEST = 2**20
_MOMENT = 0.002
_SAMPLE = 0.01


class WriteSizer:
    __slots__ = ("_confirmed", "_sampled_at", "width")

    def __init__(self, now: float) -> None:
        self.width = BATCH_BYTES
        self._sampled_at = now
        self._confirmed = 0

    def adapt(self, now: float, confirmed: int) -> bool:
        """Take the bytes confirmed so far, and say whether `width` has changed."""
        elapsed = now - self._sampled_at
        if elapsed < _SAMPLE:
            return False
        batches = int((confirmed - self._confirmed) / elapsed * _MOMENT / BATCH_BYTES)
        before, self.width = self.width, min(max(batches, 1) * BATCH_BYTES, WIDEST)
        self._sampled_at, self._confirmed = now, confirmed
        return self.width != before
