import asyncio

import stompman

from .common import REQUEST_TIMEOUT
from .on_uvloop import OnUvloop


def _connect(job):
    server = stompman.ConnectionParameters("127.0.0.1", job.port, job.user, job.password)
    return stompman.Client(servers=[server])


class Contestant(OnUvloop):
    async def send(self, job, meter):
        body, destination = job.body, job.destination
        async with _connect(job) as client:
            with meter:
                for _ in range(job.count - 1):
                    await client.send(body, destination)
                await client.send(body, destination, receipt_timeout=REQUEST_TIMEOUT)

    submit = send

    async def send_with_receipt(self, job, meter):
        body, destination = job.body, job.destination
        async with _connect(job) as client:
            with meter:
                for _ in range(job.count):
                    await client.send(body, destination, receipt_timeout=REQUEST_TIMEOUT)

    async def consume(self, job, meter):
        await self._consume(job, meter, "auto")

    async def consume_with_ack(self, job, meter):
        await self._consume(job, meter, "client-individual")

    async def _consume(self, job, meter, mode):
        done = asyncio.Event()

        async def handle(frame):
            if mode != "auto":
                await frame.ack()
            if meter.arrived(frame.body):
                done.set()

        async with _connect(job) as client:
            with meter:
                subscription = await client.subscribe_with_manual_ack(
                    job.destination, handle, ack=mode
                )
                await done.wait()
            await subscription.unsubscribe()
