"""Options in, client out: the handshake, and the wiring of the engine."""

import re
from collections.abc import AsyncIterator, Callable, Iterable
from functools import partial

from ..._common.blocks import async_block
from ..._common.content import HeadersLike
from ..._common.errors import ConnectFailed, MoonlinkError
from ..._common.options import MailboxLimits, Reconnect, SendBudget, Tls, require_instance
from ..._common.secrets import Secret, reveal
from ..._engine.connection import Connection
from ..._engine.dialer import Dialer
from ..._net.addresses import Address, Scheme, UrlLogin, parse_addresses
from ..._net.transport import Dial, Transport
from .. import wire
from .client import Client
from .dialects import for_connect, refusal_of
from .heartbeat import Heartbeat
from .parcels import Settlement
from .protocol import StompLink
from .sender import Sender, custom_headers
from .subscription import Consumer

_SCHEMES = {
    "stomp": Scheme(61613),
    "stomp+ssl": Scheme(61614, tls=True),
    "ws": Scheme(80, websocket=True),
    "wss": Scheme(443, tls=True, websocket=True),
}
_SUBPROTOCOLS = ("v12.stomp", "v11.stomp")
_SET_BY_THE_CLIENT = frozenset(
    ("accept-version", "host", "heart-beat", "login", "passcode", "receipt", "content-length")
)
_UNSENDABLE = re.compile(r"[\r\n\0\ud800-\udfff]")
_READ_BYTES = 2**16
_TLS_ALERT = b"\x15\x03"

_DEFAULT_BUDGET = SendBudget(max_items=64, max_bytes=4 * 2**20)
_DEFAULT_HEARTBEAT = Heartbeat()
_DEFAULT_LIMITS = MailboxLimits()


class _Greeting:
    """The CONNECT frame. Its errors never quote a value."""

    def __init__(
        self,
        user: Secret | None,
        password: Secret | None,
        from_url: UrlLogin | None,
        vhost: str,
        heartbeat: Heartbeat,
        headers: HeadersLike | None,
    ) -> None:
        if from_url is not None:
            if user is not None or (password is not None and from_url.password is not None):
                raise ValueError("give the login in the address or as options, not both")
            user, password = from_url.user, from_url.password if password is None else password
        if user is None and password is not None:
            raise ValueError("password needs user")
        self.has_login = user is not None
        self._options = {"vhost": vhost, "user": user, "password": password}
        self._headers = [
            ("accept-version", "1.1,1.2"),
            ("heart-beat", heartbeat._offer()),
            *custom_headers(headers, _SET_BY_THE_CLIENT),
        ]
        self._encode({k: v for k, v in self._options.items() if not (v is None or callable(v))})

    async def encode(self) -> bytes:
        """Ask the secrets' functions anew."""
        return self._encode({k: await reveal(v) for k, v in self._options.items() if v is not None})

    def _encode(self, options: dict[str, object]) -> bytes:
        names, login = {"vhost": "host", "user": "login", "password": "passcode"}, []
        for option, value in options.items():
            if not isinstance(value, str) or _UNSENDABLE.search(value):
                raise ValueError(f"{option} must be a str of valid text, with no CR, LF or NUL")
            login.append((names[option], value))
        return wire.encode("CONNECT", [(n, for_connect(v)) for n, v in login + self._headers])


async def _read_answer(
    transport: Transport, decoder: wire.Decoder, *, gave_login: bool, uses_tls: bool
) -> wire.Frame:
    """Return the broker's first frame. Any later ones stay in the decoder."""
    while data := await transport.receive_some(_READ_BYTES):
        if data.startswith(_TLS_ALERT):
            raise ConnectFailed("the server answered in TLS: use stomp+ssl:// for this port")
        for frame in decoder.feed(data):
            if frame.command == "ERROR":
                # At once: RabbitMQ would take ten seconds to hang up.
                raise refusal_of(frame, gave_login=gave_login)
            return frame
    hint = "" if uses_tls else " (if this is its TLS port, use stomp+ssl://)"
    raise ConnectFailed(f"the server hung up before it answered CONNECT{hint}")


@async_block
async def connect(
    servers: str | Iterable[str] = "stomp://127.0.0.1:61613",
    *,
    user: Secret | None = None,
    password: Secret | None = None,
    vhost: str = "/",
    headers: HeadersLike | None = None,
    reconnect: Reconnect | None = None,
    heartbeat: Heartbeat | None = _DEFAULT_HEARTBEAT,
    budget: SendBudget = _DEFAULT_BUDGET,
    max_frame_bytes: int = 2**20,
    max_inbound_bytes: int = 64 * 2**20,
    max_inbound_line_bytes: int = 64 * 2**10,
    max_inbound_headers: int = 4096,
    limits: MailboxLimits = _DEFAULT_LIMITS,
    tls: Tls | None = None,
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
            one, a comma-separated string or a sequence. They are tried in order.
        user: The login. It and ``password`` may be functions, asked again at each connect.
        vhost: The ``host`` header, which is RabbitMQ's virtual host.
        headers: More for the CONNECT frame, such as ActiveMQ's ``client-id``.
        reconnect: How a lost link is replaced. With `None` it is not.
        heartbeat: The intervals to offer. `None` turns heart-beats off.
        budget: How much may wait for the socket: by default 64 messages and 4 MiB.
        max_frame_bytes: The largest SEND, with its escaped headers.
        max_inbound_bytes: The largest frame to accept. A larger one is a `ProtocolError`.
        max_inbound_line_bytes: The same for one header line.
        max_inbound_headers: The same for the number of headers in a frame.
        limits: The default mailbox of subscriptions with ``ack="auto"``.
        tls: TLS settings. Giving them turns TLS on for every address.
        connect_timeout: Seconds for each address, handshake included.
        close_timeout: The longest that leaving the block may take.
        dial: An async function from host and port to a stream, in place of TCP.
    """
    require_instance("heartbeat", heartbeat, Heartbeat, optional=True)
    require_instance("limits", limits, MailboxLimits)
    beats = heartbeat or Heartbeat(send=0, receive=0)
    addresses, from_url = parse_addresses(servers, _SCHEMES)
    greeting = _Greeting(user, password, from_url, vhost, beats, headers)
    new_decoder: Callable[[], wire.Decoder] = partial(
        wire.Decoder,
        max_inbound_bytes=max_inbound_bytes,
        max_inbound_line_bytes=max_inbound_line_bytes,
        max_inbound_headers=max_inbound_headers,
    )
    new_decoder()  # A bad limit is to fail before any I/O.

    async def shake_hands(transport: Transport, address: Address) -> StompLink:
        if dialer.needs_tls:
            await dialer.start_tls(transport, address)
        if address.websocket:
            await transport.start_websocket(address, _SUBPROTOCOLS)
        await transport.send_all(await greeting.encode())
        decoder = new_decoder()
        connected = await _read_answer(
            transport, decoder, gave_login=greeting.has_login, uses_tls=dialer.needs_tls
        )
        return StompLink(
            transport,
            address,
            sender=sender,
            consumers=consumers,
            decoder=decoder,
            session=wire.Session.agree(connected, send=beats.send, receive=beats.receive),
            close_when_blocked=beats.close_when_blocked,
        )

    def end_subscriptions(error: MoonlinkError | None) -> None:
        for consumer in list(consumers.values()):
            consumer.end(error)

    consumers: dict[str, Consumer] = {}
    dialer = Dialer(addresses, shake_hands, tls=tls, dial=dial, connect_timeout=connect_timeout)
    connection = Connection(
        dialer,
        reconnect=reconnect,
        budget=budget,
        default_budget=_DEFAULT_BUDGET,
        close_timeout=close_timeout,
    )
    connection.on_closed = end_subscriptions
    connection.presumes_earlier_messages = lambda parcel: isinstance(parcel, Settlement)
    sender = Sender(connection, max_frame_bytes)
    async with connection.open():
        yield Client(sender, consumers, limits)
