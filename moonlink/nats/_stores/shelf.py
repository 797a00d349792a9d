"""Reading a bucket's stream with the least permission, and with no reply over ``max_payload``.

A leaf node closes its link to the hub, for every client, on such a reply. So subjects are never
listed through ``STREAM.INFO``, and ``STREAM.MSG.GET``, which grows a value by a third, is used only
where that can do no harm. A short-lived consumer has neither fault.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field

from ..._common.errors import MessageTooLarge, MoonlinkError, PermissionDenied
from ..._common.outcome import Outcome
from .._jetstream.api import endpoint
from .._jetstream.config import DeliverPolicy
from .._jetstream.context import Streams
from .._jetstream.errors import JetStreamError, MessageNotFound
from .._jetstream.message import JetStreamMsg, StoredMsg, count_in
from .._jetstream.ordered import OrderedReader

_HEADERS_AHEAD = 16384  # So many that the server, and not this client, races the writers.
_ROOM_FOR_HEADERS = 512  # A direct get adds about 160 bytes, and a write has headers of its own.
_STORE_FAILED = 10077
_OUT_OF_RESOURCES = 10002, 10023  # Those of the account, and those of the server.


def is_full(error: MoonlinkError) -> bool:
    """Whether a write was refused for want of room, which no amount of waiting makes."""
    if not isinstance(error, JetStreamError):
        return False
    if error.err_code == _STORE_FAILED:
        return "maximum" in str(error).rpartition(": ")[2]
    return error.err_code in _OUT_OF_RESOURCES


@dataclass(slots=True)
class Census:
    last: dict[str, int] = field(default_factory=dict)
    """The sequence of each subject's last message."""
    largest: int = 0


class Shelf:
    def __init__(self, js: Streams, stream: str, *, is_direct: bool, largest: int | None) -> None:
        self.js = js
        self.stream = stream
        self._is_direct = is_direct
        self._largest = largest

    def require_readable(self, subject: str, size: int) -> None:
        """Refuse to write what a direct get would return in a reply over ``max_payload``."""
        limit = self.js._api.nc.max_payload
        room = limit - _ROOM_FOR_HEADERS - len(self.stream) - len(subject.encode(errors="replace"))
        if size > max(room, 0):
            raise MessageTooLarge(
                f"{size} bytes are over the {room} that {subject!r} can hold: with the headers of "
                f"a get, they must fit the server's max_payload of {limit}",
                outcome=Outcome.NOT_SENT,
            )

    def reader(
        self, subjects: list[str], start: DeliverPolicy | int, *, headers_only: bool = False
    ) -> OrderedReader:
        return self.js.ordered(
            self.stream,
            filter_subjects=subjects,
            deliver_policy=None if isinstance(start, int) else start,
            opt_start_seq=start if isinstance(start, int) else None,
            headers_only=headers_only,
            max_messages=_HEADERS_AHEAD if headers_only else 1024,
        )._ordered

    @asynccontextmanager
    async def everything(
        self, subjects: list[str], start: DeliverPolicy | int, *, headers_only: bool = False
    ) -> AsyncIterator[AsyncIterator[JetStreamMsg]]:
        """Give what is stored. No subject that has a message throughout is missed."""
        messages = self.reader(subjects, start, headers_only=headers_only)
        messages.reader.ends_by_itself = True
        messages.order.is_thorough = True
        async with messages:
            yield messages.backlog()

    async def census(self, subjects: list[str], after: int = 0) -> Census:
        """Find each subject's last message, if that lies after this sequence."""
        start: DeliverPolicy | int = after + 1 if after else "last_per_subject"
        census = Census()
        async with self.everything(subjects, start, headers_only=True) as messages:
            async for msg in messages:
                census.last[msg.subject] = msg.metadata.stream_seq
                size = count_in(msg.headers.get("Nats-Msg-Size", "")) or 0
                census.largest = max(census.largest, msg.size + size)
        return census

    async def find(
        self, subject: str, seq: int | None = None, *, consistent: bool, or_fail: bool = False
    ) -> StoredMsg | None:
        """Return a subject's last message, or its message at ``seq``.

        A ``consistent`` answer has every write that came before, if the user is permitted any way
        of asking for that. Any replica may give the other kind, which ``or_fail`` rules out.
        """
        if consistent or not self._is_direct:
            api, path = self.js._api, endpoint("STREAM.MSG.GET", self.stream)
            fits = self._largest is not None and self._largest * 4 // 3 + 8192 < api.nc.max_payload
            if (fits or not api.is_remote) and not api.is_denied(path):
                with suppress(PermissionDenied):
                    return await self._get(subject, seq, direct=False)
                api.note_denied(path)
            with suppress(PermissionDenied):  # It is not remembered, as it may be for one key.
                found = await self._find_by_consumer(subject, seq)
                # A consumer may be on a replica. Only the leader's word vouches for it.
                if not (or_fail and api.is_denied(endpoint("STREAM.INFO", self.stream))):
                    return found
        if or_fail and self._is_direct:
            raise PermissionDenied(
                f"a consistent read of {self.stream!r} needs permission for STREAM.INFO and "
                "CONSUMER.CREATE, or on the server's own JetStream for STREAM.MSG.GET"
            )
        return await self._get(subject, seq, direct=self._is_direct)

    async def _get(self, subject: str, seq: int | None, *, direct: bool) -> StoredMsg | None:
        try:
            stored = await self.js.get_message(
                self.stream, seq, subject=None if seq else subject, direct=direct
            )
        except MessageNotFound:
            return None
        return stored if stored.subject == subject else None

    async def _find_by_consumer(self, subject: str, seq: int | None) -> StoredMsg | None:
        found = None
        async with self.everything([subject], seq or "last_per_subject") as messages:
            async for found in messages:  # noqa: B007
                if seq:
                    break
        if found is None or seq not in (None, found.metadata.stream_seq):
            return None
        return StoredMsg(
            subject=subject,
            data=found.data,
            headers=found.headers,
            seq=found.metadata.stream_seq,
            time=found.metadata.timestamp,
        )
