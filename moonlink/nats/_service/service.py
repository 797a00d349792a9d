"""A service: its identity, its endpoints, and its answers to discovery."""

import functools
import logging
import re
import secrets
from collections.abc import Callable, Mapping
from datetime import UTC, datetime

import trio

from ..._common.options import MailboxLimits, require_instance
from ..._workers.handlers import EarlyStop
from .._core.checks import checked_metadata, require_client
from .._core.client import Client
from .discovery import DEFAULT_PREFIX, checked_prefix, discovery_subject
from .endpoints import (
    Endpoint,
    ServiceGroup,
    ServiceRequest,
    Tally,
    checked_name,
)
from .reports import ServiceIdentity, ServiceInfo, ServiceStats, encode_report
from .serving import Serving

_logger = logging.getLogger("moonlink")

# https://semver.org/#backusnaur-form-grammar-for-valid-semver-versions
_NUMBER = "(?:0|[1-9][0-9]*)"
_PRERELEASE = f"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_BUILD = "[0-9A-Za-z-]+"
_SEMVER = re.compile(
    rf"{_NUMBER}\.{_NUMBER}\.{_NUMBER}"
    rf"(?:-{_PRERELEASE}(?:\.{_PRERELEASE})*)?(?:\+{_BUILD}(?:\.{_BUILD})*)?"
)

# However eagerly it is monitored, that must not stop a service.
_DISCOVERY_LIMITS = MailboxLimits(max_messages=1024, max_bytes=2**20, on_overflow="drop_oldest")


def _log_traceback(request: ServiceRequest, error: Exception) -> None:
    _logger.error("the handler of a request to %r failed", request.subject, exc_info=error)


class Service(ServiceGroup):
    """Request handlers that the NATS tools and clients can discover and monitor.

    Making one does no I/O. Declare its endpoints with `endpoint`, then run `serve`.

    Args:
        name: Shared by all instances. It is made of ``A-Z``, ``a-z``, ``0-9``, ``-`` and ``_``.
        version: A semantic version, such as ``1.0.0``.
        description: Shown by ``INFO``.
        metadata: Shown in every answer to discovery.
        queue: The endpoints' queue group, which shares requests among the instances. With
            `None`, every instance gets every request.
        on_error: A plain or async function that is given the request and the exception when a
            handler raises, after the caller has been answered with error 500. By default the
            traceback is logged. If it raises, the service stops and `serve` raises that.
        discovery_prefix: Where it answers ``PING``, ``INFO`` and ``STATS``.
    """

    def __init__(
        self,
        name: str,
        *,
        version: str,
        description: str = "",
        metadata: Mapping[str, str] | None = None,
        queue: str | None = "q",
        on_error: Callable[[ServiceRequest, Exception], object] = _log_traceback,
        discovery_prefix: str = DEFAULT_PREFIX,
    ) -> None:
        super().__init__(self._add_endpoint, "", queue)
        if not isinstance(version, str) or not _SEMVER.fullmatch(version):
            raise ValueError(f"version must be a semantic version such as '1.0.0', not {version!r}")
        if not callable(on_error):
            raise ValueError(f"on_error must be a function, not {on_error!r}")
        require_instance("description", description, str)
        self._name = checked_name("a service's name", name)
        self._id = secrets.token_hex(11)
        self._version = version
        self._description = description
        self._metadata = checked_metadata(metadata)
        self._on_error = on_error
        self._discovery_prefix = checked_prefix(discovery_prefix)
        self._endpoints: list[Endpoint] = []
        self._started = datetime.now(UTC)
        self._serving: Serving | None = None
        self._early_stop = EarlyStop()

    @property
    def name(self) -> str:
        """The name that all instances share."""
        return self._name

    @property
    def id(self) -> str:
        """What tells this instance from the others."""
        return self._id

    async def serve(
        self, nc: Client, *, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        """Answer requests until `stop` is called, or the client drains or closes.

        Handlers run in tasks under this call. With ``nursery.start``, that returns once the
        server has every subscription. Serving carries on across reconnects.

        If a subscription is refused, is lost for good, or overflows with ``on_overflow="close"``,
        the service stops as with `stop`, and this then raises that error. Cancelling it cancels
        the running handlers and leaves waiting requests unanswered.

        Each handler has a fresh copy of this call's context. If the client closes or loses its link
        for good, the requests already received are handled, but cannot be answered.
        """
        require_client(nc)
        nc._home.require()
        if self._serving is not None:
            raise RuntimeError(f"{self!r} is being served already")
        serving = self._serving = Serving(nc, self._on_error)
        if self._early_stop.take():
            serving.stop()
        self.reset_stats()
        try:
            await serving.run(self._all_endpoints, task_status)
        finally:
            self._serving = None
            serving.finished.set()

    async def stop(self) -> None:
        """Take no more requests, and wait until those already received have been handled.

        Called from a handler it does not wait. Cancelling it stops only the waiting.

        It cannot come too early: it also stops a `serve` that has just been given to
        ``start_soon``, and if the service has never been served, the first `serve` returns at once.

        To bound the wait, put a deadline round it and then cancel `serve`.
        """
        if self._serving is None:
            await self._early_stop.note()
        serving = self._serving
        if serving is not None:
            serving.stop()
        if serving is None or serving.is_callers():
            await trio.lowlevel.checkpoint()
        else:
            await serving.finished.wait()

    def info(self) -> ServiceInfo:
        """Return what this instance answers to ``INFO``."""
        return ServiceInfo(
            name=self._name,
            id=self._id,
            version=self._version,
            metadata=dict(self._metadata),
            description=self._description,
            endpoints=[endpoint.info() for endpoint in self._endpoints],
        )

    def stats(self) -> ServiceStats:
        """Return what this instance answers to ``STATS``."""
        return ServiceStats(
            name=self._name,
            id=self._id,
            version=self._version,
            metadata=dict(self._metadata),
            started=self._started,
            endpoints=[endpoint.stats() for endpoint in self._endpoints],
        )

    def reset_stats(self) -> None:
        """Count from zero, and from now. Each call of `serve` begins with this."""
        self._started = datetime.now(UTC)
        for endpoint in self._endpoints:
            endpoint.tally = Tally()

    def _identity(self) -> ServiceIdentity:
        return ServiceIdentity(
            name=self._name, id=self._id, version=self._version, metadata=self._metadata
        )

    def _add_endpoint(self, endpoint: Endpoint) -> None:
        if self._serving is not None:
            self._serving.require_home()
            self._serving.add(endpoint)
        self._endpoints.append(endpoint)

    def _all_endpoints(self) -> list[Endpoint]:
        """The user's come first, so that whoever discovers the service can also call it."""
        reports = {
            ServiceIdentity: self._identity,
            ServiceInfo: self.info,
            ServiceStats: self.stats,
        }
        return self._endpoints + [
            Endpoint(
                name="discovery",
                subject=discovery_subject(self._discovery_prefix, kind, *address),
                handler=functools.partial(_answer_discovery, report),
                limits=_DISCOVERY_LIMITS,
            )
            for kind, report in reports.items()
            for address in [(), (self._name,), (self._name, self._id)]
        ]

    def __repr__(self) -> str:
        return f"<Service {self._name!r} {self._version} {self._id}>"


async def _answer_discovery(report: Callable[[], ServiceIdentity], request: ServiceRequest) -> None:
    if request.reply is not None:
        await request.respond(encode_report(report()))
