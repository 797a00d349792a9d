"""The worker's rule, with no option set, on every source that can keep a job."""

import itertools
import sys
from contextlib import nullcontext, suppress

import pytest
import trio

from moonlink import Disconnected, MoonlinkError, NoResponders, Unconfirmed, Worker, nats
from moonlink._engine.handler import running_handler, running_jobs
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import (
    JETSTREAM,
    REAL_STOMP,
    bodies,
    fail,
    ignore,
    on_acknowledging,
    on_the_mock_clock,
    reject,
    sleep_until,
    until_deployed_again,
    working,
)


@on_the_mock_clock
@pytest.mark.parametrize(
    ("outage", "count"), [(120, 40), pytest.param(6 * 3600, 40, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(240)
async def test_after_an_outage_every_job_is_done(rig, outage, count):
    async def handle(message):
        if trio.current_time() < back_at:
            raise OSError("the database is down")
        done.append(message.data)

    done, back_at = [], trio.current_time() + outage
    await rig.put(*bodies(count))
    async with working(rig, Worker(handle, on_error=ignore)):
        await sleep_until(lambda: len(done) >= count, outage + 900)
    assert sorted(done) == sorted(bodies(count))
    assert not await rig.own_dead_letters()
    await rig.assert_none_waits()


@on("activemq-peer")
@pytest.mark.slow
async def test_the_default_delays_grow_to_ten_minutes_and_last_about_a_day(rig):
    async def handle(message):
        times.append(trio.current_time())
        raise KeyError

    times, worker = [], Worker(handle, on_error=ignore)
    await rig.put(b"job")
    async with rig.connect(heartbeat=None) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await sleep_until(lambda: worker.statistics().dead, 26 * 3600)
        await worker.stop()
    delays = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert 0.7 < delays[0] < 1.1
    assert delays[:9] == sorted(delays[:9])
    assert 440 < min(delays[10:]) < 500 < 550 < max(delays) < 601
    assert 22 * 3600 < sum(delays) < 26 * 3600


@on_the_mock_clock
@pytest.mark.parametrize("count", [300, pytest.param(10_000, marks=pytest.mark.slow)])
@pytest.mark.timeout(240)
async def test_waiting_jobs_hold_up_no_others(rig, count):
    async def handle(message):
        if int(message.data) % 2:
            raise KeyError

    if hasattr(rig, "js") and count < 1000:
        await rig.js.update_consumer("S", nats.ConsumerConfig(durable_name="c", max_ack_pending=50))
    worker = Worker(handle, on_error=ignore)
    await rig.put(*bodies(count))
    async with working(rig, worker):
        await sleep_until(lambda: worker.statistics().done == count // 2, 60)
    assert worker.statistics().dead == 0


@on_the_mock_clock
async def test_the_count_and_the_time_due_survive_restarts(rig):
    async def handle(message):
        times.append(trio.current_time())
        raise KeyError

    times = []
    await rig.put(b"job")
    for _ in range(10):
        async with until_deployed_again(rig, Worker(handle, retry=[400, 1500], on_error=ignore)):
            await trio.sleep(250)
    assert [round(b - a) for a, b in itertools.pairwise(times)] == [400, 1500]
    [letter] = await rig.own_dead_letters()
    assert letter.headers["Moonlink-Dead-Attempts"] == "3"
    await rig.assert_none_waits()


@on_the_mock_clock
async def test_a_huge_delay_is_waited_for(rig):
    worker = Worker(fail, retry=[1e10], on_error=ignore)
    await rig.put(b"job")
    async with working(rig, worker):
        await trio.sleep(3000)
    assert (worker.statistics().retried, worker.statistics().dead) == (1, 0)


@on_acknowledging
async def test_deploys_count_neither_as_failures_nor_as_crashes(rig):
    async def handle(message):
        runs.append(message.data)
        if len(runs) <= 2 * 7:
            await trio.sleep_forever()
        if runs.count(message.data) == 8:
            raise KeyError

    runs = []
    await rig.put(*bodies(2))
    for _ in range(7):
        async with until_deployed_again(rig, worker := Worker(handle, retry=[0], on_error=ignore)):
            await eventually(lambda: worker.statistics().running == 2)  # So neither runs alone.
    async with working(rig, worker):
        await eventually(lambda: worker.statistics().done == 2)
    assert not await rig.own_dead_letters()
    await rig.assert_none_waits()


@on_acknowledging
async def test_a_retry_and_a_dead_letter_have_all_of_the_job(rig, caplog):
    async def handle(message):
        origin = getattr(message, "subject", None) or message.destination
        seen.append((origin, sorted(message.headers.items()), message.data))
        raise KeyError

    seen, worker = [], Worker(handle, retry=[0, 0.05], on_error=ignore)
    headers = {"Tenant": "a:b", "Nats-Msg-Id": "1", "Moonlink-Attempts": "99", "priority": "3"}
    async with working(rig, worker):
        await rig.put(b"\0\xff", headers=headers)
        await eventually(lambda: worker.statistics().dead)
    assert seen == [seen[0]] * 3
    assert headers.items() <= set(seen[0][1])
    [letter] = await rig.own_dead_letters()
    assert (letter.data, letter.headers["Tenant"]) == (b"\0\xff", "a:b")
    assert (getattr(letter, "subject", None) or rig.own_place) in caplog.text
    await rig.assert_left(0)
    await rig.assert_none_waits()


@on_acknowledging
async def test_a_handlers_own_nak_is_a_failed_run(rig):
    async def handle(message):
        await (message.nak(delay=0.01) if hasattr(message, "nak") else message.nack())

    errors = []
    worker = Worker(handle, retry=[0.01, 0.01], on_error=lambda _, e: errors.append(str(e)))
    async with working(rig, worker):
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().dead)
    assert errors == ["the handler asked for the job to be delivered again"] * 3
    assert (worker.statistics().done, len(await rig.own_dead_letters())) == (0, 1)


@on_acknowledging
@pytest.mark.parametrize("through", ["its own client", "another"])
async def test_an_output_that_is_cut_off_fails_the_job_and_not_the_clients_exit(rig, through):
    async def handle(message):
        if not errors:
            rig.proxy.pause()
        await rig.send(sender, rig.dead_letter, b"output")
        is_sent.set()

    errors, is_sent = [], trio.Event()
    worker = Worker(handle, retry=[0.05], on_error=lambda _, e: errors.append(e))
    async with (
        rig.connect() as sender,
        rig.connect(rig.server) if through == "another" else nullcontext(sender) as client,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(worker.serve, await rig.source(client))
        await client.flush()
        await rig.put(b"job")
        await is_sent.wait()
        await trio.testing.wait_all_tasks_blocked()
        rig.proxy.cut()
        rig.proxy.resume()
        await eventually(lambda: worker.statistics().done)
        await worker.stop()
    assert "a message that it sent was not confirmed" in errors[0].__notes__[0]
    assert worker.statistics().retried == 1
    assert (await rig.next_dead()).data == b"output"


@on("jetstream-peer", "activemq-peer", "rabbitmq4")
@pytest.mark.parametrize("is_cut", [False, True])
async def test_a_client_that_a_handler_opens_reports_for_itself(rig, kind, is_cut):
    async def handle(message):
        with pytest.raises(Unconfirmed) if is_cut else nullcontext():
            async with rig.connect() as own:
                if is_cut:
                    rig.proxy.pause()
                await rig.send(own, "out" if kind in JETSTREAM else "/topic/out", b"")
                await trio.testing.wait_all_tasks_blocked()
                if is_cut:
                    rig.proxy.cut()

    errors = []
    worker = Worker(handle, retry=[600], on_error=lambda _, e: errors.append(e))
    async with rig.connect(rig.server) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await rig.put(b"job")
        await eventually(lambda: errors or worker.statistics().done)
        await worker.stop()
    assert errors == []


@on("jetstream")
async def test_a_handlers_thread_may_have_a_trio_run_and_a_client_of_its_own(rig):
    async def publish():
        async with nats.connect(rig.server.url) as own:
            await own.submit_request(rig.dead_letter, b"output")

    async def handle(message):
        await trio.to_thread.run_sync(trio.run, publish)
        seen.extend(running_handler.get().outputs)

    seen, worker = [], Worker(handle)
    async with working(rig, worker):
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done)
    assert (seen, running_jobs) == ([], {})


@on("activemq", "activemq-peer")
async def test_a_job_runs_again_if_its_output_and_its_own_ack_were_cut_off(rig):
    async def handle(message):
        if not is_sent.is_set():
            rig.proxy.pause()
        await rig.send(client, rig.dead_letter, b"output")
        await message.ack()
        is_sent.set()

    is_sent, worker = trio.Event(), Worker(handle, on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await is_sent.wait()
        await trio.testing.wait_all_tasks_blocked()
        rig.proxy.cut()
        rig.proxy.resume()
        await eventually(lambda: worker.statistics().done)
        with suppress(MoonlinkError):  # The first ack is reported.
            await client.flush()
    assert [each.data for each in await rig.take_all(rig.dead_letter)] == [b"output"]


@on("activemq-peer")
async def test_a_job_whose_link_was_lost_while_it_waited_is_not_run_for_that_delivery(rig):
    async def handle(message):
        is_first = not started.is_set()
        started.set()
        await trio.sleep(10 if is_first else 0)
        await message.ack()

    started, errors = trio.Event(), []
    worker = Worker(handle, on_error=lambda _, e: errors.append(type(e)))
    async with working(rig, worker):
        await rig.put(b"job")
        await started.wait()
        for _ in range(2):  # The second delivery waits for the first run, and loses its link too.
            await trio.sleep(3)
            rig.proxy.cut()
        await sleep_until(lambda: worker.statistics().done, 100)
    assert errors == [Disconnected]


@on(*JETSTREAM)
@pytest.mark.parametrize(
    "how", ["left", "caught", "left after a wait", "cancelled", "left beside another"]
)
async def test_a_request_that_a_handler_leaves_under_way_is_an_output(rig, how):
    async def handle(message):
        ticket = await client.submit_request("nobody")
        if how == "cancelled":
            ticket.cancel()
        elif how == "caught":
            with pytest.raises(NoResponders):
                await ticket.confirmed()
        elif how == "left after a wait":
            await ticket.wait()
        elif how == "left beside another":
            with pytest.raises(nats.PublishFailed):
                async with nats.JetStream(client).publisher() as publisher:
                    await publisher.publish("nobody")

    errors = []
    worker = Worker(handle, retry=[600], on_error=lambda _, e: errors.append(type(e)))
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: errors or worker.statistics().done)
    assert errors == ([NoResponders] if how.startswith("left") else [])


@on("jetstream-peer")
@pytest.mark.parametrize("how", ["untracked", "caught from the ticket", "caught from flush"])
async def test_outputs_that_a_job_does_not_depend_on(rig, how):
    async def handle(message):
        rig.proxy.pause()
        ticket = await client.publish("out", tracked=how != "untracked")
        await ticket.written()
        rig.proxy.cut()
        rig.proxy.resume()
        if how != "untracked":
            with pytest.raises(MoonlinkError):
                await (client.flush() if how.endswith("flush") else ticket.confirmed())

    worker = Worker(handle, on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await trio.sleep(5)
        await worker.stop()
        await client.aclose()
    assert (worker.statistics().done, worker.statistics().retried) == (1, 0)


@on(*JETSTREAM)
async def test_a_shared_publishers_refused_message_fails_the_job(rig):
    async def handle(message):
        await publisher.publish("dead.a", b"", expected_last_seq=99)

    errors = []
    worker = Worker(handle, retry=[], on_error=lambda _, e: errors.append(type(e)))
    async with working(rig, worker) as client:
        with pytest.raises(nats.PublishFailed):  # noqa: PT012
            async with nats.JetStream(client).publisher() as publisher:
                await rig.put(b"job")
                await eventually(lambda: worker.statistics().dead)
    assert errors == [nats.WrongLastSequence]


@on("jetstream", "activemq", "jetstream-peer", "activemq-peer")
async def test_each_letter_is_stored_once_wherever_the_link_is_cut(rig, monkeypatch):
    def cut_soon(message, error):
        if message.data not in cut:
            cut.add(message.data)
            nursery.start_soon(cut_after, int(message.data) * 3)

    async def cut_after(passes):
        for _ in range(passes):
            await trio.lowlevel.checkpoint()
        rig.proxy.cut()

    async def are_all_stored():
        for letter in await rig.own_dead_letters():
            letters[getattr(letter, "subject", None) or letter] = letter.data
        return len(letters) >= 12

    monkeypatch.setattr("moonlink._workers.policy._FIRST_PAUSE", 0.05)
    if hasattr(rig, "js"):
        await rig.js.update_consumer("S", nats.ConsumerConfig(durable_name="c", ack_wait=0.5))
    cut, letters, worker = set(), {}, Worker(reject, concurrency=1, on_error=cut_soon)
    async with working(rig, worker), trio.open_nursery() as nursery:
        await rig.put(*bodies(12))
        await eventually(are_all_stored)
    await are_all_stored()
    assert sorted(letters.values()) == sorted(bodies(12))


_DEADLY = """
import os, sys, trio
from moonlink import Worker, nats, stomp

async def handle(message):
    if message.data == b"4":
        await trio.sleep(float(sys.argv[3]))
        os._exit(1)
    await trio.sleep(0.1)
    os.write(1, message.data + b" ")

async def main():
    worker = Worker(handle, on_error=lambda _, error: os.write(1, b"dead "))
    if sys.argv[1].startswith("nats"):
        async with nats.connect(sys.argv[1]) as nc:
            await worker.serve(await nats.JetStream(nc).consumer("S", "c"))
    async with stomp.connect(sys.argv[1], user="test", password="secret") as client:
        await worker.serve(client.subscribe(sys.argv[2]))

trio.run(main)
"""


async def survive_a_deadly_job(rig, source, delay):
    heard = set()
    for _ in range(1 + 8):
        command = [sys.executable, "-c", _DEADLY, rig.server.url, source, str(delay)]
        child = await trio.lowlevel.open_process(command, stdout=-1)
        try:
            async for data in child.stdout:
                heard.update(data.split())
                if len(heard) == 10:
                    [letter] = await eventually(rig.own_dead_letters)
                    return letter
        finally:
            child.kill()
            await child.stdout.aclose()
            await child.wait()
    pytest.fail(f"after eight restarts, only these are done: {heard}")


@on("jetstream", *REAL_STOMP)
@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("delay", [0, 0.05])
@pytest.mark.parametrize("is_limited", [False, True])
async def test_a_job_that_kills_its_process_becomes_a_dead_letter(rig, kind, delay, is_limited):
    source = rig.origin
    if kind == "jetstream":
        limit = 3 if is_limited else None
        config = nats.ConsumerConfig(durable_name="c", ack_wait=1, max_deliver=limit)
        await rig.js.update_consumer("S", config)
    if is_limited and kind.startswith("rabbitmq"):
        source = f"/amq{rig.origin}"
        await rig.put(*bodies(10), headers={"x-queue-type": "quorum"})
    else:
        await rig.put(*bodies(10))
    letter = await survive_a_deadly_job(rig, source, delay)
    assert letter.data == b"4"
    assert letter.headers["Moonlink-Dead-Reason"].startswith("the job kills its process")
