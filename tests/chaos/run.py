"""One run: a single client lives through all the faults, and is audited afterwards."""

import gc
import os
import random
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import trio
from trio_util import AsyncValue

from moonlink import State, testing
from tests.chaos.ledger import Ledger
from tests.chaos.witness import Witness
from tests.support import eventually

_LINK_TASKS = ["moonlink.reader", "moonlink.supervisor", "moonlink.writer"]


@dataclass
class Report:
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    counts: Counter = field(default_factory=Counter)
    memory: list = field(default_factory=list)
    """Resident bytes and Python's allocated blocks, after each tenth of the faults."""
    problems: list = field(default_factory=list)
    seconds: float = 0.0


class Quota:
    """Hands out message numbers, a share for each fault, so that every fault meets traffic."""

    def __init__(self, total):
        self.total = total
        self.taken = AsyncValue(0)
        self.allowed = AsyncValue(0)

    async def take(self, count):
        while self.total > self.taken.value >= self.allowed.value:
            await self.allowed.wait_transition()
        start = self.taken.value
        self.taken.value = min(start + count, self.allowed.value)
        return range(start, self.taken.value)


class Run:
    def __init__(self, broker, *, seed, faults, kills, messages, patience=30):
        """``patience`` is how many seconds the client gets for what should take a moment."""
        self._broker = broker
        self._seed = seed
        self._patience = patience
        self._random = random.Random(seed)
        kinds = [self.cut, self.cut_twice, self.refuse, self.stall, self.stall_and_cut, self.hang]
        self._plan = [self.kill] * kills + [kinds[n % len(kinds)] for n in range(faults - kills)]
        self._random.shuffle(self._plan)
        self._ledger = Ledger(messages)
        self._quota = Quota(messages)
        self._witness = Witness(broker, self._ledger)
        self._report = Report()

    async def perform(self):
        report, started = self._report, time.monotonic()
        async with testing.fault_proxy(self._broker.url) as self._proxy:
            url = self._proxy.url
            async with trio.open_nursery() as self._nursery:
                await self._start_witness()
                subscriptions = await self._broker.count_subscriptions()
                tasks, descriptors = _task_names(), _count_descriptors()
                async with self._broker.connect(url) as self._client:
                    await self._work()
                    await self._audit_open_client(subscriptions)
                await self._expect_subscriptions(subscriptions)
                await self._expect("tasks were left", lambda: _task_names() == tasks)
                await self._expect(
                    "descriptors were left", lambda: _count_descriptors() <= descriptors
                )
                await self._stop_witness()
        report.problems += self._ledger.lies()
        report.outcomes = self._ledger.outcomes()
        report.counts["arrived"] = self._ledger.count_arrived()
        report.seconds = time.monotonic() - started
        return report

    async def cut(self):
        self._proxy.cut()

    async def cut_twice(self):
        """The second cut falls about where the handshake and the resubscribing are."""
        self._proxy.cut()
        await trio.sleep(self._random.uniform(0.005, 0.03))
        self._proxy.cut()

    async def refuse(self):
        self._proxy.refuse()
        self._proxy.cut()
        await self._linger()

    async def stall(self):
        self._proxy.pause()
        await self._linger()

    async def stall_and_cut(self):
        await self.stall()
        self._proxy.cut()

    async def hang(self):
        """Stall until the client gives the link up. What was held back then arrives late."""
        self._proxy.pause()
        await self._expect("a silent link went unnoticed", self._is_reconnecting)

    async def kill(self):
        # A crash may lose what the broker has confirmed and not yet delivered. That is no lie of
        # the client's, so nothing more is confirmed while the witness catches up or is away.
        self._proxy.pause()
        self._proxy.refuse()
        await self._stop_witness()
        await self._broker.kill()
        self._proxy.cut()
        await self._broker.start()
        await self._start_witness()

    async def _work(self):
        workload = self._broker.workload(self._client, self._broker, self._ledger, self._seed)
        async with trio.open_nursery() as background:
            await workload.start_background(background)
            async with trio.open_nursery() as senders:
                for identity, (ways, burst) in enumerate(workload.senders(), start=1):
                    senders.start_soon(workload.send, identity, ways, burst, self._quota)
                await self._inflict_faults()
            tick = workload.last_tick
            await self._expect("a subscription went deaf", lambda: workload.last_tick > tick)
            # With the faults over, these end on the very link that is audited.
            await self._expect("subscribing failed", workload.subscribe_and_leave)
            background.cancel_scope.cancel()
        await self._expect("tickets never ended", lambda: self._ledger.collect() == 0)
        await self._expect("no flush succeeded", workload.flush)
        report, told, lost = self._report, workload.reported_by_flush, self._ledger.cut_off
        if workload.flush_counts_every_loss and told != lost:
            report.problems.append(f"flush reported {told} of the {lost} messages cut off")
        report.problems += [f"{count} {text}" for text, count in workload.problems.items()]
        report.counts += workload.counts
        report.counts["reconnects"] = self._client.statistics().reconnects

    async def _inflict_faults(self):
        quota, count = self._quota, len(self._plan)
        for done, fault in enumerate(self._plan, start=1):
            start, end = quota.allowed.value, quota.total * done // count
            quota.allowed.value = end
            moment = start + (end - start) * self._random.uniform(0.3, 0.9)
            await quota.taken.wait_value(lambda taken, moment=moment: taken >= moment)
            await fault()
            self._proxy.resume()
            self._report.faults[fault.__name__] += 1
            self._ledger.collect()
            if done * 10 // count > (done - 1) * 10 // count and count >= 30:
                self._report.memory.append(_measure_memory())

    async def _audit_open_client(self, subscriptions):
        def is_idle():
            now = self._client.statistics()
            held = now.pending_sends, now.pending_send_bytes, now.pending_requests
            return not any(held) and not now.subscriptions

        def has_its_three_tasks():
            return [name for name in _task_names() if name in _LINK_TASKS] == _LINK_TASKS

        await self._expect("budget, requests or subscriptions were still held", is_idle)
        await self._expect("the client did not have exactly three tasks", has_its_three_tasks)
        # A link keeps the inbox that its requests share.
        await self._expect_subscriptions(subscriptions, subscriptions + 1)

    async def _expect_subscriptions(self, *counts):
        async def is_back():
            return await self._broker.count_subscriptions() in counts

        await self._expect("the broker still held subscriptions", is_back)

    async def _expect(self, problem, condition):
        try:
            await eventually(condition, self._patience)
        except trio.TooSlowError:
            self._report.problems.append(problem)

    def _is_reconnecting(self):
        return self._client.state is State.RECONNECTING

    async def _linger(self):
        await trio.sleep(self._random.uniform(0.005, 0.1))

    async def _start_witness(self):
        async def watch(task_status):
            async with self._witness.watching():
                task_status.started()
                await self._dismissed.wait()
            self._gone.set()

        self._dismissed, self._gone = trio.Event(), trio.Event()
        await self._nursery.start(watch)

    async def _stop_witness(self):
        self._dismissed.set()
        await self._gone.wait()


def _task_names():
    def walk(task):
        yield task.name
        for nursery in task.child_nurseries:
            for child in nursery.child_tasks:
                yield from walk(child)

    return sorted(walk(trio.lowlevel.current_root_task()))


def _count_descriptors():
    return len(os.listdir("/dev/fd"))


def _measure_memory():
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE"), sys.getallocatedblocks()
