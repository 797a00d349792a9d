"""Moves the European orders from a topic to a queue, also those sent while it was stopped."""

import os
import signal

import trio

from moonlink import Disconnected, Reconnect, stomp


async def route(client, topic, queue, *, task_status=trio.TASK_STATUS_IGNORED):
    async with client.subscribe(topic, durable="europe", selector="region = 'eu'") as orders:
        task_status.started()
        async for order in orders:
            try:
                async with client.transaction() as transaction:
                    await transaction.forward(order, queue)
                    await transaction.ack(order)
            except Disconnected:
                # Either the order has moved, or the broker will deliver it again.
                continue


async def main(url):
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        async with (
            stomp.connect(url, client_id="router", reconnect=Reconnect()) as client,
            trio.open_nursery() as nursery,
        ):
            await nursery.start(route, client, "/topic/orders", "/queue/orders.eu")
            print("routing", flush=True)
            await anext(signals)
            nursery.cancel_scope.deadline = trio.current_time() + 10
            await client.drain()


if __name__ == "__main__":
    trio.run(main, os.environ["STOMP_URL"])
