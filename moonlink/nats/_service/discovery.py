"""What services say about themselves, and finding those that are running."""

import functools
import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import TYPE_CHECKING, TypeVar

from ..._common.errors import NoResponders
from .._core.client import Client
from .._core.errors import ServiceError
from .._core.message import Msg
from .._jetstream.mapping import nanoseconds
from .._wire.encoder import encode_pub

# What a service says about itself, and the JSON that carries it. Times are seconds.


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


# Finding running services, whichever client they are written with.


DEFAULT_PREFIX = "$SRV"
NOT_IN_A_NAME = re.compile(r"[^A-Za-z0-9_-]")

_logger = logging.getLogger("moonlink")


def checked_name(role: str, name: str) -> str:
    if not isinstance(name, str) or not name or NOT_IN_A_NAME.search(name):
        raise ValueError(f"{role} is made of A-Z, a-z, 0-9, '-' and '_', and {name!r} is not")
    return name


def checked_prefix(prefix: str) -> str:
    encode_pub(prefix, b"")
    return prefix


def discovery_subject(prefix: str, kind: type[ServiceIdentity], *address: str) -> str:
    return ".".join([prefix, VERBS[kind], *address])


class ServiceDirectory:
    """Asks the running services about themselves. Making one does no I/O.

    Each call asks every service, or those with a ``name``, or the one instance with a ``name``
    and an ``id``. Nobody knows how many there are, so it gathers answers for all of ``timeout``,
    unless it asked one instance or nobody listens. If the one instance answers with an error, or
    with something unreadable, that raises `ServiceError`. Among many, such an answer is logged
    and left out, so that it cannot hide the others. Cancelling a call leaves nothing behind.
    """

    def __init__(self, nc: Client, *, prefix: str = DEFAULT_PREFIX) -> None:
        self._nc = nc
        self._prefix = checked_prefix(prefix)

    async def ping(
        self, name: str | None = None, id: str | None = None, *, timeout: float = 1.0
    ) -> list[ServiceIdentity]:
        """Return which instances are running. Safe to cancel."""
        return await self._ask(ServiceIdentity, name, id, timeout)

    async def info(
        self, name: str | None = None, id: str | None = None, *, timeout: float = 1.0
    ) -> list[ServiceInfo]:
        """Return what each instance offers. Safe to cancel."""
        return await self._ask(ServiceInfo, name, id, timeout)

    async def stats(
        self, name: str | None = None, id: str | None = None, *, timeout: float = 1.0
    ) -> list[ServiceStats]:
        """Return what each instance has done. Safe to cancel."""
        return await self._ask(ServiceStats, name, id, timeout)

    async def _ask(
        self, kind: type[ReportT], name: str | None, id: str | None, timeout: float
    ) -> list[ReportT]:
        if name is None and id is not None:
            raise ValueError("id needs the service's name too")
        address = [checked_name("a name or id", part) for part in (name, id) if part is not None]
        subject = discovery_subject(self._prefix, kind, *address)
        reports = []
        survey = self._nc.request_many(subject, timeout=timeout, max_replies=1 if id else None)
        with suppress(NoResponders):
            async with survey as replies:
                async for reply in replies:
                    try:
                        reports.append(_read_report(reply, kind))
                    except ServiceError as error:
                        if id is not None:
                            raise
                        _logger.warning("left out an answer to %r: %s", subject, error)
        return reports


def _read_report(reply: Msg, kind: type[ReportT]) -> ReportT:
    reply.raise_for_error()
    try:
        return decode_report(reply.data, kind)
    except (ValueError, TypeError, RecursionError, ExceptionGroup) as error:
        raise ServiceError(None, f"its report cannot be read: {error}", reply.data) from error
