"""Order within a key. A job's body is its key and its number, such as ``a3``."""

import random
import shutil
from contextlib import asynccontextmanager

import pytest
import trio

from moonlink import Later, PermissionDenied, Reject, State, Worker, nats
from tests.jetstream.helpers import reaches
from tests.stomp.helpers import on
from tests.support import eventually, monitor, real_nats_server
from tests.workers.rigs import (
    JETSTREAM,
    QUICKLY,
    STOMP,
    ignore,
    nothing,
    until_deployed_again,
    working,
)

MOCKED = ("jetstream-peer", "activemq-peer", "rabbitmq-peer")


def key(message):
    return message.data[:1]


def jobs(keys, count):
    return [b"%c%d" % (each, number) for number in range(count) for each in keys]


class Witness:
    """A run may be repeated, but never after a later job of its key has begun, or beside one."""

    def __init__(self):
        self.runs, self.done, self.faults, self._running = {}, set(), [], set()

    @asynccontextmanager
    async def running(self, message):
        name, number = key(message), int(message.data[1:])
        earlier = self.runs.setdefault(name, [])
        is_next = number == 0 or b"%b%d" % (name, number - 1) in self.done
        if name in self._running or not is_next or number < max(earlier, default=0):
            self.faults.append((message.data, earlier[-3:]))
        earlier.append(number)
        self._running.add(name)
        try:
            yield
            self.done.add(message.data)
        finally:
            self._running.discard(name)


async def shorten_ack_wait(rig):
    if hasattr(rig, "js"):
        await rig.js.update_consumer("S", nats.ConsumerConfig(durable_name="c", ack_wait=2))


@pytest.mark.parametrize("batch", [None, 3])
async def test_one_key_keeps_its_order_through_retries_and_keys_run_side_by_side(rig, batch):
    async def run(message):
        async with witness.running(message):
            widths.add(len(worker.jobs()))
            await trio.sleep(0.002)
            if (luck := chance.random()) < 0.2:
                raise KeyError if luck < 0.1 else Later(0.01)

    async def run_all(messages):
        assert len({key(each) for each in messages}) == len(messages)
        for message in messages:
            await run(message)

    witness, chance, widths = Witness(), random.Random(1), set()
    options = {"key": key, "retry": [0.01] * 20, "on_error": ignore}
    worker = Worker(run_all, batch=3, linger=0.01, **options) if batch else Worker(run, **options)
    async with working(rig, worker):
        await rig.put(*jobs(b"abcd", 6))
        await eventually(lambda: worker.statistics().done == 24)
    assert (witness.faults, len(witness.done)) == ([], 24)
    assert max(widths) > 1
    await rig.assert_left(0)


@on(*MOCKED)
async def test_a_stuck_key_holds_up_no_other_and_goes_on_after_a_dead_letter(rig):
    async def handle(message):
        if message.data == b"a0":
            raise KeyError
        done.append(message.data)

    done, worker = [], Worker(handle, key=key, concurrency=2, retry=[60], on_error=ignore)
    await rig.put(*jobs(b"ab", 100))
    async with working(rig, worker):
        await trio.sleep(50)
        assert done == jobs(b"b", 100)
        await trio.sleep(20)
    assert done[100:] == jobs(b"a", 100)[1:]
    assert [letter.data for letter in await rig.own_dead_letters()] == [b"a0"]


@on(*JETSTREAM, *STOMP)
async def test_a_key_function_that_raises_rejects_that_job(rig):
    errors = []
    worker = Worker(nothing, key=lambda m: int(m.data), on_error=lambda _, e: errors.append(e))
    async with working(rig, worker):
        await rig.put(b"x", b"1")
        await eventually(lambda: worker.statistics().dead and worker.statistics().done)
    [letter] = await rig.own_dead_letters()
    assert letter.headers["Moonlink-Dead-Reason"].startswith("ValueError")
    assert [type(each) for each in errors] == [ValueError]


@on(*MOCKED)
async def test_the_count_and_the_time_due_survive_restarts(rig):
    async def handle(message):
        times.append((message.data, round(trio.current_time() - began_at)))
        if message.data == b"a0":
            raise KeyError

    times, began_at = [], trio.current_time()
    await rig.put(b"a0", b"a1")
    for _ in range(5):
        worker = Worker(handle, key=key, retry=[400, 400], on_error=ignore)
        async with until_deployed_again(rig, worker):
            await trio.sleep(250)
    assert times == [(b"a0", 0), (b"a0", 400), (b"a0", 800), (b"a1", 800)]


@on(*JETSTREAM, *STOMP)
@pytest.mark.parametrize("ending", ["stop", "cancel", "cut off"])
async def test_a_standby_takes_over_in_order(rig, ending):
    async def serve(name, client, task_status):
        async def handle(message):
            async with witness.running(message):
                served.add(name)
                await trio.sleep(0.002)
                if name == "first" and int(message.data[1:]) >= 3:
                    await is_ending.wait()
                    await trio.sleep(0.01)

        workers[name] = Worker(handle, key=key)
        with trio.CancelScope() as scopes[name]:
            await workers[name].serve(await rig.source(client), task_status=task_status)

    witness, served, workers, scopes, is_ending = Witness(), set(), {}, {}, trio.Event()
    await shorten_ack_wait(rig)
    async with (
        rig.connect() as first,
        rig.connect(rig.server) as second,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(serve, "first", first)
        await nursery.start(serve, "second", second)
        await rig.put(*jobs(b"abc", 6))
        await eventually(lambda: len(witness.done) == 9)
        assert served == {"first"}
        if ending == "stop":
            is_ending.set()
            await workers["first"].stop()
        elif ending == "cancel":
            scopes["first"].cancel()
        else:
            rig.proxy.refuse()
            rig.proxy.cut()
        await rig.put(*jobs(b"abc", 9)[18:])
        await eventually(lambda: len(witness.done) == 27)
        rig.proxy.resume()
        for worker in workers.values():
            await worker.stop()
        await first.aclose()
    assert (witness.faults, served) == ([], {"first", "second"})


@on(*JETSTREAM, *STOMP)
async def test_lost_links_do_not_change_the_order(rig):
    async def handle(message):
        async with witness.running(message):
            if message.data in (b"a2", b"b9") and message.data not in cut:
                cut.add(message.data)
                rig.proxy.pause()  # What is on its way now is lost.
                await rig.put(*waiting.pop(0))
                rig.proxy.cut()
                rig.proxy.resume()
                await rig.put(*waiting.pop(0))

    async def put_regardless(*bodies):
        with trio.CancelScope(shield=True):
            async with in_order:  # A handler may begin before its own group is all stored.
                await put(*bodies)

    witness, cut, everything = Witness(), set(), jobs(b"ab", 20)
    waiting = [everything[at : at + 8] for at in range(0, 40, 8)]
    put, rig.put, in_order = rig.put, put_regardless, trio.StrictFIFOLock()
    await shorten_ack_wait(rig)
    async with working(rig, Worker(handle, key=key)):
        await rig.put(*waiting.pop(0))
        await eventually(lambda: len(witness.done) == 40)
    assert witness.faults == []


@on(*MOCKED)
async def test_a_drain_ends_a_standby(rig):
    async with working(rig, Worker(nothing, key=key)), rig.connect() as client:
        with trio.fail_after(5):
            async with trio.open_nursery() as nursery:
                await nursery.start(Worker(nothing, key=key).serve, await rig.source(client))
                await client.drain()


@on("rabbitmq-peer", "rabbitmq")
@pytest.mark.parametrize("exists", [True, False])
async def test_a_quorum_queue_is_refused_as_it_would_drop_jobs_that_wait(rig, exists):
    quorum, queue = {"x-queue-type": "quorum"}, f"{rig.origin}-quorum"
    if exists:
        await rig.client.send(queue, b"a0", headers=quorum, receipt=True)
    with pytest.raises(ValueError, match="quorum queue"):
        await Worker(nothing, key=key).serve(rig.client.subscribe(queue, headers=quorum))


@on("rabbitmq-peer")
async def test_jobs_that_wait_for_their_turn_never_meet_the_consumer_timeout(rig):
    async def handle(message):
        await trio.sleep(240)
        done.append(message.data)

    done, worker = [], Worker(handle, key=key)
    await rig.put(*jobs(b"a", 20))
    async with rig.connect(heartbeat=None) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, client.subscribe(rig.origin))
        await trio.sleep(21 * 240)
        await worker.stop()
        assert (done, client.statistics().reconnects) == (jobs(b"a", 20), 0)


@on("jetstream-peer")
async def test_a_lock_that_a_blocking_handler_has_let_expire_is_logged(rig, caplog):
    async def handle(message):
        if not runs:
            runs.append("blocked")
            trio.lowlevel.current_clock().jump(28)
            await trio.sleep(1)
        runs.append("done")

    runs = []
    await rig.put(b"a0")
    async with working(rig, Worker(handle, key=key)):
        await trio.sleep(100)
    assert runs == ["blocked", "done"]
    assert "lost the lock" in caplog.text


@on("jetstream-peer")
async def test_a_stop_in_a_short_outage_still_frees_the_lock(rig):
    async def end_outage():
        await trio.sleep(3)
        rig.proxy.resume()

    async with trio.open_nursery() as nursery, working(rig, Worker(nothing, key=key)) as client:
        await trio.sleep(1)
        rig.proxy.refuse()
        rig.proxy.cut()
        await client.wait_state(State.RECONNECTING)
        nursery.start_soon(end_outage)
    await rig.put(b"a0")
    async with working(rig, successor := Worker(nothing, key=key)):
        await trio.sleep(1)
    assert successor.statistics().done == 1


@pytest.mark.parametrize(("saved_deliveries", "left"), [(2, 0), (0, 2)])
async def test_what_a_killed_server_forgot_breaks_neither_order_nor_stop(saved_deliveries, left):
    async def has_saved_deliveries():
        saved[:] = await state.read_bytes()
        return saved[4:7] == bytes([saved_deliveries] * 3)  # Two sequences, and how many pend.

    async def handle(message):
        if message.data == b"a1":
            await server.kill()
            await state.write_bytes(saved)
            await worker.stop()
            await server.start()
        elif saved_deliveries:
            await eventually(has_saved_deliveries)

    saved, worker = bytearray(), Worker(handle, key=key)
    async with (
        real_nats_server(jetstream=True) as server,
        nats.connect(server.url, reconnect=QUICKLY) as client,
    ):
        store = (await monitor(server, "/jsz"))["config"]["store_dir"]
        state = trio.Path(store, "$G/streams/S/obs/c/o.dat")
        js = nats.JetStream(client)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["jobs"]))
        consumer = await js.create_consumer("S", nats.ConsumerConfig(durable_name="c"))
        for body in jobs(b"a", 2):
            await js.publish("jobs", body)
        await worker.serve(consumer)
        assert worker.statistics().done == 2
        await reaches(consumer, num_pending=left, num_ack_pending=0)


@asynccontextmanager
async def serving_a_stream_that_may_lose_its_tail(worker, tmp_path):
    async def lose_it():
        await server.kill()
        shutil.rmtree(f"{store}/$G/streams/S")
        shutil.copytree(tmp_path / "S", f"{store}/$G/streams/S")
        await server.start()
        await eventually(lambda: client.statistics().reconnects == 2)

    async with (
        real_nats_server(jetstream=True) as server,
        nats.connect(server.url, reconnect=QUICKLY) as client,
        trio.open_nursery() as nursery,
    ):
        store = (await monitor(server, "/jsz"))["config"]["store_dir"]
        js = nats.JetStream(client)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["jobs"]))
        consumer = await js.create_consumer("S", nats.ConsumerConfig(durable_name="c"))
        await server.stop()
        shutil.copytree(f"{store}/$G/streams/S", tmp_path / "S")
        await server.start()
        await eventually(lambda: client.statistics().reconnects == 1)
        await nursery.start(worker.serve, consumer)
        yield js, consumer, lose_it
        nursery.cancel_scope.cancel()


async def test_no_old_ack_is_repeated_for_a_position_that_a_new_job_has(tmp_path):
    async def handle(message):
        if message.data == b"b0":  # The others of its key wait behind it.
            await reaches(consumer, num_ack_pending=3, num_pending=0)
            await js.publish("jobs", b"c0")
            await trio.sleep_forever()

    worker = Worker(handle, key=key)
    async with serving_a_stream_that_may_lose_its_tail(worker, tmp_path) as (js, consumer, lose_it):
        for body in jobs(b"a", 3):
            await js.publish("jobs", body)
        await eventually(lambda: worker.statistics().done == 3)
        await reaches(consumer, num_ack_pending=0, num_pending=0)
        await lose_it()
        for body in jobs(b"b", 3):
            await js.publish("jobs", body)
        await eventually(lambda: worker.statistics().done == 4)
        await reaches(consumer, num_ack_pending=3, num_pending=0)


@pytest.mark.parametrize("key", [key, None])
async def test_only_a_job_whose_position_a_new_one_has_goes_unacknowledged(tmp_path, key):
    async def handle(message):
        begun.append(message.data)
        if message.data == b"d0":
            await trio.sleep_forever()
        await eventually(lambda: b"d0" in begun)

    async def is_only_d0_pending():
        info = await consumer.info()
        return (info.ack_floor.stream_seq, info.num_ack_pending) == (1, 1)

    begun, worker = [], Worker(handle, key=key)
    async with serving_a_stream_that_may_lose_its_tail(worker, tmp_path) as (js, consumer, lose_it):
        for body in b"a0", b"b0":
            await js.publish("jobs", body)
        await eventually(lambda: len(begun) == 2)
        await lose_it()
        for body in b"c0", b"d0":  # They take those two positions, one after the other.
            await js.publish("jobs", body)
            await eventually(lambda body=body: body in begun)
        await eventually(lambda: worker.statistics().done == 3)
        await js.publish("jobs", b"b1")  # Its ack comes after any for b0.
        await eventually(lambda: worker.statistics().done == 4)
        await eventually(is_only_d0_pending)


async def test_so_does_a_lost_job_whose_position_has_yet_to_be_delivered_here(tmp_path):
    async def handle(message):
        begun.append(message.data)
        await (may_end.wait if message.data in (b"a0", b"b0") else trio.sleep_forever)()

    begun, may_end, worker = [], trio.Event(), Worker(handle, concurrency=3)
    async with serving_a_stream_that_may_lose_its_tail(worker, tmp_path) as (js, consumer, lose_it):
        for body in b"a0", b"b0":
            await js.publish("jobs", body)
        await eventually(lambda: len(begun) == 2)
        await lose_it()
        await js.publish("jobs", b"c0")
        await eventually(lambda: b"c0" in begun)
        await js.publish("jobs", b"d0")
        await eventually(lambda: consumer.fetch(1, timeout=0.1))  # As by another worker.
        may_end.set()
        await eventually(lambda: worker.statistics().done == 2)
        assert (await consumer.info()).num_ack_pending == 2


@on("jetstream-peer")
async def test_a_job_whose_ack_was_not_answered_does_not_pass_for_a_lost_one(rig):
    async def dial(*args):
        async def receive_some(max_bytes=None):
            while (data := await receive(max_bytes)) and is_deaf:
                pass
            return data

        stream = await rig.proxy.dial(*args)
        receive, stream.receive_some = stream.receive_some, receive_some
        return stream

    async def handle(message):
        runs.append(message.data)
        await trio.sleep(0.2)

    runs, is_deaf, worker = [], False, Worker(handle, key=key)
    async with nats.connect(dial=dial, reconnect=QUICKLY) as client, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await rig.source(client))
        await rig.put(b"a0")
        await trio.sleep(0.1)
        is_deaf = True
        await rig.put(b"b0")
        await trio.sleep(0.2)
        assert (await rig.consumer.info()).num_ack_pending == 1
        rig.proxy.cut()
        is_deaf = False
        await trio.sleep(0.1)
        await rig.put(b"b1")
        await trio.sleep(100)
        await worker.stop()
    assert runs == [b"a0", b"b0", b"b1"]


@on("jetstream-peer")
@pytest.mark.parametrize(
    "fields", [{"max_deliver": 5}, {"max_ack_pending": -1}, {"ack_policy": "none"}, {}]
)
async def test_a_consumer_that_cannot_keep_the_order_is_refused(rig, fields):
    config = nats.ConsumerConfig(durable_name="other" if fields else None, **fields)
    with pytest.raises(ValueError, match=next(iter(fields), "durable_name")):
        await Worker(nothing, key=key).serve(await rig.js.create_consumer("S", config))
    with pytest.raises(ValueError, match="queue group"):
        await Worker(nothing, key=key).serve(rig.nc.subscribe("a", queue="q"))


@on("artemis-peer", "activemq-peer")
async def test_a_subscription_that_cannot_keep_the_order_is_refused(rig, kind):
    worker, subscribe = Worker(nothing, key=key), rig.client.subscribe
    with pytest.raises(ValueError, match="Artemis" if kind == "artemis-peer" else "auto"):
        await worker.serve(subscribe(rig.origin, ack="auto"))
    async with subscribe(rig.origin) as entered:
        with pytest.raises(ValueError, match="key= cannot"):
            await worker.serve(entered)


@on("rabbitmq")
async def test_a_user_who_may_not_take_the_lock_is_told_what_to_allow(rig):
    async with rig.connect(user="reader", reconnect=None) as client:
        with pytest.raises(PermissionDenied, match="exclusive queue as a lock"):
            await Worker(nothing, key=key).serve(client.subscribe(rig.origin))


@on("jetstream-peer")
async def test_a_rejected_job_lets_its_key_go_on_only_once_it_is_stored(rig):
    async def handle(message):
        runs.append(message.data)
        raise Reject("no")

    runs, worker = [], Worker(handle, key=key, dead_letter="nowhere", on_error=ignore)
    await rig.put(b"a0", b"a1")
    async with working(rig, worker):
        await trio.sleep(100)
        assert runs == [b"a0"]
        await rig.js.create_stream(nats.StreamConfig(name="DEAD", subjects=["nowhere"]))
        await trio.sleep(100)
    assert runs == [b"a0", b"a1"]
