"""OpenTelemetry spans for NATS and STOMP messages, with the trace context in their headers.

`instrument` covers a whole client, with metrics too. `traced` wraps one method that sends, and
`process` covers the handling of one received message. What is not covered carries no context.
"""

from importlib import import_module as _import_module

try:
    _import_module("opentelemetry.trace")
except ImportError as error:
    raise ImportError(
        "moonlink.otel needs opentelemetry-api: pip install 'moonlink[otel]'", name="opentelemetry"
    ) from error

from .._common.exports import adopt_exports as _adopt_exports
from ._consumer import process
from ._instrument import instrument
from ._producer import traced

__all__ = ["instrument", "process", "traced"]

_adopt_exports(__name__)
