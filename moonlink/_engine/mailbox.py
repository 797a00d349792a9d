"""The bounded queue between the reader and one subscription's consumers.

It is a deque and not a memory channel, which could neither count bytes nor say why it was
closed, and would cost several times as much for each message.
"""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Protocol, Self, TypeVar

import trio

from .._common.errors import MoonlinkError, SlowConsumer, SubscriptionClosed
from .._common.options import MailboxLimits
from .reports import Reports
from .waiting import WaitList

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


class Onlooker(Protocol):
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
        "_onlooker",
        "_receivers",
        "_reports",
        "_wanted",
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
        self._onlooker: Onlooker | None = None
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

    def show_to(self, onlooker: Onlooker | None) -> None:
        self._onlooker = onlooker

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
        if self._onlooker is not None:
            self._onlooker.note_asked()

    def end_asking(self) -> None:
        self.asking -= 1
        self._had = len(self.messages)

    @trio.lowlevel.enable_ki_protection
    def take(self) -> MessageT:
        message = self.messages.popleft()
        self._free_bytes += message.size
        self._reports.messages_consumed += 1
        if self._onlooker is not None:
            self._onlooker.note_taken(message.size)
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
        if self._onlooker is not None and self.has_room():
            self._onlooker.wake()

    def _overflow(self, message: MessageT) -> SlowConsumer:
        if message.size > self._free_bytes:
            limit, option = f"{self._max_bytes} bytes", "max_bytes"
        else:
            limit, option = f"{self._max_messages} messages", "max_messages"
        return SlowConsumer(
            f"the mailbox for {self.subject!r} passed its limit of {limit}: "
            f"read faster, or raise it with limits=MailboxLimits({option}=...)"
        )
