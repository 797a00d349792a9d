"""What an ERROR frame means. It is judged by its fixed words, as it may quote any name."""

import re

from ..._common.errors import (
    AuthenticationFailed,
    BrokerError,
    ConnectFailed,
    MoonlinkError,
    Outcome,
    PermissionDenied,
)
from .._wire.decoder import Frame
from .dialects import Dialect

# The answer to CONNECT comes before the broker has said who it is.
_ARTEMIS_BAD_LOGIN = "Security Error occurred"
_KNOWN_BAD_LOGIN = re.compile(
    rf"({_ARTEMIS_BAD_LOGIN}|User name \[|Bad CONNECT: (Access refused|Virtual host|non-loopback))"
)
_KNOWN_OTHER_REFUSAL = re.compile(r"([\w.]+Exception: )?(Broker: .* - Client: |Bad CONNECT: )")

# For other brokers: these words in the prose, which is what is left without the likely names.
_NAME = re.compile(r"""'[^']*'(?!\w)|"[^"]*"|\[[^]]*\]|[^\s/]*/\S*|\b\w+(?:[-.@:]\w+)+""")
_DENIED = re.compile(r"\b(access.(refused|denied)|not authorized|permissions?)\b", re.I)
_BAD_LOGIN = re.compile(
    r"\b(access.(is )?(refused|denied)|password|passcode|login|credentials?|security"
    r"|(un)?(authenticat|authoriz)[a-z]*)\b",
    re.I,
)

_REQUESTER_GONE = re.compile(
    r"([\w.]+Exception: )?[Tt]he destination (temp-queue:/|/reply-queue)/\S* does not exist"
)
_STACK_TRACE = re.compile(r"\n\tat ")
_MAX_REASON_CHARACTERS = 500

SECONDS_FOR_A_BETTER_REASON = 0.25
"""How long an ERROR with the dialect's vague reason is held back."""


def error_of(error: Frame, dialect: Dialect) -> MoonlinkError:
    reason = _reason_of(error)
    if dialect.denial is None:
        is_denial = _DENIED.search(_NAME.sub("", reason)) is not None
    else:
        is_denial = any(map(dialect.denial.match, _label_and_detail(error)))
    return (PermissionDenied if is_denial else BrokerError)(reason)


def is_vague(error: Frame, dialect: Dialect) -> bool:
    return _reason_of(error) == dialect.vague_reason


def closes_link(answer: Frame, dialect: Dialect) -> bool:
    return answer.command == "ERROR" and answer.headers.get("message") in dialect.closing_labels


def refusal_of(error: Frame, *, gave_login: bool, named_dialect: bool) -> ConnectFailed:
    """The same for an ERROR in answer to CONNECT."""
    reason = _reason_of(error)
    if not _KNOWN_BAD_LOGIN.match(reason) and (
        _KNOWN_OTHER_REFUSAL.match(reason) or not _BAD_LOGIN.search(_NAME.sub("", reason))
    ):
        return ConnectFailed(reason)
    if not gave_login:
        reason += " (no login was given: pass user= and password=)"
    elif reason.startswith(_ARTEMIS_BAD_LOGIN) and not named_dialect:
        reason += " (on Artemis, a login with a backslash needs dialect='artemis')"
    return AuthenticationFailed(reason)


def requester_has_gone(error: BrokerError) -> bool:
    """Whether a reply was refused only because its temporary queue has been deleted."""
    return error.outcome is Outcome.REJECTED and bool(_REQUESTER_GONE.match(str(error)))


def _label_and_detail(error: Frame) -> tuple[str, str]:
    body = error.body[: 4 * _MAX_REASON_CHARACTERS].decode(errors="replace")
    label = error.headers.get("message", "")[: 4 * _MAX_REASON_CHARACTERS]
    return label, _STACK_TRACE.split(body, maxsplit=1)[0]


def _reason_of(error: Frame) -> str:
    """Say in one line what an ERROR says. RabbitMQ's header is a label, ActiveMQ's body a trace."""
    label, detail = _label_and_detail(error)
    reason = detail if label in detail else f"{label}: {detail}" if detail.strip() else label
    return " ".join(reason.split())[:_MAX_REASON_CHARACTERS] or "an ERROR frame with no reason"
