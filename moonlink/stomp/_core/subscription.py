"""The public face of a subscription."""

import sys
from collections.abc import Awaitable, Callable

import trio

from ..._common.errors import Disconnected
from ..._common.options import (
    MailboxLimits,
    require_choice,
    require_count,
    require_instance,
)
from ..._common.outcome import Outcome
from ..._engine.connection import Connection
from ..._engine.subscription import BaseSubscription
from ..._workers.jobs import Jobs
from .dialects import MAX_PREFETCH
from .interest import Interest
from .jobs import SubscriptionJobs
from .message import AckMode, Message
from .protocol import StompProtocol
from .sender import require_destination


def mailbox_limits(
    mode: AckMode, prefetch: int, limits: MailboxLimits | None, default: MailboxLimits
) -> MailboxLimits:
    require_choice("ack", mode, "auto", "client", "client-individual")
    require_count("prefetch", prefetch)
    require_instance("limits", limits, MailboxLimits, optional=True)
    if prefetch > MAX_PREFETCH:
        raise ValueError(f"prefetch must be at most {MAX_PREFETCH}, not {prefetch}")
    if mode == "auto":
        return limits or default
    if limits is not None:
        raise ValueError("limits is for ack='auto': prefetch bounds a subscription that acks")
    # Only a broker that ignores the prefetch can fill this.
    return MailboxLimits(max_messages=2 * prefetch, max_bytes=sys.maxsize)


class Subscription(BaseSubscription[Message]):
    """The messages of one destination, as a `trio.abc.ReceiveChannel` that tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. However it ends, the messages that
    it had accepted come first, unless it was unsubscribed. Then comes the end, or the error.
    """

    __slots__ = ("_send",)
    _intake: Interest

    def __init__(
        self,
        connection: Connection[StompProtocol],
        interest: Interest,
        timeout: float | None,
        send: Callable[..., Awaitable[object]],
    ) -> None:
        super().__init__(connection, interest, timeout)
        self._send = send

    @property
    def destination(self) -> str:
        """What was subscribed to."""
        return self._mailbox.subject

    @property
    def id(self) -> str:
        """The name that the subscription was given, by the caller or else by the client."""
        return self._intake.id

    async def unsubscribe(self, *, delete_durable: bool = False) -> None:
        """End the subscription and forget its unread messages, even if the call is cancelled.

        Args:
            delete_durable: Also have the broker delete the durable subscription that ``id`` and
                ``headers`` named. Only then does this wait for the broker, and raise if it fails.
        """
        if not delete_durable:
            await self.aclose()
            return
        self._connection.home.require()
        self._mailbox.discard()
        try:
            await self._intake.delete_durable()
        except Disconnected as error:
            if error.outcome is Outcome.NOT_SENT:
                self._connection.lifecycle.raise_if_ending()
            raise
        finally:
            self._leave()

    async def drain(self) -> None:
        """Stop handing out messages, wait until those in hand are finished, and unsubscribe.

        The unread ones stay on the broker. With ``ack="auto"`` they cannot, so all that the broker
        sends until it has read the UNSUBSCRIBE is handed out first; if only the caller could read
        that, this returns once nothing more can arrive. A message that the caller itself has in
        hand can still be acknowledged afterwards.

        A lost link raises `Disconnected`. In an outage with ``when_down="reject"``, that changes
        nothing. Cancelling it stops only the waiting: the drain goes on.
        """
        link = self._connection.link
        await super().drain()
        if self._intake.mode != "auto" and link.outbox.accepting:
            await link.protocol.round_trip()  # The broker has then read the acknowledgements.

    def _jobs(self, concurrency: int, dead_letter: str | None) -> Jobs[Message]:
        mode = self._intake.mode
        if dead_letter is not None:
            require_destination(dead_letter)
        if mode == "client" and concurrency > 1:
            raise ValueError(
                "with ack='client', one job's ACK would cover others that are still running: "
                "use ack='client-individual', or concurrency=1"
            )
        if not self._opened and mode != "auto":
            self._intake.suggest_prefetch(min(concurrency, MAX_PREFETCH))
        return SubscriptionJobs(self._connection, self, self._send, acknowledges=mode != "auto")

    async def _install(self) -> None:
        connection, interest = self._connection, self._intake
        deadline = trio.current_time() + self._timeout
        size = len(connection.link.protocol.sender.encode("SUBSCRIBE", interest.headers))
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await connection.wait_for_room(1, size, deadline, control=True)
        connection.work.refuse_if_draining()
        installation = interest.install(link.protocol.routes, deadline, charge=True)
        connection.work.enter(interest)
        await installation.attend()

    def __repr__(self) -> str:
        return f"<Subscription to {self.destination!r}, {self.pending} unread>"
