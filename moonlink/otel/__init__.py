"""OpenTelemetry spans for NATS and STOMP messages, with the trace context in their headers.

`traced` wraps a method that sends, and `process` covers the handling of a received message. The
clients know nothing of this module, so whatever is not wrapped costs nothing and carries nothing.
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
from ._producer import traced

__all__ = ["process", "traced"]

_adopt_exports(__name__)
