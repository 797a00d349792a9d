"""NATS frames for the ``moonlink.wire`` logger."""

import json
from collections.abc import Iterator

from ..._engine.link import log_frame
from .._wire.decoder import Err, Event, Info, Msg


def log_received(server: object, events: Iterator[Event]) -> Iterator[Event]:
    for event in events:
        if isinstance(event, Msg):
            words = event.subject, event.sid, event.reply, event.size, event.status
            line = " ".join(str(word) for word in words if word is not None)
            command = "HMSG" if event.header_block else "MSG"
            log_frame("from", server, f"{command} {line}", event.headers.items())
        elif isinstance(event, Info):
            log_frame("from", server, "INFO", event.fields.items())
        elif isinstance(event, Err):
            log_frame("from", server, f"-ERR {event.text}", ())
        else:
            log_frame("from", server, type(event).__name__.upper(), ())
        yield event


def log_sent(server: object, data: bytes) -> None:
    """Log whole frames, as the client's own encoder has made them."""
    position = 0
    while position < len(data):
        end = data.index(b"\r\n", position)
        line, position = data[position:end].decode(errors="backslashreplace"), end + 2
        command, *words = line.split(" ")
        if command == "CONNECT":
            log_frame("to", server, command, json.loads(line.removeprefix(command)).items())
            continue
        block = data[position : position + int(words[-2])] if command == "HPUB" else b""
        log_frame("to", server, line, Msg("", "", None, block, b"", 0).headers.items())
        if command in ("PUB", "HPUB"):
            position += int(words[-1]) + 2
