"""The bounded queue between the reader and one subscription's consumers.

It is a deque and not a memory channel, which could neither count bytes nor say why it was
closed, and would cost several times as much for each message.
"""

from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, Protocol, Self, TypeVar
from weakref import WeakSet

import trio
from trio.lowlevel import Task, checkpoint_if_cancelled, current_task

from .._common.blocks import NotAwaitable
from .._common.errors import MoonlinkError, SlowConsumer, SubscriptionClosed, restate
from .._common.options import MailboxLimits, require_count
from .home import Home
from .pacing import Pacer
from .reports import Reports
from .waiting import WaitList

# The reader waits 50 ms for a full mailbox. It counts naps and not seconds, so that time in
# which the loop was blocked, and no consumer could run, costs one nap at most.
_NAP = 0.005
_NAPS = 10


class Delivery(Protocol):
    size: int
    gap_before: bool


MessageT = TypeVar("MessageT", bound=Delivery)


class Mailbox(Generic[MessageT]):
    __slots__ = (
        "_impatient",
        "_max_messages",
        "_receivers",
        "_reports",
        "_room",
        "_wanted",
        "consumers",
        "dropped",
        "ending",
        "free_bytes",
        "gap",
        "limits",
        "messages",
        "on_end_seen",
        "subject",
    )

    def __init__(self, subject: str, limits: MailboxLimits, reports: Reports) -> None:
        self.subject = subject
        self.limits = limits
        self.messages: deque[MessageT] = deque()
        self.free_bytes = limits.max_bytes
        self.dropped = 0
        self.gap = False
        """Whether the next message accepted follows a drop or a reconnect."""
        self.ending: MoonlinkError | None = None
        """What consumers get after the last message, once no more are accepted."""
        self.consumers: WeakSet[Task] = WeakSet()
        """The tasks that have waited or yielded in a receive, and have yet to see the end."""
        self.on_end_seen: Callable[[], None] | None = None
        self._reports = reports
        self._max_messages = limits.max_messages
        self._receivers = WaitList()
        self._room: trio.Event | None = None
        self._wanted = 0
        self._impatient = False

    def put(self, message: MessageT) -> bool:
        """Accept a message if it fits. If not, the reader goes on with `put_when_full`."""
        free_bytes = self.free_bytes - message.size
        if free_bytes < 0 or len(self.messages) >= self._max_messages:
            return False
        self.free_bytes = free_bytes
        message.gap_before = self.gap
        self.gap = False
        self.messages.append(message)
        if self._receivers:
            self._receivers.wake_one()
        return True

    def put_when_full(self, message: MessageT) -> Iterator[Self]:
        """Yield to the reader if waiting may help, then accept, drop or overflow."""
        can_ever_fit = message.size <= self.limits.max_bytes
        if can_ever_fit and not self._impatient and self.ending is None:
            self._wanted = message.size
            yield self
        if self.ending is not None:
            return
        while not self.put(message):
            self.dropped += 1
            self._reports.dropped(self.subject)
            if self.limits.on_overflow == "close":
                self.end(self._overflow(message))
                return
            if self.limits.on_overflow == "drop_newest" or not can_ever_fit:
                self.gap = True
                return
            self.free_bytes += self.messages.popleft().size
            if self.messages:
                self.messages[0].gap_before = True
            else:
                self.gap = True

    async def make_room(self) -> None:
        """Let consumers run until half is gone, or lose patience with them."""
        room = self._room = trio.Event()
        try:
            for _ in range(_NAPS):
                with trio.move_on_after(_NAP):
                    await room.wait()
                if room.is_set():
                    return
            self._impatient = True
        finally:
            self._room = None

    @trio.lowlevel.enable_ki_protection
    def take(self) -> MessageT:
        message = self.messages.popleft()
        self.free_bytes += message.size
        if self._room is not None or self._impatient:
            self._note_room()
        return message

    def park(self) -> Awaitable[None]:
        """Put the current task to sleep until there may be a message or an end."""
        return self._receivers.wait()

    def mark_gap(self) -> None:
        self.gap = True

    def end(self, error: MoonlinkError | None = None) -> None:
        """Accept no more. The first ending counts."""
        if self.ending is None:
            self.ending = error or SubscriptionClosed(f"the subscription to {self.subject!r} ended")
            self._max_messages = 0
            self._receivers.wake_all()
            if self._room is not None:
                self._room.set()

    def discard(self) -> None:
        """Forget the unread messages."""
        self.messages.clear()
        self.free_bytes = self.limits.max_bytes
        self._note_room()

    def show_ending(self) -> MoonlinkError:
        """Return the ending, for a consumer that is about to see it."""
        assert self.ending is not None
        self.consumers.discard(current_task())
        if self.on_end_seen is not None:
            self.on_end_seen()
        return restate(self.ending)

    def _note_room(self) -> None:
        if not self.messages:
            self._impatient = False
        if (
            self._room is not None
            and len(self.messages) <= self.limits.max_messages // 2
            and self.free_bytes >= max(self.limits.max_bytes // 2, self._wanted)
        ):
            self._room.set()

    def _overflow(self, message: MessageT) -> SlowConsumer:
        if message.size > self.free_bytes:
            limit, option = f"{self.limits.max_bytes} bytes", "max_bytes"
        else:
            limit, option = f"{self.limits.max_messages} messages", "max_messages"
        return SlowConsumer(
            f"the mailbox for {self.subject!r} passed its limit of {limit}: "
            f"read faster, or raise it with limits=MailboxLimits({option}=...)"
        )


class Receiver(NotAwaitable, trio.abc.ReceiveChannel[MessageT]):
    """The reading side of a subscription, which several tasks may share.

    However it ends, the messages that it had accepted come first, unless it was unsubscribed.
    Then comes `SubscriptionClosed`, or the error that ended it.
    """

    __slots__ = ("_mailbox", "_opened", "_pacer")

    def __init__(self, mailbox: Mailbox[MessageT], home: Home) -> None:
        self._mailbox = mailbox
        self._pacer = Pacer(home)
        self._opened = False

    @property
    def dropped(self) -> int:
        """How many messages were dropped because the mailbox was full."""
        return self._mailbox.dropped

    @property
    def pending(self) -> int:
        """How many messages are waiting to be read."""
        return len(self._mailbox.messages)

    def receive_nowait(self) -> MessageT:
        """Take the next message, or raise `trio.WouldBlock`."""
        if self._mailbox.messages:
            return self._mailbox.take()
        if self._mailbox.ending is None:
            self._require_opened()
            raise trio.WouldBlock
        raise self._mailbox.show_ending()

    async def receive(self) -> MessageT:
        """Wait for the next message and take it. A cancelled call takes nothing."""
        await self._ready()
        return self._mailbox.take()

    async def receive_batch(self, max_messages: int) -> list[MessageT]:
        """Wait for a message, then take up to ``max_messages``. A cancelled call takes nothing."""
        require_count("max_messages", max_messages)
        await self._ready(always_yield=True)
        return [self._mailbox.take() for _ in range(min(max_messages, self.pending))]

    async def __anext__(self) -> MessageT:
        # The first half of `_ready` again, because a coroutine more costs a tenth of the speed.
        mailbox = self._mailbox
        if mailbox.messages and not self._pacer.due():
            await checkpoint_if_cancelled()
            return mailbox.take()
        try:
            await self._ready()
        except SubscriptionClosed:
            raise StopAsyncIteration from None
        return mailbox.take()

    async def _ready(self, *, always_yield: bool = False) -> None:
        mailbox, task = self._mailbox, current_task()
        mailbox.consumers.add(task)
        if mailbox.messages or mailbox.ending is not None:
            must_yield = always_yield or self._pacer.due()
            await (self._pacer.rest() if must_yield else checkpoint_if_cancelled())
        if not mailbox.messages:
            self._require_opened()
            while not mailbox.messages and mailbox.ending is None:
                await mailbox.park()
            self._pacer.begin_turn()
            if not mailbox.messages:
                raise mailbox.show_ending()

    def _require_opened(self) -> None:
        if not self._opened:
            raise RuntimeError("enter the subscription with 'async with' before using it")
