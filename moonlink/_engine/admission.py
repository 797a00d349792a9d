"""How a call gets a link with room on it, or the error that says why not."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Generic

import trio

from .._common.errors import BudgetExceeded, Disconnected, MessageTooLarge, Timeout, restate
from .._common.events import State
from .._common.outcome import Outcome
from .dialer import LinkT

if TYPE_CHECKING:
    from .budget import Budget
    from .connection import Connection


class Admission(Generic[LinkT]):
    """Room that these methods find lasts until the caller's next checkpoint."""

    def __init__(self, connection: Connection[LinkT]) -> None:
        self._connection = connection

    def try_now(self, items: int, size: int) -> LinkT | None:
        """Return the link if these messages may be put on it at once."""
        link = self._connection.link
        if link.outbox.accepting and link.outbox.sends.admits(items, size):
            return link
        return None

    def require_now(self, items: int, size: int) -> LinkT:
        """Return the link if these messages may be put on it at once, and otherwise raise."""
        self.raise_if_closed()
        link = self._connection.link
        self._require_possible(link.outbox.sends, items, size)
        if not link.outbox.accepting:
            raise self._down()
        if not link.outbox.sends.admits(items, size):
            raise self._full(link.outbox.sends)
        return link

    async def wait_for_room(
        self, items: int, size: int, deadline: float = math.inf, *, control: bool = False
    ) -> LinkT:
        """Return a link with room for these messages, or for this control frame."""
        with trio.move_on_at(deadline):
            while True:
                link = await self.wait_for_link()
                if await self.wait_on(link, items, size, control=control):
                    return link
        is_up = self._connection.link.outbox.accepting
        reason = "before there was room to send" if is_up else f"while {self._down()}"
        raise Timeout(f"the timeout ran out {reason}", outcome=Outcome.NOT_SENT)

    async def wait_on(self, link: LinkT, items: int, size: int, *, control: bool = False) -> bool:
        """Wait for room on this very link. Return false if it stops accepting first."""
        outbox = link.outbox
        budget = outbox.control if control else outbox.sends
        self._require_possible(budget, items, size)
        if not outbox.accepting or budget.admits(items, size):
            return outbox.accepting
        if not control and self._connection.budget.when_full == "reject":
            raise self._full(budget)
        return await budget.wait(items, size, lambda: outbox.accepting)

    async def wait_for_link(self) -> LinkT:
        """Return a link that accepts. This is a checkpoint only if it has to wait."""
        connection = self._connection
        while not connection.link.outbox.accepting:
            self.raise_if_closed()
            assert connection.reconnect is not None
            if connection.reconnect.when_down == "reject" and not connection.moving:
                raise self._down()
            await connection.state.wait_value(lambda state: state is not State.RECONNECTING)
        return connection.link

    def raise_if_closed(self) -> None:
        if self._connection.refusal is not None:
            raise restate(self._connection.refusal, Outcome.NOT_SENT)

    def _down(self) -> Disconnected:
        cause = self._connection.link.cause or "the client is moving to another server"
        return Disconnected(f"there was no link: {cause}", outcome=Outcome.NOT_SENT)

    @staticmethod
    def _full(budget: Budget) -> BudgetExceeded:
        return BudgetExceeded(
            f"the send budget is full: {budget.items} of max_items={budget.max_items} and "
            f"{budget.bytes} of max_bytes={budget.max_bytes} are in use",
            outcome=Outcome.NOT_SENT,
        )

    @staticmethod
    def _require_possible(budget: Budget, items: int, size: int) -> None:
        if items > budget.max_items:
            excess = f"{items} messages can never fit SendBudget(max_items={budget.max_items})"
        elif size > budget.max_bytes:
            excess = f"{size} bytes can never fit SendBudget(max_bytes={budget.max_bytes})"
        else:
            return
        raise MessageTooLarge(excess, outcome=Outcome.NOT_SENT)
