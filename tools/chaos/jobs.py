"""The one worker that serves JetStream and both STOMP brokers."""

import trio

from moonlink import Reject, Worker
from tools.chaos.books import FLAKY, HOPELESS, REFUSED, RETRIES, SLOW, kind_of
from tools.chaos.ledger import STAMP

CONCURRENCY = 32


def make_worker(book, dead_letter, slow_seconds):
    async def handle(message):
        job = int(STAMP.match(message.data)[2])
        kind = kind_of(job)
        with book.run(job) as run:
            await trio.sleep(slow_seconds if kind == SLOW else job % 3 * 0.005)
            if kind == REFUSED:
                raise Reject("as planned")
            if kind == HOPELESS or (kind == FLAKY and run == 1):
                raise RuntimeError("as planned")

    return Worker(
        handle,
        concurrency=CONCURRENCY,
        retry=RETRIES,
        dead_letter=dead_letter,
        on_error=lambda message, error: None,
    )
