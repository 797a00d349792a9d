"""What depends on the broker's version, and what a copy of a message bears there."""

from contextlib import AsyncExitStack, suppress

import pytest
import trio

from moonlink import BrokerError, Disconnected, Outcome, Reconnect, Reject, Worker
from tests.stomp.brokers import rabbitmqctl
from tests.stomp.helpers import connect, leftovers, on, take

Q = "/queue/a"
QUORUM = {"x-queue-type": "quorum"}
SMILE = "\N{SLIGHTLY SMILING FACE}"
STANDARD, JAVA = SMILE.encode(), b"\xed\xa0\xbd\xed\xb9\x82"


def sends(script):
    return [frame for line in script.lines for frame in line.of("SEND")]


async def dead_letter_of(script, client, deliver):
    async def reject(_):
        raise Reject("no")

    worker = Worker(reject, on_error=lambda *_: None)
    async with client.subscribe(Q) as jobs, trio.open_nursery() as nursery:
        await nursery.start(worker.serve, jobs)
        await trio.sleep(1)
        deliver(jobs)
        await trio.sleep(1)
        await worker.stop()
    return sends(script)[-1]


def deliver_text(script, subscription, body):
    head = f"MESSAGE\nsubscription:{subscription.id}\nmessage-id:1\nack:1\n\n"
    script.line.say_raw(head.encode() + body + b"\0")


@pytest.mark.parametrize(
    ("version", "form"),
    [
        *((each, JAVA) for each in ("5.17.2", "5.18.5", "6.0.1", "6.1.3")),
        *((each, STANDARD) for each in ("5.18.6", "5.19.0", "6.1.4", "6.1.10", "6.2.0")),
    ],
)
async def test_activemq_is_sent_text_in_the_form_that_it_reads(script, clock, version, form):
    async with script.connect(server=f"ActiveMQ/{version}") as client:
        await client.send(Q, SMILE, text=True)
        async with client.subscribe(Q) as messages:
            deliver_text(script, messages, JAVA)
            message = await messages.receive()
            await client.forward(message, "/queue/b")
        await dead_letter_of(script, client, lambda jobs: deliver_text(script, jobs, JAVA))
    assert message.text == SMILE
    assert [(f.body, "content-length" in f.headers) for f in sends(script)] == [(form, False)] * 3


async def test_a_dead_letter_that_activemq_would_alter_as_text_is_stored_as_bytes(script, clock):
    async with script.connect(server="ActiveMQ/6.2.0") as client:
        letter = await dead_letter_of(script, client, lambda s: deliver_text(script, s, b"\xff"))
    assert (letter.body, letter.headers["content-length"]) == (b"\xff", "1")


@pytest.mark.parametrize(
    ("shown", "sent"),
    [("/reply-queue/answers", "answers"), ("/reply-queue/a/b",) * 2, ("/queue/answers",) * 2],
)
async def test_a_copy_has_its_reply_address_and_no_settings_of_a_stream(script, clock, shown, sent):
    settings = {"x-stream-max-segment-size-bytes": "1000000", "x-stream-filter-size-bytes": "32"}
    headers = {"reply-to": shown, "x-stream-filter-value": "eu", **settings}

    def deliver(subscription):
        script.lines[0].deliver(subscription, b"1", **headers)

    async with script.connect(server="RabbitMQ/4") as client:
        async with client.subscribe(Q) as messages:
            deliver(messages)
            await client.forward(await messages.receive(), "/queue/b")
        await dead_letter_of(script, client, deliver)
    forwarded, letter = sends(script)
    for copy in forwarded.headers, letter.headers:
        assert (copy["reply-to"], copy["x-stream-filter-value"]) == (sent, "eu")
        assert not any(name in copy for name in settings)


@on("rabbitmq")
async def test_a_request_that_was_forwarded_is_answered(broker, queue):
    async def forward_and_answer():
        await client.forward(await front.receive(), f"{queue}-back")
        await (await back.receive()).respond(b"answer")

    async with (
        connect(broker) as client,
        client.subscribe(queue) as front,
        client.subscribe(f"{queue}-back") as back,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(forward_and_answer)
        assert (await client.request(queue, b"", timeout=30)).data == b"answer"


@pytest.mark.parametrize(
    ("version", "kind", "priority", "cause"),
    [
        ("3.13.7", "quorum", 1, "before RabbitMQ 4.0"),
        ("4.3.0", "quorum", 32, "highest priority is 31"),
        ("4.3.0", "stream", 1, "a stream would ignore"),
    ],
)
async def test_a_priority_that_the_queue_lacks_is_refused(script, version, kind, priority, cause):
    async with script.connect(server=f"RabbitMQ/{version}") as client:
        with pytest.raises(ValueError, match=cause):
            await client.send(Q, b"", headers={"x-queue-type": kind}, priority=priority)


@on("rabbitmq4")
async def test_a_quorum_queue_has_two_priorities_and_then_more(broker, queue):
    async with connect(broker) as client:
        for priority in 1, 2, 31:
            body = b"%d" % priority
            await client.send(queue, body, headers=QUORUM, priority=priority, receipt=True)
        async with client.subscribe(f"/amq{queue}") as messages:
            order = [int(each.data) for each in await take(messages, 3)]
        assert order == ([31, 1, 2] if "/4.2" in client.session.server else [31, 2, 1])


@on("rabbitmq")
async def test_a_quorum_queue_counts_the_consumers_that_a_message_has_outlived(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"", headers=QUORUM, receipt=True)
    counts = []
    for _ in range(3):
        async with connect(broker) as client, client.subscribe(f"/amq{queue}") as messages:
            counts.append((await messages.receive()).headers.get("x-delivery-count", "0"))
            await client.aclose()
    assert counts == ["0", "1", "2"]


@on("rabbitmq43")
async def test_a_message_that_has_often_come_back_is_given_back_where_that_is_free(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"", headers=QUORUM, receipt=True)
    for _ in range(10):
        async with connect(broker) as client, client.subscribe(f"/amq{queue}") as messages:
            await messages.receive()
            await client.aclose()
    async with connect(broker) as client:
        for _ in range(25):
            async with client.subscribe(f"/amq{queue}") as messages:
                assert (await messages.receive()).headers["x-delivery-count"] == "10"


async def with_consumer_timeout(broker, queue):
    name, policy = queue.removeprefix("/queue/"), '{"consumer-timeout":1000}'
    await trio.to_thread.run_sync(rabbitmqctl, broker, "set_policy", name, name, policy)
    async with connect(broker) as client:
        await client.send(queue, b"slow", headers=QUORUM, receipt=True)
    return f"/amq{queue}"


@on("rabbitmq43")
async def test_a_consumer_that_passes_its_timeout_loses_its_link_and_goes_on(broker, queue):
    queue = await with_consumer_timeout(broker, queue)
    with suppress(Disconnected):
        async with connect(broker) as client, client.subscribe(queue) as messages:
            await messages.receive()
            with pytest.raises(Disconnected, match="consumer timeout"):
                await messages.receive()
    async with connect(broker, reconnect=Reconnect()) as client, client.subscribe(queue) as again:
        _, second = await take(again, 2)
        await second.ack(receipt=True)
        assert (second.data, client.statistics().reconnects) == (b"slow", 1)
    assert await leftovers(broker, queue) == []


@on("rabbitmq43")
async def test_a_deleted_queue_is_not_taken_for_a_timeout(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as messages:
        await client.send(queue, b"held")
        await messages.receive()
        name = queue.removeprefix("/queue/")
        await trio.to_thread.run_sync(rabbitmqctl, broker, "delete_queue", name)
        with pytest.raises(BrokerError, match="Server cancelled"):
            await messages.receive()
        await client.flush()


@pytest.mark.parametrize(("others", "sizes"), [(0, [1024, 1024, 1]), (14, [1024, 1024])])
async def test_messages_are_given_back_in_transactions_that_fit(script, clock, others, sizes):
    async with script.connect(server="RabbitMQ/4.4.0") as client, AsyncExitStack() as stack:
        for _ in range(others):
            await stack.enter_async_context(client.transaction())
        async with client.subscribe(Q, prefetch=3000) as messages:
            script.line.deliver(messages, *(b"%d" % number for number in range(2049)))
            await take(messages, 2049)
        await client.flush()
    names = [frame.headers["transaction"] for frame in script.line.of("NACK")]
    assert [names.count(name) for name in dict.fromkeys(names)] == sizes
    commands = [frame.command for frame in script.line.frames]
    assert commands[commands.index("UNSUBSCRIBE") :][1 : len(sizes) + 1] == ["COMMIT"] * len(sizes)


async def test_a_transaction_past_the_brokers_limits_is_refused_alone(script, clock):
    async with script.connect(server="RabbitMQ/4.4.0") as client:
        async with AsyncExitStack() as stack:
            for _ in range(16):
                transaction = await stack.enter_async_context(client.transaction())
            with pytest.raises(BrokerError, match="16 open transactions") as caught:
                await client.transaction().__aenter__()
            for _ in range(1024):
                await transaction.send(Q, b"")
            with pytest.raises(ValueError, match="at most 1024 SEND frames"):
                await transaction.send(Q, b"")
        async with client.transaction():
            pass
    assert caught.value.outcome is Outcome.NOT_SENT
    assert (len(script.line.of("COMMIT")), len(script.line.bodies)) == (17, 1024)
