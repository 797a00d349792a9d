"""The messages that a stream holds, by sequence and by subject."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from . import subjects
from .fields import Json, present
from .formats import format_date, to_bytes


@dataclass(frozen=True, slots=True)
class Stored:
    seq: int
    subject: str
    headers: bytes
    body: bytes
    stamp: int
    arrived: int
    """What its age counts from. The stamp may be a little later, to be unique."""
    ttl: int
    """0 for none, and negative for a message that outlasts even ``max_age``."""

    @property
    def length(self) -> int:
        return len(to_bytes(self.subject)) + len(self.headers) + len(self.body)


class Log:
    def __init__(self, in_file: bool, first_seq: int) -> None:
        self.in_file = in_file
        self.first_seq = first_seq
        self.last_seq = max(first_seq - 1, 0)
        self.last_stamp: int | None = None
        self.size = 0
        self.messages: dict[int, Stored] = {}
        self.by_subject: dict[str, dict[int, Stored]] = {}

    def size_of(self, message: Stored) -> int:
        """What it counts for against ``max_bytes``."""
        if not self.in_file:
            return message.length + 16
        return message.length + (34 if message.headers else 30)

    def append(self, message: Stored) -> None:
        self.messages[message.seq] = message
        self.by_subject.setdefault(message.subject, {})[message.seq] = message
        self.size += self.size_of(message)
        self.last_stamp = message.stamp
        self.skip_to(message.seq)

    def skip_to(self, last_seq: int) -> None:
        self.last_seq = max(self.last_seq, last_seq)
        self._find_first()

    def remove(self, message: Stored) -> None:
        del self.messages[message.seq], self.by_subject[message.subject][message.seq]
        if not self.by_subject[message.subject]:
            del self.by_subject[message.subject]
        self.size -= self.size_of(message)
        self._find_first()

    def _find_first(self) -> None:
        if not self.messages:
            self.first_seq = self.last_seq + 1
        while self.messages and self.first_seq not in self.messages:
            self.first_seq += 1

    def scan(self, start: int, filters: Sequence[str] = ()) -> Iterator[Stored]:
        for seq in range(max(start, self.first_seq), self.last_seq + 1):
            message = self.messages.get(seq)
            if message and subjects.passes(filters, message.subject):
                yield message

    def histories(self, filters: Sequence[str]) -> dict[str, dict[int, Stored]]:
        """The messages of each subject that passes."""
        if filters and all(map(subjects.is_literal, filters)):
            return {name: self.by_subject[name] for name in filters if name in self.by_subject}
        return {
            name: all_ for name, all_ in self.by_subject.items() if subjects.passes(filters, name)
        }

    def matching(self, filters: Sequence[str]) -> list[Stored]:
        found = (seq for history in self.histories(filters).values() for seq in history)
        return [self.messages[seq] for seq in sorted(found)]

    def last_of_each(self, filters: Sequence[str], up_to: int = 0) -> list[Stored]:
        up_to = up_to or self.last_seq
        found = (
            next((seq for seq in reversed(history) if seq <= up_to), 0)
            for history in self.histories(filters).values()
        )
        return [self.messages[seq] for seq in sorted(found) if seq]

    def last(self, filters: Sequence[str]) -> Stored | None:
        return next(reversed(self.last_of_each(filters)), None)

    def seq_at(self, time: int) -> int:
        """The sequence of the first message from that time on."""
        later = (message.seq for message in self.messages.values() if message.stamp >= time)
        return next(later, self.last_seq + 1)

    def state(self) -> Json:
        first = self.messages.get(self.first_seq)
        gaps = self.last_seq + 1 - self.first_seq - len(self.messages) if first else 0
        return {
            "messages": len(self.messages),
            "bytes": self.size,
            "first_seq": self.first_seq,
            "first_ts": format_date(first.stamp if first else None),
            "last_seq": self.last_seq,
            "last_ts": format_date(self.last_stamp),
            **present({"num_subjects": len(self.by_subject), "num_deleted": gaps}),
        }
