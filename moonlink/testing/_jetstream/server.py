"""JetStream as the peer sees it: a subscriber to its subjects, with two faults."""

import json
import re
from collections.abc import Callable

from .._nats_parser import Publish
from . import gets, subjects
from .account import Account
from .api import Api
from .bus import Bus
from .clock import SECOND, Clock
from .consumer import Consumer
from .errors import ApiError, NotModelled
from .fields import API_LEVEL, VERSION, Json
from .formats import header_fields, status, to_text
from .ledger import Mark
from .publishing import publish
from .push import PushConsumer

_PULL = re.compile(r"\$JS\.API\.CONSUMER\.MSG\.NEXT\.([^.]+)\.([^.]+)")
_ACK = re.compile(r"\$JS\.ACK\.([^.]+)\.([^.]+)\.\d+\.(\d{1,20})\.(\d{1,20})\.\d+\.\d+")
_FLOW = re.compile(r"\$JS\.FC\.([^.]+)\.([^.]+)\.[^.]+")
_DIRECT_GET = re.compile(r"\$JS\.API\.DIRECT\.GET\.([^.]+)(?:\.(.+))?")
_API = re.compile(r"\$JS\.(?:([^.]+)\.)??API\.(.+)")
_EVENTS = "$JS.EVENT.>"
_LONGEST_ELECTION = 10**9  # Seconds, in place of infinity.
_UNAVAILABLE = ApiError(503, 10008, "JetStream system temporarily unavailable")


class JetStream:
    def __init__(self, bus: Bus) -> None:
        self.greeting = {"version": VERSION, "jetstream": True, "api_lvl": API_LEVEL}
        self.clock = Clock()
        self._bus = bus
        self._account = Account(self.clock, bus)
        self._api = Api(self._account)
        self._elected_at: int | None = None  # Set for as long as there is no leader.

    def restart(self) -> None:
        self._account.restart()
        self._take_the_lead()

    def hold_election(self, seconds: float) -> None:
        for consumer in self._account.all_consumers():
            consumer.stop("Leadership Change")
        self._elected_at = self.clock.now() + round(min(seconds, _LONGEST_ELECTION) * SECOND)
        self.clock.cancel(self._take_the_lead)
        self.clock.call_by(self._elected_at, self._take_the_lead)

    def _take_the_lead(self) -> None:
        self.clock.cancel(self._take_the_lead)
        self._elected_at = None
        for consumer in self._account.all_consumers():
            consumer.start()

    def refusal_of_subscription(self, subject: bytes) -> str | None:
        is_for_events = subject.startswith(b"$JS.") and subjects.collide(to_text(subject), _EVENTS)
        return str(NotModelled("advisories")) if is_for_events else None

    def note_interest(self) -> None:
        """A subscription has come or gone."""
        for consumer in self._account.all_consumers():
            consumer.note_interest()

    def receive(self, message: Publish, complain: Callable[[str], None]) -> bool:
        """Return whether it was for JetStream.

        ``complain`` is told of what is not modelled, where no reply can say so.
        """
        subject, reply = to_text(message.subject), to_text(message.reply or b"")
        try:
            with self.clock.operation():
                return self._dispatch(subject, reply, message)
        except NotModelled as error:
            complain(str(error))
            return True

    def _dispatch(self, subject: str, reply: str, message: Publish) -> bool:
        if not subject.startswith("$JS."):
            return self._store(subject, reply, message)
        if match := _ACK.fullmatch(subject):
            if not (consumer := self._leading(match)) or consumer.config["ack_policy"] == "none":
                return False
            if message.body.startswith(b"+NXT"):
                raise NotModelled("+NXT")
            if consumer.settle(Mark(int(match[4]), int(match[3])), message.body):
                self._bus.send(reply)
            return True
        if match := _PULL.fullmatch(subject):
            if (consumer := self._leading(match)) and reply:
                consumer.pull(reply, message.body)
            return consumer is not None
        if match := _FLOW.fullmatch(subject):
            if isinstance(consumer := self._leading(match), PushConsumer):
                consumer.hear_answer(subject)
            return consumer is not None
        if match := _DIRECT_GET.fullmatch(subject):
            return self._get_directly(match[1], match[2] or "", reply, message.body)
        if match := _API.fullmatch(subject):
            if error := self._objection(match[1], message.headers):
                self._answer(reply, {"error": error.report})
            else:
                self._answer(reply, self._api.call(match[2], message.body))
        return match is not None

    def _objection(self, domain: str | None, headers: bytes) -> ApiError | None:
        if domain:
            return NotModelled("domains")
        if "Nats-Required-Api-Level" in header_fields(headers):
            return NotModelled("the header 'Nats-Required-Api-Level'")
        return _UNAVAILABLE if self._elected_at else None

    def _leading(self, match: re.Match[str]) -> Consumer | None:
        return None if self._elected_at else self._account.consumers.get(match[1], {}).get(match[2])

    def _answer(self, reply: str, document: Json) -> None:
        self._bus.send(reply, body=json.dumps(document, separators=(",", ":")).encode())

    def _store(self, subject: str, reply: str, message: Publish) -> bool:
        if self._elected_at or not subjects.is_valid(subject):
            return False
        for stream in self._account.streams.values():
            if subjects.passes(stream.config["subjects"], subject):
                break
        else:
            return False
        reply = "" if stream.config["no_ack"] else reply
        try:
            if reply.endswith(".$FI"):
                raise NotModelled("fast batches")
            if reply and self._account.streams_on(reply):
                raise NotModelled("a reply into a stream")
            self._answer(reply, publish(stream, subject, message.headers, message.body))
        except ApiError as error:
            if isinstance(error, NotModelled) and not self._bus.is_heard(reply):
                raise
            self._answer(reply, {"error": error.report, "stream": stream.name, "seq": 0})
        return True

    def _get_directly(self, name: str, subject: str, reply: str, body: bytes) -> bool:
        """Any replica answers these, so they go on during an election."""
        stream = self._account.streams.get(name)
        if stream is None or not stream.config["allow_direct"]:
            return False
        try:
            replies = gets.get_directly(stream, subject, body)
        except NotModelled as error:
            replies = [(status(f"400 {error}"), b"")]
        except ApiError:
            replies = [(status("408 Malformed Request"), b"")]
        for headers, data in replies:
            self._bus.send(reply, headers, data)
        return True
