"""Errors that arrive from outside: the server's -ERR, and a service's error reply."""

import codecs
import re
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ..._common.content import Headers, printable
from ..._common.errors import BrokerError, MoonlinkError, PermissionDenied
from ..._common.options import require_count

# What the text of an -ERR means.


Target: TypeAlias = tuple[Literal["subject", "reply"], str]
"""What a refused publish is known by."""

_QUOTED = r'"((?:[^"\\]|\\.)*)"'
_PUBLISH = re.compile(rf"permissions violation for publish (to|with reply of) {_QUOTED}", re.I)
_REVOKED = re.compile(r'\(sid "([0-9]+)"\)$')
_ESCAPE = re.compile(rb'\\(?:x[0-9a-f]{2}|u[0-9a-f]{4}|U[0-9a-f]{8}|[abfnrtv"\\])')
# Whole texts: those of an -ERR, and the reasons of a WebSocket's close frame.
_BAD_LOGIN = re.compile(
    r"(the server closed the WebSocket with \d+ ')?(authorization violation.*"
    r"|(user |account )?authentication (expired|revoked|failure))'?",
    re.I,
)
_ANONYMOUS_SUB_ERRORS = ("maximum subscriptions exceeded", "invalid subject")


@dataclass(frozen=True, slots=True)
class ParsedErr:
    error: MoonlinkError
    publish: Target | None = None
    """The publish that was denied."""
    about_subscribe: bool = False
    """Whether it refuses the SUB that the next PONG answers."""
    revoked_sid: str | None = None

    @property
    def may_be_fatal(self) -> bool:
        """Whether it would explain the end of the connection, which alone can tell."""
        return not isinstance(self.error, PermissionDenied)


def parse_err(text: str) -> ParsedErr:
    lowered = text.lower()
    if match := _PUBLISH.match(text):
        name = _unquote(match[2])
        target: Target = ("subject", name) if match[1].lower() == "to" else ("reply", name)
        return ParsedErr(PermissionDenied(text), publish=target)
    if lowered.startswith("permissions violation for subscription"):
        if match := _REVOKED.search(text):
            return ParsedErr(PermissionDenied(text), revoked_sid=match[1])
        return ParsedErr(PermissionDenied(text), about_subscribe=True)
    return ParsedErr(BrokerError(text), about_subscribe=lowered in _ANONYMOUS_SUB_ERRORS)


def refuses_login(text: str) -> bool:
    """Whether the credentials themselves were refused. A timeout is worth another try."""
    return _BAD_LOGIN.fullmatch(text) is not None


def _unquote(quoted: str) -> str:
    """Undo Go's quoting, whose escapes are Python's except that ``\\x`` is a byte."""

    def unescape(match: re.Match[bytes]) -> bytes:
        character = codecs.decode(match[0], "unicode_escape", "ignore")
        return character.encode("latin-1" if match[0][1:2] == b"x" else "utf-8", "ignore")

    return _ESCAPE.sub(unescape, quoted.encode()).decode("utf-8", "surrogateescape")


# Error replies, which are ordinary replies with two headers.


_CODE = "Nats-Service-Error-Code"
_DESCRIPTION = "Nats-Service-Error"


class ServiceError(MoonlinkError):
    """A service answered with an error. `Msg.raise_for_error` raises it."""

    code: int | None
    """The service's code, or `None` if it gave no number."""
    description: str
    """The service's own words."""
    data: bytes
    """The body of the reply."""

    def __init__(self, code: int | None, description: str, data: bytes = b"") -> None:
        what = "an error" if code is None else f"error {code}"
        super().__init__(f"the service answered with {what}: {description}")
        self.code = code
        self.description = description
        self.data = data


def error_headers(code: int, description: str, *, utf8: bool = False) -> list[tuple[str, str]]:
    require_count("code", code)
    # Descriptions quote what callers sent, which must not turn one error into another.
    return [(_CODE, str(code)), (_DESCRIPTION, printable(description, utf8=utf8))]


def raise_if_error_reply(headers: Headers, data: bytes) -> None:
    if _CODE not in headers and _DESCRIPTION not in headers:
        return
    try:
        code = int(headers.get(_CODE, ""))
    except ValueError:
        code = None
    raise ServiceError(code, headers.get(_DESCRIPTION, ""), data)
