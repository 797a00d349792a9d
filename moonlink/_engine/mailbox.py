"""The bounded queue between the reader and one subscription's consumers.

It is a deque and not a memory channel, which could neither count bytes nor say why it was
closed, and would cost several times as much for each message.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Protocol, Self, TypeVar

import trio

from .._common.errors import MoonlinkError, SlowConsumer, SubscriptionClosed
from .._common.options import MailboxLimits
from .reports import Reports
from .tasks import TURN, Waiter, WaitList

DEFAULT_LIMITS = MailboxLimits()

# What holds for a limit that is left out: before a mailbox has a reader, and from then on.
_UNREAD_MESSAGES, _UNREAD_BYTES = 1024, 8 * 2**20
ROOMY_MESSAGES, ROOMY_BYTES = 2**16, 64 * 2**20

# The reader goes on once half is free, or else this much.
_ENOUGH_MESSAGES = 512
_ENOUGH_BYTES = 4 * 2**20

_QUICK_TURN = 16
"""A consumer that takes so many in one turn is worth a look, however dear that is."""


class Delivery(Protocol):
    size: int
    gap_before: bool


MessageT = TypeVar("MessageT", bound=Delivery)


class RoomWatcher(Protocol):
    """The reader, while it waits for room."""

    def note_taken(self, size: int) -> None: ...
    def note_asked(self) -> None: ...
    def wake(self) -> None: ...


class Mailbox(Generic[MessageT]):
    __slots__ = (
        "_free_bytes",
        "_had",
        "_limits",
        "_max_bytes",
        "_max_messages",
        "_on_drop",
        "_receivers",
        "_reports",
        "_wanted",
        "_watcher",
        "asking",
        "dropped",
        "ending",
        "gap",
        "is_quick",
        "is_slow",
        "messages",
        "subject",
    )

    def __init__(self, subject: str, limits: MailboxLimits, reports: Reports) -> None:
        self.subject = subject
        self.messages: deque[MessageT] = deque()
        self.dropped = 0
        self.gap = False
        """Whether the next message accepted follows a drop or a reconnect."""
        self.ending: MoonlinkError | None = None
        """What consumers get after the last message, once no more are accepted."""
        self.asking = 0
        """How many tasks are in a receive, and so will take a message as soon as they run."""
        self.is_quick = False
        """Whether it was emptying quickly when last seen."""
        self.is_slow = False
        """Whether the reader has given up waiting for it, until it has been emptied."""
        self._limits = limits
        self._max_messages = limits.max_messages or _UNREAD_MESSAGES
        self._max_bytes = self._free_bytes = limits.max_bytes or _UNREAD_BYTES
        self._reports = reports
        self._receivers = WaitList()
        self._watcher: RoomWatcher | None = None
        self._on_drop: Callable[[MessageT], None] | None = None
        self._wanted = 0
        self._had = 0  # Unread, when a consumer last began a turn.

    # What the reader does.

    def put(self, message: MessageT) -> bool:
        """Accept a message if it fits. If not, the reader goes on with `put_when_full`."""
        free_bytes = self._free_bytes - message.size
        if free_bytes < 0 or len(self.messages) >= self._max_messages:
            return False
        self._free_bytes = free_bytes
        message.gap_before = self.gap
        self.gap = False
        self.messages.append(message)
        if self._receivers:
            self._receivers.wake_one()
        return True

    def put_when_full(self, message: MessageT) -> Iterator[Self]:
        """Yield to the reader if waiting may help, then accept, drop or overflow."""
        if self._limits.max_bytes is None:
            self.widen(0, 2 * message.size)  # What the broker allows must not be too large here.
            if self.put(message):
                return
        can_ever_fit = message.size <= self._max_bytes
        if can_ever_fit and not self.is_slow and self.ending is None:
            self._wanted = message.size
            yield self
        if self.ending is not None:
            return
        policy = self._limits.on_overflow or "close"
        while not self.put(message):
            if policy == "close":
                self._drop(message)
                self.end(self._overflow(message))
                return
            if policy == "drop_newest" or not can_ever_fit:
                self._drop(message)
                self.gap = True
                return
            self._drop(oldest := self.messages.popleft())
            self._free_bytes += oldest.size
            if self.messages:
                self.messages[0].gap_before = True
            else:
                self.gap = True

    def on_drop(self, listener: Callable[[MessageT], None]) -> None:
        """Give this each message that is dropped. It runs in the reader."""
        self._on_drop = listener

    def has_room(self) -> bool:
        """Whether the reader need wait no longer."""
        places = min((self._max_messages + 1) // 2, _ENOUGH_MESSAGES)
        return self.ending is not None or (
            self._max_messages - len(self.messages) >= places
            and self._free_bytes >= max(min(self._max_bytes // 2, _ENOUGH_BYTES), self._wanted)
        )

    def show_to(self, watcher: RoomWatcher | None) -> None:
        self._watcher = watcher

    def judge(self, *, is_quick: bool = False, is_slow: bool = False) -> None:
        self.is_quick, self.is_slow = is_quick, is_slow

    def mark_gap(self) -> None:
        self.gap = True

    def end(self, error: MoonlinkError | None = None) -> None:
        """Accept no more. The first ending counts."""
        if self.ending is None:
            self.ending = error or SubscriptionClosed(f"the subscription to {self.subject!r} ended")
            self._max_messages = 0
            self._receivers.wake_all()
            self._note_room()

    # What consumers do.

    def note_reader(self) -> None:
        limits = self._limits
        self.widen(limits.max_messages or ROOMY_MESSAGES, limits.max_bytes or ROOMY_BYTES)
        self._note_room()

    def begin_asking(self) -> None:
        self.asking += 1
        if self._had - len(self.messages) >= _QUICK_TURN:
            self.is_quick = True
        if self._watcher is not None:
            self._watcher.note_asked()

    def end_asking(self) -> None:
        self.asking -= 1
        self._had = len(self.messages)

    @trio.lowlevel.enable_ki_protection
    def take(self) -> MessageT:
        message = self.messages.popleft()
        self._free_bytes += message.size
        self._reports.messages_consumed += 1
        if self._watcher is not None:
            self._watcher.note_taken(message.size)
            self._note_room()
        elif self.is_slow:
            self._note_room()
        return message

    async def wait(self) -> None:
        """Sleep until there is a message or an end."""
        while not self.messages and self.ending is None:
            await self._receivers.wait()

    def discard(self) -> None:
        """Forget the unread messages."""
        self.messages.clear()
        self._free_bytes = self._max_bytes
        self._note_room()

    def widen(self, max_messages: int, max_bytes: int) -> None:
        if self.ending is None:
            self._max_messages = max(self._max_messages, max_messages)
            self._free_bytes += max(max_bytes - self._max_bytes, 0)
            self._max_bytes = max(self._max_bytes, max_bytes)

    def _drop(self, message: MessageT) -> None:
        self.dropped += 1
        self._reports.dropped(self.subject)
        if self._on_drop is not None:
            self._on_drop(message)

    def _note_room(self) -> None:
        if not self.messages:
            self.is_slow = False
        if self._watcher is not None and self.has_room():
            self._watcher.wake()

    def _overflow(self, message: MessageT) -> SlowConsumer:
        if message.size > self._free_bytes:
            limit, option = f"{self._max_bytes} bytes", "max_bytes"
        else:
            limit, option = f"{self._max_messages} messages", "max_messages"
        return SlowConsumer(
            f"the mailbox for {self.subject!r} passed its limit of {limit}: "
            f"read faster, or raise it with limits=MailboxLimits({option}=...)"
        )


# How long the reader waits at a full mailbox, while everything behind it waits too.
#
# One read can hold more messages than a mailbox, so overflowing at once would fail a consumer that
# keeps up. Waiting without limit would let a slow one hold up every other, and every PONG. So:
#
# - The reader first *looks*: it lets the other tasks run. That is free for as long as the mailbox
#   is emptying quickly, so a flood that is read in a tight loop arrives whole.
# - All other waiting is paid from one allowance, which all of a link's mailboxes share. A consumer
#   that sleeps can be waited for, in short *naps*, with the first part of it. The rest is kept for
#   looks, so that stuck mailboxes cannot cost a quick one its chance.


_PERIOD = 1.0
_FOR_NAPS = 0.05
_FOR_ALL = 0.075
_NAP = 0.005
_PASSES_PER_LOOK = 4  # A task that has been woken, or sends a reply, needs more than one.

# A consumer is quick if it takes no longer than this.
_SECONDS_PER_MESSAGE = 1e-4
_SECONDS_PER_BYTE = 1e-8
_MOST_CREDIT = 0.1  # What it has saved pays for the times when the process is not run at all.


class _RoomWaiter(Waiter):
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


class SlowConsumerPolicy:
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
        mailbox.show_to(look := _RoomWaiter())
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

    def _settle_up(self, mailbox: Mailbox[Any], look: _RoomWaiter, elapsed: float) -> bool:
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
