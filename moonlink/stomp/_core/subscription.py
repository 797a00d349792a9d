"""The public face of a subscription."""

import math

import trio

from ..._common.errors import Disconnected, MoonlinkError, Outcome, Timeout, told
from ..._engine.connection import Connection
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import Jobs, Options
from .job_queues import Subscribe
from .jobs import SubscriptionJobs
from .message import Message
from .protocol import StompProtocol
from .sender import require_destination
from .session import Registration

FIRST_RECEIPT_TIMEOUT = 30.0
"""How long an entry with no timeout waits for an unknown broker that has never sent a receipt."""


class Subscription(BaseSubscription[Message]):
    """The messages of one destination, as a `trio.abc.ReceiveChannel` that tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. However it ends, the messages that
    it had accepted come first, unless it was unsubscribed. Then comes the end, or the error.
    """

    __slots__ = ("_subscribe",)
    _source: Registration

    def __init__(
        self,
        connection: Connection[StompProtocol],
        registration: Registration,
        timeout: float | None,
        subscribe: Subscribe,
    ) -> None:
        super().__init__(connection, registration, timeout)
        self._subscribe = subscribe

    @property
    def destination(self) -> str:
        """What was subscribed to."""
        return self._mailbox.subject

    @property
    def id(self) -> str:
        """The name that the subscription was given, by the caller or else by the client."""
        return self._source.id

    async def unsubscribe(self, *, delete_durable: bool = False) -> None:
        """End the subscription and forget its unread messages, even if the call is cancelled.

        Args:
            delete_durable: Also have the broker delete the durable subscription and all that it
                has kept. Only then does this wait for the broker, and raise if it fails.
        """
        if not delete_durable:
            await self.aclose()
            return
        self._connection.thread_guard.require()
        self._source.require_deletable(self._connection.link.protocol.sender.dialect)
        self._mailbox.discard()
        try:
            await self._source.delete_durable()
        except Disconnected as error:
            if error.outcome is Outcome.NOT_SENT:
                self._connection.lifecycle.raise_if_ending()
            raise
        finally:
            self._leave()

    async def drain(self) -> None:
        """Stop handing out messages, wait until the work on them is finished, and unsubscribe.

        The unread ones stay on the broker. With ``ack="auto"`` they cannot, so all that the broker
        sends until it has read the UNSUBSCRIBE is handed out first; if only the caller could read
        that, this returns once nothing more can arrive. A message that is still
        unacknowledged then can be acknowledged until the block is left.

        A lost link raises `Disconnected`. In an outage with ``when_down="reject"``, that changes
        nothing. Cancelling it stops only the waiting: the drain goes on.
        """
        link = self._connection.link
        await super().drain()
        if self._source.mode != "auto" and link.outbox.accepting:
            try:
                await link.protocol.round_trip()  # The broker has then read the acknowledgements.
            except MoonlinkError as error:
                told(error)
                raise

    def _jobs(self, options: Options) -> Jobs[Message]:
        if isinstance(options.dead_letter, str):
            require_destination(options.dead_letter)
        is_one_at_a_time = options.most_running == 1 and options.key is None
        if self._source.mode == "client" and not is_one_at_a_time:
            raise ValueError(
                "with ack='client', one job's ACK would cover others that are not finished: "
                "use ack='client-individual', or concurrency=1"
            )
        return SubscriptionJobs(self._connection, self, self._source, self._subscribe, options)

    async def _install(self) -> None:
        connection, registration = self._connection, self._source
        deadline = trio.current_time() + self._timeout
        latest = connection.link.protocol.sender
        size = len(latest.encode("SUBSCRIBE", registration.headers_for(latest.dialect)[0]))
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await connection.wait_for_room(1, size, deadline, control=True)
        while link.protocol.routes.requeuer.is_busy:  # One that is ending may have this id.
            with trio.move_on_at(deadline) as waiting:
                await link.protocol.routes.requeuer.wait_until_returned()
            if waiting.cancelled_caught:
                raise Timeout(
                    "the timeout ran out before the broker had ended an earlier subscription",
                    outcome=Outcome.NOT_SENT,
                )
            link = await connection.wait_for_room(1, size, deadline, control=True)
        connection.tracker.refuse_if_draining(registration)
        if self._timeout == math.inf and not link.protocol.sender.receipts.are_certain:
            deadline = trio.current_time() + FIRST_RECEIPT_TIMEOUT
        installation = registration.install(link.protocol.routes, deadline, charge=True)
        connection.tracker.enter(registration)
        await installation.attend()

    def __repr__(self) -> str:
        return f"<Subscription to {self.destination!r}, {self.pending} unread>"
