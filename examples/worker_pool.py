"""A pool of workers on a durable consumer, which SIGTERM stops without losing a job.

The first pool gets the signal half way through. It finishes the jobs in hand and gives the rest
back, and a second pool takes up where it left off. Every job is done exactly once.

It uses the server at NATS_URL, which needs JetStream, or else starts a nats-server.
"""

import os
import signal
from collections.abc import Awaitable, Callable

import trio

from moonlink import nats, testing

JOBS = 100
WORKERS = 4


async def serve(consumer: nats.Consumer, handle: Callable[[bytes], Awaitable[None]]) -> None:
    """Work until SIGTERM. This is the part to copy."""

    async def work(messages: nats.Messages) -> None:
        async for message in messages:
            await handle(message.data)
            await message.ack(confirm=True)

    with trio.open_signal_receiver(signal.SIGTERM) as signals:
        # A job's ack_wait runs from its delivery, so only a few are fetched ahead.
        async with (
            consumer.consume(max_messages=2 * WORKERS) as messages,
            trio.open_nursery() as workers,
        ):
            for _ in range(WORKERS):
                workers.start_soon(work, messages)
            await anext(signals)
            # Nothing is cancelled: each worker finishes its job, and then its loop ends.
            await messages.aclose()


async def run(url: str) -> None:
    done: list[int] = []

    async def handle(job: bytes) -> None:
        await trio.sleep(0.005)
        done.append(int(job))
        if len(done) in (JOBS // 2, JOBS):
            signal.raise_signal(signal.SIGTERM)

    async with nats.connect(url) as nc:
        js = nats.JetStream(nc)
        await js.create_stream(
            nats.StreamConfig(name="EXAMPLE_JOBS", subjects=["example.jobs"], retention="workqueue")
        )
        async with js.publisher() as publisher:
            for number in range(JOBS):
                await publisher.publish("example.jobs", b"%d" % number)
        consumer = await js.create_consumer(
            "EXAMPLE_JOBS", nats.ConsumerConfig(durable_name="workers")
        )

        for pool in ("first", "second"):
            with trio.fail_after(20):
                await serve(consumer, handle)
            print(f"the {pool} pool stopped with {len(done)} of {JOBS} jobs done")

        assert sorted(done) == list(range(JOBS))
        assert (await consumer.info()).num_ack_pending == 0
        await js.delete_stream("EXAMPLE_JOBS")


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_server(jetstream=True) as server:
            await run(server.url)


if __name__ == "__main__":
    trio.run(main)
