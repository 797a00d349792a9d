"""STOMP frames for the ``moonlink.wire`` logger."""

import sys
from collections.abc import Iterator
from typing import Literal

from ..._engine.link import HIDDEN, log_frame
from .._wire.decoder import Decoder, Frame, Version

# Any other header of a CONNECT may be a gateway's token. An ERROR's text may quote the login.
_SHOWN_IN_CONNECT = ("accept-version", "host", "heart-beat", "client-id")


def log_received(server: object, frames: Iterator[Frame]) -> Iterator[Frame]:
    for frame in frames:
        _log("from", server, frame)
        yield frame


def log_sent(server: object, data: bytes, version: Version = "1.2") -> None:
    decoder = Decoder(
        version=version,
        max_inbound_bytes=sys.maxsize,
        max_inbound_line_bytes=sys.maxsize,
        max_inbound_headers=sys.maxsize,
    )
    for frame in decoder.feed(data):
        _log("to", server, frame)


def _log(direction: Literal["to", "from"], server: object, frame: Frame) -> None:
    def is_hidden(name: str) -> bool:
        if frame.command == "CONNECT":
            return name not in _SHOWN_IN_CONNECT
        return frame.command == "ERROR" and name == "message"

    headers = [(n, HIDDEN if is_hidden(n) else value) for n, value in frame.headers.items()]
    log_frame(direction, server, frame.command, headers)
