"""A worker that books a courier for each paid order, and survives the courier's bad days.

It is handed its client and the courier, so that its tests (test_shipping.py) can hand it others.
"""

import json
from collections.abc import Awaitable, Callable

import trio

import moonlink
from moonlink import nats

RETRY = [60, 3600]


async def serve(
    nc: nats.Client,
    book_courier: Callable[[int], Awaitable[None]],
    *,
    task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED,
) -> None:
    """Ship orders until the client drains."""

    async def ship(message: nats.JetStreamMsg) -> None:
        order = json.loads(message.data)
        if "id" not in order:
            raise moonlink.Reject("an order needs an id")
        await book_courier(order["id"])

    js = nats.JetStream(nc)
    await js.ensure_stream(nats.StreamConfig(name="SHIPPING", subjects=["shipping.*"]))
    orders = await js.ensure_consumer(
        "SHIPPING", nats.ConsumerConfig(durable_name="couriers", filter_subject="shipping.paid")
    )
    worker = moonlink.Worker(ship, retry=RETRY, dead_letter="shipping.dead")
    await worker.serve(orders, task_status=task_status)
