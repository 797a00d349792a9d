"""One binary event reaches an exact and a wildcard subscription, byte for byte.

It uses the server at NATS_URL, or else an in-process peer.
"""

import os

import trio

from moonlink import nats, testing

EVENT = bytes.fromhex("00 0d 0a ff")  # It holds the protocol's own line ending, and is not UTF-8.


async def run(url: str) -> None:
    # Entering a subscription returns once the server has it, so the publish cannot overtake it.
    async with (
        nats.connect(url) as nc,
        nc.subscribe("events.created") as exact,
        nc.subscribe("events.*") as wildcard,
    ):
        ticket = await nc.publish("events.created", EVENT)
        await ticket.confirmed()

        for subscription in (exact, wildcard):
            with trio.fail_after(5):
                message = await subscription.receive()
            assert (message.subject, message.data) == ("events.created", EVENT)
            print(f"{subscription.subject} got {message.data.hex(' ')} on {message.subject}")


async def main() -> None:
    if url := os.environ.get("NATS_URL"):
        await run(url)
    else:
        async with testing.nats_peer() as peer:
            await run(peer.url)


if __name__ == "__main__":
    trio.run(main)
