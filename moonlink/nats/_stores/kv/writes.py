"""Writes that depend on reads, and reads that must see earlier writes."""

import inspect
import random
import secrets
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import Protocol, TypeAlias, TypeVar
from weakref import WeakKeyDictionary

import trio

from ...._common.content import Headers, Payload, snapshot
from ...._common.errors import MoonlinkError, NoResponders, Outcome, restate
from ..._core.client import Client
from ..._jetstream.errors import WrongLastSequence, is_transient
from .entries import KeyOperation, KeyValueEntry, Write

# What a client has written, by which a get knows the answer of a replica that lags.


_MOST_KEYS = 16384


class OwnWrites:
    """The revisions of the keys that were written last, through any of one client's handles.

    A bucket is named by the prefix of the subjects that take its writes.
    """

    def __init__(self) -> None:
        self._revisions: OrderedDict[tuple[str, str], int] = OrderedDict()
        self._highest_forgotten: dict[str, int] = {}

    def at_most(self, bucket: str, key: str) -> int:
        """Return a revision that no write of this client to the key is above."""
        revision = self._revisions.get((bucket, key))
        return self._highest_forgotten.get(bucket, 0) if revision is None else revision

    def remembers(self, bucket: str, key: str) -> bool:
        return (bucket, key) in self._revisions

    def note(self, bucket: str, key: str, revision: int, before: int) -> None:
        """Keep the answer to a call, at whose start `at_most` gave ``before``.

        It may be lower than that, since entries expire and buckets are made again.
        """
        if (now := self.at_most(bucket, key)) != before:  # Another task's write may be the later.
            revision = max(revision, now)
        self._revisions[bucket, key] = revision
        self._revisions.move_to_end((bucket, key))
        if len(self._revisions) > _MOST_KEYS:
            (bucket, _), revision = self._revisions.popitem(last=False)
            self._highest_forgotten[bucket] = max(revision, self._highest_forgotten.get(bucket, 0))


_of_clients: WeakKeyDictionary[Client, OwnWrites] = WeakKeyDictionary()


def own_writes(nc: Client) -> OwnWrites:
    return _of_clients.setdefault(nc, OwnWrites())


# Changing a value by a function of it: read, compute, and write if nobody else has meanwhile.


_T = TypeVar("_T")

Modifier: TypeAlias = Callable[[bytes | None], Payload | Awaitable[Payload]]

_ID_HEADER = "Moonlink-Write-Id"
_FIRST_BACKOFF = 0.002
_LONGEST_BACKOFF = 1.0
_PAUSE = 0.1


class Find(Protocol):
    """Returns a key's last entry, or that at a revision. It may be a deletion."""

    async def __call__(
        self, key: str, revision: int | None, *, consistent: bool
    ) -> KeyValueEntry | None: ...


async def read_before_write(read: Callable[[], Awaitable[_T]], timeout: float) -> _T:
    """Ask again if the answer is lost. That leaves no doubt, as nothing has been stored yet."""
    deadline = trio.current_time() + timeout
    while True:
        try:
            return await read()
        except MoonlinkError as error:
            if not error.outcome_unknown:
                raise
            if trio.current_time() >= deadline:
                raise restate(error, Outcome.NOT_SENT) from error.__cause__
        await trio.sleep(_PAUSE)


class Modification:
    """One call of `KeyValue.modify`. Its writes bear an id, by which it knows them again."""

    def __init__(
        self,
        key: str,
        ttl: float | None,
        *,
        find: Find,
        write: Write,
        history: Callable[[str], Awaitable[list[KeyValueEntry]]],
        keys_expire: bool,
        timeout: float,
    ) -> None:
        self._key = key
        self._ttl = ttl
        self._find = find
        self._write_entry = write
        self._history = history
        self._keys_expire = keys_expire
        self._timeout = timeout
        self._id = secrets.token_hex(11)

    async def run(self, function: Modifier) -> KeyValueEntry:
        backoff, read = _FIRST_BACKOFF, partial(self._find, self._key, None, consistent=True)
        while True:
            last = await read_before_write(read, self._timeout)
            result = function(last.value if last and last.operation is KeyOperation.PUT else None)
            value = snapshot(await result if inspect.isawaitable(result) else result)
            if revision := await self._store(value, 0 if last is None else last.revision):
                return KeyValueEntry(
                    key=self._key,
                    value=value,
                    revision=revision,
                    operation=KeyOperation.PUT,
                    created=datetime.now(UTC),
                    headers=Headers({_ID_HEADER: self._id}),
                )
            await trio.sleep(random.uniform(0, backoff))
            backoff = min(2 * backoff, _LONGEST_BACKOFF)

    async def _store(self, value: bytes, previous: int) -> int | None:
        """Return the new revision, or `None` if it is certain that another write came first."""
        try:
            return await self._write(value, previous)
        except WrongLastSequence:
            return None
        except MoonlinkError as error:
            if not error.outcome_unknown:
                raise
            doubt = error
        # Only one of two writes that expect the same revision can be stored, unless they expect
        # no entry at all, and the first has expired since.
        may_repeat = bool(previous) or not self._keys_expire
        with trio.move_on_after(self._timeout):
            while True:
                try:
                    if may_repeat:
                        with suppress(WrongLastSequence):
                            return await self._write(value, previous)
                    entries = await self._history(self._key)
                    for entry in entries:
                        if entry.headers.get(_ID_HEADER) == self._id:
                            return entry.revision
                    if not may_repeat:
                        break
                    # Until the key has moved on, a cluster may still be storing the first write.
                    if (entries[-1].revision if entries else 0) != previous:
                        if await self._show_the_successor(entries, previous):
                            return None
                        break
                except MoonlinkError as error:
                    if not (is_transient(error) or isinstance(error, NoResponders)):
                        break
                await trio.sleep(_PAUSE)
        doubt.add_note(f"what became of the write to {self._key!r} could not be found out")
        raise doubt

    async def _write(self, value: bytes, previous: int) -> int:
        headers = {_ID_HEADER: self._id}
        return await self._write_entry(self._key, value, headers, revision=previous, ttl=self._ttl)

    async def _show_the_successor(self, entries: list[KeyValueEntry], previous: int) -> bool:
        """Whether the entry that came straight after revision ``previous`` is among these."""
        for entry in entries:
            expected = entry.headers.get("Nats-Expected-Last-Subject-Sequence")
            if entry.revision == previous + 1 or expected == str(previous):
                return True
        # A key's oldest entries go first, so while that one is there, so are all the later ones.
        if not previous or self._ttl is not None:
            return False
        return await self._find(self._key, previous, consistent=True) is not None
