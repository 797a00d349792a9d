"""The STOMP protocol on one link: routing what arrives, and matching the broker's answers."""

from collections.abc import Iterator

import trio

from ..._common.errors import Disconnected, MoonlinkError, ProtocolError, SlowConsumer
from ..._common.events import BrokerComplaint
from ..._engine.mailbox import Mailbox
from ..._engine.parcel import Parcel
from ..._engine.protocol import LinkProtocol
from ..._engine.reports import Losses, Reports
from .._wire.decoder import Decoder
from .._wire.frame import SUBSCRIPTION, Frame
from .dialects import error_of
from .heartbeat import Pulse
from .message import Message
from .parcels import Marker
from .requests import Replies
from .routes import Routes
from .sender import Sender
from .session import StompSession

_LAST_WORDS_SECONDS = 2.0
"""An ERROR this shortly before the end of the connection is given as the reason for it."""


class StompProtocol(LinkProtocol):
    def __init__(
        self,
        sender: Sender,
        decoder: Decoder,
        pulse: Pulse,
        session: StompSession,
        reports: Reports,
    ) -> None:
        self.sender = sender
        self.routes = Routes(sender)
        self.replies = Replies(sender)
        super().__init__(self.replies.pending)
        self._receipts = sender.receipts
        self._decoder = decoder
        self._pulse = pulse
        self._session = session
        self._reports = reports
        self._last_error: tuple[float, MoonlinkError] | None = None

    def begin(self) -> None:
        self._pulse.start()
        self._session.restore(self.routes)

    def receive(self, data: bytes) -> Iterator[Mailbox[Message]]:
        routes, reports, find_subscription = self.routes.by_id, self._reports, SUBSCRIPTION.search
        self._pulse.note_heard()
        for frame in self._decoder.feed(data):
            if frame.command != "MESSAGE":
                self._on_answer(frame)
                continue
            reports.messages_received += 1
            # Our ids need no escaping, so a message is routed without parsing its headers.
            named = find_subscription(frame._block)
            route = routes.get(named[1]) if named else None
            if route is None:
                self.replies.deliver(frame)
                continue
            message = Message(frame, route)
            if route.unsettled is not None:
                route.unsettled[message] = None
            if not route.mailbox.put(message):
                route.subscriber.note_full()
                yield from route.mailbox.put_when_full(message)
                self._pulse.note_heard()  # It was not the broker that kept silent meanwhile.
                if route.is_open and isinstance(route.mailbox.ending, SlowConsumer):
                    route.subscriber.end(route.mailbox.ending)

    def before_write(self, parcels: list[Parcel]) -> bytes:
        self._receipts.expect(parcels)
        return self._pulse.begin_write()

    def after_write(self) -> None:
        self._receipts.note_written()
        self._pulse.end_write()

    def explain(self, cause: Disconnected, *, at_end_of_input: bool) -> Disconnected:
        if at_end_of_input:
            try:
                self._decoder.feed_eof()
            except ProtocolError as cut_short:
                return cut_short
        if self._last_error is not None:
            when, error = self._last_error
            if trio.current_time() - when <= _LAST_WORDS_SECONDS:
                cause = Disconnected(f"{cause}, after this ERROR: {error}")
                cause.__cause__ = error
        return cause

    def on_closed(self, cause: MoonlinkError, losses: Losses) -> None:
        losses.in_doubt += self._receipts.sends_in_doubt()
        self._receipts.report_unnoticed_failures()
        for ledger in self._receipts.transactions.values():
            ledger.changes.wake_all()
        self.routes.clear()
        self._session.detach(cause)

    async def round_trip(self) -> None:
        await self.sender.round_trip()

    async def goodbye(self) -> None:
        self._pulse.stop_beating()
        name = self.sender.new_id()
        await self.sender.exchange(
            Marker(self.sender.encode("DISCONNECT", {"receipt": name}), name)
        )

    def _on_answer(self, frame: Frame) -> None:
        if frame.command == "RECEIPT":
            self._receipts.on_receipt(frame.headers.get("receipt-id", ""))
            return
        if frame.command != "ERROR":
            raise ProtocolError(f"a broker may not send {frame.command} on an open connection")
        error = error_of(frame)
        if str(error).startswith(self.sender.dialect.unsubscribe_noise):
            return
        self._last_error = trio.current_time(), error
        self._reports.announce(BrokerComplaint(error))
        receipt = frame.headers.get("receipt-id")
        route = self.routes.by_id.get(frame.headers.get("subscription", "").encode())
        if route is not None:
            route.subscriber.refuse(error)
        if route is None or receipt in self._receipts.pending:
            self._receipts.on_error(receipt, error)
