"""The public face of a subscription."""

import math
import sys
from typing import Self

import trio

from ..._common.errors import Disconnected
from ..._common.options import (
    MailboxLimits,
    require_choice,
    require_count,
    require_instance,
    require_seconds,
)
from ..._common.outcome import Outcome
from ..._engine.connection import Connection
from ..._engine.mailbox import Receiver
from .dialects import MAX_PREFETCH
from .interest import Interest
from .message import AckMode, Message
from .protocol import StompProtocol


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


class Subscription(Receiver[Message]):
    """The messages of one destination, as a `trio.abc.ReceiveChannel` that tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. However it ends, the messages that
    it had accepted come first, unless it was unsubscribed. Then comes the end, or the error.
    """

    __slots__ = ("_connection", "_interest", "_timeout")

    def __init__(
        self, connection: Connection[StompProtocol], interest: Interest, timeout: float | None
    ) -> None:
        if timeout is not None:
            require_seconds("timeout", timeout)
        super().__init__(interest.mailbox, connection.home)
        self._connection = connection
        self._interest = interest
        self._timeout = timeout or math.inf

    @property
    def destination(self) -> str:
        """What was subscribed to."""
        return self._mailbox.subject

    @property
    def id(self) -> str:
        """The name that the subscription was given, by the caller or else by the client."""
        return self._interest.id

    async def unsubscribe(self, *, delete_durable: bool = False) -> None:
        """End the subscription and forget its unread messages, even if the call is cancelled.

        Args:
            delete_durable: Also have the broker delete the durable subscription that ``id`` and
                ``headers`` named. Only then does this wait for the broker, and raise if it fails.
        """
        self._mailbox.discard()
        if delete_durable:
            try:
                await self._interest.delete_durable()
            except Disconnected as error:
                if error.outcome is Outcome.NOT_SENT:
                    self._connection.lifecycle.raise_if_ending()
                raise
        else:
            self._interest.end()
            await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """The same as `unsubscribe`. It ends even if this is cancelled."""
        await self.unsubscribe()

    async def __aenter__(self) -> Self:
        if self._opened:
            raise RuntimeError("a subscription can be entered only once")
        self._opened = True
        try:
            await self._install(trio.current_time() + self._timeout)
        except BaseException:
            self._interest.end()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        # With no checkpoint, whose Cancelled would replace the body's own exception.
        self._mailbox.discard()
        self._interest.end()

    async def _install(self, deadline: float) -> None:
        connection, interest = self._connection, self._interest
        size = len(connection.link.protocol.sender.encode("SUBSCRIBE", interest.headers))
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await connection.wait_for_room(1, size, deadline, control=True)
        connection.refuse_if_draining()
        await interest.install(link.protocol.routes, deadline, charge=True).attend()

    def __repr__(self) -> str:
        return f"<Subscription to {self.destination!r}, {self.pending} unread>"
