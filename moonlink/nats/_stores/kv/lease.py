"""Leases: a key that one task at a time holds, for as long as it keeps writing to it.

Every write expects the revision before it, so the stream's leader decides who holds the key. The
value names the holder and its ``ttl``. A waiter overwrites an entry once that has stood for so
long. The holder counts from before it sent that entry, and stops a tenth earlier.

A deletion that is not the holder's own release has to stand for as long, because the holder knows
nothing of it until its next renewal. It replaces the holder's entry, so it repeats that ``ttl``.
"""

import json
import math
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from typing import Protocol
from weakref import WeakValueDictionary

import trio

from ...._common.errors import MoonlinkError, NoResponders
from ...._common.events import State
from ...._engine.client import connection_of
from ...._engine.tasks import background_task
from ..._core.client import Client
from ..._jetstream.config import StreamConfig
from ..._jetstream.errors import WrongLastSequence, is_transient
from ..buckets import BucketStatus, is_full
from ..watcher import Watcher, opened_at
from .entries import OPERATION_HEADER, KeyOperation, KeyValueEntry, Write
from .writes import Find

_SAFE_SHARE = 0.9
_RENEWALS_PER_TTL = 3
_PAUSE = 0.1
_RELEASES_AT_ONCE = 64
_LEASE_HEADER = "Moonlink-Lease"
TTL_HEADER = "Moonlink-Lease-Ttl"
_RELEASE = [(OPERATION_HEADER, "DEL"), (_LEASE_HEADER, "released")]


class LeaseLost(MoonlinkError):
    """A lease could not be renewed in time, or its key was taken, so its block was cancelled."""


@dataclass(frozen=True, kw_only=True, slots=True)
class Lease:
    """A key that is held. Made by `KeyValue.lease`."""

    key: str
    revision: int
    """A fencing token, which is higher than that of every earlier holder."""


class Bucket(Protocol):
    async def status(self) -> BucketStatus: ...
    def watch(self, *patterns: str) -> Watcher[KeyValueEntry]: ...


def stated_ttl(entry: KeyValueEntry) -> float | None:
    """Return the ``ttl`` of the lease that an entry is, or that it deleted."""
    with suppress(ValueError, TypeError, KeyError, RecursionError, OverflowError):
        if entry.operation is not KeyOperation.PUT:
            ttl = float(entry.headers[TTL_HEADER])
        elif isinstance((fields := json.loads(entry.value))["holder"], str):
            ttl = fields["ttl"]
        else:
            return None
        if 0 < ttl < math.inf:
            return float(ttl)
    return None


def _require_safe(config: StreamConfig, ttl: float) -> None:
    is_limited = (config.max_bytes or -1) > 0 or (config.max_msgs or -1) > 0
    hazards = {
        "its entries expire first: raise its ttl (max_age), or remove that": 0
        < (config.max_age or 0)
        < ttl,
        "a restart would empty it: use storage='file'": config.storage == "memory",
        "a crash could undo writes: use persist_mode='default'": config.persist_mode == "async",
        "other keys could push this one out: use discard='new'": is_limited
        and config.discard != "new",
        "it has a mirror or sources: use the bucket that they come from": bool(
            config.mirror or config.sources
        ),
    }
    for hazard, applies in hazards.items():
        if applies:
            raise ValueError(
                f"a lease of {ttl:g} s cannot be safe in stream {config.name!r}, as {hazard}"
            )


class Queues:
    """Where one client's claims on one bucket take turns, however many they are."""

    def __init__(self) -> None:
        self._waiters: WeakValueDictionary[str, trio.Lock] = WeakValueDictionary()
        self.releases = trio.Semaphore(_RELEASES_AT_ONCE)

    def waiting_for(self, key: str) -> trio.Lock:
        """Only the first waiter asks the server, or each would answer every hand-over."""
        return self._waiters.setdefault(key, trio.Lock())


_queues: WeakValueDictionary[tuple[Client, str], Queues] = WeakValueDictionary()


def queues_of(nc: Client, bucket: str) -> Queues:
    return _queues.setdefault((nc, bucket), Queues())


class Claim:
    """One attempt to get a key and keep it."""

    def __init__(
        self,
        nc: Client,
        bucket: Bucket,
        find: Find,
        write: Write,
        queues: Queues,
        key: str,
        ttl: float,
    ) -> None:
        self._nc = nc
        self._bucket = bucket
        self._find_entry = find
        self._write_entry = write
        self._queues = queues
        self._key = key
        self._ttl = ttl
        self._value = json.dumps({"holder": secrets.token_hex(16), "ttl": ttl}).encode()
        self._expiry: float | None = None
        self._revision = 0
        self._sent_at = -math.inf  # Of the last write that succeeded.
        self._round_trip = 0.0
        self._may_hold = self._has_held = False
        self._holders_ttl = ttl  # Of the last holder that was seen. Until then, it is a guess.
        self._body = trio.CancelScope()
        self._trouble = "no renewal was answered in time"

    @asynccontextmanager
    async def hold(self) -> AsyncIterator[Lease]:
        try:
            async with self._queues.waiting_for(self._key):
                while not await self._try_to_acquire():  # noqa: ASYNC110 - it pauses between tries
                    await trio.sleep(_PAUSE)
            async with background_task(self._renew, "moonlink.lease"):
                with self._body:
                    yield Lease(key=self._key, revision=self._revision)
                    is_lost = self._body.cancel_called
                if self._body.cancelled_caught or is_lost:
                    raise LeaseLost(f"the lease on {self._key!r} was lost: {self._trouble}")
        finally:
            if self._may_hold:
                await self._release()

    async def _try_to_acquire(self) -> bool:
        try:
            await self._acquire()
        except MoonlinkError as error:  # An outage or an election is waited out.
            self._raise_unless_passing(error)
            return False
        return True

    async def _acquire(self) -> None:
        config = (await self._bucket.status()).stream_info.config
        _require_safe(config, self._ttl)
        if config.allow_msg_ttl and config.max_msgs_per_subject == 1:
            self._expiry = self._ttl  # The server can then clear a dead holder's entry away.
        if await self._take():
            return
        # A key that has been released is free too, and that needs no watcher.
        if self._ttl_in(last := await self._read_or(None)) == 0 and await self._take(last):
            return
        async with self._bucket.watch(self._key) as changes:
            opened = opened_at(changes), trio.current_time()
            entry, look_at = last, self._free_at(last, *opened)
            while True:
                with trio.move_on_at(look_at) as waiting:
                    news = await changes.receive()
                if not waiting.cancelled_caught:
                    is_news = entry is None or news.revision > entry.revision
                    latest = news if is_news else entry
                elif self._ttl_in(entry) is not None and await self._take(entry):
                    return
                else:
                    latest = await self._read_or(entry)
                if latest == entry:
                    seconds = _PAUSE if self._ttl_in(entry) is not None else self._ttl
                    look_at = max(look_at, trio.current_time() + seconds)
                else:
                    entry, look_at = latest, self._free_at(latest, *opened)

    def _ttl_in(self, entry: KeyValueEntry | None) -> float | None:
        """Return how long an entry holds the key, or `None` for a value that is no lease."""
        if entry is None or entry.value == self._value:
            return 0.0
        if entry.operation is KeyOperation.PUT:
            return stated_ttl(entry)
        if entry.headers.get("Nats-Marker-Reason") == "MaxAge" or _LEASE_HEADER in entry.headers:
            return 0.0
        return max(stated_ttl(entry) or 0.0, self._holders_ttl)

    def _free_at(self, entry: KeyValueEntry | None, server_time: datetime, then: float) -> float:
        ttl = self._ttl_in(entry)
        if ttl is None:  # It is never overwritten, but it may expire unannounced.
            return trio.current_time() + self._ttl
        self._holders_ttl = ttl or self._holders_ttl
        if entry is not None and entry.created < server_time:
            return then + ttl - (server_time - entry.created).total_seconds()
        return trio.current_time() + ttl

    async def _take(self, entry: KeyValueEntry | None = None) -> bool:
        self._revision = 0 if entry is None else entry.revision
        try:
            await self._write()
        except MoonlinkError as error:
            self._raise_unless_passing(error)
            return False
        # An answer that took too long would leave no time for the first renewal.
        if trio.current_time() < self._sent_at + self._ttl / 2:
            self._has_held = True
            self._body.deadline = self._sent_at + _SAFE_SHARE * self._ttl
            return True
        return False

    async def _write(self) -> None:
        sent_at, may_hold, self._may_hold = trio.current_time(), self._may_hold, True
        try:
            self._revision = await self._write_entry(
                self._key, self._value, revision=self._revision, ttl=self._expiry
            )
        except WrongLastSequence:
            self._may_hold = may_hold
            raise
        self._sent_at, self._round_trip = sent_at, trio.current_time() - sent_at

    async def _read_or(self, known: KeyValueEntry | None) -> KeyValueEntry | None:
        try:
            return await self._find_entry(self._key, None, consistent=True)
        except MoonlinkError as error:
            self._raise_unless_passing(error)
            return known

    def _raise_unless_passing(self, error: MoonlinkError) -> None:
        may_pass = isinstance(error, WrongLastSequence | NoResponders) or is_transient(error)
        if is_full(error):  # A holder goes on trying for as long as its lease lasts.
            may_pass = self._has_held
        if self._nc.state is State.CLOSED or not may_pass:
            raise error

    async def _renew(self) -> None:
        interval = self._ttl / _RENEWALS_PER_TTL
        try:
            while True:
                await trio.sleep_until(max(self._sent_at + interval, trio.current_time()))
                # A request that an election has swallowed must leave time for another.
                with trio.move_on_after(interval / 2 + self._round_trip):
                    await self._renew_once()
        except MoonlinkError as error:
            self._trouble = str(error)
            self._body.cancel()

    async def _renew_once(self) -> None:
        try:
            try:
                await self._write()
                if not self._body.cancel_called:  # Which looks at the clock, after a stalled loop.
                    self._body.deadline = self._sent_at + _SAFE_SHARE * self._ttl
            except WrongLastSequence:
                if not await self._is_still_ours():
                    raise LeaseLost("its key was changed or removed") from None
        except MoonlinkError as error:
            self._raise_unless_passing(error)
            self._trouble = f"it could not be renewed in time: {error}"
            await trio.sleep(min(_PAUSE, self._ttl / 20))

    async def _is_still_ours(self) -> bool:
        """An earlier write may have been stored, though its answer never came."""
        entry = await self._find_entry(self._key, None, consistent=True)
        if entry is None or entry.value != self._value:
            return False
        self._revision = entry.revision
        return True

    async def _release(self) -> None:
        """If this fails, the key is free after its ttl."""
        now, close_timeout = trio.current_time(), connection_of(self._nc).lifecycle.close_timeout
        free_at = (self._sent_at if self._has_held else now) + self._ttl
        with (
            trio.move_on_at(min(now + close_timeout, free_at), shield=True),
            suppress(MoonlinkError),
        ):
            async with self._queues.releases:
                while not await self._try_to_release():  # noqa: ASYNC110 - it pauses between tries
                    await trio.sleep(_PAUSE)

    async def _try_to_release(self) -> bool:
        try:
            is_ours = self._has_held or await self._is_still_ours()
            while is_ours:
                with suppress(WrongLastSequence):
                    await self._write_entry(self._key, b"", _RELEASE, revision=self._revision)
                    break
                is_ours = await self._is_still_ours()
        except MoonlinkError as error:
            if self._nc.state is State.CLOSED or not is_transient(error):
                raise
            return False
        return True
