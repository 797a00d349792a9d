"""How jobs fail, and the worker that serves them inside a run's own process."""

import trio

from moonlink import Reject, Worker
from tools.chaos.books import FLAKY, HOPELESS, REFUSED, SLOW, kind_of
from tools.chaos.ledger import STAMP


def number_of(message):
    return int(STAMP.match(message.data)[2])


def fail_as_planned(job, run):
    kind = kind_of(job)
    if kind in (FLAKY, HOPELESS) and run == 1:
        raise RuntimeError("as planned")
    if kind in (REFUSED, HOPELESS):
        raise Reject("as planned")


def make_worker(book, slow_seconds):
    async def handle(message):
        job = number_of(message)
        with book.run(job) as run:
            await trio.sleep(slow_seconds if kind_of(job) == SLOW else job % 3 * 0.005)
            fail_as_planned(job, run)

    return Worker(handle)
