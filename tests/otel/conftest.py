"""The real SDK as the global provider, exporting into memory."""

import pytest
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from moonlink import nats


class Spans(InMemorySpanExporter):
    def __init__(self):
        super().__init__()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self))

    @property
    def names(self):
        return [span.name for span in self.get_finished_spans()]

    def __getitem__(self, name):
        [span] = [span for span in self.get_finished_spans() if span.name == name]
        return span

    def all(self, attribute):
        return [span.attributes.get(attribute) for span in self.get_finished_spans()]


@pytest.fixture(scope="session")
def _global_spans():
    spans = Spans()
    trace.set_tracer_provider(spans.provider)  # A process can do this only once.
    return spans


@pytest.fixture
def spans(_global_spans):
    _global_spans.clear()
    return _global_spans


@pytest.fixture
def other_spans():
    return Spans()


@pytest.fixture
async def nc(nats_peer):
    async with nats.connect("nats://127.0.0.1:4222", dial=nats_peer.dial) as nc:
        yield nc


@pytest.fixture
async def sub(nc):
    async with nc.subscribe("a.*") as sub:
        yield sub
