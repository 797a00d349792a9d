from moonlink import stomp

from .on_trio import OnTrio


def _connect(job):
    return stomp.connect(f"stomp://127.0.0.1:{job.port}", user=job.user, password=job.password)


class Contestant(OnTrio):
    """It sends as the other clients do by default: not persistent."""

    async def submit(self, job, meter):
        body, destination = job.body, job.destination
        async with _connect(job) as client:
            with meter:
                for _ in range(job.count):
                    await client.submit(destination, body, persistent=False)
                await client.flush()

    async def send(self, job, meter, receipt=False):
        body, destination = job.body, job.destination
        async with _connect(job) as client:
            with meter:
                for _ in range(job.count):
                    await client.send(destination, body, persistent=False, receipt=receipt)
                await client.flush()

    async def send_with_receipt(self, job, meter):
        await self.send(job, meter, receipt=True)

    async def consume(self, job, meter):
        async with _connect(job) as client:
            with meter:
                async with client.subscribe(job.destination, ack="auto") as messages:
                    async for message in messages:
                        if meter.arrived(message.data):
                            break

    async def consume_with_ack(self, job, meter):
        async with _connect(job) as client:
            with meter:
                async with client.subscribe(job.destination) as messages:
                    async for message in messages:
                        await message.ack()
                        if meter.arrived(message.data):
                            break
                    await client.flush()

    async def idle(self, job, meter):
        async with _connect(job) as client, client.subscribe(job.destination):
            await self.count_wake_ups(meter)
