"""Reading an object, as a stream of bytes or into a file."""

import hashlib
import operator
import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path
from types import TracebackType
from typing import BinaryIO, Self

import trio

from ...._common.errors import MoonlinkError, SubscriptionClosed, restate
from ..._jetstream.errors import JetStreamError
from ..._jetstream.ordered import OrderedReader
from .index import CorruptObject, Index, ObjectInfo, ObjectReplaced, format_digest
from .upload import Progress

_WAIT_FOR_A_RECORD = 0.1  # Whoever deletes an object may remove its chunks first.


class ObjectReader(trio.abc.ReceiveStream):
    """An object's contents, as a `trio.abc.ReceiveStream`. Made by `ObjectStore.open`."""

    _info: ObjectInfo

    def __init__(self, index: Index, name: str, progress: Progress | None) -> None:
        self._index = index
        self._name = name
        self._progress = progress
        self._chunks: OrderedReader | None = None
        self._digest = hashlib.sha256()
        self._received = 0
        self._rest = memoryview(b"")
        self._failure: MoonlinkError | None = None
        self._entered = False
        self._open = False
        self._busy = False

    @property
    def info(self) -> ObjectInfo:
        """The version that is being read. For a link, that of the object it points to."""
        return self._info

    async def receive_some(self, max_bytes: int | None = None) -> bytes:
        """Return the next bytes, or none at the end. A cancelled call takes nothing.

        The last chunk is handed out only if the whole object matches its digest; otherwise this
        raises `CorruptObject`. It raises `ObjectReplaced` if the rest is gone because the object
        was overwritten or deleted. Reading carries on across a reconnect or a restart.
        """
        if max_bytes is not None and operator.index(max_bytes) < 1:
            raise ValueError(f"max_bytes must be at least 1, not {max_bytes}")
        if self._busy:
            raise trio.BusyResourceError("another task is reading this object")
        self._busy = True
        try:
            await trio.lowlevel.checkpoint()
            self._require_usable()
            while not self._rest and self._received < self._info.size:
                await self._fetch()
                self._require_usable()
        finally:
            self._busy = False
        piece = self._rest[:max_bytes]
        self._rest = self._rest[len(piece) :]
        chunk = piece.obj  # A whole one needs no copy.
        return chunk if type(chunk) is bytes and len(chunk) == len(piece) else bytes(piece)

    async def aclose(self) -> None:
        """Stop reading, as leaving the block does. This finishes even if it is cancelled."""
        await self.__aexit__(None, None, None)
        await trio.lowlevel.checkpoint()

    def _require_usable(self) -> None:
        if not self._open:
            raise trio.ClosedResourceError("an object is read only inside its async with block")
        if self._failure is not None:
            raise restate(self._failure)

    async def _fetch(self) -> None:
        assert self._chunks is not None
        self._chunks.let_go_if_complete()
        try:
            msg = await self._chunks.next_in_backlog()
        except StopAsyncIteration:
            self._failure = await self._explain_missing_chunks()
            return
        except SubscriptionClosed as closed:
            # That is an end of channel, which must not pass for the end of the object.
            raise trio.ClosedResourceError(f"reading {self._name!r} was cut short") from closed
        self._digest.update(msg.data)
        self._received += len(msg.data)
        if self._received >= self._info.size and not self._matches():
            self._failure = self._corrupt("its contents do not match its digest")
            return
        self._rest = memoryview(msg.data)
        if self._progress is not None:
            self._progress(self._received)

    def _matches(self) -> bool:
        # Some clients have spelt the algorithm in lower case, or left the padding out.
        actual, stated = format_digest(self._digest.digest()), self._info.digest
        return actual.partition("=")[2].rstrip("=") == stated.partition("=")[2].rstrip("=")

    async def _explain_missing_chunks(self) -> MoonlinkError:
        await trio.sleep(_WAIT_FOR_A_RECORD)
        now = await self._index.find(self._info.name)
        if now is not None and now.nuid == self._info.nuid:
            return self._corrupt("some of its chunks are missing")
        return ObjectReplaced(f"{self._label()} was overwritten or deleted while it was being read")

    def _corrupt(self, fault: str) -> CorruptObject:
        return CorruptObject(f"{self._label()} is corrupt: {fault}")

    def _label(self) -> str:
        return f"object {self._info.name!r} of {self._index.bucket!r}"

    async def _resolve(self) -> ObjectInfo:
        info = self._index.require(self._name, await self._index.find(self._name))
        if info.link is None:
            return info
        if not info.link.name:
            raise JetStreamError(f"{self._name!r} links to the whole store {info.link.bucket!r}")
        self._index = Index(self._index.js, info.link.bucket)
        return await self._index.link_target(info.link.name)

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError("an object reader can be entered only once")
        self._entered = True
        self._info = await self._resolve()
        if self._info.size:  # an empty object has no chunk to wait for
            index = self._index
            self._chunks = index.bucket_stream.reader([index.chunk_subject(self._info.nuid)], "all")
            self._chunks.reader.ends_by_itself = True
            await self._chunks.__aenter__()
        self._open = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._open = False
        if self._chunks is not None:
            await self._chunks.__aexit__(kind, error, traceback)


# Writing a file that appears whole or not at all.
#
# It is written as a draft beside its destination, since only a rename within one file system is
# atomic. Its writer keeps the draft locked, and a lock ends with its process. So a draft that is
# not locked was left by a killed download, and the next one into that folder removes it.


_DRAFT = re.compile(r"\.moonlink-[0-9a-f]{16}\.part")


async def write_whole(path: trio.Path, pieces: trio.abc.ReceiveStream) -> None:
    folder = Path(path.parent)
    await trio.to_thread.run_sync(_remove_abandoned_drafts, folder)
    file = trio.wrap_file(await trio.to_thread.run_sync(_open_draft, folder))
    draft = trio.Path(file.name)
    try:
        with suppress(FileNotFoundError):  # A private file must stay private.
            await trio.to_thread.run_sync(shutil.copymode, path, draft)
        async for piece in pieces:
            await file.write(piece)
        await file.flush()
        await trio.to_thread.run_sync(os.fsync, file.fileno())
        await draft.replace(path)
    except BaseException:
        with trio.CancelScope(shield=True):
            await draft.unlink(missing_ok=True)
        raise
    finally:
        with trio.CancelScope(shield=True):
            await file.aclose()


def _open_draft(folder: Path) -> BinaryIO:
    import fcntl  # Not every system has it, and only a download needs it.

    while True:
        draft = folder / f".moonlink-{secrets.token_hex(8)}.part"
        file = draft.open("xb")
        with suppress(OSError):  # Where nobody can lock, nobody removes drafts either.
            fcntl.flock(file, fcntl.LOCK_EX)
        if draft.exists():  # Before it was locked, it looked abandoned.
            return file
        file.close()


def _remove_abandoned_drafts(folder: Path) -> None:
    import fcntl

    with suppress(PermissionError):  # A folder may take files and refuse to list them.
        for name in filter(_DRAFT.fullmatch, os.listdir(folder)):
            with suppress(OSError):  # It is locked, has just gone, or is another user's.
                draft = os.open(folder / name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
                try:
                    fcntl.flock(draft, fcntl.LOCK_SH | fcntl.LOCK_NB)
                    (folder / name).unlink()
                finally:
                    os.close(draft)
