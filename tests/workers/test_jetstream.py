"""What only JetStream has: ack_wait, max_deliver, the server's delays and stored dead letters."""

import json
import random
import re
import time
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta

import pytest
import trio

from moonlink import (
    NoResponders,
    PermissionDenied,
    Reject,
    State,
    Worker,
    nats,
)
from moonlink.nats._jetstream import job_store
from tests.jetstream.helpers import durable, newest, newest_and_peer, reaches, store
from tests.jetstream.peer import PEER, connect_to
from tests.stomp.helpers import on
from tests.stores.test_mishaps import cut_at
from tests.support import eventually, real_nats_cluster, real_nats_server
from tests.workers.rigs import (
    JOBS,
    QUICKLY,
    fail,
    ignore,
    nothing,
    reject,
    stored,
    until_deployed_again,
    working,
)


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
    notes = {name[14:]: value for name, value in dead.headers.items() if "-Dead-" in name}
    assert dead.headers["Moonlink-Original-Nats-Msg-Id"] == "one"
    assert datetime.fromisoformat(notes.pop("Time")) >= dead.time - timedelta(seconds=60)
    assert notes == {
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


@pytest.mark.parametrize("is_noticed", [False, True])
async def test_the_acks_of_a_batch_outlast_a_lost_link(js, proxy, is_noticed):
    async def handle(messages):
        runs.extend(message.data for message in messages)
        proxy.refuse()
        proxy.cut()
        if is_noticed:
            await nc.wait_state(State.RECONNECTING)

    runs, observer = [], await durable(js)
    await store(js, 300)
    worker = Worker(handle, batch=300, linger=60)
    async with connect_to(proxy, reconnect=QUICKLY) as nc, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await nats.JetStream(nc).consumer("S", "c"))
        await eventually(lambda: worker.statistics().done == 300)
        await nc.wait_state(State.RECONNECTING)
        assert (await observer.info()).num_ack_pending == 300
        proxy.resume()
        await reaches(observer, num_ack_pending=0)
        await worker.stop()
    assert runs == [b"%d" % number for number in range(300)]


async def test_acks_that_are_denied_are_told_of(caplog):
    worker = Worker(nothing, batch=3, linger=60)
    async with (
        with_a_limited_user('"$JS.API.>"') as (js, consumer),
        trio.open_nursery() as nursery,
    ):
        await store(js, 3)
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().done == 3)
        await worker.stop()
    assert caplog.text.count("a job may not have been settled") == 3


@pytest.mark.slow
async def test_killing_the_consumers_leader_loses_no_job():
    done = set()

    async def handle(message):
        done.add(int(message.data))
        if len(done) >= 10:
            await killed.wait()

    killed, worker = trio.Event(), Worker(handle, concurrency=4)
    async with (
        real_nats_cluster() as cluster,
        nats.connect(cluster.urls) as nc,
        trio.open_nursery() as nursery,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], num_replicas=3))
        await store(js, 40)
        consumer = await durable(js, ack_wait=2)
        leader = await cluster.leader("S", consumer.name)
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: len(done) >= 10)
        await leader.kill()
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

    monkeypatch.setattr("moonlink._workers.policy._FIRST_PAUSE", 0.05)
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
async def test_a_nak_in_doubt_is_not_repeated_onto_the_next_delivery(js, nc, server):
    worker = Worker(fail, retry=[600], on_error=ignore)
    await durable(js, max_ack_pending=1, ack_wait=3600)  # So the job waits in place, by a NAK.
    await store(js, 1)
    async with (
        nc.subscribe("$JS.ACK.>") as answers,
        cut_at(server, b"-NAK", is_served=False) as theirs,
        trio.open_nursery() as nursery,
    ):
        await nc.flush()
        await nursery.start(worker.serve, await theirs.consumer("S", "c"))
        await eventually(lambda: theirs._api.nc.statistics().reconnects)
        await worker.stop()  # Which waits for whatever it repeats.
        await theirs._api.nc.flush()
        await nc.flush()
        assert (worker.statistics().retried, answers.pending) == (1, 0)


@newest_and_peer
async def test_with_max_ack_pending_one_a_job_waits_in_place_and_keeps_its_count(js, caplog):
    async def handle(message):
        runs.append(message.data)
        if message.data == b"0":
            raise KeyError

    runs, consumer = [], await durable(js, max_ack_pending=1)
    await store(js, 2)
    for is_over in (lambda s: s.retried, lambda s: s.retried, lambda s: s.done):
        async with trio.open_nursery() as nursery:
            worker = Worker(handle, retry=[0.3, 0.3], on_error=ignore)
            await nursery.start(worker.serve, consumer)
            await eventually(lambda: is_over(worker.statistics()))  # noqa: B023
            await worker.stop()
    assert runs == [b"0", b"0", b"0", b"1"]
    assert [each.subject.split(".")[2] for each in await stored(js, JOBS)] == ["dead"]
    assert "max_ack_pending" not in caplog.text


async def test_in_order_the_last_delivery_is_copied_and_the_next_job_still_waits(js):
    async def handle(message):
        copies = await stored(js, JOBS, "$MOONLINK.*.wait.>")
        seen.append((message.data, [copy.data for copy in copies][-1:]))
        await trio.sleep(0.7)
        seen.append(message.data)

    seen, worker = [], Worker(handle)
    consumer = await durable(js, max_ack_pending=1, max_deliver=1, ack_wait=0.5)
    await store(js, 2)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().done == 2)
        await worker.stop()
    assert seen == [(b"0", [b"0"]), b"0", (b"1", [b"1"]), b"1"]
    assert not await stored(js, JOBS)


@pytest.mark.parametrize("series", [PEER])
@pytest.mark.parametrize("in_order", [False, True])
async def test_a_job_does_not_expire_while_it_waits(js, in_order):
    async def handle(message):
        if trio.current_time() < mended_at:
            raise KeyError

    await js.create_stream(nats.StreamConfig(name="BRIEF", subjects=["brief"], max_age=300))
    config = nats.ConsumerConfig(durable_name="c", max_ack_pending=1 if in_order else None)
    await js.publish("brief", b"job")
    mended_at, worker = trio.current_time() + 900, Worker(handle, on_error=ignore)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await js.create_consumer("BRIEF", config))
        await trio.sleep(1800)
        await worker.stop()
    letters = [each.headers["Moonlink-Dead-Reason"] for each in await stored(js, JOBS)]
    if in_order:
        assert letters == ["the job would expire on its source before its next run"]
    else:
        assert (worker.statistics().done, letters) == (1, [])


@newest_and_peer
async def test_a_retry_keeps_its_place_in_the_stream(js):
    async def handle(message):
        seen.append(message.metadata)
        raise KeyError

    seen, worker = [], Worker(handle, retry=[0, 0], on_error=ignore)
    await store(js, 1)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await durable(js))
        await eventually(lambda: worker.statistics().dead)
        await worker.stop()
    assert seen == [replace(seen[0], num_delivered=count) for count in (1, 2, 3)]


@newest
async def test_a_huge_delay_of_the_handlers_own_does_not_wrap_round(js):
    consumer = await durable(js)
    await store(js, 1)
    await (await consumer.fetch())[0].nak(delay=1e10)
    assert await consumer.fetch(timeout=0.3) == []


@newest
async def test_with_dead_letter_false_the_advisory_names_the_job(js, nc):
    await store(js, 1)
    worker = Worker(fail, retry=[0], dead_letter=False, on_error=ignore)
    async with (
        nc.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.S.c") as advisories,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(worker.serve, await durable(js))
        advisory = json.loads((await advisories.receive()).data)
        await worker.stop()
    assert (advisory["stream_seq"], advisory["reason"]) == (1, "KeyError")
    assert not await stored(js, JOBS)


@newest_and_peer
async def test_a_place_that_would_keep_nothing_is_refused(js):
    await js.create_stream(nats.StreamConfig(name="I", subjects=["i.*"], retention="interest"))
    await js.create_consumer("I", nats.ConsumerConfig(durable_name="c", filter_subject="i.read"))
    await js.create_stream(nats.StreamConfig(name="W", subjects=["w.*"], retention="workqueue"))
    consumer = await js.create_consumer("W", nats.ConsumerConfig(durable_name="c"))
    with pytest.raises(ValueError, match="has no consumer for that subject"):
        await Worker(reject, dead_letter="i.unread").serve(consumer)
    with pytest.raises(ValueError, match="own consumer"):
        await Worker(reject, dead_letter="w.dead").serve(consumer)

    errors = []
    worker = Worker(reject, dead_letter="i.read", on_error=lambda _, e: errors.append(type(e)))
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await js.delete_consumer("I", "c")
        await js.publish("w.job", b"job")
        await eventually(lambda: len(errors) == 2)
        await worker.stop()
    assert errors == [Reject, ValueError]
    assert (await js.stream_info("W")).state.messages == 1


@newest_and_peer
async def test_a_copy_without_the_body_is_not_taken_for_the_job(js):
    await js.create_stream(nats.StreamConfig(name="W", subjects=["w"], retention="workqueue"))
    config = nats.ConsumerConfig(durable_name="c", headers_only=True)
    await js.publish("w", b"job")
    errors = []
    worker = Worker(reject, on_error=lambda _, e: errors.append(str(e)))
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await js.create_consumer("W", config))
        await eventually(lambda: len(errors) == 2)
        await worker.stop()
    assert "headers_only" in errors[1]
    assert (await js.stream_info("W")).state.messages == 1


@pytest.mark.parametrize("series", [PEER])
@pytest.mark.parametrize("dead_letter", [None, "dead"])
async def test_a_letter_in_doubt_is_stored_once_after_a_long_outage(js, nc, proxy, dead_letter):
    async def cut_at_the_letter():
        async with nc.subscribe(dead_letter or "$MOONLINK.*.dead.>") as letters:
            await letters.receive()
            proxy.refuse()
            proxy.cut()
        await trio.sleep(600)  # The server has forgotten the message's id by then.
        proxy.resume()

    await js.create_stream(nats.StreamConfig(name="DEAD", subjects=["dead"]))
    consumer, errors = await durable(js), []
    worker = Worker(reject, dead_letter=dead_letter, on_error=lambda _, e: errors.append(type(e)))
    async with connect_to(proxy) as theirs, trio.open_nursery() as nursery:
        nursery.start_soon(cut_at_the_letter)
        await nursery.start(worker.serve, await nats.JetStream(theirs).consumer("S", "c"))
        await store(js, 1)
        await trio.sleep(1200)
        await worker.stop()
    assert errors.count(Reject) == 1
    assert len([*await stored(js, "DEAD"), *await stored(js, JOBS)]) == 1
    assert (await consumer.info()).num_ack_pending == 0


@pytest.mark.parametrize("dead_letter", [None, "dead"])
async def test_a_job_at_max_payload_is_retried_and_kept_whole(dead_letter):
    async def handle(message):
        seen.append((message.headers, message.data))
        raise KeyError

    seen, body = [], random.Random(1).randbytes(8192 - 30)
    worker = Worker(handle, retry=[0], dead_letter=dead_letter, on_error=ignore)
    async with (
        real_nats_server(jetstream=True, config="max_payload: 8192") as server,
        nats.connect(server.url) as nc,
        trio.open_nursery() as nursery,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s"]))
        await js.create_stream(nats.StreamConfig(name="DEAD", subjects=["dead"]))
        await js.publish("s", body, headers={"A": "b"})
        await nursery.start(worker.serve, await durable(js))
        await eventually(lambda: worker.statistics().dead)
        await worker.stop()
        *parts, letter = [*await stored(js, "DEAD"), *await stored(js, JOBS)]
    assert seen == [({"A": "b"}, body)] * 2
    assert letter.headers["Moonlink-Parts"] == str(len(parts))
    whole = b"".join(part.data for part in parts)
    assert whole[int(letter.headers["Moonlink-Header-Bytes"]) :] == body


_TODAYS = '"s.>", "$JS.API.CONSUMER.INFO.S.c", "$JS.API.CONSUMER.MSG.NEXT.S.c", "$JS.ACK.>"'
_FOR_ITS_STREAM = ", ".join(
    f'"{subject}"' for subject in re.findall(r"\$[\w.*>]+[\w*>]", job_store._WHAT_TO_ALLOW)
)


@asynccontextmanager
async def with_a_limited_user(allowed='">"', limits=""):
    config = f"""accounts {{ A {{ jetstream {{ {limits} }}, users = [
        {{ user: admin, password: p }}
        {{ user: worker, password: p, permissions: {{ publish: [{allowed}] }} }}
    ] }} }}"""
    async with (
        real_nats_server(jetstream=True, config=config) as server,
        nats.connect(server.url, user="admin", password="p") as admin,
        nats.connect(server.url, user="worker", password="p") as nc,
    ):
        js = nats.JetStream(admin)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"], max_bytes=2**20))
        await durable(js)
        yield js, await nats.JetStream(nc).consumer("S", "c")


@pytest.mark.parametrize(
    "user", [{"allowed": _TODAYS}, {"limits": "max_streams: 1"}], ids=["permissions", "account"]
)
async def test_with_no_stream_of_its_own_jobs_stay_and_on_error_says_what_to_allow(user):
    async def handle(message):
        runs.append(message.data)
        if message.data == b"0":
            raise KeyError

    runs, errors = [], []
    worker = Worker(handle, retry=[0.05, 0.05], on_error=lambda _, e: errors.append(e))
    async with with_a_limited_user(**user) as (js, consumer), trio.open_nursery() as nursery:
        await store(js, 2)
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: len(errors) == 5)
        await worker.stop()
        assert (await consumer.info()).num_ack_pending == 1
    assert sorted(runs) == [b"0", b"0", b"0", b"1"]
    for error, fate in (errors[1], "hold up others"), (errors[4], "stays on the broker"):
        assert "Allow it to publish to $MOONLINK.>" in error.__notes__[0]
        assert fate in error.__notes__[1]


@pytest.mark.parametrize(
    "user",
    [
        {"allowed": f"{_TODAYS}, {_FOR_ITS_STREAM}"},
        {"limits": "max_bytes_required: true, max_file: 64MB, max_ack_pending: 100"},
    ],
    ids=["as the error says", "hosted"],
)
async def test_what_it_asks_for_is_enough(user):
    errors = []
    worker = Worker(fail, retry=[0.05], on_error=lambda _, e: errors.append(type(e)))
    async with with_a_limited_user(**user) as (js, consumer), trio.open_nursery() as nursery:
        await store(js, 1)
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().dead or errors[2:])
        await worker.stop()
        assert errors == [KeyError] * 2
        assert [each.subject.split(".")[2] for each in await stored(js, JOBS)] == ["dead"]


@pytest.mark.parametrize("series", [PEER])
@pytest.mark.slow
async def test_thousands_of_letters_that_cannot_be_stored_run_no_handler_again(js):
    async def handle(message):
        runs.append(message.data)
        raise Reject("no")

    await js.create_stream(nats.StreamConfig(name=JOBS, subjects=["taken"]))
    runs, worker = [], Worker(handle, on_error=ignore)
    await store(js, 1100)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer := await durable(js, max_ack_pending=-1))
        await trio.sleep(10)
        await worker.stop()
    assert (len(runs), (await consumer.info()).delivered.consumer_seq) == (1100, 2200)


@newest
async def test_a_handler_that_blocks_the_loop_is_not_run_twice(js):
    async def handle(message):
        runs.append(message.data)
        if message.data == b"0":
            await trio.sleep(0.05)  # So that a pull is waiting for the repeat.
            time.sleep(0.8)
            await eventually(lambda: js_client.statistics().messages_received > before)

    runs, worker, js_client = [], Worker(handle), js._api.nc
    consumer = await durable(js, ack_wait=0.3)
    await store(js, 1)
    before = js_client.statistics().messages_received
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await eventually(lambda: worker.statistics().done)
        await js.publish("s.a", b"last")
        await eventually(lambda: b"last" in runs)
        await worker.stop()
    assert runs == [b"0", b"last"]
    assert (await consumer.info()).delivered.consumer_seq > 2


@pytest.mark.parametrize("series", [PEER])
async def test_it_follows_a_consumer_that_is_edited(js):
    async def handle(message):
        await trio.sleep(20)
        raise KeyError

    consumer = await durable(js, ack_wait=300)
    worker = Worker(handle, retry=[1] * 9, on_error=ignore)
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, consumer)
        await trio.sleep(5)
        config = nats.ConsumerConfig(durable_name="c", ack_wait=3, max_deliver=2)
        await js.update_consumer("S", config)
        await store(js, 1)
        await trio.sleep(19)
        assert (await consumer.info()).delivered.consumer_seq == 1
        await trio.sleep(100)
        await worker.stop()
    assert (worker.statistics().retried, worker.statistics().dead) == (1, 1)


@newest_and_peer
@pytest.mark.parametrize("concurrency", [1, 2])
async def test_an_old_jobs_ack_does_not_settle_a_job_of_a_new_stream(js, concurrency):
    async def handle(message):
        await trio.sleep(0.6)
        await js.delete_stream("S")
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.>"]))
        await js.publish("s.a", b"new")
        assert len(await (await durable(js)).fetch()) == 1
        await trio.sleep(0.6)
        await worker.stop()

    worker = Worker(handle, concurrency=concurrency)
    await store(js, 1)
    with suppress(nats.NotFound):
        await worker.serve(await durable(js))
    await js.account_info()
    assert worker.statistics().done == 1
    assert (await (await js.consumer("S", "c")).info()).num_ack_pending == 1


@pytest.mark.parametrize("series", [PEER])
async def test_a_worker_takes_over_the_waiting_jobs_of_one_that_has_gone(js, server):
    consumer = await durable(js)
    first, second = Worker(fail, retry=[60], on_error=ignore), Worker(nothing)
    async with trio.open_nursery() as nursery:
        await nursery.start(first.serve, consumer)
        await trio.sleep(1)  # So that its pull comes first.
        await nursery.start(second.serve, await js.consumer("S", "c"))
        await trio.sleep(1)
        await store(js, 1)
        await eventually(lambda: first.statistics().retried)
        await first.stop()
        await trio.sleep(61)
        await second.stop()
    assert second.statistics().done == 1


@on("jetstream-peer")
async def test_a_job_whose_last_delivery_came_during_a_stall_survives_a_deploy(rig):
    async def handle(message):
        runs.append(message.data)
        if len(runs) == 1:
            await trio.sleep(0.1)
            rig.proxy.pause()
            await trio.sleep(4)
            rig.proxy.resume()
            await trio.sleep_forever()

    runs, config = [], nats.ConsumerConfig(durable_name="c", max_deliver=2, ack_wait=3)
    await rig.js.update_consumer("S", config)
    await rig.put(b"job")
    for _ in range(2):
        async with until_deployed_again(rig, Worker(handle)):
            await trio.sleep(40)
    assert runs == [b"job", b"job"]


@on("jetstream", "jetstream-peer")
async def test_a_copy_whose_answer_is_lost_is_stored_once_and_replaces_its_job(rig, monkeypatch):
    async def cut_once_it_is_sent():
        await trio.testing.wait_all_tasks_blocked()
        rig.proxy.cut()
        rig.proxy.resume()

    async def lose_the_answer(api, subject, *copy):
        if ".wait." in subject:
            await store_fields(api, subject, *copy)
            await rig.js.purge_stream(JOBS, subject=subject)  # As if another worker had done it.
            rig.proxy.pause()
            nursery.start_soon(cut_once_it_is_sent)
        return await store_fields(api, subject, *copy)

    errors, store_fields = [], job_store.store_fields
    monkeypatch.setattr(job_store, "store_fields", lose_the_answer)
    worker = Worker(fail, retry=[600], on_error=lambda _, error: errors.append(type(error)))
    async with trio.open_nursery() as nursery, working(rig, worker):
        await rig.put(b"job")
        await reaches(rig.consumer, num_pending=0, num_ack_pending=0)
    assert errors == [KeyError]
    assert await stored(rig.js, JOBS, "$MOONLINK.*.wait.>") == []
