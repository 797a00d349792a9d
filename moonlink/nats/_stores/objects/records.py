"""What is known about an object, and the JSON in which that is stored."""

import base64
import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import trio

from ...._common.content import Headers
from ..._jetstream.errors import JetStreamError, NotFound
from ..._jetstream.mapping import dump, load


class ObjectNotFound(NotFound):
    """The store has no such object, or it is deleted."""


class ObjectReplaced(JetStreamError, trio.BrokenResourceError):
    """The object was overwritten or deleted while it was being read."""


class CorruptObject(JetStreamError, trio.BrokenResourceError):
    """What is stored does not match the object's digest, is incomplete, or cannot be read."""


class ChangeInDoubt(JetStreamError):
    """A record may or may not be stored, so the chunks of both versions have to stay."""


# It ends a subject that gets purged, where a wildcard would take other objects' chunks along.
_NUID = re.compile(r"[^\s.*>]*")


@dataclass(frozen=True, kw_only=True, slots=True)
class ObjectLink:
    """What a link points to."""

    bucket: str
    name: str | None = None
    """The object, or `None` for a link to the whole store."""


@dataclass(frozen=True, kw_only=True, slots=True)
class ObjectInfo:
    """One version of an object, a link, or the deletion of either."""

    name: str
    bucket: str
    nuid: str
    """Tells this version from every other."""
    modified: datetime
    """When the server stored it. In what a write returns, it is by the client's clock."""
    size: int = 0
    chunks: int = 0
    digest: str = ""
    """``SHA-256=`` and the hash of the contents, in URL-safe base64."""
    description: str = ""
    headers: Headers = field(default_factory=Headers)
    metadata: dict[str, str] = field(default_factory=dict)
    chunk_size: int | None = None
    link: ObjectLink | None = None
    deleted: bool = False
    """Only a watch shows deletions."""
    other_name: str | None = field(default=None, repr=False, compare=False)
    """The other name in its last rename. If that was cut short, the two share their data."""
    malformed: bool = False
    """Whether the record cannot be read, so that only the name, the bucket and the time are known.

    Only a list or a watch shows such an object. It can be overwritten or deleted.
    """


@dataclass(frozen=True, kw_only=True, slots=True)
class _Options:
    link: ObjectLink | None = None
    max_chunk_size: int | None = None


@dataclass(frozen=True, kw_only=True, slots=True)
class _Record:
    """The stored form. Other clients leave out, or write as null, whatever is empty."""

    name: str
    bucket: str
    nuid: str | None = None
    size: int | None = None
    chunks: int | None = None
    digest: str | None = None
    description: str | None = None
    headers: dict[str, Any] | None = None
    """A list of values for each name, but nats-py also stores a lone value as it is."""
    metadata: dict[str, str] | None = None
    options: _Options | None = None
    deleted: bool | None = None
    other_name: str | None = None


def encode_name(name: str) -> str:
    if not isinstance(name, str) or not name:
        raise ValueError(f"an object's name must be a str that is not empty, not {name!r}")
    return base64.urlsafe_b64encode(name.encode()).decode()


def format_digest(sha256: bytes) -> str:
    return f"SHA-256={base64.urlsafe_b64encode(sha256).decode()}"


def encode_info(info: ObjectInfo) -> bytes:
    record = _Record(
        name=info.name,
        bucket=info.bucket,
        nuid=info.nuid,
        size=info.size,
        chunks=info.chunks,
        digest=info.digest or None,
        description=info.description or None,
        headers={name: info.headers.get_all(name) for name in info.headers} or None,
        metadata=info.metadata or None,
        options=_Options(link=info.link, max_chunk_size=info.chunk_size),
        deleted=info.deleted or None,
        other_name=info.other_name,
    )
    return json.dumps(dump(record), separators=(",", ":")).encode()


def decode_info(subject: str, data: bytes, modified: datetime) -> ObjectInfo:
    try:
        record = load(json.loads(data), _Record)
        headers = Headers(
            (name, value)
            for name, values in (record.headers or {}).items()
            for value in (values if isinstance(values, list) else [values])
        )
        if not _NUID.fullmatch(record.nuid or ""):
            raise ValueError(f"the nuid {record.nuid!r} is not one token")
        if record.size and (record.size < 0 or not record.nuid):
            raise ValueError(f"no chunks can make up its size of {record.size}")
    except (ValueError, TypeError, RecursionError, JetStreamError) as error:
        reason = error.__cause__ or error
        raise CorruptObject(f"the record on {subject!r} cannot be read: {reason}") from error
    options = record.options or _Options()
    return ObjectInfo(
        name=record.name,
        bucket=record.bucket,
        nuid=record.nuid or "",
        modified=modified,
        size=record.size or 0,
        chunks=record.chunks or 0,
        digest=record.digest or "",
        description=record.description or "",
        headers=headers,
        metadata=record.metadata or {},
        chunk_size=options.max_chunk_size,
        link=options.link,
        deleted=bool(record.deleted),
        other_name=record.other_name or None,
    )


def salvage_info(subject: str, data: bytes, modified: datetime) -> ObjectInfo:
    """Decode a record, or else describe it by what its subject tells."""
    try:
        return decode_info(subject, data, modified)
    except CorruptObject:
        _, bucket, _, name = subject.split(".", 3)
        with suppress(ValueError):
            name = base64.b64decode(name, altchars="-_", validate=True).decode()
        return ObjectInfo(name=name, bucket=bucket, nuid="", modified=modified, malformed=True)
