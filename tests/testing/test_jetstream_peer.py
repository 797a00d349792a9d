"""What only the peer has: hours in no time, faults, and refusals of what it does not model."""

import json
import math
import subprocess
import sys
from contextlib import asynccontextmanager
from datetime import timedelta

import pytest
import trio

import moonlink
from moonlink import nats, testing
from moonlink.nats import ConsumerConfig, StreamConfig
from tests.jetstream.peer import connect_to
from tests.testing.raw import RawNats

HOUR = 3600


@pytest.fixture
async def peer():
    async with testing.nats_peer(jetstream=True) as peer:
        yield peer


@asynccontextmanager
async def jetstream(peer, **fields):
    async with connect_to(peer) as nc:
        js = nats.JetStream(nc)
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"], **fields))
        yield js


@pytest.fixture
async def js(peer):
    async with jetstream(peer, allow_direct=True, allow_msg_ttl=True) as js:
        yield js


def durable(js, name="c", stream="S", **fields):
    return js.create_consumer(stream, ConsumerConfig(durable_name=name, **fields))


@pytest.mark.parametrize(
    "mode", [{}, {"deliver_subject": "jobs", "idle_heartbeat": 600}], ids=["pull", "push"]
)
async def test_a_two_hour_job_is_retried_and_then_dead(js, mode, autojump_clock):
    starts = []

    async def handle(message):
        starts.append(trio.current_time() / HOUR)
        await trio.sleep(2 * HOUR)
        raise RuntimeError("it failed")

    await js.create_stream(StreamConfig(name="DEAD", subjects=["dead"]))
    dead = await durable(js, stream="DEAD")
    kv = await js.create_key_value("sessions", ttl=HOUR)
    await kv.put("key", b"value")
    await js.publish("s.job", b"job")
    worker = moonlink.Worker(
        handle, retry=[HOUR, 2 * HOUR], dead_letter="dead", on_error=lambda *_: None
    )
    async with trio.open_nursery() as nursery:
        await nursery.start(worker.serve, await durable(js, ack_wait=600, **mode))
        await trio.sleep(9 * HOUR + 1)
        await worker.stop()
    assert starts == pytest.approx([0, 3, 7])
    assert [letter.data for letter in await dead.fetch()] == [b"job"]
    assert await kv.keys() == []


async def test_replicas_and_placement_are_reported_back(peer):
    placement = nats.Placement(cluster="east", tags=["ssd"])
    async with jetstream(peer, num_replicas=5, placement=placement) as js:
        config = (await js.stream_info("S")).config
        assert (config.num_replicas, config.placement) == (5, placement)
        config = (await js.ensure_stream(StreamConfig(name="S", num_replicas=3))).config
        assert (config.num_replicas, config.placement) == (3, placement)
        assert (await (await durable(js, num_replicas=3)).info()).config.num_replicas == 3
        with pytest.raises(nats.JetStreamError, match="exceeds parent stream"):
            await durable(js, "d", num_replicas=4)
        await js.ensure_key_value("b", replicas=2)
        assert (await js.stream_info("KV_b")).config.num_replicas == 2


@pytest.mark.parametrize("retention", ["limits", "interest", "workqueue"])
async def test_a_default_stream_takes_what_a_single_server_does(peer, retention, caplog):
    async with jetstream(peer, retention=retention) as js:
        assert (await js.stream_info("S")).config.num_replicas == 3
        consumer = await durable(js, num_replicas=1)
        await js.publish("s.a", b"job")
        assert [message.data for message in await consumer.fetch(1)] == [b"job"]
    assert caplog.messages == []


async def test_an_idle_jetstream_sets_no_timer(peer, autojump_clock):
    async with jetstream(peer, max_age=HOUR) as js:
        await js.publish("s.a", b"", msg_id="a")
        await (await durable(js)).fetch(1)
        await durable(js, "push", deliver_subject="nobody", idle_heartbeat=1)
    await trio.sleep(2 * HOUR)
    await trio.testing.wait_all_tasks_blocked()
    assert trio.lowlevel.current_statistics().seconds_to_next_deadline == float("inf")


async def test_backoff_and_progress_set_the_time_of_each_delivery(js, autojump_clock):
    consumer, times = await durable(js, backoff=[100, 1000], max_deliver=4), []
    await js.publish("s.a", b"")
    while batch := await consumer.fetch(1, timeout=HOUR):
        times.append(trio.current_time())
        if len(times) == 1:
            await trio.sleep(50)
            await batch[0].in_progress()
    assert times == pytest.approx([0, 150, 1150, 2150])


async def test_ids_and_ttls_last_exactly_as_long_as_they_should(js, autojump_clock):
    await js.publish("s.a", b"", msg_id="a", ttl=120)
    await js.publish("s.b", b"", ttl=HOUR)
    await trio.sleep(119)
    assert (await js.publish("s.a", b"", msg_id="a")).duplicate
    assert (await js.stream_info("S")).state.messages == 2
    await trio.sleep(1)
    assert (await js.stream_info("S")).state.messages == 1
    assert not (await js.publish("s.a", b"", msg_id="a")).duplicate


async def test_dates_follow_the_clock(js, autojump_clock):
    kv = await js.create_key_value("b")
    await kv.delete("old")
    await trio.sleep(HOUR)
    await kv.delete("new")
    assert await kv.purge_deletes(older_than=HOUR / 2) == 1
    consumer = await durable(js)
    await js.publish("s.a", b"")
    now = (await consumer.info()).created
    await js.pause_consumer("S", "c", until=now + timedelta(hours=1))
    assert await consumer.fetch(1, timeout=2 * HOUR)
    assert trio.current_time() == pytest.approx(2 * HOUR)


async def test_a_pull_consumer_goes_once_nothing_is_under_way(js, autojump_clock):
    consumer = await durable(js, inactive_threshold=60, ack_wait=HOUR)
    await js.publish("s.a", b"")
    await consumer.fetch(1)
    await trio.sleep(HOUR + 59)
    assert await js.consumer_names("S") == ["c"]
    await trio.sleep(2)
    assert await js.consumer_names("S") == []


async def test_an_election(peer, js, autojump_clock):
    consumer = await durable(js, ack_wait=10)
    await js.publish("s.a", b"")
    async with consumer.consume() as messages:
        await messages.receive()
        peer.hold_election(5)
        peer.hold_election(60)
        with pytest.raises(nats.JetStreamError) as caught:
            await js.stream_info("S")
        assert (caught.value.code, caught.value.err_code) == (503, 10008)
        with pytest.raises(moonlink.NoResponders):
            await js.publish("s.a", b"")
        assert (await js.get_message("S", seq=1, direct=True)).seq == 1
        again = await messages.receive()
        assert 60 <= trio.current_time() < 70
        assert again.metadata.num_delivered == 2
    assert (await js.publish("s.a", b"")).seq == 2


async def test_declaring_waits_for_a_leader_as_long_as_the_timeout(peer, js, autojump_clock):
    peer.hold_election(4.5)
    assert (await js.ensure_stream(StreamConfig(name="T"))).config.name == "T"
    peer.hold_election(60)
    began = trio.current_time()
    with pytest.raises(nats.JetStreamError, match="unavailable"):
        await js.ensure_stream(StreamConfig(name="U"))
    assert 5 <= trio.current_time() - began <= 6


async def test_a_lease_is_lost_in_a_long_election_only(peer, js, autojump_clock):
    kv = await js.create_key_value("locks")

    async def hold_through(seconds):
        async with kv.lease("leader", ttl=30):
            peer.hold_election(seconds)
            await trio.sleep(100)

    await hold_through(15)
    with pytest.raises(nats.LeaseLost):
        await hold_through(60)


async def test_an_election_that_lasts_until_a_restart(peer, js, autojump_clock):
    peer.hold_election(math.inf)
    await trio.sleep(HOUR)
    with pytest.raises(nats.JetStreamError, match="unavailable"):
        await js.stream_info("S")
    peer.restart()
    await trio.sleep(1)
    assert (await js.stream_info("S")).config.name == "S"


async def test_faults_without_jetstream(nats_peer, autojump_clock):
    with pytest.raises(RuntimeError, match="jetstream=True"):
        nats_peer.hold_election(1)
    with pytest.raises(ValueError, match="seconds"):
        nats_peer.hold_election(-1)
    async with connect_to(nats_peer) as nc:
        nats_peer.restart()
        await nc.wait_state(moonlink.State.RECONNECTING)


@pytest.mark.parametrize(
    ("subject", "body", "what"),
    [
        ("$JS.API.STREAM.SNAPSHOT.S", "", "the call 'STREAM.SNAPSHOT.S'"),
        ("$JS.API.CONSUMER.RESET.S.c", "", "the call"),
        ("$JS.hub.API.INFO", "", "domains"),
        ("$JS.API.STREAM.CREATE.T", {"name": "T", "mirror": {"name": "S"}}, "the field 'mirror'"),
        ("$JS.API.STREAM.CREATE.T", {"name": "T", "novel": 0}, "the field 'novel'"),
        ("$JS.API.STREAM.CREATE.T", {"name": "T", "persist_mode": "async"}, "persist_mode='async'"),
        ("$JS.API.STREAM.CREATE.T", {"name": "T", "subjects": ["$JS.EVENT.>"]}, "a stream on"),
        ("$JS.API.STREAM.UPDATE.S", {"name": "S", "retention": "interest"}, "a change of"),
        (
            "$JS.API.CONSUMER.CREATE.S",
            {"stream_name": "S", "config": {"deliver_subject": "OTHER"}},
            "a consumer that delivers into a stream",
        ),
        ("$JS.API.CONSUMER.MSG.NEXT.S.c", {"batch": 1, "group": "g"}, "the field 'group'"),
        ("$JS.API.DIRECT.GET.S", {"seq": 1, "no_hdr": True}, "the field 'no_hdr'"),
        ("$JS.ACK.S.c.1.1.1.1.0", "+NXT", "+NXT"),
    ],
)
async def test_what_is_not_modelled_is_refused(peer, js, subject, body, what):
    await js.create_stream(StreamConfig(name="OTHER"))
    await durable(js)
    client = await RawNats.greet(await peer.dial("", 0))
    body = body if isinstance(body, str) else json.dumps(body)
    said = await client.exchange(f"SUB r 1\r\nPUB {subject} r {len(body)}\r\n{body}\r\n".encode())
    assert f"nats_peer() does not model {what}" in said.decode()


@pytest.mark.parametrize("name", ["Nats-Batch-Id", "Nats-Incr", "Nats-Schedule"])
async def test_a_header_that_is_not_modelled_is_refused(js, name):
    with pytest.raises(nats.JetStreamError, match=f"does not model the header '{name}'"):
        await js.publish("s.a", b"", headers={name: "1"})
    assert (await js.stream_info("S")).state.messages == 0


async def test_refusals_that_no_api_error_carries(peer, js, caplog):
    async with connect_to(peer) as nc:
        for pattern in "$JS.EVENT.ADVISORY.>", "$JS.>", "$JS.*.ADVISORY.>":
            with pytest.raises(moonlink.PermissionDenied, match="does not model advisories"):
                async with nc.subscribe(pattern):
                    pass
        await nc.publish("s.a", b"", headers={"Nats-Incr": "1"})
        await nc.flush()
        assert "does not model the header 'Nats-Incr'" in caplog.text
        await nc.publish("s.a", b"", reply="s.ack")
        await nc.flush()
        assert "does not model a reply into a stream" in caplog.text
        reply = await nc.request("$JS.API.INFO", b"", headers={"Nats-Required-Api-Level": "9"})
        assert b"does not model the header" in reply.data
        async with nc.subscribe("batch.>") as replies:
            await nc.publish("s.a", b"", reply="batch.10.ok.1.0.$FI")
            assert b"does not model fast batches" in (await replies.receive()).data


@pytest.mark.parametrize(
    "body", [b"{", b"[]", b'{"seq":-1}', b'{"seq":"1"}', b'{"start_time":"today"}']
)
async def test_a_malformed_request_is_an_error(peer, body):
    async with connect_to(peer) as nc:
        reply = await nc.request("$JS.API.STREAM.MSG.GET.S", body)
    assert json.loads(reply.data)["error"]["err_code"] == 10025


async def test_a_get_of_too_many_subjects(js):
    async with js.publisher() as publisher:
        for number in range(1025):
            await publisher.publish(f"s.{number}", b"")
    reply = await js._api.nc.request("$JS.API.DIRECT.GET.S", b'{"multi_last":["s.*"]}')
    assert reply.status == 413


def test_the_model_is_imported_only_for_jetstream():
    program = """
import sys, trio
from moonlink import testing

async def main():
    for jetstream in (False, True):
        async with testing.nats_peer(jetstream=jetstream):
            print("moonlink.testing._jetstream" in sys.modules)

trio.run(main)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True)
    assert done.stdout.split() == [b"False", b"True"]
