"""The worker itself, against the in-process peers, where time is under the test's control."""

import itertools
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import NoResponders, Reject, Worker, nats, stomp, testing
from tests.workers.rigs import ignore, nothing


async def slow(message):
    await trio.sleep(1)


@asynccontextmanager
async def on_nats():
    async with testing.nats_peer() as peer, nats.connect(dial=peer.dial) as nc:
        yield nc


@asynccontextmanager
async def on_stomp(jobs=0):
    async with testing.stomp_peer() as peer, stomp.connect(dial=peer.dial) as client:
        for _ in range(jobs):
            await client.send("/queue/a", b"job", receipt=True)
        yield client


async def test_it_waits_each_delay_of_the_default_retry(autojump_clock):
    times = []

    async def handle(message):
        times.append(trio.current_time())
        raise KeyError

    worker = Worker(handle, on_error=ignore)
    async with on_nats() as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("a"))
        await nc.publish("a", b"")
        await worker.stop()  # Core NATS cannot take the job back, so it has all its runs.
    assert [round(b - a) for a, b in itertools.pairwise(times)] == [1, 10, 60]


@pytest.mark.parametrize(("prefetch", "taken"), [(None, 3), (7, 7)])
async def test_on_stomp_it_takes_what_it_can_start_or_the_user_chose(
    autojump_clock, prefetch, taken
):
    worker = Worker(slow, concurrency=3)
    async with on_stomp(jobs=20) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe("/queue/a", prefetch=prefetch))
        await trio.sleep(0.5)
        assert client.statistics().messages_received == taken
        await worker.stop()
    assert worker.statistics().done == 3


async def test_with_auto_what_was_accepted_is_run_first(autojump_clock):
    worker = Worker(slow, concurrency=3)
    async with on_stomp(jobs=20) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe("/queue/a", ack="auto"))
        await trio.sleep(0.5)
        await worker.stop()
        assert worker.statistics().done == 20


async def test_an_open_subscription_is_accepted_as_it_is(autojump_clock):
    worker = Worker(nothing)
    async with on_nats() as nc, nc.subscribe("a") as sub, trio.open_nursery() as nursery:
        await nc.publish("a", b"before")
        await nc.flush()
        await nursery.start(worker.serve, sub)
        await worker.stop()
        assert worker.statistics().done == 1


async def test_one_worker_serves_several_sources(autojump_clock):
    worker = Worker(slow, concurrency=1)
    async with on_nats() as nc, on_stomp(jobs=1) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("a"))
        await nursery.start(worker.serve, client.subscribe("/queue/a"))
        await nc.publish("a", b"")
        await trio.sleep(0.5)
        assert worker.statistics().running == 2
        await worker.stop()
    assert worker.statistics().done == 2


async def test_a_stop_that_comes_before_serve_is_not_lost(autojump_clock):
    worker = Worker(nothing)
    async with on_nats() as nc:
        await worker.stop()
        with trio.fail_after(1):
            await worker.serve(nc.subscribe("a"))
        assert nc.statistics().subscriptions == 0


async def test_an_error_of_on_error_ends_serve_after_the_running_jobs(autojump_clock):
    async def handle(message):
        await trio.sleep(int(message.data))
        if message.data == b"1":
            raise KeyError

    async def on_error(message, error):
        raise OSError("the pager is down")

    worker = Worker(handle, retry=[], on_error=on_error)
    async with on_nats() as nc, nc.subscribe("a") as sub:
        await nc.publish_many("a", [b"1", b"5"])
        with pytest.raises(OSError, match="pager"):
            await worker.serve(sub)
    assert worker.statistics().done == 1


async def test_on_core_nats_a_dead_letter_that_nobody_hears_is_told_of(autojump_clock):
    async def handle(message):
        raise Reject("no")

    errors = []
    worker = Worker(handle, dead_letter="dead", on_error=lambda _, e: errors.append(type(e)))
    async with on_nats() as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("a"))
        await nc.publish("a", b"")
        await worker.stop()
    assert (errors, worker.statistics().dead) == ([Reject, NoResponders], 0)


async def test_a_source_that_takes_its_own_dead_letters_does_not_go_round(autojump_clock):
    async def handle(message):
        seen.append(message.subject)
        raise Reject("no")

    seen, worker = [], Worker(handle, dead_letter="a.dead", on_error=ignore)
    async with on_nats() as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("a.*"))
        await nc.publish("a.job", b"")
        await trio.sleep(1)
        await wait_all_tasks_blocked()
        await worker.stop()
    assert seen == ["a.job", "a.dead"]


@pytest.mark.parametrize(
    "options",
    [
        {"concurrency": 0},
        {"retry": 3},
        {"retry": "10"},
        {"retry": [-1]},
        {"retry": itertools.count()},
        {"timeout": 0},
        {"dead_letter": 7},
        {"reject_on": [ValueError()]},
        {"reject_on": trio.Cancelled},
        {"on_error": "log"},
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Worker(nothing, **options)


async def test_mistakes_are_named_before_any_job_is_taken():
    with pytest.raises(TypeError, match="async def"):
        Worker(print)
    async with on_nats() as nc, on_stomp() as client:
        with pytest.raises(TypeError, match="subscription, not Client"):
            await Worker(nothing).serve(nc)
        with pytest.raises(ValueError, match="dead_letter"):
            await Worker(nothing, dead_letter="dead.*").serve(nc.subscribe("a"))
        with pytest.raises(ValueError, match="client-individual"):
            await Worker(nothing).serve(client.subscribe("/queue/a", ack="client"))


async def test_a_wait_for_a_retry_ends_with_the_client(autojump_clock, caplog):
    async def handle(message):
        raise KeyError

    async with on_nats() as nc, trio.open_nursery() as nursery:
        await nursery.start(Worker(handle, retry=[600], on_error=ignore).serve, nc.subscribe("a"))
        await nc.publish("a", b"")
        await trio.sleep(1)
        await nc.aclose()
    assert trio.current_time() < 10
    assert "will not come again" in caplog.text
