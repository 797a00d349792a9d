"""A service: its identity, its endpoints, and its answers to discovery."""

import contextvars
import functools
import logging
import re
import secrets
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AsyncExitStack, suppress
from datetime import UTC, datetime
from functools import partial
from typing import TypeAlias

import trio

from ..._common.errors import Disconnected, MoonlinkError, Reject, SubscriptionClosed
from ..._common.events import State
from ..._common.options import MailboxLimits, require_instance
from ..._engine.client import connection_of
from ..._engine.drain import Drainable, Work, enclosing_work
from ..._engine.handler import RunningHandler, running_handler
from ..._engine.subscription import registration_of
from ..._workers.handlers import EarlyStop, HandlerPool, rejection, run_handler, tell
from .._core.client import Client, checked_metadata, require_client
from .._core.errors import error_headers
from .._core.message import Msg, sender_of
from .._core.sender import Sender
from .._core.subscription import Subscription
from .._wire.encoder import answer_head, header_block
from .discovery import (
    DEFAULT_PREFIX,
    ServiceIdentity,
    ServiceInfo,
    ServiceStats,
    checked_name,
    checked_prefix,
    discovery_subject,
    encode_report,
)
from .endpoints import (
    Endpoint,
    EndpointCounts,
    ServiceGroup,
    ServiceRequest,
    exchange_of,
)

# One call of `Service.serve`: a listener for each endpoint, and a pool for its requests.
#
# Whatever ends one listener drains them all, so no accepted request is dropped on the way out.
# Only a cancellation cuts handlers short.


ErrorHook: TypeAlias = Callable[[ServiceRequest, Exception], object]

_INTERNAL_ERROR = 500, "internal error"
_OVERLOADED = 503, "overloaded"
_BAD_REQUEST = 400
_MAX_REFUSALS_OWED = 2**16


class Serving:
    def __init__(self, nc: Client, on_error: ErrorHook) -> None:
        self.finished = trio.Event()
        self._nc = nc
        self._connection = connection_of(nc)
        self._on_error = on_error
        self._nursery: trio.Nursery | None = None
        self._work: Work | None = None
        self._sources: list[Drainable] = []
        self._refusals_owed: deque[str] = deque()  # The reply subjects of dropped requests.
        self._entries: set[trio.CancelScope] = set()
        self._stopping = False
        self._failure: Exception | None = None

    async def run(
        self,
        endpoints: Callable[[], list[Endpoint]],
        task_status: trio.TaskStatus[None],
    ) -> None:
        self._connection.lifecycle.raise_if_ending()
        with self._connection.tracker.serving("a service") as self._work:
            self._context = contextvars.copy_context()
            async with trio.open_nursery() as self._nursery:
                for endpoint in endpoints():
                    if not self._stopping:
                        await self._nursery.start(self._listen, endpoint)
                if self._failure is None:
                    task_status.started()
        if self._failure is not None:
            raise self._failure

    def require_own_thread(self) -> None:
        self._connection.thread_guard.require()

    def add(self, endpoint: Endpoint) -> None:
        if self._nursery is not None and not self._stopping:
            self._context.run(partial(self._nursery.start_soon, self._listen, endpoint))

    def stop(self, failure: Exception | None = None) -> None:
        self.require_own_thread()
        self._failure = self._failure or failure
        self._stopping = True
        while self._sources:
            self._sources.pop().stop()
        if self._nc.state is State.RECONNECTING:  # no server has them, so no request is cut off
            for entry in self._entries:
                entry.cancel()

    def is_callers(self) -> bool:
        return self._work in enclosing_work()

    async def _enter(
        self, stack: AsyncExitStack, subscribe: Callable[[], Subscription]
    ) -> Subscription | None:
        """Subscribe, on a later link if need be, unless `stop` comes before there is one."""
        with trio.CancelScope() as entry:
            self._entries.add(entry)
            try:
                while not self._stopping:
                    try:
                        return await stack.enter_async_context(subscribe())
                    except Disconnected:
                        if self._nc.state is State.CLOSED:
                            raise
                    if not self._stopping:
                        await self._nc.wait_state(State.CONNECTED)
            finally:
                self._entries.remove(entry)
        return None

    async def _listen(
        self, endpoint: Endpoint, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED
    ) -> None:
        def subscribe() -> Subscription:
            requests = self._nc.subscribe(
                endpoint.subject, queue=endpoint.queue, limits=endpoint.limits
            )
            registration_of(requests).mailbox.on_drop(partial(self._turn_away, endpoint))
            return requests

        try:
            async with AsyncExitStack() as stack:
                if (requests := await self._enter(stack, subscribe)) is None:
                    raise SubscriptionClosed
                self._sources.append(source := registration_of(requests))
                if self._stopping:
                    self.stop()
                task_status.started()
                task_status = trio.TASK_STATUS_IGNORED
                assert self._nursery is not None
                await HandlerPool(
                    requests,
                    source,
                    partial(self._handle, endpoint),
                    size=endpoint.max_concurrency,
                    name=endpoint.handler,
                    on_end=self.stop,
                ).run(self._nursery)
        except MoonlinkError as error:
            self.stop(None if isinstance(error, SubscriptionClosed) else error)
            task_status.started()  # `run` raises a refusal itself, so that it comes out bare
        finally:
            self._stopping = True

    async def _handle(self, endpoint: Endpoint, message: Msg) -> None:
        request = ServiceRequest(message)
        exchange = exchange_of(request)
        began = trio.current_time()
        try:
            reports = self._connection.reports
            token = running_handler.set(handler := RunningHandler((request,)))
            try:
                result = await run_handler(endpoint.handler, request, reports)
            finally:
                running_handler.reset(token)
                handler.messages = ()
            if result is not None and not exchange.is_answered and request.reply is not None:
                raise TypeError(
                    f"the handler returned {type(result).__name__} and did not answer: "
                    "use 'await request.respond(...)'"
                )
        except Exception as error:
            if isinstance(refusal := rejection(error), Reject):
                answer = refusal.code or _BAD_REQUEST, refusal.reason
                endpoint.counts.count(trio.current_time() - began, "{}:{}".format(*answer))
                await _answer_with_error(request, *answer)
                return
            # Anybody may ask for the stats, so the error's text stays out of them too.
            endpoint.counts.count(trio.current_time() - began, "{}:{}".format(*_INTERNAL_ERROR))
            await self._report(request, error)
        else:
            endpoint.counts.count(trio.current_time() - began, exchange.error)

    def _turn_away(self, endpoint: Endpoint, message: Msg) -> None:
        # The reader calls this and cannot wait, but under overload the send budget is often full.
        endpoint.counts.count(0.0, "{}:{}".format(*_OVERLOADED))
        owed = self._refusals_owed
        if message.reply is not None and len(owed) < _MAX_REFUSALS_OWED:
            if not owed:
                assert self._nursery is not None
                self._nursery.start_soon(self._send_refusals, sender_of(message))
            owed.append(message.reply)

    async def _send_refusals(self, sender: Sender) -> None:
        block, owed = header_block(error_headers(*_OVERLOADED)), self._refusals_owed
        while owed:
            with suppress(ValueError, MoonlinkError):  # Its reply subject is bad, or the link gone.
                await sender.send(answer_head(owed[0]), block, b"", tracked=False)
            owed.popleft()

    async def _report(self, request: ServiceRequest, error: Exception) -> None:
        try:
            await _answer_with_error(request, *_INTERNAL_ERROR)
        finally:
            if (failure := await tell(self._on_error, request, error)) is not None:
                self.stop(failure)


async def _answer_with_error(request: ServiceRequest, code: int, description: str) -> None:
    if not exchange_of(request).is_answered:
        with suppress(ValueError, MoonlinkError):  # There may be no reply subject, or no link.
            await request.respond_error(code, description)


# The service itself.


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
        connection_of(nc).thread_guard.require()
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
            endpoint.counts = EndpointCounts()

    def _identity(self) -> ServiceIdentity:
        return ServiceIdentity(
            name=self._name, id=self._id, version=self._version, metadata=self._metadata
        )

    def _add_endpoint(self, endpoint: Endpoint) -> None:
        if self._serving is not None:
            self._serving.require_own_thread()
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
