import gc
import time
import tracemalloc
from contextlib import AsyncExitStack, suppress

import trio

import moonlink
from moonlink import nats

from ..job import CONSUMER, STREAM, WORKER_CONCURRENCY, expect, memory
from .common import NatsScenarios, acknowledge_all
from .on_trio import OnTrio


class _Repeating(trio.abc.ReceiveStream):
    """``size`` bytes that are never all in memory."""

    def __init__(self, block, size):
        self._block = block
        self._left = size

    async def receive_some(self, max_bytes=None):
        await trio.lowlevel.checkpoint()
        # A copy, as from a file: a reader that hoarded one shared block would seem to hold nothing.
        data = bytearray(memoryview(self._block)[: min(self._left, max_bytes or self._left)])
        self._left -= len(data)
        return data

    async def aclose(self):
        await trio.lowlevel.checkpoint()


async def _subscribe_all(stack, client, subjects):
    return [await stack.enter_async_context(client.subscribe(subject)) for subject in subjects]


async def _beside_a_timer(scenario, job, meter):
    lateness = []

    async def timer():
        while True:
            due = time.perf_counter() + 0.001
            await trio.sleep(0.001)
            lateness.append(time.perf_counter() - due)

    async with trio.open_nursery() as nursery:
        nursery.start_soon(timer)
        await scenario(job, meter)
        nursery.cancel_scope.cancel()
    meter.percentiles(lateness)


class Contestant(OnTrio, NatsScenarios):
    def connect(self, job):
        return nats.connect(job.url, tls=moonlink.Tls(ca_file=job.ca_file) if job.tls else None)

    def subscribe(self, client, subject):
        return client.subscribe(subject)

    async def publish_many(self, job, meter):
        subject, bodies = job.subject_names[0], [job.body] * job.batch
        async with self.connect(job) as client:
            with meter:
                for _ in range(job.count // job.batch):
                    await client.publish_many(subject, bodies)
                await client.flush()

    async def jetstream_publish(self, job, meter):
        body = job.body
        async with self.connect(job) as client:
            with meter:
                async with nats.JetStream(client).publisher() as publisher:
                    for _ in range(job.count):
                        await publisher.publish("stored", body)

    async def jetstream_consume(self, job, meter):
        async with self.connect(job) as client:
            consumer = await nats.JetStream(client).consumer(STREAM, CONSUMER)
            with meter:
                async with consumer.consume() as messages:
                    await acknowledge_all(messages, meter)
                    await client.flush()

    push_consume = jetstream_consume

    def jetstream(self, client):
        return nats.JetStream(client)

    async def read_object(self, store, name):
        return await store.get(name)

    async def jetstream_worker(self, job, meter):
        async def handle(message):
            if meter.arrived(message.data):
                await worker.stop()

        worker = moonlink.Worker(handle, concurrency=WORKER_CONCURRENCY)
        async with self.connect(job) as client:
            consumer = await nats.JetStream(client).consumer(STREAM, CONSUMER)
            with meter:
                await worker.serve(consumer)

    async def jetstream_batch_worker(self, job, meter):
        async def handle(messages):
            for message in messages:
                if meter.arrived(message.data):
                    await worker.stop()

        worker = moonlink.Worker(handle, batch=500, linger=0)
        async with self.connect(job) as client:
            consumer = await nats.JetStream(client).consumer(STREAM, CONSUMER)
            with meter:
                await worker.serve(consumer)

    async def subscribe_and_leave(self, job, meter):
        subjects = job.subject_names
        async with self.connect(job) as client:
            with meter:
                for _ in range(job.count // job.subjects):
                    async with AsyncExitStack() as stack:
                        await _subscribe_all(stack, client, subjects)
                await client.flush()

    async def consume_in_tasks(self, job, meter):
        async def consumer(subscription):
            async for message in subscription:
                if meter.arrived(message.data):
                    done.set()

        done = trio.Event()
        async with self.connect(job) as client, AsyncExitStack() as stack:
            subscriptions = await _subscribe_all(stack, client, job.subject_names)
            async with trio.open_nursery() as nursery:
                for subscription in subscriptions:
                    nursery.start_soon(consumer, subscription)
                await client.flush()
                with meter:
                    await done.wait()
                nursery.cancel_scope.cancel()

    async def idle_subscriptions(self, job, meter):
        subjects = job.subject_names
        async with self.connect(job) as client, AsyncExitStack() as stack:
            tracemalloc.start()
            with meter:
                await _subscribe_all(stack, client, subjects)
            gc.collect()
            meter.figures["bytes"] = tracemalloc.get_traced_memory()[0] / len(subjects)
            tracemalloc.stop()

    async def idle(self, job, meter):
        async with self.connect(job) as client, client.subscribe("quiet"):
            await self.count_wake_ups(meter)

    async def publish_beside_timer(self, job, meter):
        await _beside_a_timer(self.publish, job, meter)

    async def consume_beside_timer(self, job, meter):
        await _beside_a_timer(self.consume, job, meter)

    async def publish_until_cut(self, job, meter):
        body, tickets = job.body, []
        async with (
            nats.connect(job.url, reconnect=None) as client,
            client.subscribe("waits") as waits,
        ):
            with meter, suppress(moonlink.Disconnected):
                while True:
                    tickets.append(await client.publish("slow", body))
            meter.percentiles([float(each.data) for each in await waits.receive_batch(100)])
            await client.aclose()
        in_doubt = sum(ticket.outcome.name in ("UNKNOWN", "WRITTEN") for ticket in tickets)
        unknown = sum(ticket.outcome.name == "UNKNOWN" for ticket in tickets)
        meter.figures.update(in_doubt=in_doubt * job.size, unknown=unknown * job.size)

    async def large_object(self, job, meter):
        size, read = job.count * job.size, 0
        async with self.connect(job) as client:
            jetstream = nats.JetStream(client)
            store = await jetstream.create_object_store("bench")
            source = _Repeating(job.body, size)
            idle = memory("VmRSS")
            with meter:
                await store.put("large", source)
                async with store.open("large") as stream:
                    async for data in stream:
                        read += len(data)
            meter.figures["bytes"] = memory("VmHWM") - idle
            await jetstream.delete_stream("OBJ_bench")
        expect("bytes read back", read, size)
