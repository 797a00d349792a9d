"""How long the reader waits at a full mailbox, while everything behind it waits too.

One read can hold more messages than a mailbox, so overflowing at once would fail a consumer that
keeps up. Waiting without limit would let a slow one hold up every other, and every PONG. So:

- The reader first *looks*: it lets the other tasks run. That is free for as long as the mailbox is
  emptying quickly, so a flood that is read in a tight loop arrives whole.
- All other waiting is paid from one allowance, which all of a link's mailboxes share. A consumer
  that sleeps can be waited for, in short *naps*, with the first part of it. The rest is kept for
  looks, so that stuck mailboxes cannot cost a quick one its chance.
"""

from collections import deque
from typing import Any

import trio

from .mailbox import Mailbox
from .pacing import TURN
from .waiting import Waiter

_PERIOD = 1.0
_FOR_NAPS = 0.05
_FOR_ALL = 0.075
_NAP = 0.005
_PASSES_PER_LOOK = 4  # A task that has been woken, or sends a reply, needs more than one.

# A consumer is quick if it takes no longer than this.
_SECONDS_PER_MESSAGE = 1e-4
_SECONDS_PER_BYTE = 1e-8
_MOST_CREDIT = 0.1  # What it has saved pays for the times when the process is not run at all.


class _Look(Waiter):
    """What the reader sees of a mailbox's consumers."""

    __slots__ = ("_asked_at", "_first_taken_at", "earned")

    def __init__(self) -> None:
        super().__init__()
        self.earned = 0.0
        """How long a quick consumer may take over what has been taken."""
        self._first_taken_at = 0.0
        self._asked_at: float | None = None

    def note_taken(self, size: int) -> None:
        if not self.earned:
            self._first_taken_at = trio.current_time()
        self.earned += _SECONDS_PER_MESSAGE + size * _SECONDS_PER_BYTE

    def note_asked(self) -> None:
        if self.earned:
            self._asked_at = trio.current_time()

    def time_to_spare(self, elapsed: float) -> float:
        # A consumer that has come back for more is not blamed for the turns of other tasks.
        taken_in = elapsed if self._asked_at is None else self._asked_at - self._first_taken_at
        return self.earned - taken_in


class Patience:
    def __init__(self) -> None:
        self._waits: deque[tuple[float, float]] = deque()  # When each ended, and its cost.
        self._spent = 0.0
        self._last_look = 0.0  # It takes as long as all other tasks take over a turn.
        self._credit = 0.0
        self._creditor = 0  # The id of the mailbox that has it, which must not be kept alive.

    async def wait_for_room(self, mailbox: Mailbox[Any]) -> None:
        """Return once the mailbox has room, or has been found slow."""
        try:
            while not (mailbox.has_room() or mailbox.is_slow):
                await self._wait_once(mailbox)
        finally:
            mailbox.show_to(None)

    async def _wait_once(self, mailbox: Mailbox[Any]) -> None:
        was_quick = mailbox.is_quick
        is_cheap_to_try = mailbox.asking and self._last_look < TURN
        if not (was_quick or is_cheap_to_try or self._can_spend(_FOR_ALL)):
            mailbox.judge(is_slow=True)
            return
        mailbox.show_to(look := _Look())
        began = trio.current_time()
        for _ in range(_PASSES_PER_LOOK):
            await trio.lowlevel.checkpoint()
            if look.earned or mailbox.has_room():
                break
        elapsed = trio.current_time() - began
        mailbox.judge(is_quick=bool(look.earned) and self._settle_up(mailbox, look, elapsed))
        self._last_look = 0.0 if mailbox.is_quick else elapsed
        if look.earned:
            # One slow look after a quick one may be the operating system's doing.
            if not (mailbox.is_quick or was_quick):
                self._spend(elapsed)
                mailbox.judge(is_slow=not self._can_spend(_FOR_ALL))
            return
        if not mailbox.has_room():
            if self._can_spend(_FOR_NAPS):
                with trio.move_on_after(_NAP):
                    await look.sleep()
            else:
                mailbox.judge(is_slow=True)
        # Beyond that, the loop was blocked and no consumer could run.
        self._spend(min(trio.current_time() - began, 2 * _NAP))

    def _settle_up(self, mailbox: Mailbox[Any], look: _Look, elapsed: float) -> bool:
        """Return whether its consumer is quick, counting its latest looks too."""
        saved = self._credit if self._creditor == id(mailbox) else 0
        credit = saved + look.time_to_spare(elapsed)
        self._credit, self._creditor = min(max(credit, 0), _MOST_CREDIT), id(mailbox)
        return credit > 0

    def _can_spend(self, allowance: float) -> bool:
        forgotten_before = trio.current_time() - _PERIOD
        while self._waits and self._waits[0][0] <= forgotten_before:
            self._spent -= self._waits.popleft()[1]
        return self._spent + _NAP / 2 < allowance

    def _spend(self, seconds: float) -> None:
        if seconds:
            self._waits.append((trio.current_time(), seconds))
            self._spent += seconds
