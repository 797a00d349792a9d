"""One subscription as the broker knows it: installed, restored, drained and withdrawn."""

from __future__ import annotations

import math
import re

from ..._common.content import HeadersLike
from ..._common.errors import Disconnected, MoonlinkError, restate
from ..._common.outcome import Outcome
from ..._engine.mailbox import Mailbox
from .dialects import PREFETCH_HEADERS
from .message import AckMode, Message
from .parcels import Command, Subscribe
from .routes import Route, Routes
from .sender import Pairs, custom_headers, require_destination

# RabbitMQ writes the id into other headers without escaping it.
_ID = re.compile(r"[A-Za-z0-9_.-]+")
_SET_BY_THE_CLIENT = frozenset(("id", "destination", "ack", "receipt", *PREFETCH_HEADERS))


class Interest:
    """One subscription id. From its SUBSCRIBE until its end, it keeps itself in ``live``."""

    __slots__ = (
        "_extra",
        "_installation",
        "_is_installed",
        "_live",
        "_route",
        "_routes",
        "headers",
        "id",
        "mailbox",
        "mode",
    )

    _routes: Routes
    """Of the link that `_route` is on."""

    def __init__(
        self,
        live: dict[str, Interest],
        id: str,
        mailbox: Mailbox[Message],
        *,
        mode: AckMode,
        prefetch: int,
        headers: HeadersLike | None,
    ) -> None:
        require_destination(mailbox.subject)
        if not (isinstance(id, str) and _ID.fullmatch(id)):
            raise ValueError(f"id must be ASCII letters, digits, '_', '.' or '-', not {id!r}")
        self.id = id
        self.mode = mode
        self.mailbox = mailbox
        self._extra = custom_headers(headers, _SET_BY_THE_CLIENT)
        self.headers: Pairs = (
            ("destination", mailbox.subject),
            ("ack", mode),
            *((name, str(prefetch)) for name in PREFETCH_HEADERS),
            *self._extra,
        )
        self._live = live
        self._is_installed = False
        self._installation: Subscribe | None = None
        self._route: Route | None = None

    def install(self, routes: Routes, deadline: float = math.inf, *, charge: bool) -> Subscribe:
        if self._live.setdefault(self.id, self) is not self:
            raise ValueError(f"a subscription with id={self.id!r} is already open")
        self._routes, sender = routes, routes.sender
        self._route = routes.add(self.id, self.mode, self.mailbox, self._refused)
        headers = (("id", self._route.id), *self.headers)
        if self.mode == "client" and not sender.dialect.cumulative_ack_is_safe:
            headers = tuple((n, "client-individual" if n == "ack" else v) for n, v in headers)
        name = sender.new_id()
        frame = sender.encode("SUBSCRIBE", (*headers, ("receipt", name)))
        parcel = self._installation = Subscribe(frame, name, deadline, self.end)
        parcel.on_settled(self._installed)
        sender.outbox.put(parcel, charge=charge)
        return parcel

    def end(self, error: MoonlinkError | None = None, *, tell_broker: bool = True) -> None:
        """Take no more messages, and tell the broker if it may have the subscription."""
        self.mailbox.end(error)
        if self._live.get(self.id) is self:
            del self._live[self.id]
        route, self._route = self._route, None
        if route is not None:
            self._routes.remove(route)
            if tell_broker:
                route.sender.post("UNSUBSCRIBE", {"id": route.id})

    def link_lost(self, *, will_be_restored: bool) -> None:
        self._route = None
        self.mailbox.mark_gap()
        if self.mode != "auto" and will_be_restored:
            self.mailbox.discard()  # They could not be acknowledged, and will come again.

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
        name = sender.new_id()
        headers = (("id", route.id), *self._extra, ("receipt", name))
        parcel = Command(sender.encode("UNSUBSCRIBE", headers), name)
        sender.outbox.put(parcel, charge=False)
        await parcel.see_through()

    def _installed(self, parcel: Subscribe) -> None:
        self._installation = None
        link_is_up = self._routes.sender.outbox.cause is None
        if parcel.error is None:
            self._is_installed = True
        elif link_is_up or not self._is_installed:
            broker_may_have_it = parcel.outcome not in (Outcome.NOT_SENT, Outcome.REJECTED)
            self.end(restate(parcel.error), tell_broker=broker_may_have_it)

    def _refused(self, error: MoonlinkError) -> None:
        if self._installation is not None:
            self._installation.reject(error)
        self.end(error)
