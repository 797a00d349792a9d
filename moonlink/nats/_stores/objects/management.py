"""Creating, opening, listing and deleting object stores."""

from typing import Unpack

from ..._jetstream.config import StreamConfig, require_known_options
from ..._jetstream.context import Streams
from ..buckets import (
    BucketOptions,
    BucketStatus,
    create_bucket,
    ensure_bucket,
    given_settings,
    speaking_of,
    stream_name,
    update_bucket,
)
from .index import STREAM_PREFIX, Index
from .store import ObjectStore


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
