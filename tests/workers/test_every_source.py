"""One handler, and the same fate for each job, on JetStream, Core NATS and the STOMP brokers."""

from dataclasses import replace

import pytest
import trio

from moonlink import Reject, Timeout, Worker, WorkerStatistics
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import JETSTREAM, STOMP, bodies, ignore, on_acknowledging, working


def counts(**given):
    return WorkerStatistics(
        **{"running": 0, "done": 0, "retried": 0, "dead": 0, "timed_out": 0} | given
    )


async def test_each_job_runs_once_and_no_more_than_concurrency_at_a_time(rig):
    seen, gate = [], trio.Event()

    async def handle(message):
        seen.append((message.data, message.headers["Tenant"]))
        assert worker.statistics().running <= 4
        await gate.wait()

    worker = Worker(handle, concurrency=4, retry=[])
    async with working(rig, worker):
        await rig.put(*bodies(30), headers={"Tenant": "a"})
        await eventually(lambda: worker.statistics().running == 4)
        gate.set()
        await eventually(lambda: worker.statistics().done == 30)
    assert sorted(seen) == [(body, "a") for body in sorted(bodies(30))]
    assert worker.statistics() == counts(done=30)
    await rig.assert_left(0)


async def test_a_job_that_keeps_failing_becomes_a_dead_letter(rig):
    errors = []

    async def handle(message):
        raise KeyError("id")

    worker = Worker(
        handle,
        retry=[0.01, 0.02],
        dead_letter=rig.dead_letter,
        on_error=lambda message, error: errors.append((message.data, type(error))),
    )
    async with working(rig, worker):
        await rig.put(b"\0\xff", headers={"Tenant": "a", "Nats-Msg-Id": "1"})
        dead = await rig.next_dead()
    assert errors == [(b"\0\xff", KeyError)] * 3
    assert (dead.data, dead.headers["Tenant"]) == (b"\0\xff", "a")
    notes = [dead.headers[f"Moonlink-Dead-{name}"] for name in ("Reason", "Attempts", "Origin")]
    assert notes == ["KeyError: 'id'", "3", rig.origin]
    assert worker.statistics() == counts(retried=2, dead=1)
    await rig.assert_left(0)


async def test_a_rejection_is_a_dead_letter_at_once_and_its_reason_stays_text(rig):
    async def handle(message):
        if message.data == b"own words":
            raise Reject("Müller\r\nPUB x 0\0", code=422)
        async with trio.open_nursery():
            raise UnicodeError("no text")

    worker = Worker(handle, dead_letter=rig.dead_letter, reject_on=[ValueError], on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(b"own words")
        first = (await rig.next_dead()).headers
        await rig.put(b"by type")
        second = (await rig.next_dead()).headers
        assert client.statistics().reconnects == 0
    assert first["Moonlink-Dead-Reason"] == r"M\xfcller\r\nPUB x 0\x00"
    assert (first["Moonlink-Dead-Code"], first["Moonlink-Dead-Attempts"]) == ("422", "1")
    assert second["Moonlink-Dead-Reason"] == "UnicodeError: no text"
    assert worker.statistics() == counts(dead=2)
    await rig.assert_left(0)


async def test_a_run_that_passes_the_timeout_is_repeated(rig):
    errors = []

    async def handle(message):
        if not errors:
            await trio.sleep_forever()

    worker = Worker(handle, timeout=0.05, retry=[0], on_error=lambda _, e: errors.append(type(e)))
    async with working(rig, worker):
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done)
    assert errors == [Timeout]
    assert worker.statistics() == counts(done=1, retried=1, timed_out=1)
    await rig.assert_left(0)


async def test_with_dead_letter_false_the_broker_gives_up_and_the_log_tells(rig, caplog):
    async def handle(message):
        raise Reject("no id")

    worker = Worker(handle, dead_letter=False)
    async with working(rig, worker):
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().dead)
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [Reject]
    await rig.assert_left(0)
    if hasattr(rig, "own_dead_letters"):
        assert not await rig.own_dead_letters()


@on_acknowledging
async def test_a_handler_may_settle_its_message_itself(rig):
    async def handle(message):
        await message.ack()
        if message.data == b"1":
            raise KeyError

    worker = Worker(handle, retry=[0], on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(*bodies(3))
        await eventually(lambda: worker.statistics().done == 2)
        assert client.statistics().reconnects == 0
    assert worker.statistics() == counts(done=2)
    await rig.assert_left(0)


@on_acknowledging
async def test_cancelled_jobs_go_back_and_are_not_buried(rig):
    async def handle(message):
        try:
            await trio.sleep_forever()
        finally:
            if message.data == b"0":
                raise OSError("the clean-up failed")

    worker = Worker(handle, retry=[], dead_letter=rig.dead_letter, on_error=ignore)
    await rig.put(*bodies(3))
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await eventually(lambda: worker.statistics().running == 3)
        nursery.cancel_scope.cancel()
    assert worker.statistics() == counts()
    await rig.assert_left(3)


@on_acknowledging
@pytest.mark.parametrize("how", ["stop", "drain"])
async def test_stopping_finishes_the_running_jobs_and_starts_no_other(rig, how):
    gate = trio.Event()

    async def handle(message):
        await gate.wait()

    worker = Worker(handle, concurrency=4)
    await rig.put(*bodies(20))
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await eventually(lambda: worker.statistics().running == 4)
        nursery.start_soon(worker.stop if how == "stop" else client.drain)
        await trio.testing.wait_all_tasks_blocked()
        gate.set()
    assert worker.statistics() == counts(done=4)
    await rig.assert_left(16)


@on("core")
@pytest.mark.parametrize("how", ["stop", "drain"])
async def test_what_cannot_be_given_back_is_run_first(rig, how):
    gate = trio.Event()

    async def handle(message):
        await gate.wait()

    worker = Worker(handle, concurrency=4)
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await client.flush()
        await rig.put(*bodies(20))
        nursery.start_soon(worker.stop if how == "stop" else client.drain)
        await trio.testing.wait_all_tasks_blocked()
        gate.set()
    assert worker.statistics() == counts(done=20)


@on(*JETSTREAM, "core")
@pytest.mark.parametrize("moment", ["under the job", "under the ack"])
async def test_on_nats_a_cut_link_repeats_no_job(rig, moment):
    runs = []

    async def handle(message):
        runs.append(message.data)
        if moment == "under the job":
            rig.proxy.cut()
            await eventually(lambda: client.statistics().reconnects)
        else:
            rig.proxy.pause()

    worker = Worker(handle)
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done)
        await trio.testing.wait_all_tasks_blocked()
        rig.proxy.cut()
        rig.proxy.resume()
        await eventually(lambda: client.statistics().reconnects)
    assert runs == [b"job"]
    await rig.assert_left(0)


@on(*STOMP)
@pytest.mark.parametrize("ending", ["returns", "raises"])
async def test_on_stomp_a_job_that_outlives_its_link_is_not_run_again(rig, ending):
    runs = []

    async def handle(message):
        runs.append(message.data)
        if message.data == b"job":
            rig.proxy.cut()
            await eventually(lambda: client.statistics().messages_received == 2)
            await rig.put(b"next")
            if ending == "raises":
                raise Reject("no")

    worker = Worker(handle, concurrency=2, dead_letter=rig.dead_letter, on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: b"next" in runs)
        if ending == "raises":
            assert (await rig.next_dead()).data == b"job"
        else:
            await eventually(lambda: worker.statistics().done == 2)
    assert runs == [b"job", b"next"]
    await rig.assert_left(0)


@on_acknowledging
async def test_links_cut_again_and_again_lose_no_job_and_the_exit_is_clean(rig):
    done = set()

    async def handle(message):
        is_first_run = message.data not in done
        done.add(message.data)
        await trio.lowlevel.checkpoint()
        if is_first_run and message.data in (b"10", b"25", b"40"):
            rig.proxy.cut()

    if hasattr(rig, "js"):  # What a cut takes on its way here comes again after ack_wait.
        await rig.js.update_consumer("S", replace((await rig.consumer.info()).config, ack_wait=0.5))
    worker = Worker(handle, concurrency=4)
    await rig.put(*bodies(50))
    async with working(rig, worker) as client:
        await eventually(lambda: len(done) == 50)
        await eventually(lambda: client.statistics().reconnects)
    async with working(rig, worker):  # For those whose ack was cut off.
        await rig.put(b"last")
        await eventually(lambda: b"last" in done)
    assert done == {*bodies(50), b"last"}
