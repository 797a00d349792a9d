"""Options of a send, text, forwarding, ids and odd responders, on the brokers themselves."""

import time

import pytest
import trio

from moonlink import Outcome, PermissionDenied, Timeout, stomp
from tests.stomp.helpers import connect, leftovers, on, take

TEXT = "é€\0😀"
CLASSIC, STREAM = ({"x-queue-type": kind} for kind in ("classic", "stream"))


@on("activemq", "rabbitmq")
async def test_a_message_expires_after_its_ttl(broker, queue):
    async with connect(broker) as client:
        await client.send(queue, b"brief", ttl=0.05, receipt=True)
        await (await client.submit(queue, b"lasting", ttl=600, receipt=True)).confirmed()
    await trio.sleep(0.1)  # The ttl itself.
    assert await leftovers(broker, queue, 1) == [b"lasting"]


@on("activemq", "rabbitmq")
async def test_priority_and_content_type_arrive(broker, queue):
    ranked = {"x-max-priority": "9"} if broker.name == "rabbitmq" else None
    async with connect(broker) as client:
        for priority in (1, 7):
            await client.send(
                queue, b"", headers=ranked, priority=priority, content_type="a/b", receipt=True
            )
        async with client.subscribe(queue, headers=ranked) as subscription:
            messages = await take(subscription, 2)
    # ActiveMQ orders by it only under a prioritizedMessages policy.
    order = ["7", "1"] if broker.name == "rabbitmq" else ["1", "7"]
    assert [message.headers["priority"] for message in messages] == order
    assert messages[0].headers["content-type"] == "a/b"


@on("activemq")
async def test_a_delay_needs_the_scheduler_declared_and_spares_the_ttl(broker, queue):
    async with connect(broker) as client:
        with pytest.raises(ValueError, match=r"connect\(scheduler=True\)"):
            await client.send(queue, b"", delay=1)
    async with connect(broker, scheduler=True) as client, client.subscribe(queue) as subscription:
        await client.send(queue, b"later", delay=1, ttl=60)
        await client.send(queue, b"now", delay=0)
        now, later = await take(subscription, 2)
    assert (now.data, later.data) == (b"now", b"later")
    assert int(later.headers["expires"]) - int(now.headers["timestamp"]) > 60_500


@pytest.mark.parametrize(
    ("server", "options", "kind", "cause"),
    [
        ("RabbitMQ/4", {"delay": 1}, ValueError, "RabbitMQ would ignore delay="),
        ("RabbitMQ/4", {"priority": 1}, ValueError, "x-max-priority"),
        ("RabbitMQ/4", {"priority": 1, "headers": CLASSIC}, ValueError, "x-max-priority"),
        ("RabbitMQ/4", {"ttl": 1, "headers": STREAM}, ValueError, "a stream would ignore ttl="),
        ("ActiveMQ/5", {"priority": 10}, ValueError, "highest priority is 9"),
        ("ActiveMQ/5", {"priority": -1}, ValueError, "priority must be"),
        ("ActiveMQ/5", {"ttl": 0}, ValueError, "ttl must be"),
        ("ActiveMQ/5", {"ttl": float("inf")}, ValueError, "at most ten years"),
        ("ActiveMQ/5", {"ttl": 1, "headers": {"expires": "0"}}, ValueError, "client's own"),
        ("ActiveMQ/5", {"tll": 1}, TypeError, "no option 'tll'"),
        ("ActiveMQ/5", {"text": "yes"}, ValueError, "True or False"),
        ("ActiveMQ/5", {"content_type": 5}, ValueError, "content_type must be"),
        ("Other/1", {"ttl": 1}, ValueError, r"connect\(dialect="),
        ("Other/1", {"priority": 1}, ValueError, r"connect\(dialect="),
        ("Other/1", {"delay": 1}, ValueError, r"connect\(dialect="),
    ],
)
async def test_an_option_that_would_do_nothing_is_refused(
    script, clock, server, options, kind, cause
):
    async with script.connect(server=server, scheduler=True) as client:
        for send in (client.send, client.submit, client.request):
            with pytest.raises(kind, match=cause):
                await send("/queue/a", b"", **options)
    assert script.line.bodies == []


async def test_artemis_counts_a_ttl_from_the_send_so_the_delay_is_added(script, clock):
    async with script.connect(server="ActiveMQ-Artemis/2") as client:
        await client.send("a", b"", ttl=10, delay=100)
    headers = script.line.of("SEND")[0].headers
    assert headers["AMQ_SCHEDULED_DELAY"] == "100000"
    assert int(headers["expires"]) / 1000 - time.time() == pytest.approx(110, abs=9)


@on("activemq", "rabbitmq")
@pytest.mark.parametrize("body", [TEXT, TEXT.encode()], ids=["str", "bytes"])
async def test_text_arrives_whole(broker, queue, body):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        await client.send(queue, body, text=True)
        message = await subscription.receive()
    assert message.text == TEXT
    if broker.name == "activemq":  # What Java's DataOutput.writeUTF makes of it.
        assert message.data == bytes.fromhex("c3a9 e282ac c080 eda0bd edb880")
        assert "content-length" not in message.headers
    else:
        assert message.data == TEXT.encode()
        assert message.headers["content-type"] == "text/plain;charset=utf-8"


@on("activemq")
async def test_text_is_read_from_plain_utf8_too_and_never_from_other_bytes(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        for body in ("😀".encode(), b"\xff", b"\xed\xa0\xbd"):
            await client.send(queue, body)
        plain, *broken = await take(subscription, 3)
        with pytest.raises(TypeError, match="text=True"):
            await client.send(queue, "text")
    assert plain.text == "😀"
    for message in broken:
        with pytest.raises(UnicodeDecodeError):
            assert message.text


@on("activemq", "rabbitmq")
@pytest.mark.parametrize("is_text", [False, True])
async def test_forward_keeps_the_senders_headers_and_drops_the_brokers(broker, queue, is_text):
    own = {"mine": "a:b", "correlation-id": "c", "type": "t", "changed": "old"}
    # Names that mean something only to the other broker.
    own |= {"durable": "true"} if broker.name == "activemq" else {"timestamp": "7"}
    async with (
        connect(broker) as client,
        client.subscribe(queue) as inbox,
        client.subscribe(f"{queue}-on") as outbox,
    ):
        await client.send(
            queue, TEXT.encode(), headers=own, persistent=True, receipt=True, ttl=600, text=is_text
        )
        original = await inbox.receive()
        ticket = await client.forward(
            original, f"{queue}-on", headers={"changed": "new"}, content_type="x/y"
        )
        copy = await outbox.receive()
    assert (ticket.outcome, copy.data) == (Outcome.CONFIRMED, original.data)
    kept = own | {"changed": "new", "persistent": "true", "content-type": "x/y"}
    assert {name: copy.headers.get_all(name) for name in kept} == {n: [v] for n, v in kept.items()}
    assert ("content-length" in copy.headers) == ("content-length" in original.headers)
    assert (copy.headers.get("expires", "0"), copy.headers.get("expiration")) == ("0", None)
    assert copy.headers["message-id"] != original.headers["message-id"]


@on("activemq")
async def test_forward_recodes_javas_text_for_another_broker(broker, queue, script):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        await client.send(queue, "😀", text=True)
        message = await subscription.receive()
    async with script.connect(server="ActiveMQ-Artemis/2") as client:
        await client.forward(message, "a")
        await client.forward(message, "a", text=True)
        with pytest.raises(TypeError, match="received Message"):
            await client.forward(b"", "a")
    for frame in script.line.of("SEND"):
        assert (frame.body, "content-length" in frame.headers) == ("😀".encode(), False)


@on("activemq", "rabbitmq")
@pytest.mark.parametrize("id", ["billing@host1", "billing:eu", "a b/é~1"])
async def test_a_subscription_id_may_be_what_the_broker_takes(broker, queue, id):
    async with connect(broker) as client, client.subscribe(queue, id=id) as subscription:
        await client.send(queue, b"bill")
        await (await subscription.receive()).ack(receipt=True)
    assert await leftovers(broker, queue) == []


@pytest.mark.parametrize("id", ["", "a\nb", "a\\b", "a@@b", "a@", " a", "/temp-queue/a", 7])
async def test_an_id_that_would_come_back_changed_is_refused(script, clock, id):
    async with script.connect() as client:
        with pytest.raises(ValueError, match="id must be"):
            client.subscribe("/queue/a", id=id)


@on("activemq", "rabbitmq")
@pytest.mark.parametrize("correlation", ["message-id", None])
async def test_a_private_reply_is_never_another_callers(broker, queue, correlation):
    async def ask(body):
        replies[body] = (await client.request(queue, body, private_reply=True, timeout=30)).data

    async def answer(request, body):
        headers = correlation and {"correlation-id": request.headers[correlation]}
        await responder.send(request.headers["reply-to"], body, headers=headers, receipt=True)

    replies = {}
    async with (
        connect(broker) as responder,
        responder.subscribe(queue) as requests,
        connect(broker) as client,
    ):
        async with trio.open_nursery() as nursery:
            for body in (b"a", b"b", b"c"):
                nursery.start_soon(ask, body)
            for request in reversed(await take(requests, 3)):
                await answer(request, request.data.upper())
        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask, b"d")
            latest = await requests.receive()
            if broker.name == "activemq":  # There the queue of an answered request lives on.
                await answer(request, b"a second reply to an earlier request")
            await answer(latest, b"D")
    assert replies == {b"a": b"A", b"b": b"B", b"c": b"C", b"d": b"D"}


async def test_request_ids_differ_between_clients_and_links(script, clock):
    for _ in range(2):
        async with script.connect() as client:
            with pytest.raises(Timeout, match="private_reply=True"):
                await client.request("/queue/a", b"")
    first, second = (line.of("SEND")[0].headers for line in script.lines)
    assert all(first[name] != second[name] for name in ("correlation-id", "reply-to"))


async def test_queues_that_cannot_be_deleted_are_bounded(script, clock, monkeypatch):
    monkeypatch.setattr(stomp._core.requests, "MAX_LASTING_QUEUES", 2)
    async with script.connect(server="ActiveMQ/5") as client:
        for _ in range(2):
            with pytest.raises(Timeout):
                await client.request("/queue/a", b"", private_reply=True)
        with pytest.raises(Exception, match="has made 2: connect again") as caught:
            await client.request("/queue/a", b"", private_reply=True)
    assert (caught.value.outcome, len(script.line.of("UNSUBSCRIBE"))) == (Outcome.NOT_SENT, 2)


async def test_a_refused_private_queue_is_not_unsubscribed(script, clock):
    script.reactions["SUBSCRIBE"] = lambda frame: script.line.refuse(frame, "not authorized")
    async with script.connect() as client:
        with pytest.raises(PermissionDenied, match="queue for replies"):
            await client.request("/queue/a", b"", private_reply=True)
    assert script.line.of("UNSUBSCRIBE") == []


async def test_a_private_request_that_never_left_leaves_nothing_queued(script, clock):
    async with script.connect(server="RabbitMQ/4") as client:
        script.line.allow(0)
        await client.submit("/queue/a", b"", timeout=1000)
        await trio.sleep(1)
        for _ in range(3):
            with pytest.raises(Timeout):
                await client.request("/queue/a", b"", private_reply=True)
        script.line.allow()
    assert script.line.of("SUBSCRIBE") + script.line.of("UNSUBSCRIBE") == []
