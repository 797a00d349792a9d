"""Removing the chunks that no object names."""

from ..._jetstream.message import JetStreamMsg
from ..watcher import Watcher
from .index import Index


async def reclaim(index: Index, older_than: float) -> int:
    # The chunks come first, so that an upload which ends meanwhile is among the records.
    idle, named = await _idle_chunks(index, older_than), await index.named_chunks()
    removed = 0
    for subject, last in idle.items():
        # In a purge, a subject that another client spelt with a wildcard would match others.
        if subject not in named and {"*", ">"}.isdisjoint(subject.split(".")):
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
