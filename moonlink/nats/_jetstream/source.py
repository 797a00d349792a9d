"""Where a reader's messages come from: an inbox, the messages held, and one open request.

A source has no task. It moves only when its owner calls it or the connection's reader brings a
message, and every call may be cancelled and made again. `Puller` and `Pusher` are its two kinds.
"""

import enum
import math
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from dataclasses import dataclass

import trio

from ..._common.errors import (
    Disconnected,
    MoonlinkError,
    PermissionDenied,
    SlowConsumer,
    SubscriptionClosed,
    restate,
)
from ..._engine.tickets import Ticket
from .._core.inbox import Inbox
from .._core.message import Msg
from .api import PARTING_WAIT, Api, endpoint
from .errors import ConsumerNotFound, JetStreamError, is_transient
from .info import ConsumerInfo
from .mapping import load
from .message import JetStreamMsg

DEFAULT_BYTES = 8 * 2**20
DEFAULT_HEARTBEAT = 5.0

_ROOM_FOR_STRAYS = 64
_LARGEST_MESSAGE = 65 * 2**20
_PERMISSION_CHECK = 0.25
_DEFAULT_ACK_WAIT = 30.0
_SETTLING = 0.1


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
    QUIET = enum.auto()
    """Nothing has come from a consumer that need not send heartbeats. It may be gone."""
    DELETED = enum.auto()
    REFUSED = enum.auto()
    """Repeating it is useless."""


@dataclass(slots=True, kw_only=True)
class Pull:
    """The server's leave to send. A push consumer's lasts until its next flow-control request."""

    patience: float
    """How long the server may be silent about it."""
    ticket: Ticket | None = None
    inbox: str = ""
    batch: int = 0
    max_bytes: int | None = None
    owed: float = math.inf
    """Messages that may still come."""
    ending: Ending = Ending.SERVED


class Source(ABC):
    pin: str | None = None

    def __init__(
        self, api: Api, info: ConsumerInfo, *, max_messages: int, max_bytes: int, heartbeat: float
    ) -> None:
        self.api = api
        self.info = info
        self.max_messages = max_messages
        self.max_bytes = max_bytes
        self.messages: deque[JetStreamMsg] = deque()
        self.held_bytes = 0
        self.pull: Pull | None = None
        self.inbox: Inbox | None = None
        self.ending = Ending.SERVED
        self.status = ""
        """The server's words for the last ending."""
        self._most_messages: float = max_messages + _ROOM_FOR_STRAYS
        self._most_bytes: float = max_bytes + _LARGEST_MESSAGE
        self._heartbeat = heartbeat
        self._bytes_since_pull = 0
        self._has_heard = False
        self._silent_at = 0.0
        self._retiring = False

    @abstractmethod
    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        """Open an inbox."""

    @abstractmethod
    async def ask(self, batch: int, max_bytes: int | None) -> None:
        """Open a pull, for at most this much if the server can be held to that."""

    @abstractmethod
    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        """Open a pull if the client can take it now. If not, `ask` will find out why."""

    @abstractmethod
    def absorb(self, msg: Msg) -> None:
        """Take in what the reader brings."""

    @abstractmethod
    def says_idle(self, msg: Msg) -> bool:
        """Whether it tells that the server has had nothing to send for a while."""

    def unsubscribe(self) -> None:
        """Drop the inbox and its pull."""
        inbox, self.inbox, self._retiring = self.inbox, None, False
        self._close_pull(self.ending)
        if inbox is not None:
            inbox.leave()

    def _open_pull(self, pull: Pull) -> None:
        self.pull, self.ending, self._bytes_since_pull = pull, Ending.SERVED, 0
        self._silent_at = trio.current_time() + pull.patience

    def _close_pull(self, ending: Ending) -> None:
        self.pull, self.ending = None, ending

    async def listen(self) -> None:
        """Wait until the open pull brings something, or is found to be dead.

        Raises what ended the inbox, such as `Disconnected`, having dropped it.
        """
        inbox, pull = self.inbox, self.pull
        assert inbox is not None
        assert pull is not None
        self._note_heard(pull)
        deadline = math.inf if self._retiring else self._silent_at
        refusal = None if pull.ticket is None else pull.ticket.error
        if pull.ticket is not None and not pull.ticket.done:
            # A denied pull gets no answer. Only its ticket tells.
            deadline = min(deadline, trio.current_time() + _PERMISSION_CHECK)
        error = refusal if isinstance(refusal, PermissionDenied) else inbox.ending
        if error is not None:
            retired = self._retiring and isinstance(error, SubscriptionClosed | Disconnected)
            self.unsubscribe()
            if not retired:
                raise restate(error)
            self.ending, self.status = Ending.INTERRUPTED, "the server fell silent"
            return
        with trio.move_on_at(deadline):
            await inbox.wait()
        self._note_heard(pull)
        if trio.current_time() >= self._silent_at and self.pull is pull:
            self._give_up_pull()

    def _give_up_pull(self) -> None:
        self.retire()

    def _note_heard(self, pull: Pull) -> None:
        if self._has_heard:  # Here, so that the clock is not read for each message.
            self._has_heard, self._silent_at = False, trio.current_time() + pull.patience

    def retire(self) -> None:
        """Close the inbox to a pull that may yet be alive, keeping what is on its way."""
        if self.inbox is not None and self.pull is not None and not self._retiring:
            self._retiring = True
            self.inbox.stop()

    def _admit(self, msg: Msg, reply: str, uncounted: int = 0) -> None:
        names = msg.subject + reply
        size = len(names) if names.isascii() else len(names.encode(errors="surrogateescape"))
        cost = msg.size + size - uncounted
        self._bytes_since_pull += cost
        # Only a backstop, for pulls that are limited by count alone and for what nobody asked.
        if len(self.messages) >= self._most_messages or (
            self._bytes_since_pull > self._most_bytes and self.held_bytes > self._most_bytes
        ):
            assert self.inbox is not None
            self.inbox.end(self._overflow())
        else:
            self._hold(JetStreamMsg(self.api.nc, msg, reply, cost))

    def _overflow(self) -> MoonlinkError:
        return SlowConsumer(f"consumer {self.info.name!r} sent more than was pulled")

    def _hold(self, msg: JetStreamMsg) -> None:
        self.messages.append(msg)
        self.held_bytes += msg._cost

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
