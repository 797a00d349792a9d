import asyncio
from contextlib import asynccontextmanager

import natsio

from ..job import CONSUMER, STREAM
from .common import NO_LIMIT, NatsScenarios, acknowledge_all
from .on_uvloop import OnUvloop, tls_context


class Contestant(OnUvloop, NatsScenarios):
    @asynccontextmanager
    async def connect(self, job):
        async with await natsio.connect(
            job.url,
            tls=natsio.TLSConfig(context=tls_context(job)) if job.tls else None,
            pending_msgs_limit=NO_LIMIT["messages"],
            pending_bytes_limit=NO_LIMIT["bytes"],
        ) as client:
            yield client

    async def consume(self, job, meter):
        # Of its ways to consume, a plain function as the callback is faster than the iterator.
        def callback(message):
            if meter.arrived_with_headers(message) if with_headers else meter.arrived(message.data):
                done.set()

        done, with_headers = asyncio.Event(), job.with_headers
        async with self.connect(job) as client:
            client.subscribe("bench.*", cb=callback)
            await client.flush()
            with meter:
                await done.wait()

    async def jetstream_publish(self, job, meter):
        body = job.body
        async with self.connect(job) as client:
            # By default it gives up after 0.2 s at a full window.
            jetstream = client.jetstream(publish_async_stall_wait=30)
            with meter:
                for _ in range(job.count):
                    await jetstream.publish_async("stored", body)
                await jetstream.publish_async_complete()

    async def jetstream_consume(self, job, meter):
        async with self.connect(job) as client:
            stream = await client.jetstream().stream(STREAM)
            consumer = await stream.consumer(CONSUMER)
            with meter:
                async with consumer.consume() as messages:
                    await acknowledge_all(messages, meter)
                    await client.flush()
