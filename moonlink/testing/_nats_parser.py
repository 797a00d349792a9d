"""What a NATS client says, as a server reads it.

It shares no code with the client's codec, so that a mistake there is not mirrored here.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

_MAX_CONTROL_LINE = 4096
_FIELD = re.compile(rb"[^ \t\r]+")


class Violation(Exception):
    """The client broke the protocol. The text is the -ERR that it is closed with."""


@dataclass(frozen=True, slots=True)
class Connect:
    options: dict[str, object]


@dataclass(frozen=True, slots=True)
class Publish:
    subject: bytes
    reply: bytes | None
    headers: bytes
    body: bytes


@dataclass(frozen=True, slots=True)
class Subscribe:
    subject: bytes
    queue: bytes | None
    sid: bytes


@dataclass(frozen=True, slots=True)
class Unsubscribe:
    sid: bytes
    max_messages: int


@dataclass(frozen=True, slots=True)
class Ping:
    pass


Operation = Connect | Publish | Subscribe | Unsubscribe | Ping


@dataclass(frozen=True, slots=True)
class _Announced:
    """A publish whose bytes are still to come."""

    subject: bytes
    reply: bytes | None
    header_size: int
    total_size: int


def _count(field: bytes) -> int:
    if not field.isdigit():
        raise Violation("Parser Error")
    return int(field)


def _connect(text: bytes) -> Connect:
    try:
        options = json.loads(text)
    except (ValueError, RecursionError):
        options = None
    if not isinstance(options, dict):
        raise Violation("Parser Error")
    return Connect(options)


class Parser:
    def __init__(self, max_payload: int) -> None:
        self._max_payload = max_payload
        self._buffer = bytearray()
        self._announced: _Announced | None = None

    def feed(self, data: bytes) -> Iterator[Operation]:
        """The operations that ``data`` completes, and then a `Violation` if there is one."""
        self._buffer += data
        while True:
            if self._announced is not None:
                if len(self._buffer) < self._announced.total_size + 2:
                    return
                yield self._take_message(self._announced)
            end = self._buffer.find(b"\n", 0, _MAX_CONTROL_LINE)
            if end < 0:
                if len(self._buffer) >= _MAX_CONTROL_LINE:
                    raise Violation("maximum control line exceeded")
                return
            line = bytes(self._buffer[:end])
            del self._buffer[: end + 1]
            if (operation := self._read_line(line)) is not None:
                yield operation

    def _read_line(self, line: bytes) -> Operation | None:
        verb, *fields = _FIELD.findall(line) or [b""]
        match verb.upper(), fields:
            case b"PUB", [subject, *reply, total] if len(reply) <= 1:
                self._announce(subject, reply, 0, _count(total))
            case b"HPUB", [subject, *reply, header, total] if len(reply) <= 1:
                self._announce(subject, reply, _count(header), _count(total))
            case b"SUB", [subject, *queue, sid] if len(queue) <= 1:
                return Subscribe(subject, queue[0] if queue else None, sid)
            case b"UNSUB", [sid, *limit] if len(limit) <= 1:
                return Unsubscribe(sid, _count(limit[0]) if limit else 0)
            case b"CONNECT", _:
                return _connect(line[len(verb) :])
            case b"PING", _:
                return Ping()
            case b"PONG", _:
                pass
            case _:
                raise Violation("Unknown Protocol Operation")
        return None

    def _announce(self, subject: bytes, reply: list[bytes], header: int, total: int) -> None:
        if header > total:
            raise Violation("Parser Error")
        if total > self._max_payload:
            raise Violation("Maximum Payload Violation")
        self._announced = _Announced(subject, reply[0] if reply else None, header, total)

    def _take_message(self, announced: _Announced) -> Publish:
        split, end = announced.header_size, announced.total_size
        content = bytes(self._buffer[: end + 2])
        if not content.endswith(b"\r\n"):
            raise Violation("Unknown Protocol Operation")
        del self._buffer[: end + 2]
        self._announced = None
        return Publish(announced.subject, announced.reply, content[:split], content[split:end])
