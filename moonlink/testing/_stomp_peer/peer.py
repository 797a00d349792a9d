"""A STOMP broker inside the test's own process."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Literal

import trio

from moonlink._common.options import require_choice
from moonlink.testing._peer import DEFAULT_BUFFER_SIZE, Connection, Peer
from moonlink.testing._stomp_peer.activemq import ActiveMq
from moonlink.testing._stomp_peer.artemis import Artemis
from moonlink.testing._stomp_peer.plain import Plain
from moonlink.testing._stomp_peer.rabbitmq import RabbitMq
from moonlink.testing._stomp_peer.session import Broker

_BROKERS: dict[str, Callable[[], Broker]] = {
    "activemq": ActiveMq,
    "rabbitmq": RabbitMq,
    "artemis": Artemis,
}


class StompPeer(Peer):
    """An in-process STOMP broker. See `stomp_peer`."""

    _scheme = "stomp"

    def __init__(
        self, *, dialect: str | None = None, buffer_size: int = DEFAULT_BUFFER_SIZE
    ) -> None:
        if dialect is not None:
            require_choice("dialect", dialect, *_BROKERS)
        super().__init__(buffer_size=buffer_size)
        self._broker = Plain() if dialect is None else _BROKERS[dialect]()

    def restart(self) -> None:
        """Crash and come back at once: `cut`, and forget all that a broker has only in memory.

        Persistent messages in durable queues and durable subscriptions are kept, and those that
        were not acknowledged are delivered again. For some time down, call `refuse` first and
        `resume` later.
        """
        self.cut()
        self._broker.restart()

    @asynccontextmanager
    async def _running_broker(self, *, has_timers: bool) -> AsyncIterator[None]:
        async with self._running():
            if has_timers:
                self._nursery.start_soon(self._broker.timers.run)
            try:
                yield
            finally:
                self._broker.timers.stop()

    async def _serve(self, connection: Connection) -> None:
        async with trio.open_nursery() as nursery:
            await self._broker.session(connection).run(nursery)
            nursery.cancel_scope.cancel()


@asynccontextmanager
async def stomp_peer(
    *,
    dialect: Literal["activemq", "rabbitmq", "artemis"] | None = None,
    buffer_size: int = DEFAULT_BUFFER_SIZE,
) -> AsyncIterator[StompPeer]:
    """Run a STOMP 1.2 and 1.1 broker in this process, for the length of the block.

    Connect to ``peer.url``, or pass ``dial=peer.dial`` to use no socket and run under
    `trio.testing.MockClock`.

    It has ``/queue/``, ``/topic/`` and ``/temp-queue/`` destinations, all three ack modes,
    prefetch, redelivery, receipts, transactions and heart-beats. It lets any login in, never drops
    a silent client, and keeps nothing after the block. Selectors, wildcards, durable subscriptions
    and other kinds of destination get an ERROR that says so. Like RabbitMQ it requeues on a NACK,
    and like ActiveMQ it refuses a reply to a requester that has gone.

    Leaving the block, also by cancellation, drops every connection.

    Args:
        dialect: Do all that as this broker does, and add its dead letters, durable subscriptions,
            selectors, exclusive consumers, kinds of queue and priorities. Expiry, delays and
            RabbitMQ's consumer timeout of 30 minutes go by trio's clock. A feature of the broker
            that is not modelled gets an ERROR that says so.
        buffer_size: How many bytes a dialled connection holds before its writer blocks.
    """
    peer = StompPeer(dialect=dialect, buffer_size=buffer_size)
    async with peer._running_broker(has_timers=dialect is not None):  # noqa: SLF001
        yield peer
