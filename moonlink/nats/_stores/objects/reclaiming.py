"""Removing the chunks that no object names."""

from ..._jetstream.message import JetStreamMsg
from ..watcher import Watcher
from .index import Index
from .records import decode_info


async def reclaim(index: Index, older_than: float) -> int:
    # The chunks come first, so that an upload which ends meanwhile is among the records.
    unnamed = await _idle_chunks(index, older_than)
    async with index.shelf.everything([index.all_records], "last_per_subject") as records:
        async for msg in records:
            # A record that cannot be read raises, since it might name any of them.
            info = decode_info(msg.subject, msg.data, msg.metadata.timestamp)
            if not info.deleted:
                unnamed.pop(index.chunk_subject(info.nuid), None)
    removed = 0
    for subject, last in unnamed.items():
        # In a purge, a subject that another client spelt with a wildcard would match others.
        if {"*", ">"}.isdisjoint(subject.split(".")):
            removed += await index.js.purge_stream(
                index.stream, subject=subject, before_seq=last + 1
            )
    return removed


async def _idle_chunks(index: Index, older_than: float) -> dict[str, int]:
    """Return the last sequence of each subject that has had no chunk for so long."""
    idle: dict[str, int] = {}
    watcher: Watcher[JetStreamMsg] = Watcher(
        index.shelf, [index.all_chunks], lambda msg: msg, headers_only=True
    )
    async with watcher:
        async for msg in watcher.initial():
            age = (watcher._opened_at() - msg.metadata.timestamp).total_seconds()
            if age >= older_than:
                idle[msg.subject] = msg.metadata.stream_seq
            else:
                idle.pop(msg.subject, None)
    return idle
