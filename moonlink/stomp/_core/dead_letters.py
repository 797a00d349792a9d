"""Listing a worker's dead letters on STOMP, which can neither browse a queue nor count it.

So a subscription takes all the letters without acknowledging any, until the queue falls silent, and
leaving gives them back.
"""

import math
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from functools import partial

import trio

from ..._common.errors import BrokerError, PermissionDenied
from ..._workers import records
from ..._workers.jobs import StoredLetter
from .dialects import Dialect
from .job_queues import JobQueues, Subscribe, canonical, is_queue, reads, restore
from .message import Message, ack_state
from .session import MAX_PREFETCH
from .side_connection import existing_queue

_SILENCE = 1.0
_HALF_A_PAGE = 100
"""ActiveMQ hands out 200 messages, and more only after a send, an ack or a new subscription."""
_UNLISTABLE = {
    "quorum": "a quorum queue counts each listing as a delivery, and drops a message at its limit",
    "stream": "nothing can be deleted from a stream",
}


@asynccontextmanager
async def list_dead_letters(
    dialect: Dialect, queues: JobQueues, subscribe: Subscribe, source: str, named: str | None
) -> AsyncIterator[AsyncIterator[StoredLetter[Message]]]:
    places, found = [queues.dead], []
    if named and is_queue(dialect, named) and not reads(dialect, queues.dead, named):
        places.append(named)
    async with AsyncExitStack() as stack:
        for place in places:
            # With a place of the user's own, a worker may never have been allowed to use its own.
            with suppress(*([PermissionDenied] if place != places[-1] else [])):
                if (destination := await _to_subscribe(dialect, queues, place)) is not None:
                    found += await _read_all(dialect, partial(subscribe, destination), stack)
        yield _Listing(_letters_among(found, dialect, queues, source))


async def _to_subscribe(dialect: Dialect, queues: JobQueues, place: str) -> str | None:
    """Return `None` if there is no such queue."""
    if not dialect.declares_queues:
        return place
    name = canonical(dialect, place)[0].removeprefix("/queue/")
    kind = await queues.describe(name)
    if kind in _UNLISTABLE:
        raise ValueError(f"the dead letters in {place} cannot be listed: {_UNLISTABLE[kind]}")
    if kind in ("unknown", "locked"):
        raise PermissionDenied(f"RabbitMQ did not let a second connection read {place}")
    return None if kind == "missing" else existing_queue(name)


async def _read_all(dialect: Dialect, subscribe: Subscribe, stack: AsyncExitStack) -> list[Message]:
    """The letters are held for as long as ``stack`` lasts."""
    asked_at = trio.current_time()
    letters = await stack.enter_async_context(subscribe(prefetch=MAX_PREFETCH))
    silence = _SILENCE + 2 * (trio.current_time() - asked_at)
    found, began_at, deadline = [], records.now(), trio.current_time() + silence
    while True:
        with trio.move_on_at(deadline) as waiting:
            found.append(await letters.receive())
        if waiting.cancelled_caught:
            return found
        if dialect.name == "activemq" and len(found) % _HALF_A_PAGE == 0:
            async with subscribe(selector="1 = 0"):
                pass
        if _stored_at(found[-1]) <= began_at:  # Or a failing worker could keep it going.
            deadline = trio.current_time() + silence


def _stored_at(letter: Message) -> float:
    with suppress(ValueError):
        return datetime.fromisoformat(
            letter.headers.get(records.DEAD_PREFIX + "Time", "")
        ).timestamp()
    return -math.inf


def _letters_among(
    found: list[Message], dialect: Dialect, queues: JobQueues, source: str
) -> Iterator[StoredLetter[Message]]:
    parts: dict[str, dict[str, Message]] = {}
    for message in found:
        headers, id = message.headers, message.headers.get(records.ID, "")
        if records.PART in headers:
            parts.setdefault(id, {})[headers[records.PART]] = message
    for message in found:
        headers, id = message.headers, message.headers.get(records.ID, "")
        if records.DEAD_PREFIX + "Reason" not in headers:
            continue
        if (name := headers.get(records.DEAD_PREFIX + "Source")) is None:  # In format 1.
            if not reads(dialect, source, records.origin_of(headers)):
                continue
        elif name != queues.name:
            continue
        count = int(headers.get(records.PARTS, "0"))
        own = [part for n in range(1, count + 1) if (part := parts.get(id, {}).get(str(n)))]
        if len(own) < count:
            raise BrokerError(f"the queue no longer has all the parts of dead letter {id}")
        restore(message, dialect, [part.data for part in own] if own else None)
        yield StoredLetter(headers, message, partial(_delete, [message, *own]))
    if len(found) >= MAX_PREFETCH:
        raise BrokerError(f"STOMP can list only the first {MAX_PREFETCH} messages of a queue")


class _Listing(AsyncIterator[StoredLetter[Message]]):
    def __init__(self, letters: Iterator[StoredLetter[Message]]) -> None:
        self._letters = letters

    async def __anext__(self) -> StoredLetter[Message]:
        for letter in self._letters:
            return letter
        raise StopAsyncIteration


async def _delete(messages: list[Message]) -> None:
    for message in messages:
        if ack_state(message).verdict != "NACK":
            await message.ack(receipt=True)
