"""The chaos run's worker process, with a loss, a second dead letter and a change of order."""

from moonlink import Worker
from moonlink.nats._jetstream.job_store import JobStore
from moonlink.stomp._core.jobs import _Job
from tools.chaos import worker_process
from tools.chaos.jobs import number_of

LOST, DOUBLED = 3, 17
OVERTAKEN = 7
"""It fails once, and the next job of its key does not wait for it."""


def lose_and_reorder():
    def make(handle, key):
        async def handle_most(message):
            if number_of(message) != LOST:
                await handle(message)

        return Worker(handle_most, key=lambda m: -1 if number_of(m) == OVERTAKEN else key(m))

    worker_process.Worker = make


def double_a_dead_letter():
    async def store_twice_on_jetstream(store, kind, id, msg, notes):
        await on_jetstream(store, kind, id, msg, notes)
        if kind == "dead" and msg.data == b"<1:%d>" % DOUBLED:
            await on_jetstream(store, kind, f"{id}-again", msg, notes)

    def copy_twice_on_stomp(job, notes, *, is_waiting):
        is_doubled = not is_waiting and number_of(job.message) == DOUBLED
        return on_stomp(job, notes, is_waiting=is_waiting) * (1 + is_doubled)

    on_jetstream, on_stomp = JobStore.store, _Job._copies
    JobStore.store, _Job._copies = store_twice_on_jetstream, copy_twice_on_stomp


if __name__ == "__main__":
    lose_and_reorder()
    double_a_dead_letter()
    worker_process.main()
