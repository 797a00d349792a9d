"""Where one consumer's messages arrive: a subscription, one open request, and what is unread.

It has no task. It moves only when its owner calls it or the connection's reader brings a message,
and every call may be cancelled and made again.
"""

import enum
import math
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

import trio

from ..._common.errors import (
    Disconnected,
    MoonlinkError,
    PermissionDenied,
    SubscriptionClosed,
    restate,
)
from ..._engine.parcel import Ticket
from .._core.message import Msg
from .._core.session import Inbox
from .api import PARTING_WAIT, Api, endpoint
from .config import ConsumerInfo
from .errors import ConsumerNotFound, JetStreamError, is_transient
from .mapping import load
from .message import Delivery, ack_tokens

DEFAULT_BYTES = 8 * 2**20
DEFAULT_HEARTBEAT = 5.0
LARGEST_MESSAGE = 65 * 2**20
CANCELLED_WAIT = 2 * PARTING_WAIT
"""How long a reader that is cancelled still waits for the server."""

_PERMISSION_CHECK = 0.25
_DEFAULT_ACK_WAIT = 30.0
_QUIET_BEFORE_CLOSING = 0.1


class Ending(enum.Enum):
    """Why the last request is over."""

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
class Request:
    """A pull, or for a push consumer the time until its next flow-control request."""

    silence_limit: float
    ticket: Ticket | None = None
    reply: str = ""
    batch: int = 0
    max_bytes: int | None = None
    owed: float = math.inf
    """Messages that may still come."""
    expires_at: float = -math.inf
    """The earliest time at which the server lets it expire."""
    ending: Ending = Ending.SERVED


class ConsumerInbox:
    info: ConsumerInfo
    absorb: Callable[[Msg], None]
    """Its owner sets this. The connection's reader calls it with all that arrives."""

    def __init__(self, api: Api, *, max_messages: int, max_bytes: int, heartbeat: float) -> None:
        self.api = api
        self.max_messages = max_messages
        self.max_bytes = max_bytes
        self.heartbeat = heartbeat
        self.unread: deque[Delivery] = deque()
        self.unread_bytes = 0
        self.subscription: Inbox | None = None
        self.request: Request | None = None
        self.bytes_since_request = 0
        self.heard_at = 0.0
        """When the request was opened, or the server last sent something."""
        self.ending = Ending.SERVED
        self.status = ""
        """The server's words for the last ending."""
        self.is_unsubscribing = False
        self._close_at = math.inf
        self._by_sequence: dict[str, Delivery] = {}  # Filled once a message comes again.
        self._first_attempt = " "  # How the ack subject of a first delivery starts, once known.
        connection = api.connection
        self.now, self.pacer = connection.thread_guard.now, connection.pacer
        self.sender, self.tracker = api.sender, connection.tracker

    # The consumer.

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

    async def check_consumer(self) -> None:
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

    # The unread messages.

    def make_message(self, msg: Msg, reply: str, uncounted: int = 0) -> Delivery:
        names = msg.subject + reply
        size = len(names) if names.isascii() else len(names.encode(errors="surrogateescape"))
        size += msg.size - uncounted
        self.bytes_since_request += size
        return Delivery(self.api, msg, reply, size, self.heard_at)

    def append(self, msg: Delivery) -> None:
        self.unread.append(msg)
        self.unread_bytes += msg.size

    def append_or_replace(self, msg: Delivery) -> None:
        """A repeat of a message that is still unread takes that one's place."""
        if not self._by_sequence and msg.ack_subject.startswith(self._first_attempt):
            self.unread.append(msg)
            self.unread_bytes += msg.size
            return
        _, _, _, deliveries, sequence, *rest = ack_tokens(msg.ack_subject)
        if deliveries == "1":
            self._first_attempt = msg.ack_subject.rpartition(".".join([sequence, *rest]))[0]
        elif not self._by_sequence:
            self._by_sequence = {ack_tokens(each.ack_subject)[4]: each for each in self.unread}
        first = self._by_sequence.setdefault(sequence, msg) if self._by_sequence else msg
        if first is msg:
            self.append(msg)
        else:
            first.ack_subject = msg.ack_subject
            first.received_at = msg.received_at

    def popleft(self) -> Delivery:
        msg = self.unread.popleft()
        self.unread_bytes -= msg.size
        if self._by_sequence:
            self._by_sequence.pop(ack_tokens(msg.ack_subject)[4], None)
        return msg

    def pop_all(self) -> list[Delivery]:
        return [self.popleft() for _ in range(len(self.unread))]

    # The subscription and its request.

    async def subscribe(
        self,
        subject: str | None = None,
        queue: str | None = None,
        *,
        timeout: float = math.inf,
        drains: bool = False,
    ) -> None:
        """With no subject it takes a fresh one, which no earlier pull can reach."""
        self.subscription = await self.api.internals.open_inbox(
            self.absorb, timeout, drains=drains, subject=subject, queue=queue
        )
        self.subscription.on_end = lambda: self.api.pull_budget.release(self)

    def unsubscribe(self) -> None:
        """Drop the subscription and its request, with whatever is on its way."""
        subscription, self.subscription, self.is_unsubscribing = self.subscription, None, False
        self.close_request(self.ending)
        if subscription is not None:
            subscription.leave()

    def begin_unsubscribing(self) -> None:
        """Tell the server to stop sending, and still take in what is on its way."""
        may_send = self.request is not None or self.info.config.deliver_subject
        if self.subscription is not None and may_send and not self.is_unsubscribing:
            self.is_unsubscribing = True
            self.subscription.stop()

    def open_request(self, request: Request) -> None:
        self.request, self.ending = request, Ending.SERVED
        self.bytes_since_request, self.heard_at = 0, self.now()

    def close_request(self, ending: Ending, status: str | None = None) -> None:
        self.request, self.ending, self.status = None, ending, status or self.status
        self.api.pull_budget.release(self)

    async def listen(self) -> bool:
        """Wait until the open request brings something. Return false if it is silent too long.

        Raises what ended the subscription, such as `Disconnected`, having dropped it.
        """
        subscription, request = self.subscription, self.request
        assert subscription is not None
        assert request is not None
        deadline = math.inf if self.is_unsubscribing else self.heard_at + request.silence_limit
        refusal = None if request.ticket is None else request.ticket.error
        if request.ticket is not None and not request.ticket.done:
            # A denied pull gets no answer. Only its ticket tells.
            deadline = min(deadline, self.now() + _PERMISSION_CHECK)
        error = refusal if isinstance(refusal, PermissionDenied) else subscription.ending
        if error is not None:
            was_meant = self.is_unsubscribing
            self.unsubscribe()
            if not (was_meant and isinstance(error, SubscriptionClosed | Disconnected)):
                raise restate(error)
            self.close_request(Ending.INTERRUPTED, "the server fell silent")
            return True
        with trio.move_on_at(deadline):
            await subscription.wait()
        return self.request is not request or self.now() < self.heard_at + request.silence_limit

    def begin_closing(self) -> None:
        """Start what `wait_closed` waits for, so that many readers share one round trip."""
        if self.subscription is None:
            return
        if self.request is None or self.attempts is None:
            self.begin_unsubscribing()
            return
        # What the server is sending just as the subscription ends is lost, and may have had its
        # last attempt. So a request that is young or busy gets a moment to finish.
        self._close_at = min(self._close_at, self.heard_at + _QUIET_BEFORE_CLOSING)
        if self._close_at <= self.now():
            self.begin_unsubscribing()

    async def wait_closed(self) -> None:
        """Return once nothing more is on its way."""
        self.begin_closing()
        if (subscription := self.subscription) is None:
            return
        with trio.move_on_at(self._close_at):
            while self.request is not None and subscription.ending is None:
                await subscription.wait()
        self.begin_unsubscribing()
        while self.is_unsubscribing and subscription.ending is None:
            await subscription.wait()


async def wait_on_exit(wait: Callable[[], Awaitable[object]], timeout: float) -> None:
    """Call ``wait`` until it returns, the time is up, or a moment after a cancellation.

    It never raises `trio.Cancelled`, which would take the place of a block's own exception.
    """
    deadline = trio.current_time() + timeout
    while True:
        with trio.move_on_at(min(deadline, trio.current_time() + CANCELLED_WAIT), shield=True):
            await wait()
            return
        if min(deadline, trio.current_effective_deadline()) <= trio.current_time():
            return
