"""One STOMP connection: what the frames on a link mean."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import trio

from ..._common.content import HeadersLike
from ..._common.errors import Disconnected, MoonlinkError, ProtocolError, restate
from ..._common.events import BrokerComplaint
from ..._engine.link import Link
from ..._engine.mailbox import Mailbox
from ..._engine.parcel import QUEUED, Parcel
from ..._engine.reports import Losses
from ..._engine.timers import Timer
from ..._net.addresses import Address
from ..._net.transport import Transport
from .. import wire
from .._wire.frame import SUBSCRIPTION
from .dialects import REPLY_QUEUE, dialect_of, error_of
from .heartbeat import Pulse
from .message import Message, Source
from .parcels import Command, Marker, ReplySubscribe, Request, Send
from .receipts import Receipts

if TYPE_CHECKING:
    from .sender import Sender
    from .subscription import Consumer, Feed

_SPOILT_IDS_KEPT = 1024

_LAST_WORDS_SECONDS = 2.0
"""An ERROR this shortly before the end of the connection is given as the reason for it."""


class StompLink(Link):
    def __init__(
        self,
        transport: Transport,
        address: Address,
        *,
        sender: Sender,
        consumers: dict[str, Consumer],
        decoder: wire.Decoder,
        session: wire.Session,
        close_when_blocked: bool,
    ) -> None:
        super().__init__(sender.connection, transport, address)
        self.sender = sender
        self.session = session
        self.dialect = dialect_of(session.server)
        self.receipts = Receipts(self)
        self.feeds: dict[bytes, Feed] = {}
        self.spoilt_ids: deque[str] = deque(maxlen=_SPOILT_IDS_KEPT)
        """Of the latest subscriptions to end, where messages may still come under them."""
        self.requests: dict[str, Request] = {}
        self.next_roll_call = math.inf
        """No SEND that lacks a timer of its own has a deadline earlier than this."""
        self._roll_call: Timer | None = None
        self._consumers = consumers
        self._decoder = decoder
        self._pulse = Pulse(self, session, close_when_blocked)
        self._replies: Source | None = None
        self._last_error: tuple[float, MoonlinkError] | None = None

    def encode(self, command: str, headers: HeadersLike) -> bytes:
        return wire.encode(command, headers, version=self.session.version)

    def post(self, command: str, headers: HeadersLike) -> None:
        """Queue a frame that nobody waits for, and whose number something else bounds."""
        if self.outbox.accepting:
            self.outbox.put(Command(self.encode(command, headers), None), charge=False)

    def listen_for_replies(self) -> None:
        if self._replies is None:
            self._replies = Source(self, "auto")
            if self.dialect.replies_need_subscribe:
                name = self.sender.new_id()
                headers = {"id": REPLY_QUEUE, "destination": REPLY_QUEUE, "receipt": name}
                parcel = ReplySubscribe(self.encode("SUBSCRIBE", headers), name)
                self.outbox.put(parcel, charge=False)

    def fail_requests(self, refusal: MoonlinkError) -> None:
        """No reply can come, as the reply queue was refused. The next request asks for it again."""
        self._replies = None
        cause = type(refusal)(f"the broker refused the queue for replies: {refusal}")
        for request in list(self.requests.values()):
            request.give_up(cause, grace=request.deadline - trio.current_time())

    def call_roll_at(self, deadline: float) -> None:
        if self._roll_call is not None:
            self.timers.cancel(self._roll_call)
        self.next_roll_call = deadline
        self._roll_call = (
            None if deadline == math.inf else self.timers.at(deadline, self._call_roll)
        )

    def dismiss_idle_roll_call(self) -> None:
        if not self.outbox.sends.items:
            self.call_roll_at(math.inf)

    def _call_roll(self) -> None:
        self.call_roll_at(math.inf)
        for parcel in [*self.writing, *self.outbox.queued()]:
            if isinstance(parcel, Send):
                parcel.needs_timer(self)

    def begin(self) -> None:
        self._pulse.start()
        for consumer in self._consumers.values():
            consumer.restore(self)

    def receive(self, data: bytes) -> Iterator[Mailbox[Message]]:
        feeds, reports, find_subscription = self.feeds, self.reports, SUBSCRIPTION.search
        for frame in self._decoder.feed(data):
            if frame.command != "MESSAGE":
                self._on_answer(frame)
                continue
            reports.messages_received += 1
            # Our ids need no escaping, so a message is routed without parsing its headers.
            named = find_subscription(frame._block)
            feed = feeds.get(named[1]) if named else None
            if feed is None:
                self._on_reply(frame)
                continue
            message = Message(frame, feed)
            if feed.unsettled is not None:
                feed.unsettled[message] = None
            if not feed.mailbox.put(message):
                yield from feed.mailbox.put_when_full(message)
                if self.cause is not None:
                    return
                if feed.mailbox.ending is not None:
                    feed.consumer.end()

    def _on_reply(self, frame: wire.Frame) -> None:
        # Anything else was on its way when its subscription or request ended.
        if self._replies is not None and frame.headers.get("subscription") == REPLY_QUEUE:
            request = self.requests.get(frame.headers.get("correlation-id", ""))
            if request is not None and request.stage != QUEUED:
                request.reply = Message(frame, self._replies)
                request.confirm()

    def _on_answer(self, frame: wire.Frame) -> None:
        if frame.command == "RECEIPT":
            self.receipts.on_receipt(frame.headers.get("receipt-id", ""))
            return
        if frame.command != "ERROR":
            raise ProtocolError(f"a broker may not send {frame.command} on an open connection")
        error = error_of(frame)
        if str(error).startswith(self.dialect.unsubscribe_noise):
            return
        self._last_error = trio.current_time(), error
        self.reports.announce(BrokerComplaint(error))
        receipt = frame.headers.get("receipt-id")
        feed = self.feeds.get(frame.headers.get("subscription", "").encode())
        if feed is not None:
            feed.refuse(error)
        if feed is None or receipt in self.receipts.pending:
            self.receipts.on_error(receipt, error)

    def before_write(self, parcels: list[Parcel]) -> bytes:
        self.receipts.expect(parcels)
        return self._pulse.take_beat()

    def after_write(self) -> None:
        super().after_write()
        self.dismiss_idle_roll_call()

    def unanswered(self) -> Iterable[Parcel]:
        return [*self.receipts.pending.values(), *self.requests.values()]

    def on_closed(self, cause: MoonlinkError, losses: Losses) -> None:
        losses.in_doubt += self.receipts.sends_in_doubt()
        self.receipts.report_unnoticed_failures()
        for transaction in self.receipts.transactions.values():
            transaction.wake()
        for feed in self.feeds.values():
            feed.on_link_lost()
        self.feeds.clear()

    async def round_trip(self) -> None:
        try:
            # RabbitMQ would let the marker's receipt overtake theirs.
            for parcel in [*self.receipts.pending.values(), *self.outbox.queued()]:
                if parcel.awaits_answer and parcel.is_message and not isinstance(parcel, Request):
                    while not parcel.done:
                        await parcel.watch()
            name = self.sender.new_id()
            begin = self.encode("BEGIN", {"transaction": name})
            abort = self.encode("ABORT", {"transaction": name, "receipt": name})
            await self._exchange(Marker(begin + abort, name))
        finally:
            self.receipts.report_unnoticed_failures()

    async def goodbye(self) -> None:
        self._pulse.stop_beating()
        name = self.sender.new_id()
        await self._exchange(Marker(self.encode("DISCONNECT", {"receipt": name}), name))

    async def _exchange(self, marker: Marker) -> None:
        if self.cause is not None:
            raise restate(self.cause)
        self.outbox.put(marker, charge=False)
        await marker.attend()

    def end_of_input(self) -> Disconnected:
        try:
            self._decoder.feed_eof()
        except ProtocolError as cut_short:
            return cut_short
        return self._with_last_words(super().end_of_input())

    def broken(self, error: Exception) -> Disconnected:
        return self._with_last_words(super().broken(error))

    def _with_last_words(self, cause: Disconnected) -> Disconnected:
        if self._last_error is not None:
            when, error = self._last_error
            if trio.current_time() - when <= _LAST_WORDS_SECONDS:
                cause = Disconnected(f"{cause}, after this ERROR: {error}")
                cause.__cause__ = error
        return cause

    def count_subscriptions(self) -> int:
        return len(self._consumers)

    def count_requests(self) -> int:
        return len(self.requests)
