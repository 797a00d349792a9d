"""The NATS client: Core NATS, and JetStream, key-value, objects and services above it."""

from . import wire
from ._client import Client
from ._connect import connect
from ._message import Msg
from ._requests import ReplyTicket
from ._server_info import ServerInfo
from ._subscription import Subscription

__all__ = [
    "Client",
    "Msg",
    "ReplyTicket",
    "ServerInfo",
    "Subscription",
    "connect",
    "wire",
]
