"""Pull requests and their accounting, beneath `fetch`, `consume` and `ordered`.

A `Puller` has at most one pull open, and each pull is limited in messages and in bytes, so the
server can never send more than was asked for. It has no task: it moves only when its owner
calls it or the reader brings a message, and every call may be cancelled and made again.
"""

import enum
import itertools
import math
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import trio

from ..._common.errors import (
    BudgetExceeded,
    Disconnected,
    MoonlinkError,
    PermissionDenied,
    SlowConsumer,
    SubscriptionClosed,
    Timeout,
    restate,
)
from ..._engine.tickets import Ticket
from .._core.inbox import Inbox
from .._core.message import Msg
from .api import PARTING_WAIT, Api, encode, endpoint
from .errors import ConsumerNotFound, JetStreamError
from .info import ConsumerInfo
from .mapping import Json, load, nanoseconds
from .message import JetStreamMsg

DEFAULT_BYTES = 8 * 2**20
DEFAULT_HEARTBEAT = 5.0
GRACE = 1.0
"""How long past its expiry a pull's last word is awaited."""

_HEARTBEATS_PER_PULL = 6
_ROOM_FOR_STRAYS = 64
_LARGEST_MESSAGE = 65 * 2**20
_PERMISSION_CHECK = 0.25
_DEFAULT_ACK_WAIT = 30.0
_SETTLING = 0.1
_PIN = "Nats-Pin-Id"


class Ending(enum.Enum):
    """Why the last pull is over."""

    SERVED = enum.auto()
    """It did its job, or lost its pin: the next can follow at once."""
    EXHAUSTED = enum.auto()
    """It expired, or would not wait."""
    TOO_LARGE = enum.auto()
    """The very first message did not fit."""
    INTERRUPTED = enum.auto()
    """Something is amiss, and the consumer may be gone."""
    DELETED = enum.auto()
    REFUSED = enum.auto()
    """Repeating it is useless."""


@dataclass(slots=True)
class _Pull:
    inbox: str
    ticket: Ticket
    batch: int
    max_bytes: int | None
    patience: float
    """How long the server may be silent about it."""
    owed: int
    """Messages that may still come."""
    ending: Ending = Ending.SERVED


class Puller:
    """The messages received from one consumer, and the pull that brings more."""

    def __init__(
        self,
        api: Api,
        info: ConsumerInfo,
        *,
        max_messages: int,
        max_bytes: int,
        heartbeat: float,
        selector: Json,
    ) -> None:
        self.api = api
        self.info = info
        self.max_messages = max_messages
        self.max_bytes = max_bytes
        self.messages: deque[JetStreamMsg] = deque()
        self.held_bytes = 0
        self.pin: str | None = None
        self.pull: _Pull | None = None
        self.inbox: Inbox | None = None
        self.ending = Ending.SERVED
        self.status = ""
        """The server's words for the last ending."""
        self._most_messages = max_messages + _ROOM_FOR_STRAYS
        self._most_bytes = max_bytes + _LARGEST_MESSAGE
        self._heartbeat = heartbeat
        self._selector = selector
        self._bytes_since_pull = 0
        self._has_heard = False
        self._pull_numbers = itertools.count()
        self._silent_at = 0.0
        self._retiring = False
        self._past_snapshot = info.config.deliver_policy != "last_per_subject"
        self._largest = 0

    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        """Open a fresh inbox, which no earlier pull can reach."""
        self.inbox = await self.api.nc._open_inbox(self.absorb, timeout, drains=drains)

    def unsubscribe(self) -> None:
        """Drop the inbox and its pull."""
        inbox, self.inbox, self.pull, self._retiring = self.inbox, None, None, False
        if inbox is not None:
            inbox.leave()

    async def ask(
        self, batch: int, max_bytes: int | None, seconds: float = float("inf"), wait: bool = True
    ) -> None:
        """Open a pull for at most this much and this long."""
        subject, request, inbox = self._prepare(batch, max_bytes, seconds, wait)
        ticket = await self.api.publish(subject, encode(request), reply=inbox)
        self._opened(request, inbox, ticket)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        """Open a pull if the client can take it now. If not, `ask` will find out why."""
        subject, request, inbox = self._prepare(batch, max_bytes, float("inf"), True)
        with suppress(MoonlinkError):
            ticket = self.api.publish_nowait(subject, encode(request), reply=inbox)
            self._opened(request, inbox, ticket)

    def _prepare(
        self, batch: int, max_bytes: int | None, seconds: float, wait: bool
    ) -> tuple[str, Json, str]:
        assert self.inbox is not None
        config = self.info.config
        if max_bytes is not None and self._in_snapshot():
            batch = min(batch, max_bytes // (self._largest or self.api.nc.max_payload)) or 1
            max_bytes = None
        request = self._selector | {
            "batch": min(batch, config.max_batch or batch),
            "max_bytes": max_bytes and min(max_bytes, config.max_bytes or max_bytes),
            "id": self.pin,
        }
        if wait:
            seconds = min(
                seconds,
                self._heartbeat * _HEARTBEATS_PER_PULL,
                config.max_expires or seconds,
                (config.priority_timeout or 2 * seconds) / 2,  # only a new pull renews the pin
            )
            request["expires"] = max(nanoseconds(seconds), 1)
            if seconds > 2 * self._heartbeat:
                request["idle_heartbeat"] = nanoseconds(self._heartbeat)
        else:
            request["no_wait"] = True
        path = f"CONSUMER.MSG.NEXT.{self.info.stream_name}.{self.info.name}"
        return (
            f"{self.api.prefix}.{path}",
            request,
            f"{self.inbox.prefix}{next(self._pull_numbers)}",
        )

    def _in_snapshot(self) -> bool:
        """Whether the consumer may still be giving each subject's last message.

        One of those that does not fit a pull's ``max_bytes`` is skipped by the server, for good
        and with no gap in any sequence. So they are pulled by count, judging by the sizes so far.
        """
        return not self._past_snapshot

    def _opened(self, request: Json, inbox: str, ticket: Ticket) -> None:
        if "idle_heartbeat" in request:
            patience = 2 * self._heartbeat
        else:
            patience = request.get("expires", 0) / 1e9 + GRACE
        batch = request["batch"]
        self.pull = _Pull(inbox, ticket, batch, request["max_bytes"], patience, owed=batch)
        self.ending, self._bytes_since_pull = Ending.SERVED, 0
        self._silent_at = trio.current_time() + patience

    async def listen(self) -> None:
        """Wait until the open pull brings something, or is found to be dead.

        Raises what ended the inbox, such as `Disconnected`, having dropped it.
        """
        inbox, pull = self.inbox, self.pull
        assert inbox is not None
        assert pull is not None
        self._note_heard(pull)
        deadline = math.inf if self._retiring else self._silent_at
        if not pull.ticket.done:
            # A denied pull gets no answer. Only its ticket tells.
            deadline = min(deadline, trio.current_time() + _PERMISSION_CHECK)
        is_denied = isinstance(pull.ticket.error, PermissionDenied)
        if (error := pull.ticket.error if is_denied else inbox.ending) is not None:
            retired = self._retiring and isinstance(error, SubscriptionClosed | Disconnected)
            self.unsubscribe()
            if not retired:
                raise restate(error)
            self.ending, self.status = Ending.INTERRUPTED, "the server fell silent"
            return
        with trio.move_on_at(deadline):
            await inbox.wait()
        self._note_heard(pull)
        if trio.current_time() >= self._silent_at:
            self.retire()

    def _note_heard(self, pull: _Pull) -> None:
        if self._has_heard:  # Here, so that the clock is not read for each message.
            self._has_heard, self._silent_at = False, trio.current_time() + pull.patience

    def retire(self) -> None:
        """Close the inbox to a pull that may yet be alive, keeping what is on its way."""
        if self.inbox is not None and self.pull is not None and not self._retiring:
            self._retiring = True
            self.inbox.stop()

    def absorb(self, msg: Msg) -> None:
        """Take in what the reader brings."""
        pull, reply = self.pull, msg.reply
        self._has_heard = True
        # A stored message may bear a status line too. What marks it is its ack subject.
        if reply:
            names = msg.subject + reply
            cost = msg.size + (
                len(names) if names.isascii() else len(names.encode(errors="surrogateescape"))
            )
            if self._selector:
                cost -= self._note_pin(msg)
            self._bytes_since_pull += cost
            # Only a backstop, for pulls that are limited by count alone and for what nobody asked.
            if len(self.messages) >= self._most_messages or (
                self._bytes_since_pull > self._most_bytes and self.held_bytes > self._most_bytes
            ):
                self._overflow()
                return
            self._hold(JetStreamMsg(self.api.nc, msg, reply, cost))
            if pull is None:
                return
            pull.owed -= 1
        elif pull is None:
            return
        elif msg.subject == pull.inbox and msg.status not in (None, 100):
            self._note_ending(pull, msg)
        # Nothing announces the end of a pull that got exactly what it asked for.
        if (pull.owed <= 0 or self._bytes_since_pull == pull.max_bytes) and not self._retiring:
            self.pull, self.ending = None, pull.ending

    def _overflow(self) -> None:
        assert self.inbox is not None
        self.inbox.end(SlowConsumer(f"consumer {self.info.name!r} sent more than was pulled"))

    def _hold(self, msg: JetStreamMsg) -> None:
        self.messages.append(msg)
        self.held_bytes += msg._cost
        if not self._past_snapshot:
            self._largest = max(self._largest, msg._cost)
            self._past_snapshot = msg.metadata.timestamp > self.info.created

    def _note_pin(self, msg: Msg) -> int:
        """Remember the pin, and return its header's size, which the server does not count."""
        pins = msg.headers.get_all(_PIN)
        if not pins or self.info.config.priority_policy != "pinned_client":
            return 0
        self.pin = pins[-1]
        block = len("NATS/1.0\r\n\r\n") if len(msg.headers) == 1 else 0
        return block + len(f"{_PIN}: {self.pin}\r\n")

    def _note_ending(self, pull: _Pull, msg: Msg) -> None:
        text = msg.description.lower()
        unserved = msg.headers.get("Nats-Pending-Messages", "")
        # On a replicated consumer the status can overtake messages, so its count is trusted.
        pull.owed = pull.owed - int(unserved) if unserved.isdecimal() else 0
        self.status = f"{msg.status} {msg.description}".strip()
        if msg.status in (404, 408):
            pull.ending = Ending.EXHAUSTED
        elif msg.status == 423:
            self.pin = None
        elif "exceeds maxbytes" in text:
            if unserved == str(pull.batch):
                pull.ending = Ending.TOO_LARGE
        elif "consumer deleted" in text:
            pull.ending = Ending.DELETED
        elif msg.status in (400, 412) or "push based" in text:
            pull.ending = Ending.REFUSED
        elif "batch completed" not in text:
            pull.ending, pull.owed = Ending.INTERRUPTED, 0

    async def inspect(self) -> None:
        """Raise if the last ending is final. Otherwise, learn the consumer's present limits."""
        stream, name = self.info.stream_name, self.info.name
        if self.ending is Ending.REFUSED:
            raise JetStreamError(
                f"consumer {name!r} of {stream!r} refused a pull: {self.status}",
                code=int(self.status[:3]),
            )
        try:
            reply = await self.api.call(endpoint("CONSUMER.INFO", stream, name))
            self.info = load(reply, ConsumerInfo)
        except MoonlinkError as error:
            if not is_transient(error):
                raise
        if self.ending is Ending.DELETED:
            raise ConsumerNotFound(
                f"consumer {name!r} of {stream!r} was deleted", code=404, err_code=10014
            )
        self.ending = Ending.SERVED

    async def finish(self) -> None:
        """End the open pull and collect what it still brings, even under cancellation."""
        try:
            if self.pull is not None and self.attempts is not None:
                # What the server is sending just as the inbox closes is lost, and may have had
                # its last attempt. So a pull that is young or busy gets a moment to finish.
                self._note_heard(self.pull)
                quiet_at = self._silent_at - self.pull.patience + _SETTLING
                with trio.move_on_at(quiet_at, shield=True), suppress(MoonlinkError):
                    while self.pull is not None:
                        await self.listen()
            if self.inbox is not None and self.pull is not None:
                with trio.move_on_after(PARTING_WAIT, shield=True), suppress(MoonlinkError):
                    self.retire()
                    while self.pull is not None:
                        await self.listen()
        finally:
            self.unsubscribe()

    def take(self) -> JetStreamMsg:
        msg = self.messages.popleft()
        self.held_bytes -= msg._cost
        return msg

    def adopt(self, spare: deque[JetStreamMsg]) -> None:
        """Start with as many messages as fit from those that an earlier reader left."""
        while spare and len(self.messages) < self.max_messages:
            if self.messages and self.held_bytes + spare[0]._cost > self.max_bytes:
                break
            self.held_bytes += spare[0]._cost
            self.messages.append(spare.popleft())

    @property
    def attempts(self) -> int | None:
        """How often the server delivers one message at most, if there is a limit."""
        config = self.info.config
        limit = 1 if config.ack_policy == "none" else config.max_deliver or -1
        return limit if limit > 0 else None

    @property
    def ack_wait(self) -> float:
        """The least time that the server gives for an acknowledgement."""
        config = self.info.config
        return min(
            [config.ack_wait or _DEFAULT_ACK_WAIT, *(each for each in config.backoff or () if each)]
        )

    def hand_back(self, sparing: int = 0) -> None:
        """Have unread messages delivered again at once. Those that never would be stay here.

        So do the first ``sparing``.
        """
        attempts = self.attempts
        for place, msg in enumerate([self.take() for _ in range(len(self.messages))]):
            if place < sparing or (attempts is not None and attempts <= msg.metadata.num_delivered):
                self.messages.append(msg)
                self.held_bytes += msg._cost
            else:
                with suppress(MoonlinkError):  # then ack_wait brings it back
                    self.api.publish_nowait(msg._reply, b"-NAK")

    def give_up_unread(self, spare: deque[JetStreamMsg]) -> str | None:
        """Hand back what can be, and return what the user must be told of the rest."""
        self.hand_back()
        kept = [self.take() for _ in range(len(self.messages))]
        if not kept:
            return None
        spare.extendleft(reversed(kept))
        return (
            f"consumer {self.info.name!r} of {self.info.stream_name!r} will not deliver these "
            f"unread messages again: stream sequences {[msg.metadata.stream_seq for msg in kept]}. "
            "Only the next fetch or consume on the same Consumer object still gets them"
        )


def is_transient(error: MoonlinkError) -> bool:
    """Whether a restart, an election or a burst explains the error, so that it may pass."""
    if isinstance(error, JetStreamError):
        # 10005: no server to place it on. 10118 and 10119: its server is offline.
        return error.code == 503 or error.err_code in (10005, 10118, 10119)
    return isinstance(error, Disconnected | Timeout | BudgetExceeded | SlowConsumer)
