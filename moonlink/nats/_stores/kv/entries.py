"""Keys and entries, and how they are stored in messages."""

import enum
import re
from dataclasses import dataclass, field
from datetime import datetime
from typing import Protocol

from ...._common.content import Headers, HeadersLike
from ..._jetstream.errors import WrongLastSequence
from ..._jetstream.message import Delivery
from ..._wire.encoder import encode_subject

_TOKEN = r"[A-Za-z0-9/=_-]++"
_KEY = re.compile(rf"{_TOKEN}(?:\.{_TOKEN})*+")
_PART_WILD = re.compile(r"[^.][*>]|[*>][^.]")
_SYNTAX = "tokens of A-Z, a-z, 0-9, '-', '_', '/' and '=' joined by dots"

OPERATION_HEADER = "KV-Operation"


class KeyExists(WrongLastSequence):
    """`KeyValue.create` found that the key has a value."""


class KeyOperation(enum.Enum):
    """What an entry did to its key."""

    PUT = "PUT"
    """Gave it a value, which may be empty."""
    DELETE = "DEL"
    """Removed its value, and kept its history."""
    PURGE = "PURGE"
    """Removed its value and its history, on request or because it expired."""


@dataclass(frozen=True, kw_only=True, slots=True)
class KeyValueEntry:
    """One revision of a key."""

    key: str
    value: bytes
    """Empty unless the operation is ``PUT``."""
    revision: int
    """Rises with every write to the bucket, whichever key that is for."""
    operation: KeyOperation
    created: datetime
    """When the server stored it."""
    headers: Headers = field(default=Headers(), repr=False, compare=False)
    """Those of the message that holds it."""


class Write(Protocol):
    """Stores a key's next entry, and returns its revision."""

    async def __call__(
        self,
        key: str,
        value: bytes,
        headers: HeadersLike | None = None,
        *,
        revision: int,
        ttl: float | None = None,
    ) -> int: ...


def checked_key(key: str) -> str:
    if not isinstance(key, str) or not _KEY.fullmatch(key):
        raise ValueError(f"a key is {_SYNTAX}, and {key!r} is not")
    return key


def existing_key(key: str) -> str:
    """Other clients write any key that a subject can hold, and what is listed must be usable."""
    try:
        encode_subject(key, role="key")
    except (TypeError, ValueError) as error:
        raise ValueError(f"a key is the end of a subject: {error}") from None
    return key


def checked_pattern(pattern: str) -> str:
    if not isinstance(pattern, str) or _PART_WILD.search(pattern):
        raise ValueError(f"in a key pattern '*' and '>' are whole tokens, unlike in {pattern!r}")
    encode_subject(pattern, wildcards=True, role="key pattern")
    return pattern


def has_value(msg: Delivery) -> bool:
    # Looking there first spares nearly every key the parsing.
    block = msg.raw.header_block
    if b"KV-Operation" not in block and b"Nats-Marker-Reason" not in block:
        return True
    return operation_of(msg.headers) is KeyOperation.PUT


def operation_of(headers: Headers) -> KeyOperation:
    if not headers:
        return KeyOperation.PUT
    stated = headers.get(OPERATION_HEADER)
    if stated is None and (reason := headers.get("Nats-Marker-Reason")) is not None:
        return KeyOperation.DELETE if reason == "Remove" else KeyOperation.PURGE
    if stated in (None, "PUT"):
        return KeyOperation.PUT
    return KeyOperation.PURGE if stated == "PURGE" else KeyOperation.DELETE
