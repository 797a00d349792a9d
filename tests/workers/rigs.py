"""A queue of jobs and one of dead letters, on each broker, behind a proxy that can cut the link."""

import uuid
from contextlib import AsyncExitStack, asynccontextmanager

import trio

from moonlink import Reconnect, nats, stomp, testing
from tests.jetstream.helpers import reaches
from tests.jetstream.peer import connect_to, peer_as_server, proxy_for
from tests.stomp import brokers
from tests.stomp.helpers import connect, leftovers, on
from tests.support import real_nats_server

STOMP = ("peer", "activemq", "rabbitmq", "activemq-peer", "rabbitmq-peer")
JETSTREAM = ("jetstream", "jetstream-peer")
KINDS = ("core", *JETSTREAM, *STOMP)
on_acknowledging = on(*JETSTREAM, *STOMP)
QUICKLY = Reconnect(min_delay=0.02, max_delay=0.05)


class CoreRig:
    origin, dead_letter = "jobs.a", "dead.a"

    async def open(self, stack, kind):
        block = peer_as_server() if kind == "jetstream-peer" else real_nats_server(jetstream=True)
        server = await stack.enter_async_context(block)
        self.proxy = await stack.enter_async_context(proxy_for(server))
        self.nc = await stack.enter_async_context(connect_to(server))
        self._dead = await stack.enter_async_context(self.nc.subscribe(self.dead_letter))
        await self.nc.flush()

    def connect(self):
        return connect_to(self.proxy, reconnect=QUICKLY)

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


class StompRig:
    async def open(self, stack, kind):
        self.origin, self.dead_letter = (f"/queue/{uuid.uuid4().hex}" for _ in range(2))
        if kind.endswith("peer"):
            peer = testing.stomp_peer(dialect=kind.rpartition("-")[0] or None)
            self.url = (await stack.enter_async_context(peer)).url
        else:
            self.url = brokers.shared(kind).url
        self.proxy = await stack.enter_async_context(testing.fault_proxy(self.url))
        self.client = await stack.enter_async_context(connect(self.url))

    def connect(self):
        return connect(self.proxy.url, reconnect=QUICKLY)

    async def source(self, client: stomp.Client):
        return client.subscribe(self.origin)

    async def put(self, *bodies, headers=None):
        for body in bodies:
            await self.client.send(self.origin, body, headers=headers, receipt=True)

    async def next_dead(self):
        async with self.client.subscribe(self.dead_letter) as dead:
            message = await dead.receive()
            await message.ack(receipt=True)
        return message

    async def assert_left(self, count):
        assert len(await leftovers(self.url, self.origin, count)) == count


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
