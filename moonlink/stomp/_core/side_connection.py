"""A short connection beside the client's link, for what the broker may answer by hanging up.

RabbitMQ does that for a queue that is missing, denied, full or declared otherwise. Such a
connection has no task: its one user writes, and then reads the answers.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal, Self, TypeAlias

import trio

from ..._common.errors import AuthenticationFailed, BrokerError, Disconnected, Outcome, Timeout
from ..._engine.link import is_logged
from ..._engine.reports import Reports
from ..._engine.tasks import WaitList
from ..._engine.timers import Timers
from ..._net.addresses import Address
from ..._net.transport import Transport
from .._wire.decoder import Decoder, Frame, Version
from .._wire.encoder import encode
from .dialects import Dialect
from .errors import SECONDS_FOR_A_BETTER_REASON, error_of, is_vague
from .frame_log import log_received, log_sent
from .headers import Pairs

Kind: TypeAlias = Literal["stream", "queue", "missing", "locked", "unknown", "busy", "unanswered"]
"""``"unknown"`` is a broker that will not say, ``"busy"`` one that has refused the connection, and
``"unanswered"`` one that was not reached."""

_SECONDS = 5.0
_GOODBYE_SECONDS = 0.25
_READ_BYTES = 2**16
_NAMES_KEPT = 4096
_SECONDS_TRUSTED = 120.0
_SECONDS_BETWEEN_RENEWALS = 30.0
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_A_FLUSH_WAITS = 1.0
_KIND_BY_ERROR: dict[str, Kind] = {
    "precondition_failed": "queue",
    "not_found": "missing",
    "resource_locked": "locked",
}


class SideConnection:
    def __init__(
        self,
        transport: Transport,
        address: Address,
        decoder: Decoder,
        version: Version,
        dialect: Dialect,
    ) -> None:
        self._transport = transport
        self._address = address
        self._decoder = decoder
        self._version: Version = version
        self._dialect = dialect

    async def exchange(self, frames: Sequence[Callable[[Pairs], bytes]]) -> None:
        """Have each frame confirmed, or raise. Each is made with the header that asks for that."""
        for encode_with in frames:
            answer = await self._ask(encode_with((("receipt", "0"),)))
            if answer.command == "ERROR":
                raise error_of(answer, self._dialect)

    async def kind_of(self, destination: str) -> Kind:
        answer = await self.probe(destination)
        if answer.command != "ERROR":
            return "stream"
        return _KIND_BY_ERROR.get(answer.headers.get("message", ""), "unknown")

    async def probe(self, destination: str) -> Frame:
        """Ask RabbitMQ about a queue, after which the connection is of no more use.

        STOMP has no frame for that. But a SUBSCRIBE with an offset takes no message, and its answer
        tells a stream from another queue, and both from none.
        """
        headers = {"id": "0", "destination": destination, "ack": "client-individual"}
        headers |= {"receipt": "0", "prefetch-count": "1", "x-stream-offset": "next"}
        return await self._ask(encode("SUBSCRIBE", headers, version=self._version))

    async def _ask(self, frame: bytes) -> Frame:
        if is_logged():
            log_sent(self._address, frame, self._version)
        vague = None
        with trio.CancelScope() as waiting, suppress(trio.BrokenResourceError):
            await self._transport.send_all(frame)
            while data := await self._transport.receive_some(_READ_BYTES):
                frames = self._decoder.feed(data)
                for each in list(log_received(self._address, frames) if is_logged() else frames):
                    if each.command == "ERROR" and is_vague(each, self._dialect):
                        vague = each
                        waiting.deadline = trio.current_time() + SECONDS_FOR_A_BETTER_REASON
                    elif each.command == "ERROR" or (each.command != "MESSAGE" and vague is None):
                        return each
        if vague is not None:
            return vague
        reasons = self._dialect.silent_closes
        hint = f", as it does when {reasons}" if reasons else ""
        raise Disconnected(f"{self._address} hung up with no answer{hint}", outcome=Outcome.UNKNOWN)

    async def aclose(self) -> None:
        try:
            # Or the broker would log that its client has vanished.
            with trio.move_on_after(_GOODBYE_SECONDS), suppress(trio.BrokenResourceError):
                await self._transport.send_all(encode("DISCONNECT"))
        finally:
            await self._transport.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()


def existing_queue(name: str) -> str:
    """Return the destination that reaches a queue without declaring it."""
    return f"/amq/queue/{name.replace('/', '%2F')}"


class QueueQuestions:
    """What a link wants to know about queues. The supervisor asks, as the reader cannot wait."""

    def __init__(self, probe: Callable[[str], Awaitable[Kind]], timers: Timers) -> None:
        self._probe = probe
        self._timers = timers
        self._open: deque[tuple[str, Callable[[Kind], None]]] = deque()
        self._asked = WaitList()

    def ask(self, destination: str, then: Callable[[Kind], None]) -> None:
        """The answer is given in the reader, as a timer's call is, unless the link ends first."""
        self._open.append((destination, then))
        self._asked.wake_all()

    async def answer_forever(self) -> None:
        while True:
            while not self._open:
                await self._asked.wait()
            destination, then = self._open[0]
            kind: Kind = "unanswered"
            # Nobody could catch what a secret's function or `dial` raises here.
            with trio.move_on_after(_SECONDS), suppress(Exception):
                try:
                    kind = await self._probe(destination)
                except AuthenticationFailed:  # Also how it refuses one connection too many.
                    kind = "busy"
            self._open.popleft()
            self._timers.after(0, partial(then, kind))


@dataclass(slots=True)
class _Trust:
    renews_at: float
    ends_at: float


class KnownQueues:
    """The queues that one link has asked about, as RabbitMQ confirms a SEND to a missing one."""

    def __init__(self, questions: QueueQuestions, reports: Reports) -> None:
        self._questions = questions
        self._reports = reports
        self._trust: dict[str, _Trust] = {}
        self._asking: dict[str, list[Kind]] = {}  # Each list gets the answer, for all who wait.
        self._answered = WaitList()
        self._is_closed = False

    def must_wait_for(self, destination: str) -> bool:
        """Whether a SEND needs `require` first."""
        if not destination.startswith("/amq/queue/") or self._is_closed:
            return False
        trust, now = self._trust.get(destination), trio.current_time()
        if trust is None or trust.ends_at <= now:
            return not destination.startswith("/amq/queue/amq.rabbitmq.reply-to")  # It is no queue.
        if trust.renews_at <= now:  # Ahead of its end, so that a busy sender never waits.
            trust.renews_at = now + _SECONDS_BETWEEN_RENEWALS
            self._ask(destination, is_renewal=True)
        return False

    async def require(self, destination: str, deadline: float) -> None:
        """Return once the queue exists, the broker will not say, or the link has closed."""
        with trio.move_on_at(deadline):
            while self.must_wait_for(destination):
                answer = (
                    self._ask(destination) if len(self._asking) < _NAMES_KEPT else ["unanswered"]
                )
                while not (answer or self._is_closed):
                    await self._answered.wait()
                if "missing" in answer:
                    raise BrokerError(
                        f"there is no queue {destination}, and RabbitMQ would drop the message",
                        outcome=Outcome.NOT_SENT,
                    )
                if "unanswered" in answer:
                    await trio.sleep(_SECONDS_BETWEEN_TRIES)
            return
        raise Timeout(
            f"the timeout ran out before RabbitMQ had said, on a second connection, whether "
            f"{destination} exists",
            outcome=Outcome.NOT_SENT,
        )

    async def wait_for_answers(self) -> None:
        """For a flush, which would miss a renewal's bad news. A slow one goes to the next."""
        with trio.move_on_after(_SECONDS_A_FLUSH_WAITS):
            while self._asking and not self._is_closed:
                await self._answered.wait()

    def note_closed(self) -> None:
        self._is_closed = True
        self._answered.wake_all()

    def _ask(self, destination: str, *, is_renewal: bool = False) -> list[Kind]:
        if destination not in self._asking:
            self._asking[destination] = []
            self._questions.ask(destination, partial(self._note_answer, destination, is_renewal))
        return self._asking[destination]

    def _note_answer(self, destination: str, is_renewal: bool, kind: Kind) -> None:
        self._asking.pop(destination).append(kind)
        self._answered.wake_all()
        if kind == "missing":
            self._trust.pop(destination, None)
            if is_renewal:
                reason = f"{destination} has been deleted, and RabbitMQ dropped what was sent since"
                self._reports.refused(BrokerError(reason, outcome=Outcome.UNKNOWN))
        elif kind != "unanswered":
            if len(self._trust) >= _NAMES_KEPT:
                del self._trust[next(iter(self._trust))]
            # The broker logs each denial, so a user who may not ask does so only once.
            now = math.inf if kind == "unknown" else trio.current_time()
            trust = _Trust(now + _SECONDS_BETWEEN_RENEWALS, now + _SECONDS_TRUSTED)
            self._trust[destination] = trust
