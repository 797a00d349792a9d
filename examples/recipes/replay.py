"""Runs a handler again: for a stream's messages since some time, or for its dead letters."""

import argparse
import json
import os
from datetime import datetime

import trio

from moonlink import Worker, nats


async def bill(message):  # Import your service's own handler in place of this.
    print("billed order", json.loads(message.data)["id"])


async def replay_since(js, start):
    async with js.ordered("ORDERS", opt_start_time=start) as messages:
        async for message in messages.backlog():
            if message.gap_before:
                print("messages were removed before number", message.metadata.stream_seq)
            await bill(message)


async def replay_dead_letters(js, reason):
    consumer = await js.consumer("ORDERS", "billing")
    async with Worker(bill).dead_letters(consumer) as letters:
        async for letter in letters:
            if reason not in letter.reason:
                print("skipped:", letter.reason)
                continue
            try:
                await letter.run()
            except Exception as error:  # The letter stays where it is.
                print("failed again:", type(error).__name__)


async def main(arguments):
    async with nats.connect(os.environ["NATS_URL"]) as nc:
        js = nats.JetStream(nc)
        if arguments.since:
            await replay_since(js, arguments.since)
        else:
            await replay_dead_letters(js, arguments.dead)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    choice = parser.add_mutually_exclusive_group(required=True)
    choice.add_argument("--since", type=datetime.fromisoformat, help="a time, with its zone")
    choice.add_argument("--dead", metavar="REASON", help="a part of the letters' reason")
    trio.run(main, parser.parse_args())
