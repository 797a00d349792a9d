"""The span of an outbound message, which lasts exactly as long as the call that sends it."""

import functools
import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import trio
from opentelemetry import trace
from opentelemetry.trace import Span, SpanKind

from .._common.blocks import async_block
from .._common.content import Headers
from .._common.errors import MessageTooLarge, MoonlinkError, Outcome
from .._engine.parcel import Ticket
from ._protocols import Sinks
from ._spans import Facts, extract, fields_for, open_span

_OUTCOME = "moonlink.outcome"

_signature = functools.cache(inspect.signature)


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
                    functools.partial(function, owner, **arguments | {"headers": fields or None}),
                    functools.partial(function, owner, **arguments | {"headers": given or None}),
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
