import dataclasses
from datetime import UTC, datetime, timedelta

import pytest
import trio

import moonlink
from moonlink import MessageTooLarge, Outcome, nats
from moonlink.nats import ConsumerConfig, JetStreamError, StreamConfig
from tests.jetstream.helpers import (
    durable,
    newest,
    newest_and_peer,
    oldest,
    sequences,
    store,
)
from tests.jetstream.peer import PEER
from tests.support import real_nats_server


async def allow(js, **fields):
    return await js.update_stream(StreamConfig(name="S", **fields))


async def stored(js):
    return (await js.stream_info("S")).state.messages


async def fill(js, count, *, holds_back=False, then=trio.lowlevel.checkpoint, **options):
    async with js.batch() as batch:
        batch._holds_back = holds_back  # As on server 2.12.
        for _ in range(count):
            await batch.publish("s.a", b"x", **options)
        await then()
    return batch


@newest
@pytest.mark.parametrize("holds_back", [False, True])
async def test_a_batch_is_all_or_nothing(js, holds_back):
    with pytest.raises(JetStreamError, match="disabled"):
        await fill(js, 2, holds_back=holds_back)
    await allow(js, allow_atomic=True)

    async def fail():
        raise KeyError

    for _ in range(60):  # More than the stream's places for open batches.
        with pytest.raises(KeyError):
            await fill(js, 2, holds_back=holds_back, then=fail)
    with trio.CancelScope() as scope:
        async with js.batch() as batch:
            await batch.publish("s.a")
            scope.cancel()
    with pytest.raises(JetStreamError, match="too large: 1000"):
        await fill(js, 1001, holds_back=holds_back)
    with pytest.raises(nats.WrongLastSequence):
        await fill(js, 1, holds_back=holds_back, expected_last_seq=7)
    assert (await fill(js, 0)).ack is None
    assert await stored(js) == 0
    batch = await fill(js, 3, holds_back=holds_back, headers={"Nats-Batch-Commit": "1"})
    assert batch.ack.seq == await stored(js) == 3
    with pytest.raises(TypeError, match="'ttl'"):
        await batch.publish("s.a", ttl=1)
    with pytest.raises(RuntimeError, match="inside its block"):
        await batch.publish("s.a")


@newest
async def test_a_failed_publish_spoils_its_batch(js, nc):
    await allow(js, allow_atomic=True)

    async def go_on_after(subject, seconds):
        async with js.batch() as batch:
            await batch.publish("s.a")
            with pytest.raises(moonlink.MessageTooLarge):
                await batch.publish("s.a", bytes(nc.max_payload))
            with trio.move_on_after(seconds), pytest.raises(moonlink.NoResponders):
                await batch.publish(subject)

    with pytest.raises(moonlink.NoResponders):
        await go_on_after("nowhere", 30)
    assert await stored(js) == 0

    async def cancel_one():
        async with js.batch() as batch:
            await batch.publish("s.a")
            with trio.move_on_after(0):
                await batch.publish("s.a")

    with pytest.raises(JetStreamError, match="cancelled"):
        await cancel_one()
    assert await stored(js) == 0


@newest
async def test_batches_cancelled_in_their_first_publish_block_nothing(js, proxy, proxied):
    async def cancel_once_blocked(scope):
        await trio.testing.wait_all_tasks_blocked()
        scope.cancel()

    await allow(js, allow_atomic=True)
    await fill(proxied, 1)
    for _ in range(60):  # More than the stream's places for open batches.
        proxy.pause()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_once_blocked, nursery.cancel_scope)
            await fill(proxied, 1)
        proxy.resume()
    assert (await fill(proxied, 1)).ack.seq == 2


async def test_an_idle_batch_is_an_error():
    config = 'jetstream { limits { batch { timeout: "300ms" } } }'
    async with (
        real_nats_server(series="2.15", jetstream=True, config=config) as server,
        nats.connect(server.url) as nc,
        nc.subscribe("$JS.EVENT.ADVISORY.STREAM.BATCH_ABANDONED.S") as advisories,
    ):
        js = nats.JetStream(nc)
        await js.create_stream(StreamConfig(name="S", subjects=["s.>"], allow_atomic=True))
        with pytest.raises(JetStreamError, match="idle") as caught:
            await fill(js, 1, then=advisories.receive)
        assert (caught.value.outcome, await stored(js)) == (Outcome.REJECTED, 0)


@newest
@pytest.mark.parametrize("at_commit", [False, True])
async def test_a_cut_link_gives_a_true_outcome(js, proxy, proxied, nursery, at_commit):
    await allow(js, allow_atomic=True)

    async def cut():
        await trio.testing.wait_all_tasks_blocked(0.05)
        proxy.cut()

    async def send():
        async with proxied.batch() as batch:
            await batch.publish("s.a")
            proxy.pause()
            nursery.start_soon(cut)
            if not at_commit:
                await batch.publish("s.a")

    with pytest.raises(moonlink.Disconnected) as caught:
        await send()
    proxy.resume()
    assert caught.value.outcome_unknown == at_commit
    assert at_commit or await stored(js) == 0


@newest
async def test_counters(js):
    with pytest.raises(JetStreamError, match="disabled"):
        await js.increment("s.a")
    await js.create_stream(StreamConfig(name="N", subjects=["n"], allow_msg_counter=True))
    assert await js.increment("n") == 1
    assert await js.increment("n", -(10**5000)) == 1 - 10**5000
    assert await js.increment("n", 10**5000, headers={"Nats-Msg-Id": "x"}) == 1
    with pytest.raises(JetStreamError, match="duplicate"):
        await js.increment("n", headers={"Nats-Msg-Id": "x"})
    with pytest.raises(TypeError, match="by must"):
        await js.increment("n", 1.0)


@newest
async def test_schedules(js):
    await allow(js, allow_msg_schedules=True, allow_msg_ttl=True, allow_rollup_hdrs=True)
    now = datetime.now(UTC)
    await js.publish("s.t", b"x", schedule=now, schedule_target="s.due", schedule_ttl=60)
    async with js.ordered("S", filter_subjects="s.due") as messages:
        msg = await messages.receive()
    assert (msg.data, msg.headers["Nats-TTL"]) == (b"x", "60s")
    options = {"schedule_target": "s.b", "schedule_source": "s.c", "schedule_time_zone": "UTC"}
    ack = await js.publish("s.u", schedule="@yearly", **options)
    assert (await js.get_message("S", ack.seq)).headers["Nats-Schedule-Source"] == "s.c"
    for schedule, text in [(None, "both"), (now.replace(tzinfo=None), "time zone"), (now, "cron")]:
        with pytest.raises(ValueError, match=text):
            await js.publish("s.u", schedule=schedule, **options)


@newest_and_peer
async def test_getting_many(js):
    async def seqs(call):
        return [msg.seq for msg in await call]

    with pytest.raises(JetStreamError, match="allow_direct"):
        await js.get_messages("S")
    await allow(js, allow_direct=True)
    assert await js.get_messages("S") == await js.get_last_messages("S", "s.>") == []
    await store(js, 3, "s.{}", size=100)
    await js.publish("s.0", headers={"Nats-Last-Sequence": "mine"})
    messages = await js.get_messages("S")
    assert messages == [await js.get_message("S", seq) for seq in (1, 2, 3, 4)]
    assert await seqs(js.get_messages("S", 2, max_messages=2)) == [2, 3]
    assert await seqs(js.get_messages("S", subject="s.0")) == [1, 4]
    assert await seqs(js.get_messages("S", start_time=messages[3].time)) == [4]
    assert await seqs(js.get_messages("S", max_bytes=150)) == [1, 2]
    assert await seqs(js.get_last_messages("S", ["s.0", "s.1"])) == [2, 4]
    assert await seqs(js.get_last_messages("S", "s.*", up_to_seq=2)) == [1, 2]
    assert await seqs(js.get_last_messages("S", "s.0", up_to_time=messages[3].time)) == [1]
    with pytest.raises(JetStreamError, match="max_bytes"):
        await js.get_last_messages("S", "s.*", max_bytes=150)
    await store(js, 1024, "s.n.{}")
    assert len(await js.get_last_messages("S", "s.n.*")) == 1024
    assert len(await js.get_messages("S", max_messages=5000)) == 1028
    with pytest.raises(JetStreamError, match="Too Many"):
        await js.get_last_messages("S", "s.>")
    for bad in (
        {"subject": "a b"},
        {"max_bytes": 2**30},
        {"seq": 1, "start_time": messages[0].time},
    ):
        with pytest.raises(ValueError, match=r"must be|either"):
            await js.get_messages("S", **bad)


@newest
async def test_resetting_a_consumer(js):
    await store(js, 3)
    consumer = await durable(js)
    await consumer.fetch(3)
    assert (await js.reset_consumer("S", "c", 2)).num_pending == 2
    assert sequences(await consumer.fetch(2)) == [2, 3]
    with pytest.raises(nats.ConsumerNotFound):
        await js.reset_consumer("S", "missing", 1)


@newest
async def test_extra_fields(js):
    await allow(js, extra={"allow_batched": True})
    config = (await allow(js, max_msgs=5)).config
    assert config.extra["allow_batched"] is True
    assert (await js.update_stream(dataclasses.replace(config, max_msgs=6))).config.max_msgs == 6
    assert not (await allow(js, extra={"allow_batched": False})).config.extra
    for bad in ({"ack_wait": 1}, {"x": object()}, []):
        with pytest.raises(ValueError, match="extra"):
            ConsumerConfig(extra=bad)


async def test_a_request_with_no_method(js):
    assert (await js.api_request("STREAM.NAMES", {"subject": "s.a"}))["streams"] == ["S"]
    with pytest.raises(nats.StreamNotFound):
        await js.api_request("STREAM.INFO.T")
    with pytest.raises(ValueError, match="prefix"):
        await js.api_request("$JS.API.INFO")


@oldest
async def test_an_old_server_is_named(js):
    when = datetime.now(UTC) + timedelta(hours=1)
    for call, text in [
        (lambda: fill(js, 1), "2.12"),
        (lambda: js.increment("s.a"), "2.12"),
        (lambda: js.publish("s.a", schedule=when, schedule_target="s.b"), "2.12"),
        (lambda: js.publish("s.a", schedule="@daily", schedule_target="s.b"), "2.14"),
        (lambda: js.get_messages("S"), "2.11"),
        (lambda: js.get_last_messages("S", "s.a"), "2.11"),
        (lambda: js.reset_consumer("S", "c", 1), "2.14"),
        (lambda: allow(js, extra={"allow_batched": True}), "ignored allow_batched"),
    ]:
        with pytest.raises(nats.NotSupported, match=text):
            await call()
    assert await stored(js) == 0


async def test_replies_end_when_they_stall(nats_peer, autojump_clock, nursery):
    async def answer(requests):
        request = await requests.receive()
        for pause in (3, 0.9, 0.9):
            await trio.sleep(pause)
            await request.respond(b"x")

    async with nats.connect(dial=nats_peer.dial) as nc, nc.subscribe("q") as requests:
        nursery.start_soon(answer, requests)
        start = trio.current_time()
        async with nc.request_many("q", timeout=60, stall=1) as replies:
            assert len([reply async for reply in replies]) == 3
        assert trio.current_time() - start == pytest.approx(5.8, abs=0.1)
        async with nc.request_many("nobody", stall=1) as replies:
            with pytest.raises(moonlink.NoResponders):
                await replies.receive()


@newest_and_peer
async def test_a_broken_answer_is_no_short_list(js, nc, nursery):
    async def answer(requests):
        for previous in ("0", "4"):
            fields = {"Nats-Stream": "T", "Nats-Subject": "t", "Nats-Sequence": "5"}
            fields |= {"Nats-Time-Stamp": "2020-01-01T00:00:00Z", "Nats-Num-Pending": "1"}
            request = await requests.receive()
            await request.respond(b"", headers=fields | {"Nats-Last-Sequence": previous})

    impatient = nats.JetStream(nc, timeout=0.5)
    async with nc.subscribe("$JS.API.DIRECT.GET.T") as requests:
        nursery.start_soon(answer, requests)
        with pytest.raises(moonlink.Timeout, match="did not end"):
            await impatient.get_messages("T")
        with pytest.raises(JetStreamError, match="lost on its way"):
            await js.get_messages("T")


@pytest.mark.parametrize("series", [PEER])
async def test_the_short_answer_of_server_2_11_is_not_taken_for_whole(server, js, nc, nursery):
    async def answer(requests):
        request = await requests.receive()
        fields = {"Nats-Stream": "T", "Nats-Subject": "t", "Nats-Sequence": "5"}
        fields |= {"Nats-Time-Stamp": "2020-01-01T00:00:00Z", "Nats-Num-Pending": "1"}
        await request.respond(b"", headers=fields | {"Nats-Last-Sequence": "0"})
        await nc.flush()
        end = "NATS/1.0 204 EOB\r\nNats-Num-Pending: 0\r\nNats-Last-Sequence: 5\r\n\r\n"
        await raw.send_all(f"HPUB {request.reply} {len(end)} {len(end)}\r\n{end}\r\n".encode())

    async with nc.subscribe("$JS.API.DIRECT.GET.T") as requests, await server.dial("", 0) as raw:
        await raw.send_all(b'CONNECT {"headers":true,"verbose":false}\r\n')
        nursery.start_soon(answer, requests)
        with pytest.raises(JetStreamError, match="1 did not fit"):
            await js.get_last_messages("T", "t.*", max_bytes=1)


@newest
@pytest.mark.parametrize("holds_back", [False, True])
async def test_a_message_that_is_too_large_leaves_its_batch_as_it_was(js, nc, holds_back):
    await allow(js, allow_atomic=True)
    async with js.batch() as batch:
        batch._holds_back = holds_back
        with pytest.raises(MessageTooLarge):
            await batch.publish("s.a", bytes(nc.max_payload))
        await batch.publish("s.a", b"small")
    assert batch.ack.seq == 1


@pytest.mark.parametrize("series", ["2.15"])
async def test_the_last_messages_up_to_a_sequence_not_yet_reached(js):
    await js.update_stream(nats.StreamConfig(name="S", allow_direct=True))
    for subject in ("s.a", "s.b"):
        await js.publish(subject)
    assert [each.seq for each in await js.get_last_messages("S", "s.*", up_to_seq=9)] == [1, 2]
    assert await js.get_last_messages("S", "s.b", up_to_seq=1) == []
