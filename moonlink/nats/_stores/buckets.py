"""What both kinds of bucket are: a stream with a conventional name and configuration."""

import math
import re
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypedDict

from ..._common.errors import MessageTooLarge, MoonlinkError, Outcome, PermissionDenied
from ..._common.options import require_count, require_seconds
from .._jetstream.api import Api, endpoint
from .._jetstream.config import DeliverPolicy, Placement, StreamConfig, StreamInfo
from .._jetstream.context import Streams
from .._jetstream.declaring import change_stream, declare_stream
from .._jetstream.errors import AlreadyExists, JetStreamError, MessageNotFound, StreamNotFound
from .._jetstream.management import api_of
from .._jetstream.mapping import differing_fields, users_metadata
from .._jetstream.message import Delivery, StoredMsg, count_in
from .._jetstream.ordered import OrderedReader, reader_of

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


# Reading a bucket's stream with the least permission, and with no reply over ``max_payload``.
#
# A leaf node closes its link to the hub, for every client, on such a reply. So subjects are never
# listed through ``STREAM.INFO``, and ``STREAM.MSG.GET``, which grows a value by a third, is used
# only where that can do no harm. A short-lived consumer has neither fault.


_HEADERS_AHEAD = 16384  # So many that the server, and not this client, races the writers.
_ROOM_FOR_HEADERS = 512  # A direct get adds about 160 bytes, and a write has headers of its own.
_STORE_FAILED = 10077
_OUT_OF_RESOURCES = 10002, 10023  # Those of the account, and those of the server.


def is_full(error: MoonlinkError) -> bool:
    """Whether a write was refused for want of room, which no amount of waiting makes."""
    if not isinstance(error, JetStreamError):
        return False
    if error.err_code == _STORE_FAILED:
        return "maximum" in str(error).rpartition(": ")[2]
    return error.err_code in _OUT_OF_RESOURCES


@dataclass(slots=True)
class SubjectIndex:
    last: dict[str, int] = field(default_factory=dict)
    """The sequence of each subject's last message."""
    largest: int = 0


class BucketStream:
    def __init__(self, js: Streams, stream: str, *, is_direct: bool, largest: int | None) -> None:
        self.js = js
        self._api = api_of(js)
        self.stream = stream
        self._is_direct = is_direct
        self._largest = largest

    def require_readable(self, subject: str, size: int) -> None:
        """Refuse to write what a direct get would return in a reply over ``max_payload``."""
        limit = self._api.nc.max_payload
        room = limit - _ROOM_FOR_HEADERS - len(self.stream) - len(subject.encode(errors="replace"))
        if size > max(room, 0):
            raise MessageTooLarge(
                f"{size} bytes are over the {room} that {subject!r} can hold: with the headers of "
                f"a get, they must fit the server's max_payload of {limit}",
                outcome=Outcome.NOT_SENT,
            )

    def reader(
        self, subjects: list[str], start: DeliverPolicy | int, *, headers_only: bool = False
    ) -> OrderedReader:
        messages = self.js.ordered(
            self.stream,
            filter_subjects=subjects,
            deliver_policy=None if isinstance(start, int) else start,
            opt_start_seq=start if isinstance(start, int) else None,
            headers_only=headers_only,
            max_messages=_HEADERS_AHEAD if headers_only else 1024,
        )
        return reader_of(messages)

    @asynccontextmanager
    async def everything(
        self, subjects: list[str], start: DeliverPolicy | int, *, headers_only: bool = False
    ) -> AsyncIterator[AsyncIterator[Delivery]]:
        """Give what is stored. No subject that has a message throughout is missed."""
        messages = self.reader(subjects, start, headers_only=headers_only)
        messages.reader.ends_by_itself = True
        messages.order.is_thorough = True
        async with messages:
            yield messages.backlog()

    async def index(self, subjects: list[str], after: int = 0) -> SubjectIndex:
        """Find each subject's last message, if that lies after this sequence."""
        start: DeliverPolicy | int = after + 1 if after else "last_per_subject"
        index = SubjectIndex()
        async with self.everything(subjects, start, headers_only=True) as messages:
            async for msg in messages:
                index.last[msg.subject] = msg.metadata.stream_seq
                size = count_in(msg.headers.get("Nats-Msg-Size", "")) or 0
                index.largest = max(index.largest, msg.size + size)
        return index

    async def find(
        self, subject: str, seq: int | None = None, *, consistent: bool, or_fail: bool = False
    ) -> StoredMsg | None:
        """Return a subject's last message, or its message at ``seq``.

        A ``consistent`` answer has every write that came before, if the user is permitted any way
        of asking for that. Any replica may give the other kind, which ``or_fail`` rules out.
        """
        if consistent or not self._is_direct:
            api, path = self._api, endpoint("STREAM.MSG.GET", self.stream)
            fits = self._largest is not None and self._largest * 4 // 3 + 8192 < api.nc.max_payload
            if (fits or not api.is_remote) and not api.is_denied(path):
                with suppress(PermissionDenied):
                    return await self._get(subject, seq, direct=False)
                api.note_denied(path)
            with suppress(PermissionDenied):  # It is not remembered, as it may be for one key.
                found = await self._find_by_consumer(subject, seq)
                # A consumer may be on a replica. Only the leader's word vouches for it.
                if not (or_fail and api.is_denied(endpoint("STREAM.INFO", self.stream))):
                    return found
        if or_fail and self._is_direct:
            raise PermissionDenied(
                f"a consistent read of {self.stream!r} needs permission for STREAM.INFO and "
                "CONSUMER.CREATE, or on the server's own JetStream for STREAM.MSG.GET"
            )
        return await self._get(subject, seq, direct=self._is_direct)

    async def _get(self, subject: str, seq: int | None, *, direct: bool) -> StoredMsg | None:
        try:
            stored = await self.js.get_message(
                self.stream, seq, subject=None if seq else subject, direct=direct
            )
        except MessageNotFound:
            return None
        return stored if stored.subject == subject else None

    async def _find_by_consumer(self, subject: str, seq: int | None) -> StoredMsg | None:
        found = None
        async with self.everything([subject], seq or "last_per_subject") as messages:
            async for found in messages:  # noqa: B007
                if seq:
                    break
        if found is None or seq not in (None, found.metadata.stream_seq):
            return None
        return StoredMsg(
            subject=subject,
            data=found.data,
            headers=found.headers,
            seq=found.metadata.stream_seq,
            time=found.metadata.timestamp,
        )
