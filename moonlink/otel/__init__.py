"""OpenTelemetry spans for NATS and STOMP messages, with the trace context in their headers.

`instrument` covers a whole client, with metrics too, and `process` covers the handling of a message
that the program reads itself. What is not covered carries no context.
"""

from .._common.package import require_package as _require_package

_require_package("opentelemetry-api", "opentelemetry.trace", "moonlink.otel")

from .._common.package import adopt_exports as _adopt_exports
from ._tracing import instrument, process

__all__ = ["instrument", "process"]

_adopt_exports(__name__)
