"""A client's life: one link after another, under a supervisor, inside the caller's block.

The state has its only home here, and moves like this::

    CONNECTED <-> RECONNECTING
    CONNECTED  -> DRAINING
    any        -> CLOSED
"""

import logging
import math
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Generic

import trio
from trio_util import AsyncValue

from .._common.errors import (
    AuthenticationFailed,
    ClientClosed,
    ConnectFailed,
    Disconnected,
    MoonlinkError,
    restate,
)
from .._common.events import LinkLost, LinkRestored, State
from .._common.options import Reconnect, SendBudget, require_instance, require_seconds
from .admission import Admission
from .dialer import Dialer, LinkT, LockedOut
from .link import Link
from .parcel import GRACE, Parcel
from .reports import Losses, Reports, logger


class Connection(Generic[LinkT]):
    link: LinkT
    """The latest link, which may be closed. There is one from the start of the block."""

    def __init__(
        self,
        dialer: Dialer[LinkT],
        *,
        reconnect: Reconnect | None,
        budget: SendBudget,
        default_budget: SendBudget,
        close_timeout: float,
    ) -> None:
        require_instance("reconnect", reconnect, Reconnect, optional=True)
        require_instance("budget", budget, SendBudget)
        require_seconds("close_timeout", close_timeout)
        self.dialer = dialer
        self.reconnect = reconnect
        self.budget = budget._or(default_budget)
        self.close_timeout = close_timeout
        self.reports = Reports()
        self.admission = Admission(self)
        self.state = AsyncValue(State.RECONNECTING)
        self.refusal: MoonlinkError | None = None
        """What every new call raises, once the client has begun to close or is lost for good."""
        self.moving = False
        """Whether the lack of a link is the brief and deliberate one of a change of server."""
        self.on_closed: Callable[[MoonlinkError | None], None] = lambda error: None
        """Ends the subscriptions, with the error or cleanly. The protocol sets it."""
        self.presumes_earlier_messages: Callable[[Parcel], bool] = lambda parcel: False
        """Picks the control frames that must not go out once a message ahead is discarded."""
        self._quiet_exit = False
        self._closed_by = math.inf
        self._successor: LinkT | None = None
        self._body = trio.CancelScope()
        # Shielded, so that clean-up in a cancelled body can still send.
        self._supervisor = trio.CancelScope(shield=True)
        self._started = trio.Event()
        self._stopped = trio.Event()

    @asynccontextmanager
    async def open(self) -> AsyncIterator[None]:
        """Connect, run the caller's block once, and leave nothing behind."""
        if self.reconnect is not None and self.reconnect.initial:
            link = await self.dialer.keep_trying(self.reconnect, self.reports, lost=None)
        else:
            link = await self.dialer.try_each(self.dialer.addresses, retrying=False)
        self._adopt(link)
        # Raised outside the nursery, which would wrap it in a group.
        failure: BaseException | None = None
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self._supervise, name="moonlink.supervisor")
            try:
                try:
                    with self._body:
                        await self._started.wait()
                        yield
                    await self._leave_normally()
                except BaseException as error:
                    failure = error
                    await self._leave_hastily()
            finally:
                self._finish()
        try:
            if failure is not None:
                raise failure
        finally:
            del failure  # Or the error and its traceback would form a cycle.

    async def flush(self) -> None:
        failures = self.reports.failures
        try:
            await trio.lowlevel.checkpoint_if_cancelled()
            # Bad news need not wait for the next link.
            if self.link.cause is None or failures.as_error() is None:
                await (await self.admission.wait_for_link()).round_trip()
        except MoonlinkError:
            self.reports.raise_once(failures)
            raise
        self.reports.raise_once(failures)

    async def aclose(self) -> None:
        self._quiet_exit = True
        self._body.deadline = math.inf  # With a quiet exit, nothing would explain a cancellation.
        try:
            if self._begin_closing():
                self._discard_queued_messages()
                # Closing with input unread would reset the socket, and lose what was written.
                patience = GRACE if self.link.writing else math.inf
                with trio.move_on_after(min(patience, self.close_timeout)), suppress(MoonlinkError):
                    await self.link.round_trip()
                    await self.link.goodbye()
        finally:
            self._finish()
        await self._stopped.wait()

    def begin_draining(self) -> None:
        self.state.value = State.DRAINING

    async def finish_draining(self) -> None:
        """Close as the end of the block would, and then have nothing more to say."""
        if isinstance(self.refusal, ClientClosed):  # Another task has got there first.
            await self._stopped.wait()
            return
        try:
            await self._leave_normally()
        except trio.Cancelled:
            await self._leave_hastily()
            raise
        finally:
            self._quiet_exit = not isinstance(self.refusal, Disconnected)
            self._finish()
        await self._stopped.wait()

    def link_closed(self, link: Link, cause: MoonlinkError, losses: Losses) -> None:
        if self.refusal is not None:
            return
        event = LinkLost(str(link.address), cause, losses.not_sent, losses.in_doubt)
        with self._crash_as_loss():  # Calls must find the state changed, whatever the log does.
            self.reports.announce(event)
            if self.reconnect is None or self.state.value is State.DRAINING:
                self._lose_for_good(cause)
            else:
                self.state.value = State.RECONNECTING

    @contextmanager
    def _crash_as_loss(self) -> Iterator[None]:
        """Make an error that nothing expects, such as a log handler's, end the link for good.

        Left to the nursery it would cancel the body, displace its exception, and come in a group.
        """
        try:
            yield
        except Exception as error:
            while isinstance(error, ExceptionGroup) and len(error.exceptions) == 1:
                error = error.exceptions[0]
            cause = Disconnected(f"a background task failed: {type(error).__name__}: {error}")
            cause.__cause__ = error
            if self.refusal is None:
                self._lose_for_good(cause)
            self.link.close(cause)

    async def _leave_normally(self) -> None:
        if isinstance(self.refusal, ClientClosed) and self.state.value is not State.CLOSED:
            # Another task is taking leave, which keeps to close_timeout and reports for itself.
            await self._stopped.wait()
            return
        if self._quiet_exit:
            return
        failures = self.reports.failures
        trouble: MoonlinkError | None = (
            self.refusal if isinstance(self.refusal, Disconnected) else None
        )
        if self._begin_closing():
            with trio.move_on_after(self.close_timeout) as patience:
                try:
                    await self.link.round_trip()
                except MoonlinkError as error:
                    # To a client that reconnects, a link lost with nothing on it is no failure.
                    if self.reconnect is None or not isinstance(error, Disconnected):
                        trouble = error
                else:
                    with suppress(MoonlinkError):
                        await self.link.goodbye()
            if patience.cancelled_caught:
                silence = f"no answer within close_timeout={self.close_timeout}"
                self.link.close(Disconnected(f"{self.link.address} gave {silence}"))
        self._finish()
        if isinstance(trouble, LockedOut):
            raise restate(trouble) from failures.as_error()
        self.reports.raise_once(failures)
        if trouble is not None:
            raise restate(trouble)

    async def _leave_hastily(self) -> None:
        self._begin_closing()
        # Also if closing had begun: it may be a normal exit that has just been cancelled.
        if self.link.cause is None:
            deadline = min(trio.current_time() + GRACE, self._closed_by)
            with trio.move_on_at(deadline, shield=True), suppress(MoonlinkError):
                await self.link.round_trip()
                await self.link.goodbye()
        self._finish()
        if (abandoned := self.reports.failures.as_error()) is not None:
            logger.warning("abandoned on leaving the block: %s", abandoned)

    def _begin_closing(self) -> bool:
        """Refuse new calls, and say whether there is a link to take leave of."""
        if self.refusal is not None:
            return False
        self.refusal = ClientClosed("the client is closed")
        self._closed_by = trio.current_time() + self.close_timeout
        self.link.outbox.stop_accepting()
        return self.link.cause is None

    def _discard_queued_messages(self) -> None:
        assert self.refusal is not None
        losses, has_discarded = Losses(), False
        for parcel in self.link.outbox.queued():
            if parcel.is_message or (has_discarded and self.presumes_earlier_messages(parcel)):
                has_discarded = True
                self.link.cut_off(parcel, self.refusal, losses if parcel.fails_flush else Losses())
        self.reports.lost(losses, self.refusal)

    def _lose_for_good(self, cause: MoonlinkError) -> None:
        self.refusal = cause
        self._body.deadline = trio.current_time() + self.close_timeout
        self._finish()

    @trio.lowlevel.enable_ki_protection
    def _finish(self) -> None:
        self._begin_closing()
        assert self.refusal is not None
        if self.state.value is not State.CLOSED:
            self.state.value = State.CLOSED
            self.link.close(self.refusal)
            self.on_closed(None if isinstance(self.refusal, ClientClosed) else self.refusal)
            self._supervisor.cancel()
            self.reports.close()

    def _adopt(self, link: LinkT) -> None:
        self.link = link
        self.moving = False
        self.state.value = State.CONNECTED
        link.begin()

    @trio.lowlevel.enable_ki_protection
    async def _supervise(self) -> None:
        try:
            with self._crash_as_loss(), self._supervisor:
                while True:
                    await self._run_link()
                    if self.refusal is not None or not await self._find_successor():
                        return
                    assert self._successor is not None
                    link, self._successor = self._successor, None
                    self.reports.reconnects += 1
                    self.reports.announce(LinkRestored(str(link.address)))
                    self._adopt(link)
        finally:
            if self._successor is not None:
                await self._successor.transport.aclose()
            self._stopped.set()

    async def _run_link(self) -> None:
        link = self.link
        try:
            async with trio.open_nursery() as nursery:
                link.start(nursery)
                self._started.set()
                await link.retiring.wait()
                await self._move_from(link)
        finally:
            await link.transport.aclose()

    async def _find_successor(self) -> bool:
        assert self.reconnect is not None
        try:
            self._successor = self._successor or await self.dialer.keep_trying(
                self.reconnect, self.reports, lost=self.link.address
            )
        except ConnectFailed as error:
            kind = LockedOut if isinstance(error, AuthenticationFailed) else Disconnected
            cause = kind(f"{self.link.cause}, and then {error}")
            cause.__cause__ = error
            self.reports.log("GaveUp", logging.WARNING, f"gave up reconnecting: {error}")
            if self.refusal is None:
                self._lose_for_good(cause)
        return self.refusal is None

    async def _move_from(self, link: LinkT) -> None:
        """Dial another server while this one still works, then change over behind a barrier."""
        while self.reconnect is not None and self._successor is None:
            await trio.sleep(self.reconnect.min_delay)  # The next server may be leaving too.
            others = [other for other in self.dialer.addresses if str(other) != str(link.address)]
            if others:
                with suppress(ConnectFailed):
                    self._successor = await self.dialer.try_each(others, retrying=True)
                    break
            await trio.sleep(self.reconnect.max_delay)
        if self._successor is None or self.refusal or self.state.value is not State.CONNECTED:
            return
        self.moving = True
        self.state.value = State.RECONNECTING
        link.outbox.stop_accepting()
        with trio.move_on_after(self.close_timeout), suppress(MoonlinkError):
            await link.quiesce()
        link.close(Disconnected(f"moved away from {link.address}, which is shutting down"))
