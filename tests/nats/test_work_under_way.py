"""What a drain waits for, and what the tasks that it waits for may still do."""

import gc
import weakref
from contextlib import asynccontextmanager

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    ClientClosed,
    Disconnected,
    Outcome,
    Reconnect,
    State,
    SubscriptionClosed,
    Worker,
    nats,
    testing,
)


@asynccontextmanager
async def clients(**options):
    """A client to drain, and another that answers ``lookup`` after as many seconds as it says."""

    async def answer(requests):
        async for request in requests:
            await trio.sleep(int(request.data))
            await request.respond(b"found")

    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as other,
        other.subscribe("lookup") as lookups,
        nats.connect(dial=peer.dial, close_timeout=1, **options) as nc,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(answer, lookups)
        yield nc, other, nursery
        nursery.cancel_scope.cancel()


async def test_it_waits_for_every_job_of_a_shared_subscription_however_long(autojump_clock):
    async def work():
        async for job in jobs:
            await trio.sleep(int(job.data))
            answers.append(await job.respond(b"done"))

    answers = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        for seconds in (b"1", b"100", b"200", b"3600"):
            nursery.start_soon(work)
            await nc.publish("jobs", seconds, reply="answers")
        await nc.drain()
        assert trio.current_time() == 3600
    assert [ticket.outcome for ticket in answers] == [Outcome.CONFIRMED] * 4


@pytest.mark.parametrize("whole_client", [False, True])
@pytest.mark.parametrize("ending", ["asks", "breaks", "raises", "leaves"])
async def test_a_step_is_waited_for_until_its_loop_asks_or_is_left(
    autojump_clock, whole_client, ending
):
    async def work():
        try:
            async for _ in jobs:
                await trio.sleep(60)
                if ending == "breaks":
                    break
                if ending == "raises":
                    raise KeyError
                if ending == "leaves":
                    await jobs.aclose()
                    await trio.sleep_forever()
        except KeyError:
            await trio.sleep_forever()
        await trio.sleep_forever()

    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs")
        await wait_all_tasks_blocked()
        await (nc if whole_client else jobs).drain()
        assert trio.current_time() == 60


@pytest.mark.parametrize("taking", ["receive", "receive_nowait", "receive_batch", "__anext__"])
@pytest.mark.parametrize(("asks_again_at", "drained_at"), [(0.5, 0.5), (60, 1)])
async def test_a_task_that_receives_has_close_timeout_to_see_the_end(
    autojump_clock, taking, asks_again_at, drained_at
):
    async def work():
        if taking == "receive_nowait":
            jobs.receive_nowait()
        else:
            await (jobs.receive_batch(9) if taking == "receive_batch" else getattr(jobs, taking)())
        await trio.sleep(asks_again_at)
        await anext(jobs, None)

    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        await nc.publish("jobs")
        await nc.flush()
        nursery.start_soon(work)
        await wait_all_tasks_blocked()
        await nc.drain()
        assert trio.current_time() == drained_at


async def test_a_loop_that_holds_its_block_is_waited_for_with_the_tasks_it_started(autojump_clock):
    async def handle(job):
        await trio.sleep(60)
        async with nc.request_many("lookup", b"2", timeout=3) as replies:
            answers.extend([await job.respond(reply.data) async for reply in replies])

    async def serve(task_status):
        async with nc.subscribe("jobs") as jobs, trio.open_nursery() as handlers:
            task_status.started()
            async for job in jobs:
                handlers.start_soon(handle, job)

    answers = []
    async with clients() as (nc, _, nursery):
        await nursery.start(serve)
        await nc.publish("jobs", reply="answers")
        await nc.drain()
    assert [ticket.outcome for ticket in answers] == [Outcome.CONFIRMED]


async def test_a_drain_from_inside_a_block_does_not_wait_for_it(autojump_clock):
    async with clients() as (nc, _, _), nc.subscribe("jobs") as jobs, trio.open_nursery() as inner:
        inner.start_soon(nc.drain)
        assert [job async for job in jobs] == []
    assert (nc.state, trio.current_time()) == (State.CLOSED, 0)


@pytest.mark.parametrize(("answered_at", "drained_at"), [(0.5, 0.5), (60, 1)])
async def test_an_unanswered_request_has_close_timeout(autojump_clock, answered_at, drained_at):
    async def handle(job):
        await trio.sleep(int(job.data) * answered_at)
        await job.respond()
        if job.data == b"0":
            await job.respond()  # which does not count for the other

    async def work():
        async for job in jobs:
            nursery.start_soon(handle, job)

    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        for body in (b"0", b"1"):
            await nc.publish("jobs", body, reply="answers")
        await nc.drain()
        assert trio.current_time() == drained_at


async def test_few_of_the_tasks_that_have_received_are_kept(autojump_clock):
    async def take_one():
        tasks.append(weakref.ref(trio.lowlevel.current_task()))
        await jobs.receive()

    tasks = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        for _ in range(200):
            nursery.start_soon(take_one)
            await nc.publish("jobs")
            await wait_all_tasks_blocked()
        gc.collect()
        assert sum(task() is not None for task in tasks) < 70


async def test_after_five_seconds_it_says_what_it_waits_for(autojump_clock, caplog):
    async def slow_reader():
        async for _ in jobs:
            await trio.sleep(60)

    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(slow_reader)
        await nc.publish("jobs")
        nursery.start_soon(nc.drain)
        await trio.sleep(4.9)
        assert caplog.messages == []
        await nc.wait_state(State.CLOSED)
    [line] = caplog.messages
    assert "slow_reader, which is reading 'jobs'" in line


async def test_a_job_and_its_children_may_make_any_call_and_other_tasks_may_not(autojump_clock):
    async def look_up():
        results.append((await nc.request("lookup", b"2")).data)
        async with nc.request_many("lookup", b"2", timeout=3) as replies:
            results.extend([reply.data async for reply in replies])

    async def work():
        async for _ in jobs:
            await nc.wait_state(State.DRAINING)
            await look_up()
            async with trio.open_nursery() as children:
                children.start_soon(look_up)
        with pytest.raises(ClientClosed):
            await nc.subscribe("more").__aenter__()

    results = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs")
        nursery.start_soon(nc.drain)
        await trio.sleep(1)
        with pytest.raises(ClientClosed, match="draining"):
            await nc.subscribe("more").__aenter__()
        await nc.wait_state(State.CLOSED)
    assert results == [b"found"] * 4


@pytest.mark.parametrize("in_worker", [False, True])
async def test_what_a_job_has_opened_lasts_as_long_as_the_job(autojump_clock, in_worker):
    async def handle(job):
        async with nc.subscribe("side") as replies:
            await nc.publish("lookup", b"10", reply="side")
            async for reply in replies:
                results.append(reply.data)
                break

    async def work(jobs):
        async for job in jobs:
            await handle(job)

    results = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(Worker(handle).serve if in_worker else work, jobs)
        await nc.publish("jobs")
        await trio.sleep(1)
        await nc.drain()
        assert (results, trio.current_time()) == ([b"found"], 10)


async def test_calls_that_gather_answers_are_not_cut_short_and_cannot_hold_it(autojump_clock):
    async def poll():
        with pytest.raises(ClientClosed):  # noqa: PT012
            while True:
                async with nc.request_many("lookup", b"0", timeout=0.4) as replies:
                    results.append([reply.data async for reply in replies])

    results = []
    async with clients() as (nc, _, nursery):
        nursery.start_soon(poll)
        await wait_all_tasks_blocked()
        await nc.drain()
        assert trio.current_time() <= 1
    assert results[0] == [b"found"]
    assert len(results) <= 3


@pytest.mark.parametrize("iterates", [False, True])
async def test_a_task_that_once_read_its_settings_still_has_its_endless_loop_ended(
    autojump_clock, iterates
):
    async def main(task_status):
        async with nc.subscribe("settings") as settings:
            await nc.publish("settings")
            if iterates:
                async for _ in settings:
                    break
            else:
                await settings.receive()
            async with nc.subscribe("jobs") as jobs:
                task_status.started()
                async for _ in jobs:
                    pass

    async with clients() as (nc, _, nursery):
        await nursery.start(main)
        await nc.drain()
        assert trio.current_time() == 0


async def test_what_a_job_has_started_for_good_is_drained_once_that_job_is_over(autojump_clock):
    async def follow(task_status):
        async with nc.subscribe("news") as news:
            task_status.started()
            with pytest.raises(SubscriptionClosed):
                await news.receive()
        ended.append(trio.current_time())

    async def work():
        async for _ in jobs:
            await nursery.start(follow)
            await trio.sleep(10)

    ended = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs")
        await trio.sleep(1)
        await nc.drain()
    assert ended == [10]


async def test_a_backlog_that_nobody_reads_has_close_timeout_and_is_told_of(autojump_clock, caplog):
    async with (
        clients() as (nc, _, _),
        nc.subscribe("empty") as empty,
        nc.subscribe("full") as full,
    ):
        await nc.publish("full", b"kept")
        await empty.drain()
        assert trio.current_time() == 0
        await nc.drain()
        assert trio.current_time() == 1
        assert (await full.receive()).data == b"kept"
    assert caplog.messages == ["a drain is closing with 1 message(s) unread"]


@pytest.mark.parametrize("caller", ["handler", "child", "on_error"])
@pytest.mark.parametrize("call", ["drain", "stop"])
async def test_any_part_of_a_job_may_drain_or_stop_and_the_rest_still_run(
    autojump_clock, caller, call
):
    async def end(*_):
        await (nc.drain() if call == "drain" else worker.stop())

    async def handle(job):
        begun.append(job.data)
        if job.data != b"end":
            await nc.request("lookup", b"3")
            finished.append(job.data)
        elif caller == "handler":
            await end()
        elif caller == "child":
            async with trio.open_nursery() as children:
                children.start_soon(end)
        else:
            raise KeyError

    begun, finished = [], []
    worker = Worker(handle, concurrency=1, retry=[], on_error=end)
    async with clients() as (nc, _, _), nc.subscribe("jobs") as jobs:
        await nc.publish_many("jobs", [b"end", b"1", b"2"])
        await worker.serve(jobs)
    assert (begun, finished) == ([b"end", b"1", b"2"], [b"1", b"2"])


async def test_handlers_may_drain_and_wait_for_each_other_only_outside_the_drain(autojump_clock):
    async def work():
        async for job in jobs:
            await trio.sleep(int(job.data))
            await nc.drain()
            returned.append(trio.current_time())

    returned = []
    async with clients() as (nc, _, _), nc.subscribe("jobs") as jobs:
        await nc.publish_many("jobs", [b"1", b"50"])
        async with trio.open_nursery() as workers:
            workers.start_soon(work)
            workers.start_soon(work)
    assert returned == [50, 50]


@pytest.mark.parametrize("max_concurrency", [1, 16])
async def test_a_services_handler_may_drain_and_the_rest_are_still_answered(
    autojump_clock, max_concurrency
):
    service = nats.Service("calc", version="1.0.0")

    @service.endpoint("calc", max_concurrency=max_concurrency)
    async def calc(request):
        await trio.sleep(10)
        await request.respond(b"" if request.data else (await nc.request("lookup", b"0")).data)
        if request.data == b"stop":
            await nc.drain()

    async with clients() as (nc, other, _), trio.open_nursery() as serving:
        await serving.start(service.serve, nc)
        tickets = [await other.submit_request("calc", b, timeout=99) for b in (b"stop", b"", b"")]
        await nc.wait_state(State.CLOSED)
        await tickets[-1].wait()
        assert [ticket.reply.data for ticket in tickets] == [b"", b"found", b"found"]


async def test_a_step_is_waited_for_after_another_task_has_unsubscribed(autojump_clock):
    async def work():
        async for job in jobs:
            await trio.sleep(60)
            answers.append(await job.respond())

    answers = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs", reply="answers")
        await trio.sleep(1)
        await jobs.unsubscribe()
        await nc.drain()
    assert [ticket.outcome for ticket in answers] == [Outcome.CONFIRMED]


async def test_draining_a_subscription_in_a_rejected_outage_changes_nothing(autojump_clock):
    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial, reconnect=Reconnect(when_down="reject")) as nc,
        nc.subscribe("jobs") as jobs,
    ):
        peer.refuse()
        peer.cut()
        await nc.wait_state(State.RECONNECTING)
        with pytest.raises(Disconnected):
            await jobs.drain()
        peer.resume()
        await nc.wait_state(State.CONNECTED)
        await nc.publish("jobs", b"still heard")
        assert (await jobs.receive()).data == b"still heard"
