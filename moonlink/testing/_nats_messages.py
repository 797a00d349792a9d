"""The three kinds of NATS message, on a sender that records in place of sending."""

import json
import time
from collections.abc import Callable

from moonlink._common.content import Headers, HeadersLike, Payload, snapshot
from moonlink._common.options import require_count, require_flag, require_seconds
from moonlink._engine.parcel import Parcel, Ticket
from moonlink._engine.reports import Reports
from moonlink._engine.tasks import Pacer
from moonlink.nats import JetStreamMsg, Msg, ServiceError, ServiceRequest
from moonlink.nats._core.message import new_message
from moonlink.nats._core.sender import NO_BATCH, Sender, require_payload_fits
from moonlink.nats._jetstream.message import Delivery
from moonlink.nats._wire.encoder import encode_subject, header_block, publish_head
from moonlink.testing._answers import Answer, DeadEnd

_INBOX = "_INBOX.test"


class _Recorder(Sender):
    def __init__(self, read: Callable[[Msg], Answer], utf8_headers: bool) -> None:
        require_flag("utf8_headers", utf8_headers)
        self.answers: list[Answer] = []
        self._read = read
        self.outbox = DeadEnd()
        self.utf8_headers = utf8_headers
        self.pacer = Pacer(self.outbox.thread_guard)
        self.reports = Reports()
        self.batch = self.untracked_batch = NO_BATCH

    @property
    def server(self) -> None:
        return None

    async def send(self, head: bytes, block: bytes, body: bytes, tracked: bool = True) -> Ticket:
        require_payload_fits(self.outbox, size := len(block) + len(body))
        self.answers.append(self._read(Msg("", "", None, block, body, size)))
        self.outbox.put(parcel := Parcel((), size))
        return Ticket(parcel)

    def deliver(
        self, subject: str, data: Payload, headers: HeadersLike | None, reply: str | None
    ) -> Msg:
        publish_head(subject, reply)  # What no client could publish is refused.
        block, body = header_block(headers, utf8=True), snapshot(data)
        return new_message(self, subject, reply, block, body, sid="1")


class _RecordedAcks:
    def __init__(self, recorder: _Recorder) -> None:
        self.sender: Sender = recorder

    async def confirm_ack(self, ack_subject: str, timeout: float) -> None:
        require_seconds("timeout", timeout)
        await self.sender.pacer.rest()
        await self.sender.send(b"", b"", b"+ACK")


def _read_reply(sent: Msg) -> Answer:
    try:
        sent.raise_for_error()
    except ServiceError as error:
        own = [pair for pair in sent.headers.items() if not pair[0].startswith("Nats-Service-Err")]
        return Answer(
            "respond_error",
            sent.data,
            headers=Headers(own),
            code=error.code,
            reason=error.description,
        )
    return Answer("respond", sent.data, headers=sent.headers)


def _read_acknowledgement(sent: Msg) -> Answer:
    word, _, rest = sent.data.decode().partition(" ")
    if word == "-NAK":
        return Answer("nak", delay=json.loads(rest)["delay"] / 1e9 if rest else None)
    if word == "+TERM":
        return Answer("term", reason=rest or None)
    return Answer("ack" if word == "+ACK" else "in_progress")


def nats_message(
    subject: str,
    data: Payload = b"",
    *,
    headers: HeadersLike | None = None,
    reply: str | None = _INBOX,
    utf8_headers: bool = False,
) -> tuple[Msg, list[Answer]]:
    """Return a message with no connection, and the list that its answers are added to.

    With ``reply=None`` it was merely published. ``utf8_headers`` is the option of `nats.connect`.
    An answer may take 1 MiB, as on a server with default settings.
    """
    recorder = _Recorder(_read_reply, utf8_headers)
    return recorder.deliver(subject, data, headers, reply), recorder.answers


def service_request(
    subject: str,
    data: Payload = b"",
    *,
    headers: HeadersLike | None = None,
    reply: str | None = _INBOX,
    utf8_headers: bool = False,
) -> tuple[ServiceRequest, list[Answer]]:
    """Like `nats_message`, for an endpoint's handler.

    No service stands round the handler, so what it raises reaches the test, and is not answered.
    """
    message, answers = nats_message(
        subject, data, headers=headers, reply=reply, utf8_headers=utf8_headers
    )
    return ServiceRequest(message), answers


def jetstream_message(
    subject: str,
    data: Payload = b"",
    *,
    headers: HeadersLike | None = None,
    stream: str = "STREAM",
    consumer: str = "consumer",
    stream_seq: int = 1,
    num_delivered: int = 1,
    num_pending: int = 0,
) -> tuple[JetStreamMsg, list[Answer]]:
    """Like `nats_message`, for a consumer's handler. The last five options are its ``metadata``."""
    for role, name in (("stream", stream), ("consumer", consumer)):
        if b"." in encode_subject(name, role=f"{role} name"):
            raise ValueError(f"the {role} name {name!r} holds a dot")
    require_count("stream_seq", stream_seq)
    require_count("num_delivered", num_delivered)
    require_count("num_pending", num_pending, minimum=0)
    numbers = f"{num_delivered}.{stream_seq}.{num_delivered}.{time.time_ns()}.{num_pending}"
    reply = f"$JS.ACK.{stream}.{consumer}.{numbers}"
    recorder = _Recorder(_read_acknowledgement, utf8_headers=False)
    message = recorder.deliver(subject, data, headers, reply)
    return Delivery(_RecordedAcks(recorder), message, reply, 0), recorder.answers
