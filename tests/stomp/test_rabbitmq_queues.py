"""RabbitMQ as it is run: with its name hidden, and with quorum queues, streams and full queues."""

import os
from contextlib import suppress

import pytest
import trio

from moonlink import (
    Disconnected,
    MoonlinkError,
    Outcome,
    Reconnect,
    Reject,
    State,
    Worker,
    testing,
)
from tests.stomp.brokers import rabbitmqctl
from tests.stomp.helpers import connect, fill, leftovers, on, take, until_deleted

on_rabbitmq = on("rabbitmq", real=True)
on_rabbitmq_4 = on("rabbitmq4")  # Only this has a delivery limit by default.


async def declare(broker, queue, kind):
    """Make a queue as an operator would, and return the name that then has to be used."""
    headers = {"x-queue-type": kind, "durable": "true", "auto-delete": "false"}
    async with connect(broker) as client, client.subscribe(queue, headers=headers):
        pass
    return f"/amq{queue}"


@pytest.fixture
async def nameless(broker):
    async def hide(value):
        setting = f"application:set_env(rabbitmq_stomp, hide_server_info, {value})."
        await trio.to_thread.run_sync(rabbitmqctl, broker, "eval", setting)

    await hide("true")
    try:
        yield broker
    finally:
        with trio.CancelScope(shield=True):
            await hide("false")


@on_rabbitmq
async def test_with_its_name_hidden_an_ack_spares_other_subscriptions(nameless, queue):
    other = f"{queue}-other"
    await fill(nameless, other, 1)
    async with connect(nameless) as client, client.subscribe(other, ack="client") as first:
        assert (client.session.server, client.session.dialect) == ("", "unknown")
        await first.receive()
        await fill(nameless, queue, 2)
        async with client.subscribe(queue, ack="client") as second:
            await (await take(second, 2))[1].ack(receipt=True)
        with pytest.raises(MoonlinkError, match=r"connect\(dialect="):
            await client.request(f"{queue}-nobody", b"")
    assert await leftovers(nameless, other, 1) == [b"0"]
    assert await leftovers(nameless, queue) == []

    async with connect(nameless, dialect="RabbitMQ") as client, client.subscribe(queue) as jobs:
        assert client.session.dialect == "rabbitmq"
        await client.send(queue, b"again")
        await (await jobs.receive()).nack(requeue=True)
        assert (await jobs.receive()).headers["redelivered"] == "true"


@on("rabbitmq")
@pytest.mark.parametrize("kind", ["classic", "quorum", "stream"])
async def test_every_kind_of_queue_carries_messages_in_order(broker, queue, kind):
    queue = await declare(broker, queue, kind)
    bodies = await fill(broker, queue, 300)
    headers = {"x-stream-offset": "first"} if kind == "stream" else None
    async with connect(broker) as client, client.subscribe(queue, headers=headers) as messages:
        for body in bodies:
            message = await messages.receive()
            assert message.data == body
            await message.ack()


class Crash(BaseException):
    pass


async def crash_until_the_poison_is_gone(broker, queue, consume):
    """Return what was finished by a consumer that dies of message 20 each time it meets that."""
    finished = set()

    async def handle(message):
        if message.data == b"20":
            raise Crash
        finished.add(message.data)
        await message.ack(receipt=True)

    for _ in range(21):  # The first delivery, and the limit of twenty more.
        with pytest.raises(Crash):
            async with connect(broker) as client:
                await consume(client, handle)
    async with connect(broker) as client, client.subscribe(queue, prefetch=100) as rest:
        await client.send(queue, b"end")
        while (message := await rest.receive()).data != b"end":
            finished.add(message.data)
    return finished


@on_rabbitmq_4
@pytest.mark.parametrize("concurrency", [1, 4])
async def test_a_worker_risks_only_the_jobs_that_it_runs(broker, queue, concurrency):
    async def consume(client, handle):
        await Worker(handle, concurrency=concurrency).serve(client.subscribe(queue))

    queue = await declare(broker, queue, "quorum")
    bodies = set(await fill(broker, queue, 100))
    lost = bodies - await crash_until_the_poison_is_gone(broker, queue, consume)
    assert b"20" in lost
    assert len(lost) <= concurrency


@on_rabbitmq_4
@pytest.mark.parametrize(("prefetch", "lost"), [(None, 1), (128, 80)])
async def test_the_default_prefetch_saves_the_rest_from_a_poison_message(
    broker, queue, prefetch, lost
):
    async def consume(client, handle):
        async with client.subscribe(queue, prefetch=prefetch) as messages:
            async for message in messages:
                await handle(message)

    queue = await declare(broker, queue, "quorum")
    bodies = set(await fill(broker, queue, 100))
    assert len(bodies - await crash_until_the_poison_is_gone(broker, queue, consume)) == lost


@on("rabbitmq")
@pytest.mark.parametrize("start", ["first", "next", None, 3, " 3 ", "offset=3"])
async def test_a_stream_resumes_after_the_last_message_handed_out(broker, queue, start):
    stream = await declare(broker, queue, "stream")
    headers = None if start is None else [("x-stream-offset", start)]
    expected = {"first": 0, "next": 10, None: 10}.get(start, 3)

    async def append(numbers):
        async with connect(broker) as client:
            for number in numbers:
                await client.submit(stream, b"%d" % number, receipt=True)

    await append(range(10))
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
        client.subscribe(stream, headers=headers) as messages,
    ):
        await append(range(10, 20))
        seen = await take(messages, 5)
        proxy.refuse()
        proxy.cut()
        await client.wait_state(State.RECONNECTING)
        await seen[-1].ack(receipt=True)  # It will not come again, so there is nothing to raise.
        await append(range(20, 30))
        proxy.resume()
        seen += await take(messages, 25 - expected)
    assert [int(message.data) for message in seen] == list(range(expected, 30))
    assert not any(message.gap_before for message in seen)


@on("rabbitmq")
async def test_a_stream_that_has_brought_nothing_yet_misses_no_outage(broker, queue):
    stream = await declare(broker, queue, "stream")
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
        client.subscribe(stream, headers={"x-stream-offset": "next"}) as messages,
    ):
        proxy.refuse()
        proxy.cut()
        bodies = await fill(broker, stream, 3)
        proxy.resume()
        assert [message.data for message in await take(messages, 3)] == bodies


@on("rabbitmq")
@pytest.mark.parametrize("ack", ["client", "client-individual"])
async def test_copied_offsets_make_no_stream_of_a_queue(broker, queue, ack):
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
    ):
        for offset in "789":
            headers = {"x-stream-offset": offset}
            await client.send(queue, offset.encode(), headers=headers, receipt=True)
        async with client.subscribe(f"/amq{queue}", ack=ack) as messages:
            first, *_ = await take(messages, 3)
            await first.nack(requeue=True)
            assert (await messages.receive()).data == b"7"
            proxy.cut()
            assert {each.data for each in await take(messages, 3)} == {b"7", b"8", b"9"}
        assert sorted(await leftovers(broker, queue, 3)) == [b"7", b"8", b"9"]


@pytest.mark.parametrize("is_cut", [False, True])
async def test_with_no_answer_from_the_broker_rising_offsets_mean_a_stream(script, clock, is_cut):
    async with (
        script.connect(server="RabbitMQ/4", reconnect=Reconnect(), connect_timeout=60) as client,
        client.subscribe("/amq/queue/a") as messages,
    ):
        link = script.line
        script.reactions["SUBSCRIBE"] = lambda frame: (
            script.line.refuse(frame, "access_refused")
            if frame.headers["id"] == "0"
            else script.line.confirm(frame)
        )
        link.deliver(messages, b"7", **{"x-stream-offset": "7"})
        if not is_cut:
            with pytest.raises(ValueError, match="a stream delivers nothing again"):
                await (await messages.receive()).nack(requeue=True)
        link.hang_up()
        await trio.sleep(10)
    asked = [f.headers.get("x-stream-offset") for e in script.lines for f in e.of("SUBSCRIBE")]
    assert ("offset=7" if is_cut else "offset=8") in asked


@on_rabbitmq
async def test_a_slow_reader_of_a_stream_gets_whole_chunks(broker, queue):
    stream = await declare(broker, queue, "stream")
    bodies, most_unread = await fill(broker, stream, 3000), 0
    async with (
        connect(broker) as client,
        client.subscribe(stream, prefetch=8, headers={"x-stream-offset": 0}) as messages,
    ):
        for body in bodies:
            message = await messages.receive()
            most_unread = max(most_unread, messages.pending)
            assert message.data == body
            await trio.sleep(0.001 if int(body) < 500 else 0)  # The work, and no wait for anything.
            await message.ack()
    assert most_unread < len(bodies) / 2


@on_rabbitmq
async def test_a_worker_sees_a_streams_job_through_though_the_link_is_lost(broker, queue):
    stream = await declare(broker, queue, "stream")
    await fill(broker, stream, 3)
    runs = []

    async def handle(message):
        runs.append(message.data)
        if runs == [b"0"]:
            proxy.cut()
            await client.wait_state(State.RECONNECTING)
            raise OSError
        if message.data == b"2":
            await worker.stop()

    worker = Worker(handle, concurrency=1, retry=[0.01], on_error=lambda *_: None)
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
    ):
        await worker.serve(client.subscribe(stream, headers={"x-stream-offset": "first"}))
    assert runs == [b"0", b"0", b"1", b"2"]


@on_rabbitmq
async def test_a_worker_gives_up_on_a_streams_job_and_goes_on(broker, queue):
    stream = await declare(broker, queue, "stream")
    await fill(broker, stream, 3)

    async def handle(message):
        if message.data != b"2":
            raise Reject("no")
        await worker.stop()

    worker = Worker(handle, concurrency=1, on_error=lambda *_: None)
    async with connect(broker) as client:
        await worker.serve(client.subscribe(stream, headers={"x-stream-offset": "first"}))
    assert (worker.statistics().dead, worker.statistics().done) == (2, 1)


async def test_a_streams_dead_letter_outlasts_a_long_outage(script, clock):
    async def handle(message):
        script.reactions["CONNECT"] = lambda _: script.line.hang_up()
        script.lines[0].hang_up()
        await client.wait_state(State.RECONNECTING)
        raise Reject("no")

    worker = Worker(handle, dead_letter="/queue/dead", on_error=lambda *_: None)
    async with (
        script.connect(server="RabbitMQ/4", reconnect=Reconnect()) as client,
        client.subscribe("/amq/queue/a", headers={"x-stream-offset": "first"}) as stream,
        trio.open_nursery() as nursery,
    ):
        await nursery.start(worker.serve, stream)
        await trio.sleep(1)  # The worker's side connection comes and goes.
        script.lines[0].deliver(stream, b"job", **{"x-stream-offset": "0"})
        await trio.sleep(60)
        script.reactions.clear()
        await trio.sleep(60)
        await worker.stop()
    assert [body for line in script.lines for body in line.bodies] == [b"job"]


@on_rabbitmq
async def test_what_a_stream_would_get_wrong_is_refused(broker, queue):
    stream = await declare(broker, queue, "stream")
    await fill(broker, stream, 1)
    async with connect(broker) as client:
        for options, cause in [
            ({"headers": {"x-stream-offset": "7D"}}, "first, last, next, a number"),
            ({"headers": {"x-stream-offset": "first"}, "ack": "auto"}, "ack='auto'"),
        ]:
            with pytest.raises(ValueError, match=cause):
                await client.subscribe(stream, **options).__aenter__()
        async with client.subscribe(stream, headers={"x-stream-offset": "FIRST"}) as messages:
            with pytest.raises(ValueError, match="delivers nothing again"):
                await (await messages.receive()).nack(requeue=True)


@on_rabbitmq
async def test_a_close_with_no_error_lists_its_likely_causes(broker, queue):
    name, full = queue.removeprefix("/queue/"), '{"max-length":1,"overflow":"reject-publish"}'
    await trio.to_thread.run_sync(rabbitmqctl, broker, "set_policy", name, name, full)

    async def overfill(client):
        for _ in range(3):
            await client.send(queue, b"", receipt=True)

    with suppress(Disconnected):
        async with connect(broker) as client:
            with pytest.raises(Disconnected, match=r"no ERROR.*full reject-publish") as caught:
                await overfill(client)
    assert caught.value.outcome is Outcome.WRITTEN


@on_rabbitmq_4
async def test_a_frame_over_its_limit_is_one_of_them(broker, queue):
    async with connect(broker, max_frame_bytes=2**23) as client:
        with pytest.raises(Disconnected, match="4 MiB"):
            await client.send(queue, os.urandom(5 * 2**20), receipt=True)
        await client.aclose()


@on_rabbitmq
async def test_a_private_reply_queue_is_deleted_with_its_request(broker, queue):
    async with (
        connect(broker) as client,
        client.subscribe(queue) as requests,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(lambda: client.request(queue, b"", private_reply=True, timeout=60))
        name = (await requests.receive()).headers["reply-to"].removeprefix("/reply-queue/")
        nursery.cancel_scope.cancel()
        with trio.CancelScope(shield=True):
            await until_deleted(broker, name)
            assert client.state is State.CONNECTED
