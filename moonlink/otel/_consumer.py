"""The span of a received message."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, TracerProvider

from ._propagation import FAILURE, extract
from ._protocols import describer_of
from ._spans import open_span

if TYPE_CHECKING:
    from .. import nats, stomp


@contextmanager
def process(
    message: nats.Msg | nats.JetStreamMsg | nats.StoredMsg | nats.ServiceRequest | stomp.Message,
    *,
    template: str | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Iterator[Span]:
    """Cover the handling of a message with a consumer span: ``with otel.process(msg):``.

    The span and the message's baggage are current in this task for the length of the block. The
    span links to the sender's, and is also its child unless another span is current already. An
    exception or a cancellation marks it as failed, and passes on unchanged.

    Args:
        message: A received message of either protocol.
        template: Stands for the destination in the span's name, such as ``"orders.*"``.
        tracer_provider: Where spans go, if not to the global provider.
    """
    describer = describer_of(message)
    facts = None if describer is None else describer.inbound(message)
    if facts is None:
        raise TypeError(f"process takes a received message, not {type(message).__name__}")
    parent, facts.more[FAILURE] = extract(message.headers)
    sender = trace.get_current_span(parent).get_span_context()
    if (ambient := trace.get_current_span()).get_span_context().is_valid:
        parent = trace.set_span_in_context(ambient, parent)
    with open_span(
        facts,
        operation="process",
        operation_type="process",
        kind=SpanKind.CONSUMER,
        parent=parent,
        links=[sender],
        template=template,
        tracer_provider=tracer_provider,
    ) as span:
        token = context.attach(trace.set_span_in_context(span, parent))
        try:
            yield span
        finally:
            context.detach(token)
