"""A program that sets no option loses nothing."""

import re
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BrokerError,
    MoonlinkError,
    Outcome,
    Reconnect,
    State,
    Timeout,
    Unconfirmed,
    stomp,
    testing,
)
from tests.stomp.brokers import rabbitmqctl
from tests.stomp.helpers import connect, fill, leftovers, on, on_dialects, take

Q = "/queue/a"


async def limit_to_one(broker, name):
    policy = '{"max-length":1,"overflow":"reject-publish"}'
    await trio.to_thread.run_sync(rabbitmqctl, broker, "set_policy", name, name, policy)


async def full_queue(broker, queue):
    await limit_to_one(broker, queue.removeprefix("/queue/"))
    await fill(broker, queue, 1)
    return f"/amq{queue}"


@on_dialects
async def test_every_way_of_sending_is_persistent_unless_told_otherwise(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as messages:
        await client.send(queue, b"fleeting", persistent=False)
        fleeting = await messages.receive()
        await client.send(queue, b"")
        await client.send(queue, b"", headers={"persistent": "true"})
        await client.submit(queue, b"", headers={"a": "b"})
        await client.forward(fleeting, queue)
        async with client.transaction() as transaction:
            await transaction.send(queue, b"")
            await transaction.forward(fleeting, queue)
        kept = await take(messages, 6)
    assert fleeting.headers.get("persistent") != "true"
    assert [message.headers.get_all("persistent") for message in kept] == [["true"]] * 6


@pytest.mark.parametrize("look", ["outcome", "error", "done", "broker_receipt", "__repr__"])
async def test_looking_at_a_ticket_does_not_silence_its_refusal(script, clock, look):
    script.reactions["SEND"] = lambda frame: script.line.refuse(frame)
    async with script.connect() as client:
        ticket = await client.submit(Q, b"", receipt=True)
        assert await ticket.wait() is Outcome.REJECTED
        getattr(ticket, look)
        assert not ticket.cancel()
        with pytest.raises(BrokerError):
            await client.flush()


async def require_seen_as_refused(broker, destination):
    async def run(call, flushes):
        async with connect(broker) as client:
            await call(client, destination, b"refused")
            if flushes:
                await client.flush()
                pytest.fail("the flush raised nothing")

    # Often, as the refusal and the answer to the flush are in a race.
    for call, flushes in [*product([stomp.Client.send, stomp.Client.submit], [True, False])] * 10:
        with pytest.raises(MoonlinkError):
            await run(call, flushes)


@on("rabbitmq")
async def test_a_send_to_a_missing_exchange_fails_the_flush_or_the_exit(broker):
    await require_seen_as_refused(broker, "/exchange/missing/key")


@on("rabbitmq", real=True)
async def test_a_send_to_a_full_queue_fails_the_flush_or_the_exit(broker, queue):
    await require_seen_as_refused(broker, await full_queue(broker, queue))


@on("rabbitmq", real=True)
async def test_a_full_queue_behind_an_exchange_fails_the_flush_or_the_exit(broker, queue):
    name = queue.removeprefix("/queue/")
    destination = f"/exchange/amq.direct/{name}"
    await limit_to_one(broker, name)
    async with connect(broker) as client:
        async with client.subscribe(destination, durable=name, headers={"x-queue-name": name}):
            pass
        await client.send(destination, b"fits", receipt=True)
    await require_seen_as_refused(broker, destination)


@on("activemq")
async def test_what_may_be_a_jms_map_message_is_not_forwarded_without_its_body(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as messages:
        await client.send(queue, "", text=True)
        await client.send(queue, b"")
        text, empty = await take(messages, 2)
        with pytest.raises(ValueError, match="JMS map or object"):
            await client.forward(text, f"{queue}-target")
        await client.forward(empty, f"{queue}-target")
    assert await leftovers(broker, f"{queue}-target", 1) == [b""]


@on("rabbitmq", real=True)
@pytest.mark.parametrize("in_transaction", [False, True])
async def test_a_client_that_uses_queues_hears_of_a_full_one_behind_a_topic(
    broker, queue, in_transaction
):
    topic, name = queue.replace("/queue/", "/topic/"), f"{queue.removeprefix('/queue/')}-behind"
    await limit_to_one(broker, name)
    async with connect(broker) as client:
        async with client.subscribe(topic, durable=name, headers={"x-queue-name": name}):
            pass
        async with client.transaction() if in_transaction else nullcontext(client) as sender:
            await sender.send(queue, b"")
        await client.send(topic, b"fits")
        await client.flush()
        await client.send(topic, b"refused")
        with pytest.raises(Unconfirmed):
            await client.flush()
        await client.aclose()


@on("rabbitmq")
async def test_no_way_of_sending_feeds_a_queue_that_does_not_exist(broker, queue):
    async with connect(broker) as client, client.publisher() as publisher:
        for call in (client.send, client.submit, client.request, publisher.send):
            with pytest.raises(BrokerError, match="there is no queue") as caught:
                await call(f"/amq{queue}", b"dropped")
            assert caught.value.outcome is Outcome.NOT_SENT
        await client.send(queue, b"first", receipt=True)
        await client.send(f"/amq{queue}", b"second")
    assert await leftovers(broker, queue, 2) == [b"first", b"second"]


def answer_questions(script, answers):
    """Have each question about a queue get the next of these. With None, it gets no answer."""

    def answer(frame):
        if "x-stream-offset" in frame.headers and (label := answers.pop(0)) is not None:
            script.line.say("ERROR", {"message": label})

    script.reactions["SUBSCRIBE"] = answer


async def sends(client, count=1, **options):
    """Send from so many tasks at once, and return how each call ended."""

    async def send():
        try:
            await client.send("/amq/queue/a", b"", **options)
            endings.append(None)
        except MoonlinkError as error:
            endings.append((type(error), error.outcome))

    endings = []
    async with trio.open_nursery() as nursery:
        for _ in range(count):
            nursery.start_soon(send)
    return endings


async def test_many_tasks_share_one_question_about_a_queue(script, clock):
    answer_questions(script, ["not_found", "precondition_failed"])
    async with script.connect(server="RabbitMQ/4.2.5") as client:
        assert await sends(client, 20) == [(BrokerError, Outcome.NOT_SENT)] * 20
        assert await sends(client, 20) == [None] * 20
        assert (len(script.lines), len(script.lines[0].of("SEND"))) == (3, 20)


async def test_a_vague_error_is_not_taken_for_the_answer_to_a_question(script, clock):
    def answer(frame):
        script.line.say("ERROR", {"message": "Processing error"})
        script.line.say("ERROR", {"message": "not_found"})

    script.reactions["SUBSCRIBE"] = answer
    async with script.connect(server="RabbitMQ/3.10.8") as client:
        assert await sends(client) == [(BrokerError, Outcome.NOT_SENT)]


async def test_a_question_that_gets_no_answer_lets_nothing_through(script, clock):
    answer_questions(script, [None, "not_found"])
    async with script.connect(server="RabbitMQ/4.2.5") as client:
        assert await sends(client, timeout=0.2) == [(Timeout, Outcome.NOT_SENT)]
        assert await sends(client, timeout=60) == [(BrokerError, Outcome.NOT_SENT)]
        assert not script.lines[0].of("SEND")


@pytest.mark.parametrize("flushes", [True, False])
async def test_a_queue_that_is_deleted_under_a_sender_fails_the_flush_or_the_exit(
    script, clock, flushes
):
    async def run():
        async with script.connect(server="RabbitMQ/4.2.5") as client:
            assert await sends(client) == [None]
            await trio.sleep(31)
            assert await sends(client) == [None]
            if flushes:
                await client.flush()
                pytest.fail("the flush raised nothing")

    async def answer_late():
        await trio.sleep(31.5)
        script.line.say("ERROR", {"message": "not_found"})

    answer_questions(script, ["precondition_failed", None])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer_late)
        with pytest.raises(BrokerError, match="has been deleted"):
            await run()


@pytest.mark.parametrize(
    ("first", "last"),
    [
        ("precondition_failed", (BrokerError, Outcome.NOT_SENT)),
        ("too many connections", (BrokerError, Outcome.NOT_SENT)),
        ("access_refused", None),
    ],
)
async def test_an_old_answer_lets_nothing_through_unless_asking_is_denied(
    script, clock, first, last
):
    def refuse_once(frame):
        del script.reactions["CONNECT"]
        script.line.say("ERROR", {"message": "Bad CONNECT"}, b"Access refused for user 'test'")

    is_busy = first == "too many connections"
    answer_questions(script, ["not_found"] if is_busy else [first, "not_found"])
    async with script.connect(server="RabbitMQ/4.2.5") as client:
        if is_busy:
            script.reactions["CONNECT"] = refuse_once
        assert await sends(client) == [None]
        await trio.sleep(3600)
        assert await sends(client) == [last]


async def test_a_publisher_asks_about_the_queues_of_what_it_took_in_an_outage(script, clock):
    answer_questions(script, ["not_found"])
    async with script.connect(server="RabbitMQ/4.2.5", reconnect=Reconnect()) as client:

        async def publish():
            async with client.publisher() as publisher:
                script.line.hang_up()
                await client.wait_state(State.RECONNECTING)
                await publisher.send("/amq/queue/a", b"")

        with pytest.raises(Unconfirmed, match=r"1 not sent.*there is no queue"):
            await publish()
    assert not any(line.of("SEND") for line in script.lines)


async def test_only_a_flush_waits_for_a_receipt_that_nobody_asked_for(script, clock):
    script.ignored = {"SEND"}
    async with script.connect(server="RabbitMQ/4.2.5", reconnect=Reconnect()) as client:
        tickets = [await client.send(Q, b"") for _ in range(3)]
        assert {(each.done, each.outcome) for each in tickets} == {(True, Outcome.WRITTEN)}
        for frame in script.line.of("SEND")[1:]:
            script.line.confirm(frame)
        with trio.move_on_after(60) as waiting:
            await client.flush()
        assert waiting.cancelled_caught
        script.line.hang_up()
        with pytest.raises(Unconfirmed) as caught:
            await client.flush()
        assert caught.value.in_doubt == 1


@on("rabbitmq")
async def test_a_flush_does_not_wait_for_a_send_that_was_answered_with_an_error(broker, queue):
    async with connect(broker) as client:
        await client.send("/nonsense/a", b"")
        with pytest.raises(BrokerError, match="not a valid destination"):
            await client.flush()
        await client.send(queue, b"")
        await client.flush()


@pytest.mark.parametrize("topic", ["/topic/a", "/exchange/amq.topic/a"])
async def test_a_topic_is_asked_for_receipts_only_once_that_adds_no_risk(script, topic):
    async with script.connect(server="RabbitMQ/4.2.5") as client:
        for destination in topic, Q, topic:
            await client.send(destination, b"")
    assert ["receipt" in frame.headers for frame in script.line.of("SEND")] == [False, True, True]


@on("rabbitmq4")
async def test_a_subscriber_that_leaves_is_not_taken_for_a_full_queue(broker, queue):
    topic, errors = queue.replace("/queue/", "/topic/"), []

    async def publish():
        async with connect(broker, reconnect=Reconnect()) as publisher:
            while True:
                try:
                    await publisher.send(topic, b"")
                    await publisher.flush()
                except MoonlinkError as error:
                    errors.append(str(error))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(publish)
        for _ in range(20):
            async with connect(broker) as client, client.subscribe(topic) as messages:
                await messages.receive()
        nursery.cancel_scope.cancel()
    # About one time in a thousand, it deletes a queue between routing and delivery, and says so.
    assert [each for each in errors if not re.search("failed to deliver|Processing", each)] == []


@on("rabbitmq")
@pytest.mark.parametrize("options", [{}, {"user": "reader"}, {"receipts": False}])
@pytest.mark.parametrize("ack", ["client", "client-individual"])
async def test_unsettled_messages_go_back_when_the_block_is_left(broker, queue, options, ack):
    queues = [queue, f"{queue}-other"]
    bodies = [await fill(broker, each, 10) for each in queues]
    async with connect(broker, **options) as client:
        async with (
            client.subscribe(f"/amq{queues[0]}", ack=ack) as first,
            client.subscribe(f"/amq{queues[1]}", ack=ack) as second,
        ):
            await (await take(first, 10))[0].ack()
            await take(second, 10)
        assert await leftovers(broker, queues[0], 9) == bodies[0][1:]
        assert await leftovers(broker, queues[1], 10) == bodies[1]
        await client.flush()


@on("rabbitmq")
async def test_messages_that_are_still_on_their_way_go_back_too(broker, queue):
    bodies, seen = await fill(broker, queue, 400), []
    async with connect(broker) as client:
        for _ in range(8):
            async with client.subscribe(queue, id="same") as messages:
                for message in await take(messages, 25):
                    await message.ack()
                    seen.append(message.data)
        assert sorted(seen + await leftovers(broker, queue, 200)) == sorted(bodies)


@on("rabbitmq")
async def test_a_reader_of_direct_replies_gives_messages_back_too(broker, queue):
    bodies = await fill(broker, queue, 3)
    async with (
        connect(broker) as client,
        client.subscribe("/amq/queue/amq.rabbitmq.reply-to", ack="auto"),
    ):
        async with client.subscribe(queue) as messages:
            await take(messages, 3)
        await client.flush()
        assert await leftovers(broker, queue, 3) == bodies


@on("rabbitmq4")
async def test_short_subscriptions_do_not_use_up_a_quorum_queues_deliveries(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"job", headers={"x-queue-type": "quorum"}, receipt=True)
        for _ in range(25):
            async with client.subscribe(f"/amq{queue}"):
                await client.flush()
    assert await leftovers(broker, f"/amq{queue}", 1) == [b"job"]


@on("peer", "activemq", "rabbitmq")
async def test_a_transaction_moves_a_message(broker, queue):
    target = f"{queue}-target"
    async with connect(broker) as client, client.subscribe(queue) as messages:
        await client.send(queue, b"order", headers={"region": "eu"})
        message = await messages.receive()
        async with client.transaction() as transaction:
            await transaction.forward(message, target, headers={"moved": "yes"})
            await transaction.ack(message)
        async with client.subscribe(target) as moved:
            copy = await moved.receive()
    assert (copy.data, copy.headers["region"], copy.headers["moved"]) == (b"order", "eu", "yes")
    assert await leftovers(broker, queue) == []


@on("rabbitmq", real=True)
async def test_a_message_that_cannot_be_moved_stays_where_it_was(broker, queue):
    target = await full_queue(broker, f"{queue}-full")
    await fill(broker, queue, 1)

    async def move(client, message):
        async with client.transaction() as transaction:
            await transaction.ack(message)
            await transaction.forward(message, target)

    async with connect(broker, reconnect=Reconnect()) as client, client.subscribe(queue) as source:
        with pytest.raises(MoonlinkError) as caught:
            await move(client, await source.receive())
        assert caught.value.outcome_unknown
        assert (await source.receive()).data == b"0"


@on("rabbitmq")
async def test_a_message_is_not_moved_to_a_queue_that_does_not_exist(broker, queue):
    target = f"{queue}-target"
    await fill(broker, queue, 1)

    async def move(message):
        async with client.transaction() as transaction:
            await transaction.forward(message, f"/amq{target}")
            await transaction.ack(message)

    async with connect(broker) as client, client.subscribe(queue) as source:
        message = await source.receive()
        for attempt in (move, partial(client.forward, destination=f"/amq{target}")):
            with pytest.raises(BrokerError, match="there is no queue") as caught:
                await attempt(message)
            assert caught.value.outcome is Outcome.NOT_SENT
        await client.send(target, b"first", receipt=True)
        await move(message)
    assert await leftovers(broker, target, 2) == [b"first", b"0"]
    assert await leftovers(broker, queue) == []


@pytest.mark.parametrize(
    ("ignored", "story"), [("SEND", "acknowledged nothing"), ("second COMMIT", "may come again")]
)
async def test_a_commit_that_took_effect_in_part_says_so(script, clock, ignored, story):
    def commit(frame):
        if len(script.line.of("COMMIT")) == 1:
            script.line.confirm(frame)

    async def move(message):
        async with client.transaction() as transaction:
            await transaction.forward(message, Q)
            await transaction.ack(message)

    script.ignored, script.reactions["COMMIT"] = {ignored}, commit
    async with script.connect(server="RabbitMQ/4") as client, client.subscribe(Q) as messages:
        script.line.deliver(messages, b"1")
        with pytest.raises(MoonlinkError, match=f"in part.*{story}") as caught:
            await move(await messages.receive())
        assert caught.value.outcome_unknown
    [ack] = script.line.of("ACK")
    committed = [frame.headers["transaction"] for frame in script.line.of("COMMIT")]
    assert (ack.headers["transaction"] in committed) == (ignored != "SEND")


async def test_an_ack_whose_commit_is_under_way_is_not_given_back(script, clock):
    def commit(frame):
        if frame.headers["transaction"] != script.line.of("ACK")[0].headers["transaction"]:
            script.line.confirm(frame)

    async def acknowledge(message):
        async with client.transaction() as transaction:
            await transaction.ack(message)

    script.reactions["COMMIT"] = commit
    async with script.connect(server="RabbitMQ/4.2") as client, trio.open_nursery() as nursery:
        async with client.subscribe(Q) as messages:
            script.line.deliver(messages, b"1", b"2")
            nursery.start_soon(acknowledge, await messages.receive())
            await wait_all_tasks_blocked()
            del script.reactions["COMMIT"]
            script.line.confirm(script.line.of("COMMIT")[1])
        await client.flush()
    assert [frame.headers["id"] for frame in script.line.of("NACK")] == ["m2"]


async def test_a_subscription_waits_for_its_id_no_longer_than_its_timeout(script, clock):
    async with script.connect(server="RabbitMQ/4.2") as client:
        async with client.subscribe(Q, id="same"):
            script.ignored = {"SUBSCRIBE"}
        with pytest.raises(Timeout, match="earlier subscription"):
            await client.subscribe(Q, id="same", timeout=1).__aenter__()


async def test_a_broker_that_takes_no_second_connection_is_asked_only_once(script, clock):
    async with script.connect(server="RabbitMQ/4.2") as client, client.subscribe(Q) as messages:
        script.line.deliver(messages, b"1")
        refusal = {"message": "Bad CONNECT"}, b"Virtual host '/' access denied"  # At its limit.
        script.reactions["CONNECT"] = lambda _: script.line.say("ERROR", *refusal)
        message = await messages.receive()
        for _ in range(2):
            await client.forward(message, "/amq/queue/b")
    assert [(line.bodies, line.closed) for line in script.lines] == [([b"1"] * 2, True), ([], True)]


@on("rabbitmq")
@pytest.mark.parametrize("kind", ["classic", "stream"])
async def test_nothing_is_skipped_in_an_outage_before_the_first_message(broker, queue, kind):
    async with connect(broker) as client, client.subscribe(queue, headers={"x-queue-type": kind}):
        queue = f"/amq{queue}"
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
        client.subscribe(queue) as messages,
    ):
        proxy.refuse()
        proxy.cut()
        bodies = await fill(broker, queue, 3)
        proxy.resume()
        assert [message.data for message in await take(messages, 3)] == bodies
        assert client.statistics().reconnects == 1


@on_dialects
async def test_a_durable_subscription_keeps_what_is_sent_until_it_is_deleted(broker, queue):
    name = queue.removeprefix("/queue/")
    topic = f"/topic/{name}"

    async def visit(client_id, *, delete=False):
        async with (
            connect(broker, client_id=client_id) as client,
            client.subscribe(topic, durable="billing") as messages,
        ):
            await client.send(topic, end := f"{client_id} {next(visits)}".encode(), receipt=True)
            seen = []
            while end not in seen:
                seen.append((message := await messages.receive()).data)
                await message.ack(receipt=True)
            await messages.unsubscribe(delete_durable=delete)
        return len(seen) - 1

    visits, one, two = iter(range(9)), f"{name}-1", f"{name}-2"
    assert [await visit(one), await visit(two)] == [0, 0]
    assert [await visit(one, delete=True), await visit(two, delete=True)] == [1, 1]
    assert await visit(one, delete=True) == 0


@on("rabbitmq", real=True)
async def test_a_subscription_to_an_exchange_can_be_durable(broker, queue):
    destination = queue.replace("/queue/", "/exchange/amq.direct/")
    async with connect(broker) as client, client.subscribe(destination, durable="billing"):
        pass
    await fill(broker, destination, 1)
    async with connect(broker) as client, client.subscribe(destination, durable="billing") as kept:
        with pytest.raises(ValueError, match="would delete nothing"):
            await kept.unsubscribe(delete_durable=True)
        assert (await kept.receive()).data == b"0"


LASTING = {"durable": "true", "auto-delete": "false"}
NAMED = {"activemq.subscriptionName": "billing"}


@pytest.mark.parametrize(
    ("server", "options", "reason"),
    [
        ("ActiveMQ", {"durable": "billing"}, "client_id"),
        ("ActiveMQ-Artemis", {"durable": "billing"}, "client_id"),
        ("ActiveMQ", {"headers": NAMED}, "client-id"),
        ("ActiveMQ", {"headers": LASTING, "id": "a"}, "header activemq.subscriptionName"),
        ("ActiveMQ", {"selector": "a", "headers": {"selector": "b"}}, "not both"),
        ("RabbitMQ", {"headers": {"durable": "true"}, "id": "a"}, "auto-delete:false"),
        ("RabbitMQ", {"headers": {"persistent": "True"}, "id": "a"}, "auto-delete:false"),
        ("RabbitMQ", {"headers": LASTING}, "an id="),
        ("RabbitMQ", {"headers": NAMED, "id": "a"}, "durable:true"),
        ("RabbitMQ", {"durable": "billing", "id": "a"}, "sets these itself"),
        ("RabbitMQ", {"durable": True}, "the subscription's name"),
        ("RabbitMQ", {"durable": "billing", "destination": Q}, "is for a topic"),
        ("RabbitMQ", {"selector": "a = 'b'"}, "would ignore selector"),
        ("RabbitMQ", {"headers": {"selector": "a = 'b'"}}, "would ignore selector"),
        ("Other", {"selector": "a = 'b'"}, "dialect="),
        ("Other", {"durable": "billing"}, "dialect="),
    ],
)
async def test_what_the_broker_would_ignore_is_refused(script, clock, server, options, reason):
    async with script.connect(server=server) as client:
        with pytest.raises(ValueError, match=reason):
            client.subscribe(**{"destination": "/topic/a", **options})


@pytest.mark.parametrize(
    "options",
    [{"client_id": ""}, {"client_id": "a\nb"}, {"client_id": "a", "headers": {"client-id": "b"}}],
)
async def test_a_bad_client_id_is_refused(script, options):
    with pytest.raises(ValueError, match="client_id"):
        async with script.connect(**options):
            pass


@on("activemq", "artemis")
@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        ("region = 'eu'", [0]),
        ("NOT (region = 'eu')", [1, 2]),
        ("region <> 'eu' AND region NOT IN ('us', 'asia')", [2]),
        ("region LIKE '_s' or region IS NULL", [1, 3]),
        ("region IS NOT NULL AND region LIKE 'it''%'", [2]),
    ],
)
async def test_a_selector_leaves_other_messages_alone(broker, queue, selector, expected):
    async with connect(broker) as client:
        for number, region in enumerate(["eu", "us", "it's", None]):
            headers = region and {"region": region}
            await client.send(queue, b"%d" % number, headers=headers, receipt=True)
        async with client.subscribe(queue, selector=selector) as messages:
            for number in expected:
                message = await messages.receive()
                assert message.data == b"%d" % number
                await message.ack(receipt=True)
    rest = [b"%d" % number for number in range(4) if number not in expected]
    assert await leftovers(broker, queue, len(rest)) == rest
