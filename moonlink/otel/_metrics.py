"""OpenTelemetry's messaging metrics, and gauges of the instrumented clients."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from time import perf_counter
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

from opentelemetry.metrics import CallbackOptions, Counter, Histogram, MeterProvider, Observation

from .._common.events import State
from .._engine.client import BaseClient, connection_of
from ._spans import SCHEMA, Facts, error_type

_Attributes: TypeAlias = dict[str, str | int]
_Client: TypeAlias = BaseClient[Any]

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10)
"""The conventions advise these. The SDK's own are for milliseconds, and begin with 0 and 5."""

_OBSERVED: dict[str, tuple[str, bool, Callable[[_Client], int]]] = {
    # The unit, whether it only ever rises, and how it is read.
    "moonlink.messages.dropped": ("{message}", True, lambda c: c.statistics().messages_dropped),
    "moonlink.reconnects": ("{link}", True, lambda c: c.statistics().reconnects),
    "moonlink.budget.messages": ("{message}", False, lambda c: c.statistics().pending_sends),
    "moonlink.budget.bytes": ("By", False, lambda c: c.statistics().pending_send_bytes),
    "moonlink.mailbox.messages": ("{message}", False, lambda c: connection_of(c).tracker.backlog()),
}

_numbers = itertools.count(1)
_by_provider: "WeakKeyDictionary[MeterProvider, Metrics]" = WeakKeyDictionary()


def metrics_of(provider: MeterProvider) -> "Metrics":
    """A provider takes each instrument's callback only once, so its clients share them."""
    if provider not in _by_provider:
        _by_provider[provider] = Metrics(provider)
    return _by_provider[provider]


class Metrics:
    def __init__(self, provider: MeterProvider) -> None:
        meter = provider.get_meter("moonlink", schema_url=SCHEMA)
        self._clients: WeakKeyDictionary[_Client, _Attributes] = WeakKeyDictionary()
        self._sent = meter.create_counter("messaging.client.sent.messages", "{message}")
        self._sending, self._processing = (
            meter.create_histogram(name, "s", explicit_bucket_boundaries_advisory=_BUCKETS)
            for name in ("messaging.client.operation.duration", "messaging.process.duration")
        )
        meter.create_observable_counter(
            "messaging.client.consumed.messages", [self._observe_consumed], "{message}"
        )
        meter.create_observable_gauge("moonlink.link.state", [self._observe_states])
        for name, (unit, rises, read) in _OBSERVED.items():
            if rises:
                meter.create_observable_counter(name, [partial(self._observe, read)], unit)
            else:
                meter.create_observable_gauge(name, [partial(self._observe, read)], unit)

    def watch(self, client: _Client, system: str) -> None:
        self._clients.setdefault(
            client, {"messaging.system": system, "moonlink.client": next(_numbers)}
        )

    def sending(self, facts: Facts, operation: str) -> AbstractContextManager[None]:
        return _measured(self._sending, self._sent, facts, operation, "send", None)

    def processing(self, facts: Facts, template: str | None) -> AbstractContextManager[None]:
        return _measured(self._processing, None, facts, "process", "process", template)

    # The SDK calls these in a thread of its own.

    def _observe(self, read: Callable[[_Client], int], _: CallbackOptions) -> list[Observation]:
        return [Observation(read(client), names) for client, names in self._watched()]

    def _observe_consumed(self, _: CallbackOptions) -> list[Observation]:
        operation = {"messaging.operation.name": "receive", "messaging.operation.type": "receive"}
        return [
            Observation(connection_of(client).reports.messages_consumed, names | operation)
            for client, names in self._watched()
        ]

    def _observe_states(self, _: CallbackOptions) -> list[Observation]:
        return [
            Observation(int(client.state is state), names | {"moonlink.state": state.value})
            for client, names in self._watched()
            for state in State
        ]

    def _watched(self) -> list[tuple[_Client, _Attributes]]:
        clients = [reference() for reference in self._clients.keyrefs()]
        return [(client, self._clients[client]) for client in clients if client is not None]


@contextmanager
def _measured(
    duration: Histogram,
    counter: Counter | None,
    facts: Facts,
    operation: str,
    operation_type: str,
    template: str | None,
) -> Iterator[None]:
    # Not the destination's name: subjects hold ids, and each would be a series for ever.
    optional = {
        "messaging.destination.template": template or facts.template,
        "messaging.consumer.group.name": facts.more.get("messaging.consumer.group.name"),
        "server.address": None if facts.server is None else facts.server.host,
        "server.port": None if facts.server is None else facts.server.port,
    }
    attributes: _Attributes = {
        "messaging.system": facts.system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation_type,
        **{name: value for name, value in optional.items() if value is not None},
    }
    began = perf_counter()
    try:
        yield
    except BaseException as error:
        attributes["error.type"] = error_type(error)
        raise
    finally:
        duration.record(perf_counter() - began, attributes)
        if counter is not None:
            counter.add(int(facts.more.get("messaging.batch.message_count") or 1), attributes)
