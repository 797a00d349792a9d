"""One client's record of the messages that its tasks have in hand, and the drains that wait on it.

A message is in hand from when a task receives it until that task asks for the next, leaves or
ends; and for no longer than ``close_timeout`` after it has been settled. Such a task is *at work*,
and so are its children.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from typing import Protocol, TypeAlias

import trio
from trio.lowlevel import Task, current_task

from .._common.errors import ClientClosed, MoonlinkError, restate
from .._common.events import State
from .._common.outcome import Outcome
from .lifecycle import Lifecycle, Phase
from .waiting import WaitList

_DRAINING = Phase.DRAINING
_FEWEST_TASKS_SWEPT = 8


class Settleable(Protocol):
    @property
    def _settled_at(self) -> float:
        """When it was acknowledged or refused, or else infinity."""


Held: TypeAlias = Settleable | tuple[Settleable, ...] | None


class Hand:
    """What one task has from one intake. It is empty while the task asks for more."""

    __slots__ = ("_runs_handlers", "held", "task")

    def __init__(self, task: Task, runs_handlers: bool) -> None:
        self._runs_handlers = runs_handlers
        self.task = task
        self.held: Held = None

    def settled_at(self) -> float:
        held = self.held
        if held is None:
            return -math.inf
        if self._runs_handlers:  # It is certain to ask again, so nothing need be guessed.
            return math.inf
        return max(m._settled_at for m in held) if isinstance(held, tuple) else held._settled_at


class Readers(Protocol):
    """Tasks that are started on demand."""

    @property
    def free_places(self) -> int:
        """How many more messages they could begin now."""

    def hire(self) -> None:
        """Start one more, whatever the limit."""

    def note_stopped(self) -> None:
        """Their intake takes on nothing new."""


class Intake(ABC):
    """One way by which messages come in hand: a subscription, or a JetStream reader."""

    __slots__ = (
        "_has_left",
        "_is_brief",
        "_is_iterated",
        "_is_read_again",
        "_job",
        "_readers",
        "_waiters",
        "_work",
        "hands",
        "is_stopped",
        "name",
    )

    def __init__(self, work: Work, name: str) -> None:
        self.name = name
        self.hands: dict[Task, Hand] = {}
        """Of the tasks that have asked for a message, and have yet to see the end."""
        self.is_stopped = False
        self._work = work
        self._is_brief = self._is_iterated = self._is_read_again = self._has_left = False
        self._readers: Readers | None = None
        self._job: tuple[Hand, Held] | None = None  # Under which it was opened.
        self._waiters: WaitList | None = None

    @abstractmethod
    def stop_taking(self) -> None:
        """Take on nothing new. This is called once."""

    @abstractmethod
    def is_arriving(self) -> bool:
        """Whether the backlog may still change by itself."""

    @abstractmethod
    def backlog(self) -> int:
        """Count the messages that still have to be read."""

    def failure(self) -> MoonlinkError | None:
        """Return the error that has cut it short, if one has."""
        return None

    async def hand_back(self) -> None:  # noqa: B027
        """Return to the broker what nobody has begun, if `stop_taking` could not."""

    def note_reader(self) -> None:  # noqa: B027
        """A task has asked for its first message."""

    def note_still_working(self) -> None:  # noqa: B027
        """A task has said that its work on a message goes on."""

    def mark_brief(self) -> None:
        """Say that it brings the answers to one call, and no new work."""
        self._is_brief = True

    def mark_iterated(self) -> None:
        """Say that it is read until it ends."""
        self._is_iterated = True

    def assign(self, readers: Readers | None) -> None:
        self._is_iterated, self._readers = True, readers

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            self.stop_taking()
            if self._readers is not None:
                self._readers.note_stopped()

    def hand(self) -> Hand:
        """Return the calling task's."""
        task = current_task()
        return self.hands.get(task) or self._work.add_hand(self, task)

    def ask(self) -> Hand:
        """Note that the calling task has finished with what it had, and wants more."""
        hand = self.hand()
        if hand.held is not None:
            hand.held, self._is_read_again = None, True
            if self.is_stopped:
                self._work.note_emptied(self, hand)
        return hand

    def note_end_seen(self) -> None:
        self._work.drop_hand(self, current_task())

    def in_hand_until(self, exempt: Container[Task] = ()) -> float:
        """Return when the last of its messages ceases to be in hand, if nothing else happens."""
        latest = -math.inf
        for task, hand in self.hands.items():
            if task not in exempt and (latest := max(latest, hand.settled_at())) == math.inf:
                break
        return latest + self._work.close_timeout

    def note_progress(self) -> None:
        """Wake its drains, unless they could only go back to sleep."""
        if self._waiters and self._work.holds_up_until(self) < math.inf:
            self._waiters.wake_all()

    async def wait_for_progress(self) -> None:
        if self._waiters is None:
            self._waiters = WaitList()
        await self._waiters.wait()


def _has_ended(task: Task) -> bool:
    return task.coro.cr_frame is None


class _Undertaker(trio.abc.Instrument):
    """Nothing else tells of a task's end. It is installed only while a drain waits."""

    def __init__(self, on_exit: Callable[[Task], None]) -> None:
        self._on_exit = on_exit

    def task_exited(self, task: Task) -> None:
        self._on_exit(task)


class Work:
    def __init__(self, lifecycle: Lifecycle) -> None:
        self.close_timeout = lifecycle.close_timeout
        self._lifecycle = lifecycle
        self._intakes: dict[Intake, None] = {}
        self._hands: dict[Task, dict[Intake, Hand]] = {}
        self._sweep_at = _FEWEST_TASKS_SWEPT
        self._draining: set[Task] = set()
        self._closing: set[Task] = set()  # Those of them that drain the whole client.
        self._spared: dict[Hand, list[Intake]] = {}
        self._excused: Counter[Task] = Counter()
        self._undertaker = _Undertaker(self._forget)

    # The record.

    def enter(self, intake: Intake) -> None:
        """Begin to track an intake that the calling task has opened."""
        self._intakes[intake] = None
        is_draining = self._lifecycle.phase is Phase.DRAINING
        if is_draining:
            intake.mark_brief()  # A job may make any call.
        for source, hand in self._jobs(current_task()):
            # A task that took one message and went on, as for its settings, may hold that for
            # ever. The subscriptions that it then opens are its life's work, and not one job's.
            if source._is_iterated or source._is_read_again or intake._is_brief:
                intake._job = hand, hand.held
                return
        if is_draining:
            intake.stop()

    def leave(self, intake: Intake) -> None:
        """The calling task has closed it. What other tasks have from it stays in hand."""
        intake._job = None
        intake.is_stopped = intake._has_left = True
        if intake._readers is not None:
            intake._readers.note_stopped()
        for task, hand in list(intake.hands.items()):
            if hand.held is None or task is current_task() or _has_ended(task):
                self.drop_hand(intake, task)
        if not intake.hands:
            self._intakes.pop(intake, None)
        intake.note_progress()

    def add_hand(self, intake: Intake, task: Task) -> Hand:
        if len(self._hands) >= self._sweep_at:
            self._forget_ended_tasks()
        hand = intake.hands[task] = Hand(task, intake._readers is not None)
        self._hands.setdefault(task, {})[intake] = hand
        intake.note_reader()
        return hand

    def drop_hand(self, intake: Intake, task: Task) -> None:
        if (hand := intake.hands.pop(task, None)) is not None:
            hand.held = None
            del self._hands[task][intake]
            if not self._hands[task]:
                del self._hands[task]
            if intake._has_left and not intake.hands:
                self._intakes.pop(intake, None)
            self.note_emptied(intake, hand)

    def note_emptied(self, intake: Intake, hand: Hand) -> None:
        for opened_for_it in self._spared.pop(hand, ()):
            opened_for_it.stop()
        intake.note_progress()

    def backlog(self) -> int:
        return sum(intake.backlog() for intake in list(self._intakes))

    def close(self) -> None:
        for intake in list(self._intakes):
            intake.note_progress()

    def _forget(self, task: Task) -> None:
        for intake in list(self._hands.get(task, ())):
            self.drop_hand(intake, task)

    def _forget_ended_tasks(self) -> None:
        for task in [task for task in self._hands if _has_ended(task)]:
            self._forget(task)
        self._sweep_at = max(2 * len(self._hands), _FEWEST_TASKS_SWEPT)

    # Who may still make calls.

    def refuse_if_draining(self) -> None:
        """Raise in place of a new subscription or request, unless the caller is at work."""
        if self._lifecycle.phase is _DRAINING:
            task = current_task()
            if task not in self._excused and not any(self._jobs(task)):
                raise ClientClosed(
                    "the client is draining, and takes a new subscription or request only from a "
                    "task that has a message in hand",
                    outcome=Outcome.NOT_SENT,
                )

    @contextmanager
    def cleaning_up(self) -> Iterator[None]:
        """Let the calling task make requests, to remove what it had made on the server."""
        self._excused[task := current_task()] += 1
        try:
            yield
        finally:
            self._excused -= Counter([task])

    def _jobs(self, task: Task | None) -> Iterator[tuple[Intake, Hand]]:
        """Yield what this task and its ancestors have in hand."""
        while task is not None:
            if task in self._hands:
                yield from (job for job in self._hands[task].items() if self._is_at_work(job[1]))
            task = task.parent_nursery.parent_task if task.parent_nursery is not None else None

    def _is_at_work(self, hand: Hand) -> bool:
        return hand.settled_at() + self.close_timeout > trio.current_time()

    # Drains.

    async def drain_one(self, intake: Intake) -> None:
        """Stop an intake, and wait until all that it took on is finished or left to the caller."""
        with self._draining_task():
            intake.stop()
            await trio.lowlevel.checkpoint()
            while intake.failure() is None and await self._wait(intake, self._draining):
                pass
        if (failure := intake.failure()) is not None:
            raise restate(failure)

    async def drain_all(self) -> None:
        """Stop every intake, and wait until all work is finished or the client has closed."""
        with self._draining_task(is_closing=True):
            while self._lifecycle.state is not State.CLOSED:
                batch = self._stop_all_but_the_spared()
                await trio.lowlevel.checkpoint()
                for intake in batch:
                    await intake.hand_back()
                for intake in batch:
                    await self._see_finished(intake)
                now = trio.current_time()
                if all(
                    i.is_stopped and self._until(i, self._closing) <= now for i in self._intakes
                ):
                    return

    def holds_up_until(self, intake: Intake) -> float:
        """Return when the least demanding of its drains may go on, if nothing else happens."""
        if intake.failure() is not None or self._is_left_to(intake, self._draining):
            return -math.inf
        return self._until(intake, self._draining)

    def _stop_all_but_the_spared(self) -> list[Intake]:
        """Return those that are stopped, first any that the caller's own absence could starve."""
        self._spared.clear()
        for intake in list(self._intakes):
            if (hand := self._job_served_by(intake)) is not None:
                self._spared.setdefault(hand, []).append(intake)
            else:
                intake.stop()
        stopped = [intake for intake in self._intakes if intake.is_stopped]
        return sorted(stopped, key=lambda intake: current_task() not in intake.hands)

    def _job_served_by(self, intake: Intake) -> Hand | None:
        """What a job has opened lasts as long as the job, unless the job is a loop over it."""
        if intake._job is None or (intake._is_iterated and not intake._is_brief):
            return None
        hand, held = intake._job
        is_awaited = hand.held is held and self._is_at_work(hand) and hand.task not in self._closing
        return hand if is_awaited else None

    async def _see_finished(self, intake: Intake) -> None:
        while True:
            while await self._wait(intake, self._closing):
                pass
            if not self._is_left_to(intake, self._closing):
                return
            if intake._readers is None:
                raise RuntimeError(
                    f"drain() would wait for ever for its own task to read the rest of "
                    f"{intake.name!r}: read that first, or drain from another task"
                )
            intake._readers.hire()
            while self._is_left_to(intake, self._closing):
                await trio.lowlevel.checkpoint()

    async def _wait(self, intake: Intake, exempt: set[Task]) -> bool:
        """Wait for progress and return true, or return false if there is nothing to wait for."""
        if current_task() in intake.hands and self._is_left_to(intake, exempt):
            return False
        until = self._until(intake, exempt)
        if until <= trio.current_time():
            intake.note_progress()  # The time after a settlement runs out unannounced.
            return False
        with trio.move_on_at(until):
            await intake.wait_for_progress()
        return True

    def _until(self, intake: Intake, exempt: set[Task]) -> float:
        if self._is_over(intake):
            return -math.inf
        if intake.is_arriving() or intake.backlog():
            return math.inf
        return intake.in_hand_until(exempt)

    def _is_left_to(self, intake: Intake, tasks: set[Task]) -> bool:
        """Whether only these tasks could read its backlog."""
        if self._is_over(intake) or intake.is_arriving() or not intake.backlog():
            return False
        return bool(intake.hands) and all(task in tasks for task in intake.hands)

    def _is_over(self, intake: Intake) -> bool:
        return intake not in self._intakes or self._lifecycle.state is State.CLOSED

    @contextmanager
    def _draining_task(self, *, is_closing: bool = False) -> Iterator[None]:
        task = current_task()
        if not self._draining:
            self._forget_ended_tasks()
            trio.lowlevel.add_instrument(self._undertaker)
        self._draining.add(task)
        if is_closing:
            self._closing.add(task)
        try:
            for intake in list(self._hands.get(task, ())):
                intake.note_progress()
            yield
        finally:
            self._draining.remove(task)
            self._closing.discard(task)
            if not self._draining:
                trio.lowlevel.remove_instrument(self._undertaker)
