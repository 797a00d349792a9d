"""A request that is answered, one that nobody listens to, and one that is met with silence.

It uses the server at NATS_URL, or else an in-process peer.
"""

import os

import trio

from moonlink import NoResponders, Timeout, nats, testing


async def shout(nc: nats.Client, task_status: trio.TaskStatus[None]) -> None:
    async with nc.subscribe("rpc.shout") as requests:
        task_status.started()
        async for request in requests:
            headers = {"Trace-Id": request.headers["Trace-Id"], "Served-By": "shout"}
            await request.respond(request.data.upper(), headers=headers)


async def run(url: str) -> None:
    async with nats.connect(url) as nc, trio.open_nursery() as nursery:
        await nursery.start(shout, nc)

        reply = await nc.request("rpc.shout", b"hello", headers={"Trace-Id": "7"})
        assert reply.data == b"HELLO"
        assert reply.headers == {"Trace-Id": "7", "Served-By": "shout"}
        print(f"reply: {reply.data.decode()} with {dict(reply.headers)}")

        try:
            await nc.request("rpc.nobody")
        except NoResponders as error:
            print(f"no responders: {error}")
        else:
            raise AssertionError("somebody answered rpc.nobody")

        async with nc.subscribe("rpc.silent"):
            try:
                await nc.request("rpc.silent", timeout=0.12)
            except Timeout as error:
                print(f"timeout: {error}")
            else:
                raise AssertionError("somebody answered rpc.silent")

        await nc.drain()


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer() as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
