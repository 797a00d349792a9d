"""A consumer that sends unasked. Its flow control is answered only as messages are read."""

from contextlib import suppress

import trio

from ..._common.errors import MoonlinkError, SlowConsumer
from ..._engine.tickets import Ticket
from .._core.message import Msg
from .._wire.encoder import answer_head
from .api import endpoint
from .errors import ConsumerNotFound, JetStreamError
from .inbox import LARGEST_MESSAGE, ConsumerInbox, Ending, Request
from .info import ConsumerInfo
from .mapping import load
from .message import ACK_PREFIX, JetStreamMsg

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

    def absorb(self, msg: Msg) -> JetStreamMsg | None:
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
