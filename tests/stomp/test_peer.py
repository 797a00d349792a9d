"""What the in-process peer does that the behaviour suite cannot show."""

from contextlib import asynccontextmanager

import pytest
import trio

from moonlink import BrokerError, HeartbeatTimeout, Outcome, Reconnect, State, stomp
from moonlink.stomp import wire
from tests.stomp.helpers import take

Q = "/queue/a"
CONNECT = b"CONNECT\naccept-version:1.2\n\n\0"


@asynccontextmanager
async def raw(peer):
    """Yield a function that sends bytes and returns the frames that they bring."""
    decoder = wire.Decoder()

    async def exchange(data):
        await stream.send_all(data)
        frames = []
        with trio.move_on_after(1):
            async for chunk in stream:
                frames += decoder.feed(chunk)
        return frames

    async with await peer.dial("", 0) as stream:
        yield exchange


async def test_an_outage_of_an_hour_needs_no_real_time(stomp_peer, clock):
    async with (
        stomp.connect(dial=stomp_peer.dial, reconnect=Reconnect(max_delay=60)) as client,
        client.subscribe(Q) as subscription,
        client.events() as events,
    ):
        await trio.sleep(3600)
        stomp_peer.pause()
        assert isinstance((await events.receive()).cause, HeartbeatTimeout)
        stomp_peer.refuse()
        await trio.sleep(3600)
        assert client.state is State.RECONNECTING
        stomp_peer.resume()
        await client.send(Q, b"after", timeout=100)
        assert (await subscription.receive()).gap_before


async def test_a_prefetch_of_large_messages_is_no_reason_to_hang_up(stomp_peer, clock):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        for _ in range(80):
            await client.send(Q, bytes(10**6))
        async with client.subscribe(Q) as subscription:
            for _ in range(80):
                await (await subscription.receive()).ack()
        assert client.statistics().reconnects == 0


async def test_a_queue_is_shared_in_turn(stomp_peer, clock):
    async with (
        stomp.connect(dial=stomp_peer.dial) as client,
        client.subscribe(Q) as one,
        client.subscribe(Q) as two,
    ):
        for body in b"0", b"1", b"2", b"3":
            await client.send(Q, body)
        shares = [[message.data for message in await take(each, 2)] for each in (one, two)]
    assert sorted(shares) == [[b"0", b"2"], [b"1", b"3"]]


@pytest.mark.parametrize(
    ("destination", "headers", "feature"),
    [
        (Q, {"selector": "a = 1"}, "selectors"),
        ("/topic/a", {"durable": "true"}, "durable subscriptions"),
        ("/topic/a", {"activemq.subscriptionName": "n"}, "durable subscriptions"),
        ("/topic/a.*", {}, "wildcards"),
        ("/exchange/a/b", {}, "'/exchange/a/b'"),
    ],
)
async def test_it_says_what_it_does_not_do(stomp_peer, clock, destination, headers, feature):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        with pytest.raises(BrokerError, match=f"does not support {feature}"):
            await client.subscribe(destination, headers=headers).__aenter__()


async def test_a_transaction_with_a_refused_send_commits_nothing(stomp_peer, clock):
    async def send_both(client):
        async with client.transaction() as transaction:
            await transaction.send(Q, b"good")
            await transaction.send("/nowhere", b"bad")

    async with stomp.connect(dial=stomp_peer.dial) as client, client.subscribe(Q) as subscription:
        with pytest.raises(BrokerError) as caught:
            await send_both(client)
        await client.flush()
        assert (caught.value.outcome, subscription.pending) == (Outcome.REJECTED, 0)


async def test_it_speaks_stomp_1_1(stomp_peer, clock):
    async with raw(stomp_peer) as exchange, raw(stomp_peer) as publish:
        connected, *_ = await exchange(
            b"STOMP\naccept-version:1.0,1.1\n\n\0SUBSCRIBE\nid:s\ndestination:/queue/a\nack:client\n\n\0"
        )
        await publish(CONNECT + b"SEND\ndestination:/queue/a\na:\\r\nb:\0\nc:d\n\n\0")
        (message,) = await exchange(b"")
        name = message.headers["message-id"].encode()
        (answer,) = await exchange(b"ACK\nsubscription:s\nmessage-id:%b\nreceipt:r\n\n\0" % name)
    assert (connected.headers["version"], answer.command) == ("1.1", "RECEIPT")
    assert message.headers.keys() == ["subscription", "destination", "message-id", "c"]


SUBSCRIBE = b"SUBSCRIBE\nid:s\ndestination:/queue/a\n"


@pytest.mark.parametrize(
    ("data", "reason"),
    [
        (b"SEND\n\n\0", "expected CONNECT"),
        (b"CONNECT\n\n\0", "does not support versions"),
        (b"CONNECT\naccept-version:1.2\nheart-beat:x\n\n\0", "heart-beat"),
        (CONNECT + b"NONSENSE\n", "expected a STOMP command"),
        (CONNECT + b"MESSAGE\n\n\0", "may not send MESSAGE"),
        (CONNECT + b"SEND\n\n\0", "needs a destination"),
        (CONNECT + b"ACK\nid:1\n\n\0", "no message 1"),
        (CONNECT + b"UNSUBSCRIBE\nid:1\n\n\0", "no such subscription"),
        (CONNECT + b"COMMIT\ntransaction:t\n\n\0", "no such transaction"),
        (CONNECT + b"BEGIN\ntransaction:t\n\n\0" * 2, "already begun"),
        (CONNECT + (SUBSCRIBE + b"\n\0") * 2, "already exists"),
        (CONNECT + SUBSCRIBE + b"ack:never\n\n\0", "ack mode"),
        (CONNECT + SUBSCRIBE + b"prefetch-count:0\n\n\0", "prefetch-count"),
    ],
)
async def test_a_clients_mistake_gets_an_error(stomp_peer, clock, data, reason):
    async with raw(stomp_peer) as exchange:
        *_, error = await exchange(data)
    assert (error.command, reason in error.headers["message"]) == ("ERROR", True)
