"""Which span is current, what travels in headers, and what the module imports."""

import inspect
import subprocess
import sys
from contextlib import contextmanager

import pytest
import trio
from opentelemetry import baggage, context, propagate, trace
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from moonlink import otel, stomp

TRACEPARENT = f"00-{7:032x}-{9:016x}-01"


@contextmanager
def with_baggage(value):
    token = context.attach(baggage.set_baggage("who", value))
    try:
        yield
    finally:
        context.detach(token)


@contextmanager
def with_propagator(propagator):
    usual = propagate.get_global_textmap()
    propagate.set_global_textmap(propagator)
    try:
        yield
    finally:
        propagate.set_global_textmap(usual)


async def test_each_worker_has_its_own_messages_span(spans, nc, sub, autojump_clock):
    otel.instrument(nc)

    async def work():
        async for message in sub:
            with otel.process(message) as span:
                await trio.sleep(1)
                assert trace.get_current_span() is span
            assert trace.get_current_span() is trace.INVALID_SPAN

    for n in range(6):
        await nc.publish(f"a.{n}")
    async with trio.open_nursery() as nursery:
        for _ in range(3):
            nursery.start_soon(work)
        await sub.drain()
    for n in range(6):
        assert spans[f"process a.{n}"].parent.span_id == spans[f"publish a.{n}"].context.span_id


async def test_a_current_span_stays_the_parent_and_the_sender_is_linked(spans, nc, sub):
    await nc.publish("a.b", headers={"traceparent": TRACEPARENT, "baggage": "who=me"})
    await nc.publish("a.bare")
    with trace.get_tracer("test").start_as_current_span("batch") as batch:
        with otel.process(await sub.receive()):
            assert baggage.get_baggage("who") == "me"
        with otel.process(await sub.receive()):
            assert baggage.get_baggage("who") is None
    assert spans["process a.b"].parent == batch.get_span_context()
    assert [link.context.span_id for link in spans["process a.b"].links] == [9]
    assert not spans["process a.bare"].links


async def test_an_error_or_a_cancellation_fails_the_span_and_passes_on(spans, nc, sub):
    await nc.publish("a.b")
    message, error = await sub.receive(), ValueError("bad \udcff")
    with pytest.raises(ValueError, match="bad") as raised, otel.process(message):
        raise error
    with trio.move_on_after(0) as scope, otel.process(message):
        await trio.sleep_forever()
    assert raised.value is error
    assert scope.cancelled_caught
    assert spans.all("error.type") == ["ValueError", "trio.Cancelled"]
    status = spans.get_finished_spans()[0].status
    assert (status.status_code, status.description) == (StatusCode.ERROR, r"bad \udcff")


@pytest.mark.parametrize("name", ["traceparent", "Traceparent"])
async def test_a_forwarded_message_keeps_its_context(spans, nc, sub, name):
    otel.instrument(nc)
    await nc.publish("a.b", headers={name: TRACEPARENT})
    with otel.process(message := await sub.receive()):
        assert message.headers == {name: TRACEPARENT}
    assert spans["publish a.b"].kind is SpanKind.CLIENT
    assert [link.context.span_id for link in spans["publish a.b"].links] == [9]
    assert spans["process a.b"].parent.span_id == 9


async def test_the_users_own_baggage_header_wins(spans, nc, sub):
    otel.instrument(nc)
    with with_baggage("context"):
        await nc.publish("a.b", headers={"Baggage": "who=header"})
    assert (await sub.receive()).headers.keys() == ["Baggage", "traceparent"]


@pytest.mark.parametrize(
    "headers",
    [
        {"traceparent": ""},
        {"traceparent": "00-nonsense"},
        {"traceparent": "é" * 55},
        {"traceparent": f"00-{0:032x}-{0:016x}-01"},
        {"baggage": "wer=Jürgen,=,%ff=%ff", "tracestate": "ü"},
    ],
)
async def test_a_malformed_context_starts_a_new_trace(spans, stomp_peer, headers):
    async with stomp.connect(dial=stomp_peer.dial) as client, client.subscribe("/queue/a") as sub:
        await client.send("/queue/a", b"", headers=headers)
        with otel.process(await sub.receive()):
            otel.instrument(client)
            await client.send("/queue/b", b"", receipt=True)
    span = spans["process /queue/a"]
    assert (span.parent, span.links, span.status.is_ok) == (None, (), True)


async def test_baggage_of_any_text_arrives(spans, nc, sub):
    otel.instrument(nc)
    with with_baggage("Jürgen\r\n世界"):
        await nc.publish("a.b")
    with otel.process(await sub.receive()):
        assert baggage.get_baggage("who") == "Jürgen\r\n世界"
    assert baggage.get_baggage("who") is None


async def test_baggage_that_cannot_be_encoded_is_left_behind(spans, nc, sub):
    otel.instrument(nc)
    with with_baggage("\udcff"):
        await nc.publish("a.b")
    assert (await sub.receive()).headers.keys() == ["traceparent"]
    assert spans.all("moonlink.propagation_error") == ["UnicodeEncodeError"]


async def test_a_careless_propagator_breaks_nothing(spans, nc, sub):
    otel.instrument(nc)

    class Careless(TraceContextTextMapPropagator):
        def inject(self, carrier, context, setter):
            carrier.update({"fine": "1", "name": "Jürgen", "a b": "1", "c": "\r\n", "": "1"})

        def extract(self, carrier, context, getter):
            return {"fine": context}[getter.keys(carrier)[0].upper()]

    with with_propagator(Careless()):
        await nc.publish("a.b")
        with otel.process(message := await sub.receive()):
            assert message.headers == {"fine": "1"}
    assert spans["process a.b"].attributes["moonlink.propagation_error"] == "KeyError"


async def test_a_subject_that_is_not_utf_8_can_be_exported(spans, nats_peer, sub):
    async with await nats_peer.dial("", 0) as stream:
        await stream.send_all(b'CONNECT {"verbose":false}\r\nPUB a.\xff 0\r\n\r\n')
        with otel.process(await sub.receive()):
            pass
    assert spans.names == [r"process a.\udcff"]
    assert spans.all("messaging.destination.name") == [r"a.\udcff"]


async def test_another_provider(spans, other_spans, nc, sub):
    otel.instrument(nc, tracer_provider=other_spans.provider)
    await nc.publish("a.b")
    with otel.process(await sub.receive(), tracer_provider=other_spans.provider):
        pass
    assert (spans.names, other_spans.names) == ([], ["publish a.b", "process a.b"])


async def test_without_an_sdk_a_message_gains_nothing(nc, sub):
    otel.instrument(nc, tracer_provider=trace.NoOpTracerProvider())
    await nc.publish("a.b", b"x")
    assert (await sub.receive()).size == 1


async def test_a_wrapper_looks_like_its_method(nc):
    signature = inspect.signature(nc.publish)
    otel.instrument(nc)
    assert inspect.signature(nc.publish) == signature
    assert inspect.iscoroutinefunction(nc.publish)


async def test_other_things_are_refused(nc, stomp_peer):
    async with stomp.connect(dial=stomp_peer.dial) as client:
        for message in b"x", nc, client:
            with pytest.raises(TypeError, match="a received message"), otel.process(message):
                pass


def run(program):
    return subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)


@pytest.mark.parametrize(
    ("imported", "loaded"),
    [("nats, stomp", ["moonlink.nats", "moonlink.stomp"]), ("otel", ["opentelemetry"])],
)
def test_an_import_loads_only_what_it_names(imported, loaded):
    result = run(
        f"import sys; from moonlink import {imported}; "
        "print(sorted({'moonlink.nats', 'moonlink.stomp', 'opentelemetry'} & set(sys.modules)))"
    )
    assert result.stdout.strip() == str(loaded), result.stderr


USE = """
import sys, trio
from moonlink import otel, {0}
from moonlink.testing import {0}_peer

async def main():
    async with {0}_peer() as peer, {0}.connect(dial=peer.dial) as client:
        otel.instrument(client)
        await client.{1}("/queue/a", b"")

trio.run(main)
print([name for name in ("_nats", "_stomp") if "moonlink.otel." + name in sys.modules])
"""


@pytest.mark.parametrize(("protocol", "verb"), [("nats", "publish"), ("stomp", "send")])
def test_tracing_one_protocol_does_not_load_the_others_support(protocol, verb):
    result = run(USE.format(protocol, verb))
    assert result.stdout.strip() == str([f"_{protocol}"]), result.stderr


def test_a_missing_extra_says_what_to_install():
    result = run("import sys; sys.modules['opentelemetry'] = None; import moonlink.otel")
    assert result.stderr.strip().endswith("pip install opentelemetry-api")
