"""What JetStream needs of the Core NATS server that it lives in."""

from collections.abc import Callable
from dataclasses import dataclass

from .._nats_parser import Publish
from .formats import to_bytes


@dataclass(frozen=True, slots=True)
class Bus:
    route: Callable[[bytes, Publish], object]
    """Gives a message, whatever its own subject, to the subscribers of a subject."""
    listeners: Callable[[bytes], list[bytes | None]]
    """The queue group of each subscriber of a subject."""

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

    def is_heard(self, subject: str, group: str | None = None) -> bool:
        """By anybody, or else in this queue group, where an empty name means outside any."""
        groups = self.listeners(to_bytes(subject))
        return bool(groups) if group is None else (to_bytes(group) or None) in groups
