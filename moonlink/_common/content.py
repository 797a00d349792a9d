"""What a message is made of, in either protocol: a payload and headers."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TypeAlias, TypeVar, overload

_DefaultT = TypeVar("_DefaultT")

_NOT_PRINTABLE_ASCII = re.compile(r"[^ -~]")
NOT_PRINTABLE_TEXT = re.compile(r"[\x00-\x08\x0a-\x1f\x7f\ud800-\udfff]")

Payload: TypeAlias = bytes | bytearray | memoryview


def snapshot(payload: Payload) -> bytes:
    """Return bytes that the caller can no longer change."""
    if type(payload) is bytes:
        return payload
    try:
        return memoryview(payload).tobytes()
    except TypeError:
        how = "text.encode()" if isinstance(payload, str) else "json.dumps(value).encode()"
        raise TypeError(
            f"a payload must be bytes-like, not {type(payload).__name__}: encode it, as in {how}"
        ) from None


class Headers:
    """Immutable message headers that keep case, order and repeats.

    Names are matched by exact case. Iteration and `len` count every repeat.
    """

    __slots__ = ("_malformed", "_pairs")

    def __init__(self, fields: "HeadersLike" = (), *, malformed: bool = False) -> None:
        self._pairs = header_pairs(fields)
        self._malformed = malformed

    @property
    def malformed(self) -> bool:
        """Whether the sender's header block was broken, and these are what could be read."""
        return self._malformed

    @overload
    def get(self, name: str) -> str | None: ...
    @overload
    def get(self, name: str, default: _DefaultT) -> str | _DefaultT: ...
    def get(self, name: str, default: object = None) -> object:
        """Return the first value of ``name``, or ``default``."""
        for candidate, value in self._pairs:
            if candidate == name:
                return value
        return default

    def get_all(self, name: str) -> list[str]:
        """Return every value of ``name``, in order."""
        return [value for candidate, value in self._pairs if candidate == name]

    def items(self) -> list[tuple[str, str]]:
        """Return every name and value, in order."""
        return list(self._pairs)

    def keys(self) -> list[str]:
        """Return every name, in order."""
        return [name for name, _ in self._pairs]

    def __getitem__(self, name: str) -> str:
        value = self.get(name)
        if value is None:
            raise KeyError(name)
        return value

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._pairs)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Headers):
            return self._pairs == other._pairs
        if isinstance(other, Mapping):
            return len(self) == len(other) and dict(self._pairs) == other
        return NotImplemented

    def __hash__(self) -> int:
        return hash(self._pairs)

    def __repr__(self) -> str:
        return f"Headers({self.items()!r}{', malformed=True' if self._malformed else ''})"


HeadersLike: TypeAlias = Headers | Mapping[str, str] | Iterable[tuple[str, str]]


def header_pairs(fields: HeadersLike | None) -> tuple[tuple[str, str], ...]:
    """Copy headers, given in any accepted form, into checked pairs of text."""
    if fields is None:
        return ()
    if isinstance(fields, Headers):
        return fields._pairs  # noqa: SLF001
    pairs = tuple(fields.items() if isinstance(fields, dict | Mapping) else fields)
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError("headers must be a mapping or (name, value) pairs")
        name, value = pair
        if not isinstance(name, str):
            raise TypeError(f"the header name {name!r} must be a str")
        if not isinstance(value, str):
            kind = type(value).__name__
            raise TypeError(f"the value of header {name!r} must be a str, not {kind}")
    return tuple(map(tuple, pairs))  # type: ignore[arg-type]


def parsed_headers(pairs: tuple[tuple[str, str], ...], malformed: bool = False) -> Headers:
    """Wrap pairs that a decoder made, without paying to check them again."""
    headers = Headers.__new__(Headers)
    headers._pairs, headers._malformed = pairs, malformed  # noqa: SLF001
    return headers


def printable(text: str, *, utf8: bool = False) -> str:
    """Return text that any broker takes in a header, with backslash escapes for the rest."""
    unfit = NOT_PRINTABLE_TEXT if utf8 else _NOT_PRINTABLE_ASCII
    return unfit.sub(lambda found: ascii(found[0])[1:-1], text)
