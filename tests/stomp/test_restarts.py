"""What a broker keeps when it is killed, on the real ones and on the peers that stand for them."""

import pytest
import trio

from moonlink import Disconnected, stomp, testing
from tests.stomp import brokers
from tests.stomp.helpers import DIALECTS, connect, leftovers, take

Q, TOPIC = "/queue/a", "/topic/a"
QUORUM = {"x-queue-type": "quorum"}


async def check_what_is_kept(broker, dialect, restart):
    async with connect(broker, client_id="me") as client:
        if dialect:
            async with client.subscribe(TOPIC, durable="mine"):
                pass
        if dialect == "rabbitmq":
            await client.send("/queue/quorum", b"0", headers=QUORUM, persistent=False, receipt=True)
        for destination in Q, TOPIC:
            for body in b"held", b"in memory", b"stored":
                await client.send(destination, body, persistent=body != b"in memory", receipt=True)
        async with client.subscribe(Q, prefetch=1) as messages:
            assert (await messages.receive()).data == b"held"
            restart()
            await client.aclose()
    async with connect(broker, client_id="me") as client:
        async with client.subscribe(Q) as messages:
            redelivered = (await messages.receive()).headers.get("redelivered")
            assert redelivered == (None if dialect == "activemq" else "true")
        if dialect:
            async with client.subscribe(TOPIC, durable="mine") as messages:
                assert [each.data for each in await take(messages, 2)] == [b"held", b"stored"]
    assert await leftovers(broker, Q, 2) == [b"held", b"stored"]
    if dialect == "rabbitmq":
        assert await leftovers(broker, "/amq/queue/quorum", 1) == [b"0"]


@pytest.mark.parametrize("dialect", [None, *DIALECTS])
async def test_a_peer_keeps_what_is_persistent_and_durable(dialect):
    async with testing.stomp_peer(dialect=dialect) as peer:
        await check_what_is_kept(peer, dialect, peer.restart)


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize(("name", "dialect"), [("activemq",) * 2, ("rabbitmq4", "rabbitmq")])
def test_a_real_broker_keeps_the_same(name, dialect):
    def restart():
        # RabbitMQ does not always recover a quorum queue that is this new from being killed.
        broker.process.terminate() if dialect == "rabbitmq" else broker.process.kill()
        broker.process.wait()
        broker.start()

    try:
        with brokers.LAUNCHERS[name]() as broker:
            trio.run(check_what_is_kept, broker, dialect, restart)
    except brokers.BrokerMissing as missing:
        pytest.skip(str(missing))


@pytest.mark.stomp_peer(dialect="artemis")
async def test_only_a_persistent_message_is_still_scheduled(stomp_peer, clock):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        await client.send(Q, b"in memory", delay=10, persistent=False)
        await client.send(Q, b"stored", delay=20, persistent=True)
    stomp_peer.restart()
    async with stomp.connect(dial=stomp_peer.dial) as client, client.subscribe(Q) as messages:
        assert (await messages.receive()).data == b"stored"


@pytest.mark.stomp_peer(dialect="rabbitmq")
async def test_the_rabbitmq_peer_hangs_up_on_a_message_held_for_half_an_hour(stomp_peer, clock):
    async with stomp.connect(dial=stomp_peer.dial, heartbeat=None) as client:
        async with client.subscribe(Q) as messages:
            await client.send(Q, b"in time")
            message = await messages.receive()
            await trio.sleep(29 * 60)
            await message.ack()
            await client.send(Q, b"late")
            await messages.receive()
            with pytest.raises(Disconnected, match=r"acknowledgement .* timed out"):
                await messages.receive()
        await client.aclose()
    assert trio.current_time() == 60 * 60
    async with stomp.connect(dial=stomp_peer.dial) as client, client.subscribe(Q) as messages:
        assert (await messages.receive()).data == b"late"
