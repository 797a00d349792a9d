"""Connect, cross one PING and PONG, and leave nothing behind.

It uses the server at NATS_URL, or else an in-process peer.
"""

import os

import trio

from moonlink import State, nats, testing


async def run(url: str) -> None:
    # The handshake is over before the block begins.
    async with nats.connect(url, name="handshake-example") as nc:
        server = nc.server_info
        assert server.version
        print(f"connected to {nc.statistics().server}, version {server.version}")
        print(f"messages may take {server.max_payload} bytes")
        print(f"a round trip took {await nc.rtt() * 1000:.2f} ms")

    assert nc.state is State.CLOSED
    print("closed")


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer() as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
