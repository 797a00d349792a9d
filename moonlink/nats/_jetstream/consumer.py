"""Reading from a named consumer: in batches, or as a flow."""

import logging
import math
from collections import deque
from contextlib import suppress
from types import TracebackType
from typing import Literal

import trio

from ..._common.errors import (
    Disconnected,
    MessageTooLarge,
    MoonlinkError,
    SubscriptionClosed,
)
from ..._common.events import State
from ..._common.options import require_count, require_seconds
from ..._workers.jobs import Jobs, Options
from .._core.message import Msg
from .._wire.encoder import encode_subject
from .api import Api, endpoint
from .config import ConsumerInfo
from .errors import JetStreamError
from .inbox import (
    CANCELLED_WAIT,
    DEFAULT_BYTES,
    DEFAULT_HEARTBEAT,
    ConsumerInbox,
    Ending,
    wait_on_exit,
)
from .jobs import ConsumerJobs
from .mapping import Json, load
from .message import Delivery, JetStreamMsg, ack_tokens, count_in
from .prefetch import MAX_PREFETCH, FixedPrefetch, PacedPrefetch, Prefetch, WorkerPrefetch
from .reader import MessageChannel, Reader, Source, check_limits
from .sources import GRACE, Puller, Pusher

# The order of a named consumer: none, as the server delivers again what is not acknowledged.
#
# What is left to do is to look after the unread messages, whose ``ack_wait`` is already running.


_REVIEW_AFTER = {"renew": 1 / 6, "hand_back": 1 / 3}  # In shares of ack_wait. A job has the rest.
_EXPIRED_AFTER = 0.9  # The server's timer began earlier, and a renewal takes time to reach it.


class AnyOrder:
    """``when_stale`` says what becomes of messages that have long been unread.

    That is done when the reader shows life, so those of a stuck one go to others. With `None`, the
    owner keeps them alive.
    """

    needs_acks = True

    def __init__(
        self,
        inbox: ConsumerInbox,
        stranded: deque[Delivery],
        when_stale: Literal["renew", "hand_back"] | None = None,
    ) -> None:
        self.review_after = self._expired_after = math.inf
        self.warning: str | None = None
        """What the user must be told of the unread messages, after `leave`."""
        self._inbox = inbox
        self._stranded = stranded
        self._when_stale = when_stale
        # A push consumer sends repeats however many are unread.
        self.accept = inbox.append_or_replace if inbox.info.config.deliver_subject else inbox.append
        self._follow_ack_wait()

    def _follow_ack_wait(self) -> None:
        inbox = self._inbox
        if self._when_stale is not None and inbox.info.config.ack_policy != "none":
            self.review_after = inbox.ack_wait * _REVIEW_AFTER[self._when_stale]
            self._expired_after = inbox.ack_wait * _EXPIRED_AFTER

    async def start(self, source: Source) -> Source:
        try:
            await source.subscribe()
        except Disconnected:
            if self._inbox.api.nc.state is State.CLOSED:  # otherwise the first receive subscribes
                raise
        self.take_over_stranded()
        return source

    def note_asked(self) -> None:
        pass

    def note_status(self, msg: Msg, says_idle: bool) -> None:
        pass

    def note_failure(self, error: MoonlinkError) -> bool:
        return False

    async def recover(self, source: Source) -> Source:
        await self._inbox.check_consumer()
        self._follow_ack_wait()
        if isinstance(source, Pusher):
            source.follow_consumer()
        return source

    def review(self, now: float) -> bool:
        if self._when_stale == "hand_back":
            self._inbox.begin_unsubscribing()  # Or the open pull would bring them straight back.
            self._hand_back(keep=0)
        else:
            self._renew(now)
        return bool(self._inbox.unread)

    async def wait_for_review(self) -> None:
        pass

    def _renew(self, now: float) -> None:
        inbox = self._inbox
        while inbox.unread and self._has_expired(inbox.unread[0], now):
            inbox.popleft()
        with suppress(MoonlinkError):  # In an outage they expire, and come again.
            for msg in inbox.unread:
                if not self._has_expired(msg, now):
                    inbox.api.publish_nowait(msg.ack_subject, b"+WPI")
                    msg.received_at = now

    def _has_expired(self, msg: Delivery, now: float) -> bool:
        """Then it may be with another reader, whose delivery any answer from here would hit."""
        return now - msg.received_at >= self._expired_after and self._will_come_again(msg)

    def _will_come_again(self, msg: Delivery) -> bool:
        attempts = self._inbox.attempts
        return attempts is None or (count_in(ack_tokens(msg.ack_subject)[3]) or 0) < attempts

    def _hand_back(self, keep: int) -> None:
        """Have unread messages delivered again at once. Those that never would be stay here."""
        inbox, now = self._inbox, self._inbox.now()
        for place, msg in enumerate(inbox.pop_all()):
            if place < keep or not self._will_come_again(msg):
                inbox.append(msg)
            elif not self._has_expired(msg, now):
                with suppress(MoonlinkError):  # then ack_wait brings it back
                    inbox.api.publish_nowait(msg.ack_subject, b"-NAK")

    def begin_closing(self) -> None:
        self._inbox.begin_closing()

    async def wait_closed(self) -> None:
        await self._inbox.wait_closed()

    def close(self, keep: int) -> None:
        self._inbox.unsubscribe()
        self._hand_back(keep)

    def leave(self) -> None:
        """Leave to the next reader what the server would not deliver again."""
        self.close(keep=0)
        info, left = self._inbox.info, self._inbox.pop_all()
        self._stranded.extendleft(reversed(left))
        if left:
            sequences = [msg.metadata.stream_seq for msg in left]
            self.warning = (
                f"consumer {info.name!r} of {info.stream_name!r} will not deliver these "
                f"unread messages again: stream sequences {sequences}. "
                "Only the next fetch or consume on the same Consumer object still gets them"
            )

    def take_over_stranded(self) -> None:
        """Start with as many messages as fit from those that an earlier reader left."""
        inbox, stranded = self._inbox, self._stranded
        while stranded and len(inbox.unread) < inbox.max_messages:
            if inbox.unread and inbox.unread_bytes + stranded[0].size > inbox.max_bytes:
                break
            inbox.append(stranded.popleft())


# The public consumer, and its flow of messages.


_logger = logging.getLogger("moonlink")

_SLOWEST_HEARTBEAT = 30.0


class Messages(MessageChannel):
    """A consumer's messages as a `trio.abc.ReceiveChannel`. Made by `Consumer.consume`.

    Several tasks may share it. Leaving its block hands unread messages back to the server, which
    costs each one of its ``max_deliver`` attempts. If some have none left, a normal exit raises
    `JetStreamError` with their sequences, and an exit by an exception or a cancellation logs
    that. They stay with the `Consumer` object, for its next `Consumer.fetch` or `Consumer.consume`.
    """

    def __init__(self, reader: Reader, order: AnyOrder) -> None:
        super().__init__(reader)
        self._order = order

    @property
    def pinned(self) -> bool:
        """Whether this reader held its priority group's pin when it last heard from the server."""
        return self._reader.source.pin is not None

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        await self._reader.leave()
        if kind is None and self._order.warning is not None:
            raise JetStreamError(self._order.warning)
        _log_stranded(self._order.warning)


def _log_stranded(report: str | None) -> None:
    if report is not None:
        _logger.warning("%s", report)


def _take_what_fits(inbox: ConsumerInbox, max_bytes: int | None) -> list[JetStreamMsg]:
    """More may have come, since not every pull can be limited in bytes."""
    batch: list[JetStreamMsg] = []
    room = max_bytes or math.inf
    while inbox.unread and (room := room - inbox.unread[0].size) >= 0:
        batch.append(inbox.popleft())
    if max_bytes is not None and not batch and (inbox.unread or inbox.ending is Ending.TOO_LARGE):
        raise MessageTooLarge(f"the next message is larger than max_bytes={max_bytes} allows")
    return batch


class Consumer:
    """A consumer on the server. Made by `JetStream.create_consumer` or `JetStream.consumer`.

    On a consumer with priority groups, `fetch` and `consume` take the ``group`` to pull in,
    which may be left out if there is only one. Under the ``overflow`` policy, ``min_pending`` and
    ``min_ack_pending`` hold a reader back until the backlog reaches either. Under
    ``prioritized``, a lower ``priority`` (0 to 9) is served first, from server 2.12.
    """

    def __init__(self, api: Api, info: ConsumerInfo) -> None:
        self._api = api
        self._info = info
        self._fetch_pins: dict[str | None, str | None] = {}
        # Unread messages that the server would not deliver again. The next reader gets them.
        self._stranded: deque[Delivery] = deque()

    @property
    def name(self) -> str:
        """The consumer's name."""
        return self._info.name

    @property
    def stream(self) -> str:
        """The name of its stream."""
        return self._info.stream_name

    async def info(self) -> ConsumerInfo:
        """Ask the server for the consumer's configuration and progress. Safe to cancel."""
        reply = await self._api.call(endpoint("CONSUMER.INFO", self.stream, self.name))
        self._info = load(reply, ConsumerInfo)
        return self._info

    async def fetch(
        self,
        max_messages: int = 1,
        *,
        min_messages: int | None = None,
        timeout: float = 5.0,
        max_bytes: int | None = None,
        no_wait: bool = False,
        group: str | None = None,
        min_pending: int | None = None,
        min_ack_pending: int | None = None,
        priority: int | None = None,
    ) -> list[JetStreamMsg]:
        """Return up to ``max_messages``: all of them, or those that came within ``timeout``.

        With ``min_messages`` it returns as soon as it has that many, with whatever else is ready.
        ``max_bytes`` limits their subjects, headers and bodies together; if not even the first
        fits, that is `MessageTooLarge`. With ``no_wait``, only what is there now is returned.
        A reconnect ends the batch early, and a call that finds no link within ``timeout`` raises
        `Timeout`. An error that follows some messages is left for the next call to meet.

        Each call costs a round trip more than its pull, so `consume` is faster.

        Cancelling it hands the messages that had arrived back to the server. Any that the server
        would not deliver again are logged, and kept for this object's next `fetch` or `consume`.
        """
        require_count("max_messages", max_messages)
        require_seconds("timeout", timeout)
        if min_messages is not None:
            require_count("min_messages", min_messages)
            if min_messages > max_messages or no_wait:
                raise ValueError("min_messages must not exceed max_messages, nor go with no_wait")
        if self._is_push:
            raise JetStreamError(
                f"consumer {self.name!r} is push based, so it cannot be fetched from: "
                "read it with consume() or a Worker",
                code=409,
            )
        if max_bytes is not None:
            require_count("max_bytes", max_bytes)
        selector = self._selector(group, min_pending, min_ack_pending, priority)
        inbox = self._inbox(max_messages, max_bytes or DEFAULT_BYTES, DEFAULT_HEARTBEAT)
        order = AnyOrder(inbox, self._stranded)
        self._api.require_own_thread()
        await trio.lowlevel.checkpoint()
        try:
            order.take_over_stranded()
            if not inbox.unread:
                await self._fill(inbox, selector, timeout, max_bytes, min_messages, not no_wait)
            batch = _take_what_fits(inbox, max_bytes)
            self._api.reports.messages_consumed += len(batch)
            return batch
        finally:
            order.leave()
            _log_stranded(order.warning)

    async def _fill(
        self,
        inbox: ConsumerInbox,
        selector: Json,
        timeout: float,
        max_bytes: int | None,
        at_least: int | None,
        wait: bool,
    ) -> None:
        def absorb(msg: Msg) -> None:
            if (delivery := puller.absorb(msg)) is not None:
                inbox.append(delivery)

        deadline = trio.current_time() + timeout
        puller, inbox.absorb = Puller(inbox, selector), absorb
        await inbox.subscribe(timeout=max(timeout, GRACE), drains=True)
        puller.pin = self._fetch_pins.get(selector.get("group"))
        try:
            # Time for the server's last word, and then to ask why there was none.
            with trio.move_on_at(deadline + 2 * GRACE):
                await puller.fetch(deadline, max_bytes, at_least, wait=wait)
        except MoonlinkError as error:
            may_mend = isinstance(error, Disconnected) and self._api.nc.state is not State.CLOSED
            if not (inbox.unread or may_mend or isinstance(error, SubscriptionClosed)):
                raise
        finally:
            if inbox.request is not None:  # So it was cancelled, or is already overdue.
                await wait_on_exit(inbox.wait_closed, CANCELLED_WAIT)
            self._info = inbox.info
            self._fetch_pins[selector.get("group")] = puller.pin

    def consume(
        self,
        *,
        max_messages: int | None = None,
        max_bytes: int = DEFAULT_BYTES,
        heartbeat: float = DEFAULT_HEARTBEAT,
        group: str | None = None,
        min_pending: int | None = None,
        min_ack_pending: int | None = None,
        priority: int | None = None,
    ) -> Messages:
        """Read continuously: ``async with consumer.consume() as messages``.

        At most ``max_messages`` and ``max_bytes`` are fetched ahead of the readers; a larger
        message comes alone. A server that misses two of its ``heartbeat`` is asked afresh.

        With ``max_messages`` left out, only what the readers will begin well within ``ack_wait``
        is fetched ahead, going by their pace: from nothing up to 512. With 0 nothing is, and each
        task that waits gets one message. That is also the default if the consumer has a
        ``max_deliver``, or ``ack_policy="none"``, as an unread message uses up a delivery.

        A push consumer sends what its ``max_ack_pending`` and flow control allow. That is answered
        once fewer than half of ``max_messages`` are unread. A repeat takes the place of a message
        that is still unread.

        A message whose ``ack_wait`` ran out while it was unread is passed over, and comes again.
        With ``max_messages`` or a push consumer, the unread are kept alive for as long as you
        receive messages or call ``in_progress``.

        Reading carries on across reconnects, restarts and elections. It raises
        `ConsumerNotFound` or `StreamNotFound` once either is deleted.
        """
        if max_messages is not None:
            require_count("max_messages", max_messages, minimum=0)
        check_limits(max_messages or MAX_PREFETCH, max_bytes, heartbeat)
        selector = self._selector(group, min_pending, min_ack_pending, priority)
        inbox = self._inbox(max_messages or MAX_PREFETCH, max_bytes, heartbeat)
        source: Source = Pusher(inbox, is_own=False) if self._is_push else Puller(inbox, selector)
        prefetch: Prefetch
        if isinstance(source, Puller) and max_messages is None and inbox.attempts is None:
            prefetch = pace = PacedPrefetch(inbox.ack_wait)
            source.on_round_trip = pace.note_round_trip
            order = AnyOrder(inbox, self._stranded, when_stale="hand_back")
        else:
            prefetch = FixedPrefetch(inbox.max_messages if self._is_push else max_messages or 0)
            order = AnyOrder(inbox, self._stranded, when_stale="renew")
        return Messages(Reader(self.name, inbox, source, prefetch, order), order)

    def _jobs(self, options: Options) -> Jobs[Delivery]:
        if isinstance(options.dead_letter, str):
            encode_subject(options.dead_letter, role="dead_letter")
        if self._info.config.ack_policy == "all":
            raise ValueError(
                "with ack_policy='all', one job's ack would cover others that are running or are "
                "to be retried: use a consumer with ack_policy='explicit'"
            )

        def open_reader(info: ConsumerInfo) -> tuple[MessageChannel, Reader]:
            consumer: Consumer = self if info is self._info else Consumer(self._api, info)
            return consumer._workers_reader(options.most_running)

        return ConsumerJobs(self._info, open_reader, options)

    def _workers_reader(self, concurrency: int) -> tuple[MessageChannel, Reader]:
        source: Source
        prefetch: Prefetch
        if self._is_push:
            inbox = self._inbox(concurrency, DEFAULT_BYTES, DEFAULT_HEARTBEAT)
            source, prefetch = Pusher(inbox, is_own=False), FixedPrefetch(concurrency)
        else:
            # Jobs that may wait out a long ack_wait need no quicker watch on a silent server.
            slowest = min((self._info.config.ack_wait or 0) / 6, _SLOWEST_HEARTBEAT)
            inbox = self._inbox(concurrency, DEFAULT_BYTES, max(DEFAULT_HEARTBEAT, slowest))
            source = Puller(inbox, self._selector(None, None, None, None))
            prefetch = WorkerPrefetch()
        order = AnyOrder(inbox, self._stranded)
        reader = Reader(self.name, inbox, source, prefetch, order)
        return Messages(reader, order), reader

    @property
    def _is_push(self) -> bool:
        return bool(self._info.config.deliver_subject)

    def _inbox(self, max_messages: int, max_bytes: int, heartbeat: float) -> ConsumerInbox:
        inbox = ConsumerInbox(
            self._api, max_messages=max_messages, max_bytes=max_bytes, heartbeat=heartbeat
        )
        inbox.info = self._info
        return inbox

    def _selector(
        self,
        group: str | None,
        min_pending: int | None,
        min_ack_pending: int | None,
        priority: int | None,
    ) -> Json:
        """Check the priority options here, since a server ignores those it has no use for."""
        groups, policy = self._info.config.priority_groups or [], self._info.config.priority_policy
        selector: Json = {}
        if group is None and len(groups) == 1:
            group = groups[0]
        if group is not None or groups:
            if group not in groups:
                raise ValueError(f"group must be one of the consumer's {groups}, not {group!r}")
            selector["group"] = group
        for name, value, needed in (
            ("min_pending", min_pending, "overflow"),
            ("min_ack_pending", min_ack_pending, "overflow"),
            ("priority", priority, "prioritized"),
        ):
            if value is not None:
                if policy != needed:
                    raise ValueError(f"{name} needs a consumer with priority_policy={needed!r}")
                selector[name] = value
        return selector

    def __repr__(self) -> str:
        return f"<Consumer {self.name!r} of {self.stream!r}>"
