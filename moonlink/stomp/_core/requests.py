"""Requests: SENDs that are settled by a reply, and the queue on which replies arrive."""

import trio

from ..._common.outcome import Outcome
from ..._engine.parcel import QUEUED
from .._wire.frame import Frame
from .dialects import REPLY_QUEUE
from .message import Message, Origin
from .parcels import Command, Send
from .sender import Sender


class Request(Send):
    """Its receipt only rules out that an ERROR is about it, and is also its correlation id."""

    __slots__ = ("reply",)
    is_request = True

    receipt: str
    reply: Message

    def on_receipt(self) -> None:
        pass

    def on_reply(self, reply: Message) -> None:
        self.reply = reply
        self.confirm()


class Replies:
    """One link's requests in flight, and the temporary queue that they share."""

    def __init__(self, sender: Sender) -> None:
        self.pending: dict[str, Request] = {}
        self._sender = sender
        self._origin: Origin | None = None

    @trio.lowlevel.enable_ki_protection
    def send(self, request: Request) -> None:
        """Put a request in the outbox, which has room for it."""
        if self._origin is None:
            self._subscribe()
        self.pending[request.receipt] = request
        request.on_settled(self._forget)
        self._sender.outbox.put(request)

    def deliver(self, frame: Frame) -> None:
        # Anything else was on its way when its subscription or request ended.
        if self._origin is not None and frame.headers.get("subscription") == REPLY_QUEUE:
            request = self.pending.get(frame.headers.get("correlation-id", ""))
            if request is not None and request.stage != QUEUED:
                request.on_reply(Message(frame, self._origin))

    def _subscribe(self) -> None:
        sender = self._sender
        self._origin = Origin(sender, "auto")
        if sender.dialect.replies_need_subscribe:
            name = sender.new_id()
            headers = {"id": REPLY_QUEUE, "destination": REPLY_QUEUE, "receipt": name}
            parcel = Command(sender.encode("SUBSCRIBE", headers), name)
            parcel.on_settled(self._fail_all_if_refused)
            sender.outbox.put(parcel, charge=False)

    def _fail_all_if_refused(self, subscribe: Command) -> None:
        """No reply can come then. The next request asks for the queue again."""
        refusal = subscribe.error
        if refusal is not None and subscribe.outcome is Outcome.REJECTED:
            self._origin = None
            cause = type(refusal)(f"the broker refused the queue for replies: {refusal}")
            for request in list(self.pending.values()):
                request.give_up(cause, grace=request.deadline - trio.current_time())

    def _forget(self, request: Request) -> None:
        del self.pending[request.receipt]
