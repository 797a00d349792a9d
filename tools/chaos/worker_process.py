"""A service as a user would write it, for a run to kill, freeze and cut off.

It prints a line once it serves, and stops when its standard input ends.
"""

import logging
import os
import sys

import trio

from moonlink import MoonlinkError, Reconnect, Worker, nats, stomp
from tools.chaos.books import KEYS, kills_its_process
from tools.chaos.jobs import fail_as_planned, number_of

KILLED_BY_A_JOB, COULD_NOT_START = 70, 71

OPTIONS = {
    "plain": {},
    "ordered": {"key": lambda message: number_of(message) % KEYS},
    "batch": {"batch": 8, "linger": 0.05},
}


def make_worker(kind, send, runs):
    """``runs`` is a file with a byte for each job, so that a job fails once in all processes."""

    def count_run(job):
        run = min(os.pread(runs, 1, job)[0] + 1, 255)
        os.pwrite(runs, bytes([run]), job)
        return run

    async def handle_all(messages):
        jobs = {job: count_run(job) for job in map(number_of, messages)}
        await trio.sleep(0.02)
        for job, run in jobs.items():
            if kills_its_process(job):
                os._exit(KILLED_BY_A_JOB)
            fail_as_planned(job, run)
        for message in messages:
            await send(message.data)  # It is for the worker to wait until this is confirmed.

    async def handle(message):
        await handle_all([message])

    return Worker(handle_all if kind == "batch" else handle, **OPTIONS[kind])


async def serve(kind, url, source, output, runs):
    is_nats, has_started = url.startswith("nats:"), False
    try:
        async with (nats if is_nats else stomp).connect(url, reconnect=Reconnect()) as client:
            if is_nats:
                send, jobs = client.publish, await nats.JetStream(client).consumer(source, "crew")
            else:
                send, jobs = client.submit, client.subscribe(source)
            worker = make_worker(kind, lambda body: send(output, body), os.open(runs, os.O_RDWR))
            async with trio.open_nursery() as nursery:
                await nursery.start(worker.serve, jobs)
                has_started = True
                print("serving", flush=True)
                await trio.lowlevel.wait_readable(sys.stdin)
                await worker.stop()
    except* MoonlinkError:
        if not has_started:
            os._exit(COULD_NOT_START)
        raise


def main():
    logging.getLogger("moonlink").setLevel(logging.CRITICAL)  # Jobs fail on purpose.
    trio.run(serve, *sys.argv[1:])


if __name__ == "__main__":
    main()
