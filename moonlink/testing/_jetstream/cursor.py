"""A consumer's place in its stream: which message is new next, and how many are left."""

from collections import deque

from .consumer_config import filters_of
from .fields import Json
from .log import Stored
from .stream import Stream


class Cursor:
    def __init__(self, stream: Stream, config: Json) -> None:
        self._log = log = stream.log
        self._per_subject = config["deliver_policy"] == "last_per_subject"
        self.filters = filters_of(config)
        # The last message of each subject, after which it goes on from the stream's end.
        self._snapshot: deque[int] = deque()
        self._snapshot_end = log.last_seq
        if self._per_subject and stream.config["max_msgs_per_subject"] != 1:
            self._snapshot.extend(message.seq for message in log.last_of_each(self.filters))
            start = self._snapshot[0] if self._snapshot else log.last_seq
        else:
            start = self._start(config)
        self.next_seq = max(start, log.first_seq, 1)
        self.recount()

    def _start(self, config: Json) -> int:
        log = self._log
        match config["deliver_policy"]:
            case "new":
                return log.last_seq + 1
            case "last" if self.filters:
                return last.seq if (last := log.last(self.filters)) else 0
            case "last":
                return log.last_seq
            case "by_start_time":
                return self._skip_ahead(log.seq_at(config["opt_start_time"]))
        return int(config["opt_start_seq"])

    def _skip_ahead(self, start: int) -> int:
        """The server moves up to a filter's very first message, even past those of another."""
        firsts = (each.seq for own in self.filters for each in self._log.matching([own])[:1])
        return min((seq for seq in firsts if start <= seq < self._log.last_seq), default=start)

    def restart(self, next_seq: int) -> None:
        """The server does not save which messages were the last of their subjects.

        So it goes on by sequence, and delivers the superseded ones too.
        """
        self._snapshot.clear()
        self.next_seq = next_seq
        self.recount()

    def recount(self) -> None:
        found = (self._log.last_of_each if self._per_subject else self._log.matching)(self.filters)
        self._left = sum(message.seq >= self.next_seq for message in found)
        self._counted_to = self._log.last_seq

    def note_stored(self, message: Stored) -> None:
        self._left += message.seq > self._counted_to

    def note_removed(self, message: Stored) -> None:
        self._left -= message.seq >= self.next_seq

    @property
    def left(self) -> int:
        """The server keeps a running count, which can be off until `correct`."""
        return max(self._left, 0)

    def correct(self) -> None:
        ahead = self._log.last_seq + 1 - self.next_seq
        self._left = min(self._left, len(self._log.messages), ahead) if ahead > 0 else 0

    def peek(self) -> Stored | None:
        """Move up to the next message, and return it."""
        while self._snapshot:
            if message := self._log.messages.get(self._snapshot[0]):
                self.next_seq = message.seq
                return message
            self._pass(self._snapshot[0])
        message = next(self._log.scan(self.next_seq, self.filters), None)
        self.next_seq = message.seq if message else max(self.next_seq, self._log.last_seq + 1)
        if message is None:
            self._left, self._counted_to = 0, self._log.last_seq
        return message

    def take(self, message: Stored) -> None:
        self._left -= 1
        self._pass(message.seq)

    def _pass(self, seq: int) -> None:
        if self._snapshot:
            self._snapshot.popleft()
            seq = seq if self._snapshot else self._snapshot_end
        self.next_seq = seq + 1
