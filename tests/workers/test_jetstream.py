"""What only JetStream has: ack_wait, max_deliver, the server's delays and stored dead letters."""

import pytest
import trio

from moonlink import NoResponders, PermissionDenied, Reject, State, Worker, nats
from tests.jetstream.helpers import durable, newest, newest_and_peer, reaches, store
from tests.jetstream.peer import connect_to
from tests.support import eventually, nats_cluster, real_nats_server
from tests.workers.rigs import QUICKLY, ignore


async def nothing(message):
    pass


async def reject(message):
    raise Reject("no")


@pytest.mark.parametrize("outage", [False, True])
async def test_a_job_that_outlasts_ack_wait_is_not_delivered_again(js, proxy, outage):
    runs = []

    async def handle(message):
        runs.append(message.metadata.num_delivered)
        if outage:
            proxy.refuse()
            proxy.cut()
            await trio.sleep(0.5)  # Past the first keep-alive.
            proxy.resume()
        await trio.sleep(2.5)

    observer = await durable(js, ack_wait=1.2)
    await store(js, 1)
    worker = Worker(handle)
    async with connect_to(proxy, reconnect=QUICKLY) as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await nats.JetStream(nc).consumer("S", "c"))
        await eventually(lambda: worker.statistics().done)
        await worker.stop()
    assert runs == [1]
    assert (await observer.info()).num_ack_pending == 0


@pytest.mark.parametrize("how", ["stop", "drain"])
async def test_stopping_costs_the_waiting_jobs_no_attempt(js, server, how):
    gate = trio.Event()

    async def handle(message):
        await gate.wait()

    observer = await durable(js, max_deliver=2)
    await store(js, 50)
    worker = Worker(handle, concurrency=4)
    async with connect_to(server) as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await nats.JetStream(nc).consumer("S", "c"))
        await eventually(lambda: worker.statistics().running == 4)
        nursery.start_soon(worker.stop if how == "stop" else nc.drain)
        await trio.testing.wait_all_tasks_blocked()
        gate.set()
    await reaches(observer, num_pending=46, num_ack_pending=0)
    assert (await observer.info()).delivered.consumer_seq == 4


async def test_a_retry_takes_no_place_and_outlives_its_worker(js):
    runs = []

    async def handle(message):
        runs.append((message.data, message.metadata.num_delivered))
        if runs == [(b"0", 1)]:
            raise KeyError

    consumer = await durable(js)
    await store(js, 2)
    for _ in range(2):
        worker = Worker(handle, concurrency=1, retry=[1], on_error=ignore)
        async with trio.open_nursery() as nursery:
            await nursery.start(worker.serve, consumer)
            await eventually(lambda worker=worker: worker.statistics().done)
            await worker.stop()
    assert runs == [(b"0", 1), (b"1", 1), (b"0", 2)]


async def test_max_deliver_cuts_the_retries_short_and_the_job_is_still_buried(js):
    async def handle(message):
        raise KeyError

    consumer = await durable(js, max_deliver=2, filter_subject="s.a")
    expectations = {"Nats-Expected-Stream": "S", "Nats-Expected-Last-Sequence": "0"}
    await js.publish("s.a", b"job", msg_id="one", headers=expectations)
    worker = Worker(handle, retry=[0] * 5, dead_letter="s.dead", on_error=ignore)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().dead)
        await worker.stop()
    dead = await js.get_message("S", seq=2)
    assert (dead.subject, dead.data) == ("s.dead", b"job")
    assert {name.removeprefix("Moonlink-Dead-"): value for name, value in dead.headers.items()} == {
        "Reason": "KeyError",
        "Attempts": "2",
        "Origin": "s.a",
        "Stream": "S",
        "Consumer": "c",
        "Sequence": "1",
    }


async def test_a_job_whose_dead_letter_no_stream_stores_stays_on_the_server(js):
    errors = []
    consumer = await durable(js)
    await store(js, 1)
    worker = Worker(reject, dead_letter="nowhere", on_error=lambda _, e: errors.append(e))
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: len(errors) == 2)
        await worker.stop()
    assert isinstance(errors[1], NoResponders)
    assert "stays on the broker" in errors[1].__notes__[0]
    info = await consumer.info()
    assert (worker.statistics().dead, info.num_ack_pending, info.ack_floor.stream_seq) == (0, 1, 0)


async def test_a_dead_letter_that_is_denied_is_told_of():
    config = """authorization { users = [{
        user: u, password: p, permissions: { publish: { deny: ["s.dead"] } }
    }] }"""
    errors = []
    worker = Worker(reject, dead_letter="s.dead", on_error=lambda _, e: errors.append(type(e)))
    async with (
        real_nats_server(jetstream=True, config=config) as server,
        nats.connect(server.url, user="u", password="p") as nc,
        trio.open_nursery() as nursery,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
        await store(js, 1)
        await nursery.start(worker.serve, consumer := await durable(js))
        await eventually(lambda: len(errors) == 2)
        await worker.stop()
        assert (await consumer.info()).num_ack_pending == 1
    assert errors == [Reject, PermissionDenied]


@newest_and_peer
async def test_a_deleted_consumer_ends_the_worker_with_its_error(js):
    consumer = await durable(js)
    async with trio.open_nursery() as nursery:

        async def serve(task_status):
            with pytest.raises(nats.ConsumerNotFound):
                await Worker(nothing).serve(consumer, task_status=task_status)

        await nursery.start(serve)
        await reaches(consumer, num_waiting=1)
        await js.delete_consumer("S", "c")


@newest_and_peer
async def test_a_cumulative_ack_is_refused(js):
    with pytest.raises(ValueError, match="ack_policy='explicit'"):
        await Worker(nothing).serve(await durable(js, ack_policy="all"))


@newest_and_peer
async def test_it_stops_in_an_outage_and_says_what_may_come_again(js, proxy, caplog):
    async def handle(message):
        proxy.refuse()
        proxy.cut()
        await nc.wait_state(State.RECONNECTING)
        await worker.stop()

    await durable(js, ack_wait=0.3)
    await store(js, 1)
    worker = Worker(handle)
    async with connect_to(proxy) as nc:
        await worker.serve(await nats.JetStream(nc).consumer("S", "c"))
    assert "1 finished job(s) were not settled" in caplog.text


@pytest.mark.slow
async def test_killing_the_consumers_leader_loses_no_job():
    done = set()

    async def handle(message):
        done.add(int(message.data))
        if len(done) >= 10:
            await killed.wait()

    killed, worker = trio.Event(), Worker(handle, concurrency=4)
    async with (
        nats_cluster(jetstream=True) as cluster,
        nats.connect(cluster.urls) as nc,
        trio.open_nursery() as nursery,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], num_replicas=3))
        await store(js, 40)
        consumer = await durable(js, ack_wait=2)
        leader = (await consumer.info()).cluster.leader
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: len(done) >= 10)
        await cluster[int(leader[-1])].kill()
        killed.set()
        await eventually(lambda: len(done) == 40, timeout=45)
        await worker.stop()
    assert done == set(range(40))


@newest_and_peer
@pytest.mark.parametrize("max_deliver", [None, 1])
async def test_only_the_storing_of_a_dead_letter_is_tried_again(js, monkeypatch, max_deliver):
    async def on_error(message, error):
        errors.append(type(error))
        if isinstance(error, NoResponders):
            await js.create_stream(nats.StreamConfig(name="DEAD", subjects=["dead"]))

    monkeypatch.setattr("moonlink._workers.shift._BURIAL_PAUSE", 0.05)
    errors, worker = [], Worker(reject, dead_letter="dead", on_error=on_error)
    await store(js, 1)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await durable(js, max_deliver=max_deliver))
        await eventually(lambda: worker.statistics().dead)
        await worker.stop()
    assert errors == [Reject, NoResponders]
    assert (await js.get_message("DEAD", 1)).headers["Moonlink-Dead-Attempts"] == "1"


async def test_a_consumers_backoff_does_not_stretch_the_delays(js):
    async def handle(message):
        raise KeyError

    worker = Worker(handle, retry=[0.05] * 3, on_error=ignore)
    await store(js, 1)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await durable(js, backoff=[5, 600], max_deliver=9))
        await eventually(lambda: worker.statistics().dead)
        await worker.stop()
    assert worker.statistics().retried == 3


@newest_and_peer
async def test_retries_that_fill_max_ack_pending_are_told_of(js, caplog):
    async def handle(message):
        raise KeyError

    worker = Worker(handle, retry=[600], on_error=ignore)
    await store(js, 5)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await durable(js, max_ack_pending=3))
        await eventually(lambda: "raise max_ack_pending" in caplog.text)
        await worker.stop()
    assert worker.statistics().retried == 3


@newest_and_peer
async def test_a_core_dead_letter_that_a_stream_refuses_is_told_of(js, nc):
    await js.create_stream(nats.StreamConfig(name="DEAD", subjects=["dead"], max_msg_size=10))
    errors = []
    worker = Worker(reject, dead_letter="dead", on_error=lambda _, e: errors.append(str(e)))
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("job"))
        await nc.publish("job", b"")
        await worker.stop()
    assert "size exceeds" in errors[1]
    assert worker.statistics().dead == 0


@newest
async def test_a_nak_in_doubt_is_not_repeated_onto_the_next_delivery(js, nc, proxy):
    async def handle(message):
        runs.append(message.metadata.num_delivered)
        proxy.pause()
        raise KeyError

    runs, worker = [], Worker(handle, retry=[600], on_error=ignore)
    await durable(js)
    await store(js, 1)
    async with connect_to(proxy) as theirs, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await nats.JetStream(theirs).consumer("S", "c"))
        await eventually(lambda: worker.statistics().retried)
        await trio.testing.wait_all_tasks_blocked()
        async with nc.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_NAKED.>") as naks:
            proxy.cut()
            proxy.resume()
            await eventually(lambda: theirs.statistics().reconnects)
            await worker.stop()
            await js.account_info()
            assert (runs, naks.pending) == ([1], 0)
