"""Reading what a bucket holds, without waiting for ever for something that has been removed."""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from ..._common.errors import MoonlinkError
from .._jetstream.config import DeliverPolicy
from .._jetstream.context import Streams
from .._jetstream.message import JetStreamMsg
from .._jetstream.pulling import is_transient
from .buckets import find_message

_FIRST_PATIENCE = 0.1
_LONGEST_PATIENCE = 10.0


@contextmanager
def unless_transient() -> Iterator[None]:
    """Give a look-up up in an outage, which the next receive waits out or raises."""
    try:
        yield
    except MoonlinkError as error:
        if not is_transient(error):
            raise


class Cursor:
    """An ordered consumer on some of a stream's subjects. Its owner enters `messages`."""

    def __init__(
        self,
        js: Streams,
        stream: str,
        subjects: list[str],
        *,
        start: DeliverPolicy = "all",
        headers_only: bool = False,
    ) -> None:
        self.js = js
        self.stream = stream
        self.subjects = subjects
        self.messages = js.ordered(
            stream, filter_subjects=subjects, deliver_policy=start, headers_only=headers_only
        )
        self.feed = self.messages._feed
        self.position = 0
        """The stream sequence of the last message that `advance` was given."""

    def advance(self, msg: JetStreamMsg) -> JetStreamMsg:
        self.position = msg.metadata.stream_seq
        return msg

    def in_snapshot(self, msg: JetStreamMsg) -> bool:
        """Whether the server chose it as its subject's last. A resumed cursor gets them all."""
        first = self.feed.first
        is_snapshot = first.config.deliver_policy == "last_per_subject"
        return is_snapshot and msg.metadata.consumer == first.name

    async def latest(self, *subjects: str) -> int:
        """Return the sequence of the last message on these subjects or its own, or else 0."""
        found = [
            await find_message(self.js, self.stream, subject=each)
            for each in subjects or self.subjects
        ]
        return max((stored.seq for stored in found if stored is not None), default=0)

    async def next_stored(self) -> JetStreamMsg | None:
        """Take the next message, or return `None` if the stream holds no further one."""
        if self.messages.pending:
            return self.advance(await self.messages.receive())
        patience = _FIRST_PATIENCE
        while True:
            with trio.move_on_after(patience):
                return self.advance(await self.messages.receive())
            patience = min(2 * patience, _LONGEST_PATIENCE)
            with unless_transient():
                if await self.latest() <= self.position:
                    return None
