"""What pull and push consumers share: choosing the next message, and hearing what became of it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

from . import consumer_config, subjects
from .bus import Bus
from .cursor import Cursor
from .errors import ApiError
from .fields import Json, parse, present
from .formats import format_date, parse_duration, status, to_bytes, to_text, with_fields
from .ledger import Ledger, Mark
from .log import Stored
from .stream import Stream

_LONGEST_DURATION = 2**63 - 1
_WAKING = ("max_ack_pending", "inactive_threshold", "deliver_subject", "deliver_group")


@dataclass(frozen=True, slots=True)
class Delivery:
    message: Stored
    ack_subject: str
    is_repeat: bool

    @property
    def length(self) -> int:
        return self.message.length + len(to_bytes(self.ack_subject))


class Consumer(ABC):
    def __init__(
        self, stream: Stream, config: Json, bus: Bus, delete: Callable[["Consumer"], None]
    ) -> None:
        self.name: str = config["name"]
        self.stream = stream
        self.config = config
        self._bus = bus
        self._delete = delete
        self._clock = stream.clock
        self._created = self._clock.stamp()
        self._cursor = Cursor(stream, config)
        self._ledger = Ledger(self._cursor)
        self._last_delivery: int | None = None
        self._last_ack: int | None = None
        self._last_active = self._clock.now()
        self._is_leading = False
        self._info_at_restart: Json | None = None

    @abstractmethod
    def _serve(self) -> None:
        """Deliver what can be delivered now."""

    @abstractmethod
    def _own_info(self) -> Json: ...

    @abstractmethod
    def _abandoned_at(self) -> int | None:
        """When it will have been inactive for too long, or `None` while somebody reads it."""

    @abstractmethod
    def pull(self, reply: str, body: bytes) -> None: ...

    def start(self) -> None:
        self._is_leading = True
        self._last_active = self._clock.now()
        self._clock.call_soon(self._check_pending)
        self.wake()

    def stop(self, farewell: str | None) -> None:
        """``farewell`` is the status that waiting pulls get."""
        self._is_leading = False
        self._clock.cancel(self._run, self._check_pending)

    def restart(self) -> None:
        self.stop(None)
        if (self.config["num_replicas"] or self.stream.config["num_replicas"]) == 1:
            self._ledger.rewind(self.stream.log.last_seq)
        self._ledger.restart()
        self._last_delivery = self._last_ack = None
        self._info_at_restart = self.info()
        self._info_at_restart.pop("push_bound", None)

    def update(self, config: Json) -> None:
        old, self.config = self.config, config
        if config["inactive_threshold"] != old["inactive_threshold"]:
            self._last_active = self._clock.now()
        if (filters := consumer_config.filters_of(config)) != self._cursor.filters:
            self._cursor.filters = filters
            self.release_unneeded()
            self._cursor.recount()
        if self._is_leading:
            self._clock.call_soon(self._check_pending)
        if any(config[name] != old[name] for name in _WAKING):
            self.wake()

    def release_unneeded(self) -> None:
        if self.stream.config["retention"] != "interest":
            return
        if not self.stream.followers:
            self.stream.purge("")
        else:
            start = self._ledger.floor.stream_seq
            self.stream.release([seq for seq in self.stream.log.messages if seq >= start])
            if self._ledger.floor.stream_seq:
                self.stream.log.skip_to(0)  # As after a purge, an unused stream now starts at 1.

    def wake(self) -> None:
        if self._is_leading:
            self._clock.call_soon(self._run)

    def note_interest(self) -> None:
        """Some subscription has come or gone."""
        if self.config["inactive_threshold"]:
            self.wake()

    def _run(self) -> None:
        self._serve()
        if remaining := self.pause_remaining():
            self._clock.call_by(self._clock.now() + remaining, self._run)
        if self.config["inactive_threshold"] and (end := self._abandoned_at()) is not None:
            if end <= self._clock.now():
                self._delete(self)
            else:
                self._clock.call_by(end, self._run)

    def pause_remaining(self) -> int:
        until = self.config["pause_until"]
        return min(max(until - self._clock.now(), 0), _LONGEST_DURATION) if until else 0

    def info_after_put(self) -> Json:
        """The server answers the first creation or update after a restart with the old info."""
        stale, self._info_at_restart = self._info_at_restart, None
        return stale or self.info()

    def info(self) -> Json:
        def mark(mark: Mark, at: int | None) -> Json:
            return mark._asdict() | present({"last_active": at and format_date(at)})

        ledger, remaining = self._ledger, self.pause_remaining()
        self._cursor.correct()
        in_memory = self.config["mem_storage"] or not self.stream.log.in_file
        is_unsaved = in_memory and not any(ledger.delivered)
        return {
            "stream_name": self.stream.name,
            "name": self.name,
            "created": format_date(self._created),
            "config": consumer_config.report(self.config),
            "delivered": mark(
                ledger.reached if is_unsaved else ledger.delivered, self._last_delivery
            ),
            "ack_floor": mark(ledger.saved_floor, self._last_ack),
            "num_ack_pending": len(ledger.pending),
            "num_redelivered": 0 if self.config["max_deliver"] == 1 else len(ledger.repeats),
            "num_pending": self._cursor.left,
            "ts": format_date(self._clock.stamp()),
            **present({"paused": remaining > 0, "pause_remaining": remaining}),
            **self._own_info(),
        }

    # What the stream asks and tells.

    def wants(self, subject: str) -> bool:
        return subjects.passes(self._cursor.filters, subject)

    def needs(self, message: Stored) -> bool:
        ledger, seq = self._ledger, message.seq
        is_open = seq > ledger.floor.stream_seq
        if self.config["ack_policy"] == "explicit":
            is_open = is_open and (seq >= self._cursor.next_seq or seq in ledger.pending)
        return self.wants(message.subject) and (is_open or seq in ledger.repeats)

    def note_stored(self, message: Stored) -> None:
        if self.wants(message.subject):
            self._cursor.note_stored(message)
            self.wake()

    def note_removed(self, message: Stored) -> None:
        if self.wants(message.subject):
            self._cursor.note_removed(message)
            if message.seq in self._ledger.pending:
                self._write_off(message.seq)
            self._ledger.repeats.pop(message.seq, None)

    def note_many_removed(self) -> None:
        self._cursor.recount()
        self._ledger.forget_repeats_before(self.stream.log.first_seq)

    def note_purged(self, pattern: str) -> None:
        log, filters = self.stream.log, self._cursor.filters or [">"]
        if not pattern:
            self._ledger.purge(log.first_seq or 1, [])
        elif self._cursor.filters and all(subjects.covers(pattern, own) for own in filters):
            kept = log.matching([pattern])
            self._ledger.purge(kept[0].seq if kept else log.last_seq + 1, [])
        elif any(subjects.collide(pattern, own) for own in filters):
            gone = [seq for seq in self._ledger.pending if seq not in log.messages]
            self._ledger.purge(log.first_seq, gone)

    # Delivering.

    @property
    def _is_full(self) -> bool:
        return bool(0 < self.config["max_ack_pending"] <= len(self._ledger.pending))

    def _next_delivery(self) -> Delivery | None:
        ledger = self._ledger
        while ledger.due:
            seq = next(iter(ledger.due))
            repeats = ledger.repeats.get(seq, 0) + 1
            if 0 < self.config["max_deliver"] <= repeats:
                ledger.repeats[seq] = repeats
                ledger.give_up(seq)
            elif message := self.stream.log.messages.get(seq):
                return self._prepare(message, repeats, self._cursor.left)
            else:
                del ledger.due[seq]
                self._write_off(seq)
        if self._is_full or (message := self._cursor.peek()) is None:
            return None
        return self._prepare(message, 0, max(self._cursor.left - 1, 0))

    def _prepare(self, message: Stored, repeats: int, left: int) -> Delivery:
        if self.config["headers_only"]:
            headers = with_fields(message.headers, {"Nats-Msg-Size": len(message.body)})
            message = replace(message, headers=headers, body=b"")
        count = self._ledger.delivered.consumer_seq + 1
        numbers = f"{repeats + 1}.{message.seq}.{count}.{message.stamp}.{left}"
        return Delivery(message, f"$JS.ACK.{self.stream.name}.{self.name}.{numbers}", repeats > 0)

    def _deliver(self, to: str, delivery: Delivery) -> None:
        ledger, message = self._ledger, delivery.message
        if delivery.is_repeat:
            del ledger.due[message.seq]
            ledger.repeats[message.seq] = ledger.repeats.get(message.seq, 0) + 1
        else:
            self._cursor.take(message)
        self._last_delivery = self._last_active = now = self._clock.now()
        needs_ack = self.config["ack_policy"] != "none"
        ledger.note_delivered(message.seq, now, needs_ack)
        self._bus.send(
            to, message.headers, message.body, subject=message.subject, reply=delivery.ack_subject
        )
        if needs_ack:
            self._clock.call_by(self._ack_deadline(message.seq), self._check_pending)
        else:
            self.stream.release([message.seq])

    def _send_heartbeat(self, to: str, more: Json) -> None:
        count, seq = self._ledger.reached
        fields = {"Nats-Last-Consumer": count, "Nats-Last-Stream": seq}
        self._bus.send(to, status("100 Idle Heartbeat", fields | more))

    # Settling.

    def settle(self, mark: Mark, verdict: bytes) -> bool:
        """Return whether the server confirms it: not an ack of what is yet to be delivered."""
        self._last_active = now = self._clock.now()
        entry = self._ledger.pending.get(mark.stream_seq)
        if verdict in (b"", b"+ACK", b"+OK") or verdict.startswith(b"+TERM"):
            if mark.stream_seq >= self._cursor.next_seq:
                return False
            self._acknowledge(mark)
        elif entry and verdict == b"+WPI":
            entry.since = now
        elif entry and verdict.startswith(b"-NAK"):
            floor, top = self._ledger.floor, self._ledger.delivered
            if floor.consumer_seq < mark.consumer_seq <= top.consumer_seq:
                self._take_back(mark.stream_seq, _delay_in(verdict[4:].strip()))
        return True

    def _acknowledge(self, mark: Mark) -> None:
        policy, seq = self.config["ack_policy"], mark.stream_seq
        if seq >= self._cursor.next_seq:
            return
        was_full, count = self._is_full, len(self._ledger.pending)
        if policy == "all":
            settled = self._ledger.acknowledge_up_to(mark)
        else:
            self._ledger.acknowledge(seq)
            settled = [seq]
        self._last_ack = self._clock.now()
        self.stream.release(settled)
        if was_full and len(self._ledger.pending) < count:
            self.wake()

    def _write_off(self, seq: int) -> None:
        """The server terminates a delivery whose message is gone."""
        self._acknowledge(Mark(self._ledger.pending[seq].consumer_seq, seq))

    def _take_back(self, seq: int, delay: int | None) -> None:
        if delay is None:
            self._ledger.due[seq] = None
            self.wake()
        else:
            self._ledger.due.pop(seq, None)
            self._ledger.pending[seq].since = self._clock.now() - self.config["ack_wait"] + delay
            self._clock.call_by(self._ack_deadline(seq), self._check_pending)

    def _ack_deadline(self, seq: int) -> int:
        waits: list[int] = self.config["backoff"] or [self.config["ack_wait"]]
        repeats = self._ledger.repeats.get(seq, 0)
        return self._ledger.pending[seq].since + waits[min(repeats, len(waits) - 1)]

    def _check_pending(self) -> None:
        ledger, now = self._ledger, self._clock.now()
        for seq in sorted(ledger.pending.keys() - ledger.due.keys()):
            if (deadline := self._ack_deadline(seq)) > now:
                self._clock.call_by(deadline, self._check_pending)
                continue
            if 0 < self.config["max_deliver"] <= (repeats := ledger.repeats.get(seq, 1)):
                ledger.repeats[seq] = repeats
                ledger.give_up(seq)
            else:
                ledger.due[seq] = None
            self.wake()


def _delay_in(text: bytes) -> int | None:
    """The server takes a delay that it cannot read for none."""
    with suppress(ApiError):
        if text.startswith(b"{"):
            return int(parse(text, {"delay": int})["delay"])
    return parse_duration(to_text(text))
