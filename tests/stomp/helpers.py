"""Small things that the tests against brokers share."""

from moonlink import MoonlinkError, stomp
from tests.stomp.brokers import LOGIN


def on(*names):
    """Run a test that takes `broker` on these brokers only."""

    def narrow(test):
        test.brokers = names
        return test

    return narrow


on_real_brokers = on("activemq", "rabbitmq")


def connect(where, **options):
    url = getattr(where, "url", where)
    return stomp.connect(url, **(options if "@" in url else LOGIN | options))


async def fill(broker, queue, count):
    """Put numbered messages on a queue, and return their bodies."""
    bodies = [b"%d" % number for number in range(count)]
    async with connect(broker) as client:
        for body in bodies:
            await client.submit(queue, body, receipt=True)
    return bodies


async def take(subscription, count):
    return [await subscription.receive() for _ in range(count)]


async def leftovers(broker, queue, expected=0):
    """Empty a queue, up to a sentinel that is sent after the first ``expected``, and return it.

    A broker takes a moment to put back what a consumer left, so those are waited for.
    """
    found = []
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        while b"sentinel" not in found[-1:]:
            if len(found) == expected:
                await client.send(queue, b"sentinel")
            message = await subscription.receive()
            found.append(message.body)
            await message.ack()
    return found[:-1]


async def until_deleted(rabbitmq, queue_name):
    while True:
        try:
            async with connect(rabbitmq) as client, client.subscribe(f"/amq/queue/{queue_name}"):
                pass
        except MoonlinkError as error:
            if "NOT_FOUND" in str(error):
                return
