"""Cutting a source into chunks and storing them, in constant memory."""

import hashlib
import inspect
import io
import logging
import math
import os
from collections import deque
from collections.abc import AsyncIterable, Awaitable, Callable
from dataclasses import replace
from datetime import UTC, datetime
from typing import Protocol, TypeAlias, cast

import trio

from ...._common.content import Payload
from ...._common.errors import Outcome, Timeout
from ..._jetstream.publisher import Publisher, PublishTicket
from .index import ChangeInDoubt, Index, ObjectInfo, format_digest

_WINDOW_BYTES = 2 * 2**20
_WINDOW_CHUNKS = 64

_logger = logging.getLogger("moonlink")


class AsyncFile(Protocol):
    """A binary file such as `trio.open_file` returns."""

    async def read(self, size: int, /) -> bytes:
        """Return up to so many bytes, or none at the end. Cancelling it cancels the upload."""


ObjectSource: TypeAlias = Payload | AsyncFile | trio.abc.ReceiveStream | AsyncIterable[Payload]
Progress: TypeAlias = Callable[[int], object]


def _refuse_near_misses(source: object) -> None:
    if isinstance(source, os.PathLike):
        raise TypeError(
            "an object's source cannot be a path: give it the file from "
            "'async with await trio.open_file(path, \"rb\") as file'"
        )
    if isinstance(getattr(source, "wrapped", source), io.TextIOBase):
        raise TypeError(
            'an object\'s source cannot be a file in text mode: use trio.open_file(path, "rb")'
        )


def _reader(source: ObjectSource, size: int) -> Callable[[], Awaitable[Payload]]:
    """Return a function that gives the source's next bytes, and none at its end."""
    _refuse_near_misses(source)
    if isinstance(source, trio.abc.ReceiveStream):
        return lambda: source.receive_some(size)
    # Before iteration, which would cut a file into lines of any length.
    if inspect.iscoroutinefunction(read := getattr(source, "read", None)):
        return lambda: read(size)
    if isinstance(source, AsyncIterable):
        pieces = aiter(source)

        async def next_piece() -> Payload:
            async for piece in pieces:
                if piece:
                    return piece
            return b""

        return next_piece
    try:
        memoryview(source).release()  # type: ignore[arg-type]
    except TypeError:
        raise TypeError(
            "an object's source must be bytes-like, an async file, a receive stream or an async "
            f"iterable, not {type(source).__name__}: encode text, and give a file to trio.wrap_file"
        ) from None
    whole = [cast(Payload, source)]

    async def all_at_once() -> Payload:
        return whole.pop() if whole else b""

    return all_at_once


class Chunker:
    """Gives chunks of one size, whatever the size of the source's pieces."""

    def __init__(self, source: ObjectSource, size: int) -> None:
        self.size = size
        self._read = _reader(source, size)
        self._rest = memoryview(b"")
        self._exhausted = False

    async def next(self) -> bytes:
        """Return the next chunk. Only the last is short, and after it they are empty.

        The last comes only once the source has ended, so that to `reclaim` an upload which is about
        to be named never looks idle.
        """
        parts, wanted = [], self.size
        while (wanted or not self._rest) and not self._exhausted:
            if not self._rest:
                self.release()
                piece: Payload | str = await self._read()
                if isinstance(piece, str):
                    raise TypeError("an object's source must give bytes, not str: encode the text")
                self._rest = memoryview(piece).cast("B")
                self._exhausted = not self._rest
            parts.append(bytes(self._rest[:wanted]))
            self._rest = self._rest[wanted:]
            wanted -= len(parts[-1])
        return b"".join(filter(None, parts))

    def release(self) -> None:
        """Let go of the source's buffer, which cannot be resized or closed while it is viewed."""
        self._rest.release()


class Upload:
    """One `ObjectStore.put`. ``draft`` lacks only what depends on the contents."""

    def __init__(
        self, index: Index, draft: ObjectInfo, chunker: Chunker, progress: Progress | None
    ) -> None:
        self._index = index
        self._draft = draft
        self._chunker = chunker
        self._progress = progress
        self._window = max(1, min(_WINDOW_BYTES // chunker.size, _WINDOW_CHUNKS))
        self._unconfirmed: deque[tuple[PublishTicket, int]] = deque()
        self._has_stored = False
        self._stall = trio.CancelScope()  # Its deadline runs only while the server is waited for.

    async def run(self) -> ObjectInfo:
        try:
            async with self._index.js.publisher(window=self._window) as publisher:
                try:
                    with self._stall:
                        info = await self._send_chunks(publisher)
                    if self._stall.cancelled_caught:
                        raise Timeout(f"no chunk was stored for timeout={self._index.timeout:g} s")
                finally:
                    self._chunker.release()
                    await self._let_chunks_land()
            # Between two chunks, the source may have paused for any time.
            check = await self._index.count_chunks(info) if info.chunks > 1 else None
        except BaseException as error:
            await self._take_back(error)
            raise
        try:
            earlier = await self._index.change(info.name, lambda earlier: info, check=check)
        except ChangeInDoubt:
            raise
        # Not KeyboardInterrupt, which may strike after the record has been stored.
        except (Exception, trio.Cancelled) as error:
            await self._take_back(error)
            raise
        # The put has succeeded: an error would say that the earlier version still stands.
        if left := await self._index.discard_chunks(earlier):
            _logger.warning("object %r is stored, but %s", info.name, left)
        return info

    async def _take_back(self, error: BaseException) -> None:
        seconds = self._index.timeout / 4 if self._stall.cancelled_caught else math.inf
        has_chunks = self._has_stored or any(
            ticket.outcome not in (Outcome.REJECTED, Outcome.NOT_SENT)
            for ticket, _ in self._unconfirmed
        )
        if has_chunks and (left := await self._index.discard_chunks(self._draft, seconds)):
            if isinstance(error, trio.Cancelled):  # which nobody gets to read
                _logger.warning("storing object %r was cancelled, and %s", self._draft.name, left)
            else:
                error.add_note(left)

    async def _send_chunks(self, publisher: Publisher) -> ObjectInfo:
        subject = await self._index.write_prefix() + self._index.chunk_subject(self._draft.nuid)
        digest, size, chunks = hashlib.sha256(), 0, 0
        while chunk := await self._chunker.next():
            await self._confirm_all_but(self._window - 1)
            # An acknowledgement may have to wait behind the whole window.
            timeout = self._index.timeout * self._window
            self._stall.relative_deadline = self._index.timeout
            ticket = await publisher.publish(subject, chunk, timeout=timeout)
            self._stall.deadline = math.inf
            digest.update(chunk)
            size, chunks = size + len(chunk), chunks + 1
            self._unconfirmed.append((ticket, size))
        await self._confirm_all_but(0)
        return replace(
            self._draft,
            size=size,
            chunks=chunks,
            digest=format_digest(digest.digest()),
            modified=datetime.now(UTC),
        )

    async def _confirm_all_but(self, count: int) -> None:
        tickets = self._unconfirmed
        while tickets and (len(tickets) > count or tickets[0][0].done):
            ticket, size = tickets[0]
            self._stall.relative_deadline = self._index.timeout
            await ticket.confirmed()
            self._stall.deadline = math.inf
            self._has_stored = True
            tickets.popleft()
            if self._progress is not None:
                self._progress(size)

    async def _let_chunks_land(self) -> None:
        """After a failure, the purge would overtake chunks that are still on their way."""
        seconds = 0 if self._stall.cancelled_caught else self._index.timeout
        with trio.move_on_after(seconds, shield=True):
            for ticket, _ in self._unconfirmed:
                await ticket.wait()
