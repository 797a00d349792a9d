"""One run: a single client lives through all the faults, and is audited afterwards."""

import random
import time

import trio

from moonlink import State, testing
from tools.chaos.audit import Quota, Report, task_names
from tools.chaos.faults import LinkFaults, shuffled
from tools.chaos.ledger import Ledger
from tools.chaos.witness import Witness

_LINK_TASKS = ["moonlink.reader", "moonlink.supervisor", "moonlink.writer"]


class Run:
    def __init__(self, broker, *, seed, faults, kills, messages, patience=30):
        self._broker = broker
        self._seed = seed
        self._random = random.Random(seed)
        self._plan = shuffled([*LinkFaults.BRIEF, "hang"], faults - kills, self._random)
        self._plan += ["kill"] * kills
        self._random.shuffle(self._plan)
        self._ledger = Ledger(messages)
        self._quota = Quota(messages)
        self._witness = Witness(broker, self._ledger.arrived)
        self._report = Report(patience)
        self._expect = self._report.expect

    async def perform(self):
        report, started = self._report, time.monotonic()
        async with testing.fault_proxy(self._broker.url) as self._proxy:
            url = self._proxy.url
            async with trio.open_nursery() as self._nursery:
                await self._start_witness()
                subscriptions = await self._broker.count_subscriptions()
                async with report.leaving_nothing():
                    async with self._broker.connect(url) as self._client:
                        await self._work()
                        await self._audit_open_client(subscriptions)
                    await report.expect_subscriptions(self._broker, subscriptions)
                await self._stop_witness()
        report.add_ledger(self._ledger)
        report.seconds = time.monotonic() - started
        return report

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
        report.add_problems(workload.problems)
        report.counts += workload.counts
        report.counts["reconnects"] = self._client.statistics().reconnects

    async def _inflict_faults(self):
        links = LinkFaults([self._proxy], self._random)
        for done, name in enumerate(self._plan, start=1):
            await self._quota.open_share(done, len(self._plan), self._random.uniform(0.3, 0.9))
            await getattr(links if name in links.BRIEF else self, name)()
            links.mend()
            self._report.faults[name] += 1
            self._ledger.collect()
            self._report.note_progress(done, len(self._plan))

    async def _audit_open_client(self, subscriptions):
        def has_its_three_tasks():
            return [name for name in task_names() if name in _LINK_TASKS] == _LINK_TASKS

        await self._report.expect_idle(self._client)
        await self._expect("the client did not have exactly three tasks", has_its_three_tasks)
        # A link keeps the inbox that its requests share.
        await self._report.expect_subscriptions(self._broker, subscriptions, subscriptions + 1)

    def _is_reconnecting(self):
        return self._client.state is State.RECONNECTING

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
