"""`connect`: the options, and the block that a client lives in."""

import os
from collections.abc import Iterable
from contextlib import AbstractAsyncContextManager

from ..._common.content import HeadersLike
from ..._common.options import (
    MailboxLimits,
    Provided,
    Reconnect,
    Secret,
    SendBudget,
    Tls,
    require_instance,
)
from ..._engine.client import open_block
from ..._engine.connection import Connection
from ..._engine.dialer import Dialer
from ..._engine.mailbox import DEFAULT_LIMITS
from ..._net.addresses import Scheme, parse_addresses
from ..._net.transport import Dial
from .auth import Credentials, Login
from .client import Client
from .handshake import Handshaker
from .protocol import KeepAlive, NatsProtocol
from .sender import Sender
from .session import NatsSession

_SCHEMES = {
    "nats": Scheme(4222),
    "tls": Scheme(4222, tls=True),
    "ws": Scheme(80, websocket=True),
    "wss": Scheme(443, tls=True, websocket=True),
}
_BUDGET = SendBudget(max_items=65536, max_bytes=8 * 2**20)
_RECONNECT = Reconnect()


def connect(
    servers: str | Iterable[str] = "nats://127.0.0.1:4222",
    *,
    token: Secret | None = None,
    user: Secret | None = None,
    password: Secret | None = None,
    nkey_seed: Secret | None = None,
    credentials: Provided[Credentials | str | os.PathLike[str]] | None = None,
    tls: Tls | None = None,
    websocket_headers: Provided[HeadersLike] | None = None,
    shuffle: bool = False,
    discover: bool = True,
    reconnect: Reconnect | None = _RECONNECT,
    budget: SendBudget = _BUDGET,
    limits: MailboxLimits = DEFAULT_LIMITS,
    name: str | None = None,
    echo: bool = True,
    utf8_headers: bool = False,
    inbox_prefix: str = "_INBOX",
    dedicated_inboxes: bool = False,
    ping_interval: float = 20.0,
    max_missed_pings: int = 2,
    connect_timeout: float = 5.0,
    close_timeout: float = 5.0,
    dial: Dial | None = None,
) -> AbstractAsyncContextManager[Client]:
    """Connect to NATS for the length of an ``async with`` block.

    Leaving the block normally flushes, and raises what `Client.flush` would. Leaving it by an
    exception or a cancellation tries the same quietly for 0.25 s, and logs what it abandons.
    Either way no task or socket is left, nor is one if the entry is cancelled.

    Args:
        servers: A URL (``nats://``, ``tls://``, ``ws://``, ``wss://``) or ``host:port``, or
            several, as a sequence or separated by commas. They are tried in order. A login in
            a URL is for that server and those that it announces.
        token: One way to log in. This and the other secrets may each be a function, plain or
            async, which is asked again for every link.
        user: Another way, together with ``password``.
        password: The password of ``user``.
        nkey_seed: A user's NKey seed. It needs the ``nkeys`` extra.
        credentials: `Credentials`, or the path of a ``.creds`` file, which needs the ``nkeys``
            extra. For an auth callout they may go with ``token`` or ``user``.
        tls: TLS settings. Giving them makes TLS compulsory.
        websocket_headers: More HTTP headers for a WebSocket's handshake, such as a gateway's
            login, or a function that returns them.
        shuffle: Whether the servers are tried in a random order, which spreads clients over them.
        discover: Whether the servers that a cluster announces are tried too.
        reconnect: How a lost link is replaced. With `None`, it ends the block.
        budget: How much may be waiting for the socket.
        limits: The mailbox limits of its subscriptions. Left out, they are 65,536 messages and
            64 MiB for one that is being read.
        name: What the server's monitoring calls this client.
        echo: Whether the client receives what it publishes itself.
        utf8_headers: Whether the values of its own headers may be any text, and not only ASCII.
        inbox_prefix: The start of every reply subject.
        dedicated_inboxes: Whether each request has a subscription of its own.
        ping_interval: The time between keep-alive pings.
        max_missed_pings: How many may go unanswered before the link counts as lost.
        connect_timeout: How long one server may take over the handshake.
        close_timeout: How long leaving the block may take.
        dial: An async function from host and port to a stream, in place of TCP. The host is not
            resolved first, and TLS runs on top. It raises `OSError` to fail.
    """
    addresses = parse_addresses(servers, _SCHEMES)
    login = Login(
        token=token,
        user=user,
        password=password,
        nkey_seed=nkey_seed,
        credentials=credentials,
        is_in_url=any(address.login for address in addresses),
    )
    require_instance("limits", limits, MailboxLimits)
    session = NatsSession(inbox_prefix=inbox_prefix, dedicated_inboxes=dedicated_inboxes)
    connection = Connection[NatsProtocol](
        Dialer(
            addresses,
            tls=tls,
            websocket_headers=websocket_headers,
            dial=dial,
            connect_timeout=connect_timeout,
            shuffle=shuffle,
            discover=discover,
        ),
        session,
        reconnect=reconnect,
        budget=budget,
        default_budget=_BUDGET,
        close_timeout=close_timeout,
    )
    sender = Sender(connection, utf8_headers=utf8_headers)
    keep_alive = KeepAlive(ping_interval, max_missed_pings)
    handshaker = Handshaker(connection, session, sender, login, keep_alive, name=name, echo=echo)
    return open_block(
        connection, handshaker.shake_hands, Client(connection, session, sender, limits)
    )
