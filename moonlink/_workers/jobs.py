"""What a worker asks of a source of messages. Each protocol answers in its own ``jobs.py``."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Protocol, TypeVar

import trio

from .._common.events import State
from .._engine.connection import Connection
from .._engine.lifecycle import STATES
from .._engine.work import Intake

JobT = TypeVar("JobT")
_SuppliedT = TypeVar("_SuppliedT", covariant=True)

DEAD_PREFIX = "Moonlink-Dead-"
"""How the headers begin that say why a message is a dead letter."""


class Jobs(ABC, Generic[JobT]):
    """One source, for one call of `Worker.serve`. The defaults are for a broker with no memory."""

    takes_back = False
    """Whether the broker delivers again what is left unsettled."""
    max_attempts: int | None = None

    def __init__(
        self, connection: Connection[Any], messages: trio.abc.ReceiveChannel[JobT], intake: Intake
    ) -> None:
        self.messages = messages
        self.intake = intake
        self.home = connection.home
        self.reports = connection.reports
        self._lifecycle = connection.lifecycle

    @property
    def is_closed(self) -> bool:
        return STATES[self._lifecycle.phase] is State.CLOSED

    @abstractmethod
    def open(self) -> AbstractAsyncContextManager[object]:
        """Enter the source if need be, and do whatever has to go on beside the jobs."""

    @abstractmethod
    def origin(self, message: JobT) -> str:
        """Return the subject or destination that it was sent to."""

    @abstractmethod
    async def store_dead_letter(
        self, message: JobT, destination: str, notes: Iterable[tuple[str, str]]
    ) -> None:
        """Return once the broker has a copy with these headers more, or raise."""

    def begin(self, message: JobT) -> int:
        """Keep it alive until it is settled or put back. Return which attempt this is."""
        return 1

    def is_open(self, message: JobT) -> bool:
        """Whether it is still the worker's to settle."""
        return True

    async def wait_until_out_of_reach(self) -> None:
        """Return once the jobs that are in hand now can no longer be seen through."""
        await self._lifecycle.wait_for(lambda phase: STATES[phase] is State.CLOSED)

    def identity(self, message: JobT) -> Hashable:
        """Return what a postponed job is known by when it comes again."""
        return None

    async def finish(self, message: JobT) -> None:
        """Acknowledge it if it is open, also under cancellation. None of these raises."""

    def postpone(self, message: JobT, delay: float) -> bool:
        """Have the broker deliver it again later, or return false if it cannot."""
        return False

    async def give_up(self, message: JobT, reason: str) -> None:
        """Use the broker's own way."""

    async def put_back(self, message: JobT) -> None:
        """Let go of it unfinished, also under cancellation."""
        self.warn(f"a job from {self.origin(message)!r} was cut short, and will not come again")

    def warn(self, text: str) -> None:
        self.reports.log("Worker", logging.WARNING, text)


class _Supply(Protocol[_SuppliedT]):
    """The covariant part of `Jobs`, so that a handler for several kinds fits a source of one."""

    @property
    def messages(self) -> trio.abc.ReceiveChannel[_SuppliedT]: ...


class JobSource(Protocol[_SuppliedT]):
    """What a `Worker` can serve: a JetStream consumer, or a NATS or STOMP subscription."""

    def _jobs(self, concurrency: int, dead_letter: str | None) -> _Supply[_SuppliedT]: ...
