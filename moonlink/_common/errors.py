"""What can become of an outbound message, and the errors that both protocols raise."""

import enum
import math
from collections.abc import Callable
from typing import Self, TypeVar

import trio

from .options import require_count, require_flag


class Outcome(enum.Enum):
    """How far an outbound message is known to have got."""

    PENDING = "pending"
    """It is still queued, or being written."""
    NOT_SENT = "not sent"
    """No byte of it was offered to the stream, so it is safe to send again."""
    UNKNOWN = "unknown"
    """The write was attempted and not seen to finish in time."""
    WRITTEN = "written"
    """The operating system took all of it. The broker has said nothing."""
    CONFIRMED = "confirmed"
    """The broker read it and did not refuse it. Only in JetStream does this mean stored."""
    REJECTED = "rejected"
    """The broker refused it."""


class MoonlinkError(Exception):
    """The base of every error that moonlink defines. Each can be pickled."""

    outcome: Outcome | None
    """What became of the outbound message that this error is about, if it is about one."""

    _reminders: tuple[Callable[[], object], ...] = ()
    """What calls off the later reports of this failure. Its copies share them."""

    def __init__(self, message: str = "", *, outcome: Outcome | None = None) -> None:
        super().__init__(message)
        self.outcome = outcome

    @property
    def outcome_unknown(self) -> bool:
        """Whether the message may have reached the broker, so that a resend could repeat it."""
        return self.outcome in (Outcome.UNKNOWN, Outcome.WRITTEN)

    # The defaults of these two call __init__ again, whose arguments differ between subclasses.

    def __reduce__(self) -> tuple[object, ...]:
        state = {name: value for name, value in self.__dict__.items() if name != "_reminders"}
        return _blank, (type(self),), {**state, "args": self.args}

    def __copy__(self) -> Self:
        twin = _blank(type(self))
        twin.args = self.args
        twin.__dict__.update(self.__dict__)
        twin.__cause__ = self.__cause__
        if hasattr(self, "__notes__"):
            twin.__notes__ = list(self.__notes__)
        return twin


_ErrorT = TypeVar("_ErrorT", bound=MoonlinkError)


def _blank(kind: type[_ErrorT]) -> _ErrorT:
    return kind.__new__(kind)


def restate(error: _ErrorT, outcome: Outcome | None = None) -> _ErrorT:
    """Copy one cause for one of its many victims, each with its own outcome and traceback."""
    twin = error.__copy__()
    if outcome is not None:
        twin.outcome = outcome
    return twin


def when_told(error: MoonlinkError, call_off: Callable[[], object]) -> None:
    """Have `told` call this, for the error and for the copies that are made of it from now on."""
    error._reminders += (call_off,)  # noqa: SLF001


def told(error: _ErrorT) -> _ErrorT:
    """Return an error that a call is about to raise, and that no flush or exit need then repeat."""
    for call_off in error._reminders:  # noqa: SLF001
        call_off()
    return error


class ConnectFailed(MoonlinkError):
    """No server completed the handshake. The text names each address and its reason."""


class AuthenticationFailed(ConnectFailed):
    """The credentials were refused."""


class TlsHandshakeFailed(ConnectFailed):
    """TLS could not be set up, for instance because a certificate was not trusted."""


class Disconnected(MoonlinkError):
    """The link was lost."""


class LockedOut(AuthenticationFailed, Disconnected):
    """Every server refuses the credentials that once worked, so the link is lost for good."""


class HeartbeatTimeout(Disconnected):
    """The broker stopped answering pings, or stopped sending heart-beats."""


class HeartbeatBackpressure(Disconnected):
    """A heart-beat was due, and the socket had taken nothing for a whole interval."""


class ProtocolError(Disconnected):
    """The broker sent bytes that break the protocol's framing or pass a stated limit."""


class Unconfirmed(Disconnected):
    """Messages were cut off before the broker confirmed them. Their tickets say which.

    Its ``__cause__`` is the loss. If others were refused as well, that is a note on it.
    """

    not_sent: int
    """How many never left, and are safe to send again."""
    in_doubt: int
    """How many may or may not have reached the broker."""

    def __init__(self, message: str = "", *, not_sent: int = 0, in_doubt: int = 0) -> None:
        super().__init__(message, outcome=Outcome.UNKNOWN if in_doubt else Outcome.NOT_SENT)
        self.not_sent = not_sent
        self.in_doubt = in_doubt


class Timeout(MoonlinkError, TimeoutError, trio.TooSlowError):
    """A ``timeout=`` ran out."""


class BudgetExceeded(MoonlinkError, trio.WouldBlock):
    """The send budget is full, and the call may not wait."""


class ClientClosed(MoonlinkError, trio.ClosedResourceError):
    """The client no longer takes this call."""


class SubscriptionClosed(MoonlinkError, trio.EndOfChannel):
    """The subscription ended cleanly."""


class Unsubscribed(SubscriptionClosed, trio.ClosedResourceError):
    """The program itself has closed the subscription or reader, or left its block."""


class SlowConsumer(MoonlinkError):
    """A mailbox overflowed, which ended its subscription."""


class NoResponders(MoonlinkError):
    """Nobody is subscribed to the subject of a request."""


class PermissionDenied(MoonlinkError):
    """The broker does not allow this user to publish or subscribe there."""


class MessageTooLarge(MoonlinkError):
    """The message passes a size limit, which the text names. The link stays up."""


class BrokerError(MoonlinkError):
    """The broker reported an error that has no class of its own."""


class Reject(MoonlinkError):
    """Raise this in a handler to say that trying again is useless.

    A worker makes the message a dead letter at once, and a service answers with this error.
    """

    reason: str
    """What is wrong with the message. Whoever reads the dead letter or the reply sees it."""
    code: int | None
    """A number for the reason. A service answers with 400 if there is none."""

    def __init__(self, reason: str, *, code: int | None = None) -> None:
        if code is not None:
            require_count("code", code)
        super().__init__(str(reason))
        self.reason = str(reason)
        self.code = code


class Later(MoonlinkError):
    """Raise this in a worker's handler to have the job run again after ``seconds``.

    That is no failure: it uses up no retry, however often it is raised, and is not given to
    ``on_error``.
    """

    seconds: float
    """How long the job waits."""
    pause: bool
    """Whether the worker also starts no other job until then, as a rate limit asks."""

    def __init__(self, seconds: float, *, pause: bool = False) -> None:
        is_number = isinstance(seconds, int | float) and not isinstance(seconds, bool)
        if not (is_number and 0 <= seconds < math.inf):
            raise ValueError(f"Later takes a finite number of seconds, not {seconds!r}")
        require_flag("pause", pause)
        super().__init__(f"the job is to run again in {seconds:g} s")
        self.seconds = seconds
        self.pause = pause
