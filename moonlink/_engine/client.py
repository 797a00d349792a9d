"""The part of the public client that is the same for both protocols."""

from collections.abc import AsyncIterator
from typing import Generic

import trio

from .._common.blocks import async_block
from .._common.errors import MoonlinkError, told
from .._common.events import Event, State, Statistics
from .._common.options import require_instance
from .block import close_after_drain, close_now
from .connection import Connection
from .handler import note_raised
from .home import Home
from .lifecycle import STATES, Move
from .protocol import ProtocolT


class _Events(trio.abc.ReceiveChannel[Event]):
    """A memory channel that refuses other threads, as the client does."""

    def __init__(self, channel: trio.MemoryReceiveChannel[Event], home: Home) -> None:
        self._channel = channel
        self._home = home

    async def receive(self) -> Event:
        self._home.require()
        return await self._channel.receive()

    async def aclose(self) -> None:
        self._home.require()
        await self._channel.aclose()

    def receive_nowait(self) -> Event:
        self._home.require()
        return self._channel.receive_nowait()


class BaseClient(Generic[ProtocolT]):
    """What the NATS and STOMP clients have in common."""

    def __init__(self, connection: Connection[ProtocolT]) -> None:
        self._connection = connection
        self._lifecycle = connection.lifecycle
        self._home = connection.home
        self._pacer = connection.pacer
        self._tracker = connection.tracker

    @property
    def state(self) -> State:
        """Where the client is in its life."""
        return self._lifecycle.state

    @property
    def servers(self) -> list[str]:
        """The known servers as ``host:port``: the configured ones, then the discovered ones."""
        return list(dict.fromkeys(map(str, self._connection.dialer.addresses)))

    async def wait_state(self, state: State, /, *others: State) -> State:
        """Wait until the client is in one of these states, and return which.

        If it closes first, this raises what any call would. Cancelling it changes nothing.
        """
        wanted = (state, *others)
        for candidate in wanted:
            require_instance("state", candidate, State)
        self._home.require()
        phase = await self._lifecycle.wait_for(lambda now: STATES[now] in (*wanted, State.CLOSED))
        if STATES[phase] not in wanted:
            self._lifecycle.raise_if_ending()
        return STATES[phase]

    def statistics(self) -> Statistics:
        """Return the client's counters as they are now."""
        link, reports = self._connection.link, self._connection.reports
        pending_sends, pending_send_bytes = link.outbox.sends.in_use()
        return Statistics(
            server=str(link.address) if link.cause is None else None,
            messages_sent=reports.messages_sent,
            messages_received=reports.messages_received,
            bytes_sent=reports.bytes_sent,
            bytes_received=reports.bytes_received,
            pending_sends=pending_sends,
            pending_send_bytes=pending_send_bytes,
            pending_requests=len(link.protocol.requests),
            subscriptions=self._connection.session.count_subscriptions(),
            messages_dropped=reports.messages_dropped,
            events_dropped=reports.events_dropped,
            reconnects=reports.reconnects,
        )

    @async_block
    async def events(self) -> AsyncIterator[trio.abc.ReceiveChannel[Event]]:
        """Receive the client's events from now until it closes or the block ends.

        Each caller gets its own copy, which keeps the latest 256 unread events. A cancelled
        receive takes nothing.
        """
        self._home.require()
        with self._connection.reports.listen() as events:
            await trio.lowlevel.checkpoint()
            yield _Events(events, self._home)

    async def rtt(self) -> float:
        """Time a round trip to the broker, behind whatever is queued, in seconds.

        Cancelling it leaves nothing behind.
        """
        self._home.require()
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await self._connection.wait_for_link()
        started = trio.current_time()
        try:
            await link.protocol.round_trip()
        except MoonlinkError as error:
            told(error)
            raise
        return trio.current_time() - started

    async def flush(self) -> None:
        """Wait until the broker has read everything sent so far.

        If a lost link has cut messages off this raises `Unconfirmed`, and if the broker has
        refused one it raises that refusal. A failure is raised by every flush under way and then
        not again, so tasks that share a client and need their own answer use tickets.

        In an outage it waits for the next link, unless ``when_down="reject"``. A NATS request's
        failure is raised by its own call or ticket, and never here.

        Cancelling it withdraws no message, and keeps any failure for the next flush.
        """
        self._home.require()
        connection, reports = self._connection, self._connection.reports
        failures = reports.failures
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            # Bad news need not wait for the next link.
            if connection.link.cause is None or failures.as_error(is_flush=True) is None:
                await (await connection.wait_for_link()).protocol.round_trip()
        except MoonlinkError:
            note_raised()
            reports.raise_once(failures, is_flush=True)
            raise
        if failures.as_error(is_flush=True) is not None:
            note_raised()
            reports.raise_once(failures, is_flush=True)

    async def drain(self) -> None:
        """Stop taking on messages, finish the work under way, then flush and close.

        It waits for workers, services and ``async for`` loops, however long they take. Messages
        that are unread or unanswered, and tasks that read with ``receive``, get ``close_timeout``.
        Work that is under way may make any call, but other tasks' new subscriptions are refused.
        A lost link raises `Disconnected`.

        A handler may call this too. If only the caller could read a backlog, that is a
        `RuntimeError`.

        If it is cancelled the subscriptions still end, and the client stays ``DRAINING`` until
        this is called again or the block is left. In the final flush, it closes within 0.25 s.
        """
        self._home.require()
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await self._connection.wait_for_link()
        self._lifecycle.make(Move.DRAIN)
        await self._tracker.drain_all()
        await link.protocol.wait_for_replies()
        await close_after_drain(self._connection)

    async def aclose(self) -> None:
        """Close now, ending queued messages as ``NOT_SENT``. This raises no error of its own.

        It takes leave of the broker first, within ``close_timeout``, so that what has been
        written is not lost. If it is cancelled the client is closed all the same, without that.
        """
        self._home.require()
        await close_now(self._connection)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.state.name} {self._connection.link.address}>"
