"""A run of workers on a STOMP broker: two clients send persistent jobs, and share them."""

import math
import random
import time
from contextlib import AsyncExitStack, suppress

import trio

from moonlink import Disconnected, Outcome, Timeout, Unconfirmed, testing
from tools.chaos.audit import Quota, Report
from tools.chaos.books import JobBook
from tools.chaos.faults import LinkFaults, shuffled
from tools.chaos.jobs import make_worker
from tools.chaos.ledger import Ledger, stamp
from tools.chaos.witness import Witness

_CLIENTS = 2
_IN_FLIGHT = 40
_BACKLOG = 1000
_PREFETCHED = 16 + 16 + 1
"""What a worker holds of its source, of its shortest wait queue and of the queue of suspects."""
_LINKS_LOST = {"stall": 0, "cut_twice": 2}


class WorkersRun:
    def __init__(self, broker, *, seed, faults, kills, messages, patience=60):
        self._broker = broker
        self._seed = seed
        self._random = chooser = random.Random(seed)
        self._plan = shuffled(LinkFaults.BRIEF, faults - kills, chooser) + ["kill"] * kills
        chooser.shuffle(self._plan)
        self._ledger = Ledger(messages)
        self._jobs = JobBook(messages, slack=2, stores_once=broker.stores_once)
        self._quota = Quota(messages)
        self._report = Report(patience)
        self._queue = broker.service
        self._workers = [make_worker(self._jobs, 0.5) for _ in range(_CLIENTS)]

    async def perform(self):
        report, started = self._report, time.monotonic()
        subscriptions = await self._broker.count_subscriptions()
        async with report.leaving_nothing(), AsyncExitStack() as stack:
            self._links, clients = [], []
            for _ in range(_CLIENTS):
                proxy = await stack.enter_async_context(testing.fault_proxy(self._broker.url))
                self._links.append(LinkFaults([proxy], self._random))
                connection = self._broker.connect(proxy.url, heartbeat=5.0)
                clients.append(await stack.enter_async_context(connection))
            await self._work(clients)
            for client in clients:
                with suppress(Unconfirmed):  # The ledger has these, one by one.
                    await client.flush()
                await report.expect_idle(client)
                report.counts["reconnects"] += client.statistics().reconnects
            await report.expect_subscriptions(self._broker, subscriptions)
        self._audit()
        report.seconds = time.monotonic() - started
        return report

    async def _work(self, clients):
        async with trio.open_nursery() as nursery:
            for worker, client in zip(self._workers, clients, strict=True):
                await nursery.start(worker.serve, client.subscribe(self._queue))
            async with trio.open_nursery() as senders:
                for client in clients:
                    senders.start_soon(self._send, client)
                await self._inflict_faults()
            await self._report.expect("tickets never ended", lambda: self._ledger.collect() == 0)
            waiting = self._ledger.confirmed()
            dead = self._broker.dead_letters_of(self._queue)
            async with Witness(self._broker, lambda _, n: self._jobs.buried(n), dead).watching():
                await self._report.expect("jobs were left waiting", lambda: self._settle(waiting))
                for worker in self._workers:
                    await worker.stop()

    def _settle(self, waiting):
        while waiting and self._jobs.is_settled(waiting[-1]):
            waiting.pop()
        return not waiting

    async def _send(self, client):
        while numbers := await self._quota.take(_IN_FLIGHT):
            ticket = None
            for number in numbers:
                self._ledger.claim(number, Outcome.NOT_SENT)
                self._jobs.sent(number)
                with suppress(Disconnected, Timeout):
                    ticket = await client.submit(
                        self._queue, stamp(1, number), persistent=True, receipt=True, timeout=30
                    )
                    self._ledger.follow(number, ticket, fails_flush=True)
            # A broker reads an ack only after the sends before it, each of which waits for a disk.
            if ticket is not None:
                await ticket.wait()
            self._ledger.collect()
            # The faults should meet the workers, and so must not be over before the jobs begin.
            with trio.move_on_after(1):
                while numbers.stop - self._ledger.cut_off - self._jobs.begun > _BACKLOG:
                    await trio.sleep(0.02)

    async def _inflict_faults(self):
        for done, name in enumerate(self._plan, start=1):
            await self._quota.open_share(done, len(self._plan), self._random.uniform(0.3, 0.9))
            if name == "kill":
                with self._jobs.fault(math.inf):  # A crash may lose any number of acks.
                    await self._broker.kill()
                    await self._broker.start()
            else:
                links = self._random.choice(self._links)
                # The broker takes back what a lost link had not settled.
                with self._jobs.fault(_PREFETCHED * _LINKS_LOST.get(name, 1)):
                    await getattr(links, name)()
                    links.mend()
            self._report.faults[name] += 1
            self._report.note_progress(done, len(self._plan))

    def _audit(self):
        for job in filter(self._jobs.has_run, range(self._quota.total)):
            self._ledger.arrived(1, job)  # Two workers keep no order between them.
        self._report.add_ledger(self._ledger)
        # A job in doubt that reached the broker may still have been there when the workers stopped.
        self._report.add_jobs(self._jobs, self._ledger.confirmed())
