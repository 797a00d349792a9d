"""The user's own headers for a WebSocket handshake. They are secrets, so no error quotes one."""

import re

from .._common.content import HeadersLike, header_pairs

# RFC 9110, sections 5.1 and 5.5.
_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_VALUE = re.compile(r"(?:[!-~]++(?:[ \t]++[!-~]++)*+)?")
_SET_BY_THE_CLIENT = re.compile(
    r"host|upgrade|connection|content-length|transfer-encoding|sec-websocket-.*", re.I
)


def checked_http_headers(headers: HeadersLike | None) -> tuple[tuple[str, str], ...]:
    """Return pairs of which each makes exactly one header line."""
    pairs = header_pairs(headers)
    for position, (name, value) in enumerate(pairs, start=1):
        if not _NAME.fullmatch(name):
            raise ValueError(f"name {position} of websocket_headers is not an HTTP header's name")
        if _SET_BY_THE_CLIENT.fullmatch(name):
            raise ValueError(f"websocket_headers cannot set {name!r}, which the handshake needs")
        if not _VALUE.fullmatch(value):
            raise ValueError(
                f"the value of {name!r} in websocket_headers must be printable ASCII, "
                "without CR or LF, and without space at either end"
            )
    return pairs
