"""An error is judged by the broker's fixed words, and each failure is reported once."""

import pickle
from contextlib import nullcontext

import pytest
import trio
import trio.testing

from moonlink import (
    AuthenticationFailed,
    BrokerError,
    ConnectFailed,
    Disconnected,
    PermissionDenied,
    Reconnect,
    State,
    SubscriptionClosed,
    Unconfirmed,
    nats,
    testing,
)
from moonlink.nats._core.errors import refuses_login
from tests.stomp.helpers import connect, on

Q = "/queue/a"


@on("activemq")
async def test_a_client_id_in_use_is_no_bad_login_whatever_it_says(broker, queue):
    options = {
        "headers": {"client-id": f"password-reset-login {queue}"},
        "reconnect": Reconnect(login_patience=0, max_delay=0.05),
    }
    async with testing.fault_proxy(broker.url) as proxy, connect(proxy, **options) as client:
        with pytest.raises(ConnectFailed, match="already connected") as caught:
            await connect(broker, **options).__aenter__()
        assert type(caught.value) is ConnectFailed
        proxy.cut()
        await client.wait_state(State.RECONNECTING)
        await client.send(queue, b"", receipt=True, timeout=30)


@on("rabbitmq")
async def test_a_missing_queue_is_no_denial_whatever_its_name(broker):
    async with connect(broker) as client:
        with pytest.raises(BrokerError, match="NOT_FOUND"):
            await client.subscribe("/amq/queue/permission-denied-events").__aenter__()
        await client.aclose()


@pytest.mark.parametrize(
    ("server", "text", "kind"),
    [
        ("ActiveMQ/5", "User a is not authorized to write to: queue://a", PermissionDenied),
        ("ActiveMQ/5", "Unknown destination: not authorized", BrokerError),
        ("RabbitMQ/4", "access_refused", PermissionDenied),
        ("RabbitMQ/4", "no queue 'ACCESS_REFUSED - '", BrokerError),
        ("Other/1", "You lack the permission to do that", PermissionDenied),
        ("Other/1", "no queue permission-denied-events", BrokerError),
        ("Other/1", "no queue 'not authorized' in /permission", BrokerError),
    ],
)
async def test_a_denial_is_known_by_its_fixed_words(script, clock, server, text, kind):
    script.reactions["SEND"] = lambda frame: script.line.refuse(frame, text)
    async with script.connect(server=server) as client:
        with pytest.raises(kind):
            await client.send(Q, b"", receipt=True)


@pytest.mark.parametrize(
    ("text", "kind"),
    [
        ("Broker: security - Client: password already connected from tcp://a", ConnectFailed),
        ("User name [already connected] or password is invalid.", AuthenticationFailed),
        ("too many connections for login-service", ConnectFailed),
        ("Authentication failed", AuthenticationFailed),
        ("nested exception is a.b.AccessDeniedException: Access is denied", AuthenticationFailed),
    ],
)
async def test_so_is_a_bad_login(script, clock, text, kind):
    script.reactions["CONNECT"] = lambda _: script.line.say("ERROR", {"message": text})
    with pytest.raises(ConnectFailed) as caught:
        await script.connect().__aenter__()
    assert type(caught.value) is kind


def test_and_a_bad_login_in_nats():
    assert refuses_login("User Authentication Revoked")
    assert not refuses_login("the connection to authentication.example:4222 broke")
    assert not refuses_login("the server closed the WebSocket with 1001 'authentication-gw stops'")


async def send(client, subscription):
    await client.send(Q, b"", receipt=True)


async def send_behind_another(client, subscription):
    await client.send("/queue/fine", b"")
    await send(client, subscription)


async def submit(client, subscription):
    await (await client.submit(Q, b"", receipt=True)).confirmed()


async def request(client, subscription):
    await client.request(Q, b"")


async def ack(client, subscription):
    await (await subscription.receive()).ack(receipt=True)


async def commit(client, subscription):
    async with client.transaction() as transaction:
        await transaction.send(Q, b"")
        await trio.testing.wait_all_tasks_blocked()  # So that the ERROR comes before the COMMIT.


@pytest.mark.parametrize("call", [send, send_behind_another, submit, request, ack, commit])
async def test_an_error_that_was_caught_is_not_raised_again_on_leaving(script, clock, call):
    def complain(frame):
        if frame.headers.get("destination", Q) == Q:
            script.line.say("ERROR", {"message": "names no frame"})

    async with script.connect(server="RabbitMQ/4") as client, client.subscribe(Q) as subscription:
        script.reactions = dict.fromkeys(("SEND", "ACK"), complain)
        script.line.deliver(subscription, b"1")
        with pytest.raises(BrokerError, match="names no frame") as caught:
            await call(client, subscription)
    assert str(pickle.loads(pickle.dumps(caught.value))) == "names no frame"


async def test_nor_is_one_that_came_after_the_commit(script, clock):
    def complain(frame):
        script.line.confirm(frame)
        script.line.say("ERROR", {"message": "names no frame"})

    async with script.connect(server="RabbitMQ/4") as client:
        script.reactions = {"SEND": lambda frame: None, "COMMIT": complain}
        with pytest.raises(BrokerError, match=r"in part.*names no frame") as caught:
            await commit(client, None)
    assert caught.value.outcome_unknown


async def test_another_message_that_the_error_left_in_doubt_is_still_reported(script, clock):
    async def produce():
        async with script.connect() as client:
            await client.submit("/queue/fine", b"", receipt=True)
            with pytest.raises(BrokerError):
                await send(client, None)

    script.reactions["SEND"] = lambda frame: (
        frame.headers["destination"] == Q and script.line.say("ERROR", {"message": "whose?"})
    )
    with pytest.raises(BrokerError, match="whose"):
        await produce()


@pytest.mark.parametrize("unasked", [0, 1])
async def test_a_loss_that_a_ticket_has_raised_is_not_counted_again(script, clock, unasked):
    async def produce():
        async with script.connect(reconnect=Reconnect()) as client:
            tickets = [await client.submit(Q, b"", receipt=True) for _ in range(1 + unasked)]
            await tickets[-1].written()
            script.line.hang_up()
            for _ in range(2):
                with pytest.raises(Disconnected):
                    await tickets[0].confirmed()
            await client.wait_state(State.CONNECTED)
        return 0

    script.ignored = {"SEND"}
    try:
        in_doubt = await produce()
    except Unconfirmed as error:
        in_doubt = error.in_doubt
    assert in_doubt == unasked


@on("rabbitmq", real=True)
async def test_a_link_that_is_lost_for_good_still_ends_the_block(broker, queue):
    async def produce():
        async with connect(broker, user="reader") as client:
            with pytest.raises(PermissionDenied):
                await client.send(queue, b"", receipt=True)
            await client.wait_state(State.CLOSED)

    with pytest.raises(Disconnected, match="ACCESS_REFUSED"):
        await produce()


async def test_a_late_ack_gives_the_true_reason(script, clock):
    async with script.connect() as client, client.subscribe(Q, prefetch=1) as subscription:
        script.line.deliver(subscription, b"1", b"2", b"3", b"4")
        await trio.sleep(10)
        with pytest.raises(SubscriptionClosed, match="passed its limit"):
            await (await subscription.receive()).ack()


async def test_an_error_that_proves_to_be_an_earlier_messages_is_still_reported(script, clock):
    async def produce():
        async with script.connect(server="RabbitMQ/4") as client:
            await client.send("/nowhere", b"")
            with pytest.raises(BrokerError):
                await send(client, None)

    script.reactions["SEND"] = lambda frame: (
        "receipt" in frame.headers and (script.line.say("ERROR"), script.line.confirm(frame))
    )
    with pytest.raises(BrokerError, match="one of 1 earlier"):
        await produce()


async def test_what_rtt_has_raised_is_not_raised_again(script, clock):
    async with script.connect() as client:
        script.reactions["ABORT"] = lambda _: script.line.say("ERROR", {"message": "once"})
        with pytest.raises(BrokerError, match="once"):
            await client.rtt()
        script.reactions.clear()


async def test_noise_that_names_a_receipt_goes_to_its_call(script, clock):
    script.reactions["UNSUBSCRIBE"] = lambda frame: script.line.refuse(
        frame, "No subscription found"
    )
    async with script.connect() as client, client.subscribe(Q) as subscription:
        with pytest.raises(BrokerError, match="No subscription"):
            await subscription.unsubscribe(delete_durable=True)


async def test_a_senders_headers_make_no_stream_and_no_suspect_of_a_message(script, clock):
    copied = {"x-stream-offset": "7", "x-delivery-count": "21"}
    async with script.connect(server="RabbitMQ/4") as client, client.subscribe(Q) as subscription:
        script.line.deliver(subscription, b"1", b"2", **copied)
        message = await subscription.receive()
        await message.nack(requeue=True)
    assert message.data == b"1"


@pytest.mark.nats_server(
    config='authorization { users: [{user: a, password: a, permissions: {publish: {deny: "no"}}}] }'
)
@pytest.mark.parametrize("count", [1, 2])
async def test_a_nats_denial_is_raised_on_leaving_only_for_untold_messages(nats_server, count):
    async def produce():
        async with nats.connect(nats_server.url, user="a", password="a") as nc:
            tickets = [nc.publish_nowait("no", b"") for _ in range(count)]
            with pytest.raises(PermissionDenied):
                await tickets[0].confirmed()

    with pytest.raises(PermissionDenied) if count > 1 else nullcontext():
        await produce()
