"""What a consumer has delivered, and which of that is acknowledged."""

from dataclasses import dataclass
from typing import NamedTuple

from .cursor import Cursor


class Mark(NamedTuple):
    consumer_seq: int
    stream_seq: int


@dataclass(slots=True)
class Pending:
    consumer_seq: int
    """Of its first delivery."""
    since: int


class Ledger:
    """The server works by one ack floor and reports another: the one that it has saved.

    Only the first passes over messages that were filtered out or that ran out of attempts.
    """

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self.delivered = self.floor = self.saved_floor = Mark(0, cursor.next_seq - 1)
        self.pending: dict[int, Pending] = {}
        self.repeats: dict[int, int] = {}
        self.due: dict[int, None] = {}
        """The messages to deliver again, in order."""

    @property
    def reached(self) -> Mark:
        return Mark(self.delivered.consumer_seq, self._cursor.next_seq - 1)

    def note_delivered(self, seq: int, now: int, needs_ack: bool) -> None:
        count = self.delivered.consumer_seq + 1
        self.delivered = Mark(count, max(seq, self.delivered.stream_seq))
        if needs_ack:
            self.pending.setdefault(seq, Pending(count, now)).since = now
        else:
            self.floor, self.saved_floor = Mark(count, seq), self.delivered

    def acknowledge(self, seq: int) -> None:
        if entry := self.pending.get(seq):
            self.give_up(seq)
            done = Mark(entry.consumer_seq, seq)
            self.saved_floor = self._raised(self.saved_floor, done, self.delivered)
        self._forget(seq)

    def acknowledge_up_to(self, mark: Mark) -> list[int]:
        """Return the sequences that this settles."""
        if mark.consumer_seq <= self.floor.consumer_seq or mark.stream_seq <= self.floor.stream_seq:
            return []
        self.floor = mark
        if mark.stream_seq in self.pending:
            self.saved_floor = mark
        settled = [*(seq for seq in self.pending if seq < mark.stream_seq), mark.stream_seq]
        for seq in settled:
            self._forget(seq)
        return settled

    def give_up(self, seq: int) -> None:
        self.due.pop(seq, None)
        done = Mark(self.pending.pop(seq).consumer_seq, seq)
        self.floor = self._raised(self.floor, done, self.reached)

    def _raised(self, floor: Mark, done: Mark, top: Mark) -> Mark:
        if not self.pending:
            return top
        if done.consumer_seq != floor.consumer_seq + 1:
            return floor
        later = (seq for seq in self.pending if seq > done.stream_seq)
        return next((Mark(self.pending[seq].consumer_seq - 1, seq - 1) for seq in later), done)

    def _forget(self, seq: int) -> None:
        self.pending.pop(seq, None)
        self.repeats.pop(seq, None)
        self.due.pop(seq, None)

    def forget_repeats_before(self, start: int) -> None:
        for seq in [seq for seq in self.repeats if seq < start]:
            del self.repeats[seq]
            self.due.pop(seq, None)

    def purge(self, start: int, gone: list[int]) -> None:
        """Write off all before ``start``, and those that are ``gone``."""
        self._cursor.next_seq = max(self._cursor.next_seq, start)
        if self.floor.stream_seq < start:
            seqs = {*gone, *(seq for seq in self.pending if seq < start)}
            counts = [self.pending[seq].consumer_seq for seq in seqs]
            self.floor = Mark(max([self.floor.consumer_seq, *counts]), start - 1)
            for seq in seqs:
                self._forget(seq)
        if not self.pending:
            self.floor = self.reached
            self.repeats.clear()
        self.due.clear()
        self.delivered, self.saved_floor = self.reached, self.floor

    def rewind(self, last_seq: int) -> None:
        """Come back from a start beyond the end of the stream."""
        if self.delivered.stream_seq > last_seq:
            self.delivered = self.saved_floor = Mark(self.delivered.consumer_seq, last_seq)

    def restart(self) -> None:
        self._cursor.restart(self.delivered.stream_seq + 1)
        self.floor = self.saved_floor
        self.due.clear()
