"""From an open socket to a link: TLS, CONNECT, and the broker's answer."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import trio

from ..._common.content import HeadersLike
from ..._common.errors import AuthenticationFailed, ConnectFailed, Disconnected, Outcome
from ..._common.options import Secret, reveal
from ..._engine.connection import Connection
from ..._engine.link import is_logged
from ..._engine.outbox import Outbox
from ..._engine.timers import Timers
from ..._net.addresses import Address, UrlLogin
from ..._net.transport import Dial, Transport
from .._wire.decoder import Decoder, Frame
from .._wire.encoder import Session as Agreement
from .._wire.encoder import encode
from .dialects import DialectChoice
from .errors import refusal_of
from .frame_log import log_received, log_sent
from .parcels import Receipts
from .protocol import Heartbeat, HeartbeatMonitor, StompProtocol, heartbeat_header
from .routes import Routes
from .sender import Sender, custom_headers
from .session import StompSession
from .side_connection import Kind, KnownQueues, QueueQuestions, SideConnection

_SUBPROTOCOLS = ("v12.stomp", "v11.stomp")
_SET_BY_THE_CLIENT = frozenset(
    ("accept-version", "host", "heart-beat", "login", "passcode", "receipt", "content-length")
)
_HEADER_OF = {"vhost": "host", "user": "login", "password": "passcode", "client_id": "client-id"}
_UNSENDABLE = re.compile(r"[\r\n\0\ud800-\udfff]")
_READ_BYTES = 2**16
_TLS_ALERT = b"\x15\x03"
_OPENWIRE = b"\x01ActiveMQ"  # After four bytes of length.


class ConnectFrame:
    """The CONNECT frame. Its errors never quote a value."""

    def __init__(
        self,
        user: Secret | None,
        password: Secret | None,
        from_urls: list[UrlLogin | None],
        vhost: str,
        heartbeat: Heartbeat,
        client_id: str | None,
        headers: HeadersLike | None,
        choice: DialectChoice,
    ) -> None:
        for from_url in filter(None, from_urls):
            if user is not None or (password is not None and from_url.password is not None):
                raise ValueError("give the login in the address or as options, not both")
        if user is None and password is not None and not any(from_urls):
            raise ValueError("password needs user")
        self.choice = choice
        custom = custom_headers(headers, _SET_BY_THE_CLIENT)
        if client_id is not None and (
            client_id == "" or callable(client_id) or "client-id" in dict(custom)
        ):
            raise ValueError("client_id must be a name, given once: as the option or as a header")
        self.client_id = client_id or dict(reversed(custom)).get("client-id") or None
        self._given = {"vhost": vhost, "user": user, "password": password, "client_id": client_id}
        self._headers = [
            ("accept-version", "1.1,1.2"),
            ("heart-beat", heartbeat_header(heartbeat)),
            *custom,
        ]
        for options in map(self._options, from_urls):
            self._encode({k: v for k, v in options.items() if not callable(v)})

    def has_login(self, from_url: UrlLogin | None) -> bool:
        return "user" in self._options(from_url)

    async def encode(self, from_url: UrlLogin | None) -> bytes:
        """Ask the secrets' functions anew."""
        return self._encode({k: await reveal(v) for k, v in self._options(from_url).items()})

    def _options(self, from_url: UrlLogin | None) -> dict[str, Secret]:
        options = dict(self._given)
        if from_url is not None:
            options["user"] = from_url.user
            if from_url.password is not None:
                options["password"] = from_url.password
        if options["user"] is None:
            del options["password"]  # It goes with a user that another address names.
        return {name: value for name, value in options.items() if value is not None}

    def _encode(self, options: dict[str, object]) -> bytes:
        login = []
        for option, value in options.items():
            if not isinstance(value, str) or _UNSENDABLE.search(value):
                raise ValueError(f"{option} must be a str of valid text, with no CR, LF or NUL")
            login.append((_HEADER_OF[option], value))
        # The broker has yet to say who it is, and most unescape this frame.
        named = self.choice.named
        backslash = "\\\\" if named is None or named.unescapes_connect else "\\"
        headers = [(name, value.replace("\\", backslash)) for name, value in login + self._headers]
        return encode("CONNECT", headers)


class Handshaker:
    """Does the handshake of each of one client's links."""

    def __init__(
        self,
        connection: Connection[StompProtocol],
        session: StompSession,
        hello: ConnectFrame,
        heartbeat: Heartbeat,
        new_decoder: Callable[[], Decoder],
        max_frame_bytes: int,
        dial: Dial | None,
    ) -> None:
        self._dial = dial
        self._dialer = connection.dialer
        self._reports = connection.reports
        self._lifecycle = connection.lifecycle
        self._pacer = connection.pacer
        self._session = session
        self._hello = hello
        self._heartbeat = heartbeat
        self._new_decoder = new_decoder
        self._max_frame_bytes = max_frame_bytes

    async def shake_hands(
        self, transport: Transport, address: Address, outbox: Outbox, timers: Timers
    ) -> StompProtocol:
        for registration in list(self._session.live.values()):
            if registration.position.may_skip:
                registration.position.note_kind(await self._probe(address, registration.name))
        beats, decoder = self._heartbeat, self._new_decoder()
        agreed = await self._log_in(transport, address, decoder)
        dialect = self._hello.choice.given(agreed.server)
        agreed, close_when_blocked = replace(agreed, dialect=dialect.name), beats.close_when_blocked
        if dialect.idle_limit and not agreed.send_interval:
            agreed, close_when_blocked = replace(agreed, send_interval=dialect.idle_limit), False
        outbox.allow_messages_of(self._max_frame_bytes)
        may_never_answer = dialect.gives_receipts and not dialect.is_known
        questions = QueueQuestions(partial(self._probe, address), timers)
        sender = Sender(
            address,
            outbox,
            Receipts(outbox, self._reports, are_certain=not may_never_answer),
            agreed,
            dialect,
            self._lifecycle,
            self._pacer,
            self._session.new_id,
            partial(self._open_side_connection, address),
            KnownQueues(questions, self._reports) if dialect.confirms_missing_queues else None,
        )
        heartbeats = HeartbeatMonitor(
            address, agreed, close_when_blocked, outbox, timers, lambda: transport.last_progress
        )
        routes = Routes(sender, timers, questions)
        return StompProtocol(routes, decoder, heartbeats, self._session, self._reports)

    async def _probe(self, address: Address, destination: str) -> Kind:
        async with await self._open_side_connection(address) as side:
            return await side.kind_of(destination)

    async def _open_side_connection(self, address: Address) -> SideConnection:
        try:
            return await self._connect_side(address)
        except AuthenticationFailed:
            raise
        except ConnectFailed as error:  # To a client that is running, this is an outage.
            reason = f"a second connection could not be made: {error}"
            raise Disconnected(reason, outcome=Outcome.NOT_SENT) from error

    async def _connect_side(self, address: Address) -> SideConnection:
        transport, decoder = await Transport.open(address, self._dial), self._new_decoder()
        try:
            agreed = await self._log_in(transport, address, decoder)
        except BaseException as error:
            await transport.aclose()
            if isinstance(error, trio.BrokenResourceError):
                raise ConnectFailed(f"{address} hung up before it answered CONNECT") from error
            raise
        dialect = self._hello.choice.given(agreed.server)
        return SideConnection(transport, address, decoder, agreed.version, dialect)

    async def _log_in(self, transport: Transport, address: Address, decoder: Decoder) -> Agreement:
        dialer, beats = self._dialer, self._heartbeat
        if dialer.needs_tls:
            await dialer.start_tls(transport, address)
        if address.websocket:
            await dialer.start_websocket(transport, address, _SUBPROTOCOLS)
        hello = await self._hello.encode(address.login)
        if is_logged():
            log_sent(address, hello)
        await transport.send_all(hello)
        answer = await self._read_frame(transport, address, decoder)
        if answer is None:
            hint = "" if dialer.needs_tls else " (if this is its TLS port, use stomp+ssl://)"
            raise ConnectFailed(f"the server hung up before it answered CONNECT{hint}")
        if answer.command == "ERROR":  # At once: RabbitMQ would take ten seconds to hang up.
            raise refusal_of(
                answer,
                gave_login=self._hello.has_login(address.login),
                named_dialect=self._hello.choice.named is not None,
            )
        return Agreement.agree(answer, send=beats.send, receive=beats.receive)

    async def _read_frame(
        self, transport: Transport, address: Address, decoder: Decoder
    ) -> Frame | None:
        """Return the broker's next frame, unless it hangs up. Later ones stay in the decoder."""
        while data := await transport.receive_some(_READ_BYTES):
            if data.startswith(_TLS_ALERT):
                raise ConnectFailed("the server answered in TLS: use stomp+ssl:// for this port")
            if data.startswith(_OPENWIRE, 4):
                raise ConnectFailed(
                    "this is ActiveMQ's OpenWire port: its STOMP port is often 61613"
                )
            frames = decoder.feed(data)
            for frame in log_received(address, frames) if is_logged() else frames:
                return frame
        return None
