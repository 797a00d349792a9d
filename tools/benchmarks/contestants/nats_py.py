import asyncio
from contextlib import asynccontextmanager

import nats

from ..job import CONSUMER, STREAM, WORKER_CONCURRENCY
from .common import NO_LIMIT, NatsScenarios
from .on_uvloop import PULL_BATCH, OnUvloop, tls_context


class Contestant(OnUvloop, NatsScenarios):
    NO_REPLY = ""

    @asynccontextmanager
    async def connect(self, job):
        async with await nats.connect(job.url, tls=tls_context(job)) as client:
            yield client

    async def flush(self, client):
        # Its PING overtakes what it has buffered, so only a second round trip covers that.
        await client.flush()
        await client.flush()

    async def consume(self, job, meter):
        # Its README leads with a callback, which is much faster than its iterator.
        async def plain(message):
            if meter.arrived(message.data):
                done.set()

        async def with_headers(message):
            if meter.arrived_with_headers(message):
                done.set()

        done = asyncio.Event()
        async with self.connect(job) as client:
            await client.subscribe(
                "bench.*",
                cb=with_headers if job.with_headers else plain,
                pending_msgs_limit=NO_LIMIT["messages"],
                pending_bytes_limit=NO_LIMIT["bytes"],
            )
            await self.flush(client)
            with meter:
                await done.wait()

    async def echo(self, client, ready):
        async def answer(request):
            await request.respond(request.data)

        await client.subscribe("rpc", cb=answer)
        await self.flush(client)
        ready()

    async def jetstream_publish(self, job, meter):
        body = job.body
        async with self.connect(job) as client:
            jetstream = client.jetstream()
            with meter:
                for _ in range(job.count):
                    await jetstream.publish_async("stored", body)
                await jetstream.publish_async_completed()

    async def jetstream_consume(self, job, meter):
        async with self.connect(job) as client:
            consumer = await client.jetstream().pull_subscribe_bind(CONSUMER, STREAM)
            with meter:
                left = job.count
                while left:
                    for message in await consumer.fetch(min(PULL_BATCH, left)):
                        await message.ack()
                        meter.arrived(message.data)
                        left -= 1
                await self.flush(client)

    async def jetstream_worker(self, job, meter):
        async def handle(message):
            meter.arrived(message.data)
            await message.ack()
            places.release()

        places = asyncio.Semaphore(WORKER_CONCURRENCY)
        async with self.connect(job) as client:
            consumer = await client.jetstream().pull_subscribe_bind(CONSUMER, STREAM)
            with meter:
                left = job.count
                async with asyncio.TaskGroup() as tasks:
                    while left:
                        for message in await consumer.fetch(min(WORKER_CONCURRENCY, left)):
                            await places.acquire()
                            tasks.create_task(handle(message))
                            left -= 1
                await self.flush(client)

    async def push_consume(self, job, meter):
        async def handle(message):
            await message.ack()
            if meter.arrived(message.data):
                done.set()

        done = asyncio.Event()
        async with self.connect(job) as client:
            with meter:
                await client.jetstream().subscribe(
                    "stored", durable=CONSUMER, stream=STREAM, cb=handle, manual_ack=True
                )
                await done.wait()
                await self.flush(client)

    async def read_object(self, store, name):
        return (await store.get(name)).data
