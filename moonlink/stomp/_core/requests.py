"""Requests: SENDs that are settled by a reply, and the queues on which replies arrive."""

from dataclasses import dataclass
from functools import partial

import trio

from ..._common.errors import MoonlinkError, Outcome, Timeout, restate
from ..._engine.parcel import OUT, QUEUED
from .._wire.decoder import Frame
from .dialects import Dialect
from .headers import Pairs
from .message import Message, Origin
from .parcels import Send, Subscribe
from .sender import Sender

MAX_LASTING_QUEUES = 10_000
"""How many private reply queues one link may make on a broker that cannot delete them."""


@dataclass(frozen=True, slots=True)
class ReplyQueue:
    id: str
    """The subscription that its messages bear."""
    reply_to: str
    subscribe: Pairs
    """The headers that make it, unless naming it in ``reply-to`` does."""
    is_private: bool


def _reply_queue(dialect: Dialect, name: str, *, is_private: bool) -> ReplyQueue:
    name = f"moonlink-reply-{name}"
    if dialect.replies == "address":
        topic = (("destination", name), ("subscription-type", "MULTICAST"))
        return ReplyQueue(name, name, (*topic, ("consumer-window-size", "-1")), is_private)
    if dialect.replies == "implicit queue" and is_private:
        # An implicit one could not be deleted. The broker makes a destination of the bare name.
        temporary = (("durable", "false"), ("exclusive", "true"), ("auto-delete", "true"))
        return ReplyQueue(name, name, (("destination", f"/queue/{name}"), *temporary), is_private)
    path = f"/temp-queue/{name}"
    subscribe = () if dialect.replies == "implicit queue" else (("destination", path),)
    return ReplyQueue(path, path, subscribe, is_private)


class Request(Send):
    """Its receipt only rules out that an ERROR is about it."""

    __slots__ = ("key", "queue", "reply")
    is_request = True

    reply: Message

    def __init__(
        self, frames: bytes, receipt: str | None, deadline: float, key: str, queue: ReplyQueue
    ) -> None:
        super().__init__(frames, receipt, deadline)
        self.awaits_answer = True
        self.key = key
        """What its reply is known by: the correlation id, or the id of a queue of its own."""
        self.queue = queue

    def on_receipt(self) -> None:
        pass

    def on_reply(self, reply: Message) -> None:
        self.reply = reply
        self.confirm()

    def timed_out(self) -> Timeout:
        if self.stage != OUT:
            return super().timed_out()
        hint = "; a responder that does not copy the correlation-id needs private_reply=True"
        return Timeout(
            f"the timeout ran out before a reply came{'' if self.queue.is_private else hint}"
        )


class Replies:
    """One link's requests in flight. Its names are random, so no other link's replies fit them."""

    def __init__(self, sender: Sender) -> None:
        self.pending: dict[str, Request] = {}
        self._sender = sender
        self._origin = Origin(sender, "auto")
        self._shared = _reply_queue(sender.dialect, sender.token, is_private=False)
        self._has_shared = False
        self._private: dict[str, Subscribe] = {}  # Those that the broker has or is being asked for.
        self._keeps_queues = sender.dialect.replies == "temporary queue"
        self._lasting_queues = 0

    def name_request(self, *, is_private: bool) -> tuple[str, ReplyQueue]:
        """Return the correlation id of a new request, and where its reply is to go."""
        sender = self._sender
        correlation_id = sender.new_id(f"{sender.token}-")
        if not is_private:
            return correlation_id, self._shared
        if self._lasting_queues >= MAX_LASTING_QUEUES:
            raise MoonlinkError(
                f"{sender.dialect.title} keeps each private reply queue until the connection "
                f"closes, and this one has made {MAX_LASTING_QUEUES}: connect again",
                outcome=Outcome.NOT_SENT,
            )
        return correlation_id, _reply_queue(sender.dialect, correlation_id, is_private=True)

    def is_own(self, queue: ReplyQueue) -> bool:
        return self._sender.token in queue.id if queue.is_private else queue is self._shared

    @trio.lowlevel.enable_ki_protection
    def send(self, request: Request) -> None:
        """Put a request in the outbox, which has room for it."""
        if request.queue.is_private:
            self._lasting_queues += self._keeps_queues
            self._private[request.queue.id] = self._subscribe(request.queue)
        elif not self._has_shared:
            self._has_shared = True
            if request.queue.subscribe:
                self._subscribe(request.queue)
        self.pending[request.key] = request
        request.on_settled(self._forget)
        self._sender.outbox.put(request)

    def deliver(self, frame: Frame) -> None:
        queue = frame.headers.get("subscription", "")
        is_shared = queue == self._shared.id
        request = self.pending.get(frame.headers.get("correlation-id", "") if is_shared else queue)
        # Anything else was on its way when its subscription or request ended.
        if request is not None and request.queue.id == queue and request.stage != QUEUED:
            request.on_reply(Message(frame, self._origin))

    def _subscribe(self, queue: ReplyQueue) -> Subscribe:
        parcel = Subscribe(
            *self._sender.confirmed("SUBSCRIBE", (("id", queue.id), *queue.subscribe))
        )
        parcel.on_settled(partial(self._fail_if_refused, queue))
        self._sender.outbox.put(parcel, charge=False)
        return parcel

    def _fail_if_refused(self, queue: ReplyQueue, subscribe: Subscribe) -> None:
        """No reply is certain to come then. The next request asks for a queue again."""
        refusal, sender = subscribe.error, self._sender
        if refusal is None or sender.outbox.cause is not None:
            return
        cause, is_rejected = restate(refusal), subscribe.outcome is Outcome.REJECTED
        if is_rejected:
            hint = "" if sender.dialect.is_known else " (name its kind with connect(dialect=...))"
            cause.args = (f"the broker refused the queue for replies: {refusal}{hint}",)
            self._private.pop(queue.id, None)
        if queue is self._shared:
            # Under a new name, as the ERROR may only have been taken for this frame's.
            name = sender.new_id(f"{sender.token}-")
            self._shared = _reply_queue(sender.dialect, name, is_private=False)
            self._has_shared = False
        for request in list(self.pending.values()):
            if request.queue is queue:
                request.give_up(cause, grace=request.deadline - trio.current_time())

    def _forget(self, request: Request) -> None:
        del self.pending[request.key]
        subscribe = self._private.pop(request.queue.id, None)
        if subscribe is not None and subscribe.stage == QUEUED:  # Or they would pile up.
            self._lasting_queues -= self._keeps_queues
            subscribe.abandon()
        elif subscribe is not None:
            self._sender.post("UNSUBSCRIBE", {"id": request.queue.id})
