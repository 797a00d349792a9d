"""The STOMP 1.2 and 1.1 client, for ActiveMQ Classic and RabbitMQ. Start with `connect`."""

from . import wire
from ._client import Client
from ._connect import connect
from ._heartbeat import Heartbeat
from ._message import Message
from ._parcels import SendTicket
from ._subscription import Subscription
from ._transaction import Transaction

__all__ = [
    "Client",
    "Heartbeat",
    "Message",
    "SendTicket",
    "Subscription",
    "Transaction",
    "connect",
    "wire",
]
