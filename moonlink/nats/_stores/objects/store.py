"""Object stores: using one, and creating, listing and deleting them."""

from __future__ import annotations

import builtins
import os
import secrets
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import TypeVar, Unpack

import trio

from ...._common.content import Headers, HeadersLike
from ...._common.errors import Outcome
from ...._common.options import require_count, require_instance, require_seconds
from ..._core.client import checked_metadata
from ..._jetstream.config import StreamConfig, require_known_options
from ..._jetstream.context import Streams
from ..._jetstream.errors import AlreadyExists, JetStreamError
from ..._jetstream.message import JetStreamMsg
from ..buckets import (
    BucketOptions,
    BucketStatus,
    create_bucket,
    ensure_bucket,
    given_settings,
    is_full,
    speaking_of,
    stream_name,
    update_bucket,
)
from ..watcher import Watcher
from .index import (
    STREAM_PREFIX,
    CorruptObject,
    Index,
    ObjectInfo,
    ObjectLink,
    ObjectReplaced,
    encode_name,
    reclaim,
    rename,
    salvage_info,
)
from .reader import ObjectReader, write_whole
from .upload import Chunker, ObjectSource, Progress, Upload

_CHUNK_SIZE = 128 * 1024
_REREADS = 2

_T = TypeVar("_T")


class ObjectStore:
    """Named objects of any size. Made by `JetStream.create_object_store` or `.object_store`.

    It holds no resources, and any number of tasks may share it. Cancelling a read leaves nothing
    behind. A change that raises or is cancelled has not happened, unless the error's ``outcome``
    says otherwise; even then, the name has either its earlier version or the new one, whole. A
    cancellation that comes during a change's last step is put off until that is done.
    """

    def __init__(self, index: Index) -> None:
        self._index = index

    @property
    def bucket(self) -> str:
        """The store's name."""
        return self._index.bucket

    async def status(self) -> BucketStatus:
        """Ask the server for the store's settings and size. Safe to cancel."""
        return BucketStatus(await self._index.js.stream_info(self._index.stream))

    async def put(
        self,
        name: str,
        source: ObjectSource,
        *,
        description: str = "",
        headers: HeadersLike | None = None,
        metadata: Mapping[str, str] | None = None,
        chunk_size: int | None = None,
        progress: Progress | None = None,
    ) -> ObjectInfo:
        """Store an object in constant memory, in place of any earlier one of that name.

        It raises `Timeout` once no chunk has been stored for the `JetStream`'s ``timeout``.

        If it fails or is cancelled, the earlier version stays whole, and this removes its own
        chunks before it raises. If the server cannot be reached, that takes up to three times the
        `JetStream`'s ``timeout``, and a note on the error says that chunks are left. `reclaim`
        removes those, and the chunks of a process that was killed.

        Args:
            name: Any text that is not empty.
            source: Bytes, an async binary file, a `trio.abc.ReceiveStream`, or an async iterable
                of bytes. It is read to its end, and not closed.
            description: Kept with the object.
            headers: Kept with the object.
            metadata: Kept with the object.
            chunk_size: By default 128 KiB, or the server's ``max_payload`` if that is less.
            progress: A plain function that is given the number of bytes stored so far.
        """
        api = self._index.api
        api.require_own_thread()
        require_instance("description", description, str)
        if chunk_size is None:
            chunk_size = min(_CHUNK_SIZE, api.nc.max_payload)
        require_count("chunk_size", chunk_size)
        draft = replace(
            self._draft(name),
            description=description,
            headers=Headers(headers or ()),
            metadata=checked_metadata(metadata),
            chunk_size=chunk_size,
        )
        try:
            return await Upload(self._index, draft, Chunker(source, chunk_size), progress).run()
        except JetStreamError as error:
            if not is_full(error):
                raise
            raise JetStreamError(
                f"store {self.bucket!r} is full: delete objects, or remove what killed uploads "
                f"have left with reclaim(older_than=...). The cause: {error}",
                code=error.code,
                err_code=error.err_code,
                outcome=error.outcome,
            ) from error

    def open(self, name: str, *, progress: Progress | None = None) -> ObjectReader:
        """Read an object in constant memory: ``async with store.open(name) as stream``.

        Entry follows a link, and raises `ObjectNotFound` if there is nothing to read. Leaving,
        also by cancellation, removes the reader's consumer from the server. ``progress`` is a
        plain function that is given the number of bytes read so far.
        """
        encode_name(name)
        return ObjectReader(self._index, name, progress)

    async def get(self, name: str, *, progress: Progress | None = None) -> bytes:
        """Return an object's contents, checked against its digest, or raise `ObjectNotFound`.

        If the object is overwritten meanwhile this starts again, and the third time raises
        `ObjectReplaced`. Safe to cancel.
        """
        return await _rereading(lambda: self._read_whole(name, progress))

    async def download(
        self, name: str, path: str | os.PathLike[str], *, progress: Progress | None = None
    ) -> ObjectInfo:
        """Write an object to a file in constant memory, and return the version that was written.

        The file appears, in place of any earlier one, only once it is whole, matches the digest and
        is on disk. If this fails or is cancelled, ``path`` is as it was and no other file is left.
        A killed process leaves a hidden file, which the next download into that folder removes.
        It starts again as `get` does.
        """
        target = trio.Path(path)

        async def save() -> ObjectInfo:
            async with self.open(name, progress=progress) as stream:
                await write_whole(target, stream)
                return stream.info

        return await _rereading(save)

    async def update(
        self,
        name: str,
        *,
        new_name: str | None = None,
        description: str | None = None,
        headers: HeadersLike | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> ObjectInfo:
        """Change what is given of an object or a link, without sending its data again.

        Raises `ObjectNotFound`, `AlreadyExists` if ``new_name`` is taken, and `ObjectReplaced` if
        somebody changes the object while it is being renamed. Links to the old name do not follow.
        In a store with a ``ttl`` it raises `JetStreamError` for an object that has data, which
        would expire before its new record. A cancelled call has changed nothing.
        """
        index = self._index
        if description is not None:
            require_instance("description", description, str)
        if new_name is not None:
            encode_name(new_name)
        new_headers = None if headers is None else Headers(headers)
        new_metadata = None if metadata is None else checked_metadata(metadata)
        encode_name(name)
        expires = bool((await self.status()).ttl)

        def revised(earlier: ObjectInfo | None) -> ObjectInfo:
            info = index.require(name, earlier)
            if info.malformed:
                raise CorruptObject(f"the record of {name!r} of {self.bucket!r} cannot be read")
            if expires and info.size:
                raise JetStreamError(
                    f"store {self.bucket!r} has a ttl, so an update would keep {name!r} listed "
                    "after its data had expired: put it again instead"
                )
            return replace(
                info,
                name=new_name or name,
                description=info.description if description is None else description,
                headers=info.headers if new_headers is None else new_headers,
                metadata=info.metadata if new_metadata is None else new_metadata,
                modified=datetime.now(UTC),
            )

        if new_name in (None, name):
            return revised(await index.change(name, revised))
        old = await self.info(name)
        new = revised(old)
        await rename(index, old, new)
        return new

    async def seal(self) -> None:
        """Make the store read-only, for good. If it is cancelled, the store may be sealed."""
        await self._index.js.update_stream(StreamConfig(name=self._index.stream, sealed=True))

    async def info(self, name: str) -> ObjectInfo:
        """Describe an object, or a link itself, or raise `ObjectNotFound`. Safe to cancel."""
        return self._index.require(name, await self._index.find(name))

    async def list(self) -> builtins.list[ObjectInfo]:
        """Describe every object and link, sorted by name.

        None that exists throughout the call is missing, whatever is written meanwhile. One whose
        record cannot be read has ``malformed`` set.

        Safe to cancel.
        """
        index = self._index
        async with index.bucket_stream.everything(
            [index.all_records], "last_per_subject"
        ) as records:
            latest = {info.name: info async for msg in records if (info := _info_in(msg))}
        return [latest[name] for name in sorted(latest) if not latest[name].deleted]

    def watch(
        self, *, updates_only: bool = False, ignore_deletes: bool = False
    ) -> Watcher[ObjectInfo]:
        """Follow the store, in an ``async with``: first what it holds, then every change.

        The options are those of `KeyValue.watch`. A record that cannot be read comes with
        ``malformed`` set.
        """

        def parse(msg: JetStreamMsg) -> ObjectInfo | None:
            info = _info_in(msg)
            return None if ignore_deletes and info.deleted else info

        index = self._index
        return Watcher(index.bucket_stream, [index.all_records], parse, updates_only=updates_only)

    async def delete(self, name: str) -> None:
        """Remove an object, or a link itself, or raise `ObjectNotFound`.

        If the object is deleted but its chunks cannot be removed, this raises `JetStreamError`
        with the outcome ``CONFIRMED``. A cancelled call has changed nothing.
        """

        def deletion(earlier: ObjectInfo | None) -> ObjectInfo:
            info = self._index.require(name, earlier)
            return replace(info, deleted=True, size=0, chunks=0, digest="")

        earlier = await self._index.change(name, deletion)
        if left := await self._index.discard_chunks(earlier):
            raise JetStreamError(
                f"object {name!r} of {self.bucket!r} is deleted, but {left}",
                outcome=Outcome.CONFIRMED,
            )

    async def reclaim(self, *, older_than: float) -> int:
        """Remove the chunks that no object names, as a killed `put` leaves. Return how many.

        An upload that is under way has no name yet either. So this spares each one whose latest
        chunk is less than ``older_than`` seconds old, by the server's clock. One that has paused
        for longer loses its chunks, and its `put` raises.

        It raises `CorruptObject`, and removes nothing, while the store has a ``malformed`` object.
        If it is cancelled, some of the chunks may be gone, and a consumer may stay for a minute.
        """
        if isinstance(older_than, bool) or older_than != 0:
            require_seconds("older_than", older_than)
        return await reclaim(self._index, older_than)

    async def link(self, name: str, target: str, *, bucket: str | None = None) -> ObjectInfo:
        """Make ``name`` stand for the object ``target``, of this store or of ``bucket``.

        The target must exist and not be a link. A link may replace a link, but replacing an object
        raises `AlreadyExists`. A cancelled call has changed nothing.
        """
        there = self._index if bucket is None else Index(self._index.js, bucket)
        await there.link_target(target)
        return await self._link(name, ObjectLink(bucket=there.bucket, name=target))

    async def link_store(self, name: str, bucket: str) -> ObjectInfo:
        """Make ``name`` point to a whole store. `info` shows such a link, but it cannot be read.

        A cancelled call has changed nothing.
        """
        await Index(self._index.js, bucket).require_store()
        return await self._link(name, ObjectLink(bucket=bucket))

    async def _link(self, name: str, link: ObjectLink) -> ObjectInfo:
        info = replace(self._draft(name), link=link)

        def linked(earlier: ObjectInfo | None) -> ObjectInfo:
            if earlier is not None and earlier.link is None:
                raise AlreadyExists(f"{name!r} of {self.bucket!r} is an object: delete it first")
            return info

        await self._index.change(name, linked)
        return info

    async def _read_whole(self, name: str, progress: Progress | None) -> bytes:
        async with self.open(name, progress=progress) as stream:
            return b"".join([piece async for piece in stream])

    def _draft(self, name: str) -> ObjectInfo:
        encode_name(name)
        return ObjectInfo(
            name=name, bucket=self.bucket, nuid=secrets.token_hex(11), modified=datetime.now(UTC)
        )

    def __repr__(self) -> str:
        return f"<ObjectStore {self.bucket!r}>"


async def _rereading(read: Callable[[], Awaitable[_T]]) -> _T:
    for _ in range(_REREADS):
        with suppress(ObjectReplaced):
            return await read()
    return await read()


def _info_in(msg: JetStreamMsg) -> ObjectInfo:
    return salvage_info(msg.subject, msg.data, msg.metadata.timestamp)


# Creating, opening, listing and deleting object stores.


class ObjectStoreManagement(Streams):
    """The part of `JetStream` that administers object stores."""

    async def create_object_store(
        self, bucket: str, **options: Unpack[BucketOptions]
    ) -> ObjectStore:
        """Create an object store with these `BucketOptions`, in the way of `create_key_value`.

        If it is cancelled, the store may exist.
        """
        index = Index(self, bucket)
        config = _settings("create_object_store", index, options)
        await create_bucket(self, config, subjects=_subjects(index))
        return ObjectStore(index)

    async def ensure_object_store(
        self, bucket: str, **options: Unpack[BucketOptions]
    ) -> ObjectStore:
        """Create an object store, or else change the settings given, as `ensure_stream` does.

        A ``ttl`` or ``max_bytes`` below what the store holds is left to `update_object_store`. If
        it is cancelled, it is carried out whole or not at all.
        """
        index = Index(self, bucket)
        config = _settings("ensure_object_store", index, options)
        await ensure_bucket(
            self, self._api, config, "update_object_store", subjects=_subjects(index)
        )
        return ObjectStore(index)

    async def update_object_store(
        self, bucket: str, **options: Unpack[BucketOptions]
    ) -> ObjectStore:
        """Change the settings given, or raise `StreamNotFound`.

        A lower ``ttl`` deletes the objects that are older. If it is cancelled, it is carried out
        whole or not at all.
        """
        index = Index(self, bucket)
        config = _settings("update_object_store", index, options)
        with speaking_of("object store", bucket):
            await update_bucket(self, config, subjects=_subjects(index))
        return ObjectStore(index)

    async def object_store(self, bucket: str) -> ObjectStore:
        """Open an object store, or raise `StreamNotFound`. Safe to cancel."""
        index = Index(self, bucket)
        await index.require_store()
        return ObjectStore(index)

    async def list_object_stores(self) -> list[BucketStatus]:
        """Return the status of every object store. Safe to cancel."""
        streams = await self.list_streams(subject="$O.*.C.>")
        return [
            BucketStatus(each) for each in streams if each.config.name.startswith(STREAM_PREFIX)
        ]

    async def delete_object_store(self, bucket: str) -> None:
        """Delete a store with all its objects. If it is cancelled, the store may be gone."""
        with speaking_of("object store", bucket):
            await self.delete_stream(stream_name(STREAM_PREFIX, bucket))


def _settings(call: str, index: Index, options: BucketOptions) -> StreamConfig:
    require_known_options(call, options, BucketOptions)
    return given_settings(index.stream, options)


def _subjects(index: Index) -> list[str]:
    return [index.all_chunks, index.all_records]
