"""Error replies, which are ordinary replies with two headers."""

from ..._common.content import Headers, printable
from ..._common.errors import MoonlinkError
from ..._common.options import require_count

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
