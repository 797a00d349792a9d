"""The public face of a subscription."""

import math
from functools import partial
from types import TracebackType
from typing import Self

import trio

from ..._common.errors import SubscriptionClosed, Timeout, restate
from ..._engine.connection import Connection
from ..._engine.mailbox import Receiver
from .interest import Interest
from .message import Msg
from .protocol import NatsProtocol
from .session import NatsSession


class Subscription(Receiver[Msg]):
    """The messages on a subject, as a `trio.abc.ReceiveChannel` that several tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. Entry returns once the server has
    the subscription, and raises if the server refuses it; if entry is cancelled, nothing is left.
    Leaving unsubscribes, and never waits for the server.
    """

    __slots__ = ("_connection", "_interest", "_session", "_timeout")

    def __init__(
        self,
        connection: Connection[NatsProtocol],
        session: NatsSession,
        interest: Interest,
        timeout: float | None,
    ) -> None:
        super().__init__(interest.mailbox, connection.home)
        self._connection = connection
        self._session = session
        self._interest = interest
        self._timeout = math.inf if timeout is None else timeout

    @property
    def subject(self) -> str:
        """The subject or pattern that was subscribed to."""
        return self._mailbox.subject

    async def __aenter__(self) -> Self:
        if self._opened:
            raise RuntimeError("a subscription can be entered only once")
        self._opened = True
        try:
            with trio.move_on_after(self._timeout):
                await trio.lowlevel.checkpoint_if_cancelled()
                await self._install()
                return self
            raise Timeout(f"no subscription to {self.subject!r} within {self._timeout:g} s")
        except BaseException:
            self._session.leave(self._interest)
            raise

    async def __aexit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        # No checkpoint, whose Cancelled could replace the block's own exception.
        self._session.leave(self._interest)

    async def unsubscribe(self) -> None:
        """Stop delivery at once, and discard the messages that have not been read.

        It does not wait for the server: `Client.flush` does. If it is cancelled, the
        subscription has ended all the same.
        """
        self._session.leave(self._interest)
        await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """The same as `unsubscribe`, also if it is cancelled."""
        await self.unsubscribe()

    def drain_nowait(self) -> None:
        """Begin to drain, without waiting for the consumer. The consumer itself may call this."""
        self._interest.drain()

    async def drain(self) -> None:
        """Unsubscribe without losing a message, and wait until the consumer has had them all.

        That is when a receive has reported the end, or the block has been left. Other tasks that
        share it then have ``close_timeout`` to finish theirs. Called by the only consumer, it
        returns once nothing more can arrive, and the rest is still to be read. If the
        subscription ends with an error, this raises it too.

        Cancelling it stops only the waiting: the drain goes on.
        """
        self._require_opened()
        self.drain_nowait()
        await trio.lowlevel.checkpoint()
        await self._session.wait_drained(self._interest)
        ending = self._mailbox.ending
        if ending is not None and not isinstance(ending, SubscriptionClosed):
            raise restate(ending)
        patience = self._connection.lifecycle.close_timeout
        await self._session.wait_for_stragglers([self._interest], patience)

    async def _install(self) -> None:
        session, interest = self._session, self._interest
        size = len(interest.frames)
        link = await self._connection.wait_for_room(1, size, control=True)
        self._connection.refuse_if_draining()
        session.unfinished.add(interest)
        interest.mailbox.on_end_seen = partial(session.finish, interest)
        await interest.install(link.protocol.routes, charge=True).attend()
        if interest.refusal is not None:
            raise restate(interest.refusal)

    def __repr__(self) -> str:
        return f"<Subscription {self.subject!r}, {self.pending} unread>"
