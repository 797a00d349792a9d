"""The reading side of a feed, which `Messages` and `OrderedMessages` share."""

from types import TracebackType
from typing import Self

import trio
from trio.lowlevel import checkpoint_if_cancelled, current_task

from ..._common.errors import SubscriptionClosed
from ..._common.options import require_count
from ..._engine.pacing import clock
from .feed import Feed
from .message import JetStreamMsg


class Reader(trio.abc.ReceiveChannel[JetStreamMsg]):
    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._home = feed.api.nc._home

    @property
    def pending(self) -> int:
        """How many messages have arrived and are not yet read."""
        return self._feed.backlog()

    async def receive(self) -> JetStreamMsg:
        """Return the next message, waiting through reconnects and elections if need be.

        After an error, the messages that had arrived come first. After `aclose` or a drain this
        raises `SubscriptionClosed`, which ends ``async for``. A cancelled call takes nothing.
        """
        return await self._receive(1)

    async def _receive(self, wanted: int) -> JetStreamMsg:
        self._home.require()
        feed, hand = self._feed, self._feed.ask_for(wanted)
        await (checkpoint_if_cancelled if clock() < next(feed.pacer.turn, 0) else feed.pacer.rest)()
        if not feed.backlog():
            await feed.wait()
        return feed.take(hand)

    def receive_nowait(self) -> JetStreamMsg:
        """Return a message that has already arrived, or raise `trio.WouldBlock`.

        It cannot stand in for `receive` for good: only a call that may wait resumes after a
        reconnect, or finds that the consumer is gone.
        """
        self._home.require()
        feed, hand = self._feed, self._feed.ask_for(1)
        if feed.backlog():
            return feed.take(hand)
        feed.raise_if_ended()
        feed.top_up(at_least=1)
        raise trio.WouldBlock

    async def receive_batch(self, max_messages: int) -> list[JetStreamMsg]:
        """Wait for one message, and return it with those that have arrived behind it.

        A cancelled call takes nothing.
        """
        require_count("max_messages", max_messages)
        batch = [await self._receive(max_messages)]
        hand = self._feed.hand()
        for _ in range(min(self.pending, max_messages - 1)):
            hand.held = None
            batch.append(self._feed.take(hand))
        hand.held = tuple(batch)
        return batch

    def __aiter__(self) -> Self:
        self._feed.mark_iterated()
        return self

    async def __anext__(self) -> JetStreamMsg:
        feed = self._feed
        if feed.is_handing_out and feed.source.messages and clock() < next(feed.pacer.turn, 0):
            await checkpoint_if_cancelled()  # as `receive`, less one coroutine
            return feed.take(feed.hands.get(current_task()) or feed.hand())
        try:
            return await self._receive(1)
        except SubscriptionClosed:
            raise StopAsyncIteration from None

    async def aclose(self) -> None:
        """Stop reading, as leaving the block does. Tasks that wait for a message see the end.

        This finishes even if it is cancelled, in well under a second.
        """
        await self._feed.leave()
        await trio.lowlevel.checkpoint()

    async def __aenter__(self) -> Self:
        await self._feed.open()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._feed.leave()
