"""A stream: what it keeps, and for how long."""

import heapq
from collections import OrderedDict
from contextlib import suppress
from dataclasses import replace
from typing import Protocol

from .clock import SECOND, Clock
from .errors import ApiError, forbid
from .fields import Json
from .formats import format_duration, header_fields, with_fields
from .log import Log, Stored

_MARKER = "Nats-Marker-Reason"


class Follower(Protocol):
    """A consumer, as its stream sees it."""

    def wants(self, subject: str) -> bool: ...
    def needs(self, message: Stored) -> bool: ...
    def note_stored(self, message: Stored) -> None: ...
    def note_removed(self, message: Stored) -> None: ...
    def note_many_removed(self) -> None: ...
    def note_purged(self, pattern: str) -> None: ...


class Stream:
    def __init__(self, config: Json, clock: Clock) -> None:
        self.name: str = config["name"]
        self.config = config
        self.clock = clock
        self.created = clock.stamp()
        self.log = Log(config["storage"] == "file", config["first_seq"])
        self.followers: list[Follower] = []
        self.last_id = ""
        self._ids: OrderedDict[str, tuple[int, int]] = OrderedDict()  # To sequence and arrival.
        self._ttls: list[tuple[int, int]] = []  # A heap of times and sequences.

    def update(self, config: Json) -> None:
        self.config = config
        self._trim()
        for subject in list(self.log.by_subject):
            self._trim_history(subject)
        self._expire()

    def restart(self) -> None:
        """Only the ids of messages that are still there survive."""
        self._ids = OrderedDict(
            item for item in self._ids.items() if item[1][0] in self.log.messages
        )
        if self.log.last_seq not in self.log.messages:
            self.last_id = ""

    def close(self) -> None:
        self.clock.cancel(self._expire)

    def seq_of_id(self, msg_id: str) -> int | None:
        """Where a message with this id was stored, within the duplicate window."""
        horizon = self.clock.now() - self.config["duplicate_window"]
        while self._ids and next(iter(self._ids.values()))[1] <= horizon:
            self._ids.popitem(last=False)
        return self._ids[msg_id][0] if msg_id in self._ids else None

    def keeps(self, subject: str) -> bool:
        is_for_all = self.config["retention"] != "interest"
        return is_for_all or any(follower.wants(subject) for follower in self.followers)

    def store(
        self, subject: str, headers: bytes, body: bytes, ttl: int, msg_id: str, rollup: str
    ) -> int:
        seq, now = self.log.last_seq + 1, self.clock.now()
        message = Stored(seq, subject, headers, body, self.clock.stamp(), now, ttl)
        if is_kept := self.keeps(subject):
            if self.config["discard"] == "new":
                self._require_room(message, rollup)
            self.log.append(message)
            self._trim_history(subject)
            self._trim()
            if ttl > 0:
                heapq.heappush(self._ttls, (now + ttl, seq))
                self.clock.call_by(now + ttl, self._expire)
            if self.config["max_age"]:
                self.clock.call_by(now + self.config["max_age"], self._expire)
        else:
            self.log.skip_to(seq)
            self.log.last_stamp = message.stamp
        self.last_id = msg_id
        if msg_id:
            self._ids[msg_id] = seq, now
        if rollup:
            self.purge(subject if rollup == "sub" else "", keep=int(is_kept))
        for follower in self.followers:
            follower.note_stored(message)
        return seq

    def _require_room(self, message: Stored, rollup: str) -> None:
        config, log = self.config, self.log
        history = log.by_subject.get(message.subject, {})
        is_full = 0 < config["max_msgs_per_subject"] <= len(history)
        freed = log.size_of(next(iter(history.values()))) if is_full else 0
        size = log.size_of(message)
        for limit, is_exceeded in {
            "messages per subject": is_full and config["discard_new_per_subject"] and not rollup,
            "messages": 0 < config["max_msgs"] <= len(log.messages) and not is_full,
            "bytes": 0 < config["max_bytes"] < log.size + size and freed < size,
        }.items():
            forbid(is_exceeded, 10077, f"maximum {limit} exceeded", 503)

    def _trim_history(self, subject: str) -> None:
        history = self.log.by_subject[subject]
        while 0 < self.config["max_msgs_per_subject"] < len(history):
            self.remove(next(iter(history.values())))

    def _trim(self) -> None:
        config, log = self.config, self.log
        while config["discard"] == "old" and (
            0 < config["max_msgs"] < len(log.messages) or 0 < config["max_bytes"] < log.size
        ):
            self.remove(log.messages[log.first_seq])

    def _expire(self) -> None:
        now, max_age = self.clock.now(), self.config["max_age"]
        for message in self.log.scan(0) if max_age else ():
            if message.arrived + max_age > now:
                self.clock.call_by(message.arrived + max_age, self._expire)
                break
            if message.ttl >= 0:
                self._retire(message)
        while self._ttls:
            due, seq = self._ttls[0]
            if due > now and seq in self.log.messages:
                self.clock.call_by(due, self._expire)
                break
            heapq.heappop(self._ttls)
            if seq in self.log.messages:
                self._retire(self.log.messages[seq])

    def _retire(self, message: Stored) -> None:
        """Remove an expired message. A marker takes the place of its subject's last."""
        ttl = self.config["subject_delete_marker_ttl"] // SECOND * SECOND
        is_last = len(self.log.by_subject[message.subject]) == 1
        self.remove(message)
        own = header_fields(message.headers)
        is_marker = own.get(_MARKER) or own.get("KV-Operation") == "PURGE"
        if ttl and is_last and not is_marker:
            fields = {_MARKER: "MaxAge", "Nats-TTL": format_duration(ttl), "Nats-Rollup": "sub"}
            with suppress(ApiError):  # A full stream has no room for a marker either.
                self.store(message.subject, with_fields(b"", fields), b"", ttl, "", "sub")

    def remove(self, message: Stored) -> None:
        self.log.remove(message)
        for follower in self.followers:
            follower.note_removed(message)

    def purge(self, pattern: str, *, before: int = 0, keep: int = 0) -> int:
        doomed = self.log.matching([pattern] if pattern else [])
        doomed = [message for message in doomed if not before or message.seq < before]
        doomed = doomed[: max(len(doomed) - keep, 0)]
        is_cut = pattern in ("", ">") and not keep
        if len(doomed) == 1 and not is_cut:
            self.log.remove(gone := doomed[0])
            for follower in self.followers:
                # A file store names the pattern, so that a consumer with a filter may miscount.
                follower.note_removed(
                    replace(gone, subject=pattern or ">") if self.log.in_file else gone
                )
        else:
            for message in doomed:
                self.log.remove(message)
            if is_cut and before != 1:
                self.log.skip_to(before - 1)
            for follower in self.followers if doomed else ():
                follower.note_many_removed()
        for follower in self.followers:
            follower.note_purged(pattern)
        return len(doomed)

    def release(self, seqs: list[int]) -> None:
        """Remove those messages that no consumer needs, unless only limits remove messages."""
        for seq in seqs if self.config["retention"] != "limits" else ():
            message = self.log.messages.get(seq)
            if message and not any(follower.needs(message) for follower in self.followers):
                self.remove(message)
