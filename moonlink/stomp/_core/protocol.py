"""The STOMP protocol on one link: routing what arrives, and matching the broker's answers."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import trio

from ..._common.errors import (
    Disconnected,
    HeartbeatBackpressure,
    HeartbeatTimeout,
    MoonlinkError,
    ProtocolError,
)
from ..._common.events import BrokerComplaint
from ..._common.options import require_instance
from ..._engine.link import LinkProtocol, is_logged
from ..._engine.mailbox import Mailbox
from ..._engine.outbox import Outbox
from ..._engine.parcel import GRACE, Parcel
from ..._engine.reports import Losses, Reports
from ..._engine.timers import SECOND_LOOK, Timers
from ..._net.addresses import Address
from .._wire.decoder import SUBSCRIPTION, Decoder, Frame
from .._wire.encoder import Session as Agreement
from .errors import SECONDS_FOR_A_BETTER_REASON, closes_link, error_of, is_vague
from .frame_log import log_received, log_sent
from .message import Message, ack_state
from .outputs import Outputs
from .parcels import NO_RECEIPTS_HINT, Marker
from .requests import Replies
from .routes import Routes, refuse_route
from .session import StompSession

# ActiveMQ's first beat comes after two intervals, and it drops a client that beats at 1.2.
_INTERVALS_OF_SILENCE = 2.75
_BEATS_PER_INTERVAL = 2


@dataclass(frozen=True, kw_only=True, slots=True)
class Heartbeat:
    """The heart-beat intervals to offer, in seconds. The broker may ask for longer ones."""

    send: float = 10.0
    """The longest that this client stays silent. Zero sends no heart-beats."""
    receive: float = 10.0
    """The same for the broker, whose link is dead after 2.75 silent intervals. Zero is never."""
    close_when_blocked: bool = True
    """Whether a socket that takes nothing for a whole ``send`` interval ends the link."""

    def __post_init__(self) -> None:
        for name, value in (("send", self.send), ("receive", self.receive)):
            is_number = isinstance(value, int | float) and not isinstance(value, bool)
            if not (is_number and 0 <= value < math.inf):
                raise ValueError(f"{name} must be zero or more seconds, not {value!r}")
        require_instance("close_when_blocked", self.close_when_blocked, bool)


def heartbeat_header(heartbeat: Heartbeat) -> str:
    return ",".join(
        str(max(1, round(seconds * 1000)) if seconds else 0)
        for seconds in (heartbeat.send, heartbeat.receive)
    )


class HeartbeatMonitor:
    """Is told of what is heard and written, and keeps both sides to their intervals."""

    def __init__(
        self,
        address: Address,
        agreement: Agreement,
        close_when_blocked: bool,
        outbox: Outbox,
        timers: Timers,
        last_progress: Callable[[], float],
    ) -> None:
        self._address = address
        self._send_interval = agreement.send_interval
        self._silence = agreement.receive_interval * _INTERVALS_OF_SILENCE
        self._close_when_blocked = close_when_blocked
        self._outbox = outbox
        self._timers = timers
        self._last_progress = last_progress
        self._last_heard = trio.current_time()
        self._beat_owed = self._is_writing = False

    def start(self) -> None:
        self._beat()
        if self._silence:
            self._listen()

    def stop_beating(self) -> None:
        self._send_interval, self._beat_owed = 0.0, False

    def note_heard(self) -> None:
        self._last_heard = trio.current_time()

    def begin_write(self) -> bytes:
        """Return the beat, if one is owed. It ends the write, so it falls between whole frames."""
        owed, self._beat_owed, self._is_writing = self._beat_owed, False, True
        return b"\n" if owed else b""

    def end_write(self) -> None:
        self._is_writing = False

    def _beat(self) -> None:
        if not self._send_interval:
            return
        now, progress = trio.current_time(), self._last_progress()
        pause = self._send_interval / _BEATS_PER_INTERVAL
        if now < progress + pause:
            self._timers.at(progress + pause, self._beat)
            return
        self._timers.at(now + pause, self._beat)
        if not self._is_writing:
            self._beat_owed = True
            self._outbox.empty_write()
        elif self._close_when_blocked and now >= progress + pause + pause:
            self._timers.fail_if_still(
                lambda: self._last_progress() == progress and self._is_writing,
                HeartbeatBackpressure(
                    f"a heart-beat is due, but {self._address} has taken no byte for "
                    f"{self._send_interval:g} s; Heartbeat(close_when_blocked=False) would wait"
                ),
            )

    def _listen(self) -> None:
        heard = self._last_heard
        if trio.current_time() < heard + self._silence:
            self._timers.at(heard + self._silence, self._listen)
            return
        self._timers.after(2 * SECOND_LOOK, self._listen)
        self._timers.fail_if_still(
            lambda: self._last_heard == heard,
            HeartbeatTimeout(f"{self._address} has been silent for {self._silence:g} s"),
        )


_LAST_WORDS_SECONDS = 2.0
"""An ERROR this shortly before the end of the connection is given as the reason for it."""


class StompProtocol(LinkProtocol):
    def __init__(
        self,
        routes: Routes,
        decoder: Decoder,
        heartbeats: HeartbeatMonitor,
        session: StompSession,
        reports: Reports,
    ) -> None:
        self.sender = sender = routes.sender
        self.routes = routes
        self.replies = Replies(sender)
        self.outputs = Outputs(sender, self.round_trip)
        super().__init__(self.replies.pending)
        self._receipts = sender.receipts
        self._decoder = decoder
        self._heartbeats = heartbeats
        self._session = session
        self._reports = reports
        self._last_error: tuple[float, MoonlinkError] | None = None
        self._held: list[Frame] = []  # A vague ERROR, and the answers that came behind it.
        self._closed = trio.Event()

    def begin(self) -> None:
        self._heartbeats.start()
        self._session.restore(self.routes)

    def receive(self, data: bytes) -> Iterator[Mailbox[Message]]:
        routes, reports, find_subscription = self.routes.by_id, self._reports, SUBSCRIPTION.search
        self._heartbeats.note_heard()
        frames = self._decoder.feed(data)
        for frame in log_received(self.sender.address, frames) if is_logged() else frames:
            if frame.command != "MESSAGE":
                self._on_answer(frame)
                continue
            reports.messages_received += 1
            # Of all that is escaped an id may hold only a colon, so the headers stay unparsed.
            named = find_subscription(frame._block)  # noqa: SLF001
            route = named and (routes.get(named[1]) or routes.get(named[1].replace(rb"\c", b":")))
            if route is None:
                if named:
                    self.routes.requeuer.note_late(frame.headers["subscription"], frame)
                self.replies.deliver(frame)
                continue
            message = Message(frame, route)
            if route.owed is not None:
                route.owed[ack_state(message)] = frame
            if route.screen is not None and not route.screen(message):
                continue
            if route.unsettled is not None:
                route.unsettled[ack_state(message)] = None
            if not route.mailbox.put(message):
                yield from route.put_when_full(message)
                self._heartbeats.note_heard()  # It was not the broker that kept silent meanwhile.

    def before_write(self, parcels: list[Parcel]) -> bytes:
        if self._held:  # They cannot be about these.
            self._take_held()
        self._receipts.expect(parcels)
        return self._heartbeats.begin_write()

    def log_sent(self, data: bytes) -> None:
        log_sent(self.sender.address, data, self.sender.agreement.version)

    def after_write(self) -> None:
        self._receipts.note_written()
        self._heartbeats.end_write()

    def explain(self, cause: Disconnected, *, at_end_of_input: bool) -> Disconnected:
        self._take_held()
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
        if self.sender.known_queues is not None:
            self.sender.known_queues.note_closed()
        self.routes.clear()
        self._session.detach(cause)

    async def round_trip(self) -> None:
        with self.outputs.confirming():
            await self._round_trip()

    async def _round_trip(self) -> None:
        sender, requeuer = self.sender, self.routes.requeuer
        await requeuer.wait_until_returned()
        if sender.known_queues is not None:
            await sender.known_queues.wait_for_answers()
        queue = requeuer.empty_queue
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
        self._heartbeats.stop_beating()
        frame, receipt = self.sender.confirmed("DISCONNECT", ())
        if receipt is None:
            self._receipts.presume_read()
        await self.sender.exchange(Marker(frame, receipt))
        if receipt is None:
            # To hang up first, with input unread, would reset the socket and lose what was written.
            with trio.move_on_after(GRACE):
                await self._closed.wait()

    def _on_answer(self, frame: Frame) -> None:
        if frame.command not in ("RECEIPT", "ERROR"):
            raise ProtocolError(f"a broker may not send {frame.command} on an open connection")
        if self._held and closes_link(frame, self.sender.dialect):
            self._held = []  # This is the cause, and the close leaves the rest in doubt.
            self._take_answer(frame)
        elif self._held:
            self._held.append(frame)
        elif frame.command == "ERROR" and is_vague(frame, self.sender.dialect):
            self._held.append(frame)
            self.routes.timers.after(SECONDS_FOR_A_BETTER_REASON, self._take_held)
        else:
            self._take_answer(frame)

    def _take_held(self) -> None:
        held, self._held = self._held, []
        for frame in held:
            self._take_answer(frame)

    def _take_answer(self, frame: Frame) -> None:
        if frame.command == "RECEIPT":
            self._receipts.on_receipt(frame.headers.get("receipt-id", ""))
            return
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
        elif receipt is None:
            self.outputs.note_anonymous_error(error)
        if route is None or receipt in self._receipts.pending:
            self._receipts.on_error(receipt, error, are_named=dialect.errors_name_receipts)
