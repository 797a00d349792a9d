"""Following a bucket: first what it holds, then what changes.

A key that is overwritten before its turn moves to the end of the stream, behind any number of
other writes. So counting entries ends the first part too early, and waiting until none is pending
never ends it while writers are faster than the reader. A watcher therefore indexes the subjects on
entry, at full speed and of headers only, and has caught up once it has seen each of those keys. A
key that is not where the index had it has either moved or expired, and another index tells which.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from datetime import datetime
from types import TracebackType
from typing import Self, TypeVar

import trio

from ..._common.errors import MoonlinkError
from ..._common.options import require_count
from ..._engine.drain import Drainable, Loop
from .._jetstream.config import DeliverPolicy
from .._jetstream.errors import is_transient
from .._jetstream.message import JetStreamMsg
from .buckets import BucketStream

_PAUSE = 0.1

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
        bucket_stream: BucketStream,
        subjects: list[str],
        parse: Callable[[JetStreamMsg], _T | None],
        *,
        updates_only: bool = False,
        include_history: bool = False,
        headers_only: bool = False,
        from_revision: int | None = None,
    ) -> None:
        if updates_only and include_history:
            raise ValueError("give either updates_only or include_history")
        if from_revision is not None:
            require_count("from_revision", from_revision)
            if updates_only:
                raise ValueError("give either updates_only or from_revision")
        start: DeliverPolicy = "all" if include_history else "last_per_subject"
        self._messages = bucket_stream.reader(
            subjects, "new" if updates_only else from_revision or start, headers_only=headers_only
        )
        self._order = self._messages.order
        self._messages.reader.noun = "this watcher"
        self._bucket_stream = bucket_stream
        self._subjects = subjects
        self._parse = parse
        self._updates_only = updates_only
        self._headers_only = headers_only
        self._owed: dict[str, int] = {}  # Where each key that has not been seen yet last was.
        self._position = (from_revision or 1) - 1
        self._review_at = 0
        self._is_entered = False

    def initial(self) -> AsyncIterator[_T]:
        """Iterate over what was there when the block was entered, and then stop.

        It has every key that was there and has not expired since. One that was overwritten before
        its turn comes with its newer value, behind the changes that precede that. A key may thus
        come more than once, and its last entry counts. Iterating over the watcher itself goes on
        from there. A deleted key comes too, as its deletion, unless ``ignore_deletes`` is set.
        A cancelled step takes nothing.
        """
        return _Initial(self._messages.reader, self._next_initial)

    async def receive(self) -> _T:
        """Wait for the next entry, initial or not. A cancelled call takes nothing."""
        while (item := self._accept(await self._messages.receive())) is None:
            pass
        return item

    def receive_nowait(self) -> _T:
        """Return an entry that has already arrived, or raise `trio.WouldBlock`."""
        while (item := self._accept(self._messages.receive_nowait())) is None:
            pass
        return item

    async def aclose(self) -> None:
        """Stop watching, as leaving the block does. This finishes even if it is cancelled."""
        await self._messages.aclose()

    def __aiter__(self) -> AsyncIterator[_T]:  # type: ignore[override]
        return Loop(self._messages.reader, self.__anext__)

    async def _next_initial(self) -> _T:
        while self._owed or not self._is_entered:
            msg: JetStreamMsg | None = None
            if self._position < self._review_at or not self._is_entered:
                with suppress(StopAsyncIteration):
                    msg = await self._messages.next_in_backlog()
            if msg is None and not await self._review():
                with trio.move_on_after(_PAUSE):  # Receiving waits the outage out, or raises.
                    msg = await self._messages.receive()
            if msg is not None and (item := self._accept(msg)) is not None:
                return item
        await trio.lowlevel.checkpoint()
        raise StopAsyncIteration

    async def _review(self) -> bool:
        """Find out where the missing keys are now. Return false in an outage."""
        try:
            found = (await self._bucket_stream.index(self._subjects, after=self._position)).last
        except MoonlinkError as error:
            if not is_transient(error):
                raise
            return False
        self._owed = {subject: found[subject] for subject in self._owed if subject in found}
        self._review_at = max(self._owed.values(), default=0)
        self._order.catch_up.extend(self._review_at, self._order.position)
        return True

    def _accept(self, msg: JetStreamMsg) -> _T | None:
        self._position = seq = msg.metadata.stream_seq
        if seq >= self._owed.get(msg.subject, 0):
            self._owed.pop(msg.subject, None)
        elif self._is_from_snapshot(msg):
            return None  # A node that lags took it for the key's last.
        return self._parse(msg)

    def _is_from_snapshot(self, msg: JetStreamMsg) -> bool:
        first = self._order.first
        is_snapshot = first.config.deliver_policy == "last_per_subject"
        return is_snapshot and msg.metadata.consumer == first.name

    async def __aenter__(self) -> Self:
        if not self._updates_only:
            index = await self._bucket_stream.index(self._subjects, after=self._position)
            self._owed = index.last
            self._order.largest = 0 if self._headers_only else index.largest
            self._review_at = max(self._owed.values(), default=0)
        await self._messages.__aenter__()
        self._is_entered = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._messages.__aexit__(kind, error, traceback)


class _Initial(AsyncIterator[_T]):
    """Not a generator, which one timeout would finish and a ``break`` would leave open."""

    def __init__(self, source: Drainable, step: Callable[[], Awaitable[_T]]) -> None:
        self._source = source
        self._step = step

    def __aiter__(self) -> AsyncIterator[_T]:
        return Loop(self._source, self._step)

    async def __anext__(self) -> _T:
        return await self._step()


def opened_at(watcher: Watcher[_T]) -> datetime:
    """By the server's clock."""
    return watcher._order.first.created  # noqa: SLF001


def keep_through_drains(watcher: Watcher[_T]) -> None:
    reader = watcher._messages.reader  # noqa: SLF001
    reader.tracker.ignore(reader)
