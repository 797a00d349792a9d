"""A reader's place in a RabbitMQ stream, which the broker does not keep for it."""

import re
import time
from collections.abc import Mapping
from functools import partial
from typing import Any

from ..._common.content import Headers, HeadersLike
from .headers import Pairs
from .message import Message, header_block
from .routes import Route
from .side_connection import Kind, QueueQuestions

OFFSET = "x-stream-offset"

_LARGEST_CHUNK = 2**16  # RabbitMQ 3 sends whole chunks, whatever the prefetch.
_START = re.compile(r"(first|last|next|timestamp=[0-9]{1,18})|(?:offset=)?([0-9]{1,18})")
_OFFSET_OF_A_MESSAGE = re.compile(rb"\nx-stream-offset:([0-9]{1,18})\r?\n")


def with_offset_as_text(headers: HeadersLike | None) -> HeadersLike | None:
    def as_text(pair: Any) -> Any:
        match pair:
            case (name, offset) if name == OFFSET and type(offset) is int:
                return name, str(offset)
        return pair

    if headers is None or isinstance(headers, Headers):
        return headers
    return [*map(as_text, headers.items() if isinstance(headers, Mapping) else headers)]


def offset_of(message: Message) -> int | None:
    found = _OFFSET_OF_A_MESSAGE.search(header_block(message))
    return None if found is None else int(found[1])


class StreamPosition:
    """Where a subscription is to start on its next link, if it turns out to read a stream."""

    def __init__(self, destination: str, headers: Pairs) -> None:
        given = dict(reversed(headers))
        self.is_declared = OFFSET in given or given.get("x-queue-type") == "stream"
        # Any other destination declares its queue, and would have had to say what kind that is.
        self._may_be_one = self.is_declared or destination.startswith("/amq/queue/")
        self.next_offset: int | None = None
        self._given = given.get(OFFSET, "next")
        self._began_at: int | None = None
        self._is_kind_known = self.is_declared or not self._may_be_one
        self._has_asked = False
        self._held: list[Message] = []

    @property
    def may_skip(self) -> bool:
        """Whether it needs an offset on its next link if it reads a stream, and nobody knows."""
        return self._began_at is not None and not self._is_kind_known

    def note_kind(self, kind: Kind) -> None:
        """Whatever has kept the broker from saying which it is will meet the SUBSCRIBE too."""
        self._is_kind_known, self.is_declared = kind in ("stream", "queue"), kind == "stream"
        if kind == "queue":
            self._may_be_one, self.next_offset = False, None

    def start(self, headers: Pairs, *, is_strict: bool) -> Pairs:
        """Return the headers for one more SUBSCRIBE."""
        if self._held and self._may_be_one and self.next_offset is None:
            self.next_offset = offset_of(self._held[0])
        self._has_asked, self._held = False, []
        is_first = self._began_at is None
        if is_first:
            self._began_at = int(time.time())
        if self.next_offset is not None:
            start = f"offset={self.next_offset}"
        elif not self.is_declared:
            return headers
        else:
            start = _as_header_value(self._given, is_strict)
            if not is_first and start in ("next", "last"):  # They would skip the outage.
                start = f"timestamp={self._began_at}"
        return (*(pair for pair in headers if pair[0] != OFFSET), (OFFSET, start))

    def hold(self, route: Route, message: Message, questions: QueueQuestions) -> bool:
        """Take a message until the broker has said whether its offset is a stream's or a copy."""
        if not self._held:
            if self._is_kind_known or self._has_asked or offset_of(message) is None:
                return False
            self._has_asked = True
            route.is_stream = True  # Until then it gets no NACK, which a stream would not survive.
            questions.ask(route.mailbox.subject, partial(self._release, route))
        self._held.append(message)
        if len(self._held) >= 2 * _LARGEST_CHUNK:  # The broker heeds no prefetch.
            self._release(route, "unknown")
        return True

    def _release(self, route: Route, kind: Kind) -> None:
        held, self._held = self._held, []
        if not held:
            return
        self.note_kind(kind)
        route.is_stream = False
        for message in held:
            if route.is_open and (route.screen is None or route.screen(message)):
                route.hand_on(message)

    def note_arrived(self, route: Route, message: Message) -> bool:
        """Return whether this is a stream's message. If the broker will not say, offsets do."""
        offset, expected = offset_of(message) if self._may_be_one else None, self.next_offset
        is_in_order = offset is not None and offset >= (expected or 0)
        if offset is None or not (is_in_order or self.is_declared):
            self.next_offset, route.is_stream = None, False
            if not self.is_declared:
                self.note_kind("queue")
            return False
        if not route.is_stream:
            route.is_stream = True
            route.mailbox.widen(2 * _LARGEST_CHUNK, 0)
            if expected not in (None, offset):  # The stream has dropped them meanwhile.
                route.mailbox.mark_gap()
        self.next_offset = offset + 1
        return True

    def rewind_to(self, unread: Message) -> None:
        if self.next_offset is not None:
            self.next_offset = offset_of(unread)


def _as_header_value(start: str, is_strict: bool) -> str:
    """RabbitMQ takes anything else for ``next``, and says nothing."""
    known = _START.fullmatch(start.replace(" ", "").lower())
    if known is None and not is_strict:
        return start
    if known is None:
        raise ValueError(
            f"{OFFSET} must be first, last, next, a number or timestamp=<seconds>, not {start!r}"
        )
    return known[1] or f"offset={known[2]}"
