import pytest

from moonlink.nats import ConsumerConfig
from tests.jetstream.peer import PEER
from tests.support import eventually
from tests.support.executables import SERIES

newest = pytest.mark.parametrize("series", ["2.15"])
newest_and_peer = pytest.mark.parametrize("series", ["2.15", PEER])
not_on_peer = pytest.mark.parametrize("series", SERIES)
oldest = pytest.mark.parametrize("series", ["2.10"])


async def store(js, count, subject="s.a", size=0):
    async with js.publisher() as publisher:
        for number in range(count):
            await publisher.publish(subject.format(number), (b"%d" % number).ljust(size))


async def durable(js, **fields):
    return await js.create_consumer("S", ConsumerConfig(durable_name="c", **fields))


async def read(messages, count, *, ack=False):
    """The stream sequences of the next messages."""
    received = []
    for _ in range(count):
        received.append(await messages.receive())
        if ack:
            await received[-1].ack()
    return sequences(received)


def sequences(messages):
    return [msg.metadata.stream_seq for msg in messages]


def span(first, last):
    return list(range(first, last + 1))


async def reaches(consumer, **expected):
    """Wait until the server reports these values for the consumer."""

    async def reached():
        info = await consumer.info()
        return all(getattr(info, name) == value for name, value in expected.items())

    await eventually(reached)
