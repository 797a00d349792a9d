"""What a service says about itself, and the JSON that carries it. Times are seconds."""

import functools
import json
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from .._jetstream.mapping import nanoseconds

if TYPE_CHECKING:
    from cattrs import Converter


@dataclass(frozen=True, kw_only=True, slots=True)
class ServiceIdentity:
    """One running instance of a service: its answer to ``PING``."""

    name: str
    """Shared by all instances of the service."""
    id: str
    """This instance's alone."""
    version: str
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class EndpointInfo:
    """Where an endpoint listens."""

    name: str
    subject: str
    queue_group: str = ""
    """Empty if every instance gets every request."""
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, slots=True)
class ServiceInfo(ServiceIdentity):
    """What an instance offers: its answer to ``INFO``."""

    description: str = ""
    endpoints: list[EndpointInfo] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True, slots=True)
class EndpointStats:
    """What an endpoint has done. A counter that a service leaves out, as Java's do, is zero."""

    name: str
    subject: str
    queue_group: str = ""
    num_requests: int = 0
    """Requests whose handler has ended."""
    num_errors: int = 0
    """Those among them that got an error reply, or whose handler raised."""
    last_error: str = ""
    """The latest one, as ``code:description``."""
    processing_time: float = 0.0
    """The time spent in the handler, over all requests."""
    average_processing_time: float = 0.0
    data: object = None
    """What the endpoint's ``stats=`` function returned."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ServiceStats(ServiceIdentity):
    """What an instance has done: its answer to ``STATS``."""

    started: datetime
    """When counting began."""
    endpoints: list[EndpointStats] = field(default_factory=list)


ReportT = TypeVar("ReportT", bound=ServiceIdentity)

VERBS: dict[type[ServiceIdentity], str] = {
    ServiceIdentity: "PING",
    ServiceInfo: "INFO",
    ServiceStats: "STATS",
}


@functools.cache
def _converter() -> "Converter":
    from cattrs import Converter  # here, so that only the users of services pay for the import

    # Unlike JetStream's, this one writes defaults out: nats-py requires every field.
    converter = Converter()
    converter.register_unstructure_hook(float, nanoseconds)
    converter.register_unstructure_hook(
        datetime, lambda moment: f"{moment.astimezone(UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
    )
    converter.register_structure_hook(float, lambda value, _: value / 1e9)
    converter.register_structure_hook(datetime, lambda value, _: datetime.fromisoformat(value))
    converter.register_structure_hook_func(lambda kind: kind is object, lambda value, _: value)
    # Other clients write null for what is empty.
    converter.register_structure_hook(str, lambda value, _: str(value or ""))
    converter.register_structure_hook_func(
        lambda kind: kind == dict[str, str], lambda value, _: dict(value or {})
    )
    return converter


def encode_report(report: ServiceIdentity) -> bytes:
    kind = f"io.nats.micro.v1.{VERBS[type(report)].lower()}_response"
    return json.dumps({"type": kind} | _converter().unstructure(report), allow_nan=False).encode()


def decode_report(data: bytes, kind: type[ReportT]) -> ReportT:
    return _converter().structure(json.loads(data), kind)
