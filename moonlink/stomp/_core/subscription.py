"""Subscriptions: the `Consumer` that outlasts links, and its `Feed` on each of them."""

from __future__ import annotations

import math
import re
import sys
from typing import TYPE_CHECKING, Self

import trio

from ..._common.content import HeadersLike
from ..._common.errors import Disconnected, MoonlinkError, restate
from ..._common.options import (
    MailboxLimits,
    require_choice,
    require_count,
    require_instance,
    require_seconds,
)
from ..._common.outcome import Outcome
from ..._engine.mailbox import Mailbox, Receiver
from .dialects import MAX_PREFETCH, PREFETCH_HEADERS
from .message import AckMode, Message, Source
from .parcels import Command
from .sender import Pairs, Sender, custom_headers, require_destination

if TYPE_CHECKING:
    from .protocol import StompLink

# RabbitMQ writes the id into other headers without escaping it.
_ID = re.compile(r"[A-Za-z0-9_.-]+")
_SET_BY_THE_CLIENT = frozenset(("id", "destination", "ack", "receipt", *PREFETCH_HEADERS))


def mailbox_limits(
    mode: AckMode, prefetch: int, limits: MailboxLimits | None, default: MailboxLimits
) -> MailboxLimits:
    require_choice("ack", mode, "auto", "client", "client-individual")
    require_count("prefetch", prefetch)
    require_instance("limits", limits, MailboxLimits, optional=True)
    if prefetch > MAX_PREFETCH:
        raise ValueError(f"prefetch must be at most {MAX_PREFETCH}, not {prefetch}")
    if mode == "auto":
        return limits or default
    if limits is not None:
        raise ValueError("limits is for ack='auto': prefetch bounds a subscription that acks")
    # Only a broker that ignores the prefetch can fill this.
    return MailboxLimits(max_messages=2 * prefetch, max_bytes=sys.maxsize)


class Subscribe(Command):
    __slots__ = ("feed",)

    feed: Feed

    def blame(self, error: MoonlinkError) -> None:
        """Take an ERROR that names no frame for its refusal."""
        # That is a guess, and a subscription left with the broker would swallow messages.
        self.feed.consumer.end(restate(error, Outcome.REJECTED))
        self.reject(error)

    def on_settled(self, link: StompLink) -> None:  # type: ignore[override]
        super().on_settled(link)
        consumer, self.feed.request = self.feed.consumer, None
        if self.error is None:
            consumer.is_installed = True
        elif self.outcome in (Outcome.NOT_SENT, Outcome.REJECTED) and link.cause is None:
            self.feed.close()  # The broker does not have it, so there is nothing to unsubscribe.
        if self.error is not None and not (consumer.is_installed and link.cause is not None):
            consumer.end(restate(self.error))


class Feed(Source):
    __slots__ = ("consumer", "id", "mailbox", "request")

    def __init__(self, link: StompLink, consumer: Consumer) -> None:
        super().__init__(link, consumer.mode)
        self.consumer = consumer
        self.id = consumer.id
        """Its name on the wire. No id of a caller's has a tilde."""
        if self.id in link.spoilt_ids:
            self.id = link.sender.new_id(f"{self.id}~")
        self.mailbox = consumer.mailbox
        self.request: Subscribe | None = None
        """The SUBSCRIBE, until it is settled."""

    def close(self) -> None:
        if self.is_open:  # Or its id may be another's by now.
            del self.link.feeds[self.id.encode()]
            if self.link.dialect.renames_reused_ids and self.id == self.consumer.id:
                self.link.spoilt_ids.append(self.id)
        self.is_open = False
        if self.unsettled is not None:
            self.unsettled.clear()

    def refuse(self, error: MoonlinkError) -> None:
        if self.request is not None:
            self.request.reject(error)
        self.consumer.end(error)

    def on_link_lost(self) -> None:
        self.is_open = False
        self.mailbox.gap = True
        connection = self.link.connection
        if self.mode != "auto" and connection.reconnect is not None and connection.refusal is None:
            self.mailbox.discard()  # They could not be acknowledged, and will come again.


class Consumer:
    __slots__ = (
        "_feed",
        "_headers",
        "_sender",
        "_table",
        "extra",
        "id",
        "is_installed",
        "mailbox",
        "mode",
    )

    def __init__(
        self,
        sender: Sender,
        table: dict[str, Consumer],
        destination: str,
        *,
        id: str | None,
        mode: AckMode,
        prefetch: int,
        headers: HeadersLike | None,
        limits: MailboxLimits,
    ) -> None:
        require_destination(destination)
        if id is not None and not (isinstance(id, str) and _ID.fullmatch(id)):
            raise ValueError(f"id must be ASCII letters, digits, '_', '.' or '-', not {id!r}")
        self.id = id or sender.new_id("moonlink")
        self.mode = mode
        self.extra = custom_headers(headers, _SET_BY_THE_CLIENT)
        self.mailbox: Mailbox[Message] = Mailbox(destination, limits, sender.connection.reports)
        self.is_installed = False
        self._sender = sender
        self._table = table
        self._feed: Feed | None = None
        self._headers: Pairs = (
            ("destination", destination),
            ("ack", mode),
            *((name, str(prefetch)) for name in PREFETCH_HEADERS),
            *self.extra,
        )

    async def install(self, deadline: float) -> None:
        connection = self._sender.connection
        size = len(connection.link.encode("SUBSCRIBE", self._headers))
        await trio.lowlevel.checkpoint_if_cancelled()
        link = await connection.admission.wait_for_room(1, size, deadline, control=True)
        if self.id in self._table:
            raise ValueError(f"a subscription with id={self.id!r} is already open")
        parcel = self._attach(link)
        parcel.deadline = deadline
        self._table[self.id] = self
        link.outbox.put(parcel)
        await parcel.attend()

    def restore(self, link: StompLink) -> None:
        link.outbox.put(self._attach(link), charge=False)

    def end(self, error: MoonlinkError | None = None) -> None:
        """Take no more messages, and tell the broker if it may have the subscription."""
        self.mailbox.end(error)
        if self._table.get(self.id) is self:
            del self._table[self.id]
        feed, self._feed = self._feed, None
        if feed is not None and feed.is_open:
            feed.close()
            feed.link.post("UNSUBSCRIBE", {"id": feed.id})

    async def delete_durable(self) -> None:
        if self._feed is None or not self._feed.is_open:
            self.end()
            self._sender.connection.admission.raise_if_closed()
            raise Disconnected(
                "the subscription is not open on any link, so it was not deleted",
                outcome=Outcome.NOT_SENT,
            )
        link, wire_id = self._feed.link, self._feed.id
        self._sender.require_accepting(link)
        if not link.dialect.deletes_only_idle_durables:
            self._feed.close()
        self.end()
        name = self._sender.new_id()
        headers = (("id", wire_id), *self.extra, ("receipt", name))
        parcel = Command(link.encode("UNSUBSCRIBE", headers), name)
        link.outbox.put(parcel, charge=False)
        await parcel.see_through()

    def _attach(self, link: StompLink) -> Subscribe:
        feed = self._feed = Feed(link, self)
        headers = (("id", feed.id), *self._headers)
        if self.mode == "client" and not link.dialect.cumulative_ack_is_safe:
            headers = tuple((n, "client-individual" if n == "ack" else v) for n, v in headers)
        name = self._sender.new_id()
        parcel = Subscribe(link.encode("SUBSCRIBE", (*headers, ("receipt", name))), name)
        parcel.feed = link.feeds[feed.id.encode()] = feed
        feed.request = parcel
        return parcel


class Subscription(Receiver[Message]):
    """The messages of one destination, as a `trio.abc.ReceiveChannel` that tasks may share.

    `Client.subscribe` makes one, and ``async with`` enters it. However it ends, the messages that
    it had accepted come first, unless it was unsubscribed. Then comes the end, or the error.
    """

    __slots__ = ("_consumer", "_timeout")

    def __init__(self, consumer: Consumer, timeout: float | None) -> None:
        if timeout is not None:
            require_seconds("timeout", timeout)
        super().__init__(consumer.mailbox)
        self._consumer = consumer
        self._timeout = timeout or math.inf

    @property
    def destination(self) -> str:
        """What was subscribed to."""
        return self._mailbox.subject

    @property
    def id(self) -> str:
        """The name that the subscription was given, by the caller or else by the client."""
        return self._consumer.id

    async def unsubscribe(self, *, delete_durable: bool = False) -> None:
        """End the subscription and forget its unread messages, even if the call is cancelled.

        Args:
            delete_durable: Also have the broker delete the durable subscription that ``id`` and
                ``headers`` named. Only then does this wait for the broker, and raise if it fails.
        """
        self._mailbox.discard()
        if delete_durable:
            await self._consumer.delete_durable()
        else:
            self._consumer.end()
            await trio.lowlevel.checkpoint()

    async def aclose(self) -> None:
        """The same as `unsubscribe`. It ends even if this is cancelled."""
        await self.unsubscribe()

    async def __aenter__(self) -> Self:
        if self._opened:
            raise RuntimeError("a subscription can be entered only once")
        self._opened = True
        try:
            await self._consumer.install(trio.current_time() + self._timeout)
        except BaseException:
            self._consumer.end()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        # With no checkpoint, whose Cancelled would replace the body's own exception.
        self._mailbox.discard()
        self._consumer.end()

    def __repr__(self) -> str:
        return f"<Subscription to {self.destination!r}, {self.pending} unread>"
