"""Spans of Core NATS, services and JetStream."""

import pytest
import trio
from opentelemetry.trace import SpanKind, StatusCode

from moonlink import MessageTooLarge, NoResponders, Outcome, Timeout, nats, otel, testing
from moonlink.nats._jetstream.management import api_of
from moonlink.nats._jetstream.message import Delivery


async def test_a_publish_and_its_processing_make_one_trace(spans, nc, sub):
    otel.instrument(nc)
    ticket = await nc.publish("a.b", b"x", headers={"Own": "1"})
    with otel.process(message := await sub.receive()):
        assert message.headers.keys() == ["Own", "traceparent"]
    assert (message.data, await ticket.wait()) == (b"x", Outcome.CONFIRMED)

    producer, consumer = spans["publish a.b"], spans["process a.b"]
    assert (producer.kind, consumer.kind) == (SpanKind.PRODUCER, SpanKind.CONSUMER)
    assert consumer.context.trace_id == producer.context.trace_id
    assert consumer.parent.span_id == producer.context.span_id
    assert [link.context.span_id for link in consumer.links] == [producer.context.span_id]
    assert producer.status.status_code is consumer.status.status_code is StatusCode.UNSET
    shared = {
        "messaging.system": "nats",
        "messaging.destination.name": "a.b",
        "server.address": "127.0.0.1",
        "server.port": 4222,
    }
    assert dict(producer.attributes) == shared | {
        "messaging.operation.name": "publish",
        "messaging.operation.type": "send",
        "moonlink.outcome": "pending",
    }
    assert dict(consumer.attributes) == shared | {
        "messaging.operation.name": "process",
        "messaging.operation.type": "process",
    }


async def test_the_other_ways_to_publish(spans, nc, sub):
    otel.instrument(nc)
    nc.publish_nowait(subject="a.now", headers=iter([("Own", "1")]))
    await nc.publish_many("a.many", (b"%d" % n for n in range(2)))
    messages = [await sub.receive() for _ in range(3)]
    assert [message.data for message in messages] == [b"", b"0", b"1"]
    assert [message.headers.keys() for message in messages] == [
        ["Own", "traceparent"],
        ["traceparent"],
        ["traceparent"],
    ]
    assert spans.names == ["publish a.now", "publish a.many"]
    assert spans.all("messaging.batch.message_count") == [None, 2]


async def test_a_request_its_handling_and_its_reply_are_one_chain(spans, nc, sub):
    otel.instrument(nc)

    async def answer():
        with otel.process(message := await sub.receive()):
            await message.respond(b"pong")

    async with trio.open_nursery() as nursery:
        nursery.start_soon(answer)
        reply = await nc.request("a.b", b"ping")
    with otel.process(reply):
        assert reply.data == b"pong"

    chain = [spans[name] for name in ("request a.b", "process a.b", "respond", "process")]
    assert [span.parent.span_id for span in chain[1:]] == [s.context.span_id for s in chain[:-1]]
    assert chain[0].attributes["moonlink.outcome"] == "confirmed"
    assert chain[2].attributes["messaging.destination.temporary"] is True


async def test_requests_that_return_before_their_replies(spans, nc, sub):
    otel.instrument(nc)
    ticket = await nc.submit_request("a.one")
    async with nc.request_many("a.all", max_replies=1) as replies:
        assert spans.names == ["request a.one", "request a.all"]
        for _ in range(2):
            message = await sub.receive()
            await message.respond(message.headers["traceparent"].encode())
        [reply] = [reply async for reply in replies]
    await ticket.confirmed()
    assert f"{spans['request a.one'].context.span_id:016x}".encode() in ticket.reply.data
    assert f"{spans['request a.all'].context.span_id:016x}".encode() in reply.data
    assert spans.all("moonlink.outcome") == ["pending"] * 4


async def test_a_failed_call_says_how_far_it_got(spans, nc, sub, autojump_clock):
    otel.instrument(nc)
    request = nc.request
    with pytest.raises(NoResponders):
        await request("nobody")
    with pytest.raises(Timeout) as timeout:
        await request("a.slow")
    with trio.move_on_after(1):
        await request("a.cancelled")
    with pytest.raises(TypeError, match="must be a str"):
        await request(7)
    assert spans.all("error.type") == [
        "moonlink.NoResponders",
        "moonlink.Timeout",
        "trio.Cancelled",
        "TypeError",
    ]
    late = timeout.value.outcome.name.lower()
    assert spans.all("moonlink.outcome") == ["rejected", late, None, None]
    assert {span.status.status_code for span in spans.get_finished_spans()} == {StatusCode.ERROR}
    assert spans["request a.slow"].status.description == str(timeout.value)


async def test_no_server_is_named_while_there_is_none(spans, nats_peer, nc, autojump_clock):
    otel.instrument(nc)
    nats_peer.refuse()
    nats_peer.cut()
    await trio.sleep(1)
    with pytest.raises(Timeout):
        await nc.request("a.b")
    assert "server.address" not in spans["request a.b"].attributes
    assert spans.all("moonlink.outcome") == ["not_sent"]


async def test_a_message_that_only_just_fits_goes_without_the_context(spans):
    full = bytes(100)
    async with (
        testing.nats_peer(max_payload=100) as peer,
        nats.connect(dial=peer.dial) as nc,
        nc.subscribe("a") as sub,
    ):
        otel.instrument(nc)
        await nc.publish("a", full)
        nc.publish_nowait("a", full)
        await nc.publish_many("a", iter([full]))
        async with nc.request_many("a", full):
            await nc.flush()
        with pytest.raises(MessageTooLarge, match="101 bytes") as refusal:
            await nc.publish("a", full + b"x")
        await nc.flush()
        assert [(m.data, m.headers) for m in await sub.receive_batch(9)] == [(full, {})] * 4
    assert refusal.value.__context__ is None
    assert spans.all("moonlink.context_dropped") == [True] * 5
    assert spans.all("moonlink.outcome") == ["pending"] * 4 + ["not_sent"]


async def test_a_services_handler(spans, nc, nursery):
    otel.instrument(nc)
    service = nats.Service("calc", version="1.0.0")

    @service.endpoint("calc.*")
    async def calculate(request):
        with otel.process(request, template="calc.*"):
            if request.data:
                await request.respond(request.data)
            else:
                await request.respond_error(400, "empty")

    await nursery.start(service.serve, nc)
    request = nc.request
    assert (await request("calc.echo", b"1")).data == b"1"
    with pytest.raises(nats.ServiceError, match="empty"):
        (await request("calc.echo")).raise_for_error()
    await service.stop()
    assert spans.names == ["respond", "process calc.*", "request calc.echo"] * 2
    assert spans.all("messaging.destination.template")[:3] == [None, "calc.*", None]
    assert len({span.context.trace_id for span in spans.get_finished_spans()}) == 2


@pytest.mark.nats_server(jetstream=True)
async def test_jetstream_carries_the_context_in_the_users_messages_alone(spans, nats_server):
    async with nats.connect(nats_server.url) as nc, nc.subscribe("$JS.>") as internal:
        otel.instrument(nc)
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s.*"]))
        assert (await js.publish("s.one", msg_id="1")).seq == 1
        async with js.publisher() as publisher:
            ticket = await publisher.publish("s.two")
        assert ticket.ack.seq == 2
        with pytest.raises(nats.WrongLastSequence):
            await js.publish("s.late", expected_last_seq=1)

        with otel.process(await js.get_message("S", 1), template="stored"):
            consumer = await js.create_consumer("S", nats.ConsumerConfig(durable_name="c"))
            batch = await consumer.fetch(2)
        for message in batch:
            with otel.process(message):
                await message.ack()
        await nc.flush()
        traffic = await internal.receive_batch(100)

    assert {"API", "ACK"} <= {message.subject.split(".")[1] for message in traffic}
    assert not any(message.headers for message in traffic)
    assert spans.all("moonlink.outcome")[:3] == ["confirmed", "pending", "rejected"]
    assert spans["publish s.late"].attributes["error.type"] == "moonlink.nats.WrongLastSequence"
    for child, parent in ("s.one", "s.one"), ("s.two", "s.two"), ("stored", "s.one"):
        assert (
            spans[f"process {child}"].parent.span_id == spans[f"publish {parent}"].context.span_id
        )
    assert spans["process s.one"].attributes["messaging.consumer.group.name"] == "c"
    assert spans["process s.one"].attributes["messaging.message.id"] == "1"
    assert spans["publish s.one"].attributes["messaging.message.id"] == "1"


@pytest.mark.parametrize("reply", ["short", "nine.tokens.that.are.not.the.right.kind.either"])
async def test_a_stray_message_in_a_consumer_is_processed_all_the_same(spans, nc, sub, reply):
    await nc.publish("a.b", reply=reply)
    with otel.process(Delivery(api_of(nats.JetStream(nc)), await sub.receive(), reply, 0)):
        pass
    assert spans.all("messaging.consumer.group.name") == [None]
