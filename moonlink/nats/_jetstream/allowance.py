"""The bytes that all of one client's pulls may have on their way.

A server drops a client for which it has more than ``max_pending``, by default 64 MiB, unsent.
"""

import trio

from ..._engine.waiting import Line

_SHARED_BYTES = 32 * 2**20
_SINGLE_BYTES = 16 * 2**20
_LEAST_SHARE = 4 * 2**10


class Allowance:
    """Each pull gets a quarter of what is free, so busy readers soon have equal shares.

    None has to wait for one. A message that exceeds its share is pulled alone, in its turn.
    """

    def __init__(self) -> None:
        self._shares: dict[object, int] = {}
        self._shared_bytes = 0
        self._singles: set[object] = set()
        self._line = Line()

    @property
    def is_shared(self) -> bool:
        return bool(self._shares)

    def share(self) -> int:
        return max((_SHARED_BYTES - self._shared_bytes) // 4, _LEAST_SHARE)

    def reserve(self, holder: object, size: int) -> None:
        self._shares[holder] = size
        self._shared_bytes += size

    async def reserve_one(self, holder: object, size: int, patience: float) -> None:
        places = max(_SINGLE_BYTES // size, 1)
        # A pull that a dead server never answers keeps its place until its owner looks at it.
        with trio.move_on_after(patience):
            await self._line.wait(lambda: len(self._singles) < places, lambda: True)
        self._singles.add(holder)

    def release(self, holder: object) -> None:
        self._shared_bytes -= self._shares.pop(holder, 0)
        if holder in self._singles:
            self._singles.remove(holder)
            self._line.wake_first()
