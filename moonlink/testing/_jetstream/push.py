"""A push consumer: it sends while somebody listens, as far as flow control lets it."""

from typing import Any

from .consumer import Consumer
from .fields import Json, present
from .formats import status

_FIRST_WINDOW = 2 * 2**20
_LARGEST_WINDOW = 32 * 2**20


class PushConsumer(Consumer):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._was_bound = False
        self._quiet_since = self._clock.now()
        self._window = _FIRST_WINDOW
        self._in_flight = 0
        self._question = ""  # The subject on which an answer to flow control is awaited.
        self._asked_about = 0

    @property
    def is_bound(self) -> bool:
        return self._bus.is_awaited(self.config["deliver_subject"], self.config["deliver_group"])

    def note_interest(self) -> None:
        if self.is_bound != self._was_bound:
            self.wake()

    def pull(self, reply: str, body: bytes) -> None:
        self._bus.send(reply, status("409 Consumer is push based"))

    def _serve(self) -> None:
        target, now = self.config["deliver_subject"], self._clock.now()
        if self.is_bound != self._was_bound:
            self._was_bound = self.is_bound
            self._last_active = self._quiet_since = now
        while self.is_bound and self._in_flight <= self._window and not self.pause_remaining():
            if (delivery := self._next_delivery()) is None:
                break
            self._deliver(target, delivery)
            self._quiet_since = now
            if self.config["flow_control"]:
                self._count(target, delivery.length)
        if (heartbeat := self.config["idle_heartbeat"]) and self.is_bound:
            if self._quiet_since + heartbeat <= now:
                self._send_heartbeat(target, present({"Nats-Consumer-Stalled": self._question}))
                self._quiet_since = now
            self._clock.call_by(self._quiet_since + heartbeat, self._run)

    def _count(self, target: str, size: int) -> None:
        self._in_flight += size
        if not self._question and self._in_flight > self._window // 2:
            count = self._ledger.delivered.consumer_seq
            self._question = f"$JS.FC.{self.stream.name}.{self.name}.{count}"
            self._asked_about = self._in_flight
            self._bus.send(target, status("100 FlowControl Request"), reply=self._question)
        elif self._question and self._in_flight - self._asked_about >= self._window:
            self._asked_about += size

    def hear_answer(self, subject: str) -> None:
        if subject == self._question:
            self._window = min(2 * self._window, _LARGEST_WINDOW)
            self._in_flight -= self._asked_about
            self._question = ""
            self.wake()

    def stop(self, farewell: str | None) -> None:
        super().stop(farewell)
        self._window, self._in_flight, self._question = _FIRST_WINDOW, 0, ""

    def _own_info(self) -> Json:
        return {"num_waiting": 0, **present({"push_bound": self.is_bound})}

    def _abandoned_at(self) -> int | None:
        return None if self.is_bound else self._last_active + self.config["inactive_threshold"]
