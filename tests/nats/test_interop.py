"""moonlink and nats-py understand each other, through a real server."""

import asyncio

import nats as nats_py
import trio

from moonlink import nats

BODY = bytes(range(256)) + b"\r\n"


async def in_asyncio(url, scenario):
    async def main():
        client = await nats_py.connect(url, allow_reconnect=False)
        try:
            return await scenario(client)
        finally:
            await client.close()

    return await trio.to_thread.run_sync(asyncio.run, main())


async def test_moonlink_publishes_to_nats_py_and_asks_it(nats_server):
    subscribed = trio.Event()
    token = trio.lowlevel.current_trio_token()
    heard = []

    async def theirs(client):
        subscription = await client.subscribe("py.*")
        # A flush of nats-py's can overtake its SUB, but a message to itself cannot.
        await client.publish("py.ready")
        await subscription.next_msg(timeout=20)
        token.run_sync_soon(subscribed.set)
        for _ in range(3):
            message = await subscription.next_msg(timeout=20)
            heard.append((message.subject, message.data, message.headers))
        await client.publish(message.reply, message.data[::-1], headers={"Served-By": "nats-py"})

    async with nats.connect(nats_server.url) as nc, trio.open_nursery() as nursery:
        nursery.start_soon(in_asyncio, nats_server.url, theirs)
        await subscribed.wait()
        await nc.publish("py.plain", BODY)
        await nc.publish("py.headed", b"", headers={"Trace-Id": "7", "lower": "a: b"})
        reply = await nc.request("py.ask", BODY, headers={"Trace-Id": "8"}, timeout=20)

    assert (reply.data, reply.headers) == (BODY[::-1], {"Served-By": "nats-py"})
    assert heard == [
        ("py.plain", BODY, None),
        ("py.headed", b"", {"Trace-Id": "7", "lower": "a: b"}),
        ("py.ask", BODY, {"Trace-Id": "8"}),
    ]


async def test_nats_py_publishes_to_moonlink_and_asks_it(nats_server):
    heard = []

    async def ours(subscription):
        async for message in subscription:
            heard.append((message.subject, message.data, dict(message.headers)))
        await message.respond(message.data[::-1], headers={"Served-By": "moonlink"})

    async def theirs(client):
        await client.publish("ml.plain", BODY)
        await client.publish("ml.headed", b"", headers={"Trace-Id": "7", "lower": "a: b"})
        return await client.request("ml.ask", BODY, headers={"Trace-Id": "8"}, timeout=20)

    async with (
        nats.connect(nats_server.url) as nc,
        nc.subscribe("ml.*", max_messages=3) as subscription,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(ours, subscription)
        reply = await in_asyncio(nats_server.url, theirs)

    assert (reply.data, reply.headers) == (BODY[::-1], {"Served-By": "moonlink"})
    assert heard == [
        ("ml.plain", BODY, {}),
        ("ml.headed", b"", {"Trace-Id": "7", "lower": "a: b"}),
        ("ml.ask", BODY, {"Trace-Id": "8"}),
    ]
