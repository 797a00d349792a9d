"""Option objects, checked when they are made so that a mistake never waits for I/O."""

import inspect
import os
import ssl
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, fields, replace
from typing import Literal, TypeAlias, TypeVar


def require_count(name: str, value: object, minimum: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or value < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")


def require_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value > 0:
        raise ValueError(f"{name} must be a positive number of seconds, not {value!r}")


def require_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise ValueError(f"{name} must be True or False, not {value!r}")


def require_choice(name: str, value: object, *choices: str) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def require_instance(name: str, value: object, kind: type, *, optional: bool = False) -> None:
    if not isinstance(value, kind) and not (optional and value is None):
        wanted = f"a {kind.__name__}" + (" or None" if optional else "")
        raise ValueError(f"{name} must be {wanted}, not {type(value).__name__}")


@dataclass(frozen=True, kw_only=True, slots=True)
class SendBudget:
    """How much may be waiting for the socket. A limit left out takes the protocol's default."""

    max_items: int | None = None
    """Messages admitted and not yet written."""
    max_bytes: int | None = None
    """Their size on the wire."""
    when_full: Literal["wait", "reject"] = "wait"
    """Whether a call waits for room or raises `BudgetExceeded`."""

    def __post_init__(self) -> None:
        if self.max_items is not None:
            require_count("max_items", self.max_items)
        if self.max_bytes is not None:
            require_count("max_bytes", self.max_bytes)
        require_choice("when_full", self.when_full, "wait", "reject")


@dataclass(frozen=True, kw_only=True, slots=True)
class MailboxLimits:
    """How much a subscription holds for a consumer that has not read it yet.

    A field that is left out behaves as if no limits had been given. Those that you give hold
    exactly, so a message larger than ``max_bytes`` always overflows.
    """

    max_messages: int | None = None
    """Unread messages. By default 65,536, or 1,024 until a task first asks for one."""
    max_bytes: int | None = None
    """Their bodies and raw header blocks. By default 64 MiB, or 8 MiB until then."""
    on_overflow: Literal["close", "drop_oldest", "drop_newest"] | None = None
    """Whether one more costs a counted drop, or as by default ends it with `SlowConsumer`."""

    def __post_init__(self) -> None:
        if self.max_messages is not None:
            require_count("max_messages", self.max_messages)
        if self.max_bytes is not None:
            require_count("max_bytes", self.max_bytes)
        if self.on_overflow is not None:
            require_choice("on_overflow", self.on_overflow, "close", "drop_oldest", "drop_newest")


_LimitsT = TypeVar("_LimitsT", SendBudget, MailboxLimits)


def with_defaults(given: _LimitsT, default: _LimitsT) -> _LimitsT:
    """Fill in the fields that were left out."""
    left_out = [field.name for field in fields(given) if getattr(given, field.name) is None]
    return replace(given, **{name: getattr(default, name) for name in left_out})


@dataclass(frozen=True, kw_only=True, slots=True)
class Reconnect:
    """How a lost link is replaced.

    With ``initial``, the first connect still gives up once every server has refused the login twice
    running. ``max_attempts`` counts afresh in each outage.
    """

    max_attempts: int | None = None
    """Rounds over all known servers before giving up. `None` never gives up."""
    min_delay: float = 0.05
    """The first pause between rounds. It doubles each round, with jitter."""
    max_delay: float = 2.0
    """The longest pause between rounds."""
    initial: bool = False
    """Whether the first connection is retried in the same way."""
    when_down: Literal["wait", "reject"] = "wait"
    """Whether calls wait for the next link or raise `Disconnected`."""
    login_patience: float = 120.0
    """How long every server may refuse a login that once worked, before `LockedOut`."""

    def __post_init__(self) -> None:
        if self.max_attempts is not None:
            require_count("max_attempts", self.max_attempts)
        require_seconds("min_delay", self.min_delay)
        require_seconds("max_delay", self.max_delay)
        if self.min_delay > self.max_delay:
            raise ValueError(f"min_delay {self.min_delay} is above max_delay {self.max_delay}")
        require_flag("initial", self.initial)
        if self.login_patience != 0 or isinstance(self.login_patience, bool):
            require_seconds("login_patience", self.login_patience)
        require_choice("when_down", self.when_down, "wait", "reject")


@dataclass(frozen=True, kw_only=True, slots=True)
class Tls:
    """TLS settings. The server's certificate is always verified."""

    server_name: str | None = None
    """The name that the certificate must bear, if not the address's host."""
    ca_file: str | os.PathLike[str] | None = None
    """The only roots to trust, in place of the system's."""
    cert_file: str | os.PathLike[str] | None = None
    """A client certificate."""
    key_file: str | os.PathLike[str] | None = None
    """Its key, unless that is in ``cert_file``."""
    context: ssl.SSLContext | None = None
    """A ready context in place of the three files. It must verify certificate and name."""
    handshake_first: bool = False
    """NATS only: start TLS before the server's greeting."""

    def __post_init__(self) -> None:
        require_flag("handshake_first", self.handshake_first)
        if self.server_name == "":
            raise ValueError("server_name must not be empty")
        if self.key_file is not None and self.cert_file is None:
            raise ValueError("key_file needs cert_file")
        require_instance("context", self.context, ssl.SSLContext, optional=True)
        if self.context is None:
            return
        if self.ca_file is not None or self.cert_file is not None:
            raise ValueError("give either context or ca_file, cert_file and key_file")
        if self.context.verify_mode != ssl.CERT_REQUIRED or not self.context.check_hostname:
            raise ValueError("context must verify the server's certificate and its host name")


# Secrets, which may be functions so that each connection can ask afresh.


_T = TypeVar("_T")

Provided: TypeAlias = _T | Callable[[], _T] | Callable[[], Awaitable[_T]]
Secret: TypeAlias = Provided[str]


async def reveal(secret: Provided[_T]) -> _T:
    """Return the value itself, or what the plain or async function returns."""
    if not callable(secret):
        return secret
    value = secret()
    return await value if inspect.isawaitable(value) else value
