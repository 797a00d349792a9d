"""Frames into bytes. What cannot be carried faithfully is refused: never trimmed or repaired."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from ..._common.content import HeadersLike, Payload, header_pairs, parsed_headers, snapshot
from ..._common.errors import ProtocolError
from ..._common.options import require_choice
from .decoder import COMMANDS, HANDSHAKE, SUBSCRIPTION, UNESCAPES, Frame, Version

_ESCAPES = {ord(character): escape for escape, character in UNESCAPES.items()}
_SPECIAL = re.compile(r"[\\\n\r:\0]")


def encode(
    command: str, headers: HeadersLike = (), body: Payload = b"", *, version: Version = "1.2"
) -> bytes:
    """Return the bytes of one frame. A frame with a body gets its ``content-length``.

    Raises:
        ValueError: The command is unknown, ``content-length`` is wrong, or a header holds what
            this frame cannot carry: a NUL, a CR in STOMP 1.1, or a line end in the handshake.
    """
    if command not in COMMANDS:
        raise ValueError(f"{command!r} is not a STOMP command")
    body = snapshot(body)
    pairs = header_pairs(headers)
    length = str(len(body))
    declared = parsed_headers(pairs).get("content-length")
    if declared is None and body:
        pairs += (("content-length", length),)
    elif declared not in (None, length):
        raise ValueError(f"content-length is {declared!r}, but the body has {length} bytes")
    lines = _plain_lines(pairs) if command in HANDSHAKE else escaped_lines(pairs, version)
    return b"%b\n%b\n%b\0" % (command.encode(), lines, body)


def escaped_lines(pairs: tuple[tuple[str, str], ...], version: Version) -> bytes:
    lines = ""
    for name, value in pairs:
        if not name:
            raise ValueError("a header needs a name")
        if _SPECIAL.search(both := name + value):
            if "\0" in both:
                raise ValueError(f"header {name!r} holds a NUL, which STOMP cannot escape")
            if version == "1.1" and "\r" in both:
                raise ValueError(f"header {name!r} holds a CR, which STOMP 1.1 cannot escape")
            name, value = name.translate(_ESCAPES), value.translate(_ESCAPES)
        lines += f"{name}:{value}\n"
    return lines.encode()


def _plain_lines(pairs: tuple[tuple[str, str], ...]) -> bytes:
    for name, value in pairs:
        if not name or ":" in name or re.search("[\r\n\0]", name + value):
            raise ValueError(
                f"header {name!r} cannot go in the handshake, which escapes nothing: a name must "
                "not be empty or hold a colon, and neither part may hold a CR, LF or NUL"
            )
    return "".join(f"{name}:{value}\n" for name, value in pairs).encode()


_NAMES_OF_A_MESSAGE = {
    "1.2": [(b"id", re.compile(rb"\nack:([^\r\n]*)"))],
    "1.1": [
        (b"message-id", re.compile(rb"\nmessage-id:([^\r\n]*)")),
        (b"subscription", SUBSCRIPTION),
    ],
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Session:
    """What a client and a broker agreed in their handshake."""

    version: Version
    """The version of STOMP that both speak."""
    server: str
    """The broker's name for itself, such as ``"ActiveMQ/5.17.2"``. It may be empty."""
    send_interval: float
    """The longest that the client may stay silent, in seconds. Zero is no limit."""
    receive_interval: float
    """The same for the broker."""
    dialect: str = "unknown"
    """What a client takes the broker for: ``"activemq"``, ``"rabbitmq"``, ``"artemis"``,
    ``"unknown"``, or ``"peer"`` for a plain `moonlink.testing.stomp_peer`.
    """

    @classmethod
    def agree(cls, connected: Frame, *, send: float, receive: float) -> Self:
        """Read the broker's answer to a CONNECT that offered these heart-beat intervals.

        Raises:
            ProtocolError: It is no CONNECTED frame of STOMP 1.1 or 1.2.
        """
        if connected.command != "CONNECTED":
            raise ProtocolError(f"expected CONNECTED, not {connected.command}")
        version = connected.headers.get("version", "1.0")
        if version not in ("1.1", "1.2"):
            raise ProtocolError(f"the broker speaks STOMP {version[:20]}, not 1.2 or 1.1")
        heartbeat = connected.headers.get("heart-beat", "0,0")
        answer = re.fullmatch(r" *([0-9]{1,12}) *, *([0-9]{1,12}) *", heartbeat)
        if answer is None:
            raise ProtocolError(f"heart-beat is not two numbers: {heartbeat[:40]!r}")
        can_send, wants = int(answer[1]) / 1000, int(answer[2]) / 1000
        return cls(
            version="1.1" if version == "1.1" else "1.2",
            server=connected.headers.get("server", ""),
            send_interval=max(send, wants) if send and wants else 0.0,
            receive_interval=max(receive, can_send) if receive and can_send else 0.0,
        )

    def encode_settlement(
        self, command: Literal["ACK", "NACK"], message: Frame, headers: HeadersLike = ()
    ) -> bytes:
        """Return the ACK or NACK for a MESSAGE, which it names in the broker's own bytes.

        Raises:
            ValueError: The message has no name to settle it by, or `encode` would refuse a header.
        """
        require_choice("command", command, "ACK", "NACK")
        lines = b""
        for name, source in _NAMES_OF_A_MESSAGE[self.version]:
            if (value := source.search(message._block)) is None:  # noqa: SLF001
                raise ValueError(f"the message lacks the headers that name it in {command}")
            lines += b"%b:%b\n" % (name, value[1])
        if headers:
            lines += escaped_lines(header_pairs(headers), self.version)
        return b"%b\n%b\n\0" % (command.encode(), lines)
