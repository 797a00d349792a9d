"""Publishing many messages without waiting for each acknowledgement."""

from collections import Counter, deque
from types import TracebackType
from typing import Self, Unpack

import trio

from ..._common.content import HeadersLike, Payload
from ..._common.errors import MoonlinkError, Outcome, restate
from ..._common.options import require_count
from ..._engine.handler import note_flush_raised, note_output
from ..._engine.parcel import Ticket
from ..._engine.reports import traceable
from ..._engine.tasks import WaitList
from .._core.requests import Request
from .api import PARTING_WAIT, Api
from .errors import JetStreamError, PublishFailed
from .mapping import Json
from .publishing import (
    PubAck,
    PublishOptions,
    pub_ack,
    publish_headers,
    read_answer,
    require_ttl_kept,
)


class PublishTicket(Ticket):
    """What became of one message given to a `Publisher`.

    It ends as ``CONFIRMED`` (stored), ``REJECTED`` or ``NOT_SENT`` (not stored), or else in
    doubt, with ``error.outcome_unknown`` set.
    """

    __slots__ = ("_answer",)
    _parcel: Request

    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._answer: Json | MoonlinkError | None = None

    @property
    def ack(self) -> PubAck | None:
        """The stream's acknowledgement, once the outcome is ``CONFIRMED``."""
        self._verdict()
        return pub_ack(self._answer) if isinstance(self._answer, dict) else None

    def _verdict(self) -> MoonlinkError | None:
        request = self._parcel
        if self._answer is None and request.done and request.written:
            self._answer = read_answer(request.subject, request)
        return None if isinstance(self._answer, dict) else self._answer

    def __repr__(self) -> str:
        return f"<PublishTicket {self._parcel.subject!r} {self.outcome.name}>"


class Publisher:
    """Publishes without waiting for each acknowledgement. Made by `JetStream.publisher`.

    Leaving its block normally is a `flush`. Leaving by an exception or a cancellation waits
    0.25 s, and then ends the open tickets as ``NOT_SENT`` or in doubt.
    """

    def __init__(self, api: Api, window: int) -> None:
        require_count("window", window)
        self._api = api
        self._reports = api.reports
        self._window = window
        self._open: deque[tuple[Request, PublishTicket]] = deque()
        self._admitting = 0  # calls that hold a place in the window and have no ticket yet
        self._admitted = WaitList()
        self._line = trio.Lock()  # Of those that wait for a place, only the first watches for one.
        self._failures: Counter[Outcome] = Counter()
        self._first_failure: MoonlinkError | None = None
        self._last_report: PublishFailed | None = None
        self._least_ttl: tuple[float, PublishTicket] | None = None  # By ttl, since the last flush.
        self._entered = False

    @property
    def pending(self) -> int:
        """How many messages await their acknowledgement."""
        return sum(not request.done for request, _ in list(self._open))

    @traceable
    async def publish(
        self,
        subject: str,
        data: Payload = b"",
        *,
        headers: HeadersLike | None = None,
        timeout: float = 5.0,
        **options: Unpack[PublishOptions],
    ) -> PublishTicket:
        """Send a message as `JetStream.publish` would, but return once it is admitted.

        This waits while the window is full; ``timeout`` starts after that. It never raises for
        an earlier message, and never sends one twice, which would change their order. If it
        raises or is cancelled, the message was not sent.
        """
        fields = publish_headers(headers, options)
        ttl = options.get("ttl")
        self._api.require_own_thread()
        if ttl is not None:
            await self._api.require_level(1, "a message's ttl")
        if len(self._open) + self._admitting >= self._window:
            async with self._line:
                while len(self._open) + self._admitting >= self._window:
                    await self._advance()
        if not self._entered:
            raise RuntimeError("a publisher works only inside its async with block")
        self._admitting += 1
        try:
            request = await self._api.internals.submit(subject, data, fields, timeout)
        finally:
            self._admitting -= 1
            if self._admitted:
                self._admitted.wake_all()
        ticket = PublishTicket(request)
        self._open.append((request, ticket))
        note_output(ticket, self)
        if ttl is not None and (self._least_ttl is None or ttl < self._least_ttl[0]):
            self._least_ttl = ttl, ticket
        return ticket

    async def flush(self) -> None:
        """Wait until every ticket given out so far is done.

        A failure raises `PublishFailed` in every `flush` under way, and then not again.
        Cancelling it changes nothing.
        """
        self._api.require_own_thread()
        known = self._last_report
        await trio.lowlevel.checkpoint()
        for _, ticket in reversed(list(self._open)):  # The last first, to be woken seldom.
            if not ticket.done:
                await ticket.wait()
        self._retire()
        if self._first_failure is not None:
            self._last_report = self._report(self._first_failure)
        if self._last_report is not None and self._last_report is not known:
            note_flush_raised(self)
            raise restate(self._last_report)
        if self._least_ttl is not None and self._least_ttl[1].done:
            (ttl, ticket), self._least_ttl = self._least_ttl, None
            if ticket.ack is not None:
                await require_ttl_kept(self._api, ticket.ack.stream, ttl)

    async def _advance(self) -> None:
        if not self._open:
            await self._admitted.wait()
        elif not (oldest := self._open[0][1]).done:
            await oldest.wait()
        self._retire()

    def _retire(self) -> None:
        """Forget the oldest finished tickets, keeping only a count of the failures."""
        while self._open and self._open[0][0].done:
            _, ticket = self._open.popleft()
            if (error := ticket.error) is not None:
                self._failures[ticket.outcome] += 1
                self._first_failure = self._first_failure or error

    def _report(self, first: MoonlinkError) -> PublishFailed:
        failures, self._failures, self._first_failure = self._failures, Counter(), None
        rejected, not_sent = failures[Outcome.REJECTED], failures[Outcome.NOT_SENT]
        in_doubt = failures.total() - rejected - not_sent
        error = PublishFailed(
            f"{rejected} rejected, {not_sent} not sent and {in_doubt} in doubt; first: {first}",
            outcome=Outcome.UNKNOWN if in_doubt else first.outcome,
        )
        if isinstance(first, JetStreamError):
            error.code, error.err_code = first.code, first.err_code
        error.rejected, error.not_sent, error.in_doubt = rejected, not_sent, in_doubt
        error.__cause__ = restate(first)
        return error

    async def __aenter__(self) -> Self:
        self._api.require_own_thread()
        await trio.lowlevel.checkpoint()
        self._entered = True
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._entered = False
        try:
            if kind is None:
                await self._settle()
                await self.flush()
        finally:
            with trio.move_on_after(PARTING_WAIT, shield=True):
                await self._settle()
            while self._open:
                self._open.pop()[0].abandon()

    async def _settle(self) -> None:
        while self._open or self._admitting:
            await self._advance()
