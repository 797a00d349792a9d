"""Frames into bytes. What cannot be carried faithfully is refused: never trimmed or repaired."""

import re

from ..._common.content import HeadersLike, Payload, header_pairs, parsed_headers, snapshot
from .frame import COMMANDS, HANDSHAKE, UNESCAPES, Version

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
