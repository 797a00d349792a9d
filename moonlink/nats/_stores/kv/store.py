"""A key-value bucket."""

import math
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import trio

from ...._common.blocks import async_block
from ...._common.content import HeadersLike, Payload, snapshot
from ...._common.errors import MoonlinkError, PermissionDenied
from ...._common.options import require_count, require_seconds
from ..._jetstream.api import Api
from ..._jetstream.config import StreamConfig, covers, least_ttl
from ..._jetstream.context import Streams
from ..._jetstream.errors import JetStreamError, WrongLastSequence
from ..._jetstream.management import api_of
from ..._jetstream.message import JetStreamMsg
from ..._jetstream.publishing import store_fields
from ..buckets import ROLLUP, BucketStatus, BucketStream
from ..watcher import Watcher, opened_at
from .entries import (
    OPERATION_HEADER,
    KeyExists,
    KeyOperation,
    KeyValueEntry,
    checked_key,
    checked_pattern,
    existing_key,
    has_value,
    operation_of,
)
from .lease import TTL_HEADER, Claim, Lease, queues_of, stated_ttl
from .view import Follower, KeyValueView
from .writes import Modification, own_writes, read_before_write

STREAM_PREFIX = "KV_"

_PAUSES = (0, 0, 0, 0.01, 0.03, 0.1, 0.3)
_STATED_SEQUENCE = re.compile(r"wrong last sequence: (\d+) \(err_code 10071\)$")


@dataclass(frozen=True, slots=True)
class KeyValueStatus(BucketStatus):
    """A key-value bucket, as the server saw it when asked."""

    @property
    def entries(self) -> int:
        """How many entries it holds, counting history and deletions."""
        return self.stream_info.state.messages

    @property
    def history(self) -> int:
        """How many entries it keeps for each key."""
        return self.stream_info.config.max_msgs_per_subject or 0

    @property
    def marker_ttl(self) -> float | None:
        """How long it keeps the entry that says a key has expired. `None` if it writes none."""
        return self.stream_info.config.subject_delete_marker_ttl or None


class KeyValue:
    """A key-value bucket. Made by `JetStream.create_key_value` or `JetStream.key_value`.

    It holds no resources, and any number of tasks may share it. Cancelling a read leaves nothing
    behind. A write that is cancelled, or that fails with ``outcome_unknown``, is stored whole or
    not at all. A value must leave room in the server's ``max_payload`` for 512 bytes, the key, and
    the bucket's name twice, or the write raises `MessageTooLarge`.
    """

    def __init__(self, js: Streams, config: StreamConfig) -> None:
        self._js = js
        self._api = api_of(js)
        self._stream = config.name
        self._mirror = config.mirror
        self._keys_expire = bool(config.max_age or config.allow_msg_ttl)
        largest = config.max_msg_size if (config.max_msg_size or 0) > 0 else None
        self._bucket_stream = BucketStream(
            js, config.name, is_direct=bool(config.allow_direct), largest=largest
        )
        self._least_ttl = self._api.least_ttls[config.name] = least_ttl(config)
        # A mirror holds its origin's subjects unless it transforms them. Writes go to the origin.
        origin = config.mirror or config
        theirs = f"$KV.{origin.name.removeprefix(STREAM_PREFIX)}."
        self._prefix = _transformed_prefix(config) or theirs
        external = config.mirror and config.mirror.external
        api = external.api if external else self._api.prefix
        self._write_prefix = theirs if api == "$JS.API" else f"{api}.{theirs}"
        self._own_writes = own_writes(self._api.nc)

    @property
    def bucket(self) -> str:
        """The bucket's name."""
        return self._stream.removeprefix(STREAM_PREFIX)

    async def status(self) -> KeyValueStatus:
        """Ask the server for the bucket's settings and size. Safe to cancel."""
        return KeyValueStatus(await self._js.stream_info(self._stream))

    async def get(
        self, key: str, *, revision: int | None = None, consistent: bool = False
    ) -> KeyValueEntry | None:
        """Return the key's value, or the one that it had at ``revision``.

        That is `None` if the key is absent, deleted or expired, or if the bucket does not hold that
        revision of it. The answer is never older than what this client has written. In a cluster
        any replica may give it, so a very recent write of another client may be missing.

        A ``consistent`` answer has every write that the leader had acknowledged; for a mirror, the
        leader of its origin. If that cannot be had, this raises.

        Across a leaf node or an account, a ``consistent`` get needs the permissions for watching.

        Safe to cancel.
        """
        if revision is not None:
            require_count("revision", revision)
        if consistent:
            entry = await self._ask_leader(key, revision)
        else:
            written = self._own_writes.at_most(self._write_prefix, existing_key(key))
            entry = await self._find(key, revision, consistent=False)
            if _may_lag(entry, revision, written) and not self._leaves_out(key):
                entry = await self._find_written(key, revision, written)
        return entry if entry is not None and entry.operation is KeyOperation.PUT else None

    async def _ask_leader(self, key: str, revision: int | None) -> KeyValueEntry | None:
        origin: KeyValue = await self._origin()
        return await origin._find(key, revision, consistent=True, or_fail=True)

    async def _find_written(
        self, key: str, revision: int | None, written: int
    ) -> KeyValueEntry | None:
        """A replica lacks this client's write. Either it lags, or that entry is gone."""
        refusal = None
        try:
            entry = await self._ask_leader(key, revision)
        except PermissionDenied as error:
            # Who may ask only the replicas can but give them time.
            is_recent = self._own_writes.remembers(self._write_prefix, key)
            for pause in _PAUSES if is_recent else [0]:
                await trio.sleep(pause)
                entry = await self._find(key, revision, consistent=False)
                if not _may_lag(entry, revision, written):
                    return entry
            refusal = error if is_recent and entry is not None else None
        if revision is None:
            last = 0 if entry is None else entry.revision
            self._own_writes.note(self._write_prefix, key, last, written)
        if refusal is not None:
            raise PermissionDenied(f"{key!r} is older than this client has written, and {refusal}")
        return entry

    async def put(self, key: str, value: Payload) -> int:
        """Set the key, and return its new revision.

        If it is cancelled, it may have been stored all the same.
        """
        api = self._api
        if api.reports.telemetry:
            return await self._write(checked_key(key), value)
        # As `publish`, which has nothing to add to a plain put.
        api.require_own_thread()
        subject, value = self._write_prefix + checked_key(key), snapshot(value)
        self._bucket_stream.require_readable(self._prefix + key, len(value))
        before = self._own_writes.at_most(self._write_prefix, key)
        revision = int((await store_fields(api, subject, value, None, api.timeout))["seq"])
        self._own_writes.note(self._write_prefix, key, revision, before)
        return revision

    async def create(self, key: str, value: Payload, *, ttl: float | None = None) -> int:
        """Set a key that has no value, and return its revision. Raises `KeyExists` if it has one.

        With ``ttl`` the value expires after so many seconds, rounded up. That needs a bucket with
        a ``marker_ttl``. If it is cancelled, it may have been stored all the same.
        """
        self._api.require_own_thread()
        key, value, revision = checked_key(key), snapshot(value), 0
        is_stale = False
        for pause in _PAUSES:
            await trio.sleep(pause)
            try:
                return await self._write(key, value, revision=revision, ttl=ttl)
            except WrongLastSequence as error:
                refusal = error
            # A replica might show a deleted key's old value, but the refusal is the leader's.
            stated = _STATED_SEQUENCE.search(str(refusal))
            read = partial(self._find, key, None, consistent=is_stale or stated is None)
            last = await read_before_write(read, self._api.timeout)
            revision = 0 if last is None else last.revision
            is_stale = stated is not None and revision < int(stated[1])
            if last is not None and last.operation is KeyOperation.PUT and not is_stale:
                reason = f"exists, at revision {revision}"
                break
        else:
            reason = "is being written by others, or has an entry that cannot be read from here"
        raise KeyExists(
            f"key {key!r} of {self.bucket!r} {reason}",
            code=refusal.code,
            err_code=refusal.err_code,
            outcome=refusal.outcome,
        )

    async def update(
        self, key: str, value: Payload, revision: int, *, ttl: float | None = None
    ) -> int:
        """Set the key if it is still at ``revision``, and return its new revision.

        Raises `WrongLastSequence` if it is not. Revision 0 expects the key to have no entry at all,
        not even a deletion. ``ttl`` is as in `create`. Without it, the new value does not expire.

        If it is cancelled, it may have been stored all the same.
        """
        if type(revision) is not int or revision < 0:
            raise ValueError(f"revision must be a whole number of at least 0, not {revision!r}")
        key = key if revision else checked_key(key)
        return await self._write(key, value, revision=revision, ttl=ttl)

    async def modify(
        self,
        key: str,
        function: Callable[[bytes | None], Payload | Awaitable[Payload]],
        *,
        ttl: float | None = None,
    ) -> KeyValueEntry:
        """Set the key to ``function(value)``, and return the new entry.

        The function, which may be async, is given `None` if the key has no value. If somebody else
        writes the key first, this pauses and calls it again with the newer value, for as long as
        that takes. If it raises, nothing is stored. ``ttl`` is as in `update`. The entry's
        ``created`` is by the client's clock.

        One call never stores two results. If the server's answer is lost, it finds out what became
        of the write, or else raises with ``outcome_unknown``. If it is cancelled, one result may
        have been stored all the same.
        """
        if not callable(function):
            raise TypeError(f"function must be callable, not {type(function).__name__}")
        key = checked_key(key)
        origin: KeyValue = await read_before_write(self._origin, self._api.timeout)
        before = self._own_writes.at_most(self._write_prefix, key)
        entry = await origin._modification(key, ttl).run(function)
        self._own_writes.note(self._write_prefix, key, entry.revision, before)  # If unanswered.
        return entry

    def _modification(self, key: str, ttl: float | None) -> Modification:
        return Modification(
            key,
            ttl,
            find=self._find,
            write=self._write,
            history=self.history,
            keys_expire=self._keys_expire or ttl is not None,
            timeout=self._api.timeout,
        )

    async def delete(self, key: str, *, revision: int | None = None) -> int:
        """Remove the key's value and keep its history. Return the revision of the deletion.

        With ``revision``, this raises `WrongLastSequence` unless the key is still at it.

        If it is cancelled, it may have been stored all the same.
        """
        return await self._remove(key, [(OPERATION_HEADER, "DEL")], revision, None)

    async def purge(
        self, key: str, *, revision: int | None = None, ttl: float | None = None
    ) -> int:
        """Like `delete`, but remove the key's history too.

        One entry stays, to tell watchers. With ``ttl``, as in `create`, that expires in its turn.

        If it is cancelled, it may have been stored all the same.
        """
        if ttl is not None:
            require_seconds("ttl", ttl)
        return await self._remove(key, [(OPERATION_HEADER, "PURGE"), ROLLUP], revision, ttl)

    async def _remove(
        self, key: str, headers: list[tuple[str, str]], revision: int | None, ttl: float | None
    ) -> int:
        """Write a marker. If the key is a lease, the marker is all that tells of its holder."""
        last = None
        with suppress(MoonlinkError):  # A user who may not read can still delete.
            last = await self._find(key, None, consistent=False)
        if last is not None and (held_for := stated_ttl(last)):
            headers.append((TTL_HEADER, str(held_for)))
            ttl = ttl and max(ttl, held_for)
        return await self._write(key, b"", headers, revision=revision, ttl=ttl)

    async def purge_deletes(self, *, older_than: float = 1800.0) -> int:
        """Remove the markers of deleted keys, with those keys' history. Return how many keys.

        Only markers of at least ``older_than`` seconds go, by the server's clock, since a watcher
        that has not read one yet never learns of the deletion. 0 means every marker, except that
        of a deleted lease whose ``ttl`` has not passed. A value that is written meanwhile stays.
        If it is cancelled, some of the markers may be gone.
        """
        if isinstance(older_than, bool) or older_than != 0:
            require_seconds("older_than", older_than)
        origin: KeyValue = await self._origin()
        count = await origin._purge_deletes(older_than)
        # A purge does not reach a mirror.
        return count if origin is self else max(count, await self._purge_deletes(older_than))

    async def _purge_deletes(self, older_than: float) -> int:
        markers: dict[str, int] = {}
        async with self.watch(keys_only=True) as watcher:
            async for entry in watcher.initial():
                age = (opened_at(watcher) - entry.created).total_seconds()
                # In a purge, a key that another client spelt with a wildcard would match others.
                is_literal = {"*", ">"}.isdisjoint(entry.key.split("."))
                if (
                    entry.operation is not KeyOperation.PUT
                    and max(age, 0) >= max(older_than, stated_ttl(entry) or 0)
                    and is_literal
                ):
                    markers[entry.key] = entry.revision
        for key, revision in markers.items():
            await self._js.purge_stream(
                self._stream, subject=self._prefix + key, before_seq=revision + 1
            )
        return len(markers)

    @async_block
    async def lease(self, key: str, *, ttl: float = 10.0) -> AsyncIterator[Lease]:
        """Wait for a key and hold it for the length of an ``async with`` block.

        A task under the block renews it. If it cannot be sure that it still holds the key, it
        cancels the block before anybody else can get that, and raises `LeaseLost`. Leaving, also
        by cancellation, releases the key, within the client's ``close_timeout``. If that fails, the
        holder dies, or somebody else deletes the key, it is free after ``ttl`` seconds.

        Raises `ValueError` for a bucket in which a lease cannot be safe: one in memory, with a
        shorter ``ttl``, with ``persist_mode="async"``, with limits and ``discard="old"``, or with
        a mirror or sources. If the bucket is full, it raises what a `put` would.

        Waiting goes on through outages. In a cluster, the servers' times of day must agree within
        a tenth of ``ttl``.
        """
        require_seconds("ttl", ttl)
        if math.isinf(ttl):
            raise ValueError("ttl must be finite, or a dead holder would keep the key for ever")
        checked_key(key)
        nc = self._api.nc
        queues = queues_of(nc, self._write_prefix)
        async with Claim(nc, self, self._find, self._write, queues, key, ttl).hold() as lease:
            yield lease

    @async_block
    async def view(self, *patterns: str) -> AsyncIterator[KeyValueView]:
        """Keep the values of all keys, or of those that match a pattern, in a read-only mapping.

        It is complete on entry to the ``async with`` block, and tasks under the block keep it up
        to date with puts, deletes and expiry. In an outage it keeps the values that it has, and
        afterwards it agrees with the bucket again. What is removed with no marker, as by a purge of
        the stream, is noticed within 30 seconds, or later in a very large bucket.

        If the bucket is deleted or the client fails, the block is cancelled and raises that error.
        Leaving, also by cancellation, removes its consumer from the server.
        """
        self._subjects(patterns)
        async with Follower(self._api.nc, self, patterns).open() as view:
            yield view

    async def history(self, key: str) -> list[KeyValueEntry]:
        """Return the entries that the bucket holds for a key, oldest first, deletions included.

        Safe to cancel.
        """
        async with self._bucket_stream.everything(
            [self._prefix + existing_key(key)], "all"
        ) as messages:
            return [self._entry(msg) async for msg in messages]

    async def keys(self, *patterns: str) -> list[str]:
        """Return the keys that have a value, sorted: all, or those that match a pattern.

        No key that has a value throughout the call is missing, whatever is written meanwhile.

        Safe to cancel.
        """
        subjects, start = self._subjects(patterns), len(self._prefix)
        async with self._bucket_stream.everything(
            subjects, "last_per_subject", headers_only=True
        ) as found:
            last = {msg.subject[start:]: has_value(msg) async for msg in found}
        return sorted(key for key, is_there in last.items() if is_there)

    def watch(
        self,
        *patterns: str,
        updates_only: bool = False,
        include_history: bool = False,
        ignore_deletes: bool = False,
        keys_only: bool = False,
        from_revision: int | None = None,
    ) -> Watcher[KeyValueEntry]:
        """Follow keys, in an ``async with``: first each one's latest entry, then every change.

        Args:
            patterns: Keys, or patterns with ``*`` and ``>`` that do not overlap. By default, all.
            updates_only: Begin with the changes.
            include_history: Begin with every entry that the bucket holds.
            ignore_deletes: Leave out the entries that are not ``PUT``.
            keys_only: Do not fetch values, so that every entry's is empty.
            from_revision: Begin with every entry that the bucket holds from this one on.
        """

        def parse(msg: JetStreamMsg) -> KeyValueEntry | None:
            entry = self._entry(msg)
            return None if ignore_deletes and entry.operation is not KeyOperation.PUT else entry

        return Watcher(
            self._bucket_stream,
            self._subjects(patterns),
            parse,
            updates_only=updates_only,
            include_history=include_history,
            headers_only=keys_only,
            from_revision=from_revision,
        )

    async def _origin(self) -> "KeyValue":
        """Return the bucket that takes this one's writes."""
        if self._mirror is None:
            return self
        js, api = self._js, self._api
        if self._mirror.external is not None:
            js = Streams(Api(api.nc, None, self._mirror.external.api, api.timeout))
        config = (await js.stream_info(self._mirror.name)).config
        if config.mirror is not None:
            raise JetStreamError(
                f"{self.bucket!r} mirrors another mirror: open the bucket {config.mirror.name!r}"
            )
        return KeyValue(js, config)

    def _leaves_out(self, key: str) -> bool:
        """Whether this is a mirror of a part of a bucket, and the key lies outside that part."""
        if (mirror := self._mirror) is None:
            return False
        subject = f"$KV.{mirror.name.removeprefix(STREAM_PREFIX)}.{key}"
        filters = [each.src for each in mirror.subject_transforms or ()] or [mirror.filter_subject]
        return not covers((each or ">" for each in filters), subject)

    def _subjects(self, patterns: tuple[str, ...]) -> list[str]:
        return [self._prefix + checked_pattern(pattern) for pattern in patterns or [">"]]

    def _entry(self, msg: JetStreamMsg) -> KeyValueEntry:
        return KeyValueEntry(
            key=msg.subject.removeprefix(self._prefix),
            value=msg.data,
            revision=msg.metadata.stream_seq,
            operation=operation_of(msg.headers),
            created=msg.metadata.timestamp,
            headers=msg.headers,
        )

    async def _find(
        self, key: str, revision: int | None, *, consistent: bool, or_fail: bool = False
    ) -> KeyValueEntry | None:
        subject = self._prefix + existing_key(key)
        stored = await self._bucket_stream.find(
            subject, revision, consistent=consistent, or_fail=or_fail
        )
        if stored is None:
            return None
        return KeyValueEntry(
            key=key,
            value=stored.data,
            revision=stored.seq,
            operation=operation_of(stored.headers),
            created=stored.time,
            headers=stored.headers,
        )

    async def _write(
        self,
        key: str,
        value: Payload,
        headers: HeadersLike | None = None,
        *,
        revision: int | None = None,
        ttl: float | None = None,
    ) -> int:
        if ttl is not None:
            require_seconds("ttl", ttl)
            if ttl != math.inf and math.ceil(ttl) < self._least_ttl:
                raise ValueError(
                    f"the server would raise ttl={ttl:g} to the bucket's marker_ttl, "
                    f"{self._least_ttl:g}: lower that, or use a bucket with history=1"
                )
        key, value = existing_key(key), snapshot(value)
        self._bucket_stream.require_readable(self._prefix + key, len(value))
        before = self._own_writes.at_most(self._write_prefix, key)
        ack = await self._js.publish(
            self._write_prefix + key,
            value,
            headers=headers,
            ttl=ttl,
            expected_last_subject_seq=revision,
            timeout=self._api.timeout,
        )
        self._own_writes.note(self._write_prefix, key, ack.seq, before)
        return ack.seq

    def __repr__(self) -> str:
        return f"<KeyValue {self.bucket!r}>"


def _may_lag(entry: KeyValueEntry | None, revision: int | None, written: int) -> bool:
    """Whether a replica that has not got as far as ``written`` would give this answer."""
    if revision is not None:
        return entry is None and revision <= written
    return (0 if entry is None else entry.revision) < written


def _transformed_prefix(config: StreamConfig) -> str | None:
    transforms = (config.mirror and config.mirror.subject_transforms) or []
    found = (re.match(r"\$KV\.[^.{*]+\.", each.dest) for each in transforms)
    return next((each[0] for each in found if each), None)
