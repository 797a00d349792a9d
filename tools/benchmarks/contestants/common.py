"""The loops that all NATS clients can run unchanged, since they spell these calls alike."""

import time
from itertools import cycle, islice

from ..job import BUCKET, expect, headers_of

REQUEST_TIMEOUT = 5.0
NO_LIMIT = {"messages": 2**30, "bytes": 2**40}


class NatsScenarios:
    """A subclass supplies ``run``, ``connect``, ``in_tasks``, and ``subscribe`` or ``consume``."""

    NO_REPLY = None

    async def flush(self, client):
        await client.flush()

    async def publish(self, job, meter):
        subjects, body = job.subject_names, job.body

        async def publisher():
            for subject in islice(cycle(subjects), job.count // job.tasks):
                await client.publish(subject, body)

        async with self.connect(job) as client:
            with meter:
                await self.in_tasks(job.tasks, publisher)
                await self.flush(client)

    async def publish_with_headers(self, job, meter):
        subject, body = job.subject_names[0], job.body
        every = list(map(headers_of, job.numbers))
        async with self.connect(job) as client:
            with meter:
                for headers in every:
                    await client.publish(subject, body, headers=headers)
                await self.flush(client)

    async def publish_mixed(self, job, meter):
        messages = [(s, b, reply or self.NO_REPLY, h) for s, b, reply, h in job.mixture()]
        async with self.connect(job) as client:
            with meter:
                for subject, body, reply, headers in messages:
                    await client.publish(subject, body, reply=reply, headers=headers)
                await self.flush(client)

    async def echo(self, client, ready):
        async with self.subscribe(client, "rpc") as requests:
            await self.flush(client)
            ready()
            async for request in requests:
                await request.respond(request.data)

    async def service(self, job, meter):
        async with self.connect(job) as server, self.in_background(self.echo, server):
            await self.request(job, meter)

    async def consume(self, job, meter):
        async with self.connect(job) as client, self.subscribe(client, "bench.*") as messages:
            await self.flush(client)
            with meter:
                if job.with_headers:
                    async for message in messages:
                        if meter.arrived_with_headers(message):
                            break
                else:
                    async for message in messages:
                        if meter.arrived(message.data):
                            break

    async def request(self, job, meter):
        body, latencies = job.body, []

        async def requester():
            for _ in range(job.count // job.tasks):
                started = time.perf_counter()
                reply = await client.request("rpc", body, timeout=REQUEST_TIMEOUT)
                latencies.append(time.perf_counter() - started)
                meter.arrived(reply.data)

        async with self.connect(job) as client:
            with meter:
                await self.in_tasks(job.tasks, requester)
        meter.percentiles(latencies)

    def jetstream(self, client):
        return client.jetstream()

    async def kv_put(self, job, meter):
        body = job.body
        async with self.connect(job) as client:
            bucket = await self.jetstream(client).key_value(BUCKET)
            with meter:
                for number in range(job.count):
                    await bucket.put(f"key.{number}", body)

    async def kv_get(self, job, meter):
        async with self.connect(job) as client:
            bucket = await self.jetstream(client).key_value(BUCKET)
            with meter:
                for number in range(job.count):
                    meter.arrived((await bucket.get(f"key.{number}")).value)

    async def kv_keys(self, job, meter):
        async with self.connect(job) as client:
            bucket = await self.jetstream(client).key_value(BUCKET)
            with meter:
                expect("keys listed", len(await bucket.keys()), job.count)

    async def object_put(self, job, meter):
        body = job.body
        async with self.connect(job) as client:
            store = await self.jetstream(client).object_store(BUCKET)
            with meter:
                for number in range(job.count):
                    await store.put(str(number), body)

    async def object_get(self, job, meter):
        async with self.connect(job) as client:
            store = await self.jetstream(client).object_store(BUCKET)
            await store.put("a", job.body)
            with meter:
                for _ in range(job.count):
                    meter.arrived(await self.read_object(store, "a"))


async def acknowledge_all(messages, meter):
    async for message in messages:
        await message.ack()
        if meter.arrived(message.data):
            break
