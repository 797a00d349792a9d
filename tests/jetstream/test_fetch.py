import json
import math
from datetime import UTC, datetime, timedelta

import pytest
import trio

import moonlink
from moonlink import nats
from moonlink.nats import JetStream, StreamConfig
from tests.jetstream.helpers import (
    durable,
    newest,
    newest_and_peer,
    not_on_peer,
    reaches,
    sequences,
    span,
    store,
)
from tests.jetstream.peer import connect_to
from tests.support import eventually, port_of, real_nats_server


async def test_by_count_by_time_and_without_waiting(js):
    consumer = await durable(js)
    assert await consumer.fetch(no_wait=True, timeout=1000) == []
    assert await consumer.fetch(timeout=0.05) == []
    await store(js, 7)
    assert sequences(await consumer.fetch(3, timeout=1000)) == [1, 2, 3]
    assert sequences(await consumer.fetch(2, no_wait=True)) == [4, 5]
    assert sequences(await consumer.fetch(9, no_wait=True, timeout=1000)) == [6, 7]
    await store(js, 1)
    assert sequences(await consumer.fetch(9, timeout=0.3)) == [8]


async def test_by_bytes(js):
    consumer = await durable(js)
    await store(js, 5, size=1000)
    assert sequences(await consumer.fetch(9, max_bytes=2500, timeout=1000)) == [1, 2]
    with pytest.raises(moonlink.MessageTooLarge, match="max_bytes=500"):
        await consumer.fetch(max_bytes=500)
    [third] = await consumer.fetch()
    assert (third.metadata.stream_seq, third.metadata.num_delivered) == (3, 1)


async def test_a_pull_that_is_filled_to_the_byte_is_seen_to_end(js):
    consumer = await durable(js)
    await store(js, 4, "s.é", size=100)
    [first] = await consumer.fetch()
    batch = await consumer.fetch(9, max_bytes=2 * first.size, timeout=1000)
    assert sequences(batch) == [2, 3]


async def test_a_batch_far_larger_than_the_server_would_buffer(series):
    async with (
        real_nats_server(series=series, jetstream=True, config="max_pending: 12MB") as server,
        nats.connect(server.url, reconnect=None) as nc,
    ):
        js = JetStream(nc)
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"], storage="memory"))
        await store(js, 30, size=1_000_000)
        assert sequences(await (await durable(js)).fetch(30, timeout=30)) == span(1, 30)


async def test_the_consumers_limits_are_kept_even_when_they_change(js):
    consumer = await durable(js)
    limits = nats.ConsumerConfig(durable_name="c", max_batch=2, max_expires=1, max_bytes=500)
    await js.update_consumer("S", limits)
    await store(js, 5)
    await store(js, 1, size=1000)
    assert sequences(await consumer.fetch(6)) == span(1, 6)


async def cancel_a_fetch(consumer, delivered):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: consumer.fetch(10, timeout=30))

        async def under_way():
            return (await consumer.info()).delivered.consumer_seq == delivered

        await eventually(under_way)
        nursery.cancel_scope.cancel()


async def test_a_cancelled_fetch_hands_its_messages_to_anyone(js):
    consumer = await durable(js, ack_wait=1000)
    await store(js, 3)
    await cancel_a_fetch(consumer, 3)
    await store(js, 1)
    other = await js.consumer("S", "c")
    assert sorted(sequences(await other.fetch(4, timeout=30))) == [1, 2, 3, 4]


@pytest.mark.parametrize("config", [{"ack_policy": "none"}, {"max_deliver": 1}])
async def test_a_cancelled_fetch_keeps_what_would_not_come_again(js, config, caplog):
    consumer = await durable(js, **config)
    await store(js, 3)
    await cancel_a_fetch(consumer, 3)
    assert "stream sequences [1, 2, 3]" in caplog.text
    assert sequences(await consumer.fetch(9, max_bytes=80)) == [1]
    assert sequences(await consumer.fetch(1)) == [2]
    async with consumer.consume() as messages:
        assert (await messages.receive()).metadata.stream_seq == 3


async def test_cancellation_at_any_step_loses_nothing(js):
    async def cancel_after(scope, steps):
        for _ in range(steps):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    consumer = await durable(js, ack_wait=1000)
    await store(js, 200)
    received = []
    for steps in range(60):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_after, nursery.cancel_scope, steps)
            received += await consumer.fetch(3)
    received += await consumer.fetch(200 - len(received), timeout=30)
    assert sorted(sequences(received)) == span(1, 200)


async def test_a_deleted_consumer_is_an_error(js):
    consumer = await durable(js)

    async def delete():
        await reaches(consumer, num_waiting=1)
        await js.delete_consumer("S", "c")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(delete)
        with pytest.raises(nats.ConsumerNotFound):
            await consumer.fetch(timeout=30)
    with pytest.raises(nats.ConsumerNotFound):
        await consumer.fetch()


async def test_a_push_consumer_is_refused(js, nc):
    request = {"stream_name": "S", "config": {"durable_name": "p", "deliver_subject": "out"}}
    await nc.request("$JS.API.CONSUMER.CREATE.S.p", json.dumps(request).encode())
    with pytest.raises(nats.JetStreamError, match="push based"):
        await (await js.consumer("S", "p")).fetch()


@newest_and_peer
async def test_a_pull_that_gets_no_answer_ends(js):
    consumer = await durable(js, max_ack_pending=1)
    await store(js, 2)
    [first] = await consumer.fetch()
    assert await consumer.fetch(no_wait=True, timeout=1000) == []
    await first.ack(confirm=True)
    [second] = await consumer.fetch()
    assert (second.metadata.stream_seq, second.metadata.num_delivered) == (2, 1)


@newest_and_peer
async def test_a_lost_link_ends_the_batch_early(js, proxy, proxied):
    observer = await durable(js)
    consumer = await proxied.consumer("S", "c")

    async def cut():
        await reaches(observer, num_waiting=1)
        proxy.cut()

    async with trio.open_nursery() as nursery:
        nursery.start_soon(cut)
        assert await consumer.fetch(timeout=1000) == []
    await reaches(observer, num_waiting=0)  # Until it sees the cut, the server serves the old pull.
    await store(js, 1)
    assert sequences(await consumer.fetch()) == [1]


@newest_and_peer
async def test_a_busy_consumer_is_asked_again(js, nc, nursery):
    async def publish_once_refused(inquiries):
        await inquiries.receive()
        await store(js, 2)

    consumer = await durable(js, max_waiting=1)
    nursery.start_soon(lambda: consumer.fetch(timeout=30))
    await reaches(consumer, num_waiting=1)
    async with nc.subscribe("$JS.API.CONSUMER.INFO.>") as inquiries, trio.open_nursery() as helper:
        helper.start_soon(publish_once_refused, inquiries)
        assert sequences(await consumer.fetch(timeout=9)) == [2]


async def test_a_stored_status_line_is_data(js, server):
    block = b"NATS/1.0 404 No Messages\r\n\r\n"
    frame = b"HPUB s.a %d %d\r\n%b\r\n" % (len(block), len(block), block)
    async with await trio.open_tcp_stream("127.0.0.1", port_of(server.url)) as raw:
        await raw.send_all(b'CONNECT {"headers":true,"verbose":false}\r\n' + frame * 2)
        assert sequences(await (await durable(js)).fetch(2)) == [1, 2]


@not_on_peer
async def test_acknowledgements(js, nc):
    consumer = await durable(js)
    await js.publish("s.a", b"x", headers={"A": "b"})
    await store(js, 2)
    acked, naked, ended = await consumer.fetch(3)
    assert (acked.subject, acked.data, acked.headers["A"]) == ("s.a", b"x", "b")
    assert repr(acked) == "<JetStreamMsg 's.a', 1 bytes, S #1>"
    meta = acked.metadata
    assert (meta.stream, meta.consumer, meta.domain, meta.num_pending) == ("S", "c", None, 2)
    assert meta.timestamp == (await js.get_message("S", 1)).time
    await acked.ack(confirm=True)
    assert (await consumer.info()).num_ack_pending == 2
    async with nc.subscribe("$JS.EVENT.ADVISORY.CONSUMER.MSG_TERMINATED.>") as advisories:
        await ended.term("poison")
        assert json.loads((await advisories.receive()).data)["reason"] == "poison"
    await naked.nak()
    [again] = await consumer.fetch()
    assert (again.metadata.stream_seq, again.metadata.num_delivered) == (2, 2)
    refused_at = datetime.now(UTC)
    await again.nak(delay=0.2)
    [late] = await consumer.fetch()
    assert datetime.now(UTC) - refused_at > timedelta(seconds=0.15)
    async with nc.subscribe("$JS.ACK.>") as tap:
        await late.in_progress()
        assert (await tap.receive()).data == b"+WPI"
    await js.delete_consumer("S", "c")
    with pytest.raises(moonlink.NoResponders):
        await late.ack(confirm=True)


@newest
async def test_the_longer_ack_subject(series, tmp_path):
    config = f"""
        jetstream {{ domain: hub, store_dir: "{tmp_path}" }}
        feature_flags {{ js_ack_fc_v2: true }}
    """
    async with (
        real_nats_server(series=series, config=config) as server,
        nats.connect(server.url) as nc,
    ):
        js = JetStream(nc)
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"]))
        await store(js, 2)
        [msg] = await (await durable(js)).fetch()
        meta = msg.metadata
        assert (meta.domain, meta.stream, meta.consumer, meta.num_pending) == ("hub", "S", "c", 1)


@newest_and_peer
async def test_a_link_lost_for_good_is_not_an_empty_batch(js, proxy, nursery):
    async def cut():
        await reaches(observer, num_waiting=1)
        proxy.cut()

    observer = await durable(js)
    async with connect_to(proxy, reconnect=None) as nc:
        consumer = await JetStream(nc).consumer("S", "c")
        nursery.start_soon(cut)
        with pytest.raises(moonlink.Disconnected):
            await consumer.fetch(timeout=1000)
        await nc.aclose()


@newest_and_peer
async def test_an_ack_that_is_cut_off_is_reported_by_flush(js, proxy):
    await durable(js)
    await store(js, 1)
    async with connect_to(proxy) as nc:
        [msg] = await (await JetStream(nc).consumer("S", "c")).fetch()
        with pytest.raises(ValueError, match="delay"):
            await msg.nak(delay=math.inf)
        proxy.pause()
        await msg.ack()
        proxy.cut()
        proxy.resume()
        with pytest.raises(moonlink.Unconfirmed):
            await nc.flush()
        await msg.ack(confirm=True)
    assert (await js.consumer_info("S", "c")).num_ack_pending == 0


async def test_min_messages_returns_as_soon_as_it_has_them_with_what_else_is_ready(js):
    async def fetch(**options):
        batches.append(sequences(await consumer.fetch(10, **options)))

    consumer, batches = await durable(js, max_deliver=1), []
    await store(js, 4)
    await fetch(min_messages=1, timeout=600)
    await js.publish("s.a")
    async with trio.open_nursery() as nursery:
        nursery.start_soon(lambda: fetch(min_messages=2, timeout=600))
        await reaches(consumer, num_waiting=1)
        await js.publish("s.a")
    await js.publish("s.a")
    await fetch(min_messages=2, timeout=0.1)
    assert batches == [[1, 2, 3, 4], [5, 6], [7]]
    with pytest.raises(ValueError, match="min_messages"):
        await consumer.fetch(1, min_messages=2)


async def test_min_messages_does_not_wait_for_what_max_ack_pending_holds_back(js, monkeypatch):
    monkeypatch.setattr("moonlink.nats._jetstream.sources.GRACE", 600)
    consumer = await durable(js, max_ack_pending=2)
    await store(js, 5)
    assert sequences(await consumer.fetch(10, min_messages=1, timeout=600)) == [1, 2]
