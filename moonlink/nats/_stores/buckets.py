"""What both kinds of bucket are: a stream with a conventional name and configuration."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..._common.options import require_count, require_seconds
from .._jetstream.config import Placement, StreamConfig
from .._jetstream.context import Streams
from .._jetstream.errors import AlreadyExists, StreamNotFound
from .._jetstream.info import StreamInfo
from .._jetstream.mapping import differing_fields

ROLLUP = "Nats-Rollup", "sub"
"""The header with which a message replaces all earlier ones on its subject."""

_USUAL: dict[str, Any] = {
    "storage": "file",
    "num_replicas": 1,
    "discard": "new",
    "allow_direct": True,
    "allow_rollup_hdrs": True,
}
_BUCKET = re.compile(r"[A-Za-z0-9_-]+")


def stream_name(prefix: str, bucket: str) -> str:
    if not isinstance(bucket, str) or not _BUCKET.fullmatch(bucket):
        raise ValueError(
            f"a bucket's name is made of A-Z, a-z, 0-9, '-' and '_', and {bucket!r} is not"
        )
    return prefix + bucket


@contextmanager
def speaking_of(kind: str, bucket: str) -> Iterator[None]:
    """Report a missing stream as the bucket that the user asked for."""
    try:
        yield
    except StreamNotFound as error:
        raise StreamNotFound(
            f"there is no {kind} bucket {bucket!r}", code=error.code, err_code=error.err_code
        ) from None


def given_settings(
    name: str,
    description: str | None,
    ttl: float | None,
    max_bytes: int | None,
    storage: Literal["file", "memory"] | None,
    replicas: int | None,
    compression: bool | None,
    placement: Placement | None,
    metadata: Mapping[str, str] | None,
) -> StreamConfig:
    """Return the part of a bucket's configuration that the caller has chosen."""
    if replicas is not None:
        require_count("replicas", replicas)
    if ttl is not None:
        require_seconds("ttl", ttl)
    if max_bytes is not None:
        require_count("max_bytes", max_bytes)
    return StreamConfig(
        name=name,
        description=description,
        max_age=ttl,
        max_bytes=max_bytes,
        storage=storage,
        num_replicas=replicas,
        compression=None if compression is None else "s2" if compression else "none",
        placement=placement,
        metadata=dict(metadata) if metadata else None,
    )


async def create_bucket(js: Streams, given: StreamConfig, **layout: Any) -> StreamConfig:
    """Create the stream, or accept one that has the ``given`` settings, whoever made it."""
    unset = {
        name: value for name, value in (_USUAL | layout).items() if getattr(given, name) is None
    }
    try:
        return (await js.create_stream(replace(given, **unset))).config
    except AlreadyExists as error:
        found = (await js.stream_info(given.name)).config
        conflicts = differing_fields(given, found)
        if found.mirror is None and set(found.subjects or ()) != set(layout["subjects"]):
            conflicts.append("subjects")
        if conflicts:
            raise AlreadyExists(
                f"stream {given.name!r} exists, and differs in {', '.join(conflicts)}",
                code=error.code,
                err_code=error.err_code,
            ) from None
        return found


@dataclass(frozen=True, slots=True)
class BucketStatus:
    """A key-value bucket or an object store, as the server saw it when asked."""

    stream_info: StreamInfo
    """All there is to know about the stream beneath it."""

    @property
    def bucket(self) -> str:
        """Its name."""
        return self.stream_info.config.name.partition("_")[2]

    @property
    def description(self) -> str:
        """Its description, which may be empty."""
        return self.stream_info.config.description or ""

    @property
    def metadata(self) -> dict[str, str]:
        """Its metadata, without what the server adds."""
        metadata = self.stream_info.config.metadata or {}
        return {name: text for name, text in metadata.items() if not name.startswith("_nats.")}

    @property
    def ttl(self) -> float | None:
        """How long it keeps what is written. `None` is for ever."""
        return self.stream_info.config.max_age or None

    @property
    def size(self) -> int:
        """The bytes that it takes, overhead included."""
        return self.stream_info.state.bytes
