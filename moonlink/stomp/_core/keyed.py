"""What order by key needs of STOMP: one active worker, and records of jobs that wait in place.

A queue hands its unsettled messages out again in their order, so it is enough that one subscription
at a time has them. ActiveMQ has exclusive consumers for that. On RabbitMQ an exclusive queue is the
lock, on the very link that has the jobs, so that the broker frees both together.
"""

import json
import math
from collections.abc import Callable
from contextlib import AsyncExitStack

import trio

from ..._common.content import Headers
from ..._common.errors import MoonlinkError, PermissionDenied
from ..._engine.link import Link
from ..._workers import records
from ..._workers.jobs import Jobs
from .dialects import Dialect
from .headers import Pairs
from .job_queues import JobQueues, Subscribe
from .message import Message
from .protocol import StompProtocol
from .session import MAX_PREFETCH

EXCLUSIVE_CONSUMER = ("activemq.exclusive", "true")

_SECONDS_BETWEEN_TRIES = 2.0
_SECONDS_TO_REQUEUE = 0.25
"""RabbitMQ may delete a dead connection's lock a moment before it puts its messages back."""
_SECONDS_TO_READ = 30.0
_SECONDS_OF_SILENCE = 0.5
_ENTRIES_BEFORE_REWRITING = 150
_RECORD_LIFETIME = 7 * 86400.0
_END = "Moonlink-End"


def require_fit_for_keys(dialect: Dialect, *, is_entered: bool, is_acknowledged: bool) -> None:
    hazards = {
        f"{dialect.title} has no known way to keep a second worker from the queue": (
            dialect.locks is None or not dialect.gives_receipts
        ),
        "with ack='auto' a lost link takes jobs with it": not is_acknowledged,
        "it has been entered already: give it to serve as client.subscribe returns it": is_entered,
    }
    for hazard, applies in hazards.items():
        if applies:
            raise ValueError(f"key= cannot keep the order on this subscription, as {hazard}")


async def take_lock(
    queues: JobQueues,
    subscribe: Subscribe,
    stack: AsyncExitStack,
    jobs: Jobs[Message],
    on_standby: Callable[[], None],
) -> Link[StompProtocol]:
    """Return the link that has RabbitMQ's lock, for as long as ``stack`` lasts."""
    while True:
        await jobs.stand_by(0)
        link = queues.link
        try:
            if await _try_lock(queues, subscribe, stack):
                break
        except PermissionDenied as error:
            error.add_note(
                "With key=, the worker holds an exclusive queue as a lock. Allow it to create, "
                "write and read queues whose names begin with 'moonlink.', and to read amq.topic."
            )
            raise
        except MoonlinkError as error:
            if not str(error).startswith("resource_locked"):  # Another worker is trying just now.
                jobs.warn(f"the worker cannot take the lock that key= needs: {error}")
        on_standby()
        await jobs.stand_by(_SECONDS_BETWEEN_TRIES)
    await trio.sleep(_SECONDS_TO_REQUEUE)
    return link


async def _try_lock(queues: JobQueues, subscribe: Subscribe, stack: AsyncExitStack) -> bool:
    """Asking for a lock that is taken would cost the client its link.

    So workers ask one at a time, each holding a second lock on a side connection meanwhile.
    """
    lock, turn = (f"moonlink.{kind}.{queues.name}" for kind in ("lock", "turn"))
    if await queues.describe(lock) == "locked":
        return False
    async with queues.subscribed_on_the_side({f"/topic/{turn}": _exclusive_queue(turn)}):
        if await queues.describe(lock) != "missing":
            return False
        headers = _exclusive_queue(lock)
        await stack.enter_async_context(subscribe(f"/topic/{lock}", ack="auto", headers=headers))
    return True


def _exclusive_queue(name: str) -> Pairs:
    """For a topic, since RabbitMQ would declare a ``/queue/`` only once on each connection."""
    return ("x-queue-name", name), ("exclusive", "true"), ("auto-delete", "true")


class RecordLog:
    """A queue of changes to records, which only the active worker reads, and now and then shortens.

    Each message is a JSON object from job ids to the headers of their records, or to ``null``.
    """

    def __init__(
        self, queues: JobQueues, subscribe: Subscribe, warn: Callable[[str], None]
    ) -> None:
        self._warn = warn
        self._queues = queues
        self._subscribe = subscribe
        self._destination = queues.waiting("records")
        self._records: dict[str, records.Pairs] = {}
        self._unwritten: dict[str, records.Pairs | None] = {}
        self._entries: int | None = None  # Until it has been read.
        self._usable_at = -math.inf
        self._turn = trio.Lock()

    async def get(self, id: str) -> records.Record | None:
        async with self._turn:
            await self._rewrite_if_due()
        return records.Record.read(Headers(self._records[id])) if id in self._records else None

    async def put(self, id: str, record: records.Record | None) -> None:
        if record is None and id not in self._records:
            return
        written = ("Written", str(records.now()))
        self._unwritten[id] = None if record is None else [*record.headers(), written]
        async with self._turn:  # Whoever has it writes for all who wait, in one round trip.
            await self._rewrite_if_due()
            changes, self._unwritten = self._unwritten, {}
            self._apply(changes)
            if changes and self._entries is not None:
                self._entries += 1
                try:
                    await self._append(changes)
                except MoonlinkError as error:
                    self._warn_of(error)

    async def _rewrite_if_due(self) -> None:
        is_due = self._entries is None or self._entries > _ENTRIES_BEFORE_REWRITING
        if is_due and self._usable_at <= trio.current_time():
            try:
                with trio.fail_after(_SECONDS_TO_READ):
                    await self._rewrite()
            except (MoonlinkError, trio.TooSlowError, ValueError) as error:
                pause = math.inf if isinstance(error, PermissionDenied) else _SECONDS_TO_READ
                self._usable_at, self._entries = trio.current_time() + pause, None
                self._warn_of(error)

    def _warn_of(self, error: Exception) -> None:
        self._warn(f"{self._destination} failed, so a restart may forget counts: {error!r}")

    async def _rewrite(self) -> None:
        queues, end = self._queues, records.new_id()
        headers = queues.subscription_headers(self._destination)
        await self._append({}, (_END, end))  # Which also shows that it may be used.
        await queues.try_subscribing([self._destination])
        async with self._subscribe(
            self._destination, prefetch=MAX_PREFETCH, headers=headers
        ) as log:
            entries: list[Message] = []
            while not entries or entries[-1].headers.get(_END) != end:
                with trio.move_on_after(_SECONDS_OF_SILENCE) as silence:
                    entries.append(await log.receive())
                if silence.cancelled_caught:
                    # ActiveMQ hands out 200 messages, and more only after a send or an ack.
                    await self._append({})
            for entry in entries:
                self._apply(json.loads(entry.data))
            await self._append(dict(self._records))
            for entry in entries:
                await entry.ack()
        self._entries = 1

    def _apply(self, changes: dict[str, records.Pairs | None]) -> None:
        for id, headers in changes.items():
            times = [float(v) for name, v in headers or () if name in ("Written", "Moonlink-Due")]
            if headers is None or max(times, default=0) < records.now() - _RECORD_LIFETIME:
                self._records.pop(id, None)
            else:
                self._records[id] = headers

    async def _append(self, changes: object, *headers: tuple[str, str]) -> None:
        entry = records.Copy(list(headers), json.dumps(changes).encode())
        await self._queues.store([self._destination], [entry])
