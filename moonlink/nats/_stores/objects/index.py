"""A store's subjects, and the one record for each name that says which chunks are its object.

Writing that record is what makes a change happen. It is written only over the record that was
read just before, so of two writers at once each knows which chunks it has made useless.
"""

import base64
import hashlib
import json
import math
import re
import secrets
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import Any

import trio

from ...._common.content import Headers
from ...._common.errors import Disconnected, MoonlinkError, Outcome, PermissionDenied
from ..._jetstream.api import endpoint, has_leader
from ..._jetstream.config import ConsumerConfig, StreamInfo
from ..._jetstream.context import Streams
from ..._jetstream.errors import (
    AlreadyExists,
    JetStreamError,
    NotFound,
    WrongLastSequence,
)
from ..._jetstream.management import api_of
from ..._jetstream.mapping import dump, load
from ..._jetstream.message import JetStreamMsg
from ..buckets import ROLLUP, BucketStream, is_full, speaking_of, stream_name
from ..watcher import Watcher, opened_at

# What is known about an object, and the JSON in which that is stored.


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


# Reading and replacing those records.


STREAM_PREFIX = "OBJ_"

_MAX_CONFLICTS = 100
_HEAD_START = 0.25


class Index:
    def __init__(self, js: Streams, bucket: str) -> None:
        self.js = js
        self.api = api_of(js)
        self.bucket = bucket
        self.stream = stream_name(STREAM_PREFIX, bucket)
        self.bucket_stream = BucketStream(js, self.stream, is_direct=True, largest=None)
        self.timeout = self.api.timeout
        self.all_records = f"$O.{bucket}.M.>"
        self.all_chunks = self.chunk_subject(">")
        self._write_prefix: str | None = None

    def record_subject(self, name: str) -> str:
        return f"$O.{self.bucket}.M.{encode_name(name)}"

    def chunk_subject(self, nuid: str) -> str:
        return f"$O.{self.bucket}.C.{nuid}"

    async def require_store(self) -> None:
        with speaking_of("object store", self.bucket):
            await self.js.stream_info(self.stream)

    async def find(self, name: str) -> ObjectInfo | None:
        # Asked of the leader: a replica might name chunks that are gone.
        stored = await self.bucket_stream.find(self.record_subject(name), consistent=True)
        info = None if stored is None else decode_info(stored.subject, stored.data, stored.time)
        return None if info is None or info.deleted else info

    def require(self, name: str, info: ObjectInfo | None) -> ObjectInfo:
        if info is None:
            raise ObjectNotFound(f"store {self.bucket!r} has no object {name!r}", code=404)
        return info

    async def link_target(self, name: str) -> ObjectInfo:
        info = self.require(name, await self.find(name))
        if info.link is not None:
            raise JetStreamError(f"a link cannot point to {name!r}, which is itself a link")
        return info

    async def change(
        self,
        name: str,
        successor: Callable[[ObjectInfo | None], ObjectInfo],
        *,
        keep_chunks: bool = False,
        check: Callable[[], Awaitable[None]] | None = None,
    ) -> ObjectInfo | None:
        """Replace a name's record with its ``successor``, and return the one that it replaced.

        ``check`` comes before the write, so that its round trip can overlap that of the read.
        If this is cancelled, or fails with anything but `ChangeInDoubt`, nothing has changed.
        """
        subject = self.record_subject(name)
        await self.write_prefix()
        for _ in range(_MAX_CONFLICTS):
            seq, earlier = await self._read(subject)
            if check is not None:
                await check()
            info = successor(None if earlier is None or earlier.deleted else earlier)
            if not info.deleted:
                self.bucket_stream.require_readable(subject, len(encode_info(info)))
            await trio.lowlevel.checkpoint_if_cancelled()
            with trio.CancelScope(shield=True), suppress(WrongLastSequence):
                try:
                    await self._write_surely(subject, info, seq)
                except JetStreamError as error:
                    if not (info.deleted and is_full(error)):
                        raise
                    await self._delete_when_full(
                        subject, info, seq, None if keep_chunks else earlier
                    )
                return earlier
        raise JetStreamError(f"object {name!r} of {self.bucket!r} keeps being changed by others")

    async def _delete_when_full(
        self, subject: str, deletion: ObjectInfo, seq: int, earlier: ObjectInfo | None
    ) -> None:
        """Make room for the record of the deletion first. If none can be made, go without it."""
        await self.discard_chunks(earlier)
        try:
            try:
                await self._write_surely(subject, deletion, seq)
            except JetStreamError as error:
                if not is_full(error):
                    raise
                await self.js.purge_stream(self.stream, subject=subject, before_seq=seq + 1)
        except (WrongLastSequence, ChangeInDoubt):
            raise
        except MoonlinkError as error:
            raise ChangeInDoubt(
                f"object {deletion.name!r} of {self.bucket!r} may have lost its chunks, and may "
                f"still be listed: delete it again ({error})",
                outcome=Outcome.UNKNOWN,
            ) from error

    async def write_prefix(self) -> str:
        """Return what goes before a subject that is written to.

        Another account's store may be imported under the API's prefix, or as it is. A message that
        every stream refuses finds out.
        """
        api = self.api
        if self._write_prefix is None and api.is_imported:
            prefixed, plain = [
                await api.submit_request(
                    prefix + self.chunk_subject("-"),
                    headers={"Nats-Expected-Stream": "-"},
                    timeout=self.timeout,
                )
                for prefix in (f"{api.prefix}.", "")
            ]
            try:
                with trio.move_on_after(_HEAD_START):
                    await prefixed.wait()
                if prefixed.reply is None:
                    await plain.wait()
                if prefixed.reply is None and plain.reply is None:
                    await prefixed.wait()
            finally:
                prefixed.cancel()
                plain.cancel()
            if prefixed.reply is not None or plain.reply is not None:
                self._write_prefix = "" if prefixed.reply is None else f"{api.prefix}."
        return self._write_prefix or ""

    async def count_chunks(self, info: ObjectInfo) -> Callable[[], Awaitable[None]]:
        """Ask now. The result raises if `reclaim`, or a limit, takes any of an upload's chunks."""
        api, subject = self.api, self.chunk_subject(info.nuid)
        path = endpoint("STREAM.INFO", self.stream)
        ticket = None if api.is_denied(path) else await api.submit(path, subjects_filter=subject)

        async def require_all() -> None:
            if ticket is None:
                return
            await ticket.wait()
            if isinstance(ticket.error, PermissionDenied):
                api.note_denied(path)
                return
            found, is_claimed = load(api.answer(path, ticket), StreamInfo), False
            if found.state.consumer_count or not has_leader(found):
                is_claimed = await self._is_claimed(subject)
                # A claim goes once its chunks are purged, so they are counted again.
                found = await api.leaders_info(self.stream, subjects_filter=subject)
            if is_claimed or found.state.subjects.get(subject, 0) < info.chunks:
                raise JetStreamError(
                    f"object {info.name!r} of {self.bucket!r} is not stored: some of its chunks "
                    "were reclaimed, or expired, before the upload ended",
                    outcome=Outcome.REJECTED,
                )

        return require_all

    async def _is_claimed(self, subject: str) -> bool:
        """Whether `reclaim` is about to purge it."""
        # Whoever reads objects may delete a consumer, but not always look one up.
        path = endpoint("CONSUMER.DELETE", self.stream, _claim_on(subject))
        any_consumer = f"{path.rpartition('.')[0]}.*"
        try:
            if not self.api.is_denied(any_consumer):
                await self.api.call(path)
                return True
        except NotFound:
            pass
        except PermissionDenied:
            self.api.note_denied(any_consumer)
        return False

    async def note_rename(self, info: ObjectInfo, new_name: str) -> ObjectInfo:
        """Have an object's record point to the name that is about to share its chunks."""
        subject, noted = self.record_subject(info.name), replace(info, other_name=new_name)
        await self.write_prefix()
        seq, found = await self._read(subject)
        with suppress(WrongLastSequence):
            if found is not None and encode_info(found) == encode_info(info):
                await self._write_surely(subject, noted, seq)
                return noted
        raise ObjectReplaced(f"object {info.name!r} was changed while it was being renamed")

    async def is_shared(self, info: ObjectInfo) -> bool:
        """Whether a rename that has not ended leaves another name with these chunks."""
        if info.other_name is None:
            return False
        _, other = await self._read(self.record_subject(info.other_name))
        return other is not None and not other.deleted and other.nuid == info.nuid

    async def named_chunks(self) -> set[str]:
        """Return the subject of each object's chunks. Raise if any record cannot be read."""
        named = set()
        async with self.bucket_stream.everything([self.all_records], "last_per_subject") as records:
            async for msg in records:
                info = decode_info(msg.subject, msg.data, msg.metadata.timestamp)
                if not info.deleted:
                    named.add(self.chunk_subject(info.nuid))
        return named

    async def discard_chunks(
        self, info: ObjectInfo | None, seconds: float = math.inf
    ) -> str | None:
        """Remove a version's chunks, even under cancellation. If that fails, say what is left."""
        if info is None or not info.nuid or info.link is not None:
            return None
        subject = self.chunk_subject(info.nuid)
        try:
            with trio.move_on_after(seconds, shield=True) as waiting:
                if await self.is_shared(info):
                    return None
                try:
                    await self.js.purge_stream(self.stream, subject=subject)
                except Disconnected:  # the next link may do
                    await self.js.purge_stream(self.stream, subject=subject)
        except MoonlinkError as error:
            return f"unused chunks may be left on {subject!r}: {error}"
        return f"unused chunks may be left on {subject!r}" if waiting.cancelled_caught else None

    async def _read(self, subject: str) -> tuple[int, ObjectInfo | None]:
        stored = await self.bucket_stream.find(subject, consistent=True)
        if stored is None:
            return 0, None
        return stored.seq, salvage_info(subject, stored.data, stored.time)

    async def _write_surely(self, subject: str, info: ObjectInfo, seq: int) -> None:
        """Write the record, and if its acknowledgement is lost, find out what became of it."""
        try:
            await self._write(subject, info, seq)
            return
        except MoonlinkError as error:
            if not error.outcome_unknown:
                raise
            doubt = error
        with suppress(MoonlinkError):
            # Only one of the two can be stored, as both expect the same predecessor.
            with suppress(WrongLastSequence):
                await self._write(subject, info, seq)
                return
            _, stored = await self._read(subject)
            if stored is not None and encode_info(stored) == encode_info(info):
                return
        raise ChangeInDoubt(
            f"object {info.name!r} of {self.bucket!r} may or may not have changed: {doubt}",
            outcome=Outcome.UNKNOWN,
        ) from doubt

    async def _write(self, subject: str, info: ObjectInfo, seq: int) -> None:
        await self.js.publish(
            (self._write_prefix or "") + subject,
            encode_info(info),
            headers=[ROLLUP],
            expected_last_subject_seq=seq,
            timeout=self.timeout,
        )


# Moving an object's chunks to another name, which cannot be done in one write.
#
# The new name comes before the old one goes, so that the object has a name at every moment. A
# rename that is cut short thus leaves two names with the same chunks. Each record points to the
# other, so that deleting or overwriting one of them keeps the chunks.


async def rename(index: Index, old: ObjectInfo, new: ObjectInfo) -> None:
    def if_free(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is not None:
            raise AlreadyExists(f"store {index.bucket!r} already has an object {new.name!r}")
        return new

    if await index.is_shared(old):
        raise AlreadyExists(
            f"an unfinished rename has left {old.name!r} of {index.bucket!r} with the second name "
            f"{old.other_name!r}: delete one of them, which keeps the data"
        )
    if_free(await index.find(new.name))
    new = replace(new, other_name=old.name)
    try:
        old = await index.note_rename(old, new.name)
        await index.change(new.name, if_free)
        with trio.CancelScope(shield=True):
            await _retire_one(index, old, new)
    except ChangeInDoubt as error:
        raise ChangeInDoubt(
            f"object {old.name!r} of {index.bucket!r} may have that name, {new.name!r} or both. If "
            f"both, delete either one, or purge {index.record_subject(new.name)!r} from "
            f"{index.stream!r}. The cause: {error}",
            outcome=Outcome.UNKNOWN,
        ) from error


async def _retire_one(index: Index, old: ObjectInfo, new: ObjectInfo) -> None:
    try:
        await index.change(old.name, _vacating(old), keep_chunks=True)
    except ChangeInDoubt:
        raise
    except MoonlinkError:
        try:
            await index.change(new.name, _vacating(new), keep_chunks=True)
        except MoonlinkError as error:
            raise ChangeInDoubt(str(error)) from error
        # Whoever replaced the object meanwhile has kept its chunks for the new name's sake.
        with suppress(MoonlinkError):
            if index.chunk_subject(old.nuid) not in await index.named_chunks():
                await index.discard_chunks(old)
        raise


def _vacating(info: ObjectInfo) -> Callable[[ObjectInfo | None], ObjectInfo]:
    def deletion(earlier: ObjectInfo | None) -> ObjectInfo:
        if earlier is None or encode_info(earlier) != encode_info(info):
            raise ObjectReplaced(f"object {info.name!r} was changed while it was being renamed")
        # With another nuid, or the next writer of this name would purge the chunks.
        return replace(info, nuid=secrets.token_hex(11), deleted=True, size=0, chunks=0, digest="")

    return deletion


# Removing the chunks that no object names.
#
# A purge cannot be made conditional, and an idle upload may end at any moment. So a subject is
# first claimed, and then purged only if it has had no new chunk. An upload stores its last chunk
# and then looks for a claim, so one of the two always sees the other. A claim is a consumer, since
# that needs no room in a full store.


_CLAIM_SECONDS = 60.0


def _claim_on(subject: str) -> str:
    return f"moonlink-reclaim-{hashlib.sha256(subject.encode(errors='replace')).hexdigest()[:16]}"


async def reclaim(index: Index, older_than: float) -> int:
    # The chunks come first, so that an upload which ends meanwhile is among the records.
    idle, named = await _idle_chunks(index, older_than), await index.named_chunks()
    removed = 0
    for subject, last in idle.items():
        # In a purge, a subject that another client spelt with a wildcard would match others.
        if subject not in named and {"*", ">"}.isdisjoint(subject.split(".")):
            removed += await _purge_if_idle(index, subject, last)
    return removed


async def _purge_if_idle(index: Index, subject: str, last: int) -> int:
    js, claim = index.js, _claim_on(subject)
    config = ConsumerConfig(
        name=claim, filter_subject=subject, ack_policy="none", inactive_threshold=_CLAIM_SECONDS
    )
    await js.create_consumer(index.stream, config)
    latest = await index.bucket_stream.find(subject, consistent=True)
    if latest is not None and latest.seq != last:
        return 0  # The claim is left to expire, as another call may be relying on it.
    removed = await js.purge_stream(index.stream, subject=subject, before_seq=last + 1)
    with suppress(NotFound):
        await js.delete_consumer(index.stream, claim)
    return removed


async def _idle_chunks(index: Index, older_than: float) -> dict[str, int]:
    """Return the last sequence of each subject that has had no chunk for so long."""
    idle: dict[str, int] = {}
    watcher: Watcher[JetStreamMsg] = Watcher(
        index.bucket_stream, [index.all_chunks], lambda msg: msg, headers_only=True
    )
    async with watcher:
        async for msg in watcher.initial():
            age = (opened_at(watcher) - msg.metadata.timestamp).total_seconds()
            if age >= older_than:
                idle[msg.subject] = msg.metadata.stream_seq
            else:
                idle.pop(msg.subject, None)
    return idle
