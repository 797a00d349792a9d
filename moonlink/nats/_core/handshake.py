"""From an open socket to a link: INFO, TLS, CONNECT, and two round trips."""

import ssl
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

import trio

from ..._common.errors import AuthenticationFailed, ConnectFailed, TlsHandshakeFailed
from ..._common.options import require_flag
from ..._common.package import VERSION
from ..._engine.connection import Connection
from ..._engine.dialer import Dialer
from ..._engine.link import is_logged
from ..._engine.outbox import Outbox
from ..._engine.timers import Timers
from ..._net.addresses import Address
from ..._net.transport import Transport
from .._wire.decoder import Err, Event, Info, Ping, Pong
from .._wire.encoder import PING, PONG, encode_connect
from .auth import Login
from .errors import refuses_login
from .frame_log import log_received, log_sent
from .message import MsgDecoder
from .protocol import KeepAlive, NatsProtocol
from .sender import Sender
from .session import NatsSession

_MAX_NAME_BYTES = 1024


class Handshaker:
    """Does the handshake of each of one client's links."""

    def __init__(
        self,
        connection: Connection[NatsProtocol],
        session: NatsSession,
        sender: Sender,
        login: Login,
        keep_alive: KeepAlive,
        *,
        name: str | None,
        echo: bool,
    ) -> None:
        if name is not None and not (
            isinstance(name, str) and len(name.encode()) <= _MAX_NAME_BYTES
        ):
            raise ValueError(f"name must be a str of at most {_MAX_NAME_BYTES} bytes")
        require_flag("echo", echo)
        self._dialer = connection.dialer
        self._login = login
        self._make_protocol = partial(
            NatsProtocol,
            session=session,
            sender=sender,
            reports=connection.reports,
            keep_alive=keep_alive,
            discover=connection.dialer.discover,
        )
        self._fields: dict[str, object] = {
            "verbose": False,
            "pedantic": False,
            "protocol": 1,
            "headers": True,
            "no_responders": True,
            "echo": echo,
            "lang": "python-moonlink",
            "version": VERSION,
        }
        if name is not None:
            self._fields["name"] = name

    async def shake_hands(
        self, transport: Transport, address: Address, outbox: Outbox, timers: Timers
    ) -> NatsProtocol:
        dialer = self._dialer
        if dialer.needs_tls and (address.websocket or dialer.tls.handshake_first):
            await dialer.start_tls(transport, address)
        if address.websocket:
            await dialer.start_websocket(transport, address)
        exchange = _Exchange(transport, address)
        greeting, greeted_over_tls = await exchange.greeting(), transport.secure
        if not transport.secure and not address.websocket:
            await _upgrade(dialer, transport, address, greeting)
            if transport.secure:
                # What came with the plaintext greeting must not pass for the server's word.
                exchange = _Exchange(transport, address)
        nonce = greeting.fields.get("nonce")
        login = await self._login.fields(nonce if isinstance(nonce, str) else None, address.login)
        connect = encode_connect({**self._fields, "tls_required": transport.secure, **login})
        await exchange.round_trip(connect)
        # An account's own max_payload comes in an INFO that follows the first PONG.
        await exchange.round_trip()
        infos = [(greeting, greeted_over_tls), (Info(exchange.news), transport.secure)]
        return self._make_protocol(
            address, outbox, timers, exchange.decoder, infos, is_secure=transport.secure
        )


async def _upgrade(dialer: Dialer, transport: Transport, address: Address, greeting: Info) -> None:
    required = greeting.fields.get("tls_required")
    if required or (dialer.needs_tls and greeting.fields.get("tls_available")):
        await dialer.start_tls(transport, address)
    elif dialer.needs_tls:
        raise TlsHandshakeFailed("the server does not offer TLS")


def _explain(error: trio.BrokenResourceError) -> ConnectFailed:
    # Under TLS 1.3, a refused client certificate shows only at the first read.
    if isinstance(error.__cause__, ssl.SSLError):
        return TlsHandshakeFailed(str(error))
    reason = str(error) or "the connection broke during the handshake"
    # Over WebSocket the -ERR can go missing, and then the close frame gives the reason.
    return (AuthenticationFailed if refuses_login(reason) else ConnectFailed)(reason)


class _Exchange:
    """Reads and writes for the handshake, which runs before there is a reader or a writer."""

    def __init__(self, transport: Transport, address: Address) -> None:
        self.decoder = MsgDecoder()
        self.news: dict[str, object] = {}
        self._transport = transport
        self._address = address
        self._events: Iterator[Event] = iter(())

    async def greeting(self) -> Info:
        hint = "" if self._transport.secure else "; does it need Tls(handshake_first=True)?"
        event = await self._next(f"before its greeting{hint}")
        if not isinstance(event, Info):
            raise ConnectFailed(f"the server began with {event!r}, not with INFO")
        return event

    async def round_trip(self, frames: bytes = b"") -> None:
        await self._send(frames + PING)
        while not isinstance(event := await self._next(), Pong):
            if isinstance(event, Ping):
                await self._send(PONG)
            elif isinstance(event, Info):
                self.news = {**self.news, **event.fields} if len(self.news) < 256 else self.news

    async def _send(self, data: bytes) -> None:
        if is_logged():
            log_sent(self._address, data)
        # A server that has hung up has usually said why, and the next receive will tell.
        with suppress(trio.BrokenResourceError):
            await self._transport.send_all(data)

    async def _next(self, when: str = "during the handshake") -> Event:
        while (event := next(self._events, None)) is None:
            try:
                data = await self._transport.receive_some(2**16)
            except trio.BrokenResourceError as error:
                raise _explain(error) from error
            if not data:
                raise ConnectFailed(f"the server hung up {when}")
            self._events = self.decoder.feed(data)
            if is_logged():
                self._events = log_received(self._address, self._events)
        if isinstance(event, Err):
            raise (AuthenticationFailed if refuses_login(event.text) else ConnectFailed)(event.text)
        return event
