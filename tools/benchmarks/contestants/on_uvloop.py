"""What the asyncio rivals share."""

import asyncio
import logging
import ssl
from contextlib import asynccontextmanager

import uvloop

PULL_BATCH = 500
"""Messages in a rival's JetStream pull: natsio's default, the largest of the three."""


def tls_context(job):
    return ssl.create_default_context(cafile=job.ca_file) if job.tls else None


class OnUvloop:
    def run(self, scenario, job, meter):
        # uvloop warns whenever a TLS connection made with asyncio's streams is closed.
        logging.getLogger("asyncio").setLevel(logging.ERROR)
        uvloop.run(scenario(job, meter))

    async def in_tasks(self, count, function):
        async with asyncio.TaskGroup() as group:
            for _ in range(count):
                group.create_task(function())

    @asynccontextmanager
    async def in_background(self, function, *args):
        ready = asyncio.Event()
        async with asyncio.TaskGroup() as group:
            task = group.create_task(function(*args, ready.set))
            await ready.wait()
            yield
            task.cancel()
