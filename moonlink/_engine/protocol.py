"""What the engine asks of NATS and of STOMP."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import trio

from .._common.errors import Disconnected, MoonlinkError
from .mailbox import Mailbox
from .parcel import Parcel, wait_until_settled
from .reports import Losses

_LAST_CALL = 1.0
"""How long a link that is being left on purpose waits for replies."""


class LinkProtocol(ABC):
    """What the bytes of one link mean. The handshake makes one, and the link calls it.

    It has the link's outbox and timers, and not the link. To end that, it raises `Disconnected`
    from `receive` or from a timer.
    """

    def __init__(self, requests: Mapping[str, Parcel]) -> None:
        self.requests = requests
        """The parcels that wait for a reply."""
        self.retiring = trio.Event()
        """Set when the broker asks its clients to go elsewhere."""
        self.server_id = ""
        """What tells this broker from others at the same address, where the protocol has that."""

    @abstractmethod
    def begin(self) -> None:
        """Start timers and restore subscriptions, before any caller can use the link."""

    @abstractmethod
    def receive(self, data: bytes) -> Iterator[Mailbox[Any]]:
        """Act on input, yielding each full mailbox that is worth waiting for.

        The first call brings no data, and is for what the handshake left over.
        """

    @abstractmethod
    def before_write(self, parcels: list[Parcel]) -> bytes:
        """Note the parcels about to be offered, and return any bytes to send after them."""

    @abstractmethod
    def log_sent(self, data: bytes) -> None:
        """Show the frames of one write to the ``moonlink.wire`` logger, which is on."""

    def after_write(self) -> None:  # noqa: B027
        """The stream has taken them."""

    @abstractmethod
    def explain(self, cause: Disconnected, *, at_end_of_input: bool) -> Disconnected:
        """Add what the broker has said to the reason for which the stream ended or broke."""

    def explain_silence(self) -> str:
        """Return what to add to the news that the broker has not answered in time."""
        return ""

    @abstractmethod
    def on_closed(self, cause: MoonlinkError, losses: Losses) -> None:
        """Detach the subscriptions, and add to ``losses`` what no parcel accounts for."""

    @abstractmethod
    async def round_trip(self) -> None:
        """Return once the broker has read all that was admitted before the call."""

    async def wait_until_retiring(self) -> None:
        """The supervisor waits here, so a protocol may use its task meanwhile.

        The call may be cancelled and made again while the link is up.
        """
        await self.retiring.wait()

    async def hand_over(self, successor: Self) -> None:  # noqa: B027
        """Move what can move without a gap, while both links run. `begin` restores the rest."""

    async def goodbye(self) -> None:  # noqa: B027
        """Take leave after the last round trip, where the protocol has a way to."""

    async def wait_for_replies(self) -> None:
        """Give the requests in flight a last chance to be answered."""
        with trio.move_on_after(_LAST_CALL):
            await wait_until_settled(list(self.requests.values()))


ProtocolT = TypeVar("ProtocolT", bound=LinkProtocol)


class BaseSession(ABC):
    """A client's subscriptions, which alone are carried from one link to the next."""

    @abstractmethod
    def count_subscriptions(self) -> int: ...

    @abstractmethod
    def end_all(self, error: MoonlinkError | None) -> None:
        """There will be no more links. End them with the error, or cleanly."""
