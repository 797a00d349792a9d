import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from moonlink import nats
from moonlink.nats import (
    ConsumerConfig,
    JetStream,
    Republish,
    StreamConfig,
    StreamSource,
    SubjectTransform,
)
from tests.jetstream.helpers import (
    durable,
    newest,
    newest_and_peer,
    not_on_peer,
    oldest,
    read,
    sequences,
    store,
)
from tests.support import eventually, real_nats_server


async def test_a_streams_life(js):
    config = StreamConfig(name="T", subjects=["t.*"], max_age=1.5, storage="memory")
    created = await js.create_stream(config)
    assert (created.config.max_age, created.config.subjects) == (1.5, ["t.*"])
    assert abs(created.created - datetime.now(UTC)) < timedelta(minutes=1)
    assert created.state.first_ts is None
    assert (await js.create_stream(config)).config == created.config
    with pytest.raises(nats.AlreadyExists) as caught:
        await js.create_stream(replace(config, max_age=2))
    assert (caught.value.code, caught.value.err_code) == (400, 10058)
    assert await js.stream_names() == ["S", "T"]
    assert [info.config.name for info in await js.list_streams(subject="t.x")] == ["T"]
    assert await js.stream_names(subject="nowhere") == []
    assert (await js.account_info()).streams == 2
    await js.delete_stream("T")
    with pytest.raises(nats.StreamNotFound):
        await js.stream_info("T")


async def test_an_update_changes_only_what_it_names(js):
    await js.update_stream(StreamConfig(name="S", max_msgs=5, description="five"))
    config = (
        await js.update_stream(StreamConfig(name="S", max_bytes=999), reset=["max_msgs"])
    ).config
    assert (config.subjects, config.description) == (["s.>"], "five")
    assert (config.max_bytes, config.max_msgs) == (999, -1)
    assert (await js.update_stream(replace(config, max_age=200))).config.max_age == 200
    for reset in (["typo"], ["max_bytes"], "max_age"):
        with pytest.raises(ValueError, match="reset"):
            await js.update_stream(StreamConfig(name="S", max_bytes=1), reset=reset)


@newest
async def test_an_update_keeps_a_field_that_moonlink_does_not_know(js, nc):
    await nc.request("$JS.API.STREAM.CREATE.T", b'{"name": "T", "allow_batched": true}')
    await js.update_stream(StreamConfig(name="T", max_msgs=3))
    config = json.loads((await nc.request("$JS.API.STREAM.INFO.T")).data)["config"]
    assert (config["allow_batched"], config["max_msgs"]) == (True, 3)


@oldest
async def test_what_an_old_server_ignores_is_an_error(js):
    with pytest.raises(nats.NotSupported, match="allow_msg_ttl"):
        await js.create_stream(StreamConfig(name="T", allow_msg_ttl=True))
    with pytest.raises(nats.NotSupported, match="allow_msg_ttl"):
        await js.update_stream(StreamConfig(name="S", allow_msg_ttl=True))
    with pytest.raises(nats.NotSupported, match="priority_groups, priority_policy"):
        await durable(js, priority_groups=["g"], priority_policy="overflow")
    with pytest.raises(nats.NotSupported, match=r"2\.11"):
        await js.pause_consumer("S", "c", until=datetime.now(UTC))
    with pytest.raises(nats.NotSupported, match="ttl"):
        await js.publish("s.a", ttl=1)
    await js.create_stream(StreamConfig(name="U", allow_msg_ttl=False, persist_mode="default"))


@newest_and_peer
async def test_listings_go_past_one_page(js):
    names = [f"c{number:03}" for number in range(260)]
    for name in names:
        await js.create_consumer("S", ConsumerConfig(durable_name=name, mem_storage=True))
    assert [info.name for info in await js.list_consumers("S")] == names
    assert await js.consumer_names("S") == names


async def test_purging(js):
    await store(js, 4, "s.a")
    await store(js, 6, "s.b")
    assert (await js.stream_info("S", subjects_filter=">")).state.subjects == {"s.a": 4, "s.b": 6}
    for options in ({"subject": ""}, {"before_seq": 0}, {"before_seq": 2, "keep": 1}):
        with pytest.raises(ValueError, match=next(iter(options))):
            await js.purge_stream("S", **options)
    assert await js.purge_stream("S", before_seq=1) == 0
    assert await js.purge_stream("S", before_seq=2) == 1
    assert await js.purge_stream("S", subject="s.b", keep=2) == 4
    assert await js.purge_stream("S", subject="s.a") == 3
    assert await js.purge_stream("S") == 2


@pytest.mark.parametrize("direct", [False, True])
async def test_getting_and_deleting_messages(js, direct):
    await js.update_stream(StreamConfig(name="S", allow_direct=True))
    headers = [("A", "1"), ("Nats-Subject", "forged"), ("A", "2")]
    await js.publish("s.a", b"\xff", headers=headers)
    await js.publish("s.b")
    await js.publish("s.a", b"last")
    first = await js.get_message("S", 1, direct=direct)
    assert (first.subject, first.data, first.seq) == ("s.a", b"\xff", 1)
    assert first.headers.items() == headers
    assert first.time == (await js.stream_info("S")).state.first_ts
    empty = await js.get_message("S", subject="s.b", direct=direct)
    assert (empty.data, len(empty.headers)) == (b"", 0)
    assert (await js.get_message("S", subject="s.*", direct=direct)).seq == 3
    assert (await js.get_message("S", 2, subject="s.a", direct=direct)).seq == 3
    await js.delete_message("S", 1)
    with pytest.raises(nats.MessageNotFound):
        await js.get_message("S", 1, direct=direct)
    for missing in (1, 99):
        with pytest.raises(nats.MessageNotFound):
            await js.delete_message("S", missing)
    with pytest.raises(nats.StreamNotFound):
        await js.get_message("T", 1, direct=direct)
    with pytest.raises(ValueError, match="seq, subject"):
        await js.get_message("S", direct=direct)


async def test_direct_get_says_when_the_stream_does_not_allow_it(js):
    with pytest.raises(nats.JetStreamError, match="allow_direct"):
        await js.get_message("S", 1, direct=True)


@not_on_peer
async def test_mirrors_sources_and_transforms(js, nc):
    renaming = SubjectTransform(src="s.*", dest="copy.{{wildcard(1)}}")
    source = StreamSource(name="S", subject_transforms=[renaming])
    await js.create_stream(StreamConfig(name="M", mirror=StreamSource(name="S")))
    await js.create_stream(StreamConfig(name="C", sources=[source]))
    await js.create_stream(
        StreamConfig(
            name="T",
            subjects=["t"],
            subject_transform=SubjectTransform(src="t", dest="u"),
            republish=Republish(src=">", dest="seen.>"),
        )
    )
    await js.publish("s.a", b"x")
    async with nc.subscribe("seen.>") as seen:
        await js.publish("t")
        assert (await seen.receive()).subject == "seen.u"
    for stream, subject in (("M", "s.a"), ("C", "copy.a")):
        async with js.ordered(stream) as messages:
            assert (await messages.receive()).subject == subject
    assert (await js.stream_info("M")).mirror.name == "S"
    assert (await js.stream_info("C")).config.sources == [source]


async def test_a_consumers_life(js):
    consumer = await durable(js, filter_subject="s.*", backoff=[1, 2], max_deliver=3)
    config = (await consumer.info()).config
    assert (config.ack_policy, config.backoff) == ("explicit", [1, 2])
    assert repr(await js.consumer("S", "c")) == "<Consumer 'c' of 'S'>"
    await durable(js, filter_subject="s.*", backoff=[1, 2], max_deliver=3)
    with pytest.raises(nats.AlreadyExists):
        await durable(js, max_deliver=4)
    await js.update_consumer("S", ConsumerConfig(name="c", filter_subjects=["s.0", "s.2"]))
    assert (await consumer.info()).config.max_deliver == 3
    await store(js, 3, "s.{}")
    assert sequences(await consumer.fetch(2)) == [1, 3]
    with pytest.raises(ValueError, match="durable_name"):
        await js.update_consumer("S", ConsumerConfig())
    await js.delete_consumer("S", "c")
    with pytest.raises(nats.ConsumerNotFound):
        await js.update_consumer("S", ConsumerConfig(name="c"))
    unnamed = await js.create_consumer("S", ConsumerConfig())
    assert await js.consumer_names("S") == [unnamed.name]


@newest_and_peer
async def test_pause_and_resume(js):
    consumer = await durable(js)
    await js.pause_consumer("S", "c", until=(await consumer.info()).created + timedelta(minutes=59))
    await store(js, 1)
    info = await consumer.info()
    assert info.paused
    assert 3000 < info.pause_remaining <= 3600
    assert await consumer.fetch(timeout=0.05) == []
    async with consumer.consume() as messages:
        await js.resume_consumer("S", "c")
        assert await read(messages, 1) == [1]


async def test_without_jetstream(series):
    async with real_nats_server(series=series) as server, nats.connect(server.url) as nc:
        js = JetStream(nc)
        with pytest.raises(nats.JetStreamNotEnabled):
            await js.account_info()
        with pytest.raises(nats.JetStreamNotEnabled):
            async with js.ordered("S"):
                pass


@newest_and_peer
async def test_an_answer_that_is_not_jetstreams(nc, nursery):
    async def answer(requests):
        await (await requests.receive()).respond(b"hello")

    async with nc.subscribe("other.INFO") as requests:
        nursery.start_soon(answer, requests)
        with pytest.raises(nats.JetStreamError, match="hello"):
            await JetStream(nc, api_prefix="other").account_info()


async def test_a_domain(series, tmp_path):
    config = f'jetstream {{ domain: hub, store_dir: "{tmp_path}" }}'
    async with (
        real_nats_server(series=series, config=config) as server,
        nats.connect(server.url) as nc,
    ):
        js = JetStream(nc, domain="hub")
        assert (await js.account_info()).domain == "hub"
        await js.create_stream(StreamConfig(name="S"))
        assert (await js.publish("S")).domain == "hub"
        assert sequences(await (await durable(js)).fetch()) == [1]
        with pytest.raises(nats.JetStreamNotEnabled):
            await JetStream(nc, domain="elsewhere").account_info()


async def test_an_api_imported_from_another_account(series):
    config = """
        accounts {
            A { jetstream: enabled, users: [{user: a, password: a}],
                exports: [{service: "$JS.API.>", response_type: stream}, {service: "$JS.ACK.>"}] }
            B { users: [{user: b, password: b}],
                imports: [{service: {account: A, subject: "$JS.API.>"}, to: "from.a.>"},
                          {service: {account: A, subject: "$JS.ACK.>"}}] }
        }
    """
    async with (
        real_nats_server(series=series, jetstream=True, config=config) as server,
        nats.connect(server.url, user="a", password="a") as owner,
        nats.connect(server.url, user="b", password="b") as guest,
    ):
        js = JetStream(guest, api_prefix="from.a.")
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"], allow_direct=True))
        await store(JetStream(owner), 3)
        assert (await js.get_message("S", subject="s.*", direct=True)).seq == 3
        consumer = await durable(js, filter_subject="s.*")
        async with consumer.consume(max_messages=2) as messages:
            assert await read(messages, 3, ack=True) == [1, 2, 3]

        async def acknowledged():
            return (await consumer.info()).ack_floor.stream_seq == 3

        await eventually(acknowledged)
