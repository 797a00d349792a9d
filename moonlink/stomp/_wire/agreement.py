"""What a handshake agrees, and the frames whose form depends on it."""

import re
from dataclasses import dataclass
from typing import Literal, Self

from ..._common.content import HeadersLike, header_pairs
from ..._common.errors import ProtocolError
from ..._common.options import require_choice
from .encoder import escaped_lines
from .frame import SUBSCRIPTION, Frame, Version

_NAMES_OF_A_MESSAGE = {
    "1.2": [(b"id", re.compile(rb"\nack:([^\r\n]*)"))],
    "1.1": [
        (b"message-id", re.compile(rb"\nmessage-id:([^\r\n]*)")),
        (b"subscription", SUBSCRIPTION),
    ],
}


@dataclass(frozen=True, kw_only=True, slots=True)
class Session:
    """What a client and a broker agreed in their handshake."""

    version: Version
    """The version of STOMP that both speak."""
    server: str
    """The broker's name for itself, such as ``"ActiveMQ/5.17.2"``. It may be empty."""
    send_interval: float
    """The longest that the client may stay silent, in seconds. Zero is no limit."""
    receive_interval: float
    """The same for the broker."""
    dialect: str = "unknown"
    """What a client takes the broker for: ``"activemq"``, ``"rabbitmq"``, ``"artemis"``,
    ``"unknown"``, or ``"peer"`` for a plain `moonlink.testing.stomp_peer`.
    """

    @classmethod
    def agree(cls, connected: Frame, *, send: float, receive: float) -> Self:
        """Read the broker's answer to a CONNECT that offered these heart-beat intervals.

        Raises:
            ProtocolError: It is no CONNECTED frame of STOMP 1.1 or 1.2.
        """
        if connected.command != "CONNECTED":
            raise ProtocolError(f"expected CONNECTED, not {connected.command}")
        version = connected.headers.get("version", "1.0")
        if version not in ("1.1", "1.2"):
            raise ProtocolError(f"the broker speaks STOMP {version[:20]}, not 1.2 or 1.1")
        heartbeat = connected.headers.get("heart-beat", "0,0")
        answer = re.fullmatch(r" *([0-9]{1,12}) *, *([0-9]{1,12}) *", heartbeat)
        if answer is None:
            raise ProtocolError(f"heart-beat is not two numbers: {heartbeat[:40]!r}")
        can_send, wants = int(answer[1]) / 1000, int(answer[2]) / 1000
        return cls(
            version="1.1" if version == "1.1" else "1.2",
            server=connected.headers.get("server", ""),
            send_interval=max(send, wants) if send and wants else 0.0,
            receive_interval=max(receive, can_send) if receive and can_send else 0.0,
        )

    def encode_settlement(
        self, command: Literal["ACK", "NACK"], message: Frame, headers: HeadersLike = ()
    ) -> bytes:
        """Return the ACK or NACK for a MESSAGE, which it names in the broker's own bytes.

        Raises:
            ValueError: The message has no name to settle it by, or `encode` would refuse a header.
        """
        require_choice("command", command, "ACK", "NACK")
        lines = b""
        for name, source in _NAMES_OF_A_MESSAGE[self.version]:
            if (value := source.search(message._block)) is None:
                raise ValueError(f"the message lacks the headers that name it in {command}")
            lines += b"%b:%b\n" % (name, value[1])
        if headers:
            lines += escaped_lines(header_pairs(headers), self.version)
        return b"%b\n%b\n\0" % (command.encode(), lines)
