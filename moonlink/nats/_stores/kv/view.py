"""A bucket's values, kept in memory and up to date.

A watcher brings each write. But nothing is written when an entry expires in a bucket without
markers, or when the stream is purged, and a marker may be purged before the watcher has read it.
So a view works out for itself when entries expire. It also compares its keys with the bucket's
after each reconnect and at intervals, if the bucket has lost any entry since the last time.
"""

import heapq
import math
import re
from collections.abc import AsyncIterator, ItemsView, Iterator, Mapping, ValuesView
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Protocol

import trio

from ...._common.errors import ClientClosed, MoonlinkError, restate
from ...._common.events import State
from ...._engine.tasks import background_task
from ..._core.client import Client
from ..._jetstream.errors import is_transient
from ..buckets import BucketStatus
from ..watcher import Watcher, keep_through_drains, opened_at
from .entries import KeyOperation, KeyValueEntry

_REVIEW_INTERVAL = 30.0
_KEYS_REVIEWED_PER_SECOND = 1000  # So that a large bucket is compared less often.
_PAUSE = 1.0
_DURATION = re.compile(r"(\d+(?:\.\d*)?)(ms|s|m|h|$)")
_SECONDS = {"ms": 0.001, "s": 1, "": 1, "m": 60, "h": 3600}


class Bucket(Protocol):
    async def status(self) -> BucketStatus: ...
    async def get(self, key: str, *, consistent: bool) -> KeyValueEntry | None: ...
    def watch(self, *patterns: str, keys_only: bool = False) -> Watcher[KeyValueEntry]: ...


class KeyValueView(Mapping[str, bytes]):
    """A read-only mapping of keys to values that follows a bucket. Made by `KeyValue.view`.

    Iterating gives what was there when the loop began. Once the view has ceased to follow the
    bucket, reading it raises: the cause, or after its block `trio.ClosedResourceError`.
    """

    def __init__(self, follower: "Follower") -> None:
        self._follower = follower

    def __getitem__(self, key: str) -> bytes:
        return self._follower.entries()[key].value

    def __len__(self) -> int:
        return len(self._follower.entries())

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._follower.entries()))

    def items(self) -> ItemsView[str, bytes]:
        """Return the keys and values as they are now."""
        return dict(super().items()).items()

    def values(self) -> ValuesView[bytes]:
        """Return the values as they are now."""
        return dict(super().items()).values()

    async def changed(self) -> None:
        """Wait until a key comes, goes or gets another value. Cancelling it changes nothing."""
        await self._follower.changed()

    def __repr__(self) -> str:
        return f"<KeyValueView of {self._follower.bucket!r}>"


class Follower:
    def __init__(self, nc: Client, bucket: Bucket, patterns: tuple[str, ...]) -> None:
        self.bucket = bucket
        self._nc = nc
        self._patterns = patterns
        self._entries: dict[str, KeyValueEntry] = {}
        self._expiries: list[tuple[float, str, int]] = []  # A heap, with replaced entries too.
        self._position = 0  # The last revision that the watcher has brought.
        self._max_age = math.inf
        self._removed = 0
        self._clock_offset = 0.0  # What makes trio's time of the server's.
        self._next_expiry = trio.CancelScope()
        self._change = trio.Event()
        self._failure: MoonlinkError | None = None
        self._is_left = False

    def entries(self) -> Mapping[str, KeyValueEntry]:
        if self._failure is not None:
            raise restate(self._failure)
        if self._is_left:
            raise trio.ClosedResourceError("a view is read only inside its async with block")
        if self._nc.state is State.CLOSED:
            raise ClientClosed("the view follows its bucket no more: the client is closed")
        return self._entries

    async def changed(self) -> None:
        self.entries()
        await self._change.wait()
        self.entries()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[KeyValueView]:
        reconnects = self._nc.statistics().reconnects
        self._note_status(await self.bucket.status())
        async with self.bucket.watch(*self._patterns) as watcher:
            self._set_clock(watcher)
            async for entry in watcher.initial():
                self._accept(entry)
            keep_through_drains(watcher)  # The work that a drain waits for may read the view.
            async with (
                background_task(partial(self._follow, watcher), "moonlink.view"),
                background_task(partial(self._keep_reviewing, reconnects), "moonlink.view-review"),
            ):
                try:
                    yield KeyValueView(self)
                finally:
                    self._is_left = True
                    self._announce()

    async def _follow(self, watcher: Watcher[KeyValueEntry]) -> None:
        try:
            with suppress(trio.EndOfChannel, ClientClosed):
                while True:
                    with self._until_next_expiry():
                        self._accept(await watcher.receive())
            # The program is closing its client, which is no failure of the view's block.
            await self._nc.wait_state(State.CLOSED)
            self._announce()
        except MoonlinkError as error:
            self._fail(error)
            raise

    def _fail(self, error: MoonlinkError) -> None:
        self._failure = restate(error)
        self._announce()

    def _announce(self) -> None:
        self._change.set()
        self._change = trio.Event()

    def _accept(self, entry: KeyValueEntry) -> None:
        self._position = entry.revision
        self._set(entry.key, entry if entry.operation is KeyOperation.PUT else None)

    def _set(self, key: str, entry: KeyValueEntry | None) -> None:
        earlier = self._entries.pop(key, None)
        if entry is not None:
            self._entries[key] = entry
            self._schedule_expiry(entry)
        if (earlier and earlier.value) != (entry and entry.value):
            self._announce()

    # Expiry.

    def _set_clock(self, watcher: Watcher[KeyValueEntry]) -> None:
        self._clock_offset = trio.current_time() - opened_at(watcher).timestamp()

    def _schedule_expiry(self, entry: KeyValueEntry) -> None:
        if len(self._expiries) > 2 * len(self._entries):
            self._schedule_all()
        elif (due := self._expiry_of(entry)) < math.inf:
            heapq.heappush(self._expiries, (due, entry.key, entry.revision))
            self._wake_for(due)

    def _schedule_all(self) -> None:
        every = (
            (self._expiry_of(each), each.key, each.revision) for each in self._entries.values()
        )
        self._expiries = sorted(each for each in every if each[0] < math.inf)
        if self._expiries:
            self._wake_for(self._expiries[0][0])

    def _wake_for(self, due: float) -> None:
        self._next_expiry.deadline = min(self._next_expiry.deadline, due + self._clock_offset)

    def _expiry_of(self, entry: KeyValueEntry) -> float:
        """By the server's clock."""
        own = entry.headers.get("Nats-TTL", "")
        if own == "never":
            return math.inf
        ttl = sum(float(number) * _SECONDS[unit] for number, unit in _DURATION.findall(own))
        return entry.created.timestamp() + min(ttl or math.inf, self._max_age)

    def _until_next_expiry(self) -> trio.CancelScope:
        """Drop what has expired, and return a scope that ends when the next entry does."""
        deadline = math.inf
        while self._expiries:
            due, key, revision = self._expiries[0]
            if due + self._clock_offset > trio.current_time():
                deadline = due + self._clock_offset
                break
            heapq.heappop(self._expiries)
            if key in self._entries and self._entries[key].revision == revision:
                self._set(key, None)
        self._next_expiry = trio.CancelScope(deadline=deadline)
        return self._next_expiry

    # Comparing.

    async def _keep_reviewing(self, reconnects: int) -> None:
        rest = _REVIEW_INTERVAL
        while True:
            try:
                with trio.move_on_after(rest):
                    if self._nc.statistics().reconnects == reconnects:
                        await self._nc.wait_state(State.RECONNECTING)
                await self._nc.wait_state(State.CONNECTED)
                reconnects = self._nc.statistics().reconnects
                await self._review()
                rest = max(_REVIEW_INTERVAL, len(self._entries) / _KEYS_REVIEWED_PER_SECOND)
            except MoonlinkError as error:
                if self._nc.state in (State.DRAINING, State.CLOSED):
                    return  # The watcher tells of that.
                if not is_transient(error):
                    self._fail(error)
                    raise
                rest = _PAUSE

    def _note_status(self, status: BucketStatus) -> None:
        self._max_age, self._removed = status.ttl or math.inf, _removed_from(status)

    async def _review(self) -> None:
        status = await self.bucket.status()
        if _removed_from(status) == self._removed and (status.ttl or math.inf) == self._max_age:
            return
        held, position = dict(self._entries), self._position
        async with self.bucket.watch(*self._patterns, keys_only=True) as watcher:
            self._set_clock(watcher)
            stored = {entry.key: entry async for entry in watcher.initial()}
        self._max_age = status.ttl or math.inf
        self._schedule_all()
        # A key that the watcher has changed meanwhile, or has yet to change, is left to it.
        for key in held.keys() - stored.keys():
            if self._entries.get(key) is held[key]:
                self._set(key, None)
        for key, last in stored.items():
            ours = held.get(key)
            revision = last.revision if last.operation is KeyOperation.PUT else None
            if last.revision <= position and revision != (ours and ours.revision):
                entry = await self.bucket.get(key, consistent=True)
                if self._entries.get(key) is ours and (not entry or entry.revision <= position):
                    self._set(key, entry)
        self._note_status(status)


def _removed_from(status: BucketStatus) -> int:
    """How many entries the bucket has lost in its life, for whatever reason."""
    state = status.stream_info.state
    return state.last_seq - state.messages
