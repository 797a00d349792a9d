"""A pull consumer: requests wait in line, and take messages in turn."""

from collections import deque
from dataclasses import dataclass
from typing import Any

from .clock import MILLISECOND
from .consumer import Consumer, Delivery
from .errors import ApiError
from .fields import UNMODELLED, Json, Schema, parse
from .formats import format_duration, status

_SCHEMA: Schema = {
    **dict.fromkeys(("batch", "max_bytes", "expires", "idle_heartbeat"), int),
    "no_wait": bool,
    **dict.fromkeys(("group", "id", "min_pending", "min_ack_pending", "priority"), UNMODELLED),
}
_GRACE = 100 * MILLISECOND  # The least that the server adds to inactive_threshold.


@dataclass(eq=False, slots=True)
class _Pull:
    reply: str
    messages: int
    bytes: int
    no_wait: bool
    expires: int | None
    heartbeat: int
    quiet_since: int
    is_served: bool = False


class PullConsumer(Consumer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._waiting: deque[_Pull] = deque()

    def pull(self, reply: str, body: bytes) -> None:
        try:
            request = parse(b'{"batch":%b}' % body if body.isdigit() else body, _SCHEMA)
        except ApiError as error:
            self._bus.send(reply, status(f"400 Bad Request - {error}"))
            return
        now, heartbeat = self._clock.now(), max(request["idle_heartbeat"], 0)
        if refusal := self._beyond_limits(request):
            self._bus.send(reply, status(refusal))
            return
        self._last_active = now
        if request["no_wait"] and (refusal := self._nothing_for(request)):
            self._bus.send(reply, status(refusal))
            return
        if len(self._waiting) >= self.config["max_waiting"]:
            self._sweep(is_dry=False)
        if len(self._waiting) < self.config["max_waiting"]:
            expires = now + request["expires"] if request["expires"] else None
            size = max(request["batch"], 1), request["max_bytes"]
            self._waiting.append(_Pull(reply, *size, request["no_wait"], expires, heartbeat, now))
            self.wake()
        elif not heartbeat:
            self._bus.send(reply, status("409 Exceeded MaxWaiting"))

    def _beyond_limits(self, request: Json) -> str | None:
        config = self.config
        if request["idle_heartbeat"] > 0 and 2 * request["idle_heartbeat"] > request["expires"]:
            return "400 Bad Request - heartbeat value too large"
        if 0 < config["max_batch"] < request["batch"]:
            return f"409 Exceeded MaxRequestBatch of {config['max_batch']}"
        if 0 < config["max_expires"] < request["expires"]:
            return f"409 Exceeded MaxRequestExpires of {format_duration(config['max_expires'])}"
        if 0 < config["max_bytes"] < request["max_bytes"]:
            return f"409 Exceeded MaxRequestMaxBytes of {config['max_bytes']}"
        return None

    def _nothing_for(self, request: Json) -> str | None:
        if not (available := self._cursor.left + len(self._ledger.due)):
            return None if request["expires"] else "404 No Messages"
        self._sweep(is_dry=False)
        is_spoken_for = available < sum(pull.messages for pull in self._waiting)
        return "408 Requests Pending" if is_spoken_for else None

    def _serve(self) -> None:
        is_blocked = False
        while self._waiting and not self.pause_remaining():
            if (delivery := self._next_delivery()) is None:
                is_blocked = self._is_full
                break
            self._offer(self._waiting.popleft(), delivery)
        self._sweep(is_dry=not is_blocked)

    def _offer(self, pull: _Pull, delivery: Delivery) -> None:
        if self._has_expired(pull):
            self._end(pull, "408 Request Timeout")
        elif 0 < pull.bytes < delivery.length:
            self._end(pull, "409 Message Size Exceeds MaxBytes")
        elif self._bus.is_heard(pull.reply):
            self._deliver(pull.reply, delivery)
            pull.is_served, pull.quiet_since = True, self._clock.now()
            pull.messages -= 1
            if pull.bytes > 0:
                pull.bytes -= delivery.length
                if not pull.bytes:
                    return
            if pull.messages:
                self._waiting.append(pull)
            elif pull.bytes > 0:
                self._end(pull, "409 Batch Completed")

    def _has_expired(self, pull: _Pull) -> bool:
        return pull.expires is not None and pull.expires <= self._clock.now()

    def _end(self, pull: _Pull, text: str) -> None:
        unused = {"Nats-Pending-Messages": pull.messages, "Nats-Pending-Bytes": pull.bytes}
        self._bus.send(pull.reply, status(text, unused))

    def _sweep(self, *, is_dry: bool) -> None:
        """End the pulls that are over, and keep the others alive."""
        now = self._clock.now()
        pulls, self._waiting = self._waiting, deque()
        for pull in pulls:
            if self._has_expired(pull):
                self._end(pull, "408 Request Timeout")
            elif is_dry and pull.no_wait and (pull.expires is None or pull.is_served):
                self._bus.send(pull.reply, status("404 No Messages"))
            elif self._bus.is_heard(pull.reply):
                self._waiting.append(pull)
                if pull.expires is not None:
                    self._clock.call_by(pull.expires, self._run)
                if pull.heartbeat:
                    if pull.quiet_since + pull.heartbeat <= now:
                        self._send_heartbeat(pull.reply, {})
                        pull.quiet_since = now
                    self._clock.call_by(pull.quiet_since + pull.heartbeat, self._run)

    def stop(self, farewell: str | None) -> None:
        super().stop(farewell)
        for pull in self._waiting if farewell else ():
            self._bus.send(pull.reply, status(f"409 {farewell}"))
        self._waiting.clear()

    def _own_info(self) -> Json:
        self._sweep(is_dry=False)
        return {"num_waiting": len(self._waiting)}

    def _abandoned_at(self) -> int | None:
        if self._waiting:
            return None
        busy_until = max([self._last_active, *map(self._ack_deadline, self._ledger.pending)])
        return int(busy_until + self.config["inactive_threshold"] + _GRACE)
