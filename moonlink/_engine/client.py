"""The part of the public client that both protocols share, and the block that it lives in."""

import math
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import trio

from .._common.blocks import async_block
from .._common.errors import ClientClosed, Disconnected, LockedOut, MoonlinkError, restate, told
from .._common.events import Event, State, Statistics
from .._common.options import require_instance
from .connection import Connection, Greeting
from .handler import note_flush_raised
from .lifecycle import STATES, Move, Phase
from .link import ProtocolT
from .parcel import GRACE
from .reports import logger
from .tasks import ThreadGuard

# The user's ``async with`` block, and every way of taking leave of the broker.


_ClientT = TypeVar("_ClientT")


@async_block
async def open_block(
    connection: Connection[Any], greet: Greeting[Any], client: _ClientT
) -> AsyncIterator[_ClientT]:
    """Connect, run the caller's block once, and leave nothing behind."""
    await connection.connect(greet)
    running = trio.Event()
    # Raised outside the nursery, which would wrap it in a group.
    failure: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            nursery.start_soon(connection.supervise, running, name="moonlink.supervisor")
            try:
                with connection.lifecycle.body:
                    await running.wait()
                    yield client
                await _leave_normally(connection)
            except BaseException as error:
                failure = error
                await _leave_hastily(connection)
            finally:
                connection.stop()
    except BaseExceptionGroup as group:
        failure = _interruption(group, failure)
    try:
        if failure is not None:
            raise failure
    finally:
        del failure  # Or the error and its traceback would form a cycle.


def _interruption(group: BaseException, earlier: BaseException | None) -> BaseException:
    """Unwrap what struck while the block was being left. Only a signal's handler can do that."""
    while isinstance(group, BaseExceptionGroup):
        group = (
            next((e for e in group.exceptions if not isinstance(e, trio.Cancelled)), None)
            or group.exceptions[0]
        )
    if isinstance(group, trio.Cancelled) and earlier is not None:
        return earlier
    group.__context__ = group.__context__ or earlier
    return group


async def close_now(connection: Connection[Any]) -> None:
    """Discard the queued messages, take leave, and have nothing more to say."""
    lifecycle, link = connection.lifecycle, connection.link
    lifecycle.mark_reported()
    try:
        if _begin_leaving(connection):
            assert lifecycle.cause is not None
            connection.reports.lost(link.outbox.discard_messages(lifecycle.cause), lifecycle.cause)
            # Closing with input unread would reset the socket, and lose what was written.
            with trio.move_on_at(lifecycle.ends_by):
                await _try_goodbye(connection, GRACE if link.is_writing else math.inf)
    finally:
        connection.stop()
    await _wait_until_stopped(connection)


async def close_after_drain(connection: Connection[Any]) -> None:
    """Close as the end of the block would, and then have nothing more to say."""
    lifecycle = connection.lifecycle
    if not isinstance(lifecycle.cause, ClientClosed):  # Or another task has got there first.
        try:
            await _leave_normally(connection)
        except trio.Cancelled:
            await _leave_hastily(connection)
            raise
        finally:
            connection.stop()
            if isinstance(lifecycle.cause, ClientClosed):
                lifecycle.mark_reported()
    await _wait_until_stopped(connection)


async def _leave_normally(connection: Connection[Any]) -> None:
    lifecycle, link = connection.lifecycle, connection.link
    if lifecycle.phase in (Phase.LEAVING, Phase.DRAINED):
        # Another task is taking leave, which keeps to close_timeout and reports for itself.
        await _wait_until_stopped(connection)
        return
    if lifecycle.reported:
        return
    failures = connection.reports.failures
    trouble = None if isinstance(lifecycle.cause, ClientClosed) else lifecycle.cause
    if _begin_leaving(connection):
        with trio.move_on_at(lifecycle.ends_by) as time_limit:
            try:
                await link.protocol.round_trip()
            except MoonlinkError as error:
                # To a client that reconnects, a link lost with nothing on it is no failure.
                if connection.reconnect is None or not isinstance(error, Disconnected):
                    trouble = error
            else:
                with suppress(MoonlinkError):
                    await link.protocol.goodbye()
        if time_limit.cancelled_caught:
            silence = f"no answer within close_timeout={lifecycle.close_timeout}"
            link.close(
                Disconnected(f"{link.address} gave {silence}{link.protocol.explain_silence()}")
            )
    connection.stop()
    if trouble is not None or failures.as_error() is not None:
        note_flush_raised(connection.reports)
    if isinstance(trouble, LockedOut):
        raise restate(trouble) from failures.as_error()
    connection.reports.raise_once(failures)
    if trouble is not None:
        raise restate(trouble)


async def _leave_hastily(connection: Connection[Any]) -> None:
    _begin_leaving(connection)
    # Also if leaving had begun: it may be a normal exit that has just been cancelled.
    if connection.link.cause is None:
        with trio.move_on_at(connection.lifecycle.ends_by, shield=True):
            await _try_goodbye(connection, GRACE)
    connection.stop()
    if (abandoned := connection.reports.failures.as_error()) is not None:
        logger.warning("abandoned on leaving the block: %s", abandoned)


def _begin_leaving(connection: Connection[Any]) -> bool:
    """Refuse new calls, if there is a link to take leave of and nobody else has begun to."""
    if connection.link.cause is not None or not connection.lifecycle.allows(Move.LEAVE):
        return False
    connection.lifecycle.make(Move.LEAVE)
    connection.link.outbox.stop_accepting()
    return True


async def _try_goodbye(connection: Connection[Any], time_limit: float) -> None:
    protocol = connection.link.protocol
    with trio.move_on_after(time_limit), suppress(MoonlinkError):
        await protocol.round_trip()
        await protocol.goodbye()


async def _wait_until_stopped(connection: Connection[Any]) -> None:
    await connection.lifecycle.wait_for(lambda phase: phase is Phase.STOPPED)


# The client itself.


class _Events(trio.abc.ReceiveChannel[Event]):
    """A memory channel that refuses other threads, as the client does."""

    def __init__(
        self, channel: trio.MemoryReceiveChannel[Event], thread_guard: ThreadGuard
    ) -> None:
        self._channel = channel
        self._thread_guard = thread_guard

    async def receive(self) -> Event:
        self._thread_guard.require()
        return await self._channel.receive()

    async def aclose(self) -> None:
        self._thread_guard.require()
        await self._channel.aclose()

    def receive_nowait(self) -> Event:
        self._thread_guard.require()
        return self._channel.receive_nowait()


class BaseClient(Generic[ProtocolT]):
    """What the NATS and STOMP clients have in common."""

    def __init__(self, connection: Connection[ProtocolT]) -> None:
        self._connection = connection
        self._lifecycle = connection.lifecycle
        self._thread_guard = connection.thread_guard
        self._pacer = connection.pacer
        self._tracker = connection.tracker
        self._reports = connection.reports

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
        self._thread_guard.require()
        phase = await self._lifecycle.wait_for(lambda now: STATES[now] in (*wanted, State.CLOSED))
        if STATES[phase] not in wanted:
            self._lifecycle.raise_if_ending()
        return STATES[phase]

    def statistics(self) -> Statistics:
        """Return the client's counters as they are now."""
        link, reports = self._connection.link, self._reports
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
        self._thread_guard.require()
        with self._reports.listen() as events:
            await trio.lowlevel.checkpoint()
            yield _Events(events, self._thread_guard)

    async def rtt(self) -> float:
        """Time a round trip to the broker, behind whatever is queued, in seconds.

        Cancelling it leaves nothing behind.
        """
        self._thread_guard.require()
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
        self._thread_guard.require()
        connection, reports = self._connection, self._reports
        failures = reports.failures
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            # Bad news need not wait for the next link.
            if connection.link.cause is None or failures.as_error(is_flush=True) is None:
                await (await connection.wait_for_link()).protocol.round_trip()
        except MoonlinkError:
            note_flush_raised(reports)
            reports.raise_once(failures, is_flush=True)
            raise
        if failures.as_error(is_flush=True) is not None:
            note_flush_raised(reports)
            reports.raise_once(failures, is_flush=True)

    async def drain(self) -> None:
        """Stop taking on messages, finish the work under way, then flush and close.

        It waits for workers, services and ``async for`` loops, however long they take. Messages
        that are unread or unanswered, and tasks that read with ``receive``, get ``close_timeout``.
        Work that is under way may make any call, but other tasks' new subscriptions are refused.
        In an outage it first waits for a link. A link that is lost later raises `Disconnected`.

        A handler may call this too. If only the caller could read a backlog, that is a
        `RuntimeError`.

        If it is cancelled the subscriptions still end, and the client stays ``DRAINING`` until
        this is called again or the block is left. In the final flush, it closes within 0.25 s.
        """
        self._thread_guard.require()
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
        self._thread_guard.require()
        await close_now(self._connection)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.state.name} {self._connection.link.address}>"


def connection_of(client: BaseClient[Any]) -> Connection[Any]:
    return client._connection  # noqa: SLF001
