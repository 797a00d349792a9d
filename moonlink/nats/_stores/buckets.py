"""What both kinds of bucket are: a stream with a conventional name and configuration."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypedDict

from ..._common.options import require_count, require_seconds
from .._jetstream.api import Api
from .._jetstream.config import Placement, StreamConfig
from .._jetstream.context import Streams
from .._jetstream.declaring import change_stream, declare_stream
from .._jetstream.errors import AlreadyExists, JetStreamError, StreamNotFound
from .._jetstream.info import StreamInfo
from .._jetstream.mapping import differing_fields, users_metadata

ROLLUP = "Nats-Rollup", "sub"
"""The header with which a message replaces all earlier ones on its subject."""

_USUAL: dict[str, Any] = {
    "storage": "file",
    "discard": "new",
    "allow_direct": True,
    "allow_rollup_hdrs": True,
}
_OPTION_NAMES = {"max_msgs_per_subject": "history", "max_age": "ttl"}
_BUCKET = re.compile(r"[A-Za-z0-9_-]+")


class BucketOptions(TypedDict, total=False):
    """The settings of an object store, which a key-value bucket has too.

    One that is left out, or `None`, has its default in a new bucket, and stays as it is in one that
    exists.
    """

    ttl: float | None
    """How long it keeps what is written. By default, or with `math.inf`, for ever."""
    max_bytes: int | None
    """Its size, beyond which writes are refused."""
    storage: Literal["file", "memory"] | None
    """Where the server keeps it. By default in a file."""
    replicas: int | None
    """How many servers keep it. By default three, where the cluster and the account allow that,
    and otherwise one."""
    compression: bool | None
    """Whether the server compresses it on disk."""
    placement: Placement | None
    """Which servers may keep it."""
    description: str | None
    """Shown in its status."""
    metadata: Mapping[str, str] | None
    """Shown in its status. An empty one clears what is there."""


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


def given_settings(name: str, options: BucketOptions) -> StreamConfig:
    """Return the part of a bucket's configuration that the caller has chosen."""
    replicas, ttl, max_bytes = options.get("replicas"), options.get("ttl"), options.get("max_bytes")
    compression, metadata = options.get("compression"), options.get("metadata")
    if replicas is not None:
        require_count("replicas", replicas)
    if ttl is not None:
        require_seconds("ttl", ttl)
    if max_bytes is not None:
        require_count("max_bytes", max_bytes)
    return StreamConfig(
        name=name,
        description=options.get("description"),
        max_age=0 if ttl == math.inf else ttl,
        max_bytes=max_bytes,
        storage=options.get("storage"),
        num_replicas=replicas,
        compression=None if compression is None else "s2" if compression else "none",
        placement=options.get("placement"),
        metadata=None if metadata is None else dict(metadata),
    )


async def create_bucket(js: Streams, given: StreamConfig, **layout: Any) -> StreamConfig:
    """Create the stream, or accept one that has the ``given`` settings, whoever made it."""
    try:
        return (await js.create_stream(_completed(given, layout))).config
    except AlreadyExists as error:
        found = (await js.stream_info(given.name)).config
        conflicts = differing_fields(replace(given, metadata=given.metadata or None), found)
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
    js: Streams, api: Api, given: StreamConfig, update_call: str, **layout: Any
) -> StreamConfig:
    """Create the stream, or change those of the ``given`` settings that delete nothing."""
    declared = await declare_stream(
        js,
        api,
        given,
        _completed(given, layout),
        vet=lambda found: _require_layout(given, found, layout),
        update_call=update_call,
        option_names=_OPTION_NAMES,
    )
    return declared.config


async def update_bucket(js: Streams, given: StreamConfig, **layout: Any) -> StreamConfig:
    """Change the ``given`` settings, whatever that deletes."""
    found = await js.stream_info(given.name)
    _require_layout(given, found.config, layout)
    return (await change_stream(js, given, found)).config


def _require_layout(given: StreamConfig, found: StreamConfig, layout: dict[str, Any]) -> None:
    if given.mirror is None and not _is_laid_out(found, layout):
        raise JetStreamError(f"stream {given.name!r} is no such bucket: its subjects differ")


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
