"""What every kind of run has: a report, a quota of messages, and an audit of what is left."""

import gc
import os
import sys
from collections import Counter
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from pathlib import Path

import trio
from trio_util import AsyncValue

from tests.support import eventually

MAX_GROWTH_BYTES = 8 * 2**20
_FEWEST_TO_MEASURE = 20


@dataclass
class Report:
    patience: float = 30
    """How many seconds the client gets for what should take a moment."""
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    memory: list = field(default_factory=list)
    """Resident bytes and Python's allocated blocks, after each tenth of the faults."""
    problems: list = field(default_factory=list)
    seconds: float = 0.0
    has_speedups: bool | None = None

    async def expect(self, problem, condition, seconds=None):
        try:
            await eventually(condition, seconds or self.patience)
        except trio.TooSlowError:
            self.problems.append(problem)

    async def expect_idle(self, client):
        def is_idle():
            now = client.statistics()
            held = now.pending_sends, now.pending_send_bytes, now.pending_requests
            return not any(held) and not now.subscriptions

        await self.expect("budget, requests or subscriptions were still held", is_idle)

    async def expect_subscriptions(self, broker, *counts):
        async def is_back():
            return await broker.count_subscriptions() in counts

        await self.expect("the broker still held subscriptions", is_back)

    def add(self, name, other):
        self.faults += other.faults
        self.outcomes += other.outcomes
        self.counts += other.counts
        self.problems += [f"{name}: {problem}" for problem in other.problems]

    def add_problems(self, counts):
        self.problems += [f"{count} {text}" for text, count in counts.items() if count]

    def add_ledger(self, ledger):
        self.problems += ledger.lies()
        self.outcomes = ledger.outcomes()
        self.counts["arrived"] = ledger.count_arrived()

    def add_jobs(self, book, stored):
        counts, problems = book.audit(stored)
        self.counts += counts
        self.add_problems(problems)

    def note_progress(self, done, total):
        if done * 10 // total > (done - 1) * 10 // total and total >= _FEWEST_TO_MEASURE:
            gc.collect()
            pages = int(Path("/proc/self/statm").read_text().split()[1])
            self.memory.append((pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()))

    @asynccontextmanager
    async def leaving_nothing(self):
        """Require that tasks, descriptors and memory end where they began."""
        tasks, descriptors = task_names(), _count_descriptors()
        yield
        await self.expect("tasks were left", lambda: task_names() == tasks)
        await self.expect("descriptors were left", lambda: _count_descriptors() <= descriptors)
        # The last tenths are compared with the second to the fifth. Caches fill during the first.
        resident = [size for size, _ in self.memory]
        growth = max(resident[5:], default=0) - max(resident[1:5], default=0)
        if growth > MAX_GROWTH_BYTES:
            self.problems.append(f"memory grew by {growth / 2**20:.1f} MiB")


class Quota:
    """Hands out message numbers, a share for each fault, so that every fault meets traffic."""

    def __init__(self, total):
        self.total = total
        self._taken = AsyncValue(0)
        self._allowed = AsyncValue(0)

    async def take(self, count):
        while self.total > self._taken.value >= self._allowed.value:
            await self._allowed.wait_transition()
        start = self._taken.value
        self._taken.value = min(start + count, self._allowed.value)
        return range(start, self._taken.value)

    async def open_share(self, share, shares, used):
        """Allow that one of so many shares, and wait until such a fraction of it is taken."""
        start, end = self._allowed.value, self.total * share // shares
        self._allowed.value = end
        await self._taken.wait_value(lambda taken: taken >= start + (end - start) * used)


def task_names():
    def walk(task):
        yield task.name
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from walk(child)

    return sorted(walk(trio.lowlevel.current_root_task()))


def _count_descriptors():
    return len(os.listdir("/dev/fd"))
