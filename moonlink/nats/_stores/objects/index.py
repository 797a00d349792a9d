"""A store's subjects, and the one record for each name that says which chunks are its object.

Writing that record is what makes a change happen. It is written only over the record that was
read just before, so of two writers at once each knows which chunks it has made useless.
"""

from collections.abc import Callable
from contextlib import suppress

import trio

from ...._common.errors import Disconnected, MoonlinkError
from ...._common.outcome import Outcome
from ..._jetstream.context import Streams
from ..._jetstream.errors import JetStreamError, WrongLastSequence
from ..buckets import ROLLUP, find_message, speaking_of, stream_name
from .errors import ChangeInDoubt, ObjectNotFound
from .records import ObjectInfo, decode_info, encode_info, encode_name, salvage_info

STREAM_PREFIX = "OBJ_"


class Index:
    def __init__(self, js: Streams, bucket: str) -> None:
        self.js = js
        self.bucket = bucket
        self.stream = stream_name(STREAM_PREFIX, bucket)
        self.timeout = js._api.timeout
        self.all_records = f"$O.{bucket}.M.>"
        self.all_chunks = self.chunk_subject(">")

    def record_subject(self, name: str) -> str:
        return f"$O.{self.bucket}.M.{encode_name(name)}"

    def chunk_subject(self, nuid: str) -> str:
        return f"$O.{self.bucket}.C.{nuid}"

    async def require_store(self) -> None:
        with speaking_of("object store", self.bucket):
            await self.js.stream_info(self.stream)

    async def find(self, name: str) -> ObjectInfo | None:
        # Asked of the leader: a replica might name chunks that are gone.
        stored = await find_message(self.js, self.stream, subject=self.record_subject(name))
        info = None if stored is None else decode_info(stored.subject, stored.data, stored.time)
        return None if info is None or info.deleted else info

    def require(self, name: str, info: ObjectInfo | None) -> ObjectInfo:
        if info is None:
            raise ObjectNotFound(f"store {self.bucket!r} has no object {name!r}", code=404)
        return info

    async def link_target(self, name: str) -> ObjectInfo:
        info = self.require(name, await self.find(name))
        if info.link is not None:
            raise JetStreamError(f"a link cannot point to {name!r}, which is itself a link")
        return info

    async def change(
        self, name: str, successor: Callable[[ObjectInfo | None], ObjectInfo]
    ) -> ObjectInfo | None:
        """Replace a name's record with its ``successor``, and return the one that it replaced.

        If this is cancelled, or fails with anything but `ChangeInDoubt`, nothing has changed.
        """
        subject = self.record_subject(name)
        while True:
            seq, earlier = await self._read(subject)
            info = successor(None if earlier is None or earlier.deleted else earlier)
            await trio.lowlevel.checkpoint_if_cancelled()
            with trio.CancelScope(shield=True), suppress(WrongLastSequence):
                await self._write_surely(subject, info, seq)
                return earlier

    async def discard_chunks(self, info: ObjectInfo | None) -> str | None:
        """Remove a version's chunks, even under cancellation. If that fails, say what is left."""
        if info is None or not info.nuid or info.link is not None:
            return None
        subject = self.chunk_subject(info.nuid)
        try:
            with trio.CancelScope(shield=True):
                try:
                    await self.js.purge_stream(self.stream, subject=subject)
                except Disconnected:  # the next link may do
                    await self.js.purge_stream(self.stream, subject=subject)
        except MoonlinkError as error:
            return f"unused chunks may be left on {subject!r}: {error}"
        return None

    async def _read(self, subject: str) -> tuple[int, ObjectInfo | None]:
        stored = await find_message(self.js, self.stream, subject=subject)
        if stored is None:
            return 0, None
        return stored.seq, salvage_info(subject, stored.data, stored.time)

    async def _write_surely(self, subject: str, info: ObjectInfo, seq: int) -> None:
        """Write the record, and if its acknowledgement is lost, find out what became of it."""
        try:
            await self._write(subject, info, seq)
            return
        except MoonlinkError as error:
            if not error.outcome_unknown:
                raise
            doubt = error
        with suppress(MoonlinkError):
            # Only one of the two can be stored, as both expect the same predecessor.
            with suppress(WrongLastSequence):
                await self._write(subject, info, seq)
                return
            _, stored = await self._read(subject)
            if stored is not None and (stored.nuid, stored.deleted) == (info.nuid, info.deleted):
                return
        raise ChangeInDoubt(
            f"object {info.name!r} of {self.bucket!r} may or may not have changed: {doubt}",
            outcome=Outcome.UNKNOWN,
        ) from doubt

    async def _write(self, subject: str, info: ObjectInfo, seq: int) -> None:
        await self.js.publish(
            subject,
            encode_info(info),
            headers=[ROLLUP],
            expected_last_subject_seq=seq,
            timeout=self.timeout,
        )
