"""Spans as OpenTelemetry's messaging conventions name and describe them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Getter
from opentelemetry.trace import Link, Span, SpanContext, SpanKind, StatusCode, TracerProvider

from .._common.content import Headers
from .._common.errors import Later
from .._net.addresses import Address

SCHEMA = "https://opentelemetry.io/schemas/1.44.0"
_GLOBAL_TRACER = trace.get_tracer("moonlink", schema_url=SCHEMA)


@dataclass(kw_only=True, slots=True)
class Facts:
    """What one protocol knows about a message, outbound or inbound."""

    system: str
    server: Address | None
    destination: str | None
    temporary: bool
    template: str | None = None
    """For a destination that is known to hold an id."""
    more: dict[str, str | int | None] = field(default_factory=dict)
    """Further attributes, of which those that are `None` are left out."""


@contextmanager
def open_span(
    facts: Facts,
    *,
    operation: str,
    operation_type: str,
    kind: SpanKind,
    parent: Context | None,
    links: Sequence[SpanContext],
    template: str | None,
    tracer_provider: TracerProvider | None,
) -> Iterator[Span]:
    """Start a span that ends with the block and fails with it. It does not become current."""
    template = template or facts.template
    attributes = {
        "messaging.system": facts.system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation_type,
        "messaging.destination.name": facts.destination,
        "messaging.destination.template": template,
        "messaging.destination.temporary": facts.temporary or None,
        "server.address": facts.server.host if facts.server else None,
        "server.port": facts.server.port if facts.server else None,
        **facts.more,
    }
    target = template or (None if facts.temporary else facts.destination)
    tracer = _GLOBAL_TRACER
    if tracer_provider is not None:
        tracer = tracer_provider.get_tracer("moonlink", schema_url=SCHEMA)
    span = tracer.start_span(
        _exportable(f"{operation} {target}" if target else operation),
        parent,
        kind,
        {
            name: _exportable(value) if isinstance(value, str) else value
            for name, value in attributes.items()
            if value is not None
        },
        [Link(link) for link in links if link.is_valid],
    )
    try:
        yield span
    except Later as later:  # Which is no failure.
        span.set_attribute("moonlink.postponed_for", later.seconds)
        raise
    except BaseException as error:  # Cancelled too: work that was cut short did not succeed.
        span.set_attribute("error.type", error_type(error))
        span.set_status(StatusCode.ERROR, _exportable(str(error)))
        raise
    finally:
        span.end()


def error_type(error: BaseException) -> str:
    """Return the name by which a program would import the error's class."""
    kind = type(error)
    return f"{kind.__module__}.{kind.__qualname__}".removeprefix("builtins.")


def _exportable(text: str) -> str:
    # Bytes that are not UTF-8 arrive as lone surrogates, which an exporter cannot encode.
    return text.encode(errors="backslashreplace").decode()


# The trace context's way into and out of headers.
#
# Propagators are other people's code, fed with other people's bytes. When one fails the message
# goes on without what it would have added, and the span names the error.


FAILURE = "moonlink.propagation_error"


class _AnyCase(Getter[Headers]):
    """Clients that keep headers as HTTP does send ``Traceparent``."""

    def get(self, carrier: Headers, key: str) -> list[str] | None:
        return [value for name, value in carrier.items() if name.lower() == key.lower()] or None

    def keys(self, carrier: Headers) -> list[str]:
        return [name.lower() for name in carrier]


def extract(headers: Headers) -> tuple[Context, str | None]:
    """Return the current context with the headers' span, or none, and any propagator's failure."""
    context = trace.set_span_in_context(trace.INVALID_SPAN)
    try:
        return propagate.extract(headers, context, _AnyCase()), None
    except Exception as error:
        return context, error_type(error)


def fields_for(span: trace.Span, given: Headers) -> list[tuple[str, str]]:
    """Return the headers that carry a span and the current baggage, and are not given already."""
    carrier: dict[str, str] = {}
    try:
        propagate.inject(carrier, trace.set_span_in_context(span))
    except Exception as error:
        span.set_attribute(FAILURE, error_type(error))
    taken = {name.lower() for name in given}
    return [
        (name, value)
        for name, value in carrier.items()
        if name.lower() not in taken and _fits_any_broker(name, value)
    ]


def _fits_any_broker(name: str, value: str) -> bool:
    both = name + value
    return both.isascii() and both.isprintable() and bool(name) and not {" ", ":"} & set(name)
