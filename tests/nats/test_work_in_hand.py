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
@pytest.mark.parametrize("taking", ["receive", "receive_nowait", "receive_batch", "anext"])
@pytest.mark.parametrize("ending", ["asks", "leaves", "ends"])
async def test_a_message_is_in_hand_until_its_task_asks_leaves_or_ends(
    autojump_clock, whole_client, taking, ending
):
    async def work():
        match taking:
            case "receive_nowait":
                message = jobs.receive_nowait()
            case "receive_batch":
                [message] = await jobs.receive_batch(9)
            case _:
                message = await (jobs.receive() if taking == "receive" else anext(jobs))
        await message.respond(b"accepted")  # which settles nothing
        await trio.sleep(60)
        if ending == "asks":
            await anext(jobs, None)
        elif ending == "leaves":
            await jobs.aclose()
        if ending != "ends":
            await trio.sleep_forever()

    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        await nc.publish("jobs", reply="answers")
        await nc.flush()
        nursery.start_soon(work)
        await wait_all_tasks_blocked()
        await (nc if whole_client else jobs).drain()
        assert trio.current_time() == 60


async def test_a_task_that_ended_long_ago_is_not_waited_for_and_not_kept(autojump_clock):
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
        assert sum(task() is not None for task in tasks) < 20
        await nc.drain()
        assert trio.current_time() == 0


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
            await look_up()

    results = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs")
        nursery.start_soon(nc.drain)
        await trio.sleep(1)
        with pytest.raises(ClientClosed, match="draining"):
            await look_up()
        await nc.wait_state(State.CLOSED)
    assert results == [b"found"] * 4


@pytest.mark.parametrize(("looping", "subject"), [(True, "side"), (True, None), (False, None)])
async def test_what_a_job_had_opened_for_itself_lasts_as_long_as_the_job(
    autojump_clock, looping, subject
):
    async def handle():
        async with nc.subscribe(subject or nc.new_inbox()) as replies:
            await nc.publish("lookup", b"10", reply=replies.subject)
            results.append((await replies.receive()).data)

    async def work():
        if looping:
            async for _ in jobs:
                await handle()
        else:
            await jobs.receive()
            await handle()

    results = []
    async with clients() as (nc, _, nursery), nc.subscribe("jobs") as jobs:
        nursery.start_soon(work)
        await nc.publish("jobs")
        await trio.sleep(1)
        await nc.drain()
        assert (results, trio.current_time()) == ([b"found"], 10)


@pytest.mark.parametrize("iterates", [False, True])
async def test_a_task_that_holds_a_message_still_has_its_endless_loop_ended(
    autojump_clock, iterates
):
    async def main(task_status):
        async with nc.subscribe("settings") as settings:
            await nc.publish("settings")
            await (anext(aiter(settings)) if iterates else settings.receive())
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


@pytest.mark.parametrize("whole_client", [False, True])
async def test_an_unread_subscription_holds_it_up_only_with_a_backlog(autojump_clock, whole_client):
    async def read_late():
        await trio.sleep(100)
        await full.receive()

    async with (
        clients() as (nc, _, nursery),
        nc.subscribe("empty") as empty,
        nc.subscribe("full") as full,
    ):
        await nc.publish("full")
        nursery.start_soon(read_late)
        await empty.drain()
        assert trio.current_time() == 0
        await (nc if whole_client else full).drain()
        assert trio.current_time() == 100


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


async def test_unsubscribing_leaves_in_hand_what_other_tasks_have(autojump_clock):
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
