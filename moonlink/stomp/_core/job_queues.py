"""Where a worker on STOMP stores things: the names of its queues, and the copies that go there.

RabbitMQ closes a connection for a queue that is denied, full or declared otherwise. So there, and
on an unknown broker, copies go out on a connection of their own, and the client's link is safe.
"""

import hashlib
import json
import math
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Literal, TypeAlias
from urllib.parse import unquote

import trio

from ..._common.content import Headers
from ..._common.errors import BrokerError, Disconnected, MoonlinkError, PermissionDenied, Timeout
from ..._engine.connection import Connection
from ..._engine.link import Link
from ..._engine.subscription import BaseSubscription
from ..._workers import records
from ..._workers.jobs import StoredLetter
from .._wire.decoder import Frame
from .._wire.encoder import escaped_lines
from .dialects import Dialect
from .headers import TEXT_MESSAGE, Pairs, routing
from .message import Message, ack_state, origin_of, replace_content, with_amqp_reply_address
from .parcels import Send
from .protocol import StompProtocol
from .sender import Sender
from .session import MAX_PREFETCH
from .side_connection import SideConnection, existing_queue
from .transaction import replace_message

Subscribe: TypeAlias = Callable[..., BaseSubscription[Message]]
"""The client's `subscribe`."""
QueueKind: TypeAlias = Literal["classic", "quorum", "stream", "locked", "missing", "unknown"]

STEPS = (2, 10, 40, 150, 600)
"""For how many seconds at most each wait queue holds a job. Like delays keep a queue in order."""
ALONE = "alone"
"""The queue of jobs that are suspected of killing their process. They are fetched one at a time."""

_SECONDS = 10.0
_SIDE_CONNECTION_SECONDS = 5.0
"""RabbitMQ declares a queue only once for each connection, and would not notice its deletion."""
_MOST_HEADERS = 90  # RabbitMQ takes 100.
_LONGEST_NAME, _LONGEST_VALUE = 200, 2000  # RabbitMQ takes 255 bytes, and ActiveMQ 10 kB a line.
_KIND_BY_ERROR: dict[str, QueueKind] = {
    "precondition_failed": "classic",
    "resource_locked": "locked",
    "not_found": "missing",
}
_UNSENDABLE = re.compile(r"[\0\r]")
_PLAIN_NAME = re.compile(r"[\w-]+(\.[\w-]+)*", re.ASCII)
_RABBITMQ_QUEUE = re.compile(
    r"(?:/queue/|/amq/queue/|/exchange/(?:amq\.default)?/|(?!/))(.*)", re.S
)
_RABBITMQ_TOPIC = re.compile(r"(?:/topic/|/exchange/amq\.topic/)(.*)", re.S)


def canonical(dialect: Dialect, destination: str) -> list[str]:
    """Return what a destination stands for, with ``/queue/`` in front of every queue."""
    if dialect.name == "activemq":  # It may name several, and have options.
        names = [each.strip() for each in destination.partition("?")[0].split(",")]
        return [name if name.startswith("/") else f"/queue/{name}" for name in names]
    if dialect.declares_queues or not dialect.is_known:
        for prefix, pattern in ("/queue/", _RABBITMQ_QUEUE), ("/topic/", _RABBITMQ_TOPIC):
            if found := pattern.fullmatch(destination):
                return [prefix + unquote(found[1])]
    return [destination]


def is_queue(dialect: Dialect, destination: str) -> bool:
    return all(name.startswith("/queue/") for name in canonical(dialect, destination))


def reads(dialect: Dialect, source: str, destination: str) -> bool:
    """Whether a subscription to ``source`` gets what is sent to ``destination``."""
    for name in canonical(dialect, source):
        prefix, pattern = name[:7], re.escape(name[7:])
        if not (dialect.declares_queues and prefix == "/queue/"):
            pattern = re.sub(r"(\\\.)?(>|\\#)", ".*", pattern.replace(r"\*", r"[^.]*"))
        matches = re.compile(re.escape(prefix) + pattern, re.S).fullmatch
        if any(map(matches, canonical(dialect, destination))):
            return True
    return False


def source_name(dialect: Dialect, destination: str, identity: list[str | None]) -> str:
    """Return what a source's own queues are called. No other source has the same name."""
    whole = ",".join(canonical(dialect, destination))
    name = whole.removeprefix("/queue/")
    if not any(identity) and len(name) <= _LONGEST_NAME and _PLAIN_NAME.fullmatch(name):
        return name
    digest = hashlib.sha256(json.dumps([whole, *identity]).encode()).hexdigest()[:12]
    return ".".join([*re.findall(r"[\w-]+", name[:100], re.ASCII), digest])


def _is_brokers(dialect: Dialect, name: str) -> bool:
    return (
        name in ("transformation", TEXT_MESSAGE[0])
        or dialect.own_headers.fullmatch(name) is not None
    )


def copies_of(
    message: Message,
    block: bytes,
    dialect: Dialect,
    id: str,
    notes: records.Pairs,
    *,
    is_waiting: bool,
) -> list[records.Copy]:
    """Return the messages that together hold all of a job."""
    notes = [*notes, *records.identifying_headers(id, message.destination)]
    headers = records.renamed(
        message.headers, lambda n: _is_brokers(dialect, n) or (is_waiting and n == "reply-to")
    )
    body = message.data
    if len(block) + len(body) > (room := dialect.largest_frame - 2**18):
        return records.in_parts(id, notes, block, body, room)
    is_fit = not message.headers.malformed and len(notes) + len(headers) <= _MOST_HEADERS
    if is_fit and all(
        0 < len(name.encode()) <= _LONGEST_NAME
        and len(value) <= _LONGEST_VALUE
        and not _UNSENDABLE.search(name + value)
        for name, value in headers
    ):
        is_text = dialect.text is not None and "content-length" not in message.headers
        if is_text and dialect.converts_text:
            try:
                body = message.text.encode()
            except UnicodeError:  # As text, the broker would replace the bytes that are wrong.
                is_text = False
        text = [TEXT_MESSAGE] if is_text else []
        kept = with_amqp_reply_address(dialect, tuple(headers))
        return [records.Copy([*notes, *kept, *text], body)]
    return [records.packed(notes, block, body)]


def restore(copy: Message, dialect: Dialect, parts: list[bytes] | None = None) -> bytes:
    """Give a copy the headers and body of its job, and return those headers as a raw block."""
    if records.is_packed(copy.headers):
        block, body = records.joined(copy.headers, [copy.data] if parts is None else parts)
        replace_content(copy, Frame("MESSAGE", block, body).headers, body)
        return block
    headers = records.restored(copy.headers, partial(_is_brokers, dialect))
    if "destination" not in headers:  # A dead letter of format 1.
        own = [(name, v) for name, v in copy.headers.items() if name == "content-length"]
        headers = Headers(
            [("destination", records.origin_of(copy.headers)), *own, *headers.items()]
        )
    replace_content(copy, headers, copy.data)
    return b"\n" + escaped_lines(tuple(headers.items()), "1.2")


def encode_copy(sender: Sender, destination: str, copy: records.Copy, more: Pairs) -> bytes:
    """Return a SEND. No limit of the client's holds, as whatever it received must be stored."""
    dialect = sender.dialect
    headers = (("destination", destination), ("persistent", "true"), *more, *copy.headers)
    if dialect.routes_by_header or not dialect.is_known:
        headers += routing("destination-type", destination, ())
    if dialect.text is None or TEXT_MESSAGE not in copy.headers or 0 in copy.body:
        headers += (("content-length", str(len(copy.body))),)
    return b"SEND\n%b\n%b\0" % (escaped_lines(headers, sender.agreement.version), copy.body)


class JobQueues:
    """One source's own queues, and the sending of copies to those and to others."""

    def __init__(self, connection: Connection[StompProtocol], name: str) -> None:
        self.name = name
        self.dead = f"/queue/moonlink.dead.{name}"
        self._connection = connection
        self._turn = trio.Lock()
        self._side: SideConnection | None = None
        self._side_ends_at = -math.inf
        self._found: set[str] = set()  # To exist, since the side connection was opened.
        self._declared_otherwise: set[str] = set()

    @property
    def link(self) -> Link[StompProtocol]:
        return self._connection.link

    @property
    def _sender(self) -> Sender:
        return self.link.protocol.sender

    def waiting(self, step: int | str) -> str:
        return f"/queue/moonlink.wait.{self.name}.{step}"

    def declaration(self, destination: str) -> Pairs:
        """Where queues are quorum by default, one would drop a job that it has often delivered."""
        is_own = destination.startswith("/queue/moonlink.")
        return (
            (("x-queue-type", "classic"),)
            if is_own and self._sender.dialect.declares_queues
            else ()
        )

    def subscription_headers(self, destination: str) -> Pairs:
        routes = (
            () if self._sender.dialect.is_known else routing("subscription-type", destination, ())
        )
        return self.declaration(destination) + routes

    async def try_subscribing(self, destinations: list[str]) -> None:
        """Raise what subscribing would, where that would cost the client its link."""
        if _needs_side_connection(self._sender.dialect):
            wanted = {each: self.subscription_headers(each) for each in destinations}
            async with self.subscribed_on_the_side(wanted):
                pass

    @asynccontextmanager
    async def subscribed_on_the_side(self, wanted: dict[str, Pairs]) -> AsyncIterator[None]:
        sender = self._sender
        frames = [partial(_encode_subscribe, sender, *each) for each in wanted.items()]
        async with AsyncExitStack() as stack:
            with trio.move_on_after(_SECONDS) as waiting:
                side = await stack.enter_async_context(await sender.open_side_connection())
                await side.exchange(frames)
            if waiting.cancelled_caught:
                raise Timeout("the broker did not answer on a second connection")
            yield

    async def describe(self, name: str) -> QueueKind:
        """Ask RabbitMQ about one of its queues."""
        with trio.move_on_after(_SECONDS), suppress(MoonlinkError):
            async with await self._sender.open_side_connection() as side:
                answer = await side.probe(existing_queue(name))
            if answer.command != "ERROR":
                return "stream"
            kind = _KIND_BY_ERROR.get(answer.headers.get("message", ""), "unknown")
            return "quorum" if answer.body.rstrip().endswith(b" rabbit_quorum_queue") else kind
        return "unknown"

    async def is_known_to_keep(self, destination: str) -> bool:
        """Raise `ValueError` for a queue that is known not to exist."""
        sender = self._sender
        if not is_queue(sender.dialect, destination):
            return False
        if not _needs_side_connection(sender.dialect) or not destination.startswith(
            ("/amq/", "/exchange/")
        ):
            return True
        name = canonical(sender.dialect, destination)[0].removeprefix("/queue/")
        exists = await self._exists(name) if sender.dialect.is_known else None
        if exists is False:
            raise ValueError(f"there is no queue {destination}, and the broker would drop a letter")
        return bool(exists)

    async def store(
        self, destinations: list[str], copies: list[records.Copy], ack: Message | None = None
    ) -> None:
        """Return once these are confirmed. Where the broker can, it also does the ``ack``."""
        sender = self._sender
        dialect = sender.dialect
        frames = [self._encoder(to, copy) for to in destinations for copy in copies]
        is_atomic = dialect.transaction_receipts == "before commit" and dialect.acks_in_transactions
        if is_atomic and dialect.gives_receipts:
            await replace_message(self._connection, ack, frames, _SECONDS)
        elif _needs_side_connection(dialect):
            with trio.move_on_after(_SECONDS):
                for destination in destinations:
                    await self._store_on_side_connection(destination, copies)
                return
            raise Timeout("the broker did not confirm a copy of the job in time")
        else:
            for encode in frames:
                sender.require_accepting()
                receipt = sender.new_receipt()
                frame = encode((("receipt", receipt),) if receipt else ())
                parcel = Send(frame, receipt, trio.current_time() + _SECONDS)
                sender.outbox.put(parcel, charge=False)  # The worker's concurrency bounds these.
                await parcel.attend()

    async def aclose(self) -> None:
        side, self._side = self._side, None
        self._found.clear()
        if side is not None:
            await side.aclose()

    def _encoder(self, destination: str, copy: records.Copy) -> Callable[[Pairs], bytes]:
        declaration, sender = self.declaration(destination), self._sender
        return lambda more: encode_copy(sender, destination, copy, more + declaration)

    async def _store_on_side_connection(self, destination: str, copies: list[records.Copy]) -> None:
        name = destination.removeprefix("/queue/")
        async with self._turn:
            if destination not in self._declared_otherwise:
                try:
                    await self._exchange([self._encoder(destination, c) for c in copies])
                    return
                except (BrokerError, PermissionDenied) as error:
                    if name == destination or not self._sender.dialect.declares_queues:
                        raise
                    if not await self._exists(name, str(error).startswith("precondition_failed")):
                        raise
                self._declared_otherwise.add(destination)
            elif await self._exists(name) is False:
                self._declared_otherwise.remove(destination)
                raise BrokerError(f"the queue {destination} has been deleted")
            await self._exchange([self._encoder(f"/amq/queue/{name}", c) for c in copies])

    async def _exchange(self, frames: list[Callable[[Pairs], bytes]]) -> None:
        """Use one connection for as long as other jobs are waiting for their turn."""
        is_kept = False
        try:
            if self._side is None:
                self._side_ends_at = trio.current_time() + _SIDE_CONNECTION_SECONDS
                self._side = await self._sender.open_side_connection()
            await self._side.exchange(frames)
            is_wanted = self._turn.statistics().tasks_waiting > 0
            is_kept = is_wanted and trio.current_time() < self._side_ends_at
        finally:
            if not is_kept:
                await self.aclose()

    async def _exists(self, name: str, is_known_to: bool = False) -> bool | None:
        """Return `None` if the broker will not say."""
        if not (is_known_to or name in self._found):
            kind = await self.describe(name)
            if kind in ("unknown", "missing"):
                return None if kind == "unknown" else False
        if self._side is not None:
            self._found.add(name)
        return True


def _needs_side_connection(dialect: Dialect) -> bool:
    return dialect.gives_receipts and (dialect.declares_queues or not dialect.is_known)


def _encode_subscribe(sender: Sender, destination: str, custom: Pairs, more: Pairs) -> bytes:
    own = (("id", sender.new_id()), ("destination", destination), ("ack", "client-individual"))
    return sender.encode("SUBSCRIBE", (*own, ("prefetch-count", "1"), *custom, *more))


# Listing a worker's dead letters on STOMP, which can neither browse a queue nor count it.
#
# So a subscription takes all the letters without acknowledging any, until the queue falls silent,
# and leaving gives them back.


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
        delete = partial(_delete, [message, *own])
        yield StoredLetter(headers, message, partial(_require_held, message), delete)
    if len(found) >= MAX_PREFETCH:
        raise BrokerError(f"STOMP can list only the first {MAX_PREFETCH} messages of a queue")


class _Listing(AsyncIterator[StoredLetter[Message]]):
    def __init__(self, letters: Iterator[StoredLetter[Message]]) -> None:
        self._letters = letters

    async def __anext__(self) -> StoredLetter[Message]:
        for letter in self._letters:
            return letter
        raise StopAsyncIteration


async def _require_held(letter: Message) -> None:
    if not origin_of(letter).is_open:
        raise Disconnected(
            "the listing's link has ended, so this dead letter is back in its queue: list it again"
        )


async def _delete(messages: list[Message]) -> None:
    for message in messages:
        if ack_state(message).verdict != "NACK":
            await message.ack(receipt=True)
