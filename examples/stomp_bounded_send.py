"""Send one bounded batch over STOMP, and learn what became of each message.

    python examples/stomp_bounded_send.py
    STOMP_URL=stomp://user:password@127.0.0.1:61613 python examples/stomp_bounded_send.py

Without STOMP_URL it runs against an in-process peer.
"""

import os
import uuid
from contextlib import AsyncExitStack

import trio

from moonlink import Outcome, SendBudget, Ticket, stomp, testing

BATCH = [b"first", b"second", b"third"]


def next_step(ticket: Ticket) -> str:
    """Decide for one message. Sending the batch again would repeat those that arrived."""
    match ticket.outcome:
        case Outcome.CONFIRMED:
            return "the broker has it"
        case Outcome.NOT_SENT:
            return "it never left, so this one is safe to send again"
        case Outcome.REJECTED:
            return f"mend the cause first: {ticket.error}"
        case Outcome.WRITTEN if ticket.error is None:
            return "the operating system has it; receipt=True would ask the broker too"
        case _:
            return "it may have arrived: do not send it again, but look for its order-id downstream"


async def send_and_observe(url: str) -> None:
    queue = f"/queue/example-{uuid.uuid4().hex}"
    budget = SendBudget(max_items=len(BATCH), max_bytes=4096, when_full="reject")
    async with stomp.connect(url, budget=budget) as client:
        tickets = [
            await client.submit(queue, body, headers={"order-id": str(number)}, timeout=2)
            for number, body in enumerate(BATCH)
        ]
        for body, ticket in zip(BATCH, tickets, strict=True):
            outcome = await ticket.wait()
            print(f"{body.decode()}: {outcome.name}, {next_step(ticket)}")
        print(f"pending: {client.pending_sends} sends, {client.pending_send_bytes} bytes")

        async with client.subscribe(queue) as subscription:
            for _ in BATCH:
                with trio.fail_after(5):
                    message = await subscription.receive()
                print(f"received {message.data.decode()}")
                await message.ack()


async def meet_an_unknown_outcome() -> None:
    """A peer that stops reading leaves the frame that is half written in doubt."""
    async with (
        testing.stomp_peer(buffer_size=1024) as peer,
        stomp.connect(dial=peer.dial) as client,
    ):
        peer.pause()
        large = await client.submit("/queue/stalled", bytes(100_000), timeout=0.2)
        behind = await client.submit("/queue/stalled", b"behind it", timeout=2)
        for name, ticket in (("large", large), ("behind it", behind)):
            outcome = await ticket.wait()
            print(f"stalled, {name}: {outcome.name}, {next_step(ticket)}")
        await client.aclose()  # Both failures are dealt with, so leaving need not raise them.


async def main() -> None:
    async with AsyncExitStack() as stack:
        url = os.environ.get("STOMP_URL")
        if not url:
            url = (await stack.enter_async_context(testing.stomp_peer())).url
        await send_and_observe(url)
    await meet_an_unknown_outcome()


if __name__ == "__main__":
    trio.run(main)
