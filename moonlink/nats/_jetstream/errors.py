"""What JetStream refuses, as errors that a caller can branch on."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ..._common.errors import (
    BrokerError,
    BudgetExceeded,
    Disconnected,
    MoonlinkError,
    Outcome,
    SlowConsumer,
    Timeout,
)


class JetStreamError(BrokerError):
    """JetStream refused a call, or could not carry it out."""

    code: int | None
    """The server's HTTP-like status, such as 404."""
    err_code: int | None
    """The server's number for this exact error. `None` if it sent none."""

    def __init__(
        self,
        message: str = "",
        *,
        code: int | None = None,
        err_code: int | None = None,
        outcome: Outcome | None = None,
    ) -> None:
        super().__init__(message, outcome=outcome)
        self.code = code
        self.err_code = err_code


class NotFound(JetStreamError):
    """What the call names does not exist."""


class StreamNotFound(NotFound):
    """There is no such stream."""


class ConsumerNotFound(NotFound):
    """The stream has no such consumer."""


class MessageNotFound(NotFound):
    """The stream holds no such message."""


class AlreadyExists(JetStreamError):
    """The name is taken by a stream or consumer with another configuration."""


class WrongLastSequence(JetStreamError):
    """The last sequence was not the expected one, so the message was not stored."""


class JetStreamNotEnabled(JetStreamError):
    """The server, the account or the domain has no JetStream."""


class NotSupported(JetStreamError):
    """The server is too old for a field or a call."""


class PublishFailed(JetStreamError):
    """Some of a publisher's messages were not acknowledged. Their tickets say which.

    The first failure is the ``__cause__``, and lends its `code` and `err_code`.
    """

    rejected: int = 0
    """How many the server refused."""
    not_sent: int = 0
    """How many never left."""
    in_doubt: int = 0
    """How many may or may not have been stored."""


_BY_ERR_CODE: dict[int, type[JetStreamError]] = {
    10013: AlreadyExists,
    10014: ConsumerNotFound,
    10037: MessageNotFound,
    10039: JetStreamNotEnabled,
    10043: MessageNotFound,
    10058: AlreadyExists,
    10059: StreamNotFound,
    10071: WrongLastSequence,
    10076: JetStreamNotEnabled,
    10105: AlreadyExists,
    10148: AlreadyExists,
    10149: ConsumerNotFound,
    10164: WrongLastSequence,
}
# Every failure to delete a message has one number, so only the text tells these apart.
_NOTHING_TO_DELETE = ("no message found", "stream store EOF")


def reported_error(report: Any, about: str, outcome: Outcome | None = None) -> JetStreamError:
    """Turn the ``error`` object of a reply into an exception."""
    if not isinstance(report, dict) or not isinstance(report.get("err_code", 0), int):
        return JetStreamError(f"{about}: {reprlib.repr(report)}", outcome=outcome)
    err_code = report.get("err_code")
    kind = _BY_ERR_CODE.get(err_code or 0, JetStreamError)
    if err_code == 10057 and report.get("description") in _NOTHING_TO_DELETE:
        kind = MessageNotFound
    return kind(
        f"{about}: {report.get('description')} (err_code {err_code})",
        code=report.get("code"),
        err_code=err_code,
        outcome=outcome,
    )


@contextmanager
def understanding(what: str) -> Iterator[None]:
    """Go round code that takes an answer apart, which may come from anybody."""
    try:
        yield
    except MoonlinkError:
        raise
    except Exception as error:
        raise JetStreamError(f"{what}: the answer is not JetStream's") from error


def is_transient(error: MoonlinkError) -> bool:
    """Whether a restart, an election or a burst explains the error, so that it may pass."""
    if isinstance(error, JetStreamError):
        # 10005: no server to place it on. 10118 and 10119: its server is offline.
        return error.code == 503 or error.err_code in (10005, 10118, 10119)
    return isinstance(error, Disconnected | Timeout | BudgetExceeded | SlowConsumer)
