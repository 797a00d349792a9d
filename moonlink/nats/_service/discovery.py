"""Finding running services, whichever client they are written with."""

import logging
from contextlib import suppress

from ..._common.errors import NoResponders
from .._core.client import Client
from .._core.errors import ServiceError
from .._core.message import Msg
from .._wire.encoder import encode_pub
from .endpoints import checked_name
from .reports import VERBS, ReportT, ServiceIdentity, ServiceInfo, ServiceStats, decode_report

DEFAULT_PREFIX = "$SRV"

_logger = logging.getLogger("moonlink")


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
