"""One frame: reading its headers, and writing it.

A header block is text that any publisher can shape, so it is parsed only when read, and as well
as it can be. `encode` refuses what it cannot carry faithfully: it never trims, drops or repairs.
"""

import re
from typing import Literal, TypeAlias

from .._link.content import Headers, HeadersLike, Payload, header_pairs, parsed_headers, snapshot

Version: TypeAlias = Literal["1.1", "1.2"]

_HANDSHAKE = ("CONNECT", "STOMP", "CONNECTED")  # Their headers are not escaped.
COMMANDS = (
    *_HANDSHAKE,
    *("SEND", "SUBSCRIBE", "UNSUBSCRIBE", "ACK", "NACK", "BEGIN", "COMMIT", "ABORT", "DISCONNECT"),
    *("MESSAGE", "RECEIPT", "ERROR"),
)

SUBSCRIPTION = re.compile(rb"\nsubscription:([^\r\n]*)")
"""Finds whom a MESSAGE is for in its raw header block, which spares parsing the rest."""

_UNESCAPES = {r"\\": "\\", r"\n": "\n", r"\r": "\r", r"\c": ":"}
_ESCAPES = {ord(character): escape for escape, character in _UNESCAPES.items()}
_ESCAPE_SEQUENCE = re.compile(r"\\.?", re.DOTALL)
_SPECIAL = re.compile(r"[\\\n\r:\0]")


class Frame:
    """One frame, as `Decoder` makes it."""

    __slots__ = ("_block", "_headers", "_version", "body", "command")

    command: str
    """The frame's first line, such as ``"MESSAGE"``."""
    body: bytes
    """Everything between the blank line and the closing NUL."""

    def __init__(self, command: str, block: bytes, body: bytes, version: Version = "1.2") -> None:
        self.command = command
        self.body = body
        # It starts and ends with LF, so that one search finds any header by its whole name.
        self._block = block
        self._version = version
        self._headers: Headers | None = None

    @property
    def headers(self) -> Headers:
        """The headers, unescaped. Of a repeated name, the first value counts."""
        if self._headers is None:
            escaped = self.command not in _HANDSHAKE
            self._headers = _parse_headers(self._block, self._version, escaped)
        return self._headers

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frame):
            return NotImplemented
        return (self.command, self.headers, self.body) == (other.command, other.headers, other.body)

    def __repr__(self) -> str:
        # No header values, because those of CONNECT are secret.
        return f"<Frame {self.command} {self.headers.keys()}, {len(self.body)} bytes>"


def _parse_headers(block: bytes, version: Version, escaped: bool) -> Headers:
    text = block.decode(errors="replace")
    malformed = "\ufffd" in text and text.encode() != block
    if version == "1.2":
        text = text.replace("\r\n", "\n")

    def unescape(sequence: re.Match[str]) -> str:
        nonlocal malformed
        malformed |= sequence[0] not in _UNESCAPES
        return _UNESCAPES.get(sequence[0], sequence[0])

    pairs = []
    for line in text.split("\n")[1:-1]:
        name, colon, value = line.partition(":")
        if not colon:
            malformed = True
            continue
        if escaped and "\\" in line:
            name = _ESCAPE_SEQUENCE.sub(unescape, name)
            value = _ESCAPE_SEQUENCE.sub(unescape, value)
        pairs.append((name, value))
    return parsed_headers(tuple(pairs), malformed)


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
    lines = _plain_lines(pairs) if command in _HANDSHAKE else escaped_lines(pairs, version)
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
