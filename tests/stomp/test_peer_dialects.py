"""What only a peer with a dialect can show: hours in no time, and the limits of its model."""

import re
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
import trio

from moonlink import BrokerError, stomp, testing
from tests.stomp.helpers import DIALECTS, open_line

Q = "/queue/a"
HOUR = 3600


@asynccontextmanager
async def client_of(dialect):
    async with (
        testing.stomp_peer(dialect=dialect) as peer,
        stomp.connect(dial=peer.dial, heartbeat=None, scheduler=True) as client,
    ):
        yield client


async def test_an_unknown_dialect_is_refused():
    with pytest.raises(ValueError, match="dialect must be one of 'activemq'"):
        await testing.stomp_peer(dialect="kafka").__aenter__()


@pytest.mark.parametrize("dialect", DIALECTS)
async def test_a_ttl_runs_on_trios_clock(dialect, clock):
    async with client_of(dialect) as client:
        await client.send(Q, b"stale", ttl=HOUR - 10)
        await client.send(Q, b"fresh", ttl=HOUR + 10)
        await trio.sleep(HOUR)
        async with client.subscribe(Q) as subscription:
            assert (await subscription.receive()).data == b"fresh"


@pytest.mark.parametrize("dialect", ["activemq", "artemis"])
async def test_a_delay_runs_on_trios_clock_and_outlasts_no_block(dialect, clock):
    async with client_of(dialect) as client, client.subscribe(Q) as subscription:
        for hours in 2, 1, 3:
            await client.send(Q, b"%d" % hours, delay=hours * HOUR, ttl=60)
        for hours in 1, 2:
            message = await subscription.receive()
            assert (message.data, trio.current_time()) == (b"%d" % hours, hours * HOUR)
    assert trio.current_time() == 2 * HOUR


async def test_artemis_takes_a_wall_time_for_a_delay(clock):
    async with client_of("artemis") as client, client.subscribe(Q) as subscription:
        due = str(round((time.time() + HOUR) * 1000))
        await client.send(Q, b"", headers={"AMQ_SCHEDULED_TIME": due})
        await subscription.receive()
    assert trio.current_time() == pytest.approx(HOUR, abs=10)


@pytest.mark.parametrize(
    ("dialect", "letters", "lateness"),
    [
        ("activemq", "/queue/ActiveMQ.DLQ", 15),
        ("rabbitmq", "/queue/letters", 0),
        ("artemis", "ExpiryQueue", 15),
    ],
)
async def test_what_expires_unread_becomes_a_dead_letter(dialect, letters, lateness, clock):
    headers = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": "letters"}
    async with client_of(dialect) as client, client.subscribe(letters) as subscription:
        await client.send(Q, b"stale", headers=headers, persistent=True, ttl=HOUR + 15)
        assert (await subscription.receive()).data == b"stale"
    assert trio.current_time() == HOUR + 15 + lateness


async def test_rabbitmq_drops_what_would_expire_in_a_circle(clock):
    headers = {"x-dead-letter-exchange": "", "x-message-ttl": "60000"}
    async with client_of("rabbitmq") as client:
        await client.send(Q, b"circling", headers=headers)
        await trio.sleep(90)
        await client.send(Q, b"later")
        async with client.subscribe(Q) as subscription:
            assert (await subscription.receive()).data == b"later"


@pytest.mark.stomp_peer(dialect="artemis")
async def test_artemis_gives_up_on_a_message_that_ten_links_died_with(stomp_peer, clock):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        await client.send(Q, b"poison")
    seen = []
    for destination in [Q] * 10 + ["DLQ"]:
        async with (
            stomp.connect(dial=stomp_peer.dial) as client,
            client.subscribe(destination) as s,
        ):
            seen.append((await s.receive()).headers["redelivered"])
            stomp_peer.cut()
            await client.aclose()
    assert seen == ["false", *["true"] * 9, "false"]


@pytest.mark.parametrize(
    ("dialect", "destination", "headers", "feature"),
    [
        ("activemq", Q, {"selector": "a = 1"}, "selectors"),
        ("activemq", Q, {"activemq.retroactive": "true"}, "activemq.* consumer options"),
        ("activemq", Q, {"browser": "true"}, "queue browsers"),
        ("activemq", "/topic/a.>", {}, "wildcards"),
        ("activemq", "/queue/a,/queue/b", {}, "composite"),
        ("activemq", "/queue/Consumer.a.VirtualTopic.b", {}, "virtual topics"),
        ("activemq", "/remote-temp-queue/a", {}, "reading the temporary queue"),
        ("rabbitmq", "/topic/a.#", {}, "wildcards"),
        ("rabbitmq", "/exchange/a/b", {}, "exchanges"),
        ("rabbitmq", Q, {"x-dead-letter-exchange": "mine"}, "exchanges"),
        ("rabbitmq", Q, {"x-max-age": "1h"}, "the limits and filters of streams"),
        ("rabbitmq", Q, {"x-queue-type": "delayed"}, "other queue types"),
        ("rabbitmq", Q, {"x-max-length": "1"}, "queue limits"),
        ("artemis", Q, {"selector": "a = 1"}, "selectors"),
        ("artemis", Q, {"no-local": "true"}, "no-local"),
        ("artemis", "a.*", {}, "wildcards"),
        ("artemis", "a::b", {}, "fully qualified"),
    ],
)
async def test_a_subscription_that_is_not_modelled_is_refused(
    dialect, destination, headers, feature, clock
):
    async with client_of(dialect) as client:
        with pytest.raises(BrokerError, match=f"does not support {feature}"):
            await client.subscribe(destination, headers=headers).__aenter__()


@pytest.mark.parametrize(
    ("dialect", "headers", "feature"),
    [
        ("activemq", {"JMSXGroupID": "a"}, "message groups"),
        ("activemq", {"AMQ_SCHEDULED_CRON": "* * * * *"}, "repeating schedules"),
        ("rabbitmq", {"x-overflow": "reject-publish"}, "queue limits"),
        ("artemis", {"_AMQ_DUPL_ID": "a"}, "duplicate detection"),
        ("artemis", {"priority": "10"}, "priorities other than"),
    ],
)
async def test_a_send_that_is_not_modelled_is_refused(dialect, headers, feature, clock):
    async with client_of(dialect) as client:
        with pytest.raises(BrokerError, match=f"does not support {feature}"):
            await client.send(Q, b"", headers=headers, receipt=True)
        await client.aclose()


@pytest.mark.stomp_peer(dialect="activemq")
async def test_an_id_that_is_in_use_is_not_modelled_for_activemq(stomp_peer):
    async with open_line(SimpleNamespace(login_url=stomp_peer.url)) as line:
        await line.do("SUBSCRIBE", headers := {"id": "s", "destination": Q})
        assert "does not support two" in (await line.ask("SUBSCRIBE", headers)).headers["message"]


@pytest.mark.parametrize(("stays", "held"), [(60, ["2"]), (1, [])])
async def test_a_client_that_lives_on_hears_what_the_broker_still_holds_for_it(
    script, stays, held, clock, caplog
):
    async with script.connect(server="RabbitMQ") as client:
        async with client.subscribe(Q) as subscription:
            script.line.deliver(subscription, b"1")
            script.line.deliver(
                subscription, b"2", redelivered="true", **{"x-delivery-count": "10"}
            )
            await subscription.receive()
        await client.flush()
        script.line.deliver(subscription, b"3")
        await trio.sleep(stays)
    assert [frame.headers["id"] for frame in script.line.of("NACK")] == ["m1"]
    assert re.findall(r"gives (\d+) unsettled", caplog.text) == held
