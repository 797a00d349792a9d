"""One suite for the real brokers and the in-process peers."""

import random

import pytest
import trio

from moonlink import (
    BrokerError,
    Disconnected,
    MailboxLimits,
    Outcome,
    Reconnect,
    SlowConsumer,
    State,
    SubscriptionClosed,
    Timeout,
    stomp,
    testing,
)
from tests.stomp.helpers import connect, fill, leftovers, on, take, until_deleted


def bodies(messages):
    return [message.data for message in messages]


async def acknowledge(broker, transaction, message):
    """Inside the transaction, where the broker can do that."""
    await (message.ack() if broker.name == "artemis" else transaction.ack(message))


async def test_bodies_and_headers_arrive_as_they_were_sent(broker, queue):
    sent = [b"", b"\0", bytes(range(256)), b"\n\nMESSAGE\n\n\0", random.Random(1).randbytes(10**6)]
    headers = {"a:b": "c:d\\n\n\r", "spaces": " x ", "empty": "", "é": "\N{CRESCENT MOON}"}
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        for body in sent:
            await client.send(queue, body, headers=headers)
        messages = await take(subscription, len(sent))
    assert bodies(messages) == sent
    for message in messages:
        assert message.destination == queue
        assert {name: message.headers[name] for name in headers} == headers


async def test_only_its_own_receipt_confirms_a_send(broker, queue):
    async with connect(broker) as client:
        plain = await client.send(queue, b"a")
        receipted = await client.send(queue, b"b", receipt=True, persistent=True)
        pending = await client.submit(queue, b"c", receipt=True, persistent=True)
        await client.flush()
        assert (plain.outcome, plain.done) == (Outcome.WRITTEN, True)
        assert (plain.local_write_complete, plain.broker_receipt) == (True, False)
        assert receipted.outcome is pending.outcome is Outcome.CONFIRMED
        assert await client.rtt() > 0


async def test_leaving_the_block_delivers_everything_in_order(broker, queue):
    sent = [b"%d" % number for number in range(500)]
    async with connect(broker) as client:
        for body in sent:
            await client.submit(queue, body)
    assert await leftovers(broker, queue, len(sent)) == sent


async def test_a_topic_reaches_each_subscriber_from_the_moment_of_entry(broker, queue):
    topic = queue.replace("queue", "topic")
    async with connect(broker) as client, connect(broker) as other:
        await other.send(topic, b"unheard", receipt=True)
        async with client.subscribe(topic) as one, client.subscribe(topic, ack="auto") as two:
            await other.send(topic, b"heard")
            assert (await one.receive()).data == (await two.receive()).data == b"heard"


async def test_what_is_not_acknowledged_comes_again(broker, queue):
    await fill(broker, queue, 3)
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        _, second, _ = await take(subscription, 3)
        await second.ack()
        await second.ack(receipt=True)
        with pytest.raises(ValueError, match="already been settled"):
            await second.nack(requeue=False)
    assert await leftovers(broker, queue, 2) == [b"0", b"2"]


async def test_client_mode_covers_earlier_messages_of_that_subscription_only(broker, queue):
    other = f"{queue}-other"
    await fill(broker, other, 1)
    await fill(broker, queue, 4)
    async with connect(broker) as client, client.subscribe(other, ack="client") as bystander:
        await bystander.receive()
        async with client.subscribe(queue, ack="client") as subscription:
            messages = await take(subscription, 4)
            await messages[2].ack(receipt=True)
            await messages[0].ack()
    assert await leftovers(broker, queue, 1) == [b"3"]
    assert await leftovers(broker, other, 1) == [b"0"]


async def test_auto_mode_needs_no_acknowledgement(broker, queue):
    await fill(broker, queue, 2)
    async with connect(broker) as client, client.subscribe(queue, ack="auto") as subscription:
        first, _ = await take(subscription, 2)
        with pytest.raises(ValueError, match="acknowledged when it sent it"):
            await first.ack()
    assert await leftovers(broker, queue) == []


async def test_a_stuck_auto_subscription_ends_alone(broker, queue):
    topic, limits = queue.replace("queue", "topic"), MailboxLimits(max_messages=3)
    async with connect(broker) as client, client.events() as events:
        async with client.subscribe(topic, ack="auto", limits=limits) as subscription:
            for number in range(20):
                await client.submit(topic, b"%d" % number)
            await events.receive()
            assert bodies(await take(subscription, 3)) == [b"0", b"1", b"2"]
            with pytest.raises(SlowConsumer, match="max_messages"):
                await subscription.receive()
        assert (await client.send(queue, b"", receipt=True)).broker_receipt


async def test_prefetch_leaves_the_rest_of_the_queue_to_others(broker, queue):
    async with connect(broker) as client, client.subscribe(queue, prefetch=5) as idle:
        sent = [b"%900d" % number for number in range(50)]  # Artemis counts bytes.
        for body in sent:
            await client.submit(queue, body, receipt=True)
        await client.flush()
        held = 4 if broker.name == "artemis" else 5
        assert await leftovers(broker, queue, 50 - held) == sent[held:]
        await client.flush()
        assert idle.pending == held


async def test_nack_does_what_was_asked_or_raises(broker, queue):
    await fill(broker, queue, 2)
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        first, second = await take(subscription, 2)
        await first.nack(requeue=False, receipt=True)
        if broker.name in ("activemq", "artemis"):
            with pytest.raises(ValueError, match=r"ActiveMQ|Artemis"):
                await second.nack(requeue=True)
        else:
            await second.nack(requeue=True)
            again = await subscription.receive()
            assert (again.data, again.headers["redelivered"]) == (b"1", "true")
    assert await leftovers(broker, queue, 1) == [b"1"]


async def test_a_bare_nack_does_what_the_broker_does(broker, queue):
    await fill(broker, queue, 1)
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        message = await subscription.receive()
        if broker.name == "artemis":
            with pytest.raises(ValueError, match="discards"):
                await message.nack()
        else:
            await message.nack(receipt=True)
    expected = [] if broker.name == "activemq" else [b"0"]
    assert await leftovers(broker, queue, len(expected)) == expected


async def test_nack_and_ack_mix_in_client_mode(broker, queue):
    await fill(broker, queue, 4)
    async with connect(broker) as client, client.subscribe(queue, ack="client") as subscription:
        messages = await take(subscription, 4)
        await messages[1].nack(requeue=False, receipt=True)
        await messages[2].ack(receipt=True)
    assert await leftovers(broker, queue, 1) == [b"3"]


async def test_a_cancelled_consumer_rejects_nothing(broker, queue):
    sent = await fill(broker, queue, 3)
    with trio.CancelScope() as scope:
        async with connect(broker) as client, client.subscribe(queue) as subscription:
            async for message in subscription:
                scope.cancel()
                await message.ack()
    assert await leftovers(broker, queue, 3) == sent


async def test_unsubscribing_under_load_keeps_the_link_and_loses_nothing(broker, queue):
    sent, done = await fill(broker, queue, 600), []
    async with connect(broker) as client, client.events() as events:
        for _ in range(4):
            async with client.subscribe(queue, prefetch=100) as subscription:
                for _ in range(10):
                    message = await subscription.receive()
                    await message.ack()
                    done.append(message.data)
                late = await subscription.receive()
            with pytest.raises(SubscriptionClosed) as caught:
                await late.ack()
            assert caught.value.outcome is Outcome.NOT_SENT
        await client.flush()
        with pytest.raises(trio.WouldBlock):
            events.receive_nowait()
    assert sorted(done + await leftovers(broker, queue, 560)) == sorted(sent)


async def test_a_transaction_takes_effect_at_the_commit(broker, queue):
    target = f"{queue}-target"
    await fill(broker, queue, 1)
    async with (
        connect(broker) as client,
        client.subscribe(queue) as subscription,
        client.transaction() as transaction,
    ):
        await transaction.send(target, b"a")
        await transaction.send(target, b"b", persistent=True)
        await acknowledge(broker, transaction, await subscription.receive())
        await client.flush()
        assert await leftovers(broker, target) == []
    assert await leftovers(broker, target, 2) == [b"a", b"b"]
    assert await leftovers(broker, queue) == []


@pytest.mark.parametrize("mode", ["client", "client-individual"])
async def test_an_aborted_transaction_leaves_its_messages_to_be_settled(broker, queue, mode):
    target = f"{queue}-target"
    await fill(broker, queue, 2)

    async def fail(client, messages):
        async with client.transaction() as transaction:
            await transaction.send(target, b"a")
            for message in messages if broker.name != "artemis" else ():
                await transaction.ack(message)
            raise KeyError

    async with connect(broker) as client, client.subscribe(queue, ack=mode) as subscription:
        messages = await take(subscription, 2)
        with pytest.raises(KeyError):
            await fail(client, messages)
        await messages[0].ack(receipt=True)
    assert await leftovers(broker, target) == []
    assert await leftovers(broker, queue, 1) == [b"1"]


async def test_each_request_gets_its_own_reply(broker, queue):
    replies = {}

    async def serve(subscription):
        async for request in subscription:
            await request.respond(request.data * 2, headers={"by": "server"})
            await request.ack()

    async def ask(client, body):
        reply = await client.request(queue, body)
        replies[body] = (reply.data, reply.headers["by"])

    async with (
        connect(broker) as server,
        server.subscribe(queue) as subscription,
        connect(broker) as one,
        connect(broker) as two,
        trio.open_nursery() as serving,
    ):
        serving.start_soon(serve, subscription)
        async with trio.open_nursery() as asking:
            for number in range(40):
                asking.start_soon(ask, (one, two)[number % 2], b"%d" % number)
        serving.cancel_scope.cancel()
    assert replies == {b"%d" % n: (b"%d%d" % (n, n), "server") for n in range(40)}


async def test_a_reply_that_comes_too_late_is_dropped(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        with pytest.raises(Timeout) as caught:
            await client.request(queue, b"", timeout=0.1)
        assert caught.value.outcome_unknown
        await (await subscription.receive()).respond(b"late", receipt=True)
        await client.flush()
        assert client.statistics().pending_requests == 0


async def test_a_reply_to_a_requester_that_has_gone_harms_nothing_else(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        async with connect(broker) as requester, trio.open_nursery() as asking:
            asking.start_soon(requester.request, queue, b"")
            request = await subscription.receive()
            asking.cancel_scope.cancel()
        if broker.name == "rabbitmq":  # Version 4 hangs up on a reply that meets the deletion.
            await until_deleted(broker, request.headers["reply-to"].removeprefix("/reply-queue/"))
        ticket = await request.respond(b"late")
        is_dropped = broker.name in ("rabbitmq", "artemis")
        # A broker deletes the temporary queue a moment after it has answered DISCONNECT.
        while ticket.outcome is Outcome.CONFIRMED and not is_dropped:
            ticket = await request.respond(b"late")
        assert ticket.outcome.name == ("CONFIRMED" if is_dropped else "REJECTED")
        async with client.transaction() as transaction:
            await transaction.send(queue + "out", b"result")
            await acknowledge(broker, transaction, request)
    assert await leftovers(broker, queue + "out", 1) == [b"result"]


@on("peer", "rabbitmq")
async def test_a_refusal_reaches_its_call_and_the_link_stays_up(broker, queue):
    async with connect(broker) as client:
        with pytest.raises(BrokerError, match="/nowhere/a"):
            async with client.subscribe("/nowhere/a"):
                pass
        await client.flush()
        await client.send("/nowhere/b", b"")
        with pytest.raises(BrokerError, match="/nowhere/b"):
            await client.flush()
        assert (await client.send(queue, b"", receipt=True)).broker_receipt


async def test_a_text_message_goes_without_a_length(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        await client.send(queue, "héllo".encode(), headers={"amq-msg-type": "text"})
        message = await subscription.receive()
    assert message.data.decode() == "héllo"
    if broker.name in ("activemq", "artemis"):  # They give a length to bytes messages only.
        assert "content-length" not in message.headers


async def test_ten_thousand_random_cancellations_never_close_the_link(broker, broker_kind, queue):
    # The dialect plays no part, so a tenth will do for its peer.
    wanted = 1000 if broker_kind.endswith("_peer") else 10_000
    topic, rng = queue.replace("queue", "topic"), random.Random(7)
    scopes, cancelled = {}, 0

    async def churn(client, number):
        nonlocal cancelled
        while cancelled < wanted:
            with trio.CancelScope() as scopes[number]:
                await client.send(topic, b"x" * rng.randrange(200), receipt=rng.random() < 0.2)
            cancelled += scopes.pop(number).cancelled_caught

    async with connect(broker) as client:
        async with trio.open_nursery() as nursery:
            for number in range(40):
                nursery.start_soon(churn, client, number)
            while nursery.child_tasks:
                await trio.lowlevel.checkpoint()
                for scope in rng.sample(list(scopes.values()), len(scopes) // 2):
                    scope.cancel()
        await client.flush()
        assert client.state is State.CONNECTED
        assert (client.pending_sends, client.pending_send_bytes) == (0, 0)
        assert client.statistics().messages_sent > wanted / 10


async def test_a_new_link_restores_subscriptions_and_nothing_else(broker, queue):
    await fill(broker, queue, 2)
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(proxy, reconnect=Reconnect()) as client,
        client.subscribe(queue) as subscription,
        client.events() as events,
    ):
        stale = await subscription.receive()
        proxy.cut()
        await take(events, 2)
        fresh = await take(subscription, 2)
        assert [(each.data, each.gap_before) for each in fresh] == [(b"0", True), (b"1", False)]
        with pytest.raises(Disconnected) as caught:
            await stale.ack()
        assert caught.value.outcome is Outcome.NOT_SENT
        await fresh[1].ack()
    assert await leftovers(broker, queue, 1) == [b"0"]


async def test_an_idle_link_lives_on_heart_beats(broker):
    interval = {"rabbitmq": 1.0, "artemis": 0.5}.get(broker.name, 0.4)  # Their shortest.
    heartbeat = stomp.Heartbeat(send=interval, receive=interval)
    async with connect(broker, heartbeat=heartbeat) as client:
        assert client.session.send_interval == client.session.receive_interval == interval
        await trio.sleep(3.2 * interval)
        assert await client.rtt() > 0
