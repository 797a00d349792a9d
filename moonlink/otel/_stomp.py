"""What spans say about STOMP messages."""

from collections.abc import Callable, Mapping

from .._common.content import Headers
from .._common.errors import Outcome
from .._engine.reports import Reports
from ..stomp import Client, Message, Publisher, Transaction
from ..stomp._core import client, publisher, transaction
from ..stomp._core.message import origin_of
from ..stomp._core.sender import Sender
from ._spans import Facts

SENDS: Mapping[Callable[..., object], Outcome | None] = {
    Client.send: None,
    Client.submit: Outcome.PENDING,
    Client.request: Outcome.CONFIRMED,
    Message.respond: None,
    Publisher.send: Outcome.PENDING,
    Transaction.send: None,
}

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


def outbound(owner: object, arguments: Mapping[str, object], headers: Headers) -> Facts:
    if isinstance(owner, Message):
        return _facts(_sender_of(owner), owner.headers.get("reply-to"), owner.headers)
    if isinstance(owner, Transaction):
        facts = _facts(_sender_of(owner), arguments["destination"], headers)
        facts.more["moonlink.in_transaction"] = True
        return facts
    assert isinstance(owner, Client | Publisher)
    return _facts(_sender_of(owner), arguments["destination"], headers)


def inbound(message: object) -> Facts | None:
    if not isinstance(message, Message):
        return None
    facts = _facts(_sender_of(message), message.destination, message.headers)
    facts.more["messaging.message.id"] = message.headers.get("message-id")
    return facts


def reports_of(owner: Client | Message | Publisher | Transaction) -> Reports:
    if isinstance(owner, Client):
        return client.connection_of(owner).reports
    return _sender_of(owner).reports


def system_of(owner: Client) -> str:
    return _system(_sender_of(owner))


def _sender_of(owner: Client | Message | Publisher | Transaction) -> Sender:
    if isinstance(owner, Message):
        return origin_of(owner).sender
    if isinstance(owner, Transaction):
        return transaction.sender_of(owner)
    if isinstance(owner, Publisher):
        return publisher.connection_of(owner).link.protocol.sender
    return client.connection_of(owner).link.protocol.sender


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
