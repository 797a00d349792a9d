"""Covering a whole client."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from opentelemetry import metrics
from opentelemetry.metrics import MeterProvider
from opentelemetry.trace import TracerProvider

from .._engine.client import BaseClient, connection_of
from .._engine.connection import Connection
from ._consumer import handling, handling_batch, storing
from ._metrics import metrics_of
from ._producer import traced
from ._protocols import Describer, Sinks, describer_of

if TYPE_CHECKING:
    from .. import nats, stomp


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
