"""What `compiled.c` does, in Python. The caches and the odd spellings here are all for speed."""

import re
import threading
from collections.abc import Callable
from itertools import repeat
from typing import Any, Generic, TypeVar

from trio.lowlevel import enable_ki_protection

MessageT = TypeVar("MessageT")
TicketT = TypeVar("TicketT")
ValueT = TypeVar("ValueT")

_MAX_SUBJECT = 256
_MAX_BLOCK = 4096
_MAX_LINE = 1024
_MAX_MESSAGES = 256
_LONG_AGO = float("-inf")

CACHED = 16384
"""A cache of this many entries is emptied. An lru_cache's upkeep would show with many subjects."""

_TOKEN = r"[!-)+-\-/-=?-~]++"  # Printable ASCII without space, dot or wildcard.
_is_subject = re.compile(rf"{_TOKEN}(?:\.{_TOKEN})*+").fullmatch
_is_header_name = re.compile(r"[!-9;-~]{1,256}").fullmatch
_ROUTING = r" ([^\0- ]++) ([^\0- ]++) (?:([^\0- ]++) )?"
_match_msg = re.compile(rf"MSG{_ROUTING}()([0-9]{{1,9}}+)\r").fullmatch
_match_hmsg = re.compile(rf"HMSG{_ROUTING}([0-9]{{1,9}}+) ([0-9]{{1,9}}+)\r").fullmatch

_new = object.__new__

_Line = tuple[str, str, str | None, int, int]

_pub_heads: dict[str, bytes] = {}
_hpub_heads: dict[str, bytes] = {}
_size_lines: dict[int, bytes] = {}
_field_starts: dict[str, str] = {}
_lines: dict[bytes, _Line] = {}


class Turn:
    """A stretch of time, and a number of calls, that only the thread which started it may use."""

    __slots__ = ("_clock", "_this_thread")

    def __init__(self) -> None:
        self._clock: Callable[[], float] = float
        self._this_thread = threading.local()

    def start(self, clock: Callable[[], float], seconds: float, calls: int) -> None:
        self._clock = clock
        self._this_thread.ends = repeat(clock() + seconds, calls)  # Cheaper than a counter.

    def has_turn(self) -> bool:
        """Use up one call, and say whether the turn was still on."""
        try:
            return self._clock() < next(self._this_thread.ends, _LONG_AGO)
        except AttributeError:
            return False


class Frames(Generic[TicketT]):
    """The PUB and HPUB frames of one batch, up to ``max_size`` bytes.

    Each has a key, which is its head or, in C, just its subject if that says as much. Neighbours
    with the same key may share a ticket.
    """

    __slots__ = ("_key", "_max_size", "_parcel", "_parts", "_ticket", "_ticket_type", "size")

    def __init__(self, parcel: Any, ticket_type: type[TicketT], max_size: int) -> None:
        self.size = 0
        self._parcel = parcel
        self._ticket_type = ticket_type
        self._max_size = max_size
        self._parts: list[bytes] = []  # Three for each: head, sizes and body.
        self._key = b""
        self._ticket: TicketT | None = None

    def __len__(self) -> int:
        return len(self._parts) // 3

    @enable_ki_protection
    def add(self, head: bytes, block: bytes, body: bytes) -> TicketT | None:
        """Take a message that the encoder has checked, or return `None` if there is no room."""
        size = len(body)
        if block:
            head = head.replace(b"PUB", b"HPUB", 1)
            sizes = b" %d %d\r\n%b" % (len(block), len(block) + size, block)
        else:
            try:
                sizes = _size_lines[size]
            except KeyError:
                sizes = _remember(_size_lines, size, b" %d\r\n" % size)
        size = self.size + (len(head) + len(sizes) + size)
        if size > self._max_size:
            return None
        self.size = size
        self._parts.append(head)
        self._parts.append(sizes)
        self._parts.append(body)
        if head != self._key:
            self._key = head
            ticket: Any = _new(self._ticket_type)  # Its __init__ would cost twice as much.
            ticket._parcel, ticket._key, self._ticket = self._parcel, head, ticket  # noqa: SLF001
        return self._ticket

    @enable_ki_protection
    def check_and_add(self, subject: Any, data: Any, reply: Any, headers: Any) -> TicketT | None:
        """Take a message as the user gave it, or return `None` unless it is plain and fits."""
        heads = _pub_heads if headers is None else _hpub_heads
        try:
            head = heads[subject]
        except (KeyError, TypeError):
            if not _is_plain_subject(subject):
                return None
            verb = b"PUB" if headers is None else b"HPUB"
            head = _remember(heads, subject, b"\r\n%b %b" % (verb, subject.encode()))
        if reply is not None:
            if not _is_plain_subject(reply):
                return None
            head += b" " + reply.encode()
        if type(data) is not bytes:
            return None
        size = len(data)
        if headers is None:
            try:
                sizes = _size_lines[size]
            except KeyError:
                return self.add(head, b"", data)
        elif not (sizes := _sizes_and_block(headers, size)):
            return None
        # The end of `add` again, because a call more costs a tenth of the speed.
        size = self.size + (len(head) + len(sizes) + size)
        if size > self._max_size:
            return None
        self.size = size
        self._parts.append(head)
        self._parts.append(sizes)
        self._parts.append(data)
        if head is not self._key:
            self._key = head
            ticket: Any = _new(self._ticket_type)
            ticket._parcel, ticket._key, self._ticket = self._parcel, head, ticket  # noqa: SLF001
        return self._ticket

    def close(self) -> tuple[list[bytes], list[bytes]]:
        """Take no more, and hand over the bytes to write and each message's key."""
        parts, keys = self._parts, self._parts[::3]
        self._parts, self._parcel, self._ticket = [], None, None
        self.size = self._max_size = 0
        if parts:
            # The first message has no body before it to end, and the last has no head after it.
            parts[0] = parts[0][2:]
            parts.append(b"\r\n")
        return parts, keys


def split_messages(
    data: bytes, position: int, max_size: int, message_type: Callable[..., MessageT]
) -> tuple[list[MessageT], int]:
    """Return a run of whole, plainly spelt MSG and HMSG from this position, and where it ends."""
    messages = []
    find, startswith, known = data.find, data.startswith, _lines.get
    for _ in range(_MAX_MESSAGES):
        if not (start := find(b"\n", position) + 1):
            break
        line = data[position : start - 1]
        if (fields := known(line) or _parse_line(line)) is None:
            break
        subject, sid, reply, header_size, size = fields
        end = start + size
        if size > max_size or not startswith(b"\r\n", end):
            break
        if header_size:
            block, body = data[start : start + header_size], data[start + header_size : end]
            messages.append(message_type(subject, sid, reply, block, body, size))
        else:
            messages.append(message_type(subject, sid, reply, b"", data[start:end], size))
        position = end + 2
    return messages, position


def _parse_line(line: bytes) -> _Line | None:
    text = line.decode("utf-8", "surrogateescape")
    if len(line) >= _MAX_LINE or not (match := _match_msg(text) or _match_hmsg(text)):
        return None
    subject, sid, reply, header_digits, digits = match.groups()
    header_size, size = int(header_digits) if header_digits else 0, int(digits)
    if header_size > size:
        return None
    fields = subject, sid, reply, header_size, size
    # A busy subject repeats its lines, but an inbox is mostly used once.
    if reply is None and subject[0] != "_" and len(line) <= _MAX_SUBJECT:
        _remember(_lines, line, fields)
    return fields


def _is_plain_subject(subject: object) -> bool:
    return type(subject) is str and len(subject) <= _MAX_SUBJECT and bool(_is_subject(subject))


def _sizes_and_block(headers: object, body_size: int) -> bytes:
    """Return what stands between an HPUB's head and its body, or nothing to decline."""
    if type(headers) is not dict or not headers:
        return b""
    text = "NATS/1.0"
    for name, value in headers.items():
        if type(value) is not str or not value.isprintable():
            return b""
        try:
            text += _field_starts[name] + value
        except KeyError:
            if type(name) is not str or not _is_header_name(name):
                return b""
            text += _remember(_field_starts, name, f"\r\n{name}: ") + value
    size = len(text) + 4
    if size > _MAX_BLOCK + 4 or not text.isascii():
        return b""
    return f" {size} {size + body_size}\r\n{text}\r\n\r\n".encode()


def _remember(cache: dict[Any, ValueT], key: object, value: ValueT) -> ValueT:
    if len(cache) >= CACHED:
        cache.clear()
    cache[key] = value
    return value
