"""A pool of workers on a durable consumer, which rides out outages and stops without losing a job.

The first pool gets SIGTERM half way through. It finishes the jobs in hand, and a second pool takes
up where it left off. Here every job is done once. After an outage one may come again, so a real
handler must be safe to repeat.

It uses the server at NATS_URL, which needs JetStream, or else starts a nats-server.
"""

import logging
import os
import signal
from collections.abc import Awaitable, Callable
from contextlib import suppress

import trio

from moonlink import Disconnected, NoResponders, Timeout, nats, testing

JOBS = 100
WORKERS = 4
ACK_WAIT = 30.0
SHUTDOWN_TIMEOUT = 10.0

logger = logging.getLogger("worker_pool")


async def acknowledge(message: nats.JetStreamMsg) -> None:
    """Repeat the ack until it is confirmed, or until the job will come again anyway."""
    with trio.move_on_after(ACK_WAIT):
        while True:
            with suppress(Disconnected, NoResponders, Timeout):
                await message.ack(confirm=True)
                return
            await trio.sleep(0.1)
    logger.warning("job %d is done, but may come again", message.metadata.stream_seq)


async def serve(consumer: nats.Consumer, handle: Callable[[bytes], Awaitable[None]]) -> None:
    """Work until SIGTERM or SIGINT. This, with `acknowledge`, is the part to copy."""
    # The consumer has a max_deliver, so a job is fetched only when a worker is free for it.
    messages = consumer.consume()

    async def work() -> None:
        async for message in messages:
            try:
                await handle(message.data)
            except Exception:  # With no ack, it comes again after ack_wait.
                logger.exception("job %d failed", message.metadata.stream_seq)
            else:
                await acknowledge(message)

    async def stop_on_signal() -> None:
        await anext(signals)
        # Each worker finishes its job, and then its loop ends. Only the deadline cancels one.
        deadline.relative_deadline = SHUTDOWN_TIMEOUT
        await messages.aclose()

    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as background:
            background.start_soon(stop_on_signal)
            with trio.CancelScope() as deadline:
                async with messages, trio.open_nursery() as workers:
                    for _ in range(WORKERS):
                        workers.start_soon(work)
            background.cancel_scope.cancel()
    if deadline.cancelled_caught:
        logger.warning("out of time: the jobs in hand were left unacknowledged")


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
            "EXAMPLE_JOBS",
            nats.ConsumerConfig(durable_name="workers", ack_wait=ACK_WAIT, max_deliver=5),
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
