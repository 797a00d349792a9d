"""One frame, and the reading of its headers.

A header block is text that any publisher can shape, so it is parsed only when read, and as well
as it can be.
"""

import re
from typing import Literal, TypeAlias

from ..._common.content import Headers, parsed_headers

Version: TypeAlias = Literal["1.1", "1.2"]

HANDSHAKE = ("CONNECT", "STOMP", "CONNECTED")  # Their headers are not escaped.
COMMANDS = (
    *HANDSHAKE,
    *("SEND", "SUBSCRIBE", "UNSUBSCRIBE", "ACK", "NACK", "BEGIN", "COMMIT", "ABORT", "DISCONNECT"),
    *("MESSAGE", "RECEIPT", "ERROR"),
)

SUBSCRIPTION = re.compile(rb"\nsubscription:([^\r\n]*)")
"""Finds whom a MESSAGE is for in its raw header block, which spares parsing the rest."""

UNESCAPES = {r"\\": "\\", r"\n": "\n", r"\r": "\r", r"\c": ":"}
_ESCAPE_SEQUENCE = re.compile(r"\\.?", re.DOTALL)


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
            escaped = self.command not in HANDSHAKE
            self._headers = _parse_headers(self._block, self._version, escaped)
        return self._headers

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Frame):
            return NotImplemented
        return (self.command, self.headers, self.body) == (other.command, other.headers, other.body)

    def __repr__(self) -> str:
        # No header values, because those of CONNECT are secret.
        return f"<Frame {self.command} {self.headers.keys()}, {len(self.body)} bytes>"


def raw_headers(frame: Frame) -> bytes:
    """Return its header block as it came."""
    return frame._block  # noqa: SLF001


def _parse_headers(block: bytes, version: Version, escaped: bool) -> Headers:
    text = block.decode(errors="replace")
    malformed = "\ufffd" in text and text.encode() != block
    if version == "1.2":
        text = text.replace("\r\n", "\n")

    def unescape(sequence: re.Match[str]) -> str:
        nonlocal malformed
        malformed |= sequence[0] not in UNESCAPES
        return UNESCAPES.get(sequence[0], sequence[0])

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
