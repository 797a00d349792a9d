"""The trace context's way into and out of headers.

Propagators are other people's code, fed with other people's bytes. When one fails the message goes
on without what it would have added, and the span names the error.
"""

from opentelemetry import propagate, trace
from opentelemetry.context import Context
from opentelemetry.propagators.textmap import Getter

from .._common.content import Headers
from ._spans import error_type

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
