"""What spans say about NATS messages."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace

from .._common.content import Headers
from .._common.errors import MoonlinkError, Outcome
from .._engine.reports import Reports
from ..nats import Batch, Client, JetStream, JetStreamMsg, Msg, Publisher, ServiceRequest, StoredMsg
from ..nats._core.client import internals_of
from ..nats._core.message import sender_of
from ..nats._core.sender import Sender
from ..nats._jetstream.api import api_of
from ..nats._jetstream.context import Streams
from ..nats._jetstream.message import Delivery
from ..nats._service.endpoints import exchange_of
from ._spans import Facts

_STORE = re.compile(r"\$(KV|O)\.[^.]+\.")

SENDS: Mapping[Callable[..., object], Outcome | None] = {
    Client.publish: Outcome.PENDING,
    Client.publish_nowait: Outcome.PENDING,
    Client.publish_many: Outcome.PENDING,
    Client.request: Outcome.CONFIRMED,
    Client.submit_request: Outcome.PENDING,
    Client.request_many: Outcome.PENDING,
    Msg.respond: Outcome.PENDING,
    ServiceRequest.respond: Outcome.PENDING,
    ServiceRequest.respond_error: Outcome.PENDING,
    JetStream.publish: Outcome.CONFIRMED,
    JetStream.increment: Outcome.CONFIRMED,
    Batch.publish: Outcome.PENDING,
    Publisher.publish: Outcome.PENDING,
}


def outbound(owner: object, arguments: Mapping[str, object], headers: Headers) -> Facts:
    if isinstance(owner, Msg | ServiceRequest):
        return replace(_facts(owner, owner.reply, headers), temporary=True)
    subject = arguments["subject"]
    facts = _facts(owner, subject if isinstance(subject, str) else None, headers)
    if isinstance(msg_id := arguments.get("msg_id"), str):
        facts.more["messaging.message.id"] = msg_id
    return facts


def inbound(message: object) -> Facts | None:
    if not isinstance(message, Msg | ServiceRequest | JetStreamMsg | StoredMsg):
        return None
    facts = _facts(message, message.subject, message.headers)
    if isinstance(message, JetStreamMsg):
        with suppress(MoonlinkError):  # A stray message on its inbox has no metadata.
            facts.more["messaging.consumer.group.name"] = message.metadata.consumer
    return facts


def _facts(owner: object, subject: str | None, headers: Headers) -> Facts:
    sender, store = _sender_of(owner), _STORE.search(subject or "")
    return Facts(
        system="nats",
        server=None if sender is None else sender.server,
        destination=subject,
        temporary=subject is not None and subject.startswith("_INBOX."),
        template=None if store is None else f"{store[0]}>",
        more={"messaging.message.id": headers.get("Nats-Msg-Id")},
    )


def reports_of(owner: object) -> Reports | None:
    sender = _sender_of(owner)
    return None if sender is None else sender.reports


def system_of(client: Client) -> str:
    return "nats"


def _sender_of(owner: object) -> Sender | None:
    match owner:
        case Client():
            return internals_of(owner).sender
        case Streams() | Publisher() | Batch():
            return api_of(owner).sender
        case Msg():
            return sender_of(owner)
        case Delivery():
            return sender_of(owner.raw)
        case ServiceRequest():
            return sender_of(exchange_of(owner).msg)
    return None
