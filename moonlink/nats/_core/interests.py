"""Subscriptions as the server knows them: installed, restored, drained and withdrawn."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import trio

from ..._common.errors import ClientClosed, MoonlinkError, SubscriptionClosed
from ..._engine.mailbox import Mailbox
from ..._engine.parcel import QUEUED, WITHDRAWN
from .._wire.encoder import encode_unsub
from .message import Msg
from .windows import Barrier

if TYPE_CHECKING:
    from .protocol import NatsLink


class Interest:
    """One subscription id, from its SUB until its consumer has seen the end."""

    __slots__ = (
        "_frame",
        "_installation",
        "_interests",
        "_link",
        "_remaining",
        "_survives",
        "_wanted",
        "draining",
        "mailbox",
        "refusal",
        "screen",
        "sid",
    )

    def __init__(
        self,
        interests: Interests,
        sid: int,
        frame: bytes,
        mailbox: Mailbox[Msg],
        *,
        max_messages: int | None,
        resubscribe: bool,
    ) -> None:
        self.sid = str(sid)
        self.mailbox = mailbox
        self.refusal: MoonlinkError | None = None
        self.draining: Barrier | None = None
        self.screen: Callable[[Msg], bool] | None = None
        """If set, it sees each message first, and keeps those that it returns true for."""
        self._interests = interests
        self._frame = frame
        self._remaining = max_messages
        self._wanted = resubscribe
        self._survives = False  # Whether the next link gets it too. Not while half installed.
        self._link: NatsLink | None = None
        self._installation: Barrier | None = None

    @property
    def frames(self) -> bytes:
        if self._remaining is None:
            return self._frame
        return self._frame + encode_unsub(int(self.sid), max_messages=self._remaining)

    def install(self, link: NatsLink, *, charge: bool) -> Barrier:
        self._link = link
        self._interests.live[self.sid] = self
        self._interests.unfinished.add(self)
        self.mailbox.on_end_seen = self._finish
        is_plain = self._remaining is None and self.screen is None
        link.add_route(self.sid, self.mailbox.put if is_plain else self._deliver, self._refused)
        self._installation = barrier = Barrier(self.frames, sid=self.sid, then=self._installed)
        link.outbox.put(barrier, charge=charge)
        return barrier

    def deliver_when_full(self, message: Msg) -> Iterator[Mailbox[Msg]]:
        yield from self.mailbox.put_when_full(message)
        if self.mailbox.ending is not None:
            self.end()
        else:
            self._count()

    def end(self, error: MoonlinkError | None = None, *, tell_server: bool = True) -> None:
        """Accept no more messages. Those already accepted stay."""
        self.mailbox.end(error)
        self._interests.live.pop(self.sid, None)
        if self.draining is not None:
            self._interests.progress.unpark_all()
        link, self._link = self._link, None
        if link is None:
            return
        if self._installation is not None and self._installation.stage == QUEUED:
            self._installation.abandon()
        never_sent = self._installation is not None and self._installation.stage == WITHDRAWN
        link.remove_route(self.sid, tell_server=tell_server and not (never_sent or self.draining))

    def leave(self) -> None:
        """End it, for a consumer that wants nothing more."""
        self.end()
        self.mailbox.discard()
        self.mailbox.consumers.clear()
        self.mailbox.on_end_seen = None
        self._finish()

    def only_awaits(self, task: trio.lowlevel.Task) -> bool:
        """Whether it has ended, and this task is its one consumer, which cannot wait for itself."""
        return self.mailbox.ending is not None and set(self.mailbox.consumers) == {task}

    def link_lost(self, cause: MoonlinkError) -> None:
        self._link = None
        if self._survives and self.draining is None:
            self.mailbox.gap = True
        else:
            self.end(None if isinstance(cause, ClientClosed) else cause)

    def _installed(self, barrier: Barrier) -> None:
        if barrier.error is None:
            self._installation = None
            self._survives = self._wanted

    def _deliver(self, message: Msg) -> bool:
        if self.screen is not None and self.screen(message):
            return True
        if not self.mailbox.put(message):
            return False
        self._count()
        return True

    def _count(self) -> None:
        if self._remaining is not None:
            self._remaining -= 1
            if not self._remaining:
                # The server is told all the same, since it does not count a 503.
                self.end()

    def _refused(self, error: MoonlinkError) -> None:
        self.refusal = error
        self.end(error, tell_server=False)

    def _finish(self) -> None:
        self._interests.unfinished.discard(self)
        self._interests.progress.unpark_all()


class Interests:
    """All of a client's subscriptions. They alone are carried from one link to the next."""

    def __init__(self) -> None:
        self.live: dict[str, Interest] = {}
        """Those that still accept messages."""
        self.unfinished: set[Interest] = set()
        """Those whose consumer has neither seen the end nor left its block."""
        self.progress = trio.lowlevel.ParkingLot()
        """Where drains wait for consumers to finish."""
        self._closed = False

    def restore(self, link: NatsLink) -> None:
        for interest in self.live.values():
            interest.install(link, charge=False)

    def detach(self, cause: MoonlinkError) -> None:
        for interest in list(self.live.values()):
            interest.link_lost(cause)

    def end_all(self, error: MoonlinkError | None) -> None:
        for interest in list(self.live.values()):
            interest.end(error)
        self._closed = True
        self.progress.unpark_all()

    def drain(self, link: NatsLink, interests: Iterable[Interest]) -> None:
        """Unsubscribe in one batch, and accept what is in flight until the server's PONG."""
        batch = [each for each in interests if each.sid in self.live and each.draining is None]

        def finish(barrier: Barrier) -> None:
            if barrier.error is None:  # Otherwise the link is closing, which ends them.
                for interest in batch:
                    interest.end()

        barrier = Barrier(b"".join(encode_unsub(int(each.sid)) for each in batch), then=finish)
        for interest in batch:
            interest.draining = barrier
        if link.cause is not None:
            finish(barrier)  # With no link, nothing is in flight.
        elif batch:
            link.outbox.put(barrier, charge=False)

    async def wait_for_stragglers(self, interests: Iterable[Interest], patience: float) -> None:
        """Let the other tasks that share a subscription finish the messages that they hold.

        The wait is bounded, since a task that has stopped reading looks like one that is busy.
        """
        me = trio.lowlevel.current_task()
        with trio.move_on_after(patience):
            for interest in interests:
                while not self._closed and set(interest.mailbox.consumers) - {me}:
                    await self.progress.park()

    async def wait_drained(self, interest: Interest) -> None:
        """Wait for a consumer to finish, but raise at once if the drain itself has failed."""
        me = trio.lowlevel.current_task()
        while (
            interest in self.unfinished
            and isinstance(interest.mailbox.ending, SubscriptionClosed | None)
            and not interest.only_awaits(me)
        ):
            await self.progress.park()

    async def wait_all_drained(self, patience: float) -> None:
        """Wait for every consumer to finish, or for the client to close."""
        me, interests = trio.lowlevel.current_task(), list(self.unfinished)
        for interest in interests:
            while interest in self.unfinished and not self._closed:
                if not interest.only_awaits(me):
                    await self.progress.park()
                elif interest.mailbox.messages:
                    raise RuntimeError(
                        f"drain() would wait for ever for its own task to read the rest of "
                        f"{interest.mailbox.subject!r}: read that first, or drain from another task"
                    )
                else:
                    break
        await self.wait_for_stragglers(interests, patience)
