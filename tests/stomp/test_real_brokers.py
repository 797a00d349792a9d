"""What only a real broker can show: logins, TLS, WebSocket, its own errors and features."""

import queue as thread_queue
import socket
import time

import pytest
import stomp as stomp_py
import trio

from moonlink import (
    AuthenticationFailed,
    BrokerError,
    ConnectFailed,
    Disconnected,
    HeartbeatTimeout,
    Outcome,
    PermissionDenied,
    Reconnect,
    State,
    Timeout,
    Tls,
    TlsHandshakeFailed,
    stomp,
    testing,
)
from tests.stomp.brokers import LOGIN, PASSWORDS, rabbitmqctl
from tests.stomp.helpers import connect, fill, leftovers, on, on_real_brokers, take

BINARY = bytes(range(256)) * 1000


async def echo(client, queue, body=BINARY):
    async with client.subscribe(queue) as subscription:
        await client.send(queue, body, receipt=True)
        message = await subscription.receive()
        await message.ack(receipt=True)
    return message.data


@on_real_brokers
@pytest.mark.parametrize("user", ["colon", "slash"])
async def test_a_password_may_hold_what_stomp_escapes(broker, queue, user):
    async with connect(broker, user=user, password=PASSWORDS[user]) as client:
        assert await echo(client, queue) == BINARY


@on_real_brokers
async def test_a_wrong_password_is_named_and_not_shown(broker):
    with pytest.raises(AuthenticationFailed) as caught:
        async with connect(broker, password="hunter2"):
            pass
    assert "hunter2" not in str(caught.value)


@on("rabbitmq", real=True)
async def test_a_wrong_virtual_host_is_named(broker):
    with pytest.raises(AuthenticationFailed, match="Virtual host 'nope'"):
        async with connect(broker, vhost="nope"):
            pass


@on_real_brokers
async def test_the_first_address_that_answers_is_used(broker):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        servers = f"127.0.0.1:{unused.getsockname()[1]}, {broker.login_url}/"
        async with stomp.connect(servers) as client:
            assert client.statistics().server == f"127.0.0.1:{broker.port}"


@on_real_brokers
async def test_tls_is_verified(broker, queue):
    async with connect(broker.tls_url, tls=Tls(ca_file=broker.ca_file)) as client:
        assert await echo(client, queue) == BINARY
    with pytest.raises(TlsHandshakeFailed):
        async with connect(broker.tls_url):
            pass


@on("rabbitmq", real=True)
@pytest.mark.parametrize("secure", [False, True])
async def test_web_stomp_carries_binary_bodies(broker, queue, secure):
    url, tls = (broker.wss_url, Tls(ca_file=broker.ca_file)) if secure else (broker.ws_url, None)
    async with connect(url, tls=tls) as client:
        assert await echo(client, queue) == BINARY
        assert await echo(client, queue, b"\xff\0") == b"\xff\0"


@on("activemq", real=True)
async def test_a_silent_tls_link_is_found_while_the_writer_is_blocked(broker, queue):
    heartbeat = stomp.Heartbeat(send=0, receive=0.3)
    async with (
        testing.fault_proxy(broker.tls_url) as proxy,
        connect(proxy, tls=Tls(ca_file=broker.ca_file), heartbeat=heartbeat) as client,
    ):
        proxy.pause()

        async def flood():
            while True:
                await client.send(queue, BINARY, timeout=60)

        with pytest.raises(HeartbeatTimeout) as caught:
            await flood()
        assert caught.value.outcome is Outcome.UNKNOWN
        await client.aclose()


@on("activemq", real=True)
async def test_a_loop_that_is_blocked_on_every_pass_raises_no_false_alarm(broker):
    async with connect(broker, heartbeat=stomp.Heartbeat(send=0, receive=0.1)) as client:
        for _ in range(8):
            time.sleep(0.3)
            await trio.lowlevel.checkpoint()
        assert await client.rtt() > 0


@on("activemq", real=True)
async def test_a_denied_send_is_rejected_on_activemq(broker, queue):
    async with connect(broker, user="reader") as client:
        with pytest.raises(PermissionDenied, match="not authorized") as caught:
            await client.send(queue, b"", receipt=True)
        assert caught.value.outcome is Outcome.REJECTED
        with pytest.raises(PermissionDenied):
            await client.request(queue, b"")
        await client.flush()


@on("rabbitmq", real=True)
async def test_a_denied_send_is_in_doubt_and_fatal_on_rabbitmq(broker, queue):
    async with connect(broker, user="reader") as client, client.events() as events:
        with pytest.raises(PermissionDenied, match="ACCESS_REFUSED") as caught:
            await client.send(queue, b"", receipt=True)
        assert caught.value.outcome_unknown
        _, lost = await take(events, 2)
        assert "ACCESS_REFUSED" in str(lost.cause)
        await client.aclose()


@on_real_brokers
async def test_a_commit_of_a_denied_send_raises(broker, queue):
    async with connect(broker, user="reader") as client:
        with pytest.raises(PermissionDenied) as caught:
            async with client.transaction() as transaction:
                await transaction.send(queue, b"")
        assert caught.value.outcome_unknown == (broker.name == "rabbitmq")
        await client.aclose()
    assert await leftovers(broker, queue) == []


@on("activemq", real=True)
async def test_a_selector_filters_and_a_bad_one_raises_on_entry(broker, queue):
    async with connect(broker) as client:
        with pytest.raises(BrokerError, match="InvalidSelector"):
            async with client.subscribe(queue, headers={"selector": "a ==== '"}):
                pass
        async with client.subscribe(queue, headers={"selector": "kind = 'b'"}) as subscription:
            for kind in "ab":
                await client.send(queue, kind.encode(), headers={"kind": kind})
            assert (await subscription.receive()).data == b"b"


@on("rabbitmq", real=True)
async def test_a_deleted_queue_ends_its_subscription_alone(broker, queue):
    async with connect(broker) as client, client.subscribe(queue) as subscription:
        name = queue.removeprefix("/queue/")
        await trio.to_thread.run_sync(rabbitmqctl, broker, "delete_queue", name)
        with pytest.raises(BrokerError, match="cancel"):
            await subscription.receive()
        assert await echo(client, f"{queue}-other") == BINARY


@on("rabbitmq", real=True)
async def test_a_refused_resubscribe_ends_that_subscription_alone(broker, queue):
    doomed = f"{queue}-doomed"
    async with (
        testing.fault_proxy(broker.url) as proxy,
        connect(broker) as owner,
        connect(proxy, reconnect=Reconnect()) as client,
    ):
        await owner.send(doomed, b"", receipt=True)
        async with client.subscribe(f"/amq{doomed}") as gone, client.subscribe(queue) as kept:
            proxy.refuse()
            proxy.cut()
            name = doomed.removeprefix("/queue/")
            await trio.to_thread.run_sync(rabbitmqctl, broker, "delete_queue", name)
            proxy.resume()
            with pytest.raises(BrokerError, match="NOT_FOUND"):
                await gone.receive()
            await owner.send(queue, b"still here")
            assert (await kept.receive()).data == b"still here"


@on("activemq", real=True)
async def test_a_broker_that_stops_reading_ends_a_send_as_unknown(broker, queue):
    tiny = queue.replace("/queue/", "/queue/tiny.")

    async def flood(client):
        while True:
            await client.send(tiny, BINARY, timeout=0.5)

    async with connect(broker) as client:
        with pytest.raises(Timeout) as caught:
            await flood(client)
        assert caught.value.outcome is Outcome.UNKNOWN
        await client.wait_state(State.CLOSED)
        with pytest.raises(Disconnected, match="blocked"):
            await client.send(queue, b"")
        await client.aclose()


@on_real_brokers
async def test_stomp_py_and_moonlink_understand_each_other(broker, queue):
    # It escapes values only, so the names are plain.
    body, headers = bytes(range(256)), {"escaped": "c:d\ne\\f\rg", "plain": "é"}
    received = thread_queue.Queue()

    class Listener(stomp_py.ConnectionListener):
        def on_message(self, frame):
            received.put(frame)

    def exchange():
        peer = stomp_py.Connection12([("127.0.0.1", broker.port)], vhost="/", auto_decode=False)
        peer.set_listener("", Listener())
        peer.connect(LOGIN["user"], LOGIN["password"], wait=True)
        try:
            peer.send(f"{queue}-back", body[::-1], headers=dict(headers))
            peer.subscribe(queue, id="1")
            return received.get(timeout=30)
        finally:
            peer.disconnect()

    async with connect(broker) as client, client.subscribe(f"{queue}-back") as subscription:
        await client.send(queue, body, headers=headers, receipt=True)
        theirs = await trio.to_thread.run_sync(exchange)
        ours = await subscription.receive()
    assert (theirs.body, ours.data) == (body, body[::-1])
    for name, value in headers.items():
        assert theirs.headers[name] == ours.headers[name] == value


@on("activemq", real=True)  # RabbitMQ would hold the unacknowledged messages until the link closes.
async def test_an_id_that_is_reused_under_load_gets_each_message_once(broker, queue):
    bodies = await fill(broker, queue, 3000)
    async with connect(broker) as client:
        for _ in range(20):
            async with client.subscribe(queue, id="same", prefetch=1000) as subscription:
                await subscription.receive()
        seen = []
        async with client.subscribe(queue, id="same", prefetch=1000) as subscription:
            while b"last" not in seen:
                if len(seen) == len(bodies):
                    await client.send(queue, b"last")
                message = await subscription.receive()
                seen.append(message.data)
                await message.ack()
    assert sorted(seen) == sorted([*bodies, b"last"])


@on_real_brokers
async def test_plaintext_to_a_tls_port_suggests_the_scheme(broker):
    with pytest.raises(ConnectFailed, match=r"use stomp\+ssl://"):
        async with connect(f"stomp://127.0.0.1:{broker.tls_port}"):
            pass


@on("activemq", real=True)
@pytest.mark.parametrize(
    ("headers", "size"), [({"long": "x" * 11_000}, 0), (None, 101 * 2**20)], ids=["header", "body"]
)
async def test_what_is_too_large_for_activemq_ends_the_link(broker, queue, headers, size):
    async with connect(broker, max_frame_bytes=2**27) as client:
        await client.send(queue, b"", headers={"long": "x" * 9000}, receipt=True)
        with pytest.raises((Disconnected, BrokerError)):
            await client.send(queue, bytes(size), headers=headers, receipt=True, timeout=30)
        await client.wait_state(State.CLOSED)
        await client.aclose()
