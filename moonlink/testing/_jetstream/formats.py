"""Text, header blocks, dates and durations, as the server reads and writes them."""

import re
from collections.abc import Mapping
from datetime import UTC, datetime
from decimal import Decimal

from .clock import MILLISECOND, SECOND

_NO_FIELDS = b"NATS/1.0\r\n\r\n"
_UNITS = {"ns": 1, "us": 1000, "µs": 1000, "ms": MILLISECOND, "s": SECOND}
_UNITS |= {"m": 60 * SECOND, "h": 3600 * SECOND}
_AMOUNT = r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)(ns|us|µs|ms|s|m|h)"
_DATE = re.compile(r"([-\d]{10}T[:\d]{8})(?:\.(\d+))?(Z|[-+]\d\d:\d\d)")


def to_text(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def to_bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def size_of(*texts: str) -> int:
    """The server's limits count bytes."""
    return sum(len(to_bytes(text)) for text in texts)


def header_fields(block: bytes) -> dict[str, str]:
    """The first value under each name."""
    lines = (line.partition(":") for line in reversed(to_text(block).split("\r\n")[1:]))
    return {name: value.lstrip(" ") for name, colon, value in lines if colon}


def with_fields(block: bytes, fields: Mapping[str, object]) -> bytes:
    added = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return (block or _NO_FIELDS)[:-2] + to_bytes(added) + b"\r\n"


def without_field(block: bytes, name: bytes) -> bytes:
    return re.sub(rb"\r\n%b:[^\r]*" % name, b"", block)


def without_status(block: bytes) -> bytes:
    """A stored status would be taken for the server's own when it is delivered."""
    stripped = re.sub(rb"\ANATS/1\.0[^\r]+", b"NATS/1.0", block)
    return b"" if stripped == _NO_FIELDS != block else stripped


def status(text: str, fields: Mapping[str, object] | None = None) -> bytes:
    return with_fields(to_bytes(f"NATS/1.0 {text}\r\n\r\n"), fields or {})


def _decimal(amount: int, unit: int) -> str:
    return f"{Decimal(amount) / unit:f}"


def format_date(at: int | None) -> str:
    if at is None:
        return "0001-01-01T00:00:00Z"
    seconds, rest = divmod(at, SECOND)
    whole = datetime.fromtimestamp(seconds, UTC).isoformat().removesuffix("+00:00")
    return f"{whole}{_decimal(rest, SECOND)[1:]}Z"


def parse_date(text: str) -> int | None:
    """Go's zero date is `None`. Raises `ValueError` for what is no date."""
    if not (match := _DATE.fullmatch(text)):
        raise ValueError(text)
    whole, fraction, zone = match.groups("")
    date = datetime.fromisoformat(whole + zone)
    if date.year == 1:
        return None
    return int(date.timestamp()) * SECOND + int(fraction.ljust(9, "0")[:9])


def format_duration(duration: int) -> str:
    """For a millisecond or more."""
    if duration < SECOND:
        return f"{_decimal(duration, MILLISECOND)}ms"
    minutes, rest = divmod(duration, _UNITS["m"])
    hours, minutes = divmod(minutes, 60)
    larger = f"{hours}h{minutes}m" if hours else f"{minutes}m" if minutes else ""
    return f"{larger}{_decimal(rest, SECOND)}s"


def parse_duration(text: str) -> int | None:
    if not re.fullmatch(rf"[-+]?(0|({_AMOUNT})+)", text):
        return None
    size = sum(int(Decimal(amount) * _UNITS[unit]) for amount, unit in re.findall(_AMOUNT, text))
    return -size if text[0] == "-" else size


def parse_count(text: str) -> int:
    """-1 for what is no count."""
    return int(text) if re.fullmatch("[0-9]{1,19}", text) else -1
