"""Where a worker on JetStream stores things: a stream of its own, or a subject that the user named.

One stream serves all the workers of an account, since hosted accounts limit streams. A subject in
it names one thing about one job, so storing a copy twice is harmless however late that happens.
"""

import hashlib
import math
from collections import OrderedDict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, TypeAlias

import trio

from ..._common.content import Headers, printable
from ..._common.errors import MoonlinkError, NoResponders, PermissionDenied, restate
from ..._workers import records
from ..._workers.jobs import StoredLetter
from .._core.jobs import copies_of, is_servers
from .._wire import decoder
from .._wire.encoder import header_block
from .api import Api, endpoint
from .config import ConsumerInfo, StreamInfo, covers, filters_of
from .errors import (
    AlreadyExists,
    JetStreamError,
    MessageNotFound,
    NotFound,
    StreamNotFound,
    WrongLastSequence,
    is_transient,
    understanding,
)
from .mapping import Json, load, nanoseconds
from .message import Delivery, StoredMsg, count_in, from_dead_letter
from .publishing import store_fields
from .stored import get_direct, stored_message

STREAM = "MOONLINK_JOBS"

Kind: TypeAlias = Literal["record", "wait", "dead"]

_EXPECTED = "Nats-Expected-Last-Subject-Sequence"
_SECONDS_BETWEEN_TRIES = 30.0
"""The server logs each denial, and a refusal seldom passes sooner."""
_SIZES = (-1, 2**28, 2**25, 2**22, 2**20)
_LIMIT_REFUSED = (10028, 10047, 10113, 10121, 10122)
"""The account demands ``max_bytes``, has less room than that, or caps ``max_ack_pending``."""
_WHAT_TO_ALLOW = (
    f"The worker keeps waiting jobs and dead letters in the stream {STREAM}. Allow it to publish "
    f"to $MOONLINK.>, $JS.API.STREAM.INFO.{STREAM}, $JS.API.STREAM.CREATE.{STREAM}, "
    f"$JS.API.STREAM.UPDATE.{STREAM}, $JS.API.STREAM.MSG.*.{STREAM}, "
    f"$JS.API.CONSUMER.*.{STREAM}.> and $JS.API.CONSUMER.MSG.NEXT.{STREAM}.*, and allow the "
    "account one more stream and one more consumer for each that a worker serves."
)


class JobStore:
    """One consumer's part of the workers' stream. It is made when something is first stored."""

    def __init__(self, api: Api, source: ConsumerInfo) -> None:
        self._api = api
        self._source = source
        self._prefix: str | None = None
        self._is_ready = False
        self._lock_written = 0
        self._lock_seen = 0, 0.0  # Its sequence, and since when.
        self._preparing = trio.Lock()
        self._refusal: tuple[float, MoonlinkError | None] = -math.inf, None
        names = f"{source.stream_name}.{source.name}"
        digest = hashlib.sha256(names.encode()).hexdigest()[:8]
        self._consumer = f"{names.replace('.', '-')[:200]}-{digest}"

    def subject(self, kind: str, id: str = "*") -> str:
        return f"{self._prefix}.{kind}.{self._source.stream_name}.{self._source.name}.{id}"

    async def exists(self) -> bool:
        """Look for the stream, without making it."""
        if self._prefix is None:
            with suppress(NotFound):
                if reply := await self._api.call_if_permitted(endpoint("STREAM.INFO", STREAM)):
                    self.adopt(load(reply, StreamInfo))
        return self._prefix is not None

    async def find_consumer(self) -> ConsumerInfo | None:
        """Return the consumer of the jobs that wait, if any worker has made it."""
        path = endpoint("CONSUMER.INFO", STREAM, self._consumer)
        with suppress(NotFound):
            if await self.exists() and (reply := await self._api.call_if_permitted(path)):
                return load(reply, ConsumerInfo)
        return None

    async def declare_consumer(self, ack_wait: float) -> ConsumerInfo:
        """Make that consumer, or give it this ``ack_wait``."""
        async with self._in_use():
            config: Json = {
                "durable_name": self._consumer,
                "filter_subject": self.subject("wait"),
                "ack_policy": "explicit",
                "ack_wait": nanoseconds(ack_wait),
            }
            path = self._api.creation_endpoint(STREAM, self._consumer, config["filter_subject"])
            unlimited = config | {"max_ack_pending": -1}
            reply = await self._first_accepted(
                path, [{"stream_name": STREAM, "config": each} for each in (unlimited, config)]
            )
            # No job may be stored where it cannot be fetched. The server refuses this very pull.
            pull = endpoint("CONSUMER.MSG.NEXT", STREAM, self._consumer)
            await self._api.request(f"{self._api.prefix}.{pull}", b"{", timeout=self._api.timeout)
            return load(reply, ConsumerInfo)

    async def save_record(self, id: str, headers: records.Pairs) -> int:
        """Replace a job's record, and return its sequence."""
        async with self._in_use():
            return await self._publish(self.subject("record", id), records.Copy(headers, b""))

    async def store(self, kind: Kind, id: str, msg: decoder.Msg, notes: records.Pairs) -> None:
        """Store a whole copy of a job, unless there is one."""
        async with self._in_use():
            *parts, last = copies_of(msg, id, notes, self._api.nc.max_payload)
            for number, part in enumerate(parts, 1):
                await self._publish(self._part(kind, id, number, len(parts)), part)
            with suppress(WrongLastSequence):
                copy = records.Copy([(_EXPECTED, "0"), *last.headers], last.body)
                await self._publish(self.subject(kind, id), copy)
                return
            # A cluster says the same of a first copy that it is still replicating, and may drop.
            await self._get(self.subject(kind, id))

    async def claim(self, holder: str, ttl: float) -> bool:
        """Take or renew the right to serve the source, unless another worker has it.

        Every write expects the one before it, so the stream's leader decides. Another's entry is
        overwritten once it has been seen to stand for as long as it says.
        """
        async with self._in_use():
            subject, seq, fields = self.subject("lock", "active"), 0, [""]
            with suppress(MessageNotFound):
                entry = await self._get(subject)
                seq, fields = entry.seq, entry.data.decode(errors="replace").split(" ")
            if seq != self._lock_seen[0]:
                self._lock_seen = seq, trio.current_time()
            is_free = fields[0] in ("", holder)
            if not (is_free or trio.current_time() - self._lock_seen[1] >= float(fields[-1])):
                return False
            with suppress(WrongLastSequence):
                await self._write_lock(seq, f"{holder} {ttl}".encode())
                return True
            return False

    async def release(self) -> None:
        await self._write_lock(self._lock_written, b"")

    async def _write_lock(self, last_seq: int, value: bytes) -> None:
        entry = records.Copy([(_EXPECTED, str(last_seq))], value)
        self._lock_written = await self._publish(self.subject("lock", "active"), entry)

    async def read_record(self, id: str) -> StoredMsg | None:
        with suppress(NotFound):
            if await self.exists():
                return await self._get(self.subject("record", id))
        return None

    async def read_parts(self, kind: Kind, id: str, announcement: Headers) -> list[StoredMsg]:
        count = int(announcement[records.PARTS])
        await self.exists()
        return [await self._get(self._part(kind, id, n, count)) for n in range(1, count + 1)]

    async def delete(self, seq: int) -> None:
        with suppress(NotFound):
            await self._api.call(endpoint("STREAM.MSG.DELETE", STREAM), seq=seq, no_erase=True)

    def deletion(self, seq: int) -> tuple[str, bytes]:
        """Return the subject and body that do the same, for a caller that cannot wait."""
        path = endpoint("STREAM.MSG.DELETE", STREAM)
        return f"{self._api.prefix}.{path}", b'{"seq":%d,"no_erase":true}' % seq

    def _part(self, kind: Kind, id: str, number: int, count: int) -> str:
        return self.subject(f"{kind}-part", f"{id}.{number}-of-{count}")

    async def _get(self, subject: str) -> StoredMsg:
        path = endpoint("STREAM.MSG.GET", STREAM)  # Which the leader answers, unlike a direct get.
        return stored_message(await self._api.call(path, last_by_subj=subject))

    async def _publish(self, subject: str, copy: records.Copy) -> int:
        api = self._api
        subject = f"{api.prefix}.{subject}" if api.is_imported else subject
        seq: int = (await store_fields(api, subject, copy.body, copy.headers, api.timeout))["seq"]
        return seq

    @asynccontextmanager
    async def _in_use(self) -> AsyncIterator[None]:
        """Make the stream if need be, and do not try again at once after a refusal."""
        try:
            async with self._preparing:
                refused_at, refusal = self._refusal
                if refusal and trio.current_time() < refused_at + _SECONDS_BETWEEN_TRIES:
                    raise restate(refusal)
                if not self._is_ready:
                    await self._prepare()
            yield
        except MoonlinkError as error:
            if isinstance(error, NoResponders | NotFound):  # Somebody has deleted it.
                self._is_ready, self._prefix = False, None
            is_refusal = isinstance(error, PermissionDenied) or (
                isinstance(error, JetStreamError) and not self._is_ready and not is_transient(error)
            )
            if is_refusal and _WHAT_TO_ALLOW not in getattr(error, "__notes__", ()):
                error.add_note(_WHAT_TO_ALLOW)
                self._refusal = trio.current_time(), restate(error)
            raise

    async def _prepare(self) -> None:
        api, source = self._api, self._source
        replicas = 1 + len(source.cluster.replicas) if source.cluster else 1
        domain = None if api.is_default or api.is_imported else api.prefix.split(".")[1]
        if reply := await api.call_if_permitted(endpoint("STREAM.INFO", source.stream_name)):
            theirs = load(reply, StreamInfo)
            replicas, domain = theirs.config.num_replicas or 1, theirs.domain
        try:
            reply = await api.call(endpoint("STREAM.INFO", STREAM))
        except NotFound:
            reply = await self._create(replicas, domain)
        info = load(reply, StreamInfo)
        self.adopt(info)
        if (info.config.num_replicas or 1) < replicas:
            config = reply["config"] | {"num_replicas": replicas}
            await api.call(endpoint("STREAM.UPDATE", STREAM), **config)
        # What cannot be read back, or never deleted, must not be stored.
        with suppress(MessageNotFound):
            await self._get(self.subject("record", "none"))
        with suppress(JetStreamError):
            await self.delete(0)  # A sequence past the end would make a cluster reset the stream.
        self._is_ready = True

    async def _create(self, replicas: int, domain: str | None) -> Json:
        config = {
            "name": STREAM,
            "description": "Waiting jobs and dead letters of moonlink's workers",
            # Subjects reach through leaf nodes, where another domain may have such a stream too.
            "subjects": [f"$MOONLINK.{domain or '_'}.>"],
            "num_replicas": replicas,
            "discard": "new",
            "max_msgs_per_subject": 1,
            "allow_direct": True,
        }
        try:
            sized = [config | {"max_bytes": size} for size in _SIZES]
            return await self._first_accepted(endpoint("STREAM.CREATE", STREAM), sized)
        except AlreadyExists:
            return await self._api.call(endpoint("STREAM.INFO", STREAM))

    async def _first_accepted(self, path: str, requests: list[Json]) -> Json:
        for request in requests[:-1]:
            try:
                return await self._api.call(path, **request)
            except JetStreamError as error:
                if error.err_code not in _LIMIT_REFUSED:
                    raise
        return await self._api.call(path, **requests[-1])

    def adopt(self, info: StreamInfo) -> None:
        config, subject = info.config, (info.config.subjects or [""])[0]
        keeps = config.retention == "limits" and config.discard == "new" and not config.max_age
        if not (keeps and config.max_msgs_per_subject == 1 and subject.endswith(".>")):
            raise JetStreamError(
                f"the stream {STREAM} would not keep jobs: it needs retention='limits', "
                "discard='new', max_msgs_per_subject=1, no max_age, and a subject that ends in '>'"
            )
        self._prefix = subject.removesuffix(".>")


# A worker's dead letters on JetStream: a subject that the user named, and listing both places.


_UNANNOUNCED_PARTS_KEPT = 1024


class DeadLetterSubject:
    """A subject that the user named, which a stream of the user's own is to store."""

    def __init__(self, api: Api, source: ConsumerInfo, subject: str) -> None:
        self.subject = subject
        self._api = api
        self._source = source

    async def check(self) -> StreamInfo | None:
        """Return its stream if that can be seen. Raise `ValueError` if it would keep nothing."""
        api, subject = self._api, self.subject
        names = await api.call_if_permitted("STREAM.NAMES", subject=subject)
        with understanding("STREAM.NAMES"):
            name = names["streams"][0] if names and names["streams"] else None
        if not name or not (reply := await api.call_if_permitted(endpoint("STREAM.INFO", name))):
            return None
        info = load(reply, StreamInfo)
        retention, is_source = info.config.retention, name == self._source.stream_name
        if retention != "limits" and is_source and covers(filters_of(self._source.config), subject):
            raise ValueError(
                f"dead_letter={subject!r} is read by this worker's own consumer, and the "
                f"{retention} stream {name!r} removes what is acknowledged: name another subject"
            )
        if retention == "interest" and not await self._has_reader(info):
            raise ValueError(
                f"dead_letter={subject!r} would keep nothing: the interest stream {name!r} has no "
                "consumer for that subject"
            )
        return info

    async def store(
        self, id: str, msg: decoder.Msg, notes: records.Pairs, stream: StreamInfo | None
    ) -> None:
        api, limit = self._api, self._api.nc.max_payload
        if stream is not None and (stream.config.max_msg_size or -1) > 0:
            limit = min(limit, stream.config.max_msg_size or limit)
        copies = copies_of(msg, id, notes, limit)
        for number, copy in enumerate(copies, 1):
            headers = [("Nats-Msg-Id", self._msg_id(id, len(copies) - number)), *copy.headers]
            await store_fields(api, self.subject, copy.body, headers, api.timeout)

    async def holds(self, id: str, stream: StreamInfo, after: int) -> bool:
        """Look for a job's letter behind this sequence. The server soon forgets a message's id."""
        path = endpoint("STREAM.MSG.GET", stream.config.name)
        with suppress(MessageNotFound):
            while reply := await self._api.call_if_permitted(
                path, seq=after + 1, next_by_subj=self.subject
            ):
                letter = stored_message(reply)
                if letter.headers.get("Nats-Msg-Id") == self._msg_id(id, 0):
                    return True
                after = letter.seq
        return False

    def _msg_id(self, id: str, parts_to_follow: int) -> str:
        names = f"{self._source.stream_name}.{self._source.name}".encode()
        return f"{hashlib.sha256(names).hexdigest()[:16]}.{id}.{parts_to_follow}"

    async def _has_reader(self, stream: StreamInfo) -> bool:
        path = endpoint("CONSUMER.LIST", stream.config.name)
        if not self._api.is_denied(path):
            with suppress(PermissionDenied):
                found = [load(c, ConsumerInfo) for c in await self._api.collect(path, "consumers")]
                return any(covers(filters_of(each.config), self.subject) for each in found)
            self._api.note_denied(path)
        return stream.state.consumer_count > 0


@dataclass(slots=True)
class _Place:
    stream: StreamInfo
    subject: str
    next_seq: int = 1


class Listing:
    """One consumer's dead letters, read one at a time up to where each stream ended at first."""

    def __init__(self, api: Api, source: ConsumerInfo, store: JobStore) -> None:
        self._api = api
        self._source = source
        self._store = store
        self._places: list[_Place] = []
        self._parts: OrderedDict[str, dict[str, int]] = OrderedDict()  # Sequences, by id and part.

    async def find_places(self, named: DeadLetterSubject | None) -> None:
        api = self._api
        # With a place of the user's own, a worker may never have been allowed to make its stream.
        with suppress(StreamNotFound, *([] if named is None else [PermissionDenied])):
            own = await api.leaders_info(STREAM)
            self._store.adopt(own)
            self._places.append(_Place(own, self._store.subject("dead")))
        if named is not None:
            for name in await api.collect("STREAM.NAMES", "streams", subject=named.subject):
                self._places.append(_Place(await api.leaders_info(name), named.subject))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> StoredLetter[Delivery]:
        while self._places:
            place, letter = self._places[0], None
            try:
                stored = await self._get(place, seq=place.next_seq, next_by_subj=place.subject)
            except MessageNotFound:
                stored = None
            if stored is None or stored.seq > place.stream.state.last_seq:
                del self._places[0]
                continue
            if records.PART in stored.headers:
                self._note_part(stored)
            elif self._is_ours(stored):
                letter = await self._read(place, stored)
            place.next_seq = stored.seq + 1
            if letter is not None:
                return letter
        raise StopAsyncIteration

    def _note_part(self, part: StoredMsg) -> None:
        parts = self._parts.setdefault(part.headers.get(records.ID, ""), {})
        parts[part.headers[records.PART]] = part.seq
        if len(self._parts) > _UNANNOUNCED_PARTS_KEPT:
            self._parts.popitem(last=False)

    def _is_ours(self, stored: StoredMsg) -> bool:
        names = [stored.headers.get(records.DEAD_PREFIX + n) for n in ("Stream", "Consumer")]
        return names == [printable(self._source.stream_name), printable(self._source.name)]

    async def _read(self, place: _Place, stored: StoredMsg) -> StoredLetter[Delivery]:
        headers, parts = stored.headers, []
        if records.PARTS not in headers:
            block, data = header_block(records.restored(headers, is_servers), True), stored.data
        else:
            id, count = headers[records.ID], int(headers[records.PARTS])
            if place.stream.config.name == STREAM:
                parts = await self._store.read_parts("dead", id, headers)
            elif len(seqs := self._parts.get(id, {})) == count:
                parts = [await self._get(place, seq=seqs[str(n)]) for n in range(1, count + 1)]
            else:
                raise MessageNotFound(f"the stream no longer has all of dead letter {stored.seq}")
            block, data = records.joined(headers, (part.data for part in parts))
        seq, runs = (headers.get(records.DEAD_PREFIX + n, "") for n in ("Sequence", "Attempts"))
        stored_at = count_in(headers.get(records.ID, "").partition("-")[2])
        ack_subject = (
            f"$JS.ACK.{self._source.stream_name}.{self._source.name}.{(count_in(runs) or 0) + 1}"
            f".{count_in(seq) or 0}.0.{stored_at or nanoseconds(stored.time.timestamp())}.0"
        )
        message = from_dead_letter(self._api, ack_subject, records.origin_of(headers), block, data)
        delete = partial(self._delete, place, [stored.seq, *(part.seq for part in parts)])
        return StoredLetter(headers, message, partial(self._require, place, stored.seq), delete)

    async def _require(self, place: _Place, seq: int) -> None:
        try:
            await self._get(place, seq=seq)
        except MessageNotFound as error:
            error.add_note("Somebody has run or deleted this dead letter since it was listed.")
            raise

    async def _get(self, place: _Place, **query: object) -> StoredMsg:
        api, config = self._api, place.stream.config
        # The leader's answer is never stale, but a third larger, which may be too much for a leaf.
        if api.is_remote and config.allow_direct:
            return await get_direct(api, config.name, query)
        return stored_message(await api.call(endpoint("STREAM.MSG.GET", config.name), **query))

    async def _delete(self, place: _Place, seqs: list[int]) -> None:
        path = endpoint("STREAM.MSG.DELETE", place.stream.config.name)
        for seq in seqs:
            with suppress(NotFound):
                await self._api.call(path, seq=seq, no_erase=True)
