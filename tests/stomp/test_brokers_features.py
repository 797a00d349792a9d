"""What each broker does with the client's calls. Its peer must do the same."""

import time

import pytest
import trio

from moonlink import BrokerError, ConnectFailed, stomp
from tests.stomp.helpers import connect, fill, leftovers, on, on_dialects, open_line, take


def name_of(queue):
    return queue.removeprefix("/queue/")


def dead_letters_to(queue):
    return {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": name_of(queue)}


async def dead_letters(client, queue, count):
    """Empty ActiveMQ's one queue of them, until so many have come from this queue."""
    found = []
    async with client.subscribe("/queue/ActiveMQ.DLQ") as subscription:
        while len(found) < count:
            message = await subscription.receive()
            await message.ack(receipt=True)
            if message.headers["original-destination"].endswith(name_of(queue)):
                found.append(message)
    return found


@on_dialects
async def test_the_client_knows_the_broker_and_its_shortest_heart_beat(broker):
    async with connect(broker, heartbeat=stomp.Heartbeat(send=0.4, receive=0.4)) as client:
        session = client.session
    shortest = {"activemq": 0.4, "rabbitmq": 1, "artemis": 0.5}[broker.name]
    assert session.dialect == broker.name
    assert session.send_interval == session.receive_interval == shortest


@on("activemq")
async def test_only_a_persistent_message_of_a_lasting_queue_is_dead_lettered(broker, queue):
    topic = f"/topic/{name_of(queue)}"
    async with connect(broker) as client:
        for destination, persistent in (queue, False), (topic, True), (queue, True):
            async with client.subscribe(destination) as subscription:
                await client.send(destination, b"%d" % persistent, persistent=persistent, ttl=600)
                rejected = await subscription.receive()
                await rejected.nack(receipt=True)
        (letter,) = await dead_letters(client, queue, 1)
    assert (letter.data, letter.headers["original-destination"]) == (b"1", queue)
    assert (letter.destination, letter.headers["expires"]) == ("/queue/ActiveMQ.DLQ", "0")
    assert letter.headers["originalExpiration"] == rejected.headers["expires"]
    assert letter.headers["message-id"] == rejected.headers["message-id"]


@on("activemq")
async def test_a_message_that_has_expired_is_a_dead_letter_on_activemq(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"stale", persistent=True, ttl=0.2, receipt=True)
        await trio.sleep(0.25)
        assert await leftovers(broker, queue) == []
        (letter,) = await dead_letters(client, queue, 1)
    assert "Message Expired" in letter.headers["dlqDeliveryFailureCause"]


@on("rabbitmq")
async def test_dead_letters_and_a_queues_ttl_make_a_retry_loop(broker, queue):
    waiting = f"{queue}-waiting"
    wait = {**dead_letters_to(queue), "x-message-ttl": "50"}
    async with connect(broker) as client:
        async with client.subscribe(waiting, headers=wait):
            pass
        async with client.subscribe(queue, headers=dead_letters_to(waiting)) as subscription:
            await client.send(queue, b"job", ttl=600)
            for _ in range(2):
                await (await subscription.receive()).nack(requeue=False)
            again = await subscription.receive()
    assert (again.destination, again.headers["redelivered"]) == (queue, "false")
    assert again.headers["x-first-death-reason"] == "rejected"
    assert again.headers["x-first-death-queue"] == name_of(queue)
    assert "expiration" not in again.headers


@on("rabbitmq")
async def test_an_expired_message_may_go_to_a_topic_under_its_own_key(broker, queue):
    topic, headers = f"/topic/{name_of(queue)}", {"x-dead-letter-exchange": "amq.topic"}
    async with connect(broker) as client, client.subscribe(topic) as letters:
        await client.send(queue, b"stale", headers=headers, ttl=0.01)
        letter = await letters.receive()
    assert (letter.destination, letter.headers["x-first-death-reason"]) == (topic, "expired")


@on("rabbitmq")
@pytest.mark.parametrize(
    ("first", "second", "reason"),
    [
        ({"x-max-priority": "3"}, {}, "inequivalent arg 'x-max-priority'"),
        ({}, {"x-dead-letter-exchange": ""}, "inequivalent arg 'x-dead-letter-exchange'"),
        ({}, {"auto-delete": "true"}, "inequivalent arg 'auto_delete'"),
        ({"exclusive": "true"}, {"exclusive": "true"}, "RESOURCE_LOCKED"),
        ({}, {"durable": "false"}, "RESOURCE_LOCKED"),
    ],
)
async def test_each_connection_must_declare_a_queue_alike(broker, queue, first, second, reason):
    async with connect(broker) as owner, connect(broker) as client:
        await owner.send(queue, b"", headers=first, receipt=True)
        await owner.send(queue, b"", headers=second, receipt=True)  # It declares only once.
        with pytest.raises(BrokerError, match=reason):
            await client.send(queue, b"", headers=second, receipt=True)
        await client.aclose()


@on("rabbitmq")
async def test_amq_queue_uses_a_queue_and_never_makes_one(broker, queue):
    async with connect(broker) as owner, connect(broker) as client:
        async with open_line(broker) as line:
            await line.do("SEND", {"destination": f"/amq{queue}"}, b"dropped")
        await owner.send(name_of(queue), b"a", headers={"x-max-priority": "3"}, receipt=True)
        await client.send(f"/amq{queue}", b"b", receipt=True)
        async with client.subscribe(f"/amq{queue}") as subscription:
            messages = await take(subscription, 2)
    assert [(each.data, each.destination) for each in messages] == [(b"a", queue), (b"b", queue)]


@on("rabbitmq")
async def test_a_selector_is_ignored(broker, queue):
    await fill(broker, queue, 1)
    async with open_line(broker) as line:
        await line.do("SUBSCRIBE", {"id": "s", "destination": queue, "selector": "a=1"})
        assert (await line.message()).body == b"0"


@on("activemq")
async def test_a_name_with_no_known_prefix_is_a_queue(broker, queue):
    async with connect(broker) as client:
        await client.send(f"/amq{queue}", b"a", receipt=True)
    assert await leftovers(broker, f"/queue//amq{queue}", 1) == [b"a"]


@on("artemis")
async def test_only_a_header_makes_a_queue_of_an_address(broker, queue):
    address, multicast = name_of(queue), {"subscription-type": "MULTICAST"}
    async with connect(broker) as client:
        await client.send(address, b"dropped", receipt=True)
        async with client.subscribe(address) as one, client.subscribe(address) as two:
            await client.send(address, b"both")
            assert (await one.receive()).data == (await two.receive()).data == b"both"
            await client.send(address, b"kept", headers={"destination-type": "ANYCAST"})
            await client.send(address, b"everywhere", receipt=True)
            assert (await one.receive()).data == b"everywhere"
        async with client.subscribe(address, headers=multicast) as late:
            assert [each.data for each in await take(late, 2)] == [b"kept", b"everywhere"]


@on_dialects
async def test_priorities_count_except_on_activemq(broker, queue):
    headers = {"x-max-priority": "5"}
    async with connect(broker) as client:
        for priority in 1, 5, 9, 2:
            await client.send(queue, b"", headers=headers, priority=priority, receipt=True)
        async with client.subscribe(queue, headers=headers) as subscription:
            order = "".join(each.headers["priority"] for each in await take(subscription, 4))
    assert order == {"activemq": "1592", "rabbitmq": "5921", "artemis": "9521"}[broker.name]


@on_dialects
async def test_a_message_that_has_expired_is_not_delivered(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"fresh", ttl=600)
        await client.send(queue, b"stale", ttl=0.05, receipt=True)
        await trio.sleep(0.1)
    assert await leftovers(broker, queue, 1) == [b"fresh"]


@on("activemq", "artemis")
async def test_a_delayed_message_is_overtaken_and_lives_from_when_it_is_due(broker, queue):
    async with connect(broker, scheduler=True) as client, client.subscribe(queue) as subscription:
        start = time.time()
        await client.submit(queue, b"late", delay=0.3, ttl=60)
        await client.submit(queue, b"early")
        early, late = await take(subscription, 2)
    assert (early.data, late.data) == (b"early", b"late")
    assert time.time() > start + 0.299
    assert int(late.headers["expires"]) / 1000 > start + 60.29
    assert "AMQ_SCHEDULED_DELAY" not in late.headers


@on_dialects
async def test_text_stays_text_and_bytes_stay_bytes(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        await client.send(queue, "\N{CRESCENT MOON}", text=True)
        await client.send(queue, b"bytes")
        text, data = await take(subscription, 2)
    assert (text.text, data.headers["content-length"]) == ("\N{CRESCENT MOON}", "5")
    assert ("content-length" in text.headers) == (broker.name == "rabbitmq")


@on_dialects
async def test_what_unsubscribing_and_closing_do_with_an_unsettled_message(broker, queue):
    await fill(broker, queue, 1)
    async with connect(broker) as client:
        async with client.subscribe(queue) as subscription:
            first = await subscription.receive()
        await client.flush()
        async with client.subscribe(queue) as subscription:
            second = await subscription.receive()
    assert (second.data, second.headers.get("redelivered")) == {
        "activemq": (b"0", "true"),
        "rabbitmq": (b"0", "true"),
        "artemis": (b"0", "false"),
    }[broker.name]
    assert (first.headers["message-id"] == second.headers["message-id"]) == (
        broker.name == "activemq"
    )
    assert await leftovers(broker, queue, 1) == [b"0"]


@on("activemq")
async def test_a_transaction_may_take_more_than_the_prefetch(broker, queue):
    await fill(broker, queue, 5)
    async with connect(broker) as client, client.subscribe(queue, prefetch=1) as subscription:
        async with client.transaction() as transaction:
            for _ in range(3):
                await transaction.ack(await subscription.receive())
        await subscription.receive()
        assert await leftovers(broker, queue, 1) == [b"4"]


async def test_a_private_reply_needs_no_correlation_id(broker, queue):
    async def serve():
        async for request in requests:
            await server.send(request.headers["reply-to"], request.data * 2)

    async with (
        connect(broker) as server,
        server.subscribe(queue, ack="auto") as requests,
        connect(broker) as client,
        trio.open_nursery() as nursery,
    ):
        nursery.start_soon(serve)
        replies = [await client.request(queue, each, private_reply=True) for each in (b"a", b"b")]
        nursery.cancel_scope.cancel()
    assert [reply.data for reply in replies] == [b"aa", b"bb"]


@on_dialects
async def test_a_reply_to_that_is_an_ordinary_queue_is_left_alone(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        await client.send(queue, b"", headers={"reply-to": f"{queue}-back"})
        assert (await subscription.receive()).headers["reply-to"] == f"{queue}-back"


@on("activemq")
async def test_a_client_id_has_one_user_at_a_time(broker, queue):
    headers = {"client-id": name_of(queue)}
    async with connect(broker, headers=headers):
        for _ in range(2):
            with pytest.raises(ConnectFailed, match="already connected"):
                await connect(broker, headers=headers).__aenter__()


@on("activemq")
async def test_a_durable_subscription_has_one_consumer_and_one_topic(broker, queue):
    topic, durable = f"/topic/{name_of(queue)}", {"activemq.subscriptionName": "name"}
    async with connect(broker, headers={"client-id": name_of(queue)}) as client:
        async with client.subscribe(topic, headers=durable) as subscription:
            for destination, reason in (topic, "is in use"), (queue, "cannot durably subscribe"):
                with pytest.raises(BrokerError, match=reason):
                    await client.subscribe(destination, headers=durable).__aenter__()
            await client.send(topic, b"old", persistent=True)
            await subscription.receive()
        async with client.subscribe(topic, headers=durable) as subscription:
            assert "redelivered" not in (await subscription.receive()).headers
        async with client.subscribe(f"{topic}-new", headers=durable) as subscription:
            await client.send(f"{topic}-new", b"new", persistent=True)
            assert (await subscription.receive()).data == b"new"


@on("rabbitmq")
async def test_deleting_a_shared_durable_subscription_ends_it_for_all(broker, queue):
    topic, durable = f"/topic/{name_of(queue)}", {"durable": "true", "auto-delete": "false"}
    async with (
        connect(broker) as one,
        connect(broker) as two,
        one.subscribe(topic, id="same", headers=durable) as first,
        two.subscribe(topic, id="same", headers=durable) as second,
    ):
        await first.unsubscribe(delete_durable=True)
        with pytest.raises(BrokerError, match="cancel"):
            await second.receive()


@on("artemis")
async def test_a_durable_subscription_needs_a_client_id_and_may_be_shared(broker, queue):
    topic, durable = f"/topic/{name_of(queue)}", {"durable-subscription-name": "name"}
    async with connect(broker) as client:
        with pytest.raises(ValueError, match="client-id"):
            client.subscribe(topic, headers=durable)
    async with (
        connect(broker, headers={"client-id": name_of(queue)}) as client,
        client.subscribe(topic, headers=durable) as first,
        client.subscribe(topic, headers=durable),
    ):
        with pytest.raises(BrokerError, match="AMQ339017"):
            await first.unsubscribe(delete_durable=True)


@on_dialects
async def test_a_durable_subscription_keeps_messages_until_it_is_deleted(broker, queue):
    name = queue.removeprefix("/queue/")
    topic = f"/topic/{name}"
    headers = {"activemq.subscriptionName": name, "durable": "true", "auto-delete": "false"}

    async def visit(delete):
        async with (
            connect(broker, headers={"client-id": name}) as client,
            client.subscribe(topic, id=name, headers=headers) as subscription,
        ):
            await client.send(topic, b"now", persistent=True)
            message = first = await subscription.receive()
            while message.data != b"now":
                await message.ack()
                message = await subscription.receive()
            await message.ack(receipt=True)
            await subscription.unsubscribe(delete_durable=delete)
            await client.send(topic, b"while away", persistent=True, receipt=True)
        return first.data

    assert [await visit(delete) for delete in (False, True, True)] == [
        b"now",
        b"while away",
        b"now",
    ]


@on_dialects
async def test_a_durable_subscription_can_be_resumed_and_deleted_on_one_link(broker, queue):
    name = queue.removeprefix("/queue/")
    topic = f"/topic/{name}"
    headers = {"activemq.subscriptionName": name, "durable": "true", "auto-delete": "false"}
    seen = []
    async with connect(broker, headers={"client-id": name}) as client:
        async with client.subscribe(topic, id=name, headers=headers):
            pass
        await client.send(topic, b"kept", persistent=True, receipt=True)
        async with client.subscribe(topic, id=name, headers=headers) as subscription:
            seen.append(message := await subscription.receive())
            await message.ack()
            await subscription.unsubscribe(delete_durable=True)
        await client.send(topic, b"unheard", persistent=True, receipt=True)
        async with client.subscribe(topic, id=name, headers=headers) as subscription:
            await client.send(topic, b"fresh")
            seen.append(await subscription.receive())
    assert [message.data for message in seen] == [b"kept", b"fresh"]
