"""A worker that adds each payment to a balance once, however often the payment arrives."""

import json
import os
import sqlite3
from contextlib import closing
from functools import partial

import trio

from moonlink import Reject, Worker, nats

SCHEMA = """
CREATE TABLE IF NOT EXISTS payments (id TEXT PRIMARY KEY NOT NULL);
CREATE TABLE IF NOT EXISTS balances (account TEXT PRIMARY KEY NOT NULL, cents INTEGER NOT NULL);
"""


def create_tables(path):
    with closing(sqlite3.connect(path)) as database:
        database.executescript(SCHEMA)


def book(path, payment_id, account, cents):
    # The second context manager commits both statements, or rolls both back.
    with closing(sqlite3.connect(path)) as database, database:
        added = database.execute(
            "INSERT INTO payments VALUES (?) ON CONFLICT (id) DO NOTHING", [payment_id]
        )
        if added.rowcount == 0:
            return  # An earlier run has booked it.
        database.execute(
            "INSERT INTO balances VALUES (?, ?)"
            " ON CONFLICT (account) DO UPDATE SET cents = cents + excluded.cents",
            [account, cents],
        )


async def handle(path, message):
    try:
        payment = json.loads(message.data)
        fields = payment["id"], payment["account"], payment["cents"]
    except (ValueError, TypeError, KeyError) as error:
        raise Reject(f"not a payment: {error!r}") from error
    await trio.to_thread.run_sync(book, path, *fields)


async def main(url, path):
    await trio.to_thread.run_sync(create_tables, path)
    async with nats.connect(url) as nc:
        js = nats.JetStream(nc)
        await js.ensure_stream(nats.StreamConfig(name="PAYMENTS", subjects=["payments"]))
        consumer = await js.ensure_consumer("PAYMENTS", nats.ConsumerConfig(durable_name="ledger"))
        # SQLite allows one writer at a time.
        await Worker(partial(handle, path), concurrency=1).serve(consumer)


if __name__ == "__main__":
    trio.run(main, os.environ["NATS_URL"], "ledger.db")
