"""A small NATS server in the test's own process."""

import json
import re
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import takewhile
from typing import TYPE_CHECKING

from moonlink._common.options import require_count, require_instance, require_seconds
from moonlink.testing._endpoint import running
from moonlink.testing._nats_parser import (
    Connect,
    Operation,
    Parser,
    Ping,
    Publish,
    Subscribe,
    Unsubscribe,
    Violation,
)
from moonlink.testing._peer import DEFAULT_BUFFER_SIZE, Connection, Peer

if TYPE_CHECKING:
    from moonlink.testing._jetstream.server import JetStream

_CREDENTIALS = ("auth_token", "user", "pass", "nkey", "jwt")
_NO_AUTHENTICATION = (
    "Authorization Violation: nats_peer() has no authentication; "
    "connect without credentials, or use nats_server(config=...)"
)
# The API's subjects, with or without a domain.
_JETSTREAM_API = re.compile(rb"\$JS\.([^.]+\.)?API\.")
_NO_JETSTREAM = json.dumps(
    {
        "error": {
            "code": 503,
            "err_code": 10076,
            "description": "this peer has no JetStream; use nats_peer(jetstream=True) "
            "or nats_server(jetstream=True)",
        }
    }
).encode()
# Where nats-server, too, gives up on a client that does not read.
_MAX_BACKLOG_BYTES = 64 * 2**20
_NO_RESPONDERS = b"NATS/1.0 503\r\n\r\n"


@dataclass(eq=False, slots=True)
class _Client:
    connection: Connection
    options: dict[str, object] = field(default_factory=dict)
    subscriptions: dict[bytes, "_Subscription"] = field(default_factory=dict)

    def complain(self, text: object) -> None:
        self.connection.send(f"-ERR '{text}'\r\n".encode())


@dataclass(eq=False, slots=True)
class _Subscription:
    client: _Client
    sid: bytes
    subject: bytes
    queue: bytes | None
    delivered: int = 0
    max_messages: int | None = None
    last_turn: int = 0


def _literal_prefix(pattern: bytes) -> tuple[bytes, ...]:
    return tuple(takewhile(lambda token: token not in (b"*", b">"), pattern.split(b".")))


def _matches(pattern: bytes, tokens: list[bytes]) -> bool:
    wanted = pattern.split(b".")
    if wanted[-1] == b">":
        tokens = tokens[: len(wanted)]
    return len(wanted) == len(tokens) and all(
        want in (token, b"*", b">") for want, token in zip(wanted, tokens, strict=True)
    )


def _send_message(subscription: _Subscription, message: Publish) -> None:
    headers = message.headers if subscription.client.options.get("headers") else b""
    fields = [b"HMSG" if headers else b"MSG", message.subject, subscription.sid]
    if message.reply:
        fields.append(message.reply)
    if headers:
        fields.append(b"%d" % len(headers))
    fields.append(b"%d" % (len(headers) + len(message.body)))
    subscription.client.connection.send(
        b"%b\r\n%b%b\r\n" % (b" ".join(fields), headers, message.body)
    )


class NatsPeer(Peer):
    """A running `nats_peer`."""

    _scheme = "nats"

    def __init__(self, *, max_payload: int, buffer_size: int) -> None:
        require_count("max_payload", max_payload)
        super().__init__(buffer_size=buffer_size)
        self._max_payload = max_payload
        # So that a publish tries only those that begin as its subject does.
        self._by_prefix: dict[tuple[bytes, ...], list[_Subscription]] = {}
        self._turn = 0
        self._jetstream: JetStream | None = None

    def restart(self) -> None:
        """Crash and come back at once: `cut`, and forget the streams and consumers in memory.

        Those in files are kept. For some time down, call `refuse` first and `resume` later.
        """
        self.cut()
        if self._jetstream:
            self._jetstream.restart()

    def hold_election(self, seconds: float) -> None:
        """Leave JetStream without a leader for so long, from now. Connections stay up.

        API calls fail with a 503, nothing is delivered, and publishes, pulls and acks find no
        responder. Direct gets are still answered, as a cluster's replicas answer them.
        """
        require_seconds("seconds", seconds)
        if self._jetstream is None:
            raise RuntimeError("an election needs nats_peer(jetstream=True)")
        self._jetstream.hold_election(seconds)

    @contextmanager
    def _running_jetstream(self) -> Iterator[None]:
        # Imported here, so that only those who use it pay for it.
        from moonlink.testing._jetstream.bus import Bus
        from moonlink.testing._jetstream.server import JetStream

        self._jetstream = JetStream(Bus(self._route, self._listeners_on))
        self._nursery.start_soon(self._jetstream.clock.run)
        try:
            yield
        finally:
            self._jetstream.clock.stop()

    def _greeting(self) -> bytes:
        info = {
            "server_id": "NATS_PEER",
            "server_name": "nats_peer",
            "version": "2.10.0",
            "proto": 1,
            "headers": True,
            "max_payload": self._max_payload,
            # A client that holds a key then offers it, and is told why that cannot work.
            "nonce": "unused",
            **(self._jetstream.greeting if self._jetstream else {}),
        }
        return b"INFO %b \r\n" % json.dumps(info).encode()

    async def _serve(self, connection: Connection) -> None:
        client = _Client(connection)
        connection.max_backlog = _MAX_BACKLOG_BYTES
        connection.is_eager = self._jetstream is not None
        parser = Parser(self._max_payload)
        connection.send(self._greeting())
        try:
            while data := await connection.receive():
                for operation in parser.feed(data):
                    self._perform(client, operation)
        except Violation as violation:
            client.complain(violation)
        finally:
            for subscription in list(client.subscriptions.values()):
                self._remove(subscription)

    def _perform(self, client: _Client, operation: Operation) -> None:
        match operation:
            case Publish():
                self._acknowledge(client)
                self._publish(client, operation)
            case Subscribe():
                self._subscribe(client, operation)
            case Unsubscribe(sid, max_messages):
                self._acknowledge(client)
                if subscription := client.subscriptions.get(sid):
                    subscription.max_messages = max_messages
                    self._remove_if_spent(subscription)
            case Connect(options):
                if any(options.get(name) for name in _CREDENTIALS):
                    raise Violation(_NO_AUTHENTICATION)
                client.options = options
                self._acknowledge(client)
            case Ping():  # pragma: no branch
                client.connection.send(b"PONG\r\n")

    @staticmethod
    def _acknowledge(client: _Client) -> None:
        if client.options.get("verbose", True):
            client.connection.send(b"+OK\r\n")

    def _subscribe(self, client: _Client, request: Subscribe) -> None:
        tokens = request.subject.split(b".")
        if b"" in tokens or b">" in tokens[:-1]:
            client.complain("Invalid Subject")
            return
        if self._jetstream and (reason := self._jetstream.refusal_of_subscription(request.subject)):
            # The only words with which a server refuses one subscription by its name.
            subject = json.dumps(request.subject.decode(errors="replace"), ensure_ascii=False)
            client.complain(f"Permissions Violation for Subscription to {subject}, as {reason}")
            return
        self._acknowledge(client)
        if request.sid not in client.subscriptions:
            subscription = _Subscription(client, request.sid, request.subject, request.queue)
            client.subscriptions[request.sid] = subscription
            self._by_prefix.setdefault(_literal_prefix(request.subject), []).append(subscription)
            if self._jetstream:
                self._jetstream.note_interest()

    def _remove(self, subscription: _Subscription) -> None:
        del subscription.client.subscriptions[subscription.sid]
        prefix = _literal_prefix(subscription.subject)
        self._by_prefix[prefix].remove(subscription)
        if not self._by_prefix[prefix]:
            del self._by_prefix[prefix]
        if self._jetstream:
            self._jetstream.note_interest()

    def _remove_if_spent(self, subscription: _Subscription) -> None:
        limit = subscription.max_messages
        if limit is not None and subscription.delivered >= limit:
            self._remove(subscription)

    def _interested_in(self, subject: bytes) -> list[_Subscription]:
        tokens = subject.split(b".")
        if b"" in tokens:
            return []
        return [
            subscription
            for length in range(len(tokens), -1, -1)
            for subscription in self._by_prefix.get(tuple(tokens[:length]), ())
            if _matches(subscription.subject, tokens)
        ]

    def _listeners_on(self, subject: bytes) -> list[tuple[bytes, bytes | None]]:
        return [(each.subject, each.queue) for each in self._interested_in(subject)]

    def _publish(self, sender: _Client, message: Publish) -> None:
        echo = sender.options.get("echo", True)
        is_heard = self._route(message.subject, message, None if echo else sender)
        if self._jetstream and self._jetstream.receive(message, sender.complain):
            return
        if message.reply and not is_heard:
            self._answer_for_nobody(sender, message.subject, message.reply)

    def _route(self, subject: bytes, message: Publish, but: _Client | None = None) -> bool:
        """Give a message to the subscribers of ``subject``, and return whether there were any."""
        receivers: list[_Subscription] = []
        groups: dict[bytes, list[_Subscription]] = {}
        for subscription in self._interested_in(subject):
            if subscription.client is but:
                continue
            if subscription.queue is None:
                receivers.append(subscription)
            else:
                groups.setdefault(subscription.queue, []).append(subscription)
        # The member that has waited longest, where nats-server draws lots: tests must repeat.
        receivers += (min(group, key=lambda member: member.last_turn) for group in groups.values())
        self._turn += 1
        for subscription in receivers:
            _send_message(subscription, message)
            subscription.delivered += 1
            subscription.last_turn = self._turn
            self._remove_if_spent(subscription)
        return bool(receivers)

    def _answer_for_nobody(self, sender: _Client, subject: bytes, reply: bytes) -> None:
        if self._jetstream is None and _JETSTREAM_API.match(subject):
            answer = Publish(reply, None, b"", _NO_JETSTREAM)
        elif sender.options.get("no_responders"):
            answer = Publish(reply, None, _NO_RESPONDERS, b"")
        else:
            return
        for subscription in self._interested_in(reply):
            if subscription.client is sender and subscription.queue is None:
                _send_message(subscription, answer)
                return


@asynccontextmanager
async def nats_peer(
    *, jetstream: bool = False, max_payload: int = 2**20, buffer_size: int = DEFAULT_BUFFER_SIZE
) -> AsyncIterator[NatsPeer]:
    """Run a small NATS server in this process.

    It has wildcards, queue groups, headers and no-responders, and with ``jetstream`` a model of
    nats-server 2.15's JetStream that runs on trio's clock. It answers credentials, and whatever it
    does not model, with an error that points to `nats_server`. ``buffer_size`` is how many unread
    bytes a dialled connection holds in each direction. Leaving the block, also by cancellation,
    closes the port and every connection.
    """
    require_instance("jetstream", jetstream, bool)
    async with running(NatsPeer(max_payload=max_payload, buffer_size=buffer_size)) as peer:
        with peer._running_jetstream() if jetstream else nullcontext():  # noqa: SLF001
            yield peer
