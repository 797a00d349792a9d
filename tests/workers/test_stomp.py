"""What only STOMP has: queues of the worker's own, topics, and brokers that hang up."""

import random
import time
import uuid
from contextlib import suppress

import pytest
import trio

from moonlink import (
    MoonlinkError,
    Outcome,
    PermissionDenied,
    Reconnect,
    Reject,
    State,
    Timeout,
    Unconfirmed,
    Worker,
)
from moonlink.stomp._core.job_queues import JobQueues
from tests.stomp.brokers import rabbitmqctl
from tests.stomp.helpers import on
from tests.support import eventually
from tests.workers.rigs import REAL_STOMP, STOMP, fail, ignore, nothing, reject, working

RABBITMQ = ("rabbitmq", "rabbitmq4", "rabbitmq-peer")
ACTIVEMQ = ("activemq", "activemq-peer")


async def serve_until(worker, source, condition):
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, source)
        await eventually(condition)
        await worker.stop()


@on(*REAL_STOMP)
async def test_a_user_who_may_not_send_loses_no_job_and_is_told_what_to_allow(rig):
    errors = []
    worker = Worker(fail, retry=[0.05], on_error=lambda _, e: errors.append(e))
    await rig.put(b"job")
    async with rig.connect(user="reader", reconnect=None) as client:
        await serve_until(worker, client.subscribe(rig.origin), lambda: len(errors) == 4)
    assert [type(each) for each in errors] == [KeyError, PermissionDenied] * 2
    assert "'moonlink.'" in errors[3].__notes__[0]
    await rig.assert_left(1)


@on("rabbitmq-peer")
async def test_a_worker_stops_before_a_quorum_queue_drops_a_job_that_has_no_other_place(
    rig, monkeypatch
):
    async def deny(*arguments):
        raise PermissionDenied("access_refused")

    monkeypatch.setattr(JobQueues, "store", deny)  # The peer has no permissions.
    await rig.put(b"job", headers={"x-queue-type": "quorum"})
    for _ in range(2):  # A restart must not use up a return any faster.
        began = trio.current_time()
        async with rig.connect() as client:
            with trio.fail_after(24 * 3600), pytest.raises(PermissionDenied) as caught:
                await Worker(reject, on_error=ignore).serve(client.subscribe(f"/amq{rig.origin}"))
        assert "until it is dropped" in caught.value.__notes__[-1]
        assert trio.current_time() - began >= 20 * 60
    assert [each.data for each in await rig.take_all(f"/amq{rig.origin}", 1)] == [b"job"]


@on(*REAL_STOMP)
@pytest.mark.parametrize("call", ["send", "submit"])
async def test_an_output_that_is_refused_fails_the_job(rig, call):
    async def handle(message):
        await getattr(client, call)(rig.dead_letter, b"output")

    errors = []
    worker = Worker(handle, retry=[600], on_error=lambda _, e: errors.append(e))
    await rig.put(b"job")
    async with rig.connect(user="reader") as client:
        await serve_until(worker, client.subscribe(rig.origin), lambda: errors)
        await client.aclose()
    assert (worker.statistics().done, worker.statistics().retried) == (0, 1)
    await rig.assert_left(1)


@on("activemq-peer")
async def test_an_output_that_the_handler_has_cancelled_does_not_fail_the_job(rig):
    async def handle(message):
        (await client.submit(rig.dead_letter, b"")).cancel()

    worker = Worker(handle)
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await trio.sleep(5)
    assert (worker.statistics().done, worker.statistics().retried) == (1, 0)


@on("rabbitmq4")
@pytest.mark.parametrize("asks_more", [False, True])
async def test_a_denied_output_to_a_topic_fails_the_job_though_receipts_overtake_it(rig, asks_more):
    async def handle(message):
        await denied.submit("/topic/out", b"")
        if asks_more:
            with suppress(MoonlinkError):
                async with denied.transaction():
                    pass
            await denied.wait_state(State.CLOSED)

    def is_done():
        return worker.statistics().done

    worker = Worker(handle, retry=[600], on_error=ignore)
    async with working(rig, worker):
        for count in range(1, 11):  # Often, as the denial and the receipts are in a race.
            async with rig.connect(rig.server, user="reader", reconnect=None) as denied:
                await rig.put(b"%d" % count)
                await eventually(lambda n=count: worker.statistics().retried == n or is_done())
                await denied.aclose()
            assert not is_done()


@on("rabbitmq4")
async def test_a_denied_output_fails_the_job_though_its_client_has_since_been_closed(rig):
    async def handle(message):
        async with rig.connect(rig.server, user="reader", reconnect=Reconnect()) as denied:
            await denied.submit("/topic/out", b"")
            with suppress(MoonlinkError):
                async with denied.transaction():
                    pass
            await eventually(lambda: denied.statistics().reconnects)
            await denied.aclose()

    worker = Worker(handle, retry=[600], on_error=ignore)
    async with working(rig, worker):
        await rig.put(*[b"job"] * 5)
        await eventually(lambda: worker.statistics().done or worker.statistics().retried == 5)
    assert worker.statistics().done == 0


@on("rabbitmq4")
async def test_an_output_to_a_topic_that_is_refused_early_fails_its_job_and_not_the_next(rig):
    async def handle(message):
        async with client.events() as events:
            await client.send("/topic/out", b"", headers={"priority": message.data.decode()})
            if message.data == b"x":
                await events.receive()

    worker = Worker(handle, retry=[600], on_error=ignore)
    async with rig.connect(rig.server) as client, working(rig, worker):
        await rig.put(b"x")
        await eventually(lambda: worker.statistics().done or worker.statistics().retried)
        assert worker.statistics().done == 0
        await rig.put(b"1")
        await eventually(lambda: worker.statistics().done or worker.statistics().retried > 1)
        assert worker.statistics().retried == 1
        await client.aclose()


@on("rabbitmq4")
async def test_a_refused_output_does_not_fail_a_job_whose_own_were_confirmed(rig):
    async def handle(message):
        await client.send("/topic/out", b"", headers={"priority": message.data.decode()})
        if message.data == b"1":
            await client.flush()
            await rig.put(b"x")
            await eventually(lambda: failed)

    failed = []
    worker = Worker(handle, retry=[600], on_error=lambda message, _: failed.append(message.data))
    async with rig.connect(rig.server) as client, working(rig, worker):
        await rig.put(b"1")
        await eventually(lambda: worker.statistics().done + len(failed) == 2)
        await client.aclose()
    assert failed == [b"x"]


@on("rabbitmq4", "rabbitmq-peer")
async def test_an_output_to_a_topic_is_waited_for_too(rig):
    async def handle(message):
        if not errors:
            rig.proxy.pause()
            await client.send("/topic/out", b"")
            rig.proxy.cut()
            rig.proxy.resume()

    errors = []
    worker = Worker(handle, retry=[0], on_error=lambda _, e: errors.append(e))
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done)
    assert worker.statistics().retried == 1


@on("rabbitmq4")
async def test_an_output_to_a_topic_that_expires_unsent_fails_its_job(rig):
    async def handle(message):
        await client.submit("/topic/out", b"", timeout=0.2)
        time.sleep(0.3)

    errors = []
    worker = Worker(handle, retry=[600], on_error=lambda _, e: errors.append(e))
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: worker.statistics().done or worker.statistics().retried)
    assert [(type(each), each.outcome) for each in errors] == [(Timeout, Outcome.NOT_SENT)]


@on("rabbitmq-peer")
@pytest.mark.parametrize("is_written", [False, True])
async def test_a_topic_submit_that_is_cut_off_fails_its_job_and_excuses_no_other(rig, is_written):
    async def handle(message):
        if not worker.statistics().retried:
            rig.proxy.pause()
            await may_submit.wait()
            ticket = await client.submit("/topic/out", bytes(0 if is_written else 10**6))
            await trio.testing.wait_all_tasks_blocked()
            assert ticket.local_write_complete == is_written
            rig.proxy.cut()
            rig.proxy.resume()

    may_submit, errors = trio.Event(), []
    worker = Worker(handle, retry=[0], on_error=lambda _, e: errors.append(e))
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(worker.jobs)
        await client.send("/topic/other", b"")
        may_submit.set()
        await eventually(lambda: worker.statistics().done)
        with pytest.raises(Unconfirmed) as caught:
            await client.flush()
    assert (caught.value.not_sent, caught.value.in_doubt) == (0, 1)
    assert errors[0].outcome_unknown
    assert worker.statistics().retried == 1


@on(*RABBITMQ, *ACTIVEMQ)
async def test_the_source_is_refused_as_a_place_under_any_spelling(rig, kind):
    name = rig.origin.removeprefix("/queue/")
    pairs = [(rig.origin, name)]
    if kind in RABBITMQ:
        pairs += [(rig.origin, f"/amq/queue/{name}"), (f"/amq/queue/{name}", f"/exchange//{name}")]
        pairs += [("/topic/a.#", "/exchange/amq.topic/a.dead")]
    else:
        pairs += [(f"{rig.origin}.>", f"{rig.origin}.eu.dead"), (f"/queue/a,{name}", rig.origin)]
    for source, place in pairs:
        with pytest.raises(ValueError, match="own source"):
            await Worker(nothing, dead_letter=place).serve(rig.client.subscribe(source))


@on(*RABBITMQ)
async def test_a_missing_queue_is_refused(rig):
    with pytest.raises(ValueError, match="there is no queue"):
        await Worker(nothing, dead_letter=f"/amq{rig.dead_letter}").serve(
            await rig.source(rig.client)
        )


@on(*RABBITMQ)
@pytest.mark.parametrize("prefix", ["", "/amq"])
async def test_a_queue_that_was_declared_otherwise_gets_its_letters(rig, prefix):
    declaration = {"headers": {"x-max-priority": "3"}}
    await rig.take_all(rig.dead_letter, **declaration)
    worker = Worker(reject, dead_letter=prefix + rig.dead_letter, on_error=ignore)
    async with working(rig, worker) as client:
        await rig.put(b"1", b"2", b"3")
        await eventually(lambda: worker.statistics().dead == 3)
        assert client.statistics().reconnects == 0
    assert len(await rig.take_all(rig.dead_letter, **declaration)) == 3
    assert not await rig.own_dead_letters()


@on("rabbitmq", "rabbitmq4")
async def test_a_full_queue_leaves_the_job_and_the_link_alone(rig):
    name, policy = rig.dead_letter[7:], '{"max-length":1,"overflow":"reject-publish"}'
    await trio.to_thread.run_sync(rabbitmqctl, rig.server, "set_policy", name, name, policy)
    await rig.client.send(rig.dead_letter, b"in the way", receipt=True)
    errors = []
    worker = Worker(reject, dead_letter=rig.dead_letter, on_error=lambda _, e: errors.append(e))
    async with working(rig, worker) as client:
        await rig.put(b"job")
        await eventually(lambda: len(errors) == 2)
        assert client.statistics().reconnects == 0
    await rig.assert_left(1)


@on(*RABBITMQ, *ACTIVEMQ)
async def test_a_topic_gets_the_letter_and_the_workers_own_queue_keeps_one_too(rig):
    topic = f"/topic/{uuid.uuid4().hex}"
    async with (
        rig.client.subscribe(topic, ack="auto") as heard,
        working(rig, Worker(reject, dead_letter=topic, on_error=ignore)),
    ):
        await rig.put(b"job")
        announced = await heard.receive()
    [kept] = await rig.own_dead_letters()
    assert (kept.data, kept.headers["Moonlink-Id"]) == (b"job", announced.headers["Moonlink-Id"])


@on(*STOMP)
@pytest.mark.parametrize("oddity", ["large", "many headers", "a long header"])
async def test_any_job_can_wait_and_be_given_up(rig, kind, oddity):
    async def handle(message):
        seen.append((message.data, message.headers))
        raise KeyError

    body = random.Random(1).randbytes(2 * 2**20 if oddity == "large" else 9)
    headers = {"many headers": {f"h{n}": "" for n in range(90)}, "a long header": {"h": "x" * 9000}}
    seen, worker = [], Worker(handle, retry=[0], on_error=ignore)
    async with working(rig, worker), rig.connect(max_frame_bytes=3 * 2**20) as client:
        await client.send(rig.origin, body, headers=headers.get(oddity), receipt=True)
        await eventually(lambda: worker.statistics().dead)
    assert [(data, sorted(each.items())) for data, each in seen] == [
        (body, sorted(seen[0][1].items()))
    ] * 2
    [letter] = await rig.own_dead_letters()
    assert letter.data[int(letter.headers.get("Moonlink-Header-Bytes", 0)) :] == body


@on("rabbitmq4")
async def test_a_job_too_large_for_one_frame_is_given_up_in_parts(rig):
    body, worker = random.Random(1).randbytes(4 * 2**20 - 1000), Worker(reject, on_error=ignore)
    async with working(rig, worker), rig.connect(max_frame_bytes=2**22) as client:
        await client.send(rig.origin, body, receipt=True)
        await eventually(lambda: worker.statistics().dead)
    *parts, letter = await rig.own_dead_letters()
    assert b"".join(part.data for part in parts).endswith(body)
    assert letter.headers["Moonlink-Parts"] == str(len(parts))


@on(*ACTIVEMQ)
@pytest.mark.parametrize("persistent", [True, False])
async def test_what_may_be_a_jms_map_message_is_never_copied(rig, persistent):
    errors, tag = [], uuid.uuid4().hex
    worker = Worker(fail, retry=[0.05], on_error=lambda _, e: errors.append(type(e)))
    async with working(rig, worker):
        await rig.put("", text=True, persistent=persistent, headers={"tag": tag})
        await eventually(lambda: worker.statistics().dead or len(errors) == 4)
    assert errors[:3] == [KeyError, ValueError, KeyError]
    assert not await rig.own_dead_letters()
    await rig.assert_left(0 if persistent else 1)
    if persistent:
        async with rig.client.subscribe("/queue/ActiveMQ.DLQ") as letters:
            while (await letters.receive()).headers.get("tag") != tag:
                pass


@on(*ACTIVEMQ)
async def test_a_text_message_stays_text_and_its_copies_do_not_expire(rig):
    async def handle(message):
        seen.append((message.text, "content-length" in message.headers))
        raise KeyError

    seen, worker = [], Worker(handle, retry=[1.2], on_error=ignore)
    async with working(rig, worker):
        await rig.put("hé", text=True, ttl=1)
        await eventually(lambda: worker.statistics().dead)
    [letter] = await rig.own_dead_letters()
    assert [*seen, (letter.text, "content-length" in letter.headers)] == [("hé", False)] * 3
    assert letter.headers["expires"] == "0"


@on("activemq-peer")
async def test_a_job_that_cannot_be_moved_is_given_up_before_it_expires(rig):
    worker = Worker(fail, retry=[600], on_error=ignore)
    async with working(rig, worker):
        await rig.put("", text=True, headers={"expires": str(round(time.time() + 60) * 1000)})
        await trio.sleep(30)
    assert (worker.statistics().retried, worker.statistics().dead) == (1, 1)


@on(*RABBITMQ)
async def test_with_dead_letter_false_a_retried_job_reaches_the_dead_letter_exchange(rig):
    key = rig.dead_letter.removeprefix("/queue/")
    declaration = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": key}
    await rig.take_all(rig.dead_letter)
    await rig.put(b"job", headers=declaration)
    errors = []
    worker = Worker(fail, retry=[0], dead_letter=False, on_error=lambda _, e: errors.append(e))
    async with rig.connect() as client:
        source = client.subscribe(rig.origin, headers=declaration)
        await serve_until(worker, source, lambda: worker.statistics().dead)
    assert ((await rig.next_dead()).data, len(errors)) == (b"job", 2)


@on("rabbitmq-peer")
async def test_a_job_that_cannot_be_moved_is_not_held_until_the_consumer_timeout(rig):
    async def handle(message):
        times.append(trio.current_time())
        raise KeyError

    times = []
    worker = Worker(handle, retry=[3600], dead_letter=False, on_error=ignore)
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe("/topic/a", durable="d"))
        await rig.client.send("/topic/a", b"job")
        await trio.sleep(3700)
        assert client.statistics().reconnects == 0
        await worker.stop()
    assert round(times[1] - times[0]) == 3600


@on(*RABBITMQ, *ACTIVEMQ)
async def test_a_topics_job_is_retried_from_memory_after_its_link_is_lost(rig):
    async def handle(message):
        if not worker.statistics().retried:
            rig.proxy.cut()
            raise KeyError

    topic, worker = f"/topic/{uuid.uuid4().hex}", Worker(handle, on_error=ignore)
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe(topic))
        await rig.client.send(topic, b"job")
        await eventually(lambda: worker.statistics().done)
        await worker.stop()


@on(*RABBITMQ, *ACTIVEMQ)
async def test_two_durable_subscribers_never_run_each_others_jobs(rig, caplog):
    async def serve(name, task_status):
        async def handle(message):
            runs.append(name)
            raise Reject("no") if runs.count(name) == 2 else KeyError

        worker = Worker(handle, retry=[0.05], on_error=ignore)
        async with (
            rig.connect(client_id=f"{name}{topic[7:]}") as client,
            client.subscribe(topic, durable="same") as source,
        ):
            task_status.started()
            await serve_until(worker, source, lambda: worker.statistics().dead)

    runs, topic = [], f"/topic/{uuid.uuid4().hex}"
    async with trio.open_nursery() as nursery:
        await nursery.start(serve, "a")
        await nursery.start(serve, "b")
        await rig.client.send(topic, b"job")
    places = {line.rpartition(" in ")[2] for line in caplog.messages if "dead letter in" in line}
    assert (sorted(runs), len(places)) == (["a", "a", "b", "b"], 2)
    for place in places:
        assert len(await rig.take_all(place)) == 1


@on("rabbitmq-peer")
async def test_a_job_does_not_multiply_when_each_move_loses_its_ack(rig, monkeypatch):
    async def store_and_lose_the_ack(*args):
        await store(*args)
        if len(runs) == 1:  # An original is known again only if its ACK was never sent.
            rig.proxy.cut()
            await client.wait_state(State.RECONNECTING)
        else:
            rig.proxy.pause()
            nursery.start_soon(cut_soon)

    async def cut_soon():
        await trio.sleep(0.1)
        rig.proxy.cut()
        rig.proxy.resume()

    async def handle(message):
        runs.append(message.data)
        if len(runs) < 5:
            raise KeyError

    runs, store, worker = [], JobQueues.store, Worker(handle, retry=[5] * 9, on_error=ignore)
    monkeypatch.setattr(JobQueues, "store", store_and_lose_the_ack)
    async with working(rig, worker) as client, trio.open_nursery() as nursery:
        await rig.put(b"job")
        await trio.sleep(300)
    assert (len(runs), worker.statistics().done) == (5, 1)
    await rig.assert_left(0)
    await rig.assert_none_waits()


@on("rabbitmq-peer")
async def test_a_later_like_job_is_not_taken_for_one_that_went_to_another_worker(rig):
    async def lose_the_ack(message):
        if not worker.statistics().done:
            rig.proxy.refuse()
            rig.proxy.cut()
            await client.wait_state(State.RECONNECTING)

    async def put():
        async with rig.connect(rig.server) as sender:  # So that even its receipt's id is the same.
            await sender.send(rig.origin, b"same")

    worker = Worker(lose_the_ack)
    async with working(rig, worker) as client:
        await put()
        await trio.sleep(1)
        async with rig.connect(rig.server) as other, other.subscribe(rig.origin) as messages:
            await (await messages.receive()).ack()
            await trio.sleep(60)
            await put()
            await messages.receive()
        rig.proxy.resume()
        await trio.sleep(60)
    assert worker.statistics().done == 2


@on("activemq")
async def test_a_message_that_was_sent_to_two_queues_is_two_jobs(rig):
    async def handle(message):
        if message.data == b"job":
            ran.add(message.destination)

    queues, ran = [f"{rig.origin}.a", f"{rig.origin}.b"], set()
    await rig.client.send(",".join(queues), b"job", receipt=True)
    for queue in queues:  # As by a worker that died, so that both come as repeats.
        async with rig.connect(rig.server) as client, client.subscribe(queue) as messages:
            await messages.receive()
    worker = Worker(handle, on_error=ignore)
    async with rig.connect() as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe(f"{rig.origin}.*"))
        for queue in queues:  # A wildcard may get a queue's backlog only with its next message.
            await rig.client.send(queue, b"other", receipt=True)
        await eventually(lambda: ran == set(queues))
        await worker.stop()
        await client.aclose()


@on("rabbitmq-peer")
async def test_like_jobs_are_each_run(rig):
    async def handle(message):
        await trio.sleep(1)
        if trio.current_time() < mended_at:
            raise KeyError

    mended_at, worker = trio.current_time() + 10, Worker(handle, on_error=ignore)
    async with working(rig, worker):
        await rig.put(*[b"same"] * 40)
        for _ in range(5):
            await trio.sleep(0.7)
            rig.proxy.cut()
        await trio.sleep(300)
    assert worker.statistics().done >= 40
    await rig.assert_left(0)


@on("rabbitmq", "rabbitmq-peer")
async def test_a_broker_that_hides_its_name_keeps_jobs_too(rig):
    worker = Worker(fail, retry=[0.05], on_error=ignore)
    await rig.put(b"job")
    async with rig.connect(dialect="unknown") as client:
        await serve_until(worker, client.subscribe(rig.origin), lambda: worker.statistics().dead)
    assert len(await rig.own_dead_letters()) == 1


@on("artemis-peer")
async def test_a_queue_that_only_a_header_declares_keeps_a_failing_job(rig):
    worker = Worker(fail, on_error=ignore)
    async with trio.open_nursery() as nursery:
        source = rig.client.subscribe("orders", headers={"subscription-type": "ANYCAST"})
        await nursery.start(worker.serve, source)
        await rig.client.send("orders", b"job", headers={"destination-type": "ANYCAST"})
        await trio.sleep(300)
        await worker.stop()
    assert worker.statistics().retried > 3
    assert worker.statistics().dead == 0
