"""Endpoints, the groups that they are declared in, and the requests that they get."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from types import EllipsisType
from typing import Literal, TypeAlias, TypeVar

from ..._common.content import Headers, HeadersLike, Payload, header_pairs
from ..._common.options import (
    MailboxLimits,
    require_choice,
    require_count,
    require_instance,
    with_defaults,
)
from ..._engine.mailbox import ROOMY_BYTES, ROOMY_MESSAGES
from ..._engine.parcel import Ticket
from ..._workers.handlers import require_async
from .._core.client import checked_metadata
from .._core.errors import error_headers
from .._core.message import Msg, sender_of
from .._wire.encoder import encode_sub
from .discovery import NOT_IN_A_NAME, EndpointInfo, EndpointStats, checked_name

# Were an overflow to end the subscription, any caller could stop a service with one burst.
_SHED_LOAD = MailboxLimits(
    max_messages=ROOMY_MESSAGES, max_bytes=ROOMY_BYTES, on_overflow="drop_oldest"
)


def require_subscribable(subject: str, queue: str | None = None) -> None:
    encode_sub(subject, 0, queue=queue)


@dataclass(slots=True)
class Exchange:
    """A request, and what its handler has done about it."""

    msg: Msg
    is_answered: bool = False
    error: str | None = None


class ServiceRequest:
    """A request, as an endpoint's handler gets it."""

    __slots__ = ("_exchange", "data", "subject")

    subject: str
    """The subject that it was sent to, with the endpoint's wildcards filled in."""
    data: bytes
    """The body."""

    def __init__(self, msg: Msg) -> None:
        self.subject = msg.subject
        self.data = msg.data
        self._exchange = Exchange(msg)

    @property
    def headers(self) -> Headers:
        """The headers, which are empty if there were none."""
        return self._exchange.msg.headers

    @property
    def reply(self) -> str | None:
        """Where the answer goes. `None` if the sender merely published, and wants none."""
        return self._exchange.msg.reply

    async def respond(self, data: Payload = b"", *, headers: HeadersLike | None = None) -> Ticket:
        """Answer, and return once that is admitted. If it is cancelled, nothing was sent."""
        ticket = await self._exchange.msg.respond(data, headers=headers)
        self._exchange.is_answered = True
        return ticket

    async def respond_error(
        self,
        code: int,
        description: str,
        data: Payload = b"",
        *,
        headers: HeadersLike | None = None,
    ) -> Ticket:
        """Answer with an error, which `Msg.raise_for_error` raises for the caller.

        It counts in the endpoint's stats. Whatever in ``description`` is not printable ASCII is
        sent as a backslash escape; with ``utf8_headers=True`` only control characters are. If it
        is cancelled, nothing was sent.
        """
        utf8 = sender_of(self._exchange.msg).utf8_headers
        fields = [*error_headers(code, description, utf8=utf8), *header_pairs(headers)]
        ticket = await self.respond(data, headers=fields)
        self._exchange.error = f"{code}:{description}"
        return ticket

    def __repr__(self) -> str:
        return f"<ServiceRequest {self.subject!r}, {len(self.data)} bytes>"


def exchange_of(request: ServiceRequest) -> Exchange:
    return request._exchange  # noqa: SLF001


ServiceHandler: TypeAlias = Callable[[ServiceRequest], Awaitable[object]]
_HandlerT = TypeVar("_HandlerT", bound=ServiceHandler)


@dataclass(slots=True)
class EndpointCounts:
    requests: int = 0
    errors: int = 0
    last_error: str = ""
    seconds: float = 0.0

    def count(self, seconds: float, error: str | None) -> None:
        self.requests += 1
        self.seconds += seconds
        if error is not None:
            self.errors += 1
            self.last_error = error


@dataclass(kw_only=True, slots=True)
class Endpoint:
    name: str
    subject: str
    handler: ServiceHandler
    queue: str | None = None
    max_concurrency: int = 1
    limits: MailboxLimits | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    own_stats: Callable[[], object] | None = None
    counts: EndpointCounts = field(default_factory=EndpointCounts)

    def info(self) -> EndpointInfo:
        return EndpointInfo(
            name=self.name,
            subject=self.subject,
            queue_group=self.queue or "",
            metadata=dict(self.metadata),
        )

    def stats(self) -> EndpointStats:
        counts = self.counts
        return EndpointStats(
            name=self.name,
            subject=self.subject,
            queue_group=self.queue or "",
            num_requests=counts.requests,
            num_errors=counts.errors,
            last_error=counts.last_error,
            processing_time=counts.seconds,
            average_processing_time=counts.seconds / (counts.requests or 1),
            data=None if self.own_stats is None else self.own_stats(),
        )


class ServiceGroup:
    """Endpoints that share a subject prefix and a queue group. Made by `Service.group`."""

    def __init__(self, add: Callable[[Endpoint], None], prefix: str, queue: str | None) -> None:
        require_subscribable(f"{prefix}*", queue)
        self._add = add
        self._prefix = prefix
        self._queue = queue

    def endpoint(
        self,
        subject: str,
        *,
        name: str | None = None,
        queue: str | EllipsisType | None = ...,
        max_concurrency: int = 16,
        limits: MailboxLimits | None = _SHED_LOAD,
        overload: Literal["drop", "reject"] = "drop",
        metadata: Mapping[str, str] | None = None,
        stats: Callable[[], object] | None = None,
    ) -> Callable[[_HandlerT], _HandlerT]:
        """Return a decorator that makes an async function the handler of a subject.

        The function takes a `ServiceRequest`, and is returned as it is. It answers with
        `ServiceRequest.respond`: to return a value instead is an error. An endpoint that is
        added while the service runs starts to listen shortly afterwards.

        Args:
            subject: A subject or a pattern. It follows the group's prefix.
            name: What discovery calls it. By default the subject, with ``_`` for each character
                that a name may not have.
            queue: Its queue group, if not the inherited one. With `None`, every instance gets
                every request.
            max_concurrency: How many handlers may run at once.
            limits: How many requests may wait for a handler, and what one more does. By default
                the oldest is dropped. Every dropped request is counted, and answered with error
                503. `None` means the client's limits.
            overload: With ``"reject"`` it is the newest request that is dropped, whatever the
                limits' ``on_overflow``.
            metadata: Shown by ``INFO``.
            stats: Returns something that JSON can hold, which ``STATS`` shows as ``data``.
        """
        queue_group = self._queue if queue is ... else queue
        require_subscribable(subject)
        require_subscribable(self._prefix + subject, queue_group)
        label = NOT_IN_A_NAME.sub("_", subject) if name is None else name
        checked_name("an endpoint's name", label)
        require_count("max_concurrency", max_concurrency)
        require_instance("limits", limits, MailboxLimits, optional=True)
        require_choice("overload", overload, "drop", "reject")
        if stats is not None and not callable(stats):
            raise ValueError(f"stats must be a function, not {stats!r}")
        if limits is not None:
            limits = with_defaults(limits, _SHED_LOAD)
        if overload == "reject":
            limits = replace(limits or MailboxLimits(), on_overflow="drop_newest")
        fixed_metadata = checked_metadata(metadata)

        def register(handler: _HandlerT) -> _HandlerT:
            require_async("an endpoint's handler", handler)
            self._add(
                Endpoint(
                    name=label,
                    subject=self._prefix + subject,
                    handler=handler,
                    queue=queue_group,
                    max_concurrency=max_concurrency,
                    limits=limits,
                    metadata=fixed_metadata,
                    own_stats=stats,
                )
            )
            return handler

        return register

    def group(self, prefix: str, *, queue: str | EllipsisType | None = ...) -> ServiceGroup:
        """Return a group whose subjects begin with ``prefix``, after this one's own prefix.

        ``prefix`` may be empty, for a group that only sets ``queue``.
        """
        joined = f"{self._prefix}{prefix}." if prefix else self._prefix
        return ServiceGroup(self._add, joined, self._queue if queue is ... else queue)
