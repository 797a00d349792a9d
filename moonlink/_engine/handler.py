"""Which handler is running, and what it has sent.

A worker or service sets one context variable round each call of its handler, so the handler's child
tasks share it. Sending calls note their tickets there, and a worker waits for those before it
acknowledges the job.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from threading import get_ident
from typing import Protocol

from .._common.errors import Disconnected, MoonlinkError, Outcome, restate, told
from .reports import Failures, Reports

_FEWEST_OUTPUTS_PRUNED = 1024


class Output(Protocol):
    """A `Ticket`, which cannot be imported here."""

    @property
    def done(self) -> bool: ...
    @property
    def error(self) -> MoonlinkError | None: ...
    async def wait(self) -> Outcome: ...


@dataclass(slots=True)
class _Reporting:
    """Where else an output's failure would be reported."""

    reporter: object
    """The `Reports` or the publisher whose flush would raise it."""
    failures: Failures | None
    counted: int = 0
    """How many messages those failures would count as lost."""


class RunningHandler:
    """One call of a handler."""

    __slots__ = ("_prune_at", "messages", "naks", "outputs")

    def __init__(self, messages: Sequence[object]) -> None:
        self.messages = messages
        """Empty once the call has ended. A task that it started elsewhere may outlive it."""
        self.naks: dict[object, float | None] = {}
        """The messages that it has asked to get again, each with its delay."""
        self.outputs: dict[Output, _Reporting] = {}
        self._prune_at = _FEWEST_OUTPUTS_PRUNED

    def note_output(self, ticket: Output, reporter: object, counted: int) -> None:
        if ticket not in self.outputs:
            if len(self.outputs) >= self._prune_at:
                self.outputs = {t: r for t, r in self.outputs.items() if t.error or not t.done}
                self._prune_at = max(2 * len(self.outputs), _FEWEST_OUTPUTS_PRUNED)
            failures = reporter.failures if isinstance(reporter, Reports) else None
            self.outputs[ticket] = _Reporting(reporter, failures)
        self.outputs[ticket].counted += counted

    async def confirm_outputs(self) -> None:
        """Wait for the outcome of all that it has sent, and raise the first failure."""
        outputs = dict(self.outputs)
        for ticket in reversed(outputs):  # The last first, to be woken seldom.
            if not ticket.done:
                await ticket.wait()
        errors = [_claim(t.error, reporting) for t, reporting in outputs.items() if t.error]
        if errors:
            first = restate(errors[0])
            first.add_note("The handler returned, but a message that it sent was not confirmed.")
            raise first


def _claim(error: MoonlinkError, reporting: _Reporting) -> MoonlinkError:
    """The job fails for this, so no flush need raise it too."""
    if isinstance(error, Disconnected) and reporting.failures is not None:
        reporting.failures.excuse(error, reporting.counted)
    return told(error)


running_handler: ContextVar[RunningHandler | None] = ContextVar("moonlink.handler", default=None)

running_jobs: dict[RunningHandler, int] = {}
"""The process's handlers that run a worker's job, each with its thread.

Testing that it is empty costs a sending call less than reading the context variable would.
"""


def running_job() -> RunningHandler | None:
    handler = running_handler.get()
    # A thread inherits the context, but a ticket of its own trio run cannot be awaited from here.
    return handler if handler is not None and running_jobs.get(handler) == get_ident() else None


def note_output(ticket: Output, reporter: object = None, counted: int = 0) -> None:
    """Make the calling handler's job, if there is one, depend on this message of any client."""
    if running_jobs and (handler := running_job()) is not None:
        handler.note_output(ticket, reporter, counted)


def note_raised(ticket: Output) -> None:
    """Leave this output to the handler, which is being told what became of it."""
    if (handler := running_job()) is not None:
        handler.outputs.pop(ticket, None)


def note_flush_raised(reporter: object) -> None:
    """The same for the failed outputs that this client's or publisher's error stands for."""
    if (handler := running_job()) is not None:
        for ticket, reporting in list(handler.outputs.items()):
            if reporting.reporter is reporter and ticket.error is not None:
                del handler.outputs[ticket]


def defer_nak(message: object, delay: float | None = None) -> bool:
    """Leave a handler's refusal of its own job to the worker, which counts it as a failed run."""
    handler = running_job()
    if handler is None or not any(each is message for each in handler.messages):
        return False
    handler.naks[message] = delay
    return True
