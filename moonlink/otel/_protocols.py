"""Finding the protocol of an object, without importing one that the program does not use."""

from collections.abc import Mapping
from typing import Protocol

from .._common.content import Headers
from .._common.outcome import Outcome
from ._spans import Facts


class Describer(Protocol):
    @property
    def SENDS(self) -> Mapping[object, Outcome | None]:
        """The methods that send, and what their return proves. With `None`, the ticket says.

        A ticket that is still open is never read here: that would count as the user's reading.
        """

    def outbound(self, owner: object, arguments: Mapping[str, object], headers: Headers) -> Facts:
        """Describe a call of one of those methods."""

    def inbound(self, message: object) -> Facts | None:
        """Describe a received message, or return `None` if it is not one."""


def describer_of(thing: object) -> Describer | None:
    match type(thing).__module__.split("."):
        case ["moonlink", "nats", *_]:
            from . import _nats

            return _nats
        case ["moonlink", "stomp", *_]:
            from . import _stomp

            return _stomp
    return None
