"""Which handler is running, and what it has sent.

A worker or service sets one context variable round each call of its handler, so the handler's child
tasks share it. Sending calls note their tickets there, and a worker waits for those before it
acknowledges the job.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Protocol

from .._common.errors import Disconnected, MoonlinkError, Outcome, restate, told
from .reports import Reports

_FEWEST_OUTPUTS_PRUNED = 1024


class Output(Protocol):
    """A `Ticket`, which cannot be imported here."""

    @property
    def done(self) -> bool: ...
    @property
    def error(self) -> MoonlinkError | None: ...
    async def wait(self) -> Outcome: ...


class RunningHandler:
    """One call of a handler, for the client that its messages came from."""

    __slots__ = ("_failures", "_prune_at", "messages", "naks", "outputs", "reports")

    def __init__(self, reports: Reports, messages: Sequence[object]) -> None:
        self.reports = reports
        self.messages = messages
        """Empty once the call has ended. A task that it started elsewhere may outlive it."""
        self.naks: dict[object, float | None] = {}
        """The messages that it has asked to get again, each with its delay."""
        self.outputs: dict[Output, int] = {}
        """Each with the number of messages that a flush would count as lost."""
        self._failures = reports.failures
        self._prune_at = _FEWEST_OUTPUTS_PRUNED

    def note_output(self, ticket: Output, counted: int) -> None:
        self.outputs[ticket] = self.outputs.get(ticket, 0) + counted
        if len(self.outputs) >= self._prune_at:
            self.outputs = {t: n for t, n in self.outputs.items() if t.error or not t.done}
            self._prune_at = max(2 * len(self.outputs), _FEWEST_OUTPUTS_PRUNED)

    async def confirm_outputs(self) -> None:
        """Wait for the outcome of all that it has sent, and raise the first failure."""
        outputs = dict(self.outputs)
        for ticket in reversed(outputs):  # The last first, to be woken seldom.
            if not ticket.done:
                await ticket.wait()
        errors = [self._claim(t.error, counted) for t, counted in outputs.items() if t.error]
        if errors:
            first = restate(errors[0])
            first.add_note("The handler returned, but a message that it sent was not confirmed.")
            raise first

    def _claim(self, error: MoonlinkError, counted: int) -> MoonlinkError:
        """The job fails for this, so no flush need raise it too."""
        # After a flush has raised, there is no telling which count this loss went into.
        if isinstance(error, Disconnected) and self._failures is self.reports.failures:
            self._failures.excuse(error, counted)
        return told(error)


running_handler: ContextVar[RunningHandler | None] = ContextVar("moonlink.handler", default=None)


def is_in_handler(reports: Reports) -> bool:
    """Whether the caller works for a handler whose job came through this client."""
    handler = running_handler.get()
    return handler is not None and handler.reports is reports and bool(handler.messages)


def note_output(reports: Reports, ticket: Output, counted: int = 0) -> None:
    """Make the calling handler's job, if there is one, depend on this message."""
    if (handler := running_handler.get()) is not None and is_in_handler(reports):
        handler.note_output(ticket, counted)


def note_raised(ticket: Output | None = None) -> None:
    """Leave this failed output, or all that have failed, to the handler that is being told."""
    if (handler := running_handler.get()) is not None:
        for each in list(handler.outputs) if ticket is None else [ticket]:
            if each.error is not None:
                handler.outputs.pop(each, None)


def defer_nak(message: object, delay: float | None = None) -> bool:
    """Leave a handler's refusal of its own job to the worker, which counts it as a failed run."""
    handler = running_handler.get()
    if handler is None or not any(each is message for each in handler.messages):
        return False
    handler.naks[message] = delay
    return True
