"""WebSocket as a layer that does no I/O. Importing this module needs the ``websocket`` extra.

Both protocols delimit their own frames, so message boundaries mean nothing here: payload is
passed on as it arrives, and a frame of any declared length costs no memory.
"""

from collections.abc import Sequence
from dataclasses import replace

import trio
import wsproto
from wsproto.events import AcceptConnection, RejectConnection, Request
from wsproto.frame_protocol import CloseReason, FrameDecoder, FrameProtocol, Opcode, ParseFailed
from wsproto.utilities import RemoteProtocolError

from .._common.errors import AuthenticationFailed, ConnectFailed, ProtocolError
from .addresses import Address, plain_host

_MAX_RESPONSE_BYTES = 2**16
_LOGIN_REFUSED = (401, 403)


class Upgrade:
    """The HTTP exchange that opens a WebSocket."""

    def __init__(
        self, address: Address, subprotocols: Sequence[str], headers: Sequence[tuple[str, str]]
    ) -> None:
        self._path = address.path.partition("?")[0]
        self._may_hold_login = bool(headers)
        self._response = bytearray()
        self._connection = wsproto.WSConnection(wsproto.ConnectionType.CLIENT)
        request = self._connection.send(
            Request(
                host="-",
                target=address.path,
                subprotocols=list(subprotocols),
                extra_headers=[(name.encode(), value.encode()) for name, value in headers],
            )
        )
        # wsproto would take the port for a part of the last label, and refuse a long one.
        host = str(replace(address, host=plain_host(address.host)))
        self.request = request.replace(b"\r\nHost: -", f"\r\nHost: {host}".encode(), 1)

    def feed(self, data: bytes) -> bytes | None:
        """Take more of the response. Once it is whole, return the bytes that followed it."""
        searched = max(0, len(self._response) - 3)
        self._response += data
        if not b"HTTP/".startswith(self._response[:5]):
            raise ConnectFailed("the server does not answer in HTTP; is this its WebSocket port?")
        end = self._response.find(b"\r\n\r\n", searched)
        if end >= 0:
            self._check(bytes(self._response[: end + 4]))
            return bytes(self._response[end + 4 :])
        if len(self._response) > _MAX_RESPONSE_BYTES:
            raise ConnectFailed(f"the server's HTTP headers pass {_MAX_RESPONSE_BYTES} bytes")
        return None

    def _check(self, head: bytes) -> None:
        try:
            self._connection.receive_data(head)
        except (RemoteProtocolError, UnicodeError) as error:
            raise ConnectFailed(f"the server's WebSocket handshake is broken: {error}") from error
        answer = next(self._connection.events(), None)
        if isinstance(answer, AcceptConnection):
            return
        status = answer.status_code if isinstance(answer, RejectConnection) else None
        is_login = self._may_hold_login and status in _LOGIN_REFUSED
        raise (AuthenticationFailed if is_login else ConnectFailed)(
            f"the server refused a WebSocket at {self._path}{f': HTTP {status}' if status else ''}"
        )


class WebSocketLayer:
    """The client's side of an open WebSocket."""

    def __init__(self) -> None:
        self._encoder = FrameProtocol(client=True, extensions=[])
        # The bare decoder leaves text frames as bytes. RabbitMQ puts any body in a text frame,
        # and wsproto's upper layers would end the connection at the first that is not UTF-8.
        self._decoder = FrameDecoder(client=True)
        self._unanswered_ping: bytes | None = None

    @property
    def reply_owed(self) -> bool:
        return self._unanswered_ping is not None

    def wrap(self, data: bytes, last: bool) -> bytes:
        frames = []
        if self._unanswered_ping is not None:
            frames.append(self._encoder.pong(self._unanswered_ping))
            self._unanswered_ping = None
        if data:
            frames.append(self._encoder.send_data(data, fin=last))
        return b"".join(frames)

    def unwrap(self, data: bytes, into: list[bytes]) -> None:
        self._decoder.receive_bytes(data)
        try:
            while (frame := self._decoder.process_buffer()) is not None:
                payload = frame.payload
                assert isinstance(payload, bytes | bytearray)
                if not frame.opcode.iscontrol():
                    into.append(payload)
                elif frame.opcode is Opcode.PING:
                    # RFC 6455, section 5.5.3: answering the latest ping is enough.
                    self._unanswered_ping = payload
                elif frame.opcode is Opcode.CLOSE:
                    raise _meaning_of_close(payload)
        except ParseFailed as error:
            raise ProtocolError(f"the server broke WebSocket framing: {error}") from error


def _meaning_of_close(payload: bytes) -> Exception:
    code = int.from_bytes(payload[:2])
    if not payload or code == CloseReason.NORMAL_CLOSURE:
        return EOFError()
    reason = payload[2:].decode(errors="replace")
    return trio.BrokenResourceError(f"the server closed the WebSocket with {code} {reason!r}")
