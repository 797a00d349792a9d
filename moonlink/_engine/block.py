"""The user's ``async with`` block, and every way of taking leave of the broker."""

import math
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, TypeVar

import trio

from .._common.blocks import async_block
from .._common.errors import ClientClosed, Disconnected, LockedOut, MoonlinkError, restate
from .connection import Connection, Greeting
from .lifecycle import Move, Phase
from .parcel import GRACE
from .reports import logger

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
        with trio.move_on_at(lifecycle.ends_by) as patience:
            try:
                await link.protocol.round_trip()
            except MoonlinkError as error:
                # To a client that reconnects, a link lost with nothing on it is no failure.
                if connection.reconnect is None or not isinstance(error, Disconnected):
                    trouble = error
            else:
                with suppress(MoonlinkError):
                    await link.protocol.goodbye()
        if patience.cancelled_caught:
            silence = f"no answer within close_timeout={lifecycle.close_timeout}"
            link.close(
                Disconnected(f"{link.address} gave {silence}{link.protocol.explain_silence()}")
            )
    connection.stop()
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


async def _try_goodbye(connection: Connection[Any], patience: float) -> None:
    protocol = connection.link.protocol
    with trio.move_on_after(patience), suppress(MoonlinkError):
        await protocol.round_trip()
        await protocol.goodbye()


async def _wait_until_stopped(connection: Connection[Any]) -> None:
    await connection.lifecycle.wait_for(lambda phase: phase is Phase.STOPPED)
