"""A queue of jobs and one of dead letters, on each broker, behind a proxy that can cut the link.

The peers that stand for a broker run under the mock clock.
"""

import uuid
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import trio

from moonlink import Reconnect, Reject, nats, stomp, testing
from tests.jetstream.helpers import reaches
from tests.jetstream.peer import PeerAsServer, connect_to, peer_as_server, proxy_for
from tests.stomp import brokers
from tests.stomp.helpers import on
from tests.support import real_nats_server

REAL_STOMP = ("activemq", "rabbitmq", "rabbitmq4")
STOMP = ("peer", *REAL_STOMP, "activemq-peer", "rabbitmq-peer")
JETSTREAM = ("jetstream", "jetstream-peer")
KINDS = ("core", *JETSTREAM, *STOMP)
MOCKED = ("jetstream-peer", "activemq-peer", "rabbitmq-peer", "artemis-peer")
on_acknowledging = on(*JETSTREAM, *STOMP)
on_the_mock_clock = on(*MOCKED)
QUICKLY = Reconnect(min_delay=0.02, max_delay=0.05)
JOBS = "MOONLINK_JOBS"


async def stored(js, stream, subject=">"):
    """All that a stream holds under this subject, if there is such a stream."""
    with suppress(nats.StreamNotFound):
        async with js.ordered(stream, filter_subjects=subject) as messages:
            return [message async for message in messages.backlog()]
    return []


class CoreRig:
    origin, dead_letter = "jobs.a", "dead.a"

    async def open(self, stack, kind):
        block = peer_as_server() if kind == "jetstream-peer" else real_nats_server(jetstream=True)
        server = await stack.enter_async_context(block)
        self.server = server
        self.proxy = await stack.enter_async_context(proxy_for(server))
        self.nc = await stack.enter_async_context(connect_to(server))
        self._dead = await stack.enter_async_context(self.nc.subscribe(self.dead_letter))
        await self.nc.flush()

    def connect(self, place=None):
        return connect_to(place or self.proxy, reconnect=QUICKLY)

    async def source(self, client):
        return client.subscribe(self.origin)

    async def put(self, *bodies, headers=None):
        for body in bodies:
            await self.nc.publish(self.origin, body, headers=headers)
        await self.nc.flush()

    async def next_dead(self):
        return await self._dead.receive()

    async def assert_left(self, count):
        assert count == 0


class JetStreamRig(CoreRig):
    async def open(self, stack, kind):
        await super().open(stack, kind)
        self.js = nats.JetStream(self.nc)
        await self.js.create_stream(nats.StreamConfig(name="S", subjects=["jobs.>", "dead.>"]))
        config = nats.ConsumerConfig(durable_name="c", filter_subject=self.origin)
        self.consumer = await self.js.create_consumer("S", config)

    async def source(self, client):
        return await nats.JetStream(client).consumer("S", "c")

    async def put(self, *bodies, headers=None):
        for body in bodies:
            await self.js.publish(self.origin, body, headers=headers)

    async def assert_left(self, count):
        # They can be had at once, and not only after ack_wait.
        found = []
        while len(found) < count:
            found += await self.consumer.fetch(count - len(found))
        for message in found:
            await message.ack(confirm=True)
        await reaches(self.consumer, num_pending=0, num_ack_pending=0)

    async def own_dead_letters(self):
        return await stored(self.js, JOBS, "$MOONLINK.*.dead.S.c.*")

    async def assert_none_waits(self):
        kinds = {message.subject.split(".")[2] for message in await stored(self.js, JOBS)}
        assert kinds <= {"dead", "dead-part"}

    async def send(self, client, destination, body):
        await client.publish(destination, body)


class StompRig:
    async def open(self, stack, kind):
        self.origin, self.dead_letter = (f"/queue/{uuid.uuid4().hex}" for _ in range(2))
        self.own_place = self.origin.replace("/queue/", "/queue/moonlink.dead.")
        if kind.endswith("peer"):
            peer = testing.stomp_peer(dialect=kind.rpartition("-")[0] or None)
            self.server = await stack.enter_async_context(peer)
            self.server = PeerAsServer(self.server) if kind in MOCKED else self.server
        else:
            self.server = brokers.shared(kind)
        self.proxy = await stack.enter_async_context(proxy_for(self.server))
        self._is_mocked = kind in MOCKED
        self.client = await stack.enter_async_context(self.connect(self.server))

    def connect(self, place=None, **options):
        options = brokers.LOGIN | {"reconnect": QUICKLY} | options
        if self._is_mocked:
            return stomp.connect(dial=(place or self.proxy).dial, **options)
        return stomp.connect((place or self.proxy).url, **options)

    async def source(self, client: stomp.Client):
        return client.subscribe(self.origin)

    async def put(self, *bodies, headers=None, **options):
        for body in bodies:
            await self.client.submit(
                self.origin, body, headers=headers, receipt=True, timeout=60, **options
            )
        await self.client.flush()

    async def next_dead(self):
        async with self.client.subscribe(self.dead_letter) as dead:
            message = await dead.receive()
            await message.ack(receipt=True)
        return message

    async def take_all(self, queue, expected=0, **options):
        """Empty a queue, up to a sentinel. A broker takes a moment to put back what was left."""
        found = []
        async with self.connect(self.server) as client, client.subscribe(queue, **options) as sub:
            while not found or found[-1].data != b"sentinel":
                if len(found) == expected:
                    await client.send(queue, b"sentinel", **options)
                found.append(await sub.receive())
                await found[-1].ack()
        return found[:-1]

    async def assert_left(self, count):
        assert len(await self.take_all(self.origin, count)) == count

    async def own_dead_letters(self):
        return await self.take_all(self.own_place)

    async def assert_none_waits(self):
        for step in "alone", 2, 10, 40, 150, 600:
            queue = f"{self.own_place.replace('.dead.', '.wait.')}.{step}"
            assert not await self.take_all(queue)

    async def send(self, client, destination, body):
        await client.send(destination, body)


@asynccontextmanager
async def open_rig(kind):
    rig = {"core": CoreRig, **dict.fromkeys(JETSTREAM, JetStreamRig)}.get(kind, StompRig)()
    async with AsyncExitStack() as stack:
        await rig.open(stack, kind)
        yield rig


@asynccontextmanager
async def working(rig, worker, prepare=lambda client: None):
    """Serve for the length of the block, and then stop. Yields the client."""
    async with rig.connect() as client, trio.open_nursery() as nursery:
        prepare(client)
        await nursery.start(worker.serve, await rig.source(client))
        await client.flush()
        yield client
        await worker.stop()


def ignore(message, error):
    pass


async def nothing(message):
    pass


async def reject(message):
    raise Reject("no")


async def fail(message):
    raise KeyError


def bodies(count):
    return [b"%d" % number for number in range(count)]


@asynccontextmanager
async def until_deployed_again(rig, worker):
    """Serve for the length of the block, and then cancel the worker."""
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        yield client
        nursery.cancel_scope.cancel()


async def sleep_until(condition, seconds):
    """For the mock clock, under which a fine poll would be dear."""
    with trio.fail_after(seconds):
        while not condition():
            await trio.sleep(seconds / 100)
