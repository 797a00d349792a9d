"""STOMP 1.2 and 1.1 as bytes and frames, with no I/O.

`Decoder` takes time in proportion to its input however that is cut up, and holds no more than
one frame of its stated limits. It judges framing alone. A header block is text that any publisher
can shape, so it is parsed only when read, and as well as it can be.

`encode` refuses what it cannot carry faithfully: it never trims, drops or repairs.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, Self, TypeAlias

from .._link.content import Headers, HeadersLike, Payload, header_pairs, parsed_headers, snapshot
from .._link.errors import ProtocolError, restate
from .._link.options import require_choice, require_count

__all__ = ["Decoder", "Frame", "Session", "Version", "encode"]

Version: TypeAlias = Literal["1.1", "1.2"]

_HANDSHAKE = ("CONNECT", "STOMP", "CONNECTED")  # Their headers are not escaped.
_COMMANDS = (
    *_HANDSHAKE,
    *("SEND", "SUBSCRIBE", "UNSUBSCRIBE", "ACK", "NACK", "BEGIN", "COMMIT", "ABORT", "DISCONNECT"),
    *("MESSAGE", "RECEIPT", "ERROR"),
)
_COMMAND_LINES = {name.encode() + end: name for name in _COMMANDS for end in (b"", b"\r")}
_LONGEST_COMMAND_LINE = max(map(len, _COMMAND_LINES))

# frame = command EOL *(header EOL) EOL *OCTET NUL *(EOL), where EOL = [CR] LF
_COMMAND_LINE = re.compile(rb"[\r\n]*([^\n]{0,%d})" % (_LONGEST_COMMAND_LINE + 1))
_BLANK_LINE = re.compile(rb"\n\r?\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:(?:([0-9]{1,18})\r?\n)?")
_SUBSCRIPTION = re.compile(rb"\nsubscription:([^\r\n]*)")
_NAMES_OF_A_MESSAGE = {
    "1.2": [(b"id", re.compile(rb"\nack:([^\r\n]*)"))],
    "1.1": [
        (b"message-id", re.compile(rb"\nmessage-id:([^\r\n]*)")),
        (b"subscription", _SUBSCRIPTION),
    ],
}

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


class Decoder:
    """Turns the bytes of either side of a connection into frames.

    Heart-beats, like any line ends between frames, yield nothing.

    Args:
        version: How headers are read, until a CONNECTED frame names a version.
        max_inbound_bytes: The most that a frame's headers and body may take together.
        max_inbound_line_bytes: The longest header line.
        max_inbound_headers: The most headers in one frame.
    """

    def __init__(
        self,
        *,
        version: Version = "1.2",
        max_inbound_bytes: int = 64 * 2**20,
        max_inbound_line_bytes: int = 64 * 2**10,
        max_inbound_headers: int = 4096,
    ) -> None:
        require_choice("version", version, "1.1", "1.2")
        require_count("max_inbound_bytes", max_inbound_bytes)
        require_count("max_inbound_line_bytes", max_inbound_line_bytes)
        require_count("max_inbound_headers", max_inbound_headers)
        self._version = version
        self._max_bytes = max_inbound_bytes
        self._max_line_bytes = max_inbound_line_bytes
        self._max_headers = max_inbound_headers
        self._frames: deque[Frame] = deque()
        self._failure: ProtocolError | None = None
        self._restart(b"")

    def feed(self, data: Payload) -> Iterator[Frame]:
        """Take ``data`` at once, and return an iterator over the frames that are now whole.

        The iterator yields every frame that precedes a fault and then raises `ProtocolError`.
        After a fault the decoder stays failed.
        """
        if self._failure is None:
            try:
                self._take(snapshot(data))
            except ProtocolError as failure:
                self._failure = failure
                self._restart(b"")
        return self._drain()

    def feed_eof(self) -> None:
        """Say that the input has ended. Raises `ProtocolError` if a frame was cut short."""
        if self._failure is None and self._partial:
            self._failure = ProtocolError("the connection closed in the middle of a frame")
        if self._failure is not None:
            raise restate(self._failure)

    def _drain(self) -> Iterator[Frame]:
        frames = self._frames
        while frames:
            yield frames.popleft()
        if self._failure is not None:
            raise restate(self._failure)

    def _restart(self, beginning: bytes) -> None:
        self._partial = bytearray(beginning)
        self._scanned = 0  # How much of it has been searched, so that nothing is searched twice.
        self._line_start = 0
        self._block_start = 0
        self._header_count = 0
        self._body_start = 0
        self._body_length: int | None = None

    def _take(self, data: bytes) -> None:
        if self._partial:
            self._partial += data
            if not self._partial_is_whole():
                return
            data = bytes(self._partial)
        self._restart(data[self._split(data) :].lstrip(b"\r\n"))
        if self._partial:
            self._partial_is_whole()  # It is not, but it may have passed a limit already.

    def _split(self, data: bytes) -> int:
        """Queue the whole frames in ``data``, and return where the rest begins."""
        # A block this short can pass neither limit on headers, which spares the hot path both.
        harmless = min(self._max_line_bytes, self._max_headers)
        position, end = 0, len(data)
        while True:
            line = _COMMAND_LINE.match(data, position)
            assert line is not None
            block_start = line.end()
            blank = _BLANK_LINE.search(data, block_start)
            if blank is None:
                return position
            command = _COMMAND_LINES.get(line[1])
            if command is None:
                raise _unknown_command(line[1])
            last_line_end, body_start = blank.span()
            block = data[block_start : last_line_end + 1]
            if len(block) > harmless:
                self._check_headers(block.count(b"\n") - 1, max(map(len, block.split(b"\n"))))
            length = _declared_length(block)
            body_end = data.find(0, body_start) if length is None else body_start + length
            if not 0 <= body_end < end:
                return position
            if len(block) + body_end - body_start > self._max_bytes:
                raise self._too_large()
            if data[body_end]:
                raise ProtocolError(f"a {command} frame does not end after its content-length")
            frame = Frame(command, block, data[body_start:body_end], self._version)
            self._frames.append(frame)
            if command == "CONNECTED":
                self._version = "1.1" if frame.headers.get("version") == "1.1" else "1.2"
            position = body_end + 1

    def _partial_is_whole(self) -> bool:
        """Look at what is new of an unfinished frame, and fail as soon as it passes a limit."""
        partial = self._partial
        if not self._body_start and not self._scan_lines():
            return False
        if self._body_length is not None:
            return len(partial) > self._body_start + self._body_length
        if partial.find(0, self._scanned) >= 0:
            return True
        self._scanned = len(partial)
        self._check_size(len(partial) - self._body_start)
        return False

    def _scan_lines(self) -> bool:
        """Go on through the lines of an unfinished frame, and say whether its body has begun."""
        partial = self._partial
        while (line_end := partial.find(b"\n", self._scanned)) >= 0:
            line = bytes(partial[self._line_start : line_end])
            if not self._block_start:
                if line not in _COMMAND_LINES:
                    raise _unknown_command(line)
                self._block_start = line_end
            elif line in (b"", b"\r"):
                self._scanned = self._body_start = line_end + 1
                block = bytes(partial[self._block_start : self._line_start])
                self._body_length = _declared_length(block)
                self._check_size(self._body_length or 0)
                return True
            else:
                self._header_count += 1
                self._check_headers(self._header_count, len(line))
            self._scanned = self._line_start = line_end + 1
        self._scanned = len(partial)
        if self._block_start:
            self._check_headers(self._header_count, len(partial) - self._line_start)
            self._check_size(0)
        elif len(partial) > _LONGEST_COMMAND_LINE:
            raise _unknown_command(bytes(partial))
        return False

    def _check_headers(self, count: int, line_bytes: int) -> None:
        if count > self._max_headers:
            raise ProtocolError(
                f"a frame has more than max_inbound_headers={self._max_headers} headers"
            )
        if line_bytes > self._max_line_bytes:
            raise ProtocolError(
                f"a header line is longer than max_inbound_line_bytes={self._max_line_bytes}"
            )

    def _check_size(self, body_bytes: int) -> None:
        if self._line_start - self._block_start + body_bytes > self._max_bytes:
            raise self._too_large()

    def _too_large(self) -> ProtocolError:
        return ProtocolError(f"a frame is larger than max_inbound_bytes={self._max_bytes}")


def _unknown_command(line: bytes) -> ProtocolError:
    return ProtocolError(f"expected a STOMP command, not {line[: _LONGEST_COMMAND_LINE + 1]!r}")


def _declared_length(block: bytes) -> int | None:
    header = _CONTENT_LENGTH.search(block)
    if header is None:
        return None
    if header[1] is None:
        raise ProtocolError("content-length is not a number of bytes within max_inbound_bytes")
    return int(header[1])


def encode(
    command: str, headers: HeadersLike = (), body: Payload = b"", *, version: Version = "1.2"
) -> bytes:
    """Return the bytes of one frame. A frame with a body gets its ``content-length``.

    Raises:
        ValueError: The command is unknown, ``content-length`` is wrong, or a header holds what
            this frame cannot carry: a NUL, a CR in STOMP 1.1, or a line end in the handshake.
    """
    if command not in _COMMANDS:
        raise ValueError(f"{command!r} is not a STOMP command")
    body = snapshot(body)
    pairs = header_pairs(headers)
    length = str(len(body))
    declared = parsed_headers(pairs).get("content-length")
    if declared is None and body:
        pairs += (("content-length", length),)
    elif declared not in (None, length):
        raise ValueError(f"content-length is {declared!r}, but the body has {length} bytes")
    lines = _plain_lines(pairs) if command in _HANDSHAKE else _escaped_lines(pairs, version)
    return b"%b\n%b\n%b\0" % (command.encode(), lines, body)


def _escaped_lines(pairs: tuple[tuple[str, str], ...], version: Version) -> bytes:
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
            if (value := source.search(message._block)) is None:
                raise ValueError(f"the message lacks the headers that name it in {command}")
            lines += b"%b:%b\n" % (name, value[1])
        if headers:
            lines += _escaped_lines(header_pairs(headers), self.version)
        return b"%b\n%b\n\0" % (command.encode(), lines)
