"""Finding the protocol of an object, without importing one that the program does not use."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from opentelemetry.trace import TracerProvider

from .._common.content import Headers
from .._common.errors import Outcome
from .._engine.reports import Reports
from ._metrics import Metrics
from ._spans import Facts


class Describer(Protocol):
    @property
    def SENDS(self) -> Mapping[Callable[..., object], Outcome | None]:
        """The methods that send, and what their return proves. With `None`, the ticket says.

        A ticket that is still open is never read here: that would count as the user's reading.
        """

    def outbound(self, owner: object, arguments: Mapping[str, object], headers: Headers) -> Facts:
        """Describe a call of one of those methods."""

    def inbound(self, message: object) -> Facts | None:
        """Describe a received message, or return `None` if it is not one."""

    def reports_of(self, owner: Any) -> Reports | None:
        """Return those of the client that a sender or a message belongs to, if there is one."""

    def system_of(self, client: Any) -> str: ...


@dataclass(frozen=True, slots=True)
class Sinks:
    """Where a client's spans and measurements go."""

    tracer_provider: TracerProvider | None = None
    metrics: Metrics | None = None


def sinks_of(
    describer: Describer, owner: object, tracer_provider: TracerProvider | None = None
) -> Sinks:
    """Return those of an instrumented client, but with this provider if one is given."""
    reports = describer.reports_of(owner)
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
