"""What one STOMP client keeps from link to link: its subscriptions, and its supply of names."""

from __future__ import annotations

import itertools
import logging
import math
import re
import sys
from functools import partial
from typing import Any

from ..._common.content import HeadersLike
from ..._common.errors import ClientClosed, Disconnected, MoonlinkError, Outcome, restate
from ..._common.options import (
    MailboxLimits,
    require_choice,
    require_count,
    require_instance,
    with_defaults,
)
from ..._engine.drain import DrainTracker
from ..._engine.link import BaseSession
from ..._engine.mailbox import Mailbox
from ..._engine.subscription import BaseRegistration
from ..._engine.timers import Timers
from .dialects import Dialect
from .headers import Pairs, durable_name, require_deletable, routing
from .message import AckMode, Message, expect_answer, header_block
from .parcels import Command, Subscribe
from .routes import Resubscription, Route, Routes
from .sender import custom_headers, require_destination
from .streams import StreamPosition, with_offset_as_text

DEFAULT_PREFETCH = 128
"""How much a broker may hand over ahead of the acknowledgements."""

MAX_PREFETCH = 2**16 - 1  # RabbitMQ counts in 16 bits.

# Each broker ignores the other's, and RabbitMQ reuses the last value where none is given.
PREFETCH_HEADERS = ("activemq.prefetchSize", "prefetch-count")

BYTES_PER_MESSAGE = 1024
"""What a message is taken to weigh, where the broker counts in bytes."""

_WINDOW = "consumer-window-size"
_NO_WINDOW = (_WINDOW, "-1")
_SMALLEST_FRAME = 32


def mailbox_limits(
    mode: AckMode, prefetch: int | None, limits: MailboxLimits | None, default: MailboxLimits
) -> MailboxLimits:
    require_choice("ack", mode, "auto", "client", "client-individual")
    require_instance("limits", limits, MailboxLimits, optional=True)
    if prefetch is not None:
        require_count("prefetch", prefetch)
        if prefetch > MAX_PREFETCH:
            raise ValueError(f"prefetch must be at most {MAX_PREFETCH}, not {prefetch}")
    if mode == "auto":
        return default if limits is None else with_defaults(limits, default)
    if limits is not None:
        raise ValueError("limits is for ack='auto': prefetch bounds a subscription that acks")
    return MailboxLimits(max_messages=1, max_bytes=sys.maxsize)  # Its SUBSCRIBE widens it.


def prefetch_headers(
    dialect: Dialect, mode: AckMode, count: int, custom: Pairs
) -> tuple[Pairs, int]:
    """Return the headers, and a number of unread messages that only a faulty broker exceeds."""
    counted = tuple((name, str(count)) for name in PREFETCH_HEADERS)
    window, in_bytes = dict(custom).get(_WINDOW), dialect.prefetch_unit == "bytes"
    if mode == "auto":
        # Artemis gives credit back only for an ACK. An unknown broker may be Artemis.
        if in_bytes and window not in (None, "-1"):
            raise ValueError(f"with ack='auto', {dialect.title} stalls once a {_WINDOW} is spent")
        lifted = (_NO_WINDOW,) if window is None and (in_bytes or not dialect.is_known) else ()
        return lifted if in_bytes else counted + lifted, 0
    if not in_bytes:
        return counted, 2 * count
    if window is None:
        size = (count - 1) * BYTES_PER_MESSAGE  # It sends one more while any credit is left.
        return ((_WINDOW, str(size)),), 2 + size // _SMALLEST_FRAME
    return (), 2 * count + (int(window) // _SMALLEST_FRAME if window.isdecimal() else 0)


REORDER_AFTER = 5
"""How many earlier deliveries it takes for `RedeliveryGuard` to change the queue's order."""

_HOLD = 0.25  # Long enough for the rest of a prefetch to arrive.
_DELIVERY_COUNT = re.compile(rb"\nx-delivery-count:([0-9]{1,9})\r?\n")


class RedeliveryGuard:
    """Keeps one poison message from taking the rest of a quorum queue's prefetch with it.

    Each time a consumer dies, the queue counts a delivery for all that it had prefetched, and at
    its limit drops them. They come back in order, with the poison message ahead of those that were
    never read. So once they have come back several times, the first few that a subscription gets
    on a link are handed out last.
    """

    def __init__(self, route: Route, timers: Timers) -> None:
        self._route = route
        self._timers = timers
        self._held: list[Message] = []
        self._is_over = False

    def hold(self, message: Message) -> bool:
        """Take a message to hand it out later, or return false: then there will be no more."""
        found = _DELIVERY_COUNT.search(header_block(message))
        # One more each time, so that a second poison one is passed too.
        if self._is_over or found is None or int(found[1]) - REORDER_AFTER < len(self._held):
            return False
        if message.headers.get("redelivered") != "true":  # The count is a sender's copy.
            return False
        if not self._held:
            self._timers.after(_HOLD, self._release)
            self._route.sender.reports.log(
                "RedeliveryGuard",
                logging.WARNING,
                f"a message from {self._route.mailbox.subject!r} has come back {int(found[1])} "
                "times, and is handed out after those that were prefetched with it",
            )
        self._held.append(message)
        return True

    def _release(self) -> None:
        self._is_over = True
        while self._held and self._route.is_open:
            self._route.hand_on(self._held.pop())


# RabbitMQ writes the id into other headers without escaping it, and follows it there with @@.
_UNFIT_ID = re.compile(r"[\\\x00-\x1f\x7f\ud800-\udfff]|@@|^(/temp-queue/|\s|$)|[@\s]$")
_SET_BY_THE_CLIENT = frozenset(("id", "destination", "ack", "receipt", *PREFETCH_HEADERS))


def subscription_headers(headers: HeadersLike | None) -> Pairs:
    return custom_headers(with_offset_as_text(headers), _SET_BY_THE_CLIENT)


class Registration(BaseRegistration[Message]):
    """One subscription id. From its SUBSCRIBE until its end, it keeps itself in ``live``."""

    __slots__ = (
        "_extra",
        "_failure",
        "_installation",
        "_is_installed",
        "_live",
        "_prefetch",
        "_resubscription",
        "_route",
        "_routes",
        "id",
        "is_exclusive",
        "mode",
        "position",
    )

    _routes: Routes
    """Of the link that `_route` is on."""

    def __init__(
        self,
        tracker: DrainTracker,
        live: dict[str, Registration],
        id: str,
        mailbox: Mailbox[Message],
        *,
        mode: AckMode,
        prefetch: int | None,
        headers: Pairs,
    ) -> None:
        require_destination(mailbox.subject)
        if not isinstance(id, str) or _UNFIT_ID.search(id):
            raise ValueError(
                f"a subscription's id must be text with no backslash, control character or '@@', "
                f"no space at either end, no final '@' and no /temp-queue/ in front, "
                f"not {id!r}"
            )
        super().__init__(tracker, mailbox)
        self.id = id
        self.mode = mode
        self.is_exclusive = False
        """Whether it stands for a worker's lock: it ends with its link, and holds nothing back."""
        self._extra = headers
        self.position = StreamPosition(mailbox.subject, self._extra)
        self._prefetch = prefetch
        self._live = live
        self._is_installed = False
        self._failure: MoonlinkError | None = None
        self._installation: Subscribe | None = None
        self._route: Route | None = None
        self._resubscription = Resubscription()

    @property
    def is_stream(self) -> bool:
        return self.position.next_offset is not None

    def headers_for(self, dialect: Dialect) -> tuple[Pairs, int]:
        """Return those of its SUBSCRIBE, and how many unread messages the broker may then send."""
        mode = self.mode
        if mode == "auto" and dialect.has_logs and dialect.is_known and self.position.is_declared:
            raise ValueError("a stream cannot be read with ack='auto': its ACKs set the pace")
        if mode == "client" and not dialect.cumulative_ack_is_safe:
            mode = "client-individual"
        prefetch, most = prefetch_headers(
            dialect, mode, self._prefetch or DEFAULT_PREFETCH, self._extra
        )
        own: Pairs = (("destination", self.name), ("ack", mode), *prefetch)
        if dialect.routes_by_header:
            own += routing("subscription-type", self.name, self._extra)
        return own + self._extra, most

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `Client.subscribe` for another one like it."""
        return {"ack": self.mode, "prefetch": self._prefetch, "id": self.id, "headers": self._extra}

    @property
    def selector(self) -> str | None:
        return dict(reversed(self._extra)).get("selector") or None

    def durable_name(self, dialect: Dialect) -> str | None:
        return durable_name(dialect, self.name, self.id, self._extra)

    def suggest_prefetch(self, prefetch: int) -> None:
        """Use this one, unless the user has chosen."""
        if self._prefetch is None:
            self._prefetch = prefetch

    def install(self, routes: Routes, deadline: float = math.inf, *, charge: bool) -> Subscribe:
        sender = routes.sender
        headers, most_unread = self.headers_for(sender.dialect)
        may_be_a_log = sender.dialect.has_logs and self.mode != "auto"
        if may_be_a_log:
            headers = self.position.start(headers, is_strict=sender.dialect.is_known)
        if self._live.setdefault(self.id, self) is not self:
            raise ValueError(f"a subscription with id={self.id!r} is already open")
        self.mailbox.widen(most_unread, 0)
        self._routes = routes
        route = self._route = routes.add(self)
        if may_be_a_log:
            may_reorder = self._prefetch is None and self.mode == "client-individual"
            guard = RedeliveryGuard(route, routes.timers) if may_reorder else None
            route.screen = partial(self._screen, route, guard)
        frame, receipt = sender.confirmed("SUBSCRIBE", (("id", route.id), *headers))
        parcel = self._installation = Subscribe(frame, receipt, deadline, self._on_refusal)
        parcel.on_settled(self._installed)
        sender.outbox.put(parcel, charge=charge)
        return parcel

    def restore(self, routes: Routes) -> None:
        install = partial(self.install, routes, charge=False)
        self._resubscription.when_possible(
            routes, lambda: self._live.get(self.id) is self, install, self.end
        )

    def take(self) -> Message:
        message = self.mailbox.take()
        if self.pool is None:
            expect_answer(message, self)
        if self.is_stopped:
            self.extend_grace()
        return message

    def stop_taking(self) -> None:
        route = self._route
        if route is None or not route.sender.outbox.accepting:
            self.end()
        elif self.mode == "auto":
            # The broker counts as consumed whatever it sends before it has read this.
            parcel = Command(*route.sender.confirmed("UNSUBSCRIBE", (("id", route.id),)))
            parcel.on_settled(self._unsubscribed)
            route.sender.outbox.put(parcel, charge=False)
        else:
            # The broker takes the unread back. The UNSUBSCRIBE must wait, or it would void the
            # acknowledgements that are still to come.
            self.mailbox.end()
            self.mailbox.discard()
            self.note_progress()

    def note_progress(self) -> None:
        is_waiting_for_acks = self.is_stopped and self.mode != "auto" and self._route is not None
        if is_waiting_for_acks and not (self.loops or self.unanswered or self.pool):
            self.end()
        super().note_progress()

    def failure(self) -> MoonlinkError | None:
        return self._failure

    def end(self, error: MoonlinkError | None = None, *, tell_broker: bool = True) -> None:
        self.mailbox.end(error)
        self._expect_no_acks()
        if self._live.get(self.id) is self:
            del self._live[self.id]
            self._failure = error
        route, self._route = self._route, None
        if route is not None:
            self._routes.remove(route, error)
            if tell_broker and not (self.is_stopped and self.mode == "auto"):
                self._routes.unsubscribe(route)
        self.note_progress()

    def note_full(self) -> None:
        # A backlog may come ahead of the receipt, and nobody can read until the entry returns.
        if self._installation is not None:
            self._installation.confirm()

    def refuse(self, error: MoonlinkError) -> None:
        if self._installation is not None:
            self._installation.reject(error)
        self.end(error)

    def link_lost(self, cause: MoonlinkError, *, reconnects: bool) -> None:
        self._route = None
        self._expect_no_acks()
        is_closing = isinstance(cause, ClientClosed)
        if self.is_stopped or self.is_exclusive:
            self.end(None if is_closing else cause)
        if not self.is_stream:
            self.mailbox.mark_gap()
        if self.mode != "auto" and reconnects and not is_closing:
            if self.mailbox.messages:
                self.position.rewind_to(self.mailbox.messages[0])
            self.mailbox.discard()  # They could not be acknowledged, and will come again.

    def require_deletable(self, dialect: Dialect) -> None:
        require_deletable(dialect, self.name, self._extra)

    async def delete_durable(self) -> None:
        route = self._route
        if route is None:
            self.end()
            raise Disconnected(
                "the subscription is not open on any link, so it was not deleted",
                outcome=Outcome.NOT_SENT,
            )
        sender = route.sender
        sender.require_accepting()
        self.end(tell_broker=sender.dialect.deletes_only_idle_durables)
        parcel = Command(*sender.confirmed("UNSUBSCRIBE", (("id", route.id), *self._extra)))
        sender.outbox.put(parcel, charge=False)
        await parcel.see_through()

    def _expect_no_acks(self) -> None:
        if self.mode != "auto":
            self.unanswered = 0

    def _screen(self, route: Route, guard: RedeliveryGuard | None, message: Message) -> bool:
        if self.position.hold(route, message, self._routes.questions):
            return False
        if self.position.note_arrived(route, message):
            return True
        if guard is not None and guard.hold(message):
            return False
        route.screen = None  # An ordinary queue pays for one look.
        return True

    def _on_refusal(self, error: MoonlinkError) -> None:
        if self._is_installed and self._resubscription.will_retry(self._routes, self.name, error):
            self._installation = None  # The broker is about to close the link.
        else:
            self.end(error)

    def _installed(self, parcel: Subscribe) -> None:
        if self._installation is not parcel:
            return
        self._installation = None
        link_is_up = self._routes.sender.outbox.cause is None
        if parcel.error is None:
            self._is_installed = True
            self._resubscription.note_success()
        elif link_is_up or not self._is_installed:
            broker_may_have_it = parcel.outcome not in (Outcome.NOT_SENT, Outcome.REJECTED)
            self.end(restate(parcel.error), tell_broker=broker_may_have_it)

    def _unsubscribed(self, parcel: Command) -> None:
        if self._routes.sender.outbox.cause is None:  # Otherwise the link's loss ends it.
            self.end(parcel.error)


class StompSession(BaseSession):
    def __init__(self, *, reconnects: bool, client_id: str | None) -> None:
        self.client_id = client_id
        self.live: dict[str, Registration] = {}
        """The subscriptions that the broker has, or will be asked for again."""
        self._reconnects = reconnects
        self._numbers = itertools.count(1)

    def new_id(self, prefix: str = "") -> str:
        """Return a name for a receipt, subscription or transaction that is never used again."""
        return f"{prefix}{next(self._numbers)}"

    def count_subscriptions(self) -> int:
        return len(self.live)

    def restore(self, routes: Routes) -> None:
        for registration in self.live.values():
            registration.restore(routes)

    def detach(self, cause: MoonlinkError) -> None:
        for registration in list(self.live.values()):
            registration.link_lost(cause, reconnects=self._reconnects)

    def end_all(self, error: MoonlinkError | None) -> None:
        for registration in list(self.live.values()):
            registration.end(error)
