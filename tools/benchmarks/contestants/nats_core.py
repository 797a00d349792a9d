"""nats-core, and nats-jetstream, which is built on it."""

from contextlib import asynccontextmanager

import nats.client
import nats.jetstream

from ..job import CONSUMER, STREAM
from .common import NatsScenarios, acknowledge_all
from .on_uvloop import PULL_BATCH, OnUvloop, tls_context


class Contestant(OnUvloop, NatsScenarios):
    @asynccontextmanager
    async def connect(self, job):
        async with await nats.client.connect(job.url, tls=tls_context(job)) as client:
            yield client

    @asynccontextmanager
    async def subscribe(self, client, subject):
        limits = {"max_pending_messages": None, "max_pending_bytes": None}
        async with await client.subscribe(subject, **limits) as subscription:
            yield subscription

    async def echo(self, client, ready):
        async with self.subscribe(client, "rpc") as requests:
            await self.flush(client)
            ready()
            async for request in requests:
                await client.publish(request.reply, request.data)

    async def jetstream_publish(self, job, meter):
        # It has no pipelined publish, so concurrent tasks stand in for the window.
        body, remaining = job.body, iter(range(job.count))

        async def publisher():
            for _ in remaining:
                await jetstream.publish("stored", body)

        async with self.connect(job) as client:
            jetstream = nats.jetstream.new(client)
            with meter:
                await self.in_tasks(1024, publisher)

    async def jetstream_consume(self, job, meter):
        async with self.connect(job) as client:
            consumer = await nats.jetstream.new(client).get_consumer(STREAM, CONSUMER)
            with meter:
                # Its messages() asks for more only ten times a second, so fetch() is faster.
                for done in range(0, job.count, PULL_BATCH):
                    batch = await consumer.fetch(max_messages=min(PULL_BATCH, job.count - done))
                    await acknowledge_all(batch, meter)
                await client.flush()
