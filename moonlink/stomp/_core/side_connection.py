"""A short connection beside the client's link, for what the broker may answer by hanging up.

RabbitMQ does that for a queue that is missing, denied, full or declared otherwise. Such a
connection has no task: its one user writes, and then reads the answers.
"""

import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, Self, TypeAlias

import trio

from ..._common.errors import BrokerError, Disconnected, MoonlinkError, Outcome, Timeout
from ..._engine.link import is_logged
from ..._engine.tasks import WaitList
from ..._engine.timers import Timers
from ..._net.addresses import Address
from ..._net.transport import Transport
from .._wire.decoder import Decoder, Frame, Version
from .._wire.encoder import encode
from .dialects import Dialect
from .errors import error_of
from .frame_log import log_received, log_sent
from .headers import Pairs

Kind: TypeAlias = Literal["stream", "queue", "missing", "locked", "unknown"]

_SECONDS = 5.0
_GOODBYE_SECONDS = 0.25
_READ_BYTES = 2**16
_NAMES_KEPT = 4096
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
        with suppress(trio.BrokenResourceError):
            await self._transport.send_all(frame)
            while data := await self._transport.receive_some(_READ_BYTES):
                frames = self._decoder.feed(data)
                for each in list(log_received(self._address, frames) if is_logged() else frames):
                    if each.command != "MESSAGE":
                        return each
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


async def _ask_briefly(
    probe: Callable[[str], Awaitable[Kind]], destination: str, seconds: float = _SECONDS
) -> Kind:
    with trio.move_on_after(seconds), suppress(MoonlinkError):
        return await probe(destination)
    return "unknown"


class QueueQuestions:
    """What a link's reader wants to know about queues. It cannot wait, so the supervisor asks."""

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
            kind: Kind = "unknown"
            # Nobody could catch what a secret's function or `dial` raises here.
            with suppress(Exception):
                kind = await _ask_briefly(self._probe, destination)
            self._open.popleft()
            self._timers.after(0, partial(then, kind))


class KnownQueues:
    """The queues that one link has asked about, as RabbitMQ confirms a SEND to a missing one."""

    def __init__(self, probe: Callable[[str], Awaitable[Kind]]) -> None:
        self._probe = probe
        self._names: set[str] = set()
        self._turn = trio.Lock()  # Or each of many tasks would open a connection.

    def is_unchecked(self, destination: str) -> bool:
        return (
            destination.startswith("/amq/queue/")
            and not destination.startswith("/amq/queue/amq.rabbitmq.reply-to")  # It is no queue.
            and destination not in self._names
        )

    async def require(self, destination: str, deadline: float = math.inf) -> None:
        """Raise if the broker says that there is no such queue. One that will not say passes.

        This leaves half of the time until ``deadline`` for sending.
        """
        if not self.is_unchecked(destination):
            return
        with trio.move_on_at(deadline):
            async with self._turn:
                if self.is_unchecked(destination):
                    await self._check(destination, (deadline - trio.current_time()) / 2)
                return
        raise Timeout(
            f"the timeout ran out before RabbitMQ was asked whether {destination} exists",
            outcome=Outcome.NOT_SENT,
        )

    async def _check(self, destination: str, seconds: float) -> None:
        seconds = min(max(seconds, 0), _SECONDS)
        if await _ask_briefly(self._probe, destination, seconds) == "missing":
            raise BrokerError(
                f"there is no queue {destination}, and RabbitMQ would drop the message",
                outcome=Outcome.NOT_SENT,
            )
        if len(self._names) >= _NAMES_KEPT:
            self._names.clear()
        self._names.add(destination)
