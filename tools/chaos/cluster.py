"""A run on JetStream: two clients live through the faults of the nodes and of their own links."""

import math
import random
import time
from array import array
from contextlib import AsyncExitStack
from unittest import mock

import trio

from moonlink import Reconnect, nats, testing
from moonlink.nats._jetstream import ordered
from tests.support import eventually, port_of
from tools.chaos.audit import Quota, Report
from tools.chaos.cluster_workloads import Books, ClusterWorkload, declare
from tools.chaos.faults import LinkFaults, NodeFaults, shuffled
from tools.chaos.ledger import STAMP
from tools.chaos.stream_witness import open_witness

CONFIG = 'lame_duck_grace_period: "500ms"\nlame_duck_duration: "30s"\n'
EXPIRY = 15
"""Seconds in place of the five minutes after which the server removes an unused reader."""

_STREAMS = ["DATA", "JOBS", "KV_keys", "KV_leases", "OBJ_files"]
_CREW = "CONSUMER.INFO.JOBS.crew"
_BEFORE_EXPIRY = 7
_CLIENTS = 2
_ISOLATIONS = 1 / 40


class ClusterRun:
    def __init__(self, nodes, *, seed, faults, node_faults, messages, patience=60, pause=1.0):
        """``pause`` is the longest time between two faults of the links."""
        self._nodes = nodes
        self._seed = seed
        self._pause = pause
        self._random = chooser = random.Random(seed)
        self._node_plan = shuffled(NodeFaults.ALL, node_faults, chooser)
        isolations = int((faults - node_faults) * _ISOLATIONS)
        self._link_plan = shuffled(LinkFaults.BRIEF, faults - node_faults - isolations, chooser)
        self._link_plan += ["isolate"] * isolations
        chooser.shuffle(self._link_plan)
        self._books = Books(messages)
        self._quota = Quota(messages)
        self._report = Report(patience)

    async def perform(self):
        with mock.patch.object(ordered, "_INACTIVE_THRESHOLD", EXPIRY):
            return await self._perform()

    async def _perform(self):
        report, books, started = self._report, self._books, time.monotonic()
        async with nats.connect(self._nodes[0].url) as client:
            await declare(nats.JetStream(client, timeout=30), len(self._nodes))
        async with report.leaving_nothing(), AsyncExitStack() as stack:
            self._links, clients = [], []
            for identity in range(_CLIENTS):
                proxies = [
                    await stack.enter_async_context(testing.fault_proxy(node.url))
                    for node in self._nodes[identity:] + self._nodes[:identity]
                ]
                self._links.append(LinkFaults(proxies, random.Random(f"{self._seed} {identity}")))
                clients.append(await stack.enter_async_context(_connect(proxies)))
            await self._work(
                [ClusterWorkload(c, n, books, self._seed) for n, c in enumerate(clients)]
            )
            for client in clients:
                await report.expect_idle(client)
                report.counts["reconnects"] += client.statistics().reconnects
        async with self._witness() as witness:
            await self._audit_streams(witness)
        report.counts += books.counts
        for book in (books, books.keys, books.leases, books.objects):
            report.add_problems(book.problems)
        report.seconds = time.monotonic() - started
        return report

    def _witness(self):
        return open_witness(port_of(self._nodes[0].url))

    async def _work(self, workloads):
        expect = self._report.expect
        async with trio.open_nursery() as lasting:
            for workload in workloads:
                await workload.open()
                await lasting.start(workload.watch)
                lasting.start_soon(workload.work)
            async with trio.open_nursery() as users:
                async with trio.open_nursery() as senders:
                    for workload in workloads:
                        users.start_soon(workload.use_stores)
                        senders.start_soon(workload.send, self._quota)
                    await self._inflict_faults()
                await self._let_recover(workloads)
                async with self._witness() as witness:
                    earlier = await self._readers(witness)
                await self._let_recover(workloads)
                for workload in workloads:
                    workload.end()
                users.cancel_scope.relative_deadline = self._report.patience + 5
            async with self._witness() as witness:
                last = (await witness.insist("STREAM.INFO.KV_keys"))["state"]["last_seq"]
                await expect("a watcher went deaf", lambda: self._books.keys.have_all_reached(last))
                await expect("jobs were left waiting", lambda: witness.has_no_jobs("JOBS", "crew"))
            lasting.cancel_scope.cancel()
        await self._audit_readers(earlier)

    async def _let_recover(self, workloads):
        for workload in workloads:
            workload.calm_down()
        await self._report.expect(
            "a store stayed unusable", lambda: all(each.has_recovered() for each in workloads)
        )

    async def _inflict_faults(self):
        """Each round has a share of the messages and of the links' faults, and one of a node."""
        rounds = len(self._node_plan) or len(self._link_plan)
        for index in range(rounds):
            await self._quota.open_share(index + 1, rounds, self._random.uniform(0.1, 0.5))
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._break_links, self._link_plan[index::rounds], index)
                if self._node_plan:
                    await self._break_node(self._node_plan[index])
            self._report.note_progress(index + 1, rounds)

    async def _break_links(self, plan, index):
        chooser = random.Random(f"{self._seed} round {index}")
        for name in plan:
            links = chooser.choice(self._links)
            # An ack is repeated on the next link, so a brief fault is no reason to run a job again.
            with self._books.jobs.fault(math.inf if name == "isolate" else 0):
                await getattr(links, name)()
                links.mend()
            self._report.faults[name] += 1
            await trio.sleep(chooser.uniform(0, self._pause))

    async def _break_node(self, name):
        with self._books.jobs.fault(math.inf):
            await getattr(NodeFaults(self._random), name)(self._random.choice(self._nodes))
            async with self._witness() as witness:
                streams = (await witness.insist("STREAM.NAMES"))["streams"]
                for path in [*(f"STREAM.INFO.{stream}" for stream in streams), _CREW]:
                    await eventually(lambda path=path: witness.is_whole(path), 120)
        self._report.faults[name] += 1

    async def _readers(self, witness):
        """The consumers that the clients have made for themselves."""
        found = set()
        for stream in _STREAMS:
            found |= await witness.consumers(stream)
        return found - {"crew"}

    async def _audit_readers(self, earlier):
        """A fault can cut a deletion off. Only such a consumer may be left for the server."""

        async def are_gone(excused=()):
            return (await self._readers(witness)).issubset(excused)

        report = self._report
        async with self._witness() as witness:
            report.counts["consumers left to expire"] = len(await self._readers(witness))
            soon = min(report.patience, _BEFORE_EXPIRY)
            await report.expect("consumers were left", lambda: are_gone(earlier), soon)
            await report.expect("consumers did not expire", are_gone)

    async def _audit_streams(self, witness):
        report, books, jobs = self._report, self._books, array("I")

        def book_message(sequence, subject, body):
            sender, number = map(int, STAMP.match(body).groups())
            books.ledger.arrived(sender, number)
            if books.sequences[number] not in (0, sequence):
                books.problems["message(s) are not where their acknowledgement said"] += 1
            if subject == b"jobs":
                jobs.append(number)

        await witness.read("DATA", book_message)
        await witness.read("JOBS", book_message)
        await witness.read_dead_letters("JOBS", "crew", books.jobs.buried)
        await witness.read("KV_keys", lambda revision, _, __: books.keys.stored(revision))
        await witness.read(
            "OBJ_files", lambda _, subject, body: books.objects.stored(subject, body)
        )
        books.objects.audit()
        for start, stop in zip(books.batches[::2], books.batches[1::2], strict=True):
            is_torn = 0 < books.ledger.count_arrived(start, stop) < stop - start
            books.problems["batch(es) were stored in part"] += is_torn
        report.add_ledger(books.ledger)
        report.add_jobs(books.jobs, jobs)


def _connect(proxies):
    return nats.connect(
        [proxy.url for proxy in proxies],
        discover=False,  # The nodes' own addresses would lead round the proxies.
        reconnect=Reconnect(min_delay=0.005, max_delay=0.05),
        ping_interval=0.4,
        connect_timeout=1,
    )
