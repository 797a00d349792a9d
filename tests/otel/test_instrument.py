"""`instrument`: one call, for all that a client sends and handles."""

import pytest
import trio
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.trace import StatusCode

from moonlink import Later, MailboxLimits, Worker, nats, otel, stomp, testing
from tests.support import eventually
from tests.workers.rigs import ignore, open_rig, working


async def test_all_that_a_nats_client_sends_has_one_span(spans, nc, sub):
    otel.instrument(nc)
    otel.instrument(nc)
    await nc.publish("a.1", b"")
    nc.publish_nowait("a.2", b"")
    await nc.publish_many("a.3", [b""])
    await nc.publish("a.4", b"")
    ticket = await nc.submit_request("a.5", b"")
    received = [await sub.receive() for _ in range(5)]
    await received[-1].respond(b"")
    await ticket.confirmed()
    assert spans.all("messaging.destination.name")[:5] == [f"a.{n}" for n in range(1, 6)]
    ids = [f"{span.context.span_id:016x}" for span in spans.get_finished_spans()]
    carried = [each.headers["traceparent"].split("-")[2] for each in (*received, ticket.reply)]
    assert carried == ids


async def test_all_that_a_stomp_client_sends_has_one_span(spans, stomp_peer):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        otel.instrument(client)
        await client.send("/queue/a", b"")
        await client.submit("/queue/b", b"")
        async with client.transaction() as transaction:
            await transaction.send("/queue/c", b"")
    assert spans.all("messaging.destination.name") == ["/queue/a", "/queue/b", "/queue/c"]


async def test_a_method_that_was_taken_before_instrumenting_is_traced_too(spans, nc):
    publish = nc.publish
    await publish("a.1", b"")
    otel.instrument(nc)
    await publish("a.2", b"")
    assert spans.all("messaging.destination.name") == ["a.2"]


async def test_another_client_is_left_alone(spans, nc, nats_peer):
    async with nats.connect(dial=nats_peer.dial) as other:
        otel.instrument(other)
        await nc.publish("a.1", b"")
    assert spans.names == []


async def test_a_jetstream_publish_has_one_span(spans):
    async with open_rig("jetstream") as rig:
        otel.instrument(rig.nc)
        await rig.js.publish("jobs.a", b"")
        async with rig.js.publisher() as publisher:
            await publisher.publish("jobs.b", b"")
    assert spans.all("messaging.destination.name") == ["jobs.a", "jobs.b"]


@pytest.mark.parametrize("kind", ["core", "jetstream", "peer"])
async def test_one_trace_goes_through_the_retries_and_the_dead_letter(spans, kind):
    async def handle(message):
        with otel.process(message):
            raise KeyError

    async with open_rig(kind) as rig:
        worker = Worker(handle, retry=[0], dead_letter=rig.dead_letter, on_error=ignore)
        async with working(rig, worker, prepare=otel.instrument):
            await rig.put(b"", headers={"traceparent": f"00-{7:032x}-{9:016x}-01"})
            dead = await rig.next_dead()
            await eventually(lambda: worker.statistics().dead)
    runs = [span for span in spans.get_finished_spans() if span.name.startswith("process")]
    assert [(span.parent.span_id, span.status.status_code) for span in runs] == [
        (9, StatusCode.ERROR)
    ] * 2
    assert dead.headers.get_all("traceparent")[0].startswith(f"00-{7:032x}-")
    [burial] = [span for span in spans.get_finished_spans() if span not in runs]
    assert (burial.context.trace_id, burial.parent.span_id) == (7, 9)


@pytest.mark.parametrize("kind", ["jetstream", "peer"])
async def test_a_batch_has_one_span_that_links_to_its_senders_and_later_is_no_error(spans, kind):
    async def handle(messages):
        assert trace.get_current_span().name.startswith("process")
        if not worker.statistics().postponed:
            raise Later(0)

    async with open_rig(kind) as rig:
        worker = Worker(handle, batch=2, linger=600)
        async with working(rig, worker, prepare=otel.instrument):
            for number in 7, 8:
                await rig.put(b"", headers={"traceparent": f"00-{number:032x}-{9:016x}-01"})
            await eventually(lambda: worker.statistics().done == 2)
    first, second = spans.get_finished_spans()
    for span in first, second:
        assert sorted(link.context.trace_id for link in span.links) == [7, 8]
        assert span.attributes["messaging.batch.message_count"] == 2
        assert (span.parent, span.status.status_code) == (None, StatusCode.UNSET)
    assert first.attributes["moonlink.postponed_for"] == 0


async def test_a_services_handler_has_a_span_between_request_and_reply(spans, nc):
    service = nats.Service("calc", version="1.0.0")

    @service.endpoint("echo")
    async def echo(request):
        assert trace.get_current_span().name == "process echo"
        await request.respond(request.data)

    otel.instrument(nc)
    async with trio.open_nursery() as nursery:
        await nursery.start(service.serve, nc)
        assert (await nc.request("echo", b"1")).data == b"1"
        await service.stop()
    reply, process, request = sorted(spans.get_finished_spans(), key=lambda s: -s.start_time)
    assert (reply.parent, process.parent.span_id) == (process.context, request.context.span_id)


async def test_the_metrics_follow_the_client(nc, other_spans):
    reader = InMemoryMetricReader()
    provider = MeterProvider([reader], shutdown_on_exit=False)
    otel.instrument(nc, tracer_provider=other_spans.provider, meter_provider=provider)

    async def handle(message):
        pass

    worker, limits = Worker(handle), MailboxLimits(max_messages=2, on_overflow="drop_newest")
    async with nc.subscribe("unread", limits=limits), trio.open_nursery() as nursery:
        await nursery.start(worker.serve, nc.subscribe("job"))
        await nc.publish_many("unread", [b""] * 5)
        await nc.publish("job", b"")
        await worker.stop()
        nc.publish_nowait("queued", b"12345")
        [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    states = points.pop("moonlink.link.state")
    assert [point.attributes["moonlink.state"] for point in states if point.value] == ["connected"]
    totals = {
        name: sum(point.count if "duration" in name else point.value for point in found)
        for name, found in points.items()
    }
    assert totals.pop("moonlink.budget.bytes") >= 5
    assert totals == {
        "messaging.client.sent.messages": 7,
        "messaging.client.consumed.messages": 1,
        "messaging.client.operation.duration": 3,
        "messaging.process.duration": 1,
        "moonlink.budget.messages": 1,
        "moonlink.mailbox.messages": 2,
        "moonlink.messages.dropped": 3,
        "moonlink.reconnects": 0,
    }
    assert len(other_spans.names) == 4
    for name, found in points.items():
        if name.startswith("messaging."):
            for point in found:
                assert {"messaging.system", "messaging.operation.name"} <= set(point.attributes)
    advised = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
    for name in "messaging.client.operation.duration", "messaging.process.duration":
        assert {tuple(point.explicit_bounds) for point in points[name]} == {advised}


async def test_a_message_is_consumed_once_when_the_program_takes_it(nc, sub):
    reader = InMemoryMetricReader()
    otel.instrument(nc, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    await nc.publish_many("a.1", [b""] * 5)
    await nc.flush()
    assert consumed(reader) == 0
    for message in await sub.receive_batch(2):
        with otel.process(message):
            pass
    await sub.receive()
    assert consumed(reader) == 3


async def test_of_jetstream_only_the_streams_messages_are_consumed():
    reader = InMemoryMetricReader()
    async with testing.nats_peer(jetstream=True) as peer, nats.connect(dial=peer.dial) as nc:
        otel.instrument(nc, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
        js = nats.JetStream(nc)
        await js.create_stream(nats.StreamConfig(name="S", subjects=["s"]))
        for _ in range(5):
            await js.publish("s", b"")
        consumer = await js.create_consumer("S", nats.ConsumerConfig(durable_name="c"))
        assert consumed(reader) == 0
        await consumer.fetch(2)
        async with consumer.consume() as messages:
            await messages.receive()
        assert consumed(reader) == 3


def consumed(reader):
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [metric] = [each for each in scope.metrics if each.name.endswith("consumed.messages")]
    return sum(point.value for point in metric.data.data_points)


@pytest.mark.nats_peer(jetstream=True)
async def test_the_metrics_of_a_store_name_its_bucket_and_no_key(nc):
    reader = InMemoryMetricReader()
    otel.instrument(nc, meter_provider=MeterProvider([reader], shutdown_on_exit=False))
    kv = await nats.JetStream(nc).create_key_value("b")
    for key in "xy":
        await kv.put(key, b"")
    [scope] = reader.get_metrics_data().resource_metrics[0].scope_metrics
    [sent] = [each for each in scope.metrics if each.name == "messaging.client.sent.messages"]
    [point] = sent.data.data_points
    assert (point.attributes["messaging.destination.template"], point.value) == ("$KV.b.>", 2)


def test_only_a_client_can_be_instrumented():
    with pytest.raises(TypeError, match="not str"):
        otel.instrument("nats://127.0.0.1")
