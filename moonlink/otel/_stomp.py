"""What spans say about STOMP messages."""

from collections.abc import Callable, Mapping

from .._common.content import Headers
from .._common.errors import Outcome
from .._engine.reports import Reports
from ..stomp import Client, Message, Publisher, Transaction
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
        return _facts(owner._origin.sender, owner.headers.get("reply-to"), owner.headers)
    if isinstance(owner, Transaction):
        facts = _facts(owner._sender, arguments["destination"], headers)
        facts.more["moonlink.in_transaction"] = True
        return facts
    assert isinstance(owner, Client | Publisher)
    return _facts(owner._connection.link.protocol.sender, arguments["destination"], headers)


def inbound(message: object) -> Facts | None:
    if not isinstance(message, Message):
        return None
    facts = _facts(message._origin.sender, message.destination, message.headers)
    facts.more["messaging.message.id"] = message.headers.get("message-id")
    return facts


def reports_of(owner: Client | Message | Publisher | Transaction) -> Reports:
    if isinstance(owner, Client):
        return owner._connection.reports
    return (owner._origin.sender if isinstance(owner, Message) else owner._sender).reports


def system_of(client: Client) -> str:
    return _system(client._connection.link.protocol.sender)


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
