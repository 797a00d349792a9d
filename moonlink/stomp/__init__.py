"""The STOMP 1.2 and 1.1 client, for ActiveMQ, RabbitMQ and other brokers. Start with `connect`."""

from .._common.package import adopt_exports as _adopt_exports
from . import wire
from ._core.client import Client
from ._core.connect import connect
from ._core.headers import SendOptions
from ._core.message import AckMode, Message
from ._core.parcels import SendTicket
from ._core.protocol import Heartbeat
from ._core.publisher import Publisher, PublishTicket
from ._core.subscription import Subscription
from ._core.transaction import Transaction

__all__ = [
    "AckMode",
    "Client",
    "Heartbeat",
    "Message",
    "PublishTicket",
    "Publisher",
    "SendOptions",
    "SendTicket",
    "Subscription",
    "Transaction",
    "connect",
    "wire",
]

_adopt_exports(__name__)
