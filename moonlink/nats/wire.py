"""The NATS client protocol as bytes and events, with no I/O.

`Decoder` turns what a server sends into events. The ``encode_`` functions build what a client
sends, and check every piece of the caller's text so that none of it can become a command.
"""

from .._common.package import adopt_exports as _adopt_exports
from ._wire.decoder import Decoder, Err, Event, Info, Msg, Ok, Ping, Pong
from ._wire.encoder import PING, PONG, encode_connect, encode_pub, encode_sub, encode_unsub

__all__ = [
    "PING",
    "PONG",
    "Decoder",
    "Err",
    "Event",
    "Info",
    "Msg",
    "Ok",
    "Ping",
    "Pong",
    "encode_connect",
    "encode_pub",
    "encode_sub",
    "encode_unsub",
]

_adopt_exports(__name__)
