"""What spans say about NATS messages."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from .._common.content import Headers
from .._common.outcome import Outcome
from .._net.addresses import Address
from ..nats import Client, JetStream, JetStreamMsg, Msg, Publisher, ServiceRequest, StoredMsg
from ._spans import Facts

SENDS: Mapping[object, Outcome | None] = {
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
        with suppress(IndexError, ValueError):  # A stray message on its inbox has no metadata.
            facts.more["messaging.consumer.group.name"] = message.metadata.consumer
    return facts


def _facts(owner: object, subject: str | None, headers: Headers) -> Facts:
    return Facts(
        system="nats",
        server=_server(owner),
        destination=subject,
        temporary=subject is not None and subject.startswith("_INBOX."),
        more={"messaging.message.id": headers.get("Nats-Msg-Id")},
    )


def _server(owner: object) -> Address | None:
    match owner:
        case Client() | Msg():
            return owner._sender.server
        case JetStream() | Publisher():
            return _server(owner._api.nc)
        case ServiceRequest() | JetStreamMsg():
            return _server(owner._msg)
        case _:
            return None
