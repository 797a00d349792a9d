"""Where a reader's messages come from: pull requests, or a consumer that pushes."""

import itertools
import logging
import math
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import trio

from ..._common.errors import MoonlinkError, SlowConsumer
from ..._engine.parcel import Ticket
from .._core.message import Msg
from .._wire.encoder import answer_head
from .api import encode, endpoint
from .config import ConsumerInfo
from .errors import ConsumerNotFound, JetStreamError
from .inbox import DEFAULT_BYTES, LARGEST_MESSAGE, ConsumerInbox, Ending, Request
from .mapping import Json, load, nanoseconds
from .message import ACK_PREFIX, Delivery, ack_tokens, count_in

# Pull requests and their accounting, and the pulls that make up one `Consumer.fetch`.
#
# A `Puller` has at most one pull open, and each pull is limited in messages and in bytes, so the
# server can never send more than was asked for.


GRACE = 1.0
"""How long past its expiry a pull's last word is awaited."""

_HEARTBEATS_PER_PULL = 6
_BACKLOG_PULL = 1.0
_SHORT_PULL = 0.25
_SHORT_HEARTBEAT = 0.02
_SHORTEST_PULL = 0.01  # or it could expire before the server has looked at it
_RETRY_PAUSE = 0.1
_LEAST_WAITING_BYTES = 16 * 2**10
_ROOM_FOR_STRAYS = 64
_PIN = "Nats-Pin-Id"


class _Limits(NamedTuple):
    batch: int
    max_bytes: int | None
    reserved: int | None
    """The bytes that may come, or `None` for one message that has to wait its turn."""
    for_backlog: bool = True


class Puller:
    def __init__(self, inbox: ConsumerInbox, selector: Json | None = None) -> None:
        self.pin: str | None = None
        self.largest = 0
        """The size that no message is expected to exceed."""
        self.snapshot_size: int | None = None
        """How many messages make up the snapshot, if the consumer is this reader's own."""
        self.is_catching_up: Callable[[], bool] = lambda: False
        """Whether the owner must hear soon that there is nothing to deliver."""
        self.on_round_trip: Callable[[float], None] | None = None
        self._inbox = inbox
        self._api = inbox.api
        self._selector = selector or {}
        self._pull_numbers = itertools.count()
        self._is_past_snapshot = False
        self._no_wait_expiry: float | None = None
        self._asked_bytes: int | None = None  # The limit that the last pull really had.
        self._timed_from: float | None = None
        self._replies = 0
        self._last_reply = ""

    # Asking.

    async def subscribe(self) -> None:
        await self._inbox.subscribe()

    async def ask(
        self, batch: int, max_bytes: int | None, seconds: float = math.inf, wait: bool = True
    ) -> None:
        inbox, budget = self._inbox, self._api.pull_budget
        limits, reply = self._limits(batch, max_bytes), self._next_reply()
        try:
            if limits.reserved is None:
                await budget.reserve_one(inbox, self._api.nc.max_payload, 2 * inbox.heartbeat)
                seconds = min(seconds, _SHORT_PULL)  # Others wait for their turn.
            subject, body, pull = self._compose(limits, reply, seconds, wait)
            if limits.reserved is not None:
                budget.reserve(inbox, limits.reserved, limits.for_backlog)
            pull.ticket = await inbox.sender.publish(subject, body, reply, None, tracked=False)
        except BaseException:
            budget.release(inbox)
            raise
        self._open(pull)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        limits, reply = self._limits(batch, max_bytes), self._next_reply()
        if limits.reserved is not None:
            subject, body, pull = self._compose(limits, reply, math.inf, wait=True)
            with suppress(MoonlinkError):
                pull.ticket = self._api.publish_nowait(subject, body, reply=reply)
                self._api.pull_budget.reserve(self._inbox, limits.reserved, limits.for_backlog)
                self._open(pull)

    def _next_reply(self) -> str:
        assert self._inbox.subscription is not None
        return f"{self._inbox.subscription.prefix}{next(self._pull_numbers)}"

    def _open(self, pull: Request) -> None:
        # Only a pull that can be served at once shows the round trip.
        is_timed = self.on_round_trip is not None and self._pending()
        self._timed_from = self._inbox.now() if is_timed else None
        self._asked_bytes, self._replies = pull.max_bytes, 0
        self._inbox.open_request(pull)

    def _limits(self, batch: int, max_bytes: int | None) -> _Limits:
        inbox, budget = self._inbox, self._api.pull_budget
        config = inbox.info.config
        batch = 1 if self._api.has_one_reply else min(batch, config.max_batch or batch)
        if max_bytes is not None:
            max_bytes = min(max_bytes, config.max_bytes or max_bytes)
        if max_bytes is None or inbox.ending is Ending.TOO_LARGE:
            return _Limits(1, max_bytes, None)
        for_backlog = True
        if budget.is_shared:  # A pull that stays open must not sit on much of it.
            if pending := self._pending():
                batch = min(batch, pending)
            else:
                likely = max(self.largest, inbox.bytes_since_request) * 2
                for_backlog, max_bytes = False, min(max_bytes, max(likely, _LEAST_WAITING_BYTES))
        size = min(max_bytes, budget.share(for_backlog))
        if not self._is_in_snapshot():
            return _Limits(batch, size, size, for_backlog)
        fitting = size // (self.largest or self._api.nc.max_payload)
        return _Limits(min(batch, fitting) or 1, None, size if fitting else None, for_backlog)

    def _pending(self) -> int:
        """Return how many messages the server had ready, when it last said."""
        if self._inbox.ending is Ending.EXHAUSTED:
            return 0
        with suppress(ValueError):  # There may have been no message yet, or a stray.
            return int(ack_tokens(self._last_reply)[7])
        return self._inbox.info.num_pending

    def _is_in_snapshot(self) -> bool:
        """Whether the consumer may still be giving each subject's last message.

        One of those that does not fit a pull's ``max_bytes`` is skipped by the server, for good
        and with no gap in any sequence. So they are pulled by count, judging by the sizes so far.
        """
        info = self._inbox.info
        if self._is_past_snapshot or info.config.deliver_policy != "last_per_subject":
            return False
        *_, delivered, stored_at, _ = ack_tokens(self._last_reply)
        if self.snapshot_size is not None:
            self._is_past_snapshot = (count_in(delivered) or 0) >= self.snapshot_size
        else:
            self._is_past_snapshot = (count_in(stored_at) or 0) / 1e9 > info.created.timestamp()
        return not self._is_past_snapshot

    def _compose(
        self, limits: _Limits, reply: str, seconds: float, wait: bool
    ) -> tuple[str, bytes, Request]:
        """Return a pull's subject, its body and its record."""
        info, silence_limit = self._inbox.info, GRACE
        body = {"batch": limits.batch, "max_bytes": limits.max_bytes, "id": self.pin}
        fields: Json = body | self._selector
        if wait:
            seconds, heartbeat, silence_limit = self._timing(limits, seconds)
            fields["expires"] = max(nanoseconds(seconds), 1)
            fields["idle_heartbeat"] = heartbeat and nanoseconds(heartbeat)
        else:
            fields["no_wait"] = True
            fields["expires"] = self._no_wait_expiry and nanoseconds(self._no_wait_expiry)
        pull = Request(
            silence_limit=silence_limit,
            reply=reply,
            batch=limits.batch,
            max_bytes=limits.max_bytes,
            owed=limits.batch,
            expires_at=self._inbox.now() + (seconds if wait else 0),
        )
        subject = f"{self._api.prefix}.CONSUMER.MSG.NEXT.{info.stream_name}.{info.name}"
        return subject, encode(fields), pull

    def _timing(self, limits: _Limits, seconds: float) -> tuple[float, float | None, float]:
        """Return a waiting pull's expiry, its heartbeat, and how long it may be silent."""
        api, config, usual = self._api, self._inbox.info.config, self._inbox.heartbeat
        heartbeat = usual
        # A short pull has more than one reply, whatever becomes of it.
        is_trial = api.has_one_reply is None
        if is_trial or self.is_catching_up():
            seconds, heartbeat = min(seconds, _SHORT_PULL), min(heartbeat, _SHORT_HEARTBEAT)
        seconds = min(
            seconds,
            usual * (2 if api.has_one_reply else _HEARTBEATS_PER_PULL),
            config.max_expires or seconds,
            (config.priority_timeout or 2 * seconds) / 2,  # only a new pull renews the pin
        )
        beats = seconds > 2 * heartbeat and not api.has_one_reply
        silence_limit = 2 * usual if beats and not is_trial else seconds + GRACE
        if limits.for_backlog and api.pull_budget.is_shared:  # Others may have read the backlog.
            seconds = min(seconds, _BACKLOG_PULL, silence_limit / 2 if beats else seconds)
        return seconds, heartbeat if beats and seconds > 2 * heartbeat else None, silence_limit

    # Hearing.

    async def listen(self) -> None:
        api = self._api
        if await self._inbox.listen():
            return
        if api.has_one_reply is None and self._replies == 1:
            api.has_one_reply = True
            api.reports.log(
                "OneReply",
                logging.WARNING,
                f"each pull under {api.prefix} gets one reply, so messages are fetched one "
                "by one: give the export of $JS.API.> the setting 'response_type: stream'",
            )
        self._inbox.begin_unsubscribing()

    def says_idle(self, msg: Msg) -> bool:
        return not msg.reply and msg.status == 408 and self._inbox.ending is Ending.EXHAUSTED

    def absorb(self, msg: Msg) -> Delivery | None:
        inbox = self._inbox
        pull, reply = inbox.request, msg.reply
        inbox.heard_at = inbox.now()
        if self._api.has_one_reply is None:
            self._replies += 1
            if self._replies > 1:
                self._api.has_one_reply = False
        # A stored message may bear a status line too. What marks it is its ack subject.
        if not reply:
            if pull is not None and msg.subject == pull.reply and msg.status not in (None, 100):
                self._note_ending(pull, msg)
            return None
        delivery = inbox.make_message(msg, reply, self._note_pin(msg) if self._selector else 0)
        if (pull is None or inbox.unread_bytes > inbox.max_bytes) and self._is_flooded():
            return None
        self._last_reply = reply
        if delivery.size > self.largest:
            self.largest = delivery.size
        if self._timed_from is not None and self.on_round_trip is not None:
            self.on_round_trip(inbox.heard_at - self._timed_from)
            self._timed_from = None
        if pull is not None:
            pull.owed -= 1
            # Nothing announces the end of a pull that got exactly what it asked for.
            if pull.owed <= 0 or inbox.bytes_since_request == pull.max_bytes:
                self._close(pull)
        return delivery

    def _close(self, pull: Request) -> None:
        if not self._inbox.is_unsubscribing:  # Then it lasts as long as the subscription.
            self._inbox.close_request(pull.ending)

    def _is_flooded(self) -> bool:
        """Only a backstop, for pulls that are limited by count alone and for what nobody asked."""
        inbox = self._inbox
        excess = min(inbox.bytes_since_request, inbox.unread_bytes) - inbox.max_bytes
        if len(inbox.unread) < inbox.max_messages + _ROOM_FOR_STRAYS and excess <= LARGEST_MESSAGE:
            return False
        assert inbox.subscription is not None
        error = SlowConsumer(f"consumer {inbox.info.name!r} sent more than was pulled")
        inbox.subscription.end(error)
        return True

    def _note_pin(self, msg: Msg) -> int:
        """Remember the pin, and return its header's size, which the server does not count."""
        pins = msg.headers.get_all(_PIN)
        if not pins or self._inbox.info.config.priority_policy != "pinned_client":
            return 0
        self.pin = pins[-1]
        block = len("NATS/1.0\r\n\r\n") if len(msg.headers) == 1 else 0
        return block + len(f"{_PIN}: {self.pin}\r\n")

    def _note_ending(self, pull: Request, msg: Msg) -> None:
        text = msg.description.lower()
        unserved = count_in(msg.headers.get("Nats-Pending-Messages", ""))
        # On a replicated consumer the status can overtake messages, so its count is trusted.
        pull.owed = 0 if unserved is None else pull.owed - unserved
        self._inbox.status = f"{msg.status} {msg.description}".strip()
        if msg.status in (404, 408):
            pull.ending = Ending.EXHAUSTED
        elif msg.status == 423:
            self.pin = None
        elif "exceeds maxbytes" in text:
            if unserved == pull.batch:
                pull.ending = Ending.TOO_LARGE
        elif "consumer deleted" in text:
            pull.ending = Ending.DELETED
        elif msg.status in (400, 412) or "push based" in text:
            pull.ending = Ending.REFUSED
        elif "batch completed" not in text:
            pull.ending, pull.owed = Ending.INTERRUPTED, 0
        if pull.owed <= 0:
            self._close(pull)

    # Fetching a batch.

    async def fetch(
        self, deadline: float, max_bytes: int | None, at_least: int | None, *, wait: bool
    ) -> None:
        """Fill the inbox, as far as these limits allow."""
        unread, most = self._inbox.unread, self._inbox.max_messages
        if at_least is not None:  # Or max_ack_pending could leave the pull with no answer.
            self._no_wait_expiry = _SHORTEST_PULL
        await self._fill(most, deadline, max_bytes, wait=wait and at_least is None)
        if at_least is not None and len(unread) < at_least:
            # A pull for all of them would stay open, and what it then brought would go unread.
            await self._fill(at_least, deadline, max_bytes, wait=True)
            if len(unread) >= at_least and self._pending():
                await self._fill(most, deadline, max_bytes, wait=False)

    async def _fill(self, goal: int, deadline: float, max_bytes: int | None, *, wait: bool) -> None:
        """Pull until the batch is complete. No single pull is large enough to flood the socket."""
        inbox, asked = self._inbox, self._asked_bytes or 0
        while inbox.subscription is not None and (wanted := goal - len(inbox.unread)) > 0:
            room = DEFAULT_BYTES if max_bytes is None else max_bytes - inbox.unread_bytes
            seconds = max(deadline - trio.current_time(), _SHORTEST_PULL)
            if room <= 0:
                return
            if inbox.ending is not Ending.TOO_LARGE:
                await self.ask(wanted, min(room, DEFAULT_BYTES), seconds, wait)
                asked = self._asked_bytes or 0
            elif max_bytes is None:
                await self.ask(1, None, seconds, wait)
            elif asked < room:
                asked = room
                await self.ask(1, room, seconds, wait)
            else:
                return
            while inbox.request is not None:
                await self.listen()
            if inbox.ending in (Ending.INTERRUPTED, Ending.DELETED, Ending.REFUSED):
                await inbox.check_consumer()
                if inbox.subscription is None or not wait:
                    return
                await trio.sleep(_RETRY_PAUSE)
            if trio.current_time() >= deadline or (inbox.ending is Ending.EXHAUSTED and not wait):
                return


# A consumer that sends unasked. Its flow control is answered only as messages are read.


_MOST_UNCONTROLLED = 65536
_LOOKS_AT_BINDING = 10
_PAUSE = 0.1


class Pusher:
    """``is_own`` says that the reader made the consumer, and that nobody else knows of it."""

    pin = None

    def __init__(self, inbox: ConsumerInbox, *, is_own: bool) -> None:
        self._inbox = inbox
        self._is_own = is_own
        self._address: tuple[str | None, str | None] | None = None  # As last subscribed to.
        self._answer_to: str | None = None

    async def subscribe(self) -> None:
        config = self._inbox.info.config
        is_first = self._address is None
        self._address = config.deliver_subject, config.deliver_group
        if is_first and not (self._is_own or config.deliver_group):
            await self._require_unbound()
        await self._inbox.subscribe(*self._address)

    async def _require_unbound(self) -> None:
        info = self._inbox.info
        path = endpoint("CONSUMER.INFO", info.stream_name, info.name)
        for _ in range(_LOOKS_AT_BINDING):  # The server takes a moment to see a reader leave.
            reply = await self._inbox.api.call(path)
            cluster = load(reply, ConsumerInfo).cluster
            # Until it has a leader, a replica says that it is bound.
            if not reply.get("push_bound") or (cluster is not None and not cluster.leader):
                return
            await trio.sleep(_PAUSE)
        raise JetStreamError(
            f"push consumer {info.name!r} has a reader, and a second would get every message "
            "too: to share them, it needs a deliver_group"
        )

    def follow_consumer(self) -> None:
        """Allow for a consumer that has been changed or replaced."""
        info = self._inbox.info
        if info.config.deliver_subject is None:
            raise ConsumerNotFound(
                f"push consumer {info.name!r} was replaced by a pull consumer",
                code=404,
                err_code=10014,
            )
        if self._address != (info.config.deliver_subject, info.config.deliver_group):
            self._inbox.unsubscribe()

    async def ask(self, batch: int, max_bytes: int | None) -> None:
        ticket = None
        if (subject := self._answer_to) is not None:
            ticket = await self._inbox.sender.send(answer_head(subject), b"", b"", False)
        self._resume(ticket, answered=subject)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        with suppress(MoonlinkError):
            ticket = None
            if (subject := self._answer_to) is not None:
                ticket = self._inbox.sender.send_nowait(answer_head(subject), b"", b"", False)
            self._resume(ticket, answered=subject)

    def _resume(self, ticket: Ticket | None, answered: str | None) -> None:
        if self._answer_to == answered:  # Or else the next request has come meanwhile.
            self._answer_to = None
            # A reader's own consumer beats faster than is needed to show that it is alive.
            interval = (not self._is_own and self._heartbeat) or self._inbox.heartbeat
            self._inbox.open_request(Request(silence_limit=2 * interval, ticket=ticket))

    @property
    def _heartbeat(self) -> float | None:
        config = self._inbox.info.config  # In a group, each goes to only one of the readers.
        return None if config.deliver_group else config.idle_heartbeat

    async def listen(self) -> None:
        inbox = self._inbox
        if await inbox.listen():
            return
        if self._heartbeat or inbox.is_unsubscribing:
            inbox.begin_unsubscribing()
        else:
            inbox.close_request(Ending.QUIET)

    def says_idle(self, msg: Msg) -> bool:
        return msg.status == 100 and not msg.reply and self._answer_to is None

    def absorb(self, msg: Msg) -> Delivery | None:
        inbox = self._inbox
        inbox.heard_at = inbox.now()
        if (reply := msg.reply) and reply.startswith(ACK_PREFIX):
            delivery = inbox.make_message(msg, reply)
            full = len(inbox.unread) >= _MOST_UNCONTROLLED or inbox.unread_bytes > inbox.max_bytes
            return None if full and self._is_flooded() else delivery
        if msg.status == 100:
            # A heartbeat repeats a request that has not been answered.
            if request := msg.reply or msg.headers.get("Nats-Consumer-Stalled"):
                self._answer_to = request
                if not inbox.is_unsubscribing:
                    inbox.close_request(inbox.ending)
        elif "consumer deleted" in msg.description.lower():
            inbox.close_request(Ending.DELETED, f"{msg.status} {msg.description}")
        return None

    def _is_flooded(self) -> bool:
        inbox, config = self._inbox, self._inbox.info.config
        ack_limit = 0 if config.ack_policy == "none" else max(config.max_ack_pending or 0, 0)
        # Flow control bounds bytes alone, and max_ack_pending messages alone. Either will do.
        most = max(_MOST_UNCONTROLLED, 2 * ack_limit)
        too_many = not config.flow_control and len(inbox.unread) >= most
        excess = min(inbox.bytes_since_request, inbox.unread_bytes) - inbox.max_bytes
        if not too_many and (ack_limit or excess <= LARGEST_MESSAGE):
            return False
        report = f"consumer {inbox.info.name!r} pushes faster than it is read"
        advice = ", and messages were dropped: give it flow_control or a max_ack_pending"
        assert inbox.subscription is not None
        inbox.subscription.end(
            SlowConsumer(report) if self._is_own else JetStreamError(report + advice)
        )
        return True
