"""Subscriptions and settlement, against a script."""

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from moonlink import (
    BrokerError,
    ClientClosed,
    Disconnected,
    MailboxLimits,
    Outcome,
    Reconnect,
    SlowConsumer,
    State,
    SubscriptionClosed,
    Timeout,
)
from tests.stomp.helpers import take

Q = "/queue/a"


def settled(line):
    return [(f.command, f.headers["id"]) for f in line.frames if f.command in ("ACK", "NACK")]


async def test_subscribe_sets_the_prefetch_for_both_brokers(script, clock):
    async with (
        script.connect() as client,
        client.subscribe(Q, id="mine", headers={"selector": "a"}) as subscription,
    ):
        assert (subscription.id, subscription.destination) == ("mine", Q)
        assert (client.statistics().subscriptions, Q in repr(subscription)) == (1, True)
        with pytest.raises(ValueError, match="already open"):
            await client.subscribe(Q, id="mine").__aenter__()
        with pytest.raises(RuntimeError, match="only once"):
            await subscription.__aenter__()
        script.line.deliver(subscription, b"1")
        assert "1 bytes" in repr(await subscription.receive())
    (frame,) = script.line.of("SUBSCRIBE")
    assert frame.headers.items()[:-1] == [
        ("id", "mine"),
        ("destination", Q),
        ("ack", "client-individual"),
        ("activemq.prefetchSize", "128"),
        ("prefetch-count", "128"),
        ("selector", "a"),
    ]
    assert [each.headers for each in script.line.of("UNSUBSCRIBE")] == [{"id": "mine"}]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"ack": "never"}, "ack must be"),
        ({"prefetch": 0}, "prefetch"),
        ({"prefetch": 2**16}, "at most"),
        ({"id": "a\\b"}, "id must be"),
        ({"limits": MailboxLimits()}, "prefetch bounds"),
        ({"headers": {"prefetch-count": "0"}}, "client's own"),
        ({"timeout": 0}, "timeout"),
    ],
)
async def test_a_bad_option_is_refused(script, clock, options, cause):
    async with script.connect() as client:
        with pytest.raises(ValueError, match=cause):
            client.subscribe(Q, **options)


async def test_an_entry_that_times_out_unsubscribes_only_if_it_was_sent(script, clock):
    script.ignored = {"SUBSCRIBE"}
    async with script.connect() as client:
        for name in ("sent", "queued"):
            with pytest.raises(Timeout):
                await client.subscribe(Q, id=name, timeout=1).__aenter__()
            script.line.allow(0)
            await client.submit(Q, b"", timeout=100)
            await wait_all_tasks_blocked()
        script.line.allow()
        assert client.statistics().subscriptions == 0
    frames = [(f.command, f.headers["id"]) for f in script.line.frames if "id" in f.headers]
    assert frames == [("SUBSCRIBE", "sent"), ("UNSUBSCRIBE", "sent")]


async def test_an_anonymous_error_is_not_blamed_on_a_subscribe_behind_a_send(script, clock):
    script.reactions["SUBSCRIBE"] = lambda _: script.line.say("ERROR", {"message": "whose?"})
    async with script.connect() as client:
        await client.send(Q, b"")
        with pytest.raises(BrokerError) as caught:
            await client.subscribe(Q).__aenter__()
        assert caught.value.outcome_unknown
        with pytest.raises(BrokerError):
            await client.flush()
    assert len(script.line.of("UNSUBSCRIBE")) == 1


async def test_an_error_that_names_a_subscription_ends_it_after_its_messages(script, clock):
    async with script.connect() as client, client.subscribe(Q) as one, client.subscribe(Q) as two:
        script.line.deliver(one, b"1")
        script.line.say("ERROR", {"subscription": one.id, "message": "deleted"})
        script.line.deliver(two, b"2")
        assert [(await each.receive()).data for each in (two, one)] == [b"2", b"1"]
        with pytest.raises(BrokerError, match="deleted"):
            await one.receive()
        script.reactions["SUBSCRIBE"] = lambda frame: script.line.say(
            "ERROR", {"subscription": frame.headers["id"], "message": "on entry"}
        )
        with pytest.raises(BrokerError, match="on entry"):
            await client.subscribe(Q).__aenter__()


async def test_a_publisher_can_neither_misroute_nor_break_a_consumer(script, clock):
    async with script.connect() as client, client.subscribe(Q, id="s") as subscription:
        script.line.say_raw(
            b"MESSAGE\nsubscription:s\nack:1\nx:\xff\\t\0\nsubscription:t\nack:2\n\n\0"
        )
        message = await subscription.receive()
        assert message.headers.malformed
        await message.ack()
        with pytest.raises(ValueError, match="no reply-to"):
            await message.respond(b"")
    assert settled(script.line) == [("ACK", "1")]


async def test_stomp_1_1_names_a_message_by_id_and_subscription(script, clock):
    script.connected["version"] = "1.1"
    async with script.connect() as client, client.subscribe(Q, id="s") as subscription:
        script.line.deliver(subscription, b"1")
        await (await subscription.receive()).ack()
        with pytest.raises(ValueError, match="CR"):
            await client.send(Q, b"", headers={"a": "\r"})
    assert script.line.of("ACK")[0].headers == {"message-id": "m1", "subscription": "s"}


@pytest.mark.parametrize(
    ("server", "mode", "frames"),
    [
        ("Other/1", "client-individual", ["NACK 1", "NACK 2", "ACK 3", "ACK 4"]),
        ("ActiveMQ/5", "client", ["NACK 2", "ACK 4"]),
        ("RabbitMQ/4", "client-individual", ["NACK 1", "NACK 2", "ACK 3", "ACK 4"]),
    ],
)
async def test_client_mode_settles_each_message_once(script, clock, server, mode, frames):
    async with script.connect(server=server) as client, client.subscribe(Q, ack="client") as sub:
        script.line.deliver(sub, b"1", b"2", b"3", b"4")
        first, second, third, fourth = await take(sub, 4)
        await second.nack(requeue=False)
        await fourth.ack()
        await third.ack()
        await (first.ack() if server == "ActiveMQ/5" else first.nack(requeue=False))
    assert script.line.of("SUBSCRIBE")[0].headers["ack"] == mode
    assert [" ".join(pair) for pair in settled(script.line)] == frames


@pytest.mark.parametrize("requeue", [True, "false"])
async def test_an_unknown_broker_is_not_trusted_to_requeue(script, clock, requeue):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        message = await subscription.receive()
        with pytest.raises(ValueError, match=r"this broker|True or False"):
            await message.nack(requeue=requeue)
        await message.ack()
    assert settled(script.line) == [("ACK", "1")]


async def test_acks_wait_for_room_and_still_go_out_once(script, clock):
    async with script.connect() as client, client.subscribe(Q, prefetch=2000) as subscription:
        script.line.deliver(subscription, *(b"%d" % number for number in range(1025)))
        *many, last = await take(subscription, 1025)
        script.line.allow(0)
        for message in many:
            await message.ack()
        with pytest.raises(Timeout) as caught:
            await last.ack(timeout=1)
        assert caught.value.outcome is Outcome.NOT_SENT
        async with trio.open_nursery() as nursery:
            nursery.start_soon(last.ack)
            nursery.start_soon(last.ack)
            await wait_all_tasks_blocked()
            script.line.allow()
    assert settled(script.line) == [("ACK", str(number)) for number in range(1025)]


async def test_an_ack_with_a_receipt_hears_the_brokers_answer(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1", b"2")
        first, second = await take(subscription, 2)
        script.ignored = {"ACK"}
        with pytest.raises(Timeout) as caught:
            await first.ack(receipt=True)
        assert caught.value.outcome is Outcome.WRITTEN
        script.reactions["ACK"] = script.line.refuse
        with pytest.raises(BrokerError):
            await second.ack(receipt=True)
        await client.flush()


async def test_a_broker_that_ignores_the_prefetch_costs_bounded_memory(script, clock):
    async with script.connect() as client, client.subscribe(Q, prefetch=2) as subscription:
        script.line.deliver(subscription, *[b"1"] * 100)
        await trio.sleep(1)
        assert (subscription.pending, len(script.line.of("UNSUBSCRIBE"))) == (4, 1)
        with pytest.raises(SlowConsumer):
            await take(subscription, 5)


async def test_an_auto_subscription_may_drop_and_says_so(script, clock):
    limits = MailboxLimits(max_messages=2, on_overflow="drop_oldest")
    async with script.connect(limits=limits) as client, client.subscribe(Q, ack="auto") as sub:
        script.line.deliver(sub, b"1", b"2", b"3")
        await trio.sleep(1)
        assert [(m.data, m.gap_before) for m in await take(sub, 2)] == [(b"2", True), (b"3", False)]
        assert sub.dropped == 1


async def test_a_burst_does_not_overflow_a_consumer_that_keeps_up(script, clock):
    async with script.connect() as client, client.subscribe(Q, ack="auto") as subscription:
        script.line.deliver(subscription, *[b"1"] * 5000)
        assert len(await take(subscription, 5000)) == 5000


async def test_unsubscribe_forgets_unread_messages_and_closing_does_not(script, clock):
    async with script.connect() as client, client.subscribe(Q) as one, client.subscribe(Q) as two:
        script.line.deliver(one, b"1")
        script.line.deliver(two, b"2")
        await wait_all_tasks_blocked()
        await one.aclose()
        with pytest.raises(SubscriptionClosed):
            await one.receive()
        with pytest.raises(Disconnected, match="not deleted"):
            await one.unsubscribe(delete_durable=True)
        await client.aclose()
        (message,) = [message async for message in two]
        with pytest.raises(ClientClosed):
            await message.ack()


async def test_a_refused_deletion_is_raised(script, clock):
    script.reactions["UNSUBSCRIBE"] = lambda frame: script.line.refuse(frame, "in use")
    async with script.connect() as client, client.subscribe(Q) as subscription:
        with pytest.raises(BrokerError, match="in use"):
            await subscription.unsubscribe(delete_durable=True)


async def test_only_subscriptions_cross_to_the_next_link(script, clock):
    async with (
        script.connect(reconnect=Reconnect()) as client,
        client.subscribe(Q, id="acking") as acking,
        client.subscribe(Q, id="auto", ack="auto") as auto,
    ):
        script.line.deliver(acking, b"read", b"unread", **{"reply-to": Q})
        script.line.deliver(auto, b"kept")
        stale = await acking.receive()
        script.reactions["SUBSCRIBE"] = lambda _: script.line.hang_up()
        with pytest.raises(Disconnected):
            await client.subscribe(Q, id="half").__aenter__()
        script.reactions.clear()
        await client.send(Q, b"new")
        assert (acking.pending, auto.pending) == (0, 1)
        for call in (stale.ack, lambda: stale.nack(requeue=False), lambda: stale.respond(b"")):
            with pytest.raises(Disconnected) as caught:
                await call()
            assert caught.value.outcome is Outcome.NOT_SENT
        await client.flush()
        frames = [(frame.command, frame.headers.get("id")) for frame in script.line.frames[1:-2]]
        assert frames == [("SUBSCRIBE", "acking"), ("SUBSCRIBE", "auto"), ("SEND", None)]
        script.line.deliver(auto, b"after")
        assert [message.gap_before for message in await take(auto, 2)] == [False, True]


async def test_a_resubscribe_outlives_a_second_loss_but_not_a_refusal(script, clock):
    def answer(frame):
        if len(script.lines) == 2:
            script.line.hang_up()
        elif frame.headers["id"] == "refused":
            script.line.say("ERROR", {"message": "gone"})
        else:
            script.line.confirm(frame)

    async with (
        script.connect(reconnect=Reconnect()) as client,
        client.subscribe(Q, id="refused") as refused,
        client.subscribe(Q) as kept,
    ):
        script.reactions["SUBSCRIBE"] = answer
        script.line.hang_up()
        with pytest.raises(BrokerError, match="gone"):
            await refused.receive()
        script.line.deliver(kept, b"1")
        assert ((await kept.receive()).data, len(script.lines)) == (b"1", 3)
        assert client.state is State.CONNECTED


async def test_a_late_refusal_spares_the_next_subscription_with_that_id(script, clock):
    async with script.connect(reconnect=Reconnect()) as client:
        async with client.subscribe(Q, id="same"):
            script.ignored = {"SUBSCRIBE"}
            script.line.hang_up()
            await trio.sleep(1)
        script.ignored = set()
        async with client.subscribe(Q, id="same") as subscription:
            script.line.refuse(script.line.of("SUBSCRIBE")[0])
            script.line.deliver(subscription, b"1")
            assert (await subscription.receive()).data == b"1"


async def test_an_ack_that_is_stuck_in_the_queue_still_goes_out(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        message = await subscription.receive()
        script.line.allow(0)
        await client.submit(Q, b"", timeout=100)
        await wait_all_tasks_blocked()
        for _ in ("queues it", "waits for it"):
            with pytest.raises(Timeout) as caught:
                await message.ack(receipt=True)
            assert caught.value.outcome_unknown
        script.line.allow()
    assert settled(script.line) == [("ACK", "1")]


async def test_a_subscribe_blamed_for_an_anonymous_error_is_still_withdrawn(script, clock):
    script.reactions["ACK"] = lambda _: script.line.say("ERROR", {"message": "about the ACK"})
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        await (await subscription.receive()).ack()
        with pytest.raises(BrokerError):
            await client.subscribe("/queue/b", id="accepted", ack="auto").__aenter__()
    assert script.line.of("UNSUBSCRIBE")[0].headers["id"] == "accepted"


async def test_the_refusal_of_an_ack_whose_caller_has_gone_fails_the_next_flush(script, clock):
    script.reactions["ACK"] = lambda frame: script.line.refuse(frame, "too late")
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        message = await subscription.receive()
        script.line.allow(0)
        await client.submit(Q, b"", timeout=100)
        await wait_all_tasks_blocked()
        with pytest.raises(Timeout):
            await message.ack(receipt=True)
        script.line.allow()
        with pytest.raises(BrokerError, match="too late"):
            await client.flush()


async def test_a_reused_id_gets_nothing_that_was_meant_for_its_predecessor(script, clock):
    async with script.connect(server="ActiveMQ/5") as client:
        async with client.subscribe(Q, id="same") as first:
            pass
        async with client.subscribe(Q, id="same") as second:
            script.line.deliver(first, b"requeued")
            name = script.line.of("SUBSCRIBE")[1].headers["id"]
            script.line.say("MESSAGE", {"subscription": name}, b"fresh")
            assert (await second.receive()).data == b"fresh"
    assert [frame.headers["id"] for frame in script.line.of("UNSUBSCRIBE")] == ["same", name]
