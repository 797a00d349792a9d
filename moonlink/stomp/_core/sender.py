"""From a caller's arguments to a frame in the outbox, for every call that sends one."""

from __future__ import annotations

import itertools
import math
from typing import TYPE_CHECKING

import trio

from ..._common.content import HeadersLike, Payload, header_pairs, snapshot
from ..._common.errors import Disconnected, MessageTooLarge, Timeout
from ..._common.options import require_count, require_seconds
from ..._common.outcome import Outcome
from ..._engine.connection import Connection
from .._wire.encoder import escaped_lines
from .dialects import TEXT_MESSAGE
from .parcels import Outbound, Request, Send, SendTicket

if TYPE_CHECKING:
    from .protocol import StompLink

Pairs = tuple[tuple[str, str], ...]

MAX_CUSTOM_HEADERS = 126

_SET_BY_THE_CLIENT = frozenset(("destination", "content-length", "receipt", "transaction"))
_OPENINGS_KEPT = 4096
_LONGEST_OPENING_KEPT = 256


def deadline_after(timeout: float) -> float:
    if type(timeout) is not float or not timeout > 0:  # The usual case needs no call.
        require_seconds("timeout", timeout)
    return trio.current_time() + timeout


def require_destination(destination: object) -> None:
    if not isinstance(destination, str):
        raise TypeError(f"a destination must be a str, not {type(destination).__name__}")
    if not destination:
        raise ValueError("a destination must not be empty")


def custom_headers(headers: HeadersLike | None, reserved: frozenset[str]) -> Pairs:
    pairs = header_pairs(headers)
    if len(pairs) > MAX_CUSTOM_HEADERS:
        raise MessageTooLarge(
            f"{len(pairs)} headers are more than the limit of {MAX_CUSTOM_HEADERS}",
            outcome=Outcome.NOT_SENT,
        )
    for name, _ in pairs:
        if name in reserved:
            hint = ": pass receipt=True" if name == "receipt" else ""
            raise ValueError(
                f"the {name!r} header is the client's own to set{hint} "
                f"(leave all of these out of headers: {', '.join(sorted(reserved))})"
            )
    return pairs


class Sender:
    def __init__(self, connection: Connection[StompLink], max_frame_bytes: int) -> None:
        require_count("max_frame_bytes", max_frame_bytes)
        self.connection = connection
        self._admission = connection.admission
        self._max_frame_bytes = max_frame_bytes
        self._numbers = itertools.count(1)
        self._openings: dict[str, bytes] = {}

    def new_id(self, prefix: str = "") -> str:
        """Return a name for a receipt, subscription or transaction that is never used again."""
        return f"{prefix}{next(self._numbers)}"

    def encode(
        self,
        destination: str,
        body: Payload,
        headers: HeadersLike | None,
        persistent: bool,
        receipt: str | None,
        own: Pairs = (),
    ) -> bytes:
        """Return a whole SEND, which shares no memory that the caller could change."""
        opening = self._openings.get(destination) or self._opening(destination)
        if type(body) is not bytes:
            body = snapshot(body)
        if persistent:
            if persistent is not True:
                raise ValueError(f"persistent must be True or False, not {persistent!r}")
            own += (("persistent", "true"),)
        is_text = False
        if headers is not None or own:
            reserved = _SET_BY_THE_CLIENT.union(dict(own)) if own else _SET_BY_THE_CLIENT
            custom = custom_headers(headers, reserved)
            opening += escaped_lines(own + custom, self.connection.link.session.version)
            is_text = TEXT_MESSAGE in custom
        if receipt is not None:
            opening += b"receipt:%b\n" % receipt.encode()
        if not is_text:
            frame = b"%bcontent-length:%d\n\n%b\0" % (opening, len(body), body)
        elif 0 in body:
            raise ValueError("a text message has no content-length, so it cannot hold a NUL")
        else:
            frame = b"%b\n%b\0" % (opening, body)
        if len(frame) > self._max_frame_bytes:
            raise MessageTooLarge(
                f"a frame of {len(frame)} bytes is over max_frame_bytes={self._max_frame_bytes}",
                outcome=Outcome.NOT_SENT,
            )
        return frame

    def _opening(self, destination: str) -> bytes:
        require_destination(destination)
        version = self.connection.link.session.version
        opening = b"SEND\n" + escaped_lines((("destination", destination),), version)
        if len(opening) <= _LONGEST_OPENING_KEPT:
            if len(self._openings) >= _OPENINGS_KEPT:
                self._openings.clear()
            self._openings[destination] = opening
        return opening

    async def send(self, parcel: Send, on: StompLink | None = None) -> SendTicket:
        """Admit a SEND, on the given link or else on any, and see it through."""
        await trio.lowlevel.checkpoint_if_cancelled()
        if on is None:
            on = self._admission.try_now(1, parcel.size) or await self._admission.wait_for_room(
                1, parcel.size, parcel.deadline
            )
        else:
            await self.wait_for_room_on(on, parcel, parcel.deadline)
        if isinstance(parcel, Request):
            on.listen_for_replies()
        on.outbox.put(parcel)
        await parcel.attend()
        return SendTicket(parcel)

    async def wait_for_room_on(
        self, link: StompLink, parcel: Outbound, deadline: float = math.inf
    ) -> None:
        """Wait for room for a frame that means nothing on any other link."""
        budget = link.outbox.sends if parcel.is_message else link.outbox.control
        if link.outbox.accepting and budget.admits(1, parcel.size):
            return
        with trio.move_on_at(deadline):
            await self._admission.wait_on(link, 1, parcel.size, control=not parcel.is_message)
            self.require_accepting(link)
            return
        raise Timeout("the timeout ran out before there was room to send", outcome=Outcome.NOT_SENT)

    def require_accepting(self, link: StompLink) -> None:
        if not link.outbox.accepting:
            self._admission.raise_if_closed()
            raise Disconnected(
                f"the link that this belongs to has been lost: {link.cause}",
                outcome=Outcome.NOT_SENT,
            )
