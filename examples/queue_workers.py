"""Two workers share a queue group, and exactly one of them gets the job.

It uses the server at NATS_URL, or else an in-process peer.
"""

import os

import trio

from moonlink import nats, testing


async def run(url: str) -> None:
    handled: list[tuple[str, bytes]] = []

    async def worker(name: str, task_status: trio.TaskStatus[None]) -> None:
        async with nc.subscribe("jobs.resize", queue="resizers") as jobs:
            task_status.started()
            async for job in jobs:
                handled.append((name, job.data))

    async with nats.connect(url) as nc, trio.open_nursery() as nursery:
        await nursery.start(worker, "first")
        await nursery.start(worker, "second")
        await nc.publish("jobs.resize", b"photo-17")
        # This returns when both workers have had all that was on its way, so no copy can follow.
        await nc.drain()

    # The server picks the worker, and promises no rotation.
    assert [job for _, job in handled] == [b"photo-17"]
    print(f"only the {handled[0][0]} worker got {handled[0][1].decode()}")


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer() as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
