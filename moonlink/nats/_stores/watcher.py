"""Following a bucket: first what it holds, then what changes.

Where the first part ends cannot be read from the server's count of pending messages. A key that
is overwritten before its turn moves to the end of the stream, behind any number of other writes,
so counting ends too early; and waiting for a count of zero never ends while writers are faster
than the reader. So a watcher notes on entry which keys there are and which message is the last,
and has caught up once it has seen every one of those keys and passed that message. A key that is
still missing by then has either moved or expired, and the server is asked which.
"""

import math
from collections.abc import AsyncIterator, Callable
from datetime import datetime
from types import TracebackType
from typing import Self, TypeVar

import trio

from .._jetstream.config import DeliverPolicy
from .._jetstream.context import Streams
from .._jetstream.message import JetStreamMsg
from .cursor import Cursor, unless_transient

_T = TypeVar("_T")


class Watcher(trio.abc.ReceiveChannel[_T]):
    """What a bucket holds, and then each change. Made by `KeyValue.watch` or `ObjectStore.watch`.

    Enter it with ``async with``. It is a `trio.abc.ReceiveChannel` that fetches only as fast as it
    is read, so it never overflows, and it resumes where it was after a reconnect or a restart.
    It raises `StreamNotFound` once the bucket is deleted, also if it has been created again.
    Leaving its block, also by cancellation, removes its consumer from the server.
    """

    def __init__(
        self,
        js: Streams,
        stream: str,
        subjects: list[str],
        parse: Callable[[JetStreamMsg], _T | None],
        *,
        updates_only: bool = False,
        include_history: bool = False,
        headers_only: bool = False,
    ) -> None:
        if updates_only and include_history:
            raise ValueError("give either updates_only or include_history")
        start: DeliverPolicy = "all" if include_history else "last_per_subject"
        self._cursor = Cursor(
            js, stream, subjects, start="new" if updates_only else start, headers_only=headers_only
        )
        self._cursor.feed.noun = "this watcher"
        self._parse = parse
        self._updates_only = updates_only
        self._owed: dict[str, int] = {}  # How many entries each key had on entry, less those seen.
        self._horizon = 0
        self._review_at = math.inf
        self._caught_up = False

    def initial(self) -> AsyncIterator[_T]:
        """Iterate over what was there when the block was entered, and then stop.

        It has every key that was there and has not expired since. One that was overwritten before
        its turn comes with its newer value, behind the changes that precede that. A key may thus
        come more than once, and its last entry counts. Iterating over the watcher itself goes on
        from there. A deleted key comes too, as its deletion, unless ``ignore_deletes`` is set.
        A cancelled step takes nothing.
        """
        return _Initial(self)

    async def receive(self) -> _T:
        """Wait for the next entry, initial or not. A cancelled call takes nothing."""
        cursor = self._cursor
        while (item := self._accept(cursor.advance(await cursor.messages.receive()))) is None:
            pass
        return item

    def receive_nowait(self) -> _T:
        """Return an entry that has already arrived, or raise `trio.WouldBlock`."""
        cursor = self._cursor
        while (item := self._accept(cursor.advance(cursor.messages.receive_nowait()))) is None:
            pass
        return item

    async def aclose(self) -> None:
        """Stop watching, as leaving the block does. This finishes even if it is cancelled."""
        await self._cursor.messages.aclose()

    def __aiter__(self) -> Self:
        self._cursor.feed.mark_iterated()
        return self

    def _opened_at(self) -> datetime:
        """By the server's clock."""
        return self._cursor.feed.first.created

    def _briefly(self) -> Self:
        self._cursor.feed.mark_brief()
        return self

    async def _next_initial(self) -> _T:
        while not self._caught_up:
            if self._cursor.position >= self._review_at:
                with unless_transient():
                    await self._forget_expired()
                    continue
            msg = await self._cursor.next_stored()
            if msg is None:
                self._owed.clear()
                self._caught_up = True
            elif (item := self._accept(msg)) is not None:
                return item
        await trio.lowlevel.checkpoint()
        raise StopAsyncIteration

    async def _forget_expired(self) -> None:
        """Stop waiting for missing keys, up to the first one that is still to come."""
        cursor = self._cursor
        if await cursor.latest() <= cursor.position:
            self._owed.clear()
        for subject in list(self._owed):
            if (due := await cursor.latest(subject)) > cursor.position:
                self._review_at = due
                break
            self._owed.pop(subject, None)
        self._note_progress()

    def _accept(self, msg: JetStreamMsg) -> _T | None:
        unseen = self._owed.pop(msg.subject, 1) - 1
        if unseen and self._cursor.position < self._horizon and not self._cursor.in_snapshot(msg):
            # It may be a superseded entry, and the one that counts may yet move.
            self._owed[msg.subject] = unseen
        self._note_progress()
        return self._parse(msg)

    def _note_progress(self) -> None:
        self._caught_up |= not self._owed and self._cursor.position >= self._horizon

    async def __aenter__(self) -> Self:
        cursor = self._cursor
        if not self._updates_only:
            for subject in cursor.subjects:
                info = await cursor.js.stream_info(cursor.stream, subjects_filter=subject)
                self._owed.update(info.state.subjects)
            self._horizon = self._review_at = await cursor.latest() if self._owed else 0
        await cursor.messages.__aenter__()
        self._note_progress()
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._cursor.messages.__aexit__(kind, error, traceback)


class _Initial(AsyncIterator[_T]):
    """Not a generator, which one timeout would finish and a ``break`` would leave open."""

    def __init__(self, watcher: Watcher[_T]) -> None:
        self._watcher = watcher

    async def __anext__(self) -> _T:
        return await self._watcher._next_initial()
