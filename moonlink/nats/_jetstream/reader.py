"""An endless flow of messages, which is put together from three parts round one `ConsumerInbox`.

- A *source* says where messages come from: a `Puller` or a `Pusher`.
- A *prefetch* rule says how many to ask for (``prefetch.py``).
- An *order* says what to do when they come twice, late or not at all: `AnyOrder` for a named
  consumer, whose messages are acknowledged, and `StrictOrder` for a stream that is read in order.

A reader has no task. Of the tasks that wait for a message, one at a time drives the source.
"""

import logging
import math
import sys
from collections import deque
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Protocol, Self, TypeAlias

import trio
from trio.lowlevel import checkpoint_if_cancelled

from ..._common.errors import ClientClosed, MoonlinkError, SubscriptionClosed, Unsubscribed, restate
from ..._common.events import State
from ..._common.options import require_count, require_seconds
from ..._engine.drain import Drainable, Loop
from ..._engine.tasks import WaitList
from .._core.message import Msg
from .config import ConsumerInfo
from .errors import is_transient
from .inbox import ConsumerInbox, Ending, wait_on_exit
from .message import Delivery, JetStreamMsg
from .prefetch import PacedPrefetch, Prefetch
from .sources import Puller, Pusher

_logger = logging.getLogger("moonlink")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 1.0
_HEALTHY = (Ending.SERVED, Ending.EXHAUSTED)

Source: TypeAlias = Puller | Pusher


class Order(Protocol):
    needs_acks: bool
    review_after: float
    """How long a message may be unread before it needs a `review`."""

    async def start(self, source: Source) -> Source:
        """Prepare the consumer, and return the source to go on with."""

    def note_asked(self) -> None:
        """Hear that the source has just been asked for more."""

    def accept(self, msg: Delivery, /) -> None:
        """Put a delivery into the inbox, or pass it over."""

    def note_status(self, msg: Msg, says_idle: bool) -> None:
        """Hear of something that is not a delivery."""

    def review(self, now: float) -> bool:
        """Return whether there is a first unread message, and it is fit to be handed out."""

    async def wait_for_review(self) -> None:
        """Return once that is worth asking again."""

    def note_failure(self, error: MoonlinkError) -> bool:
        """Return true if `recover` has a way round it."""

    async def recover(self, source: Source) -> Source:
        """After a bad ending, return a source that is fit to be asked, or raise."""

    def begin_closing(self) -> None:
        """Send what can be sent at once. This may be repeated."""

    async def wait_closed(self) -> None:
        """Wait for the server. This may be cancelled and called again."""

    def close(self, keep: int) -> None:
        """Let go of the subscription, and of the unread messages but for the first ``keep``.

        Those that nobody else would ever get stay too.
        """

    def leave(self) -> None:
        """Let go of everything."""


def check_limits(max_messages: int, max_bytes: int, heartbeat: float) -> None:
    require_count("max_messages", max_messages)
    require_count("max_bytes", max_bytes)
    require_seconds("heartbeat", heartbeat)
    if math.isinf(heartbeat):
        raise ValueError("heartbeat must be finite")


class Reader(Drainable):
    """Stopping has two steps: `stop` starts it, and `hand_back` or `leave` waits for the server."""

    __slots__ = (
        "_ahead",
        "_close_by",
        "_driving",
        "_end",
        "_is_closed",
        "_is_open",
        "_is_used",
        "_now",
        "_order",
        "_pace",
        "_pause",
        "_prefetch",
        "_resume_at",
        "_turn",
        "_until_none_waits",
        "_waiting",
        "api",
        "inbox",
        "is_handing_out",
        "noun",
        "pacer",
        "source",
        "unread",
    )

    def __init__(
        self, name: str, inbox: ConsumerInbox, source: Source, prefetch: Prefetch, order: Order
    ) -> None:
        super().__init__(inbox.tracker, name)
        self.api = inbox.api
        self.pacer = inbox.pacer
        self.inbox = inbox
        self.unread: deque[Delivery] = inbox.unread
        self.source = source
        self.noun = "these messages"
        """What errors call it."""
        self.is_handing_out = False
        self._prefetch = prefetch
        self._pace = prefetch if isinstance(prefetch, PacedPrefetch) else None
        self._order = order
        self._now = inbox.now
        self._turn = trio.Lock()
        self._driving = trio.CancelScope()
        self._ahead = sys.maxsize  # As it last was.
        self._waiting = 0
        self._until_none_waits = WaitList()
        self._is_used = self._is_open = self._is_closed = False
        self._close_by = math.inf
        self._end: MoonlinkError | None = None
        self._pause = self._resume_at = 0.0
        inbox.absorb = self._absorb

    @property
    def info(self) -> ConsumerInfo:
        """The consumer, as last seen."""
        return self.inbox.info

    def _absorb(self, msg: Msg) -> None:
        if (delivery := self.source.absorb(msg)) is not None:
            self._order.accept(delivery)
        else:
            self._order.note_status(msg, self.source.says_idle(msg))

    # Opening and closing.

    async def open(self) -> None:
        self.api.require_own_thread()
        if self._is_used:
            raise RuntimeError(f"{self.noun} can be entered only once")
        self.tracker.refuse_if_draining(self)
        self._is_used = True
        try:
            self.source = await self._order.start(self.source)
        except BaseException:
            await self._close()
            raise
        self._is_open = self.is_handing_out = True
        self.tracker.enter(self)

    def stop_taking(self) -> None:
        self.is_handing_out = False
        self._driving.cancel()
        if self._is_open:
            self._close_by = min(self._close_by, self._now() + self.tracker.close_timeout)
            self._order.begin_closing()

    async def hand_back(self) -> None:
        """Whoever comes first after `stop` does this: the drain, or a task that wants a message."""
        async with self._turn:
            if self._is_open and not self._is_closed:
                with trio.move_on_at(self._close_by) as self._driving:
                    await self._order.wait_closed()
            if self._is_open and not self._is_closed:  # Or else `leave` has taken over.
                self._order.close(keep=0 if self._prefetch.fetches_ahead else self._demand())
                self._is_closed = self.is_handing_out = True
                self._end = self._end or SubscriptionClosed("the client is draining")
                self.note_progress()

    async def serve_waiters(self) -> None:
        """Stop, and let the tasks that wait have the messages that are on their way to them."""
        if self._waiting and not self._prefetch.fetches_ahead:
            self._end_as_asked()
            self.stop()
            await wait_on_exit(self._wait_until_none_waits, self._time_to_close())

    async def _wait_until_none_waits(self) -> None:
        while self._waiting:
            await self._until_none_waits.wait()

    async def leave(self) -> None:
        """This finishes even under cancellation, and then soon."""
        self.api.require_own_thread()
        self.stop_taking()
        was_open, self._is_open, self._is_used = self._is_open, False, True
        self._end_as_asked()
        with trio.CancelScope(shield=True):
            await self._turn.acquire()
        try:
            if was_open:
                await self._close()
        finally:
            self._turn.release()
            self._is_closed = True
            self.note_left()

    async def _close(self) -> None:
        try:
            await wait_on_exit(self._order.wait_closed, self._time_to_close())
        finally:
            self._order.leave()

    def _time_to_close(self) -> float:
        return min(self._close_by - self._now(), self.tracker.close_timeout)

    def _end_as_asked(self) -> None:
        self._end = Unsubscribed(f"reading from {self.noun} has been stopped")

    # What the drain's tracker asks.

    def backlog(self) -> int:
        return len(self.unread) if self.is_handing_out else 0

    def is_arriving(self) -> bool:
        return not self._is_closed

    def _demand(self) -> int:
        """Return how many messages would be begun at once: by a worker, or by tasks that wait."""
        return self._waiting if self.pool is None else self.pool.free_places

    # Handing out.

    def take(self, in_batch: bool = False) -> Delivery | None:
        """Every message leaves through here, so none is handed out that has waited too long."""
        unread, order, pace = self.unread, self._order, self._pace
        if not (unread and self.is_handing_out):
            return None
        now = 0.0  # The clock is dear, and most readers have no use for it.
        if pace is not None or order.review_after != math.inf:
            now = self._now()
            if now - unread[0].received_at >= order.review_after and not order.review(now):
                return None
        msg = self.inbox.popleft()
        self.api.reports.messages_consumed += 1
        if self.pool is None and order.needs_acks:
            msg.reader = self
            self.unanswered += 1
        if self.is_stopped:
            self.extend_grace()
        if not in_batch:
            if pace is not None:
                pace.note_taken(1, now)
            if self.inbox.request is None and len(unread) * 2 <= self._ahead:
                self._top_up()
        return msg

    def take_batch(self, most: int) -> list[Delivery]:
        batch: list[Delivery] = []
        for _ in range(most):
            if (msg := self.take(True)) is None:
                break
            batch.append(msg)
        return batch

    def note_still_working(self) -> None:
        now = self._now()
        if self.backlog() and now - self.unread[0].received_at >= self._order.review_after:
            self._order.review(now)

    async def receive(self) -> Delivery:
        self.api.require_own_thread()
        await (checkpoint_if_cancelled if self.pacer.has_turn() else self.pacer.rest)()
        while (msg := self.take()) is None:
            await self._wait(1)
        self.note_receiver()
        return msg

    async def receive_batch(self, most: int) -> list[Delivery]:
        self.api.require_own_thread()
        await (checkpoint_if_cancelled if self.pacer.has_turn() else self.pacer.rest)()
        while not (batch := self.take_batch(most)):
            await self._wait(most)
        self.note_receiver()
        if self._pace is not None:
            self._pace.note_taken(len(batch), self._now())
        self._top_up()
        return batch

    def receive_nowait(self) -> Delivery:
        self.api.require_own_thread()
        if (msg := self.take()) is not None:
            self.note_receiver()
            return msg
        if not self.backlog():
            self._raise_if_ended()
            self._top_up(at_least=1)
        raise trio.WouldBlock

    def _raise_if_ended(self) -> None:
        if self._end is not None:
            self.note_end_seen()
            raise restate(self._end)
        if not self._is_open:
            raise RuntimeError(f"enter {self.noun} with async with before reading")

    # Driving the source.

    def _top_up(self, at_least: int = 0) -> None:
        """Ask for more once half is read, so that it arrives before it is needed."""
        inbox, self._ahead = self.inbox, self._prefetch.ahead(self._demand())
        goal, unread = min(max(self._ahead, at_least), inbox.max_messages), len(self.unread)
        if not goal or unread * 2 > goal or inbox.unread_bytes * 2 > inbox.max_bytes:
            return
        if inbox.request is not None or inbox.subscription is None or inbox.ending not in _HEALTHY:
            return
        if self._end is None and not (self._turn.locked() or self.is_stopped):
            self.source.ask_nowait(goal - unread, inbox.max_bytes - inbox.unread_bytes)
            self._order.note_asked()
            self.pacer.end_turn()  # which lets the pull out

    async def _wait(self, batch_size: int) -> None:
        """Return once there is a backlog, or raise the end."""
        if self._pace is not None:
            self._pace.note_waiting(batch_size, self._now(), others=self._waiting)
        self._waiting += 1
        try:
            if self.backlog():
                await self._order.wait_for_review()
            while not self.backlog():
                if self.is_stopped and self._is_open and not self._is_closed:
                    await self.hand_back()
                    continue
                self._raise_if_ended()
                async with self._turn:
                    with trio.CancelScope() as self._driving:
                        await self._drive()
        finally:
            self._waiting -= 1
            if self._pace is not None:
                self._pace.note_waited(self._now(), others=self._waiting)
            if self._until_none_waits:
                self._until_none_waits.wake_all()

    async def _drive(self) -> None:
        while self._end is None and not (self.unread or self.is_stopped):
            try:
                await self._step()
            except MoonlinkError as error:
                self._note_failure(error)

    async def _step(self) -> None:
        inbox = self.inbox
        if inbox.request is not None:
            await self.source.listen()
            if inbox.ending is Ending.INTERRUPTED:
                self._back_off(inbox.status)
            elif self.unread or inbox.ending is Ending.EXHAUSTED:
                self._pause = 0.0
        elif self._now() < self._resume_at:
            await trio.sleep_until(self._resume_at)
        elif inbox.ending not in _HEALTHY and inbox.ending is not Ending.TOO_LARGE:
            self.source = await self._order.recover(self.source)
        elif inbox.subscription is None:
            await self.source.subscribe()
        elif inbox.ending is Ending.TOO_LARGE:
            await self.source.ask(1, None)
            self._order.note_asked()
        else:
            demand = max(self._demand(), 1 if self._pace is None else self._pace.batch_size)
            wanted = max(self._prefetch.ahead(demand), demand)
            await self.source.ask(min(wanted, inbox.max_messages), inbox.max_bytes)
            self._order.note_asked()

    def _note_failure(self, error: MoonlinkError) -> None:
        if isinstance(error, ClientClosed):
            self._end = SubscriptionClosed("the client was closed")
        elif self.api.nc.state is State.CLOSED:
            self._end = error
        elif self._order.note_failure(error):
            pass
        elif is_transient(error):
            self._back_off(str(error))
        else:
            self._end = error

    def _back_off(self, reason: str) -> None:
        info = self.info
        is_lasting = self._pause < _LONGEST_PAUSE <= 2 * self._pause  # true once in an outage
        level = logging.WARNING if is_lasting else logging.DEBUG
        _logger.log(level, "waiting for consumer %s of %s: %s", info.name, info.stream_name, reason)
        self._pause = min(2 * self._pause or _FIRST_PAUSE, _LONGEST_PAUSE)
        self._resume_at = self._now() + self._pause


class MessageChannel(trio.abc.ReceiveChannel[JetStreamMsg]):
    """A `Reader` as its user sees it."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader

    @property
    def pending(self) -> int:
        """How many messages have arrived and are not yet read."""
        return self._reader.backlog()

    async def receive(self) -> JetStreamMsg:
        """Return the next message, waiting through reconnects and elections if need be.

        After an error, the messages that had arrived come first. After `aclose` or a drain this
        raises `SubscriptionClosed`, which ends ``async for``. A cancelled call takes nothing.
        """
        return await self._reader.receive()

    def receive_nowait(self) -> JetStreamMsg:
        """Return a message that has already arrived, or raise `trio.WouldBlock`.

        It cannot stand in for `receive` for good: only a call that may wait resumes after a
        reconnect, or finds that the consumer is gone.
        """
        return self._reader.receive_nowait()

    async def receive_batch(self, max_messages: int) -> list[JetStreamMsg]:
        """Wait for one message, and return it with those that have arrived behind it.

        A cancelled call takes nothing.
        """
        require_count("max_messages", max_messages)
        return [*await self._reader.receive_batch(max_messages)]

    def __aiter__(self) -> AsyncIterator[JetStreamMsg]:  # type: ignore[override]
        self._reader.api.require_own_thread()
        return Loop(self._reader, self._next)

    async def _next(self) -> JetStreamMsg:
        reader = self._reader
        if reader.unread and reader.pacer.has_turn():
            await checkpoint_if_cancelled()  # as `receive`, less one coroutine
            if (msg := reader.take()) is not None:
                return msg
        try:
            return await reader.receive()
        except SubscriptionClosed:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """Stop reading, as leaving the block does. Tasks that wait for a message see the end.

        If nothing is fetched ahead, a task first gets the message that is already on its way to
        it. This waits for the server for at most ``close_timeout``. If it is cancelled it still
        finishes, in about a second at most.
        """
        self._reader.api.require_own_thread()
        await self._reader.serve_waiters()
        await self._reader.leave()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        await self._reader.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._reader.leave()
