"""One link after another, under the supervisor task; and how a call gets one with room on it."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeAlias

import trio

from .._common.errors import (
    AuthenticationFailed,
    ClientClosed,
    ConnectFailed,
    Disconnected,
    LockedOut,
    MoonlinkError,
    Outcome,
    Timeout,
    restate,
)
from .._common.events import LinkLost, LinkRestored, State
from .._common.options import Reconnect, SendBudget, require_instance, require_seconds
from .._net.addresses import Address
from .._net.transport import Transport
from .dialer import Dialer, Handshake
from .drain import DrainTracker
from .lifecycle import STATES, Lifecycle, Move, Phase
from .link import BaseSession, Link, ProtocolT
from .outbox import Outbox
from .reports import Reports
from .tasks import Pacer, ThreadGuard
from .timers import Timers

Greeting: TypeAlias = Callable[[Transport, Address, Outbox, Timers], Awaitable[ProtocolT]]
"""A protocol's handshake on an open socket, which returns the protocol of the new link."""


@dataclass(slots=True)
class _ServerChange:
    """The user's wish for another server, which the supervisor carries out."""

    done: trio.Event = field(default_factory=trio.Event)
    failure: ConnectFailed | None = None


class Connection(Generic[ProtocolT]):
    link: Link[ProtocolT]
    """The latest link, which may be closed. There is one from the start of the block."""
    _handshake: Handshake[ProtocolT]

    def __init__(
        self,
        dialer: Dialer,
        session: BaseSession,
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
        self.session = session
        self.reconnect = reconnect
        self.thread_guard = ThreadGuard()
        self.pacer = Pacer(self.thread_guard)
        self.reports = Reports()
        self.lifecycle = Lifecycle(close_timeout)
        self.tracker = DrainTracker(self.lifecycle)
        self._budgets = budget, default_budget
        self._successor: Link[ProtocolT] | None = None
        self._server_change: _ServerChange | None = None
        self._until_server_change = trio.CancelScope()
        # Shielded, so that clean-up in a cancelled body can still send.
        self._supervisor = trio.CancelScope(shield=True)

    # Room that these methods find lasts until the caller's next checkpoint.

    def link_with_room(self, items: int, size: int) -> Link[ProtocolT] | None:
        """Return the link if these messages may be put on it at once."""
        link = self.link
        has_room = link.outbox.accepting and link.outbox.sends.admits(items, size)
        return link if has_room and not link.needs_proof() else None

    def require_room(self, items: int, size: int) -> Link[ProtocolT]:
        """Return the link, proved or not, or raise the reason why it has no room."""
        self.lifecycle.raise_if_ending()
        outbox = self.link.outbox
        outbox.sends.require_possible(items, size)
        if not outbox.has_room(items, size):
            raise outbox.sends.exceeded() if outbox.accepting else self._down()
        return self.link

    async def wait_for_room(
        self, items: int, size: int, deadline: float = math.inf, *, control: bool = False
    ) -> Link[ProtocolT]:
        """Return a link with room for these messages, or for this control frame."""
        with trio.move_on_at(deadline):
            while True:
                link = await self.wait_for_link()
                if await link.outbox.wait_for_room(items, size, control=control):
                    return link
        is_up = self.link.outbox.accepting
        reason = "before there was room to send" if is_up else f"while {self._down()}"
        raise Timeout(f"the timeout ran out {reason}", outcome=Outcome.NOT_SENT)

    async def wait_for_link(self) -> Link[ProtocolT]:
        """Return a link that accepts. This is a checkpoint only if it has to wait."""
        if self.link.outbox.accepting and self.link.needs_proof():
            await self.link.prove()  # Once only, or a loop that is always late would never send.
        while not self.link.outbox.accepting:
            self.lifecycle.raise_if_ending()
            self.reject_if_down()
            await self.lifecycle.wait_for(lambda phase: STATES[phase] is not State.RECONNECTING)
        return self.link

    def reject_if_down(self) -> None:
        """Raise in an outage, if the user would rather hear of one than wait."""
        rejects = self.reconnect is not None and self.reconnect.when_down == "reject"
        if rejects and self.lifecycle.phase is Phase.RECONNECTING:
            raise self._down()

    def _down(self) -> Disconnected:
        cause = self.link.cause or "the client is moving to another server"
        return Disconnected(f"there was no link: {cause}", outcome=Outcome.NOT_SENT)

    # The succession of links.

    async def connect(self, greet: Greeting[ProtocolT]) -> None:
        """Make the first link. `supervise` must follow, with no checkpoint between."""
        self.thread_guard.move_in()
        dialer, policy = self.dialer, self.reconnect
        await dialer.check_tls()
        self._handshake = partial(self._make_link, greet)
        if policy is not None and policy.initial:
            self._adopt(await dialer.keep_trying(self._handshake, policy, self.reports, lost=None))
        else:
            self._adopt(await dialer.try_each(self._handshake))

    async def change_server(self) -> None:
        """Return once a new link accepts. If this is cancelled, the move goes on."""
        self.lifecycle.raise_if_ending()
        if self.reconnect is None:
            raise RuntimeError("a client that was made with reconnect=None keeps its one link")
        old = self.link
        if self.lifecycle.phase is Phase.CONNECTED:
            server_change = self._server_change = self._server_change or _ServerChange()
            self._until_server_change.cancel()
            await server_change.done.wait()
            if server_change.failure is not None:
                raise restate(server_change.failure)
        if await self.wait_for_link() is old:
            raise ClientClosed("the client is draining, and stays with its server")

    @trio.lowlevel.enable_ki_protection
    async def supervise(self, running: trio.Event) -> None:
        """Run links until `stop`. This raises no `Exception`."""
        try:
            with self._crash_as_loss(), self._supervisor:
                # One nursery for all links, since in a move the next starts before the last ends.
                async with trio.open_nursery() as nursery:
                    running.set()
                    await self._run_link(nursery)
                    while (link := await self._next_link()) is not None:
                        self.reports.reconnects += 1
                        self.reports.announce(LinkRestored(str(link.address)))
                        self._adopt(link)
                        await self._run_link(nursery)
                    nursery.cancel_scope.cancel()
        finally:
            self.stop()
            if self._successor is not None:
                await self._successor.hang_up()
            self.lifecycle.make(Move.END_TASKS)

    @trio.lowlevel.enable_ki_protection
    def stop(self, loss: MoonlinkError | None = None) -> None:
        """End the link and all that depends on it: as the user asked, or else because of a loss."""
        lifecycle, move = self.lifecycle, Move.CLOSE if loss is None else Move.GIVE_UP
        if not lifecycle.allows(move):
            return
        lifecycle.make(move, loss)
        cause = lifecycle.cause
        assert cause is not None
        self._supervisor.cancel()
        self.link.close(cause)
        self.session.end_all(None if isinstance(cause, ClientClosed) else cause)
        self.tracker.note_progress()
        self.reports.close()

    async def _make_link(
        self, greet: Greeting[ProtocolT], transport: Transport, address: Address
    ) -> Link[ProtocolT]:
        timers = Timers()
        outbox = Outbox(str(address), *self._budgets, timers, self.thread_guard)
        protocol = await greet(transport, address, outbox, timers)
        return Link(address, transport, protocol, outbox, timers, self.reports, self._link_closed)

    def _adopt(self, link: Link[ProtocolT]) -> None:
        self.link, self._successor = link, None
        self.dialer.needs_tls |= link.is_secure
        self.lifecycle.make(Move.CONNECT)
        link.protocol.begin()

    def _link_closed(self, loss: LinkLost) -> None:
        if self.lifecycle.cause is not None:
            return
        with self._crash_as_loss():  # Calls must find the phase changed, whatever the log does.
            self.reports.announce(loss)
            if self.reconnect is not None and self.lifecycle.allows(Move.LOSE_LINK):
                self.lifecycle.make(Move.LOSE_LINK)
            else:
                self.stop(loss.cause)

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
            self.stop(cause)
            self.link.close(cause)

    async def _run_link(self, nursery: trio.Nursery) -> None:
        link = self.link
        link.start(nursery)
        try:
            with link.while_up:
                await self._find_successor(link)
                await self._move_from(link, nursery)
                self._end_server_change()
                await trio.sleep_forever()
        finally:
            self._end_server_change()
            await link.hang_up()

    async def _next_link(self) -> Link[ProtocolT] | None:
        successor = self._successor
        if successor and successor.cause and self.lifecycle.allows(Move.LOSE_SUCCESSOR):
            self.lifecycle.make(Move.LOSE_SUCCESSOR)
            self._successor = None
            await successor.hang_up()
        if self._successor is None and self.lifecycle.allows(Move.CONNECT):
            assert self.reconnect is not None
            try:
                self._successor = await self.dialer.keep_trying(
                    self._handshake, self.reconnect, self.reports, lost=self.link.address
                )
            except ConnectFailed as error:
                kind = LockedOut if isinstance(error, AuthenticationFailed) else Disconnected
                cause = kind(f"{self.link.cause}, and then {error}")
                cause.__cause__ = error
                self.reports.log("GaveUp", logging.WARNING, f"gave up reconnecting: {error}")
                self.stop(cause)
        return self._successor if self.lifecycle.allows(Move.CONNECT) else None

    async def _find_successor(self, link: Link[ProtocolT]) -> None:
        """Once the server or the user asks for it, dial the next link while this one works."""
        dialer, handshake = self.dialer, partial(self._greet_successor, link)
        while self._successor is None:
            if self._server_change is not None:
                try:
                    self._successor = await dialer.try_others_first(handshake, link.address)
                except ConnectFailed as error:
                    self._server_change.failure = error
                    self._end_server_change()
                continue
            with trio.CancelScope() as self._until_server_change:
                await link.protocol.wait_until_retiring()
                if self.reconnect is None:
                    return
                self._successor = await dialer.keep_looking(handshake, self.reconnect, link.address)

    async def _greet_successor(
        self, old: Link[ProtocolT], transport: Transport, address: Address
    ) -> Link[ProtocolT]:
        new = await self._handshake(transport, address)
        # One address may stand for several servers, as a load balancer's does.
        is_same = (
            str(address) == str(old.address) and new.protocol.server_id == old.protocol.server_id
        )
        if is_same and old.protocol.retiring.is_set():
            raise ConnectFailed("it is still the server that is shutting down")
        return new

    def _end_server_change(self) -> None:
        if self._server_change is not None:
            self._server_change.done.set()
            self._server_change = None

    async def _move_from(self, link: Link[ProtocolT], nursery: trio.Nursery) -> None:
        """Change over to the successor, behind a barrier."""
        if self._successor is None or not self.lifecycle.allows(Move.CHANGE_SERVER):
            return
        self.lifecycle.make(Move.CHANGE_SERVER)
        link.outbox.stop_accepting()
        self._successor.start(nursery)
        with trio.move_on_after(self.lifecycle.close_timeout), suppress(MoonlinkError):
            await link.protocol.round_trip()
            await link.protocol.hand_over(self._successor.protocol)
            await link.protocol.wait_for_replies()
        why = "which is shutting down" if link.protocol.retiring.is_set() else "as asked"
        link.close(Disconnected(f"moved away from {link.address}, {why}"))
