"""What one NATS client keeps from link to link: its subscriptions and its inboxes' names."""

from __future__ import annotations

import itertools
import secrets
from collections.abc import Callable, Iterator
from functools import partial
from typing import Protocol

from ..._common.errors import ClientClosed, MoonlinkError
from ..._common.options import require_flag
from ..._engine.drain import DrainTracker
from ..._engine.link import BaseSession
from ..._engine.mailbox import DEFAULT_LIMITS, Mailbox
from ..._engine.outbox import Outbox
from ..._engine.parcel import QUEUED, WITHDRAWN, Control
from ..._engine.reports import Reports
from ..._engine.subscription import BaseRegistration
from ..._engine.tasks import WaitList
from .._wire.encoder import encode_sub, encode_subject, encode_unsub
from .message import Msg, expect_answer
from .sender import Barrier

# Who gets the messages of each subscription id on one link, and who hears of its refusal.


class Subscriber(Protocol):
    def note_refused(self, error: MoonlinkError) -> None: ...


class Routes:
    def __init__(self, outbox: Outbox) -> None:
        self.outbox = outbox
        self.deliverers: dict[str, Callable[[Msg], bool]] = {}
        """Only a subscription's may return false, to say that its mailbox is full."""
        self._subscribers: dict[str, Subscriber] = {}

    def add(self, sid: str, deliver: Callable[[Msg], bool], subscriber: Subscriber) -> None:
        self._subscribers[sid] = subscriber
        self.deliverers[sid] = deliver

    def remove(self, sid: str, *, tell_server: bool) -> None:
        # Ids are never reused, so whatever is still in flight for this one is simply ignored.
        if self._subscribers.pop(sid, None) is not None:
            del self.deliverers[sid]
            if tell_server and self.outbox.cause is None:
                self.outbox.put(Barrier(encode_unsub(int(sid))), charge=False)

    def refuse(self, sid: str | None, error: MoonlinkError) -> bool:
        """Pass the server's refusal on, and say whether anybody has that id."""
        subscriber = None if sid is None else self._subscribers.get(sid)
        if subscriber is not None:
            subscriber.note_refused(error)
        return subscriber is not None

    def clear(self) -> None:
        self._subscribers.clear()
        self.deliverers.clear()


# One subscription as the server knows it: installed, restored, drained and withdrawn.


class Registration(BaseRegistration[Msg]):
    """One subscription id. From its SUB until its end, it keeps itself in the table ``live``."""

    __slots__ = (
        "_installation",
        "_live",
        "_remaining",
        "_routes",
        "_survives",
        "_wanted",
        "queue",
        "refusal",
        "screen",
        "sid",
    )

    def __init__(
        self,
        tracker: DrainTracker,
        session: NatsSession,
        mailbox: Mailbox[Msg],
        *,
        queue: str | None,
        max_messages: int | None,
        resubscribe: bool,
    ) -> None:
        encode_sub(mailbox.subject, 0, queue=queue)  # Which checks both.
        super().__init__(tracker, mailbox)
        self.ends_by_itself = max_messages is not None
        self.sid = str(next(session.sids))
        self.queue = queue
        self.refusal: MoonlinkError | None = None
        self.screen: Callable[[Msg], bool] | None = None
        """If set, it sees each message first, and keeps those that it returns true for."""
        self._live = session.live
        self._remaining = max_messages
        self._wanted = resubscribe
        self._survives = False  # Whether the next link gets it too. Not while half installed.
        self._routes: tuple[Routes, ...] = ()
        """The links that it is on. In a move there are two."""
        self._installation: Barrier | None = None
        """Its SUB on the last of those, until that is confirmed."""

    @property
    def is_lasting_member(self) -> bool:
        """Whether it is in a queue group, and is to stay in it on the next link."""
        return self.queue is not None and self._survives and not self.is_stopped

    @property
    def frames(self) -> bytes:
        sid, most = int(self.sid), self._remaining
        frame = encode_sub(self.name, sid, queue=self.queue)
        return frame if most is None else frame + encode_unsub(sid, max_messages=most)

    def is_on(self, routes: Routes) -> bool:
        return routes in self._routes

    def install(self, routes: Routes, *, charge: bool) -> Barrier:
        self._live[self.sid] = self
        routes.add(self.sid, self.deliverer(), self)
        self._routes += (routes,)
        self._installation = barrier = Barrier(self.frames, sid=self.sid)
        barrier.on_settled(self._installed)
        routes.outbox.put(barrier, charge=charge)
        return barrier

    def join_early(self, routes: Routes) -> None:
        """Subscribe on the next link while the present one still delivers."""
        # Two servers that each count to max_messages would take too many from the group.
        if self._remaining is None:
            self.install(routes, charge=False)

    def deliverer(self) -> Callable[[Msg], bool]:
        is_plain = self._remaining is None and self.screen is None
        return self.mailbox.put if is_plain else self._deliver

    def deliver_when_full(self, message: Msg) -> Iterator[Mailbox[Msg]]:
        yield from self.mailbox.put_when_full(message)
        if self.mailbox.ending is not None:
            self.end()
        else:
            self._count()

    def take(self) -> Msg:
        message = self.mailbox.take()
        if message.reply is not None and self.pool is None:
            expect_answer(message, self)
        if self.is_stopped:
            self.extend_grace()
        return message

    def stop_taking(self) -> None:
        if not self._routes:
            self.end()  # With no link, nothing is in flight.
        for routes in self._routes:
            self.drain_link(routes)

    def drain_link(self, routes: Routes) -> None:
        """Unsubscribe there, and accept what is in flight until that server's next PONG."""
        if routes in self._routes:
            # It is no barrier, so that those of a whole client share one PING.
            frame = encode_unsub(int(self.sid))
            parcel = Control([frame], len(frame))
            parcel.on_settled(partial(self._drained, routes))
            routes.outbox.put(parcel, charge=False)
            routes.outbox.empty_write(urgent=True)

    def end(self, error: MoonlinkError | None = None, *, tell_server: bool = True) -> None:
        """Accept no more messages. Those already accepted stay."""
        self.mailbox.end(error)
        self._live.pop(self.sid, None)
        self.note_progress()
        links, self._routes = self._routes, ()
        installation, self._installation = self._installation, None
        if installation is not None and installation.stage == QUEUED:
            installation.abandon()
        for routes in links:
            never_sent = routes is links[-1] and installation and installation.stage == WITHDRAWN
            routes.remove(self.sid, tell_server=tell_server and not (never_sent or self.is_stopped))

    def link_lost(self, routes: Routes, cause: MoonlinkError) -> None:
        self._forget_link(routes)
        if self._survives and not self.is_stopped:
            self.mailbox.mark_gap()
        else:
            self.end(None if isinstance(cause, ClientClosed) else cause)

    def _forget_link(self, routes: Routes) -> None:
        if routes is self._routes[-1]:
            self._installation = None
        self._routes = tuple(each for each in self._routes if each is not routes)

    def _installed(self, barrier: Barrier) -> None:
        if barrier.error is None and barrier is self._installation:
            self._installation = None
            self._survives = self._wanted

    def _drained(self, routes: Routes, parcel: Control) -> None:
        if parcel.error is not None or routes not in self._routes:
            return  # After an error the link is closing, and `link_lost` follows.
        self._forget_link(routes)
        routes.remove(self.sid, tell_server=False)
        if self._routes:
            return
        if self.is_stopped:
            self.end()
        else:
            self.mailbox.mark_gap()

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

    def note_refused(self, error: MoonlinkError) -> None:
        self.refusal = error
        self.end(error, tell_server=False)


# The session itself.


_INBOX_RANDOM_BYTES = 12


class NatsSession(BaseSession):
    def __init__(self, *, inbox_prefix: str, dedicated_inboxes: bool) -> None:
        encode_subject(inbox_prefix, role="inbox_prefix")
        require_flag("dedicated_inboxes", dedicated_inboxes)
        self.dedicated_inboxes = dedicated_inboxes
        self.live: dict[str, Registration] = {}
        """The subscriptions that still accept messages."""
        self.sids = itertools.count(1)
        self.inbox_numbers = itertools.count(1)
        self.reply_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."
        """The start of the inboxes that the shared wildcard subscription covers."""
        self._inbox_prefix = f"{inbox_prefix}.{secrets.token_hex(_INBOX_RANDOM_BYTES)}."

    def new_inbox(self) -> str:
        return f"{self._inbox_prefix}{next(self.inbox_numbers)}"

    def is_inbox(self, subject: str) -> bool:
        return subject.startswith(self._inbox_prefix)

    def count_subscriptions(self) -> int:
        return len(self.live)

    def queue_members(self) -> list[Registration]:
        return [
            registration for registration in self.live.values() if registration.is_lasting_member
        ]

    def restore(self, routes: Routes) -> None:
        for registration in self.live.values():
            if not registration.is_on(routes):
                registration.install(routes, charge=False)

    def detach(self, routes: Routes, cause: MoonlinkError) -> None:
        for registration in list(self.live.values()):
            if registration.is_on(routes):
                registration.link_lost(routes, cause)

    def end_all(self, error: MoonlinkError | None) -> None:
        for registration in list(self.live.values()):
            registration.end(error)


# A private subscription whose messages go to a function in the reader, and not to a queue.


class Inbox(Registration):
    """Takes one subject or all under `prefix`, on one link. Its owner bounds what it keeps."""

    __slots__ = ("_listeners", "absorb", "on_end", "prefix")

    def __init__(
        self,
        tracker: DrainTracker,
        session: NatsSession,
        reports: Reports,
        absorb: Callable[[Msg], None],
        subject: str | None,
        queue: str | None,
    ) -> None:
        self.prefix = f"{session.new_inbox()}."
        self.on_end: Callable[[], None] | None = None
        mailbox: Mailbox[Msg] = Mailbox(subject or self.prefix + "*", DEFAULT_LIMITS, reports)
        super().__init__(
            tracker, session, mailbox, queue=queue, max_messages=None, resubscribe=False
        )
        self.absorb = absorb
        self._listeners = WaitList()

    @property
    def ending(self) -> MoonlinkError | None:
        return self.mailbox.ending

    async def wait(self) -> None:
        """Sleep until a message has come, or the end."""
        await self._listeners.wait()

    def deliverer(self) -> Callable[[Msg], bool]:
        return self._pass_on

    def end(self, error: MoonlinkError | None = None, *, tell_server: bool = True) -> None:
        super().end(error, tell_server=tell_server)
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end()
        self._listeners.wake_all()

    def _pass_on(self, message: Msg) -> bool:
        self.absorb(message)
        if self._listeners:
            self._listeners.wake_all()
        return True
