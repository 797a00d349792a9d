"""`connect`: the options, and the block that a client lives in."""

import re
from collections.abc import AsyncIterator, Iterable
from functools import partial
from typing import TypeAlias

from ..._common.blocks import async_block
from ..._common.content import HeadersLike
from ..._common.options import (
    MailboxLimits,
    Provided,
    Reconnect,
    Secret,
    SendBudget,
    Tls,
    require_count,
    require_flag,
    require_instance,
)
from ..._engine.client import open_block
from ..._engine.connection import Connection
from ..._engine.dialer import Dialer
from ..._engine.mailbox import DEFAULT_LIMITS
from ..._net.addresses import Scheme, parse_addresses
from ..._net.transport import Dial
from .._wire.decoder import Decoder
from .client import Client
from .dialects import DialectChoice
from .handshake import ConnectFrame, Handshaker
from .protocol import Heartbeat, StompProtocol
from .session import StompSession

Servers: TypeAlias = str | Iterable[str]

# ActiveMQ's ``failover:(a,b)?option=value`` is a list of servers and a reconnect policy.
# As with any address, an error never quotes more than an option's name.
_PREFIX = re.compile(r"[\s\ufeff]*failover:(//)?\s*", re.IGNORECASE)
_BRACKETED = re.compile(r"\((.*)\)\s*(?:\?([^()]*))?", re.DOTALL)
_OPTION = re.compile(r"\s*([A-Za-z][\w.]{0,63})\s*=(.*)", re.DOTALL)
_NUMBER = re.compile(r"-1|[0-9]{1,9}")
_NUMERIC = ("maxreconnectattempts", "initialreconnectdelay", "maxreconnectdelay")


def unfold_failover(
    servers: Servers, shuffle: bool | None, reconnect: Reconnect | None
) -> tuple[Servers, bool, Reconnect | None]:
    """Return the plain addresses, and the two settings as the URL and the arguments give them."""
    if shuffle is not None:
        require_flag("shuffle", shuffle)
    if isinstance(servers, list | tuple) and len(servers) == 1:
        [servers] = servers
    if not isinstance(servers, str) or (prefix := _PREFIX.match(servers)) is None:
        return servers, bool(shuffle), reconnect
    rest = servers[prefix.end() :].strip()
    if not rest.startswith("("):
        addresses, _, query = rest.partition("?")
    elif bracketed := _BRACKETED.fullmatch(rest):
        addresses, query = bracketed[1], bracketed[2] or ""
    else:
        raise ValueError("a failover address reads failover:(first,second)?option=value")
    if "@" in query:  # What looks like an option's name may then be a piece of a password.
        raise ValueError("no failover option holds an @; in a login, write ? as %3F")
    randomize, numbers = _read_options(query)
    if None not in (randomize, shuffle) and randomize != shuffle:
        raise ValueError("randomize in the address contradicts shuffle=")
    if numbers and reconnect is not None:
        raise ValueError("give the reconnect policy in the address or as reconnect=, not both")
    # Unless told otherwise a Java client shuffles, and whoever wrote the address counts on that.
    return addresses, False not in (randomize, shuffle), reconnect or _policy(numbers)


def _read_options(query: str) -> tuple[bool | None, dict[str, int]]:
    randomize, numbers, seen = None, {}, set()
    for text in filter(str.strip, re.split("&(?:amp;)?", query)):  # It often comes out of XML.
        if (option := _OPTION.fullmatch(text)) is None:
            raise ValueError("an option of the failover address is not name=value")
        name, key, value = option[1], option[1].lower(), option[2].strip().lower()
        if key in seen:
            raise ValueError(f"the failover option {name} is given twice")
        seen.add(key)
        if key == "randomize" and value in ("true", "false"):
            randomize = value == "true"
        elif key in _NUMERIC and _NUMBER.fullmatch(value):
            numbers[key] = int(value)
        elif (key, value) != ("useexponentialbackoff", "true"):
            raise ValueError(
                f"the failover option {name} is not supported, or not with this value: there are "
                "randomize, maxReconnectAttempts, initialReconnectDelay, maxReconnectDelay and "
                "useExponentialBackOff=true"
            )
    return randomize, numbers


def _policy(numbers: dict[str, int]) -> Reconnect | None:
    attempts, default = numbers.get("maxreconnectattempts", -1), Reconnect()
    if attempts == 0:
        return None
    delays = [numbers[key] / 1000 for key in _NUMERIC[1:] if key in numbers]
    if delays != sorted(delays) or any(delay <= 0 for delay in delays):
        raise ValueError("initialReconnectDelay must be from 1 ms up to maxReconnectDelay")
    return Reconnect(
        initial=True,  # As in ActiveMQ's own client.
        max_attempts=None if attempts < 0 else attempts,
        min_delay=delays[0] if _NUMERIC[1] in numbers else min([default.min_delay, *delays]),
        max_delay=delays[-1] if _NUMERIC[2] in numbers else max([default.max_delay, *delays]),
    )


_SCHEMES = {
    **dict.fromkeys(("stomp", "tcp", "nio", "stomp+nio"), Scheme(61613)),
    **dict.fromkeys(("stomp+ssl", "ssl", "nio+ssl", "stomp+nio+ssl"), Scheme(61614, tls=True)),
    "ws": Scheme(80, websocket=True),
    "wss": Scheme(443, tls=True, websocket=True),
}
_DEFAULT_BUDGET = SendBudget(max_items=64, max_bytes=4 * 2**20)
_DEFAULT_HEARTBEAT = Heartbeat()


@async_block
async def connect(
    servers: str | Iterable[str] = "stomp://127.0.0.1:61613",
    *,
    user: Secret | None = None,
    password: Secret | None = None,
    vhost: str = "/",
    client_id: str | None = None,
    headers: HeadersLike | None = None,
    dialect: str | None = None,
    receipts: bool = True,
    scheduler: bool = False,
    reconnect: Reconnect | None = None,
    heartbeat: Heartbeat | None = _DEFAULT_HEARTBEAT,
    budget: SendBudget = _DEFAULT_BUDGET,
    max_frame_bytes: int = 2**20,
    max_inbound_bytes: int = 64 * 2**20,
    max_inbound_line_bytes: int = 64 * 2**10,
    max_inbound_headers: int = 4096,
    limits: MailboxLimits = DEFAULT_LIMITS,
    tls: Tls | None = None,
    websocket_headers: Provided[HeadersLike] | None = None,
    shuffle: bool | None = None,
    connect_timeout: float = 5.0,
    close_timeout: float = 5.0,
    dial: Dial | None = None,
) -> AsyncIterator[Client]:
    """Connect to a STOMP broker for the length of a block.

    Leaving the block normally is a `Client.flush` and a DISCONNECT, and raises what that flush
    raises. Leaving by an exception or a cancellation tries the same quietly for 0.25 s. A link that
    is lost for good ends the block with `Disconnected`.

    Args:
        servers: ``stomp://``, ``stomp+ssl://``, ``ws://`` or ``wss://`` URLs, or ``host:port``;
            one, a comma-separated string or a sequence. They are tried in order. ActiveMQ's
            spellings work too, such as ``ssl://`` and ``failover:(a,b)``, which reconnects.
        user: The login. It and ``password`` may be functions, asked again at each connect.
        vhost: The ``host`` header, which is RabbitMQ's virtual host.
        client_id: Whose durable subscriptions these are. ActiveMQ and Artemis keep none without
            it, and ActiveMQ lets in only one connection with it at a time.
        headers: More for the CONNECT frame.
        dialect: ``"activemq"``, ``"rabbitmq"``, ``"artemis"`` or ``"unknown"``, for a broker that
            hides its name.
        receipts: False is for a broker that sends none. Nothing is then ever ``CONFIRMED``, and a
            flush waits only until all is written.
        scheduler: Says that ActiveMQ runs with ``schedulerSupport``, which ``delay=`` needs.
        reconnect: How a lost link is replaced. With `None` it is not.
        heartbeat: The intervals to offer. `None` turns heart-beats off.
        budget: How much may wait for the socket: by default 64 messages and 4 MiB.
        max_frame_bytes: The largest SEND, with its escaped headers.
        max_inbound_bytes: The largest frame to accept. A larger one is a `ProtocolError`.
        max_inbound_line_bytes: The same for one header line.
        max_inbound_headers: The same for the number of headers in a frame.
        limits: The mailbox limits of subscriptions with ``ack="auto"``. Left out, they are 65,536
            messages and 64 MiB for one that is being read.
        tls: TLS settings. Giving them turns TLS on for every address.
        websocket_headers: More HTTP headers for a WebSocket's handshake, such as a gateway's
            login, or a function that returns them.
        shuffle: Whether the servers are tried in a random order, which spreads clients over them.
            By default only those of a ``failover:`` address are.
        connect_timeout: Seconds for each address, handshake included.
        close_timeout: The longest that leaving the block may take.
        dial: An async function from host and port to a stream, in place of TCP. The host is not
            resolved first, and TLS runs on top. It raises `OSError` to fail.
    """
    require_instance("heartbeat", heartbeat, Heartbeat, optional=True)
    require_instance("limits", limits, MailboxLimits)
    beats = heartbeat or Heartbeat(send=0, receive=0)
    servers, shuffle, reconnect = unfold_failover(servers, shuffle, reconnect)
    addresses = parse_addresses(servers, _SCHEMES)
    choice = DialectChoice(dialect, receipts=receipts, scheduler=scheduler)
    logins = [address.login for address in addresses]
    hello = ConnectFrame(user, password, logins, vhost, beats, client_id, headers, choice)
    new_decoder = partial(
        Decoder,
        max_inbound_bytes=max_inbound_bytes,
        max_inbound_line_bytes=max_inbound_line_bytes,
        max_inbound_headers=max_inbound_headers,
    )
    new_decoder()  # A bad limit is to fail before any I/O.
    require_count("max_frame_bytes", max_frame_bytes)
    session = StompSession(reconnects=reconnect is not None, client_id=hello.client_id)
    connection = Connection[StompProtocol](
        Dialer(
            addresses,
            tls=tls,
            websocket_headers=websocket_headers,
            dial=dial,
            connect_timeout=connect_timeout,
            shuffle=shuffle,
        ),
        session,
        reconnect=reconnect,
        budget=budget,
        default_budget=_DEFAULT_BUDGET,
        close_timeout=close_timeout,
    )
    handshaker = Handshaker(connection, session, hello, beats, new_decoder, max_frame_bytes, dial)
    async with open_block(
        connection, handshaker.shake_hands, Client(connection, session, limits)
    ) as client:
        yield client
