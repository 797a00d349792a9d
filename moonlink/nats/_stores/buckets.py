"""What both kinds of bucket are: a stream with a conventional name and configuration."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal

from ..._common.options import require_count, require_seconds
from .._jetstream.config import Placement, StreamConfig
from .._jetstream.context import Streams
from .._jetstream.declaring import declare_stream
from .._jetstream.errors import AlreadyExists, JetStreamError, StreamNotFound
from .._jetstream.info import StreamInfo
from .._jetstream.mapping import differing_fields, users_metadata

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
        max_age=0 if ttl == math.inf else ttl,
        max_bytes=max_bytes,
        storage=storage,
        num_replicas=replicas,
        compression=None if compression is None else "s2" if compression else "none",
        placement=placement,
        metadata=dict(metadata) if metadata else None,
    )


async def create_bucket(js: Streams, given: StreamConfig, **layout: Any) -> StreamConfig:
    """Create the stream, or accept one that has the ``given`` settings, whoever made it."""
    try:
        return (await js.create_stream(_completed(given, layout))).config
    except AlreadyExists as error:
        found = (await js.stream_info(given.name)).config
        conflicts = differing_fields(given, found)
        if not _is_laid_out(found, layout):
            conflicts.append("subjects")
        if conflicts:
            raise AlreadyExists(
                f"stream {given.name!r} exists, and differs in {', '.join(conflicts)}",
                code=error.code,
                err_code=error.err_code,
            ) from None
        return found


async def ensure_bucket(
    js: Streams, given: StreamConfig, metadata: Mapping[str, str] | None, **layout: Any
) -> StreamConfig:
    """Create the stream, or change the ``given`` settings of one that is such a bucket."""

    def vet(found: StreamConfig) -> None:
        if given.mirror is None and not _is_laid_out(found, layout):
            raise JetStreamError(f"stream {given.name!r} is no such bucket: its subjects differ")

    if metadata is not None:  # Here an empty one means something: it clears what is there.
        given = replace(given, metadata=dict(metadata))
    return (await declare_stream(js, given, _completed(given, layout), vet)).config


def _completed(given: StreamConfig, layout: dict[str, Any]) -> StreamConfig:
    usual = _USUAL | layout
    return replace(given, **{name: usual[name] for name in usual if getattr(given, name) is None})


def _is_laid_out(found: StreamConfig, layout: dict[str, Any]) -> bool:
    return found.mirror is not None or set(found.subjects or ()) == set(layout.get("subjects", ()))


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
        return users_metadata(self.stream_info.config.metadata or {})

    @property
    def ttl(self) -> float | None:
        """How long it keeps what is written. `None` is for ever."""
        return self.stream_info.config.max_age or None

    @property
    def size(self) -> int:
        """The bytes that it takes, overhead included."""
        return self.stream_info.state.bytes
