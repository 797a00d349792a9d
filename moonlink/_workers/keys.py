"""Order within a key: of the jobs that a worker holds, only the first of each key may go on."""

import bisect
from collections.abc import Hashable
from typing import Any

from .._engine.waiting import WaitList
from .jobs import Job


class KeyOrder:
    def __init__(self) -> None:
        self._queues: dict[Hashable, list[Job[Any]]] = {}
        self._entries: dict[Job[Any], tuple[Hashable, WaitList]] = {}
        self._is_open = True

    def __contains__(self, job: Job[Any]) -> bool:
        return job in self._entries

    def enter(self, job: Job[Any], key: Hashable) -> None:
        """Call this in the order of delivery, which counts among jobs with no position."""
        bisect.insort(self._queues.setdefault(key, []), job, key=lambda each: each.position)
        self._entries[job] = key, WaitList()

    async def wait_for_turn(self, job: Job[Any]) -> bool:
        """Return false if it is closed first."""
        key, turn = self._entries[job]
        while self._is_open and self._queues[key][0] is not job:
            await turn.wait()
        return self._is_open

    def leave(self, job: Job[Any]) -> None:
        if job in self._entries:
            key, _ = self._entries.pop(job)
            self._queues[key].remove(job)
            if self._queues[key]:
                self._entries[self._queues[key][0]][1].wake_all()
            else:
                del self._queues[key]

    def close(self) -> None:
        """Let no other job go on. One that is put back unfinished must not be overtaken."""
        self._is_open = False
        for _, turn in self._entries.values():
            turn.wake_all()
