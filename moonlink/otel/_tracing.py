"""Making spans for the messages that a client sends, and for those that a program handles."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AbstractContextManager, AsyncExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import trio
from opentelemetry import context, metrics, trace
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import Span, SpanKind, TracerProvider

from .._common.blocks import async_block
from .._common.content import Headers
from .._common.errors import MessageTooLarge, MoonlinkError, Outcome
from .._engine.client import BaseClient, connection_of
from .._engine.connection import Connection
from .._engine.parcel import Ticket
from .._engine.reports import Reports
from ._metrics import Metrics, metrics_of
from ._spans import FAILURE, Facts, extract, fields_for, open_span

if TYPE_CHECKING:
    from .. import nats, stomp

# Finding the protocol of an object, without importing one that the program does not use.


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


# The span of an outbound message, which lasts exactly as long as the call that sends it.


_OUTCOME = "moonlink.outcome"

_signature = cache(inspect.signature)


@dataclass(slots=True)
class _Call:
    """One call of a sending method, to be made with the trace headers or, failing that, without."""

    span: Span
    with_context: Callable[[], Any]
    without_context: Callable[[], Any]

    @contextmanager
    def unless_too_large(self) -> Iterator[None]:
        """Fall through if the trace headers may be all that keeps the message from being sent."""
        try:
            yield
        except MessageTooLarge as error:
            if error.outcome is not Outcome.NOT_SENT:
                raise
            self.span.set_attribute("moonlink.context_dropped", True)

    def returned(self, result: object) -> object:
        if isinstance(result, Ticket):
            outcome = result.outcome
        elif result is None or isinstance(result, trio.abc.ReceiveChannel):
            outcome = Outcome.PENDING  # It is part of a batch, or its replies are yet to come.
        else:
            outcome = Outcome.CONFIRMED  # This is the answer.
        self.span.set_attribute(_OUTCOME, outcome.name.lower())
        return result


def traced(
    function: Callable[..., Any],
    owner: object,
    describe: Callable[[object, Mapping[str, object], Headers], Facts],
    sinks: Sinks,
) -> Callable[..., Any]:
    """Wrap a method that sends, so that each call makes a span and carries it in headers."""

    @contextmanager
    def begin(args: tuple[object, ...], kwargs: dict[str, object]) -> Iterator[_Call]:
        arguments = _signature(function).bind(owner, *args, **kwargs).arguments
        del arguments["self"]
        arguments |= arguments.pop("options", {})
        # Headers and payloads may be iterators, and are needed more than once.
        given = Headers(() if arguments.get("headers") is None else arguments["headers"])
        if isinstance(arguments.get("payloads"), Iterator):
            arguments["payloads"] = list(arguments["payloads"])
        facts = describe(owner, arguments, given)
        if isinstance(payloads := arguments.get("payloads"), list | tuple):
            facts.more["messaging.batch.message_count"] = len(payloads)
        # A message that is forwarded with its headers keeps the span that created it.
        creator = trace.get_current_span(extract(given)[0]).get_span_context()
        operation = _operation(function.__name__)
        # A dead letter, or the answer to a handler that has raised, is sent outside any span.
        parent = None
        if not trace.get_current_span().get_span_context().is_valid:
            parent = extract(given if creator.is_valid else getattr(owner, "headers", given))[0]
        with (
            open_span(
                facts,
                operation=operation,
                operation_type="send",
                kind=SpanKind.CLIENT if creator.is_valid else SpanKind.PRODUCER,
                parent=parent,
                links=[creator],
                template=None,
                tracer_provider=sinks.tracer_provider,
            ) as span,
            sinks.metrics.sending(facts, operation) if sinks.metrics else nullcontext(),
        ):
            fields = given.items() + ([] if creator.is_valid else fields_for(span, given))
            try:
                yield _Call(
                    span,
                    partial(function, owner, **arguments | {"headers": fields or None}),
                    partial(function, owner, **arguments | {"headers": given or None}),
                )
            except MoonlinkError as error:
                if error.outcome is not None:
                    span.set_attribute(_OUTCOME, error.outcome.name.lower())
                raise

    def call_now(*args: object, **kwargs: object) -> object:
        with begin(args, kwargs) as call:
            with call.unless_too_large():
                return call.returned(call.with_context())
            return call.returned(call.without_context())

    async def call_and_wait(*args: object, **kwargs: object) -> object:
        with begin(args, kwargs) as call:
            with call.unless_too_large():
                return call.returned(await call.with_context())
            return call.returned(await call.without_context())

    @async_block
    async def call_and_enter(*args: object, **kwargs: object) -> AsyncIterator[object]:
        async def enter() -> object:
            with begin(args, kwargs) as call:
                with call.unless_too_large():
                    return call.returned(await stack.enter_async_context(call.with_context()))
                return call.returned(await stack.enter_async_context(call.without_context()))

        async with AsyncExitStack() as stack:
            yield await enter()

    if inspect.iscoroutinefunction(function):
        return call_and_wait
    return call_and_enter if inspect.isasyncgenfunction(inspect.unwrap(function)) else call_now


def _operation(method_name: str) -> str:
    """Variants such as ``publish_nowait`` differ in how they wait, which a span need not say."""
    return next((verb for verb in ("publish", "request", "respond") if verb in method_name), "send")


# The span of a received message.


_handled: ContextVar[tuple[object, Span | None]] = ContextVar("moonlink.otel.handled")
"""The message of the instrumented handler that is running, and its span."""


@contextmanager
def process(
    message: nats.Msg | nats.JetStreamMsg | nats.StoredMsg | nats.ServiceRequest | stomp.Message,
    *,
    template: str | None = None,
    tracer_provider: TracerProvider | None = None,
) -> Iterator[Span]:
    """Cover the handling of a message with a consumer span: ``with otel.process(msg):``.

    The span and the message's baggage are current in this task for the length of the block. The
    span links to the sender's, and is also its child unless another span is current already. An
    exception or a cancellation marks it as failed, and passes on unchanged.

    Args:
        message: A received message of either protocol.
        template: Stands for the destination in the span's name, such as ``"orders.*"``.
        tracer_provider: Where spans go, if not to the global provider.
    """
    describer = describer_of(message)
    if describer is None or describer.inbound(message) is None:
        raise TypeError(f"process takes a received message, not {type(message).__name__}")
    handled, span = _handled.get((None, None))
    if handled is message and span is not None:
        if template is not None:
            span.update_name(f"process {template}")
            span.set_attribute("messaging.destination.template", template)
        yield span
        return
    with handling(message, template, sinks_of(describer, message, tracer_provider)) as span:
        yield span


@contextmanager
def handling(
    message: Any, template: str | None, sinks: Sinks, *, is_handler: bool = False
) -> Iterator[Span]:
    describer = describer_of(message)
    facts = None if describer is None else describer.inbound(message)
    assert facts is not None
    parent, facts.more[FAILURE] = extract(message.headers)
    sender = trace.get_current_span(parent).get_span_context()
    # A handler has inherited the span that its worker was started in, which is not its cause.
    if not is_handler and (ambient := trace.get_current_span()).get_span_context().is_valid:
        parent = trace.set_span_in_context(ambient, parent)
    with (
        open_span(
            facts,
            operation="process",
            operation_type="process",
            kind=SpanKind.CONSUMER,
            parent=parent,
            links=[sender],
            template=template,
            tracer_provider=sinks.tracer_provider,
        ) as span,
        sinks.metrics.processing(facts, template) if sinks.metrics else nullcontext(),
    ):
        token = context.attach(trace.set_span_in_context(span, parent))
        outer = _handled.set((message, span) if is_handler else _handled.get((None, None)))
        try:
            yield span
        finally:
            _handled.reset(outer)
            context.detach(token)


@contextmanager
def handling_batch(messages: list[Any], sinks: Sinks) -> Iterator[Span]:
    """A batch has many causes, so its span begins a trace and links to each sender's."""
    describer = describer_of(messages[0])
    found = [] if describer is None else [describer.inbound(each) for each in messages]
    facts = found[0]
    assert facts is not None
    if any(each is None or each.destination != facts.destination for each in found):
        facts.destination = None
    facts.more = {
        name: value
        for name, value in facts.more.items()
        if all(each and each.more.get(name) == value for each in found)
    } | {"messaging.batch.message_count": len(messages)}
    senders = [trace.get_current_span(extract(each.headers)[0]) for each in messages]
    with (
        open_span(
            facts,
            operation="process",
            operation_type="process",
            kind=SpanKind.CONSUMER,
            parent=context.Context(),
            links=[sender.get_span_context() for sender in senders],
            template=None,
            tracer_provider=sinks.tracer_provider,
        ) as span,
        sinks.metrics.processing(facts, None) if sinks.metrics else nullcontext(),
    ):
        token = context.attach(trace.set_span_in_context(span))
        try:
            yield span
        finally:
            context.detach(token)


def storing(message: Any, sinks: Sinks) -> AbstractContextManager[Span]:
    """A dead letter keeps its job's trace context, so this is a client span in the same trace."""
    describer = describer_of(message)
    facts = None if describer is None else describer.inbound(message)
    assert facts is not None
    return open_span(
        facts,
        operation="dead_letter",
        operation_type="settle",
        kind=SpanKind.CLIENT,
        parent=extract(message.headers)[0],
        links=[],
        template=None,
        tracer_provider=sinks.tracer_provider,
    )


# Covering a whole client.


@dataclass(frozen=True, slots=True, kw_only=True)
class _Telemetry(Sinks):
    describer: Describer
    connection: Connection[Any]

    def sending(self, function: Callable[..., Any], owner: object) -> Callable[..., Any]:
        return traced(function, owner, partial(self.describer.outbound, self.connection), self)

    def handling(self, message: Any) -> AbstractContextManager[object]:
        if isinstance(message, list):
            return handling_batch(message, self)
        return handling(message, None, self, is_handler=True)

    def storing(self, message: Any) -> AbstractContextManager[object]:
        return storing(message, self)


def instrument(
    client: nats.Client | stomp.Client,
    *,
    tracer_provider: TracerProvider | None = None,
    meter_provider: MeterProvider | None = None,
) -> None:
    """Trace and measure all that a client sends from now on, and the handlers that it feeds.

    That includes JetStream publishes, replies and transactions, and both workers and services.
    `process` in such a handler makes no second span. Calling this again replaces the providers.

    A sending span ends with its call, and ``moonlink.outcome`` says how far the message had got by
    then: a call that raises has its error's outcome, and a cancelled one has none. If the given
    headers hold a trace context already, it is a client span linked to that.

    The global propagator writes the headers, and any that is not printable ASCII is left out. They
    count against the send budget, and against the broker's own limits, such as ``max_msg_size``.

    A span has these attributes, where they apply:

    - ``messaging.operation.name``: the first word of its name. ``.type`` is ``send`` or
      ``process``.
    - ``messaging.destination.name``, ``.template`` and ``.temporary``. The last is true for NATS
      responses, ``_INBOX.`` subjects and temporary queues. A store's template names its bucket.
    - ``messaging.message.id``: JetStream's ``msg_id``, or a received STOMP ``message-id``.
    - ``messaging.message.conversation_id``: STOMP's ``correlation-id``.
    - ``messaging.batch.message_count``: the size of a ``publish_many`` or of a worker's batch.
    - ``messaging.consumer.group.name``: the JetStream consumer.
    - ``server.address`` and ``server.port``, if there was a link when it began.
    - ``moonlink.postponed_for``: the seconds of a handler's `Later`, which is no error.
    - ``moonlink.in_transaction``: true for a transaction's send.

    In the metrics, ``moonlink.client`` numbers the clients of a process, and ``moonlink.state``
    names the state that ``moonlink.link.state`` is about.

    Args:
        client: A NATS or STOMP client.
        tracer_provider: Where spans go, if not to the global provider.
        meter_provider: The same for metrics.
    """
    describer = describer_of(client)
    if describer is None or not isinstance(client, BaseClient):
        raise TypeError(f"instrument takes a NATS or STOMP client, not {type(client).__name__}")
    meters = metrics_of(meter_provider or metrics.get_meter_provider())
    connection = connection_of(client)
    meters.watch(client, describer.system_of(connection))
    connection.reports.telemetry = _Telemetry(
        tracer_provider, meters, describer=describer, connection=connection
    )
