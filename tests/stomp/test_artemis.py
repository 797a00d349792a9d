"""The frames that Artemis needs and sends, taken from its source, against a scripted broker."""

import pytest
import trio

from moonlink import (
    AuthenticationFailed,
    BrokerError,
    Disconnected,
    Outcome,
    PermissionDenied,
    Timeout,
)
from tests.stomp.helpers import take

Q = "orders"


@pytest.fixture
def script(script):
    script.connected["server"] = "ActiveMQ-Artemis/2.44.0 ActiveMQ Artemis Messaging Engine"
    return script


@pytest.mark.parametrize(
    ("options", "window"),
    [
        ({}, "130048"),
        ({"prefetch": 1}, "0"),
        ({"ack": "auto"}, "-1"),
        ({"headers": {"consumer-window-size": "5000"}}, "5000"),
    ],
)
async def test_prefetch_is_in_bytes_and_never_on_auto(script, clock, options, window):
    async with script.connect() as client, client.subscribe(Q, **options):
        assert client.session.dialect == "artemis"
    headers = script.line.of("SUBSCRIBE")[0].headers
    assert headers.get_all("consumer-window-size") == [window]
    assert "activemq.prefetchSize" not in headers


async def test_a_window_on_auto_is_refused(script, clock):
    async with script.connect() as client:
        with pytest.raises(ValueError, match="stalls"):
            await client.subscribe(
                Q, ack="auto", headers={"consumer-window-size": "9"}
            ).__aenter__()


async def test_a_window_full_of_small_messages_fits_the_mailbox(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, *(b"%d" % number for number in range(2000)))
        await trio.sleep(10)
        assert len(await take(subscription, 2000)) == 2000


@pytest.mark.parametrize(
    ("destination", "given", "sent"),
    [
        ("/queue/a", None, ["ANYCAST"]),
        ("/topic/a", None, ["MULTICAST"]),
        ("a", None, []),
        ("a", "ANYCAST", ["ANYCAST"]),
        ("/queue/a", "MULTICAST", ["MULTICAST"]),
    ],
)
async def test_a_queue_or_a_topic_is_asked_for_and_never_guessed(
    script, clock, destination, given, sent
):
    async with (
        script.connect() as client,
        client.subscribe(destination, headers=given and {"subscription-type": given}),
    ):
        await client.send(destination, b"", headers=given and {"destination-type": given})
    assert script.line.of("SUBSCRIBE")[0].headers.get_all("subscription-type") == sent
    assert script.line.of("SEND")[0].headers.get_all("destination-type") == sent


async def test_replies_come_to_an_address_of_this_link_alone(script, clock):
    def reply(request):
        [subscribe] = script.line.of("SUBSCRIBE")
        assert subscribe.headers["destination"] == request.headers["reply-to"]
        names = {"subscription": subscribe.headers["id"]}
        script.line.confirm(request)
        script.line.say(
            "MESSAGE", names | {"correlation-id": request.headers["correlation-id"]}, b"!"
        )

    script.reactions["SEND"] = reply
    for _ in range(2):
        async with script.connect() as client:
            assert (await client.request(Q, b"")).data == b"!"
    first, second = (line.of("SUBSCRIBE")[0].headers for line in script.lines)
    assert first["destination"] != second["destination"]
    assert (first["subscription-type"], first["consumer-window-size"]) == ("MULTICAST", "-1")


async def test_what_would_lose_a_message_is_refused(script, clock):
    async with script.connect() as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1")
        message = await subscription.receive()
        with pytest.raises(ValueError, match="discards the message"):
            await message.nack()
        with pytest.raises(ValueError, match="does not put a message back"):
            await message.nack(requeue=True)
        async with client.transaction() as transaction:
            with pytest.raises(ValueError, match="even if its transaction then aborts"):
                await transaction.ack(message)
        assert script.line.of("NACK") + script.line.of("ACK") == []
        await message.nack(requeue=False)
    assert len(script.line.of("NACK")) == 1


async def test_transaction_names_are_used_again_and_their_answers_kept_apart(script, clock):
    async def abort():
        async with client.transaction() as transaction:
            await transaction.send(Q, b"aborted")
            raise KeyError

    async with script.connect() as client:
        script.ignored = {"SEND"}
        with pytest.raises(KeyError):
            await abort()
        script.ignored = set()
        for _ in range(20):
            async with client.transaction() as outer, client.transaction():
                script.line.refuse(script.line.of("SEND")[0], "about the aborted one")
                await outer.send(Q, b"")
            await client.flush()
    assert len({frame.headers["transaction"] for frame in script.line.of("BEGIN")}) == 3
    assert len(script.line.of("COMMIT")) == 40


async def test_a_refused_subscribe_names_no_receipt_and_its_aftermath_is_ignored(script, clock):
    denial = "AMQ229213 User me does not have permission='CONSUME' for queue orders"
    script.reactions["SUBSCRIBE"] = lambda _: script.line.say("ERROR", {"message": denial})
    script.reactions["UNSUBSCRIBE"] = lambda _: script.line.say(
        "ERROR", {"message": "Cannot unsubscribe as no subscription exists for id: 1"}
    )
    async with script.connect() as client:
        with pytest.raises(PermissionDenied) as caught:
            await client.subscribe(Q).__aenter__()
        assert caught.value.outcome is Outcome.REJECTED
        with pytest.raises(PermissionDenied, match="queue for replies"):
            await client.request(Q, b"")


@pytest.mark.parametrize(
    ("body", "kind"),
    [
        (b"AMQ229032: User: me does not have permission='SEND' on address a", PermissionDenied),
        (b'AMQ229102: Address "permission" is full.', BrokerError),
    ],
)
async def test_the_cause_of_a_refused_send_is_in_the_body(script, clock, body, kind):
    label = "AMQ339011 Error sending message CoreMessage[address=permission]"
    script.reactions["SEND"] = lambda frame: script.line.say(
        "ERROR", {"message": label, "receipt-id": frame.headers["receipt"]}, body
    )
    async with script.connect() as client:
        with pytest.raises(kind):
            await client.send(Q, b"", receipt=True)


async def test_a_consumer_that_the_broker_ends_takes_the_link_with_it(script, clock):
    async def listen():
        async with script.connect() as client, client.subscribe(Q) as subscription:
            script.line.say("ERROR", {}, b"consumer with ID 7 disconnected by server")
            await subscription.receive()

    with pytest.raises(Disconnected, match="has ended a subscription"):
        await listen()


async def test_a_client_with_no_heart_beats_is_never_silent_for_a_minute(script, clock):
    async with script.connect(heartbeat=None):
        await trio.sleep(100)
    assert script.line.beats == [30, 60, 90]


async def test_a_backslash_in_a_login_is_left_alone_once_the_dialect_is_named(script, clock):
    async with script.connect(user="me", password="a\\b", dialect="artemis"):
        assert script.line.frames[0].headers["passcode"] == "a\\b"
    refusal = {"message": "Security Error occurred: User name [me] or password is invalid"}
    script.reactions["CONNECT"] = lambda _: script.line.say("ERROR", refusal)
    with pytest.raises(AuthenticationFailed, match="dialect='artemis'"):
        await script.connect(user="me", password="a\\b").__aenter__()


async def test_an_unknown_broker_is_treated_as_if_it_might_be_artemis(script, clock):
    del script.connected["server"]
    async with script.connect() as client, client.subscribe(Q, ack="auto"):
        with pytest.raises(Timeout):
            await client.request(Q, b"")
    assert script.line.of("SUBSCRIBE")[0].headers["consumer-window-size"] == "-1"


async def test_a_refused_subscribe_spoils_no_send_and_is_asked_for_again(script, clock):
    script.reactions["SUBSCRIBE"] = lambda _: script.line.say("ERROR", {"message": "AMQ229213"})
    async with script.connect() as client:
        script.ignored = {"SEND"}
        await client.send(Q, b"with no receipt")
        ticket = await client.submit(Q, b"", receipt=True)
        for _ in range(2):
            with pytest.raises(PermissionDenied):
                await client.request(Q, b"")
        script.line.confirm(script.line.of("SEND")[1])
        await ticket.confirmed()
    assert len(script.line.of("SUBSCRIBE")) == 2
