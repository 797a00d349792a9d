"""A worker's dead letters on JetStream: a subject that the user named, and listing both places."""

import hashlib
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self

from ..._common.content import printable
from ..._common.errors import PermissionDenied
from ..._workers import records
from ..._workers.jobs import StoredLetter
from .._core.jobs import copies_of, is_servers
from .._wire import decoder
from .._wire.encoder import header_block
from .api import Api, endpoint
from .config import ConsumerConfig
from .errors import MessageNotFound, NotFound, StreamNotFound, understanding
from .info import ConsumerInfo, StreamInfo
from .job_store import STREAM, JobStore
from .mapping import load, nanoseconds
from .message import Delivery, StoredMsg, count_in, from_dead_letter
from .publishing import store_fields
from .stored import get_direct, stored_message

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
        if retention != "limits" and is_source and _reads(self._source.config, subject):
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
                return any(_reads(each.config, self.subject) for each in found)
            self._api.note_denied(path)
        return stream.state.consumer_count > 0


def _reads(consumer: ConsumerConfig, subject: str) -> bool:
    patterns = consumer.filter_subjects or [consumer.filter_subject or ">"]
    return any(_matches(pattern.split("."), subject.split(".")) for pattern in patterns)


def _matches(pattern: list[str], tokens: list[str]) -> bool:
    if pattern[-1] == ">":
        pattern = pattern[:-1] + ["*"] * max(len(tokens) - len(pattern) + 1, 1)
    return len(pattern) == len(tokens) and all(
        wanted in ("*", token) for wanted, token in zip(pattern, tokens, strict=True)
    )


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
            own = load(await api.call(endpoint("STREAM.INFO", STREAM)), StreamInfo)
            self._store.adopt(own)
            self._places.append(_Place(own, self._store.subject("dead")))
        if named is not None:
            for name in await api.collect("STREAM.NAMES", "streams", subject=named.subject):
                theirs = load(await api.call(endpoint("STREAM.INFO", name)), StreamInfo)
                self._places.append(_Place(theirs, named.subject))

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
        seqs_to_delete = [stored.seq, *(part.seq for part in parts)]
        return StoredLetter(headers, message, partial(self._delete, place, seqs_to_delete))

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
