"""Finding the protocol of an object, without importing one that the program does not use."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from opentelemetry.trace import TracerProvider

from .._common.content import Headers
from .._engine.connection import Connection
from .._engine.reports import Reports
from ._metrics import Metrics
from ._spans import Facts


class Describer(Protocol):
    def outbound(
        self,
        connection: Connection[Any],
        owner: object,
        arguments: Mapping[str, object],
        headers: Headers,
    ) -> Facts:
        """Describe a call of a method that sends."""

    def inbound(self, message: object) -> Facts | None:
        """Describe a received message, or return `None` if it is not one."""

    def reports_of(self, message: Any) -> Reports | None:
        """Return those of the client that a message came through, if there is one."""

    def system_of(self, connection: Connection[Any]) -> str: ...


@dataclass(frozen=True, slots=True)
class Sinks:
    """Where a client's spans and measurements go."""

    tracer_provider: TracerProvider | None = None
    metrics: Metrics | None = None


def sinks_of(
    describer: Describer, message: object, tracer_provider: TracerProvider | None
) -> Sinks:
    """Return those of an instrumented client, but with this provider if one is given."""
    reports = describer.reports_of(message)
    own = reports.telemetry if reports and isinstance(reports.telemetry, Sinks) else Sinks()
    return Sinks(tracer_provider or own.tracer_provider, own.metrics)


def describer_of(thing: object) -> Describer | None:
    match type(thing).__module__.split("."):
        case ["moonlink", "nats", *_]:
            from . import _nats

            return _nats
        case ["moonlink", "stomp", *_]:
            from . import _stomp

            return _stomp
    return None
