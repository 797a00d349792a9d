"""Queues that one consumer has to itself."""

import pytest

from moonlink import BrokerError
from tests.stomp.helpers import connect, fill, on, take, until_deleted

EXCLUSIVE_QUEUE = {"exclusive": "true", "durable": "false", "auto-delete": "false"}


@on("activemq")
async def test_the_oldest_exclusive_consumer_gets_all_and_the_next_takes_over(broker, queue):
    headers = {"activemq.exclusive": "true"}
    async with (
        connect(broker) as other,
        other.subscribe(queue),
        connect(broker) as client,
        client.subscribe(queue, headers=headers, prefetch=2) as first,
        other.subscribe(queue, headers=headers) as second,
    ):
        bodies = await fill(broker, queue, 6)
        for body in bodies[:3]:
            message = await first.receive()
            assert message.data == body
            await message.ack(receipt=True)
        await client.aclose()
        assert [each.data for each in await take(second, 3)] == bodies[3:]


@on("rabbitmq")
async def test_an_exclusive_queue_is_locked_until_its_connection_ends(broker, queue):
    async with connect(broker) as owner:
        async with owner.subscribe(queue, headers=EXCLUSIVE_QUEUE):
            pass
        async with connect(broker) as other:
            with pytest.raises(BrokerError, match="RESOURCE_LOCKED"):
                await other.subscribe(queue, headers=EXCLUSIVE_QUEUE).__aenter__()
            await other.aclose()
    await until_deleted(broker, queue.removeprefix("/queue/"))
    async with connect(broker) as heir, heir.subscribe(queue, headers=EXCLUSIVE_QUEUE) as messages:
        await heir.send(queue, b"mine")
        assert (await messages.receive()).data == b"mine"
