from datetime import UTC, datetime

import pytest

from moonlink import nats
from moonlink.nats import ConsumerConfig, StreamConfig
from tests.jetstream.helpers import durable, newest_and_peer, sequences, store
from tests.jetstream.peer import connect_to


@newest_and_peer
async def test_a_restart_keeps_what_is_in_files_and_forgets_the_rest(server, js):
    await js.create_stream(StreamConfig(name="M", storage="memory"))
    await js.create_consumer("S", ConsumerConfig(durable_name="m", mem_storage=True))
    consumer = await durable(js, ack_wait=3600)
    await store(js, 2)
    for msg_id in ("kept", "deleted"):
        await js.publish("s.a", b"", msg_id=msg_id)
    await js.delete_message("S", 4)
    first, _ = await consumer.fetch(2)
    await first.ack(confirm=True)
    await server.restart()

    async with connect_to(server) as nc:
        js = nats.JetStream(nc)
        assert await js.stream_names() == ["S"]
        assert await js.consumer_names("S") == ["c"]
        info = await js.consumer_info("S", "c")
        assert (info.ack_floor.stream_seq, info.num_ack_pending, info.num_pending) == (1, 1, 1)
        assert sequences(await (await js.consumer("S", "c")).fetch(1)) == [3]
        with pytest.raises(nats.JetStreamError, match="wrong last msg ID"):
            await js.publish("s.a", b"", expected_last_msg_id="deleted")
        assert (await js.publish("s.a", b"", msg_id="kept")).duplicate
        assert not (await js.publish("s.a", b"", msg_id="deleted")).duplicate


@newest_and_peer
async def test_a_restart_that_takes_the_last_consumer_leaves_an_interest_stream_full(server, js):
    await js.create_stream(StreamConfig(name="I", retention="interest"))
    await js.create_consumer("I", ConsumerConfig(durable_name="m", mem_storage=True))
    await js.publish("I", b"")
    await server.restart()
    async with connect_to(server) as nc:
        state = (await nats.JetStream(nc).stream_info("I")).state
    assert (state.consumer_count, state.messages) == (0, 1)


@newest_and_peer
async def test_a_pause_that_outlasts_what_a_duration_can_hold(js):
    consumer = await durable(js)
    await js.pause_consumer("S", "c", until=datetime(9999, 12, 31, tzinfo=UTC))
    assert (await consumer.info()).pause_remaining == pytest.approx(2**63 / 1e9)
