"""An at-least-once bridge from a STOMP queue into a JetStream stream.

A message is acknowledged to the STOMP broker only once the stream has stored it. Here the bridge
crashes between those two steps. The broker delivers that message again, and the stream knows it
by its id and does not store it twice.

It uses the brokers at NATS_URL, which needs JetStream, and at STOMP_URL. Without them it uses
in-process peers.
"""

import os
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress

import trio

from moonlink import nats, stomp, testing

QUEUE = "/queue/example.orders"
SUBJECT = "example.orders"
ORDERS = [b"order %d" % number for number in range(10)]


class Crash(Exception):
    """Stands for the bridge's process dying."""


async def bridge(
    stomp_url: str, js: nats.JetStream, count: int, on_stored: Callable[[nats.PubAck], None]
) -> None:
    """Move so many messages. This is the part to copy."""
    async with (
        stomp.connect(stomp_url) as client,
        client.subscribe(QUEUE, ack="client-individual") as queue,
    ):
        for _ in range(count):
            message = await queue.receive()
            # The id is the sender's, since a broker's message-id may change on redelivery.
            on_stored(await js.publish(SUBJECT, message.data, msg_id=message.headers["order-id"]))
            await message.ack(receipt=True)


async def run(nats_url: str, stomp_url: str) -> None:
    async with stomp.connect(stomp_url) as client:
        for number, order in enumerate(ORDERS):
            headers = {"order-id": str(number)}
            await client.send(QUEUE, order, headers=headers, receipt=True)

    acks: list[nats.PubAck] = []

    def crash_on_the_fourth(ack: nats.PubAck) -> None:
        acks.append(ack)
        if len(acks) == 4:
            raise Crash

    async with nats.connect(nats_url) as nc:
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="EXAMPLE_ORDERS", subjects=[SUBJECT]))
        with trio.fail_after(20):
            with suppress(Crash):
                await bridge(stomp_url, js, len(ORDERS), crash_on_the_fourth)
            await bridge(stomp_url, js, len(ORDERS) - 3, acks.append)
            async with js.ordered("EXAMPLE_ORDERS") as messages:
                stored = [message.data async for message in messages.backlog()]
        await js.delete_stream("EXAMPLE_ORDERS")

    assert sorted(stored) == ORDERS
    assert sum(ack.duplicate for ack in acks) == 1
    print(f"{len(acks)} deliveries became {len(stored)} stored orders")


async def main() -> None:
    async with AsyncExitStack() as stack:
        if not (nats_url := os.environ.get("NATS_URL")):
            nats_url = (await stack.enter_async_context(testing.nats_peer(jetstream=True))).url
        if not (stomp_url := os.environ.get("STOMP_URL")):
            stomp_url = (await stack.enter_async_context(testing.stomp_peer())).url
        await run(nats_url, stomp_url)


if __name__ == "__main__":
    trio.run(main)
