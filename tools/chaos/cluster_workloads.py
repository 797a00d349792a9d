"""The tasks that use JetStream on one client while nodes and links fail."""

import itertools
import math
import random
from array import array
from collections import Counter, deque
from contextlib import contextmanager, suppress

import trio

from moonlink import Disconnected, MoonlinkError, NoResponders, Outcome, Timeout, nats
from tools.chaos.books import JobBook, KeyBook, LeaseBook, ObjectBook, contents
from tools.chaos.jobs import make_worker
from tools.chaos.ledger import Ledger, stamp

ACK_WAIT = 4
_TIMEOUT = 2
_LEASE_TTL = 1.5
_PATIENCE = (0.002, 0.02, 0.2, *[math.inf] * 7)
_HOT_KEYS = 40


class Books:
    def __init__(self, size):
        self.ledger = Ledger(size)
        self.sequences = array("I", [0]) * size
        """Where each message is, going by its acknowledgement."""
        self.batches = array("I")
        """The start and the stop of each batch's numbers."""
        self.jobs = JobBook(size, slack=2)
        self.keys, self.leases, self.objects = KeyBook(), LeaseBook(), ObjectBook()
        self.counts, self.problems = Counter(), Counter()


async def declare(js, replicas):
    for name, subject in [("DATA", "data"), ("JOBS", "jobs")]:
        await js.create_stream(
            nats.StreamConfig(
                name=name, subjects=[subject], num_replicas=replicas, allow_atomic=True
            )
        )
    await js.create_consumer("JOBS", nats.ConsumerConfig(durable_name="crew", ack_wait=ACK_WAIT))
    await js.create_key_value("keys", replicas=replicas)
    await js.create_key_value("leases", replicas=replicas)
    await js.create_object_store("files", replicas=replicas)


def _is_from_a_fault(error):
    if isinstance(error, nats.PublishFailed):
        return _is_from_a_fault(error.__cause__)
    if isinstance(error, nats.JetStreamError):
        # 10176: a new leader knows nothing of the batch. 10118 and 10119: its node is offline.
        return error.outcome_unknown or error.code == 503 or error.err_code in (10176, 10118, 10119)
    return isinstance(error, Disconnected | Timeout | NoResponders)


class ClusterWorkload:
    def __init__(self, client, identity, books, seed):
        self._js = nats.JetStream(client, timeout=_TIMEOUT)
        self._identity = identity
        self._books = books
        self._seed = seed
        self._numbers = itertools.count()
        self._names = deque(["none yet"], maxlen=3)
        self._is_calm = self._is_ending = False
        self._succeeded = set()
        self._actions = [
            (self._write_keys, 0.05),
            (self._list_keys, 0.5),
            (self._hold_lease, 0.1),
            (self._hold_lease, 0.1),
            (self._write_object, 0.5),
            (self._read_object, 0.4),
        ]

    async def open(self):
        self._consumer = await self._js.consumer("JOBS", "crew")
        self._keys = await self._js.key_value("keys")
        self._leases = await self._js.key_value("leases")
        self._files = await self._js.object_store("files")
        await self._write_keys(self._chooser("first"))

    async def send(self, quota):
        """Return once the quota is used up."""
        ways = [
            (self._publish_many, 1000, 0.02),
            (self._publish_jobs, 40, 0.1),
            (self._publish_until_stored, 1, 0.05),
            (self._publish_batch, 12, 0.1),
        ]
        async with trio.open_nursery() as nursery:
            for sender, way in enumerate(ways, start=self._identity * len(ways)):
                nursery.start_soon(self._send, sender, quota, *way)

    async def use_stores(self):
        """Return after `end`."""
        async with trio.open_nursery() as nursery:
            for index, (action, pause) in enumerate(self._actions):
                nursery.start_soon(self._repeat, self._chooser(index), action, pause)

    def calm_down(self):
        """From now on nothing is cancelled, and `has_recovered` waits for one success of each."""
        self._is_calm = True
        self._succeeded.clear()

    def has_recovered(self):
        return self._succeeded == {action for action, _ in self._actions}

    def end(self):
        self._is_ending = True

    async def watch(self, task_status):
        """One watcher has to outlive every fault."""
        with self._tolerating("a lasting watcher", lambda error: False):
            async with self._keys.watch() as entries:
                self._books.keys.watching(self._identity)
                task_status.started()
                async for entry in entries:
                    self._books.keys.saw(self._identity, entry.revision)
                    self._books.counts["entries watched"] += 1

    async def work(self):
        """No fault may end a worker, and stopping one may cost no job."""
        chooser = self._chooser("worker")
        worker = make_worker(self._books.jobs, slow_seconds=ACK_WAIT * 1.2)
        while True:
            async with trio.open_nursery() as nursery:
                await nursery.start(self._serve, worker)
                await trio.sleep(chooser.uniform(1, 30))
                await worker.stop()
                self._books.counts["workers stopped"] += 1

    async def _serve(self, worker, task_status):
        with self._tolerating("a worker", lambda error: False):
            await worker.serve(self._consumer, task_status=task_status)

    def _chooser(self, name):
        return random.Random(f"{self._seed} {self._identity} {name}")

    @contextmanager
    def _tolerating(self, name, is_excused=_is_from_a_fault):
        try:
            yield
        except MoonlinkError as error:
            self._books.counts["errors"] += 1
            if not is_excused(error):
                self._books.problems[f"time(s) {name} raised {error!r}"] += 1

    @contextmanager
    def _impatience(self, chooser):
        with trio.move_on_after(math.inf if self._is_calm else chooser.choice(_PATIENCE)) as scope:
            yield
        self._books.counts["cancellations"] += scope.cancelled_caught

    async def _repeat(self, chooser, action, pause):
        while not self._is_ending:
            with self._impatience(chooser), self._tolerating(action.__name__):
                await action(chooser)
                self._succeeded.add(action)
            await trio.sleep(chooser.uniform(0, 0.02 if self._is_calm else pause))

    async def _send(self, sender, quota, way, burst, pause):
        chooser = self._chooser(way.__name__)
        while numbers := await quota.take(chooser.randint(1, burst)):
            for number in numbers:
                self._books.ledger.claim(number, Outcome.NOT_SENT)
            rest = 0.3  # Or an outage would use the quota up on refusals.
            with self._tolerating(way.__name__):
                await way(sender, numbers, chooser)
                rest = chooser.uniform(0, pause)
            await trio.sleep(rest)

    def _book(self, number, outcome, ack=None):
        self._books.ledger.claim(number, outcome or Outcome.PENDING)
        self._books.sequences[number] = ack.seq if ack else 0

    async def _publish_many(self, sender, numbers, chooser, subject="data"):
        tickets = []
        try:
            with trio.move_on_after(chooser.choice((0.005, *[math.inf] * 19))):
                async with self._js.publisher() as publisher:
                    for number in numbers:
                        body = stamp(sender, number)
                        tickets.append(await publisher.publish(subject, body, timeout=_TIMEOUT))
        finally:
            for number, ticket in zip(numbers, tickets, strict=False):
                self._book(number, ticket.outcome, ticket.ack)

    async def _publish_jobs(self, sender, numbers, chooser):
        await self._publish_many(sender, numbers, chooser, "jobs")

    async def _publish_until_stored(self, sender, numbers, chooser):
        (number,), ack = numbers, None
        while ack is None:
            with self._impatience(chooser), self._tolerating("a publish"):
                body = stamp(sender, number)
                ack = await self._js.publish("data", body, msg_id=str(number), timeout=_TIMEOUT)
            await trio.sleep(0 if ack else 0.05)
        self._book(number, Outcome.CONFIRMED, ack)
        self._books.counts["repeats that msg_id removed"] += ack.duplicate

    async def _publish_batch(self, sender, numbers, chooser):
        self._books.batches.extend((numbers.start, numbers.stop))
        outcome = Outcome.NOT_SENT
        try:
            with self._impatience(chooser):
                async with self._js.batch(timeout=_TIMEOUT) as batch:
                    for number in numbers:
                        await batch.publish("data", stamp(sender, number))
                    outcome = Outcome.UNKNOWN
                outcome = Outcome.CONFIRMED
                self._books.counts["batches"] += 1
        except MoonlinkError as error:
            outcome = error.outcome
            raise
        finally:
            for number in numbers:
                self._book(number, outcome)
        if outcome is Outcome.CONFIRMED:
            self._book(numbers[-1], outcome, batch.ack)

    async def _write_keys(self, chooser):
        await self._keys.put(f"once.{self._identity}.{next(self._numbers)}", b"")
        key = f"hot.{self._identity}.{chooser.randrange(_HOT_KEYS)}"
        self._books.keys.acknowledged[key] = await self._keys.put(key, b"")

    async def _list_keys(self, chooser):
        due = dict(self._books.keys.acknowledged)
        if chooser.random() < 0.5:
            found = dict.fromkeys(await self._keys.keys("hot.>"), math.inf)
        else:
            async with self._keys.watch("hot.>") as entries:
                found = {entry.key: entry.revision async for entry in entries.initial()}
        self._books.keys.listed(due, found)
        self._books.counts["listings"] += 1

    async def _hold_lease(self, chooser):
        key = chooser.choice(("first", "second"))
        seconds = 0.02 if self._is_calm else chooser.choice((0.02, 0.02, 0.2, 2 * _LEASE_TTL))
        with self._tolerating("a lease", lambda error: False):  # It waits out every fault.
            try:
                async with self._leases.lease(key, ttl=_LEASE_TTL) as lease:
                    self._books.counts["leases"] += 1
                    with self._books.leases.holding(key, lease.revision):
                        await trio.sleep(seconds)
            except nats.LeaseLost:
                self._books.counts["leases lost"] += 1

    async def _write_object(self, chooser):
        """Each name is left alone after a few changes, so the witness sees how most have ended."""
        version, book = next(self._numbers), self._books.objects
        if chooser.random() < 0.5 or len(self._names) == 1:
            self._names.append(f"{self._identity}/{version}")
        name = self._names[-1]
        try:
            if chooser.random() < 0.15:
                version = None
                with suppress(nats.ObjectNotFound):
                    await self._files.delete(name)
            else:
                await self._files.put(name, contents(name, version), chunk_size=8192)
        except MoonlinkError as error:
            if error.outcome is Outcome.CONFIRMED:
                book.changed(name, version)
            elif error.outcome_unknown:
                book.may_have_changed(name, version)
            else:
                raise
        else:
            book.changed(name, version)
            self._books.counts["objects changed"] += 1

    async def _read_object(self, chooser):
        name = chooser.choice(self._names)
        with suppress(nats.ObjectNotFound, nats.ObjectReplaced):
            self._books.objects.read(name, await self._files.get(name))
            self._books.counts["objects read"] += 1
