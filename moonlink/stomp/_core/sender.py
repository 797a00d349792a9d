"""From a caller's arguments to a frame in the outbox, for every call that sends one."""

import math
import secrets
import sys
from collections.abc import Awaitable, Callable

import trio

from ..._common.content import HeadersLike, Payload, header_pairs
from ..._common.errors import (
    Disconnected,
    MessageTooLarge,
    Outcome,
    Timeout,
    restate,
)
from ..._common.options import require_seconds
from ..._engine.lifecycle import Lifecycle
from ..._engine.outbox import Outbox
from ..._engine.parcel import wait_until_settled
from ..._engine.tasks import Pacer, wrong_thread_error
from ..._net.addresses import Address
from .._wire.encoder import Session as Agreement
from .._wire.encoder import encode, escaped_lines
from .dialects import Dialect
from .headers import TEXT_MESSAGE, Pairs, SendOptions, routing, send_headers
from .parcels import Command, Marker, Outbound, Receipts, Send, SendTicket, Submission
from .side_connection import KnownQueues, SideConnection

MAX_CUSTOM_HEADERS = 126

_SET_BY_THE_CLIENT = frozenset(("destination", "content-length", "receipt", "transaction"))
_PERSISTENT = ("persistent", "true")
_HINTS = {"receipt": ": pass receipt=True", "persistent": ": pass persistent=False"}
_PASSING_QUEUES = ("/topic/", "/exchange/amq.topic/", "/reply-queue/")
"""Behind these, queues come and go with their subscribers."""
_OPENINGS_KEPT = 4096
_LONGEST_OPENING_KEPT = 256


def deadline_after(timeout: float, now: Callable[[], float] = trio.current_time) -> float:
    if type(timeout) is not float or not timeout > 0:  # The usual case needs no call.
        require_seconds("timeout", timeout)
    try:
        return now() + timeout
    except RuntimeError:
        raise wrong_thread_error() from None


def require_destination(destination: object) -> None:
    if not isinstance(destination, str):
        raise TypeError(f"a destination must be a str, not {type(destination).__name__}")
    if not destination:
        raise ValueError("a destination must not be empty")


def custom_headers(headers: HeadersLike | None, reserved: frozenset[str]) -> Pairs:
    pairs = header_pairs(headers)
    require_custom(pairs, reserved)
    return pairs


def require_custom(pairs: Pairs, reserved: frozenset[str]) -> None:
    if len(pairs) > MAX_CUSTOM_HEADERS:
        raise MessageTooLarge(
            f"{len(pairs)} headers are more than the limit of {MAX_CUSTOM_HEADERS}",
            outcome=Outcome.NOT_SENT,
        )
    for name, _ in pairs:
        if name in reserved:
            raise ValueError(
                f"the {name!r} header is the client's own to set{_HINTS.get(name, '')} "
                f"(leave all of these out of headers: {', '.join(sorted(reserved))})"
            )


class Sender:
    """The sending side of one link. Messages and transactions keep that of their own."""

    def __init__(
        self,
        address: Address,
        outbox: Outbox,
        receipts: Receipts,
        agreement: Agreement,
        dialect: Dialect,
        lifecycle: Lifecycle,
        pacer: Pacer,
        new_id: Callable[..., str],
        open_side_connection: Callable[[], Awaitable[SideConnection]],
        known_queues: KnownQueues | None = None,
    ) -> None:
        self.open_side_connection = open_side_connection
        self.known_queues = known_queues
        self.outbox = outbox
        self.receipts = receipts
        self.agreement = agreement
        self.dialect = dialect
        self.pacer = pacer
        self.reports = receipts.reports
        self.new_id = new_id
        self.token = secrets.token_hex(8)
        """What sets this link's names apart from those of every other, of any client."""
        self.spare_transaction_names: list[str] = []
        self.address = address
        self._lifecycle = lifecycle
        self._openings: dict[str, bytes] = {}

    @property
    def server(self) -> Address | None:
        """Where a frame would go now."""
        return self.address if self.outbox.cause is None else None

    def count_free_transactions(self) -> int:
        """How many more the broker would let this connection begin."""
        tx_states = self.receipts.transactions.values()
        most = self.dialect.most_transactions
        return most if most == sys.maxsize else most - sum(len(each.begun) for each in tx_states)

    def new_receipt(self, wanted: bool | None = None) -> str | None:
        """Return a receipt's id if one is wanted. `None` wants one where the broker gives any."""
        if wanted:
            self.require_receipts()
        return self.new_id() if wanted or (wanted is None and self.dialect.gives_receipts) else None

    def unasked_receipt(self, destination: str) -> str | None:
        """Return a receipt's id for a SEND, if a flush would not hear of its refusal without."""
        which = self.dialect.unasked_receipts
        if which is None or not self.dialect.gives_receipts:
            return None
        require_destination(destination)
        # From a link's first SEND with a receipt on, RabbitMQ hangs up as if they all had one.
        costs_nothing = which == "always" or self.receipts.was_asked_for_a_send
        is_wanted = costs_nothing or not destination.startswith(_PASSING_QUEUES)
        return self.new_id() if is_wanted else None

    def output_receipt(self, destination: str) -> str | None:
        """The same for a SEND that a job depends on, whose refusal must be told from others'."""
        if self.dialect.unasked_receipts is None:
            return self.new_receipt()
        return self.unasked_receipt(destination)

    def require_receipts(self) -> None:
        if not self.dialect.gives_receipts:
            raise ValueError("this client was made with receipts=False, so nothing is confirmed")

    def confirmed(self, command: str, headers: Pairs) -> tuple[bytes, str | None]:
        """Return a frame that asks for a receipt where the broker gives any, and the id of that."""
        name = self.new_receipt()
        return self.encode(command, (*headers, ("receipt", name)) if name else headers), name

    def encode(self, command: str, headers: HeadersLike) -> bytes:
        return encode(command, headers, version=self.agreement.version)

    def encode_send(
        self,
        destination: str,
        body: Payload | str,
        headers: HeadersLike | None,
        persistent: bool,
        options: SendOptions,
        receipt: str | None,
        own: Pairs = (),
    ) -> bytes:
        """Return a whole SEND, which shares no memory that the caller could change."""
        opening = self._openings.get(destination) or self._opening(destination)
        is_text = False
        custom = () if headers is None else header_pairs(headers)
        if persistent is not False:
            if persistent is not True:
                raise ValueError(f"persistent must be True or False, not {persistent!r}")
            if not (custom or own):  # The usual case, which needs no escaping.
                opening += b"persistent:true\n"
            elif _PERSISTENT not in custom and not self._declares_transient_queue(custom):
                own += (_PERSISTENT,)
        if options or type(body) is not bytes:
            spelt, body = send_headers(self.dialect, destination, body, custom, options)
            own += spelt
            is_text = options.get("text", False) and self.dialect.text is not None
        if self.dialect.routes_by_header:
            own += routing("destination-type", destination, custom)
        if custom or own:
            require_custom(
                custom, _SET_BY_THE_CLIENT.union(dict(own)) if own else _SET_BY_THE_CLIENT
            )
            opening += escaped_lines(own + custom, self.agreement.version)
            is_text |= TEXT_MESSAGE in custom
        if receipt is not None:
            opening += b"receipt:%b\n" % receipt.encode()
        if not is_text:
            frame = b"%bcontent-length:%d\n\n%b\0" % (opening, len(body), body)
        elif 0 in body:
            raise ValueError("a text message has no content-length, so it cannot hold a NUL")
        else:
            frame = b"%b\n%b\0" % (opening, body)
        if len(frame) > (limit := self.outbox.largest_message):
            raise MessageTooLarge(
                f"a frame of {len(frame)} bytes is over max_frame_bytes={limit}",
                outcome=Outcome.NOT_SENT,
            )
        return frame

    def _declares_transient_queue(self, custom: Pairs) -> bool:
        """RabbitMQ would take ``persistent`` for ``durable``, and declare another kind of queue."""
        return self.dialect.declares_queues and dict(custom).get("durable") in ("false", "False")

    def _opening(self, destination: str) -> bytes:
        require_destination(destination)
        opening = b"SEND\n" + escaped_lines((("destination", destination),), self.agreement.version)
        if len(opening) <= _LONGEST_OPENING_KEPT:
            if len(self._openings) >= _OPENINGS_KEPT:
                self._openings.clear()
            self._openings[destination] = opening
        return opening

    def post(self, command: str, headers: HeadersLike) -> None:
        """Queue a frame that nobody waits for, and whose number something else bounds."""
        if self.outbox.accepting:
            self.outbox.put(Command(self.encode(command, headers), None), charge=False)

    def submit(self, parcel: Submission) -> SendTicket:
        """Admit a SEND that is known to fit, and whose caller goes on."""
        parcel.receipts = self.receipts
        self.outbox.put(parcel)
        return SendTicket(parcel)

    async def wait_for_room(self, parcel: Outbound, deadline: float = math.inf) -> None:
        """Wait for room for a frame that means nothing on any other link."""
        control = not parcel.is_message
        if self.outbox.has_room(1, parcel.size, control=control):
            return
        with trio.move_on_at(deadline):
            await self.outbox.wait_for_room(1, parcel.size, control=control)
            self.require_accepting()
            return
        raise Timeout("the timeout ran out before there was room to send", outcome=Outcome.NOT_SENT)

    def require_accepting(self) -> None:
        if not self.outbox.accepting:
            self._lifecycle.raise_if_ending()
            raise Disconnected(
                f"the link that this belongs to has been lost: {self.outbox.cause}",
                outcome=Outcome.NOT_SENT,
            )

    async def round_trip(self) -> None:
        """Return once the broker has read all that was admitted before the call.

        One that gives no receipts cannot say, so it is then enough that all has been written.
        """
        # RabbitMQ would let the marker's receipt overtake theirs.
        await wait_until_settled(list(filter(_awaits_receipt, self.outbox.unsettled())))
        marker = self.new_marker()
        await self.exchange(marker)
        if marker.receipt is not None:
            await self.receipts.wait_for_unasked(marker)

    def new_marker(self) -> Marker:
        frames, receipt = b"", self.new_receipt()
        if receipt is not None:
            header = ("transaction", "flush" if self.dialect.keeps_transaction_names else receipt)
            frames = self.encode("BEGIN", [header]) + self.encode(
                "ABORT", [header, ("receipt", receipt)]
            )
        return Marker(frames, receipt)

    async def exchange(self, marker: Marker) -> None:
        if self.outbox.cause is not None:
            raise restate(self.outbox.cause)
        self.outbox.put(marker, charge=False)
        await marker.attend()


def _awaits_receipt(parcel: object) -> bool:
    return isinstance(parcel, Send) and parcel.awaits_answer and not parcel.is_request
