"""A run of two worker processes, which are killed, frozen, redeployed and cut off.

The witness is in this process, and goes only by what the broker holds.
"""

import random
import signal
import sys
import tempfile
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from subprocess import PIPE

import trio
from trio_util import AsyncValue

from moonlink import Outcome, nats, stomp, testing
from tests.support import port_of
from tools.chaos.audit import Report
from tools.chaos.books import OutputBook
from tools.chaos.faults import LinkFaults, shuffled
from tools.chaos.ledger import STAMP, stamp
from tools.chaos.stream_witness import open_witness
from tools.chaos.witness import Witness
from tools.chaos.worker_process import COULD_NOT_START, KILLED_BY_A_JOB

_REPLICAS = 2
_ACK_WAIT = 2
"""Seconds in place of the server's 30, so that a short freeze outlasts it."""
_LONG_FREEZE = 35
"""Longer than a broker waits for a heartbeat, so that the other replica takes over."""
_FAULTS_PER_LONG_FREEZE = 40
_ROOT = Path(__file__).parents[2]


class JetStreamSite:
    """Where a run's jobs, outputs and dead letters are, and how the witness gets at them."""

    stores_once = True

    def __init__(self, server, name):
        self.url, self.source, self.output = server.url, f"{name}_jobs", f"{name}_outputs"

    @asynccontextmanager
    async def open(self, book):
        """The book is complete after the block."""
        async with nats.connect(self.url) as client:
            self._js = js = nats.JetStream(client, timeout=30)
            for name in (self.source, self.output):
                await js.create_stream(nats.StreamConfig(name=name, subjects=[name]))
            crew = nats.ConsumerConfig(durable_name="crew", ack_wait=_ACK_WAIT)
            await js.create_consumer(self.source, crew)
            yield
        async with open_witness(port_of(self.url)) as witness:
            await witness.read(self.output, lambda *m: book.output(int(STAMP.match(m[2])[2])))
            await witness.read_dead_letters(self.source, "crew", book.buried)

    async def add(self, bodies):
        async with self._js.publisher() as publisher:
            for body in bodies:
                await publisher.publish(self.source, body)

    async def has_no_jobs(self):
        await trio.sleep(0.2)
        async with open_witness(port_of(self.url)) as witness:
            return await witness.has_no_jobs(self.source, "crew")


class StompSite:
    def __init__(self, broker):
        self._broker = broker
        self.url, self.source, self.output = broker.login_url, broker.service, broker.watched
        self.stores_once = broker.stores_once

    @asynccontextmanager
    async def open(self, book):
        broker, dead = self._broker, self._broker.dead_letters_of(self.source)
        self.has_no_jobs = book.is_complete  # STOMP cannot ask how long a queue is.
        async with (
            Witness(broker, lambda _, job: book.output(job), self.output).watching(),
            Witness(broker, lambda _, job: book.buried(job), dead).watching(),
            stomp.connect(self.url) as self._client,
        ):
            yield

    async def add(self, bodies):
        tickets = [await self._client.submit(self.source, body, receipt=True) for body in bodies]
        for ticket in tickets:
            await ticket.confirmed()


class Replica(LinkFaults):
    """One process behind a proxy of its own, and the supervisor that starts it again."""

    def __init__(self, command, proxy, chooser, report):
        super().__init__([proxy], chooser)
        self._command = command
        self._report = report
        self._serving = AsyncValue(None)
        self._is_ending = False

    async def supervise(self):
        while not self._is_ending:
            await self._run_once()

    async def _run_once(self):
        with tempfile.TemporaryFile("w+") as errors:
            process = await trio.lowlevel.open_process(
                self._command, stdin=PIPE, stdout=PIPE, stderr=errors, cwd=_ROOT
            )
            try:
                async with process.stdin, process.stdout:
                    async for _ in process.stdout:
                        self._serving.value = process
                    await process.wait()
            finally:
                self._serving.value = None
                process.kill()
                with trio.CancelScope(shield=True):
                    await process.wait()
            self._report.counts["processes"] += 1
            self._report.counts["deaths by a job"] += process.returncode == KILLED_BY_A_JOB
            if process.returncode not in (0, -signal.SIGKILL, KILLED_BY_A_JOB, COULD_NOT_START):
                errors.seek(0)
                self._report.problems.append(f"a worker's process failed\n{errors.read()}")
                await trio.sleep(1)

    async def process(self):
        with trio.fail_after(120):
            return await self._serving.wait_value(lambda process: process is not None)

    async def kill_worker(self):
        process = await self.process()
        process.kill()
        await self._serving.wait_value(lambda serving: serving is not process)

    async def redeploy(self):
        await self._stop(await self.process())

    async def _stop(self, process):
        await process.stdin.aclose()
        await self._report.expect(
            "a worker did not stop", lambda: self._serving.value is not process
        )

    async def freeze(self, seconds=None):
        process = await self.process()
        process.send_signal(signal.SIGSTOP)
        await trio.sleep(seconds or self._random.choice((0.1, 0.5, 1.5 * _ACK_WAIT)))
        process.send_signal(signal.SIGCONT)

    async def long_freeze(self):
        await self.freeze(_LONG_FREEZE)

    async def end(self):
        process = await self.process()
        self._is_ending = True
        await self._stop(process)


class ProcessesRun:
    program = "tools.chaos.worker_process"

    def __init__(self, site, kind, *, seed, faults, kills, messages, patience=120):
        self._site = site
        self._kind = kind
        self._random = chooser = random.Random(f"{seed} {kind}")
        self._plan = ["kill_worker"] * kills + ["long_freeze"] * (faults // _FAULTS_PER_LONG_FREEZE)
        others = ("freeze", *LinkFaults.BRIEF, "freeze", "redeploy", "isolate")
        self._plan += shuffled(others, faults - len(self._plan), chooser)
        chooser.shuffle(self._plan)
        self._size = messages
        self._added = 0
        self._adding = trio.Lock()
        self._report = Report(patience)

    async def perform(self):
        report, site, started = self._report, self._site, time.monotonic()
        is_ordered = self._kind == "ordered"
        book = OutputBook(self._size, stores_once=site.stores_once, is_ordered=is_ordered)
        async with site.open(book), AsyncExitStack() as stack:
            runs = Path(stack.enter_context(tempfile.TemporaryDirectory()), "runs")
            await trio.Path(runs).write_bytes(bytes(self._size))
            replicas = []
            for _ in range(_REPLICAS):
                proxy = await stack.enter_async_context(testing.fault_proxy(site.url))
                arguments = self._kind, proxy.url, site.source, site.output, runs
                command = [sys.executable, "-m", self.program, *arguments]
                replicas.append(Replica(command, proxy, self._random, report))
            await self._work(replicas)
        counts, problems = book.audit()
        report.counts += counts
        report.problems += problems
        report.outcomes[Outcome.CONFIRMED] = self._added
        report.seconds = time.monotonic() - started
        return report

    async def _work(self, replicas):
        async with trio.open_nursery() as supervisors:
            for replica in replicas:
                supervisors.start_soon(replica.supervise)
            plan = enumerate(self._plan, start=1)
            async with trio.open_nursery() as nursery:
                for replica in replicas:
                    nursery.start_soon(self._inflict_faults, replica, plan)
            await self._report.expect("jobs were left waiting", self._site.has_no_jobs)
            for replica in replicas:
                await replica.end()
            supervisors.cancel_scope.cancel()

    async def _inflict_faults(self, replica, plan):
        """Each fault comes just after its share of the jobs, while those are running."""
        for share, name in plan:
            await replica.process()
            async with self._adding:
                jobs = range(self._added, self._size * share // len(self._plan))
                await self._site.add([stamp(1, job) for job in jobs])
                self._added += len(jobs)
            await trio.sleep(self._random.uniform(0, 0.08))
            await getattr(replica, name)()
            replica.mend()
            self._report.faults[name] += 1
            await trio.sleep(self._random.uniform(0, 1))
