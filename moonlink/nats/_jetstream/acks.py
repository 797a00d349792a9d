"""A worker's acknowledgements, which never make a job wait and which outlast a lost link.

Each is sent untracked, so that no flush fails for it, and is kept until the server has read it.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable

import trio

from ..._common.errors import BudgetExceeded, Disconnected, MoonlinkError, restate
from ..._common.events import State
from ..._common.outcome import Outcome
from ..._engine.tickets import Ticket
from ..._engine.waiting import WaitList
from .._core.client import Client
from .._wire.encoder import answer_head

_PAUSE = 0.05


class AckQueue:
    """``may_repeat`` is asked before an answer is sent again, with when its message arrived."""

    def __init__(
        self,
        nc: Client,
        may_repeat: Callable[[float], Awaitable[bool]],
        warn: Callable[[str], None],
    ) -> None:
        self._nc = nc
        self._sender = nc._sender
        self._may_repeat = may_repeat
        self._warn = warn
        self._unconfirmed: deque[tuple[Ticket | None, str, bytes, float]] = deque()
        self._changes = WaitList()

    def __len__(self) -> int:
        return len(self._unconfirmed)

    def send(self, subject: str, body: bytes, received_at: float = math.inf) -> None:
        try:
            ticket = self._sender.send_nowait(answer_head(subject), b"", body, False)
        except MoonlinkError:
            ticket = None
        self._unconfirmed.append((ticket, subject, body, received_at))
        if self._changes:
            self._changes.wake_all()

    async def send_once(self, subject: str, body: bytes) -> Ticket:
        """Wait for a link and for room, also for a user who has chosen not to."""
        while True:
            try:
                return await self._sender.send(answer_head(subject), b"", body, tracked=False)
            except (Disconnected, BudgetExceeded):
                if self._nc.state is State.CLOSED:
                    raise
            await trio.sleep(_PAUSE)

    async def wait_until_confirmed(self) -> None:
        while self._unconfirmed:
            await self._changes.wait()

    async def run(self) -> None:
        """Send again what a lost link has cut off, until cancelled."""
        unconfirmed = self._unconfirmed
        while True:
            while not unconfirmed:
                self._changes.wake_all()
                await self._changes.wait()
            ticket, subject, body, received_at = unconfirmed[0]
            try:
                if ticket is None or _is_to_be_repeated(ticket, body):
                    if await self._may_repeat(received_at):
                        ticket = await self.send_once(subject, body)
                        unconfirmed.append((ticket, subject, body, received_at))
                elif not ticket.done:
                    await ticket.wait()
                    continue
                elif ticket.error is not None:
                    raise restate(ticket.error)
            except MoonlinkError as error:
                self._warn(f"a job may not have been settled, and may come again: {error}")
            unconfirmed.popleft()


def _is_to_be_repeated(ticket: Ticket, body: bytes) -> bool:
    # A second NAK would hit the next delivery, which may be running. ack_wait stands in for it.
    is_safe = not body.startswith(b"-NAK") or ticket.outcome is Outcome.NOT_SENT
    return isinstance(ticket.error, Disconnected) and is_safe
