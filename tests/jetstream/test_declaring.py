"""Declaring while a cluster elects, resetting a consumer, and direct gets of the usual kind."""

import pytest
import trio

from moonlink import nats
from moonlink.nats import ConsumerConfig, StreamConfig
from moonlink.nats._jetstream.config import covers, filters_of
from moonlink.nats._jetstream.stored import direct_message
from moonlink.nats._wire.decoder import Msg
from tests.jetstream.helpers import durable, newest, newest_and_peer, reaches, sequences, store
from tests.support import real_nats_cluster


@pytest.mark.timeout(120)
@pytest.mark.slow
async def test_declaring_outlasts_an_election():
    def declarations(text):
        return [
            lambda: js.ensure_stream(StreamConfig(name="S", num_replicas=3, description=text)),
            lambda: js.ensure_consumer("S", ConsumerConfig(durable_name="c", description=text)),
            lambda: js.ensure_key_value("k", replicas=3, description=text),
            lambda: js.ensure_object_store("o", replicas=3, description=text),
        ]

    async with real_nats_cluster(series="2.15") as cluster:
        async with nats.connect(cluster.urls) as nc:
            js = nats.JetStream(nc)
            for declare in declarations("old"):
                await declare()
            leader = await cluster.leader("S")
        async with nats.connect([node.url for node in cluster.nodes if node is not leader]) as nc:
            js = nats.JetStream(nc)
            await leader.kill()
            async with trio.open_nursery() as nursery:
                for declare in declarations("new"):
                    nursery.start_soon(declare)
            found = [await js.stream_info(name) for name in ("S", "KV_k", "OBJ_o")]
            found.append(await js.consumer_info("S", "c"))
            assert [each.config.description for each in found] == ["new"] * 4


@newest
async def test_a_reset_with_no_sequence_starts_after_the_ack_floor(js):
    await store(js, 4)
    consumer = await durable(js)
    first, _, third = await consumer.fetch(3)
    await first.ack(confirm=True)
    await third.ack(confirm=True)
    await reaches(consumer, num_ack_pending=1)
    info = await js.reset_consumer("S", "c")
    assert (info.num_pending, info.num_ack_pending) == (3, 0)
    assert sequences(await consumer.fetch(3)) == [2, 3, 4]


def test_a_direct_answer_with_a_bad_time_is_not_jetstreams():
    block = (
        b"NATS/1.0\r\nNats-Stream: S\r\nNats-Subject: s\r\n"
        b"Nats-Sequence: 1\r\nNats-Time-Stamp: noon\r\n\r\n"
    )
    with pytest.raises(nats.JetStreamError, match="not JetStream's"):
        direct_message("DIRECT.GET.S", Msg("inbox", "1", None, block, b"", len(block)))


@newest_and_peer
@pytest.mark.parametrize("threshold", [None, 600])
async def test_a_consumer_that_is_declared_durable_stops_expiring(js, threshold):
    await js.create_consumer("S", ConsumerConfig(name="c", inactive_threshold=60))
    await js.ensure_consumer("S", ConsumerConfig(durable_name="c", inactive_threshold=threshold))
    assert (await js.consumer_info("S", "c")).config.inactive_threshold == threshold


@pytest.mark.parametrize(
    ("retention", "waiting", "declared", "expected"),
    [
        ("interest", 1, ["i.a"], ["i.*"]),
        ("interest", 1, ["i.a", "i.*.*"], ["i.*", "i.*.*"]),
        ("interest", 1, ["i.>"], ["i.>"]),
        ("interest", 0, ["i.a"], ["i.a"]),
        ("limits", 1, ["i.a"], ["i.a"]),
    ],
)
async def test_declaring_a_consumer_deletes_nothing_and_adds_what_is_new(
    js, caplog, retention, waiting, declared, expected
):
    await js.create_stream(StreamConfig(name="I", subjects=["i.>"], retention=retention))
    await js.ensure_consumer("I", ConsumerConfig(durable_name="c", filter_subject="i.*"))
    for _ in range(waiting):
        await js.publish("i.b", b"")

    await js.ensure_consumer(
        "I", ConsumerConfig(durable_name="c", filter_subjects=declared, ack_wait=7)
    )
    config = (await js.consumer_info("I", "c")).config
    assert (filters_of(config), config.ack_wait) == (expected, 7)
    assert (await js.stream_info("I")).state.messages == waiting
    assert ("update_consumer()" in caplog.text) is (declared != expected)


@pytest.mark.parametrize(
    ("pattern", "subject", "expected"),
    [
        ("a.*", "a.b", True),
        ("a.*", "a.*", True),
        ("a.*", "a.>", False),
        ("a.*", "a.b.c", False),
        ("a.>", "a.*.>", True),
        ("a.>", "a", False),
        ("a.b", "a.*", False),
        ("a+", "aa", False),
    ],
)
def test_a_filter_covers_a_subject_or_a_narrower_filter(pattern, subject, expected):
    assert covers([pattern], subject) is expected
