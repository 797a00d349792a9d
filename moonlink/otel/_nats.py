"""What spans say about NATS messages."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from .._common.content import Headers
from .._common.errors import MoonlinkError
from .._engine.connection import Connection
from .._engine.reports import Reports
from .._net.addresses import Address
from ..nats import Msg, ServiceRequest, StoredMsg
from ..nats._core.message import sender_of
from ..nats._core.sender import Sender
from ..nats._jetstream.message import Delivery
from ..nats._service.endpoints import exchange_of
from ._spans import Facts

_STORE = re.compile(r"\$(KV|O)\.[^.]+\.")


def outbound(
    connection: Connection[Any], owner: object, arguments: Mapping[str, object], headers: Headers
) -> Facts:
    link = connection.link
    server = link.address if link.cause is None else None
    if isinstance(owner, Msg):
        return replace(_facts(server, owner.reply, headers), temporary=True)
    subject = arguments["subject"]
    facts = _facts(server, subject if isinstance(subject, str) else None, headers)
    if isinstance(msg_id := arguments.get("msg_id"), str):
        facts.more["messaging.message.id"] = msg_id
    return facts


def inbound(message: object) -> Facts | None:
    if not isinstance(message, Msg | ServiceRequest | Delivery | StoredMsg):
        return None
    sender = _sender_of(message)
    facts = _facts(None if sender is None else sender.server, message.subject, message.headers)
    if isinstance(message, Delivery):
        with suppress(MoonlinkError):  # A stray message on its inbox has no metadata.
            facts.more["messaging.consumer.group.name"] = message.metadata.consumer
    return facts


def _facts(server: Address | None, subject: str | None, headers: Headers) -> Facts:
    store = _STORE.search(subject or "")
    return Facts(
        system="nats",
        server=server,
        destination=subject,
        temporary=subject is not None and subject.startswith("_INBOX."),
        template=None if store is None else f"{store[0]}>",
        more={"messaging.message.id": headers.get("Nats-Msg-Id")},
    )


def reports_of(message: object) -> Reports | None:
    sender = _sender_of(message)
    return None if sender is None else sender.reports


def system_of(connection: Connection[Any]) -> str:
    return "nats"


def _sender_of(message: object) -> Sender | None:
    match message:
        case Msg():
            return sender_of(message)
        case Delivery():
            return sender_of(message.raw)
        case ServiceRequest():
            return sender_of(exchange_of(message).msg)
    return None
