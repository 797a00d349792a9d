"""A JetStream consumer as a worker's source.

Settling never waits. Each verdict is sent untracked, so that no flush fails for it, and is kept
until the server has confirmed it. One task repeats those that a lost link cuts off, and another
tells the server that the running jobs are alive.
"""

import heapq
from collections import deque
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress

import trio

from ..._common.content import printable
from ..._common.errors import BudgetExceeded, Disconnected, MoonlinkError, restate
from ..._common.events import State
from ..._common.outcome import Outcome
from ..._engine.sidekick import sidekick
from ..._engine.tickets import Ticket
from ..._engine.waiting import WaitList
from ..._workers.jobs import DEAD_PREFIX, Jobs
from .._core.jobs import users_headers
from .._wire.encoder import answer_head
from .mapping import nanoseconds
from .message import JetStreamMsg, Settlement, ack_tokens, nak_body, term_body
from .publishing import store_fields
from .reader import MessageChannel, Reader

_BEATS_PER_ACK_WAIT = 3
_PAUSE = 0.05
_SETTLEMENTS: dict[bytes, Settlement] = {b"+ACK": "ack", b"-NAK": "nak", b"+TER": "term"}


class ConsumerJobs(Jobs[JetStreamMsg]):
    def __init__(self, messages: MessageChannel, feed: Reader) -> None:
        self._nc = feed.api.nc
        super().__init__(self._nc._connection, messages, feed)
        self.takes_back = feed.inbox.info.config.ack_policy != "none"
        self.max_attempts = feed.inbox.attempts if self.takes_back else None
        self._reader = messages
        self._source = feed.inbox
        self._sender = self._nc._sender
        self._running: dict[JetStreamMsg, None] = {}
        self._verdicts: deque[tuple[Ticket | None, bytes, bytes]] = deque()
        self._cut_short: list[JetStreamMsg] = []
        self._due: list[float] = []  # A heap, of the postponed jobs.
        self._changes = WaitList()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        async with (
            sidekick(self._keep_alive, "moonlink.keep-alive"),
            sidekick(self._see_verdicts_through, "moonlink.verdicts"),
        ):
            try:
                async with self._reader:
                    yield
            finally:
                # Only now, or this worker's own pull would take them again, at one attempt more.
                for message in self._cut_short:
                    self._settle(message, nak_body(None))
            with trio.move_on_after(self._source.ack_wait):  # After that they come again anyway.
                while self._verdicts:
                    await self._changes.wait()
            if self._verdicts:
                self.warn(
                    f"{len(self._verdicts)} finished job(s) were not settled, and may come again"
                )

    def origin(self, message: JetStreamMsg) -> str:
        return message.subject

    def begin(self, message: JetStreamMsg) -> int:
        if not self.takes_back:
            return 1
        self._running[message] = None
        with suppress(ValueError):  # A stray message on the inbox spoils only itself.
            return int(ack_tokens(message.ack_subject)[3])
        return 1

    def is_open(self, message: JetStreamMsg) -> bool:
        return not (self.takes_back and message.settlement is not None)

    async def finish(self, message: JetStreamMsg) -> None:
        self._settle(message, b"+ACK")

    def postpone(self, message: JetStreamMsg, delay: float) -> bool:
        if not self.takes_back:
            return False
        self._note_postponed(delay)
        if backoff := self._source.info.config.backoff:  # The server adds this to any delay.
            delay -= backoff[min(message.metadata.num_delivered, len(backoff)) - 1] - backoff[0]
        self._settle(message, b'-NAK {"delay":%d}' % nanoseconds(delay))
        return True

    def identity(self, message: JetStreamMsg) -> int:
        return message.metadata.stream_seq

    async def give_up(self, message: JetStreamMsg, reason: str) -> None:
        self._settle(message, term_body(reason))

    async def put_back(self, message: JetStreamMsg) -> None:
        is_last = message.metadata.num_delivered == self._source.attempts
        if is_last and self.is_open(message):
            self.warn(f"{message!r} was cut short on its last attempt, and will not come again")
        self._cut_short.append(message)

    async def store_dead_letter(
        self, message: JetStreamMsg, destination: str, notes: Iterable[tuple[str, str]]
    ) -> None:
        metadata = message.metadata
        place = {
            "Stream": metadata.stream,
            "Consumer": metadata.consumer,
            "Sequence": metadata.stream_seq,
        }
        headers = [
            *notes,
            *((DEAD_PREFIX + name, printable(str(value))) for name, value in place.items()),
            *users_headers(message.headers),
        ]
        api = self._source.api
        await store_fields(api, destination, message.data, headers, api.timeout, traced=True)

    def _note_postponed(self, delay: float) -> None:
        limit, now = self._source.info.config.max_ack_pending or -1, trio.current_time()
        if limit > 0:
            while self._due and self._due[0] <= now:
                heapq.heappop(self._due)
            heapq.heappush(self._due, now + delay)
            if len(self._due) == limit:
                self.warn(
                    f"{limit} job(s) wait for a retry, so the server delivers no new one until one "
                    f"is due: raise max_ack_pending of consumer {self._source.info.name!r}"
                )

    def _settle(self, message: JetStreamMsg, verdict: bytes) -> None:
        if not self.takes_back:
            return
        self._running.pop(message, None)
        if message.settlement is None:
            message.note_settled(_SETTLEMENTS[verdict[:4]])
            self._send(answer_head(message.ack_subject), verdict)

    def _send(self, head: bytes, verdict: bytes) -> None:
        try:
            ticket = self._sender.send_nowait(head, b"", verdict, False)
        except MoonlinkError:
            ticket = None
        self._verdicts.append((ticket, head, verdict))
        if self._changes:
            self._changes.wake_all()

    async def _see_verdicts_through(self) -> None:
        verdicts = self._verdicts
        while True:
            while not verdicts:
                self._changes.wake_all()
                await self._changes.wait()
            ticket, head, verdict = verdicts[0]
            try:
                if ticket is None or _is_to_be_repeated(ticket, verdict):
                    ticket = await self._send_when_possible(head, verdict)
                    verdicts.append((ticket, head, verdict))
                elif not ticket.done:
                    await ticket.wait()
                    continue
                elif ticket.error is not None:
                    raise restate(ticket.error)
            except MoonlinkError as error:
                self.warn(f"a job may not have been settled, and may come again: {error}")
            verdicts.popleft()

    async def _keep_alive(self) -> None:
        with suppress(MoonlinkError):  # Only a closed client raises, which the source tells of.
            while self.takes_back:
                # A lost link may have taken the last ones with it, so the next link gets more.
                with trio.move_on_after(self._source.ack_wait / _BEATS_PER_ACK_WAIT):
                    await self._nc.wait_state(State.RECONNECTING)
                await self._nc.wait_state(State.CONNECTED, State.DRAINING)
                # A push consumer's unread messages wait here, with their ack_wait running.
                for message in [*self._running, *self._source.unread]:
                    if message.settlement is None:
                        await self._send_when_possible(answer_head(message.ack_subject), b"+WPI")

    async def _send_when_possible(self, head: bytes, body: bytes) -> Ticket:
        """Wait for a link and for room, also for a user who has chosen not to."""
        while True:
            try:
                return await self._sender.send(head, b"", body, tracked=False)
            except (Disconnected, BudgetExceeded):
                if self._nc.state is State.CLOSED:
                    raise
            await trio.sleep(_PAUSE)


def _is_to_be_repeated(ticket: Ticket, verdict: bytes) -> bool:
    # A second NAK would hit the next delivery, which may be running. ack_wait stands in for it.
    is_safe = not verdict.startswith(b"-NAK") or ticket.outcome is Outcome.NOT_SENT
    return isinstance(ticket.error, Disconnected) and is_safe
