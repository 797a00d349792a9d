"""A STOMP message on the client's own sender, whose outbox records in place of sending."""

from itertools import count
from typing import Literal

from moonlink._common.content import Headers, HeadersLike, Payload, header_pairs
from moonlink._common.options import require_choice
from moonlink._engine.lifecycle import Lifecycle
from moonlink._engine.parcel import Parcel
from moonlink._engine.reports import Reports
from moonlink._engine.tasks import Pacer
from moonlink.stomp import Message, wire
from moonlink.stomp._core.dialects import Dialect, DialectChoice
from moonlink.stomp._core.message import AckMode, Origin
from moonlink.stomp._core.parcels import Receipts
from moonlink.stomp._core.sender import Sender, require_destination
from moonlink.testing._answers import Answer, DeadEnd

_FRAMING = ("destination", "content-length", "receipt")


class _Recorder(DeadEnd):
    def __init__(self) -> None:
        super().__init__()
        self.answers: list[Answer] = []

    def put(self, parcel: Parcel, *, charge: bool = True) -> None:
        for frame in wire.Decoder().feed(b"".join(parcel.parts)):
            match frame.command:
                case "SEND":
                    own = Headers(pair for pair in frame.headers.items() if pair[0] not in _FRAMING)
                    self.answers.append(Answer("respond", frame.body, headers=own))
                case "ACK":
                    self.answers.append(Answer("ack"))
                case "NACK":
                    requeue = {"true": True, "false": False}.get(frame.headers.get("requeue", ""))
                    self.answers.append(Answer("nack", requeue=requeue))
        super().put(parcel)


def _sender(outbox: DeadEnd, dialect: Dialect) -> Sender:
    numbers = count(1)
    return Sender(
        None,  # type: ignore[arg-type]  # No address, which is what a lost link reports too.
        outbox,
        Receipts(outbox, Reports()),
        wire.Session(version="1.2", server="", send_interval=0, receive_interval=0),
        dialect,
        Lifecycle(0),
        Pacer(outbox.thread_guard),
        lambda *_: str(next(numbers)),
        None,  # type: ignore[arg-type]  # Only a worker opens a side connection.
    )


def stomp_message(
    destination: str,
    body: Payload = b"",
    *,
    headers: HeadersLike | None = None,
    reply_to: str | None = "/temp-queue/test",
    ack: AckMode = "client-individual",
    dialect: Literal["activemq", "rabbitmq", "artemis"] | None = None,
) -> tuple[Message, list[Answer]]:
    """Return a message with no connection, and the list that its answers are added to.

    ``headers`` may hold the broker's own too, such as ``redelivered``. ``ack`` is the mode of its
    subscription, and ``dialect`` its broker. With no dialect, ``nack(requeue=True)`` is refused,
    since not every broker can do that.
    """
    require_destination(destination)
    require_choice("ack", ack, "auto", "client", "client-individual")
    choice = DialectChoice(dialect, receipts=True, scheduler=True)
    given = header_pairs(headers)
    usual = {
        "destination": destination,
        "subscription": "1",
        "message-id": "1",
        "ack": None if ack == "auto" else "1",
        "reply-to": reply_to,
    }
    added = [(name, value) for name, value in usual.items() if value and name not in dict(given)]
    [frame] = wire.Decoder().feed(wire.encode("MESSAGE", [*added, *given], body))
    recorder = _Recorder()
    sender = _sender(recorder, choice.given(""))
    return Message(frame, Origin(sender, ack)), recorder.answers
