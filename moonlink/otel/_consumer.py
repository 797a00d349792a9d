"""The span of a received message."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from opentelemetry import context, trace
from opentelemetry.trace import Span, SpanKind, TracerProvider

from ._protocols import Sinks, describer_of, sinks_of
from ._spans import FAILURE, extract, open_span

if TYPE_CHECKING:
    from .. import nats, stomp

_handled: ContextVar[tuple[object, Span | None]] = ContextVar("moonlink.otel.handled")
"""The message of the instrumented handler that is running, and its span."""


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
    if describer is None or describer.inbound(message) is None:
        raise TypeError(f"process takes a received message, not {type(message).__name__}")
    handled, span = _handled.get((None, None))
    if handled is message and span is not None:
        if template is not None:
            span.update_name(f"process {template}")
            span.set_attribute("messaging.destination.template", template)
        yield span
        return
    with handling(message, template, sinks_of(describer, message, tracer_provider)) as span:
        yield span


@contextmanager
def handling(
    message: Any, template: str | None, sinks: Sinks, *, is_handler: bool = False
) -> Iterator[Span]:
    describer = describer_of(message)
    facts = None if describer is None else describer.inbound(message)
    assert facts is not None
    parent, facts.more[FAILURE] = extract(message.headers)
    sender = trace.get_current_span(parent).get_span_context()
    # A handler has inherited the span that its worker was started in, which is not its cause.
    if not is_handler and (ambient := trace.get_current_span()).get_span_context().is_valid:
        parent = trace.set_span_in_context(ambient, parent)
    with (
        open_span(
            facts,
            operation="process",
            operation_type="process",
            kind=SpanKind.CONSUMER,
            parent=parent,
            links=[sender],
            template=template,
            tracer_provider=sinks.tracer_provider,
        ) as span,
        sinks.metrics.processing(facts, template) if sinks.metrics else nullcontext(),
    ):
        token = context.attach(trace.set_span_in_context(span, parent))
        outer = _handled.set((message, span) if is_handler else _handled.get((None, None)))
        try:
            yield span
        finally:
            _handled.reset(outer)
            context.detach(token)


@contextmanager
def handling_batch(messages: list[Any], sinks: Sinks) -> Iterator[Span]:
    """A batch has many causes, so its span begins a trace and links to each sender's."""
    describer = describer_of(messages[0])
    found = [] if describer is None else [describer.inbound(each) for each in messages]
    facts = found[0]
    assert facts is not None
    if any(each is None or each.destination != facts.destination for each in found):
        facts.destination = None
    facts.more = {
        name: value
        for name, value in facts.more.items()
        if all(each and each.more.get(name) == value for each in found)
    } | {"messaging.batch.message_count": len(messages)}
    senders = [trace.get_current_span(extract(each.headers)[0]) for each in messages]
    with (
        open_span(
            facts,
            operation="process",
            operation_type="process",
            kind=SpanKind.CONSUMER,
            parent=context.Context(),
            links=[sender.get_span_context() for sender in senders],
            template=None,
            tracer_provider=sinks.tracer_provider,
        ) as span,
        sinks.metrics.processing(facts, None) if sinks.metrics else nullcontext(),
    ):
        token = context.attach(trace.set_span_in_context(span))
        try:
            yield span
        finally:
            context.detach(token)


def storing(message: Any, sinks: Sinks) -> AbstractContextManager[Span]:
    """A dead letter keeps its job's trace context, so this is a client span in the same trace."""
    describer = describer_of(message)
    facts = None if describer is None else describer.inbound(message)
    assert facts is not None
    return open_span(
        facts,
        operation="dead_letter",
        operation_type="settle",
        kind=SpanKind.CLIENT,
        parent=extract(message.headers)[0],
        links=[],
        template=None,
        tracer_provider=sinks.tracer_provider,
    )
