"""What JetStream needs of the Core NATS server that it lives in."""

from collections.abc import Callable
from dataclasses import dataclass

from .._nats_parser import Publish
from .formats import to_bytes


@dataclass(frozen=True, slots=True)
class Bus:
    route: Callable[[bytes, Publish], object]
    """Gives a message, whatever its own subject, to the subscribers of a subject."""
    listeners: Callable[[bytes], list[tuple[bytes, bytes | None]]]
    """The pattern and the queue group of each subscriber of a subject."""

    def send(
        self,
        to: str,
        headers: bytes = b"",
        body: bytes = b"",
        *,
        subject: str = "",
        reply: str = "",
    ) -> None:
        self.route(to_bytes(to), Publish(to_bytes(subject or to), to_bytes(reply), headers, body))

    def is_heard(self, subject: str) -> bool:
        return bool(self.listeners(to_bytes(subject)))

    def is_awaited(self, subject: str, group: str) -> bool:
        """By its very name, and in this queue group or else outside any."""
        return (to_bytes(subject), to_bytes(group) or None) in self.listeners(to_bytes(subject))
