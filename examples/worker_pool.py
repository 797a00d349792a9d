"""A production worker: 16 jobs at once, retries, a dead letter, and a clean stop on SIGTERM.

One handler serves a JetStream consumer and then a STOMP queue. `handle` and `work` are the part to
copy. After an outage a job may come again, so a real handler must be safe to repeat.

It uses the brokers at NATS_URL, which needs JetStream, and at STOMP_URL. Without them it uses
in-process peers.
"""

import json
import os
import signal
from contextlib import AsyncExitStack

import trio

import moonlink
from moonlink import nats, stomp, testing


async def handle(message: nats.JetStreamMsg | stomp.Message) -> None:
    order = json.loads(message.data)
    if "id" not in order:
        raise moonlink.Reject("an order needs an id")
    await charge(order)


async def work(source: nats.Consumer | stomp.Subscription, dead_letter: str) -> None:
    worker = moonlink.Worker(handle, retry=[1, 10, 60], dead_letter=dead_letter, timeout=300)
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with trio.open_nursery() as nursery:
            await nursery.start(worker.serve, source)
            await anext(signals)
            await worker.stop()
    print(worker.statistics())


# The rest sets the scene: the brokers, some orders, and the signal once the last one is charged.

ORDERS = [b"{}", *(b'{"id": %d}' % number for number in range(20))]
charged: list[int] = []


async def charge(order: dict[str, int]) -> None:
    await trio.sleep(0.005)
    charged.append(order["id"])
    if len(charged) % 20 == 0:
        signal.raise_signal(signal.SIGTERM)


async def on_jetstream(url: str) -> None:
    async with nats.connect(url) as nc:
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="EXAMPLE_JOBS", subjects=["example.jobs.*"]))
        for order in ORDERS:
            await js.publish("example.jobs.orders", order)
        config = nats.ConsumerConfig(durable_name="workers", filter_subject="example.jobs.orders")
        await work(await js.create_consumer("EXAMPLE_JOBS", config), "example.jobs.dead")
        dead = await js.get_message("EXAMPLE_JOBS", subject="example.jobs.dead")
        print("dead:", dead.headers["Moonlink-Dead-Reason"])
        await js.delete_stream("EXAMPLE_JOBS")


async def on_stomp(url: str) -> None:
    async with stomp.connect(url, reconnect=moonlink.Reconnect()) as client:
        for order in ORDERS:
            await client.send("/queue/example.orders", order, receipt=True)
        await work(client.subscribe("/queue/example.orders"), "/queue/example.dead")
        async with client.subscribe("/queue/example.dead", ack="auto") as dead:
            print("dead:", (await dead.receive()).headers["Moonlink-Dead-Reason"])


async def main() -> None:
    async with AsyncExitStack() as stack:
        if not (url := os.environ.get("NATS_URL")):
            url = (await stack.enter_async_context(testing.nats_peer(jetstream=True))).url
        await on_jetstream(url)
        if not (url := os.environ.get("STOMP_URL")):
            url = (await stack.enter_async_context(testing.stomp_peer())).url
        await on_stomp(url)
    assert sorted(charged) == sorted(2 * list(range(20)))


if __name__ == "__main__":
    trio.run(main)
