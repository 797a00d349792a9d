"""A drain finishes the work under way, and leaves the others on the broker."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import ClientClosed, Disconnected, Reconnect, State
from tests.stomp.helpers import connect, fill, leftovers

Q = "/queue/a"


def commands(script):
    return [f.command for f in script.line.frames[2:] if f.command not in ("BEGIN", "ABORT")]


@pytest.mark.parametrize("whole_client", [False, True])
@pytest.mark.parametrize("mode", ["client-individual", "client"])
async def test_each_message_is_finished_once_or_still_on_the_broker(
    broker, queue, mode, whole_client
):
    async def work():
        async for message in jobs:
            begun.append(message.data)
            if len(begun) == 4:
                all_busy.set()
            await may_finish.wait()
            await message.ack()

    bodies, begun = await fill(broker, queue, 50), []
    all_busy, may_finish = trio.Event(), trio.Event()
    async with (
        connect(broker) as client,
        client.subscribe(queue, ack=mode) as jobs,
        trio.open_nursery() as nursery,
    ):
        for _ in range(4):
            nursery.start_soon(work)
        await all_busy.wait()
        nursery.start_soon((client if whole_client else jobs).drain)
        await wait_all_tasks_blocked()
        may_finish.set()
    assert begun == bodies[:4]
    assert sorted(await leftovers(broker, queue, 46)) == sorted(bodies[4:])


async def test_in_auto_mode_all_that_was_accepted_is_handed_out_first(broker, queue):
    async def work():
        async for message in jobs:
            finished.append(message.data)

    finished = []
    async with connect(broker) as client, client.subscribe(queue, ack="auto") as jobs:
        bodies = await fill(broker, queue, 50)
        while jobs.pending < 50:
            await client.rtt()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(client.drain)
            await client.wait_state(State.DRAINING)
            nursery.start_soon(work)
    assert (finished, await leftovers(broker, queue)) == (bodies, [])


async def test_in_auto_mode_what_comes_before_the_receipt_is_accepted(script, clock):
    async with script.connect() as client, client.subscribe(Q, ack="auto") as jobs:
        script.ignored.add("UNSUBSCRIBE")
        with trio.move_on_after(1) as waiting:
            await jobs.drain()
        script.line.deliver(jobs, b"in flight")
        script.line.confirm(script.line.of("UNSUBSCRIBE")[0])
        assert [message.data async for message in jobs] == [b"in flight"]
    assert waiting.cancelled_caught
    assert commands(script) == ["UNSUBSCRIBE", "DISCONNECT"]


@pytest.mark.parametrize("settling", ["ack", "nack", "transaction"])
async def test_a_message_that_was_passed_on_is_waited_for_until_it_is_settled(
    script, clock, settling
):
    async def work():
        async for message in jobs:
            nursery.start_soon(handle, message)

    async def handle(message):
        await trio.sleep(1)
        if settling == "transaction":
            async with client.transaction() as transaction:
                await transaction.ack(message)
        else:
            await getattr(message, settling)()
        await trio.sleep_forever()

    async with (
        script.connect(close_timeout=2) as client,
        client.subscribe(Q) as jobs,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work)
        script.line.deliver(jobs, b"1")
        await wait_all_tasks_blocked()
        await client.drain()
        assert (trio.current_time(), client.state) == (1, State.CLOSED)
        nursery.cancel_scope.cancel()
    settlement = ["ACK", "COMMIT"] if settling == "transaction" else [settling.upper()]
    assert commands(script) == [*settlement, "UNSUBSCRIBE", "DISCONNECT"]


async def test_a_handler_may_drain_its_subscription_and_acknowledge_afterwards(script, clock):
    async with script.connect() as client, client.subscribe(Q) as jobs:
        script.line.deliver(jobs, b"1", b"2")
        async for message in jobs:
            await jobs.drain()
            script.line.deliver(jobs, b"3")
            await message.ack(receipt=True)
        await client.flush()
        assert commands(script) == ["ACK", "UNSUBSCRIBE"]


async def test_only_a_task_at_work_may_subscribe(script, clock):
    async def work():
        async for message in jobs:
            await client.wait_state(State.DRAINING)
            async with client.subscribe("/queue/side"):
                await trio.sleep(10)
            await message.ack()

    async with (
        script.connect() as client,
        client.subscribe(Q) as jobs,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(work)
        script.line.deliver(jobs, b"1")
        await wait_all_tasks_blocked()
        nursery.start_soon(client.drain)
        await trio.sleep(1)
        with pytest.raises(ClientClosed, match="draining"):
            await client.subscribe(Q).__aenter__()
        await client.send(Q, b"still allowed")
    assert len(script.line.of("ACK")) == 1


async def test_a_lost_link_fails_a_subscriptions_drain_and_it_is_not_restored(script, clock):
    async def cut_during_the_job():
        await jobs.receive()
        await trio.sleep(1)
        script.line.hang_up()
        await trio.sleep(10)

    async with (
        script.connect(reconnect=Reconnect()) as client,
        client.subscribe(Q) as jobs,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(cut_during_the_job)
        script.line.deliver(jobs, b"1")
        await wait_all_tasks_blocked()
        with pytest.raises(Disconnected):
            await jobs.drain()
        assert trio.current_time() == 1
    assert (len(script.lines), script.line.of("SUBSCRIBE")) == (2, [])


async def test_in_a_rejected_outage_a_subscriptions_drain_changes_nothing(script, clock):
    policy = Reconnect(when_down="reject")
    async with script.connect(reconnect=policy) as client, client.subscribe(Q) as jobs:
        script.line.hang_up()
        await client.wait_state(State.RECONNECTING)
        with pytest.raises(Disconnected):
            await jobs.drain()
        await client.wait_state(State.CONNECTED)
        script.line.deliver(jobs, b"1")
        assert (await jobs.receive()).data == b"1"
