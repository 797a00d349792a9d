"""What spans say about STOMP messages."""

from collections.abc import Mapping
from typing import Any

from .._common.content import Headers
from .._engine.connection import Connection
from .._engine.reports import Reports
from ..stomp import Message, Transaction
from ..stomp._core.message import origin_of
from ..stomp._core.sender import Sender
from ._spans import Facts

# The conventions have no word for STOMP, and require these where they apply.
_WELL_KNOWN_SYSTEMS = {"activemq": "activemq", "artemis": "activemq", "rabbitmq": "rabbitmq"}
# After the first two come the names that brokers and requests make of a temporary queue.
_TEMPORARY = (
    "/temp-queue/",
    "/temp-topic/",
    "/remote-temp-queue/",
    "/reply-queue/",
    "/queue/amq.gen-",
    "/queue/moonlink-reply-",
    "moonlink-reply-",
)


def outbound(
    connection: Connection[Any], owner: object, arguments: Mapping[str, object], headers: Headers
) -> Facts:
    if isinstance(owner, Message):
        return _facts(origin_of(owner).sender, owner.headers.get("reply-to"), owner.headers)
    facts = _facts(connection.link.protocol.sender, arguments["destination"], headers)
    if isinstance(owner, Transaction):
        facts.more["moonlink.in_transaction"] = True
    return facts


def inbound(message: object) -> Facts | None:
    if not isinstance(message, Message):
        return None
    facts = _facts(origin_of(message).sender, message.destination, message.headers)
    facts.more["messaging.message.id"] = message.headers.get("message-id")
    return facts


def reports_of(message: Message) -> Reports:
    return origin_of(message).sender.reports


def system_of(connection: Connection[Any]) -> str:
    return _system(connection.link.protocol.sender)


def _system(sender: Sender) -> str:
    return _WELL_KNOWN_SYSTEMS.get(sender.dialect.name, "stomp")


def _facts(sender: Sender, destination: object, headers: Headers) -> Facts:
    name = destination if isinstance(destination, str) else None
    return Facts(
        system=_system(sender),
        server=sender.server,
        destination=name,
        temporary=name is not None and name.startswith(_TEMPORARY),
        more={"messaging.message.conversation_id": headers.get("correlation-id")},
    )
