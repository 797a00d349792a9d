"""Asking RabbitMQ about a queue that somebody else has declared.

STOMP has no frame for that. But a SUBSCRIBE with an offset takes no message, and its answer tells a
stream from another queue, and both from none. A refusal ends the connection, so each question has a
connection of its own.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Literal, TypeAlias

import trio

from ..._common.errors import BrokerError, MoonlinkError
from ..._common.outcome import Outcome
from .._wire.encoder import encode
from .._wire.frame import Frame, Version

Kind: TypeAlias = Literal["stream", "queue", "missing", "unknown"]

_SECONDS = 5.0
_NAMES_KEPT = 4096
_KIND_BY_ERROR: dict[str, Kind] = {"precondition_failed": "queue", "not_found": "missing"}


def encode_probe(destination: str, version: Version) -> bytes:
    headers = {"id": "0", "destination": destination, "ack": "client-individual", "receipt": "0"}
    headers |= {"prefetch-count": "1", "x-stream-offset": "next"}
    return encode("SUBSCRIBE", headers, version=version) + encode("DISCONNECT")


def kind_of(answer: Frame) -> Kind:
    if answer.command != "ERROR":
        return "stream"
    return _KIND_BY_ERROR.get(answer.headers.get("message", ""), "unknown")


class KnownQueues:
    """The queues that one link has asked about, as RabbitMQ confirms a SEND to a missing one."""

    def __init__(self, probe: Callable[[str], Awaitable[Kind]]) -> None:
        self._probe = probe
        self._names: set[str] = set()

    def is_unchecked(self, destination: str) -> bool:
        return (
            destination.startswith("/amq/queue/")
            and not destination.startswith("/amq/queue/amq.rabbitmq.reply-to")  # It is no queue.
            and destination not in self._names
        )

    async def require(self, destination: str) -> None:
        """Raise if the broker says that there is no such queue. One that will not say passes."""
        if not self.is_unchecked(destination):
            return
        kind: Kind = "unknown"
        with trio.move_on_after(_SECONDS), suppress(MoonlinkError, trio.BrokenResourceError):
            kind = await self._probe(destination)
        if kind == "missing":
            raise BrokerError(
                f"there is no queue {destination}, and RabbitMQ would drop the message",
                outcome=Outcome.NOT_SENT,
            )
        if len(self._names) >= _NAMES_KEPT:
            self._names.clear()
        self._names.add(destination)
