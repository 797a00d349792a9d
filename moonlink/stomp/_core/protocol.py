"""The STOMP protocol on one link: routing what arrives, and matching the broker's answers."""

from collections.abc import Iterator

import trio

from ..._common.errors import Disconnected, MoonlinkError, ProtocolError
from ..._common.events import BrokerComplaint
from ..._engine.frame_log import is_logged
from ..._engine.mailbox import Mailbox
from ..._engine.parcel import GRACE, Parcel
from ..._engine.protocol import LinkProtocol
from ..._engine.reports import Losses, Reports
from .._wire.decoder import Decoder
from .._wire.frame import SUBSCRIPTION, Frame
from .complaints import error_of
from .frame_log import log_received, log_sent
from .heartbeat import Pulse
from .message import Message
from .parcels import NO_RECEIPTS_HINT, Marker
from .requests import Replies
from .resubscribing import refuse_route
from .routes import Routes
from .session import StompSession

_LAST_WORDS_SECONDS = 2.0
"""An ERROR this shortly before the end of the connection is given as the reason for it."""


class StompProtocol(LinkProtocol):
    def __init__(
        self,
        routes: Routes,
        decoder: Decoder,
        pulse: Pulse,
        session: StompSession,
        reports: Reports,
    ) -> None:
        self.sender = sender = routes.sender
        self.routes = routes
        self.replies = Replies(sender)
        super().__init__(self.replies.pending)
        self._receipts = sender.receipts
        self._decoder = decoder
        self._pulse = pulse
        self._session = session
        self._reports = reports
        self._last_error: tuple[float, MoonlinkError] | None = None
        self._closed = trio.Event()

    def begin(self) -> None:
        self._pulse.start()
        self._session.restore(self.routes)

    def receive(self, data: bytes) -> Iterator[Mailbox[Message]]:
        routes, reports, find_subscription = self.routes.by_id, self._reports, SUBSCRIPTION.search
        self._pulse.note_heard()
        frames = self._decoder.feed(data)
        for frame in log_received(self.sender.address, frames) if is_logged() else frames:
            if frame.command != "MESSAGE":
                self._on_answer(frame)
                continue
            reports.messages_received += 1
            # Of all that is escaped an id may hold only a colon, so the headers stay unparsed.
            named = find_subscription(frame._block)
            route = named and (routes.get(named[1]) or routes.get(named[1].replace(rb"\c", b":")))
            if route is None:
                if named:
                    self.routes.leftovers.note_late(frame.headers["subscription"], frame)
                self.replies.deliver(frame)
                continue
            message = Message(frame, route)
            if route.owed is not None:
                route.owed[message] = frame
            if route.screen is not None and not route.screen(message):
                continue
            if route.unsettled is not None:
                route.unsettled[message] = None
            if not route.mailbox.put(message):
                yield from route.put_when_full(message)
                self._pulse.note_heard()  # It was not the broker that kept silent meanwhile.

    def before_write(self, parcels: list[Parcel]) -> bytes:
        self._receipts.expect(parcels)
        return self._pulse.begin_write()

    def log_sent(self, data: bytes) -> None:
        log_sent(self.sender.address, data, self.sender.agreement.version)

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
        if (dialect := self.sender.dialect).silent_closes:
            return Disconnected(
                f"{cause}, with no ERROR; {dialect.title} does that when {dialect.silent_closes}"
            )
        return cause

    def explain_silence(self) -> str:
        return "" if self._receipts.are_certain else NO_RECEIPTS_HINT

    def on_closed(self, cause: MoonlinkError, losses: Losses) -> None:
        losses.in_doubt += self._receipts.sends_in_doubt()
        self._closed.set()
        self._receipts.note_closed()
        self.routes.clear()
        self._session.detach(cause)

    async def round_trip(self) -> None:
        sender, leftovers = self.sender, self.routes.leftovers
        await leftovers.wait_until_returned()
        queue = leftovers.empty_queue
        if queue is None or sender.dialect.unasked_receipts == "always" or sender.outbox.cause:
            await sender.round_trip()
            return
        # RabbitMQ answers a marker before it has tried earlier SENDs, and a SUBSCRIBE only after.
        id = {"id": sender.new_id(sender.token)}
        subscribe = sender.encode("SUBSCRIBE", id | {"destination": queue})
        barrier = Marker(subscribe + sender.encode("UNSUBSCRIBE", id), None)
        sender.outbox.put(barrier, charge=False)
        try:
            await sender.round_trip()
        finally:
            barrier.abandon()

    async def wait_until_retiring(self) -> None:
        await self.routes.questions.answer_forever()  # STOMP cannot ask its clients to leave.

    async def goodbye(self) -> None:
        self._pulse.stop_beating()
        frame, receipt = self.sender.confirmed("DISCONNECT", ())
        if receipt is None:
            self._receipts.presume_read()
        await self.sender.exchange(Marker(frame, receipt))
        if receipt is None:
            # To hang up first, with input unread, would reset the socket and lose what was written.
            with trio.move_on_after(GRACE):
                await self._closed.wait()

    def _on_answer(self, frame: Frame) -> None:
        if frame.command == "RECEIPT":
            self._receipts.on_receipt(frame.headers.get("receipt-id", ""))
            return
        if frame.command != "ERROR":
            raise ProtocolError(f"a broker may not send {frame.command} on an open connection")
        dialect = self.sender.dialect
        error = error_of(frame, dialect)
        receipt = frame.headers.get("receipt-id")
        if str(error).startswith(dialect.noise) and receipt not in self._receipts.pending:
            return
        if str(error).startswith(dialect.fatal):
            raise Disconnected(f"{self.sender.address} has ended a subscription: {error}")
        self._last_error = trio.current_time(), error
        self._reports.announce(BrokerComplaint(error))
        route = self.routes.by_id.get(frame.headers.get("subscription", "").encode())
        if route is not None:
            refuse_route(self.routes, route, error)
        if route is None or receipt in self._receipts.pending:
            self._receipts.on_error(receipt, error, are_named=dialect.errors_name_receipts)
