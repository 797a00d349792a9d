"""A consumer that sends unasked. Its flow control is answered only as messages are read."""

import math
from contextlib import suppress

import trio

from ..._common.errors import MoonlinkError
from .._core.message import Msg
from .._wire.encoder import answer_head
from .api import Api, endpoint
from .errors import ConsumerNotFound, JetStreamError
from .info import ConsumerInfo
from .mapping import load
from .message import ACK_PREFIX, JetStreamMsg, ack_tokens
from .source import Ending, Pull, Source

_MOST_UNCONTROLLED = 65536
_LOOKS_AT_BINDING = 10
_PAUSE = 0.1
_NO_SUBJECT = " "


class Pusher(Source):
    def __init__(
        self, api: Api, info: ConsumerInfo, *, max_messages: int, max_bytes: int, heartbeat: float
    ) -> None:
        super().__init__(
            api, info, max_messages=max_messages, max_bytes=max_bytes, heartbeat=heartbeat
        )
        config = info.config
        # Flow control counts bytes alone, and the backstop for those stays.
        most = max(_MOST_UNCONTROLLED, 2 * (config.max_ack_pending or 0))
        self._most_messages = math.inf if config.flow_control else most
        if config.ack_policy != "none" and (config.max_ack_pending or 0) > 0:
            self._most_bytes = math.inf  # So many messages are its bound, whatever their size.
        self._answer_to: str | None = None

    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        config = self.info.config
        self.inbox = await self.api.nc._open_inbox(
            self.absorb,
            timeout,
            drains=drains,
            subject=config.deliver_subject,
            queue=config.deliver_group,
        )

    async def ask(self, batch: int, max_bytes: int | None) -> None:
        ticket = None
        if (subject := self._answer_to) is not None:
            ticket = await self.api.nc._sender.send(answer_head(subject), b"", b"", False)
        self._resume(Pull(patience=self._patience, ticket=ticket), answered=subject)

    def ask_nowait(self, batch: int, max_bytes: int) -> None:
        with suppress(MoonlinkError):
            ticket = None
            if (subject := self._answer_to) is not None:
                ticket = self.api.nc._sender.send_nowait(answer_head(subject), b"", b"", False)
            self._resume(Pull(patience=self._patience, ticket=ticket), answered=subject)

    def _resume(self, pull: Pull, answered: str | None) -> None:
        if self._answer_to == answered:  # Or else the next request has come meanwhile.
            self._answer_to = None
            self._open_pull(pull)

    @property
    def _patience(self) -> float:
        return 2 * self._heartbeat

    def says_idle(self, msg: Msg) -> bool:
        return msg.status == 100 and not msg.reply and self._answer_to is None

    def absorb(self, msg: Msg) -> None:
        self._has_heard = True
        if (reply := msg.reply) and reply.startswith(ACK_PREFIX):
            self._admit(msg, reply)
        elif msg.status == 100:
            # A heartbeat repeats a request that has not been answered.
            if request := msg.reply or msg.headers.get("Nats-Consumer-Stalled"):
                self._answer_to = request
                if not self._retiring:
                    self._close_pull(self.ending)
        elif "consumer deleted" in msg.description.lower():
            self.status = f"{msg.status} {msg.description}"
            self._close_pull(Ending.DELETED)


class NamedPusher(Pusher):
    """One that somebody else has configured, whose messages wait for an acknowledgement."""

    _is_checked = False
    _by_sequence: dict[str, JetStreamMsg] | None = None  # Made when a message comes again.
    _first_attempt = _NO_SUBJECT  # How the ack subject of a message's first delivery starts.

    async def subscribe(self, timeout: float = math.inf, *, drains: bool = False) -> None:
        if not (self._is_checked or self.info.config.deliver_group):
            self._is_checked = True
            await self._require_unbound()
        await super().subscribe(timeout, drains=drains)

    async def _require_unbound(self) -> None:
        path = endpoint("CONSUMER.INFO", self.info.stream_name, self.info.name)
        for _ in range(_LOOKS_AT_BINDING):  # The server takes a moment to see a reader leave.
            reply = await self.api.call(path)
            cluster = load(reply, ConsumerInfo).cluster
            # Until it has a leader, a replica says that it is bound.
            if not reply.get("push_bound") or (cluster is not None and not cluster.leader):
                return
            await trio.sleep(_PAUSE)
        raise JetStreamError(
            f"push consumer {self.info.name!r} has a reader, and a second would get every message "
            "too: to share them, it needs a deliver_group"
        )

    @property
    def _expects_heartbeats(self) -> bool:
        config = self.info.config  # In a group, each goes to only one of the readers.
        return bool(config.idle_heartbeat) and not config.deliver_group

    @property
    def _patience(self) -> float:
        interval = self.info.config.idle_heartbeat if self._expects_heartbeats else None
        return 2 * (interval or self._heartbeat)

    def _give_up_pull(self) -> None:
        if self._expects_heartbeats or self._retiring:
            self.retire()
        else:
            self._close_pull(Ending.QUIET)

    async def finish(self) -> None:
        if self.pull is None and self.inbox is not None:  # Messages are on their way all the same.
            self._open_pull(Pull(patience=self._patience))
        await super().finish()

    def _overflow(self) -> MoonlinkError:
        return JetStreamError(
            f"consumer {self.info.name!r} pushes faster than it is read, and messages were "
            "dropped: give it flow_control or a max_ack_pending"
        )

    def _hold(self, msg: JetStreamMsg) -> None:
        if (
            self._by_sequence is None and msg._reply.startswith(self._first_attempt)
        ) or not self._replaces_unread(msg):
            self.messages.append(msg)
            self.held_bytes += msg._cost

    def _replaces_unread(self, msg: JetStreamMsg) -> bool:
        """A repeat of a message that is still unread takes that one's place."""
        tokens = ack_tokens(msg._reply)
        if tokens[3] == "1":
            self._first_attempt = msg._reply[: msg._reply.rindex(".".join(tokens[4:]))]
        elif self._by_sequence is None:
            self._by_sequence = {ack_tokens(each._reply)[4]: each for each in self.messages}
        if self._by_sequence is not None:
            held = self._by_sequence.setdefault(tokens[4], msg)
            if held is not msg:
                held._reply, held._metadata = msg._reply, None
                return True
        return False

    def take(self) -> JetStreamMsg:
        msg = self.messages.popleft()
        self.held_bytes -= msg._cost
        if self._by_sequence is not None:
            self._by_sequence.pop(ack_tokens(msg._reply)[4], None)
            self._by_sequence = self._by_sequence or None
        return msg

    async def inspect(self) -> None:
        before = self.info.config
        await super().inspect()
        now = self.info.config
        if now.deliver_subject is None:
            raise ConsumerNotFound(
                f"push consumer {self.info.name!r} was replaced by a pull consumer",
                code=404,
                err_code=10014,
            )
        if (now.deliver_subject, now.deliver_group) != (
            before.deliver_subject,
            before.deliver_group,
        ):
            self.unsubscribe()
