"""Frames, and how bytes become them.

`Decoder` takes time in proportion to its input however that is cut up, and holds no more than
one frame of its stated limits. It judges framing alone.
"""

import re
from collections import deque
from collections.abc import Iterator
from typing import Literal, TypeAlias

from ..._common.content import Headers, Payload, parsed_headers, snapshot
from ..._common.errors import ProtocolError, restate
from ..._common.options import require_choice, require_count

# One frame, and the reading of its headers.
#
# A header block is text that any publisher can shape, so it is parsed only when read, and as well
# as it can be.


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


# The decoder.


_COMMAND_LINES = {name.encode() + end: name for name in COMMANDS for end in (b"", b"\r")}
_LONGEST_COMMAND_LINE = max(map(len, _COMMAND_LINES))

# frame = command EOL *(header EOL) EOL *OCTET NUL *(EOL), where EOL = [CR] LF
_COMMAND_LINE = re.compile(rb"[\r\n]*([^\n]{0,%d})" % (_LONGEST_COMMAND_LINE + 1))
_BLANK_LINE = re.compile(rb"\n\r?\n")
_CONTENT_LENGTH = re.compile(rb"\ncontent-length:(?:([0-9]{1,18})\r?\n)?")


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
