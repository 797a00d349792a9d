"""What both kinds of bucket are: a stream with a conventional name and configuration."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from ..._common.options import require_count, require_seconds
from .._jetstream.config import Placement, StreamConfig
from .._jetstream.context import Streams
from .._jetstream.errors import MessageNotFound, StreamNotFound
from .._jetstream.info import StreamInfo
from .._jetstream.message import StoredMsg

ROLLUP = "Nats-Rollup", "sub"
"""The header with which a message replaces all earlier ones on its subject."""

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


def bucket_config(
    name: str,
    subjects: list[str],
    description: str | None,
    ttl: float | None,
    max_bytes: int | None,
    storage: Literal["file", "memory"],
    replicas: int,
    compression: bool,
    placement: Placement | None,
    metadata: Mapping[str, str] | None,
) -> StreamConfig:
    require_count("replicas", replicas)
    if ttl is not None:
        require_seconds("ttl", ttl)
    if max_bytes is not None:
        require_count("max_bytes", max_bytes)
    return StreamConfig(
        name=name,
        subjects=subjects,
        description=description,
        max_age=ttl,
        max_bytes=max_bytes,
        storage=storage,
        num_replicas=replicas,
        compression="s2" if compression else None,
        placement=placement,
        metadata=dict(metadata) if metadata else None,
        discard="new",
        allow_direct=True,
        allow_rollup_hdrs=True,
    )


async def find_message(
    js: Streams,
    stream: str,
    *,
    seq: int | None = None,
    subject: str | None = None,
    direct: bool = False,
) -> StoredMsg | None:
    try:
        return await js.get_message(stream, seq, subject=subject, direct=direct)
    except MessageNotFound:
        return None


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
