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

    def subscribe(self, client, subject):
        return client.subscribe(subject)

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

    async def read_object(self, store, name):
        return await store.get_bytes(name)
