"""Creating, opening, listing and deleting object stores."""

from collections.abc import Mapping
from typing import Literal

from ..._jetstream.config import Placement
from ..._jetstream.context import Streams
from ..buckets import (
    BucketStatus,
    create_bucket,
    ensure_bucket,
    given_settings,
    speaking_of,
    stream_name,
)
from .index import STREAM_PREFIX, Index
from .store import ObjectStore


class ObjectStoreManagement(Streams):
    """The part of `JetStream` that administers object stores."""

    async def create_object_store(
        self,
        bucket: str,
        *,
        ttl: float | None = None,
        max_bytes: int | None = None,
        storage: Literal["file", "memory"] | None = None,
        replicas: int | None = None,
        compression: bool | None = None,
        placement: Placement | None = None,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> ObjectStore:
        """Create an object store, in the way and with the options of `create_key_value`.

        If it is cancelled, the store may exist.
        """
        index = Index(self, bucket)
        config = given_settings(
            index.stream,
            description,
            ttl,
            max_bytes,
            storage,
            replicas,
            compression,
            placement,
            metadata,
        )
        await create_bucket(self, config, subjects=[index.all_chunks, index.all_records])
        return ObjectStore(index)

    async def ensure_object_store(
        self,
        bucket: str,
        *,
        ttl: float | None = None,
        max_bytes: int | None = None,
        storage: Literal["file", "memory"] | None = None,
        replicas: int | None = None,
        compression: bool | None = None,
        placement: Placement | None = None,
        description: str | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> ObjectStore:
        """Create an object store, or else change the settings given, as `ensure_stream` does.

        If it is cancelled, it is carried out whole or not at all.
        """
        index = Index(self, bucket)
        config = given_settings(
            index.stream,
            description,
            ttl,
            max_bytes,
            storage,
            replicas,
            compression,
            placement,
            metadata,
        )
        await ensure_bucket(self, config, metadata, subjects=[index.all_chunks, index.all_records])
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
