"""nats-py on an asyncio loop in another thread, for trio tests to drive."""

import asyncio
import threading
from contextlib import asynccontextmanager

import nats
import trio


class NatsPy:
    """``await other(coroutine)`` runs one of nats-py's calls. ``nc`` and ``js`` are its own."""

    def __init__(self, loop):
        self._loop = loop

    async def __call__(self, coroutine):
        future = asyncio.run_coroutine_threadsafe(coroutine, self._loop)
        return await trio.to_thread.run_sync(future.result, 20)


async def _close(nc):
    await nc.close()
    leftovers = asyncio.all_tasks() - {asyncio.current_task()}
    for task in leftovers:
        task.cancel()
    await asyncio.gather(*leftovers, return_exceptions=True)


@asynccontextmanager
async def nats_py(url):
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    try:
        other = NatsPy(loop)
        other.nc = await other(nats.connect(url, allow_reconnect=False))
        other.js = other.nc.jetstream()
        try:
            yield other
        finally:
            with trio.CancelScope(shield=True):
                await other(_close(other.nc))
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()
