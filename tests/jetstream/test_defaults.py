"""A program that sets no option, or only declares what it needs, loses nothing."""

import json
from dataclasses import replace

import pytest
import trio

import moonlink
from moonlink import nats, testing
from moonlink.nats import ConsumerConfig, JetStreamError, StreamConfig
from tests.deployments.places import documented_permissions, insist, leaf, narrow
from tests.jetstream.helpers import newest, not_on_peer, store
from tests.support import real_nats_cluster


async def held(js, stream="S"):
    return (await js.stream_info(stream)).state.messages


@pytest.mark.parametrize(
    ("field", "low", "enough"),
    [
        ("max_msgs", 5, 6),
        ("max_bytes", 100, 10_000),
        ("max_age", 0.1, 600),
        ("max_msgs_per_subject", 2, 6),  # The totals tell.
        ("max_msgs_per_subject", 3, 4),  # Only the count of each subject does.
    ],
)
async def test_declaring_keeps_a_limit_that_holds_messages(js, caplog, field, low, enough):
    await store(js, 4, "s.a")
    await store(js, 2, "s.b")
    if field == "max_age":
        await trio.sleep(2 * low)
    before = (await js.stream_info("S")).config
    info = await js.ensure_stream(StreamConfig(name="S", description="new", **{field: low}))
    assert (info.config, await held(js)) == (replace(before, description="new"), 6)
    [warning] = caplog.messages
    assert f"its {field}," in warning
    assert "update_stream" in warning

    info = await js.ensure_stream(StreamConfig(name="S", **{field: enough}))
    assert (getattr(info.config, field), await held(js), len(caplog.messages)) == (enough, 6, 1)
    info = await js.ensure_stream(StreamConfig(name="S", **{field: low}))
    assert (getattr(info.config, field), await held(js)) == (enough, 6)
    info = await js.update_stream(StreamConfig(name="S", **{field: low}))
    assert getattr(info.config, field) == low


async def test_declaring_keeps_a_policy_that_holds_messages(js):
    await store(js, 3)
    await js.update_stream(StreamConfig(name="S", discard="new", max_msgs=1))
    wanted = StreamConfig(
        name="S",
        retention="interest",
        max_msgs=2,
        max_msgs_per_subject=1,
        discard_new_per_subject=True,
        discard="old",
    )
    config = (await js.ensure_stream(wanted)).config
    assert (config.retention, config.discard, config.max_msgs) == ("limits", "new", 2)
    assert await held(js) == 3
    config = (await js.ensure_stream(StreamConfig(name="S", discard="old", max_msgs=3))).config
    assert (config.discard, await held(js)) == ("old", 3)


async def test_a_long_list_of_subjects_is_not_asked_for_through_a_leaf(series):
    async with leaf(series) as place:
        await store(place.admin, 1001, "s.{}." + "x" * 1100)
        await store(place.admin, 2, "s.{}." + "x" * 1100)
        config = StreamConfig(name="S", max_msgs_per_subject=2)
        assert (await place.js.ensure_stream(config)).config.max_msgs_per_subject == -1
        assert (await place.admin.ensure_stream(config)).config.max_msgs_per_subject == 2


@pytest.mark.parametrize("call", ["create_consumer", "ensure_consumer"])
async def test_a_named_consumer_must_say_how_long_it_lasts(js, call):
    for threshold in (None, 0):
        with pytest.raises(ValueError, match=r"durable_name='c'.*inactive_threshold"):
            await getattr(js, call)("S", ConsumerConfig(name="c", inactive_threshold=threshold))
    assert await js.consumer_names("S") == []
    await getattr(js, call)("S", ConsumerConfig(name="c", inactive_threshold=600))
    await getattr(js, call)("S", ConsumerConfig(name="d", durable_name="d"))
    assert sorted(await js.consumer_names("S")) == ["c", "d"]


@pytest.mark.parametrize("retention", ["workqueue", "interest"])
@pytest.mark.parametrize("limit", ["max_msgs", "max_msgs_per_subject"])
async def test_a_full_queue_refuses_and_drops_nothing(js, retention, limit):
    config = StreamConfig(name="Q", retention=retention, **{limit: 1})
    await js.ensure_stream(config)
    await js.create_stream(config)
    await js.create_consumer("Q", ConsumerConfig(durable_name="c"))
    await js.publish("Q", b"first")
    with pytest.raises(JetStreamError, match="maximum messages"):
        await js.publish("Q", b"second", msg_id="x", timeout=600)
    assert (await js.get_message("Q", 1)).data == b"first"


async def test_a_queue_that_drops_is_left_alone(js):
    config = StreamConfig(name="Q", retention="workqueue", max_msgs_per_subject=5)
    assert (await js.create_stream(replace(config, discard="old"))).config.discard == "old"
    assert (await js.create_stream(config)).config.discard == "old"
    assert (await js.ensure_stream(replace(config, description="new"))).config.discard == "old"
    with pytest.raises(nats.AlreadyExists):
        await js.create_stream(replace(config, max_msgs=1))


async def test_discarding_per_subject_follows_the_fields_that_it_needs(js):
    async def refuses(**fields):
        info = await js.ensure_stream(StreamConfig(name="Q", retention="workqueue", **fields))
        return bool(info.config.discard_new_per_subject)

    assert not await refuses()
    assert await refuses(max_msgs_per_subject=5)
    assert not await refuses(max_msgs_per_subject=-1)
    assert not await refuses(max_msgs_per_subject=5, discard_new_per_subject=False)
    assert not await refuses(max_msgs_per_subject=6)
    assert await refuses(discard_new_per_subject=True)
    assert not await refuses(discard="old")


@newest
async def test_a_default_that_the_server_refuses_is_left_out(js, caplog):
    config = StreamConfig(name="Q", retention="workqueue", allow_msg_schedules=True)
    assert (await js.create_stream(config)).config.discard == "old"
    assert (await js.create_stream(StreamConfig(name="A", persist_mode="async"))).config.name == "A"
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("refusal", "asked"),
    [
        ((503, 10008, "JetStream system temporarily unavailable"), [3]),
        ((503, 10023, "insufficient resources"), [3, None]),
        ((400, 10120, "no JetStream default or applicable tiered limit present"), [3, None]),
        ((400, 10005, "no suitable peers for placement, insufficient storage"), [3, None]),
        ((400, 10005, "no suitable peers for placement, peer offline"), [3] * 5 + [None]),
    ],
)
async def test_which_refusals_cost_a_stream_its_replicas(autojump_clock, nursery, refusal, asked):
    async def refuse(requests):
        async for request in requests:
            replicas.append(json.loads(request.data).get("num_replicas"))
            error = dict(zip(("code", "err_code", "description"), refusal, strict=True))
            await request.respond(json.dumps({"error": error}).encode())

    replicas = []
    async with (
        testing.nats_peer() as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("$JS.API.>") as requests,
    ):
        nursery.start_soon(refuse, requests)
        with pytest.raises(JetStreamError, match=refusal[2]):
            await nats.JetStream(nc).create_stream(StreamConfig(name="S"))
    assert replicas == asked


@pytest.mark.timeout(120)
@pytest.mark.slow
@not_on_peer
async def test_on_a_cluster(series, caplog):
    async def replicas(*names):
        return [(await js.stream_info(name)).config.num_replicas for name in names]

    async with real_nats_cluster(series=series) as cluster:
        async with nats.connect(cluster.urls) as nc:
            js = nats.JetStream(nc)
            old = StreamConfig(name="OLD", retention="workqueue")
            await js.create_stream(replace(old, num_replicas=1, discard="old"))
            await js.create_key_value("old", replicas=1)
            for _ in range(2):
                await js.create_stream(old)
                await js.create_stream(StreamConfig(name="NEW"))
                for name in ("old", "new"):
                    await js.create_key_value(name)
                await js.ensure_object_store("new")
            await js.ensure_stream(replace(old, description="declared again"))
            assert await replicas("OLD", "KV_old", "NEW", "KV_new", "OBJ_new") == [1, 1, 3, 3, 3]
            await js.create_stream(StreamConfig(name="I", retention="interest"))
            async with js.ordered("I") as messages:  # Its consumer must have three replicas too.
                await js.publish("I", b"seen")
                assert (await messages.receive()).data == b"seen"
            assert caplog.messages == []
            leader = await cluster.leader("NEW")

        async with nats.connect([node.url for node in cluster.nodes if node is not leader]) as nc:
            js = nats.JetStream(nc)
            await leader.kill()
            await js.publish("NEW", msg_id="x", timeout=60)
            await js.publish("NEW", timeout=60)
            assert await insist(lambda: held(js, "NEW")) == 2
            await insist(lambda: js.ensure_stream(StreamConfig(name="DURING")))


@pytest.mark.slow
@not_on_peer
async def test_a_small_cluster_gives_one_replica(series, caplog):
    async with (
        real_nats_cluster(2, series=series) as cluster,
        nats.connect(cluster.urls) as nc,
    ):
        config = StreamConfig(name="Q", retention="workqueue")
        for _ in range(2):
            made = (await nats.JetStream(nc).create_stream(config)).config
            assert (made.num_replicas, made.discard) == (1, "new")
    [warning] = caplog.messages
    assert "one replica" in warning


async def test_a_publisher_who_may_not_look_streams_up_tries_until_its_timeout(series):
    async with narrow(series, documented_permissions()["Publishing to a stream"]) as place:
        await place.admin.delete_stream("S")
        for _ in range(2):
            with pytest.raises(moonlink.NoResponders):
                await place.js.publish("s.a", timeout=1.5)
        await place.nc.flush()
        assert place.servers[0].log.count("Publish Violation") == 1
