"""Keeping one poison message from taking the rest of a quorum queue's prefetch with it.

Each time a consumer dies, the queue counts a delivery for all that it had prefetched, and at its
limit drops them. They come back in order, with the culprit ahead of those that were never read. So
once they have come back several times, the first few are handed out last.
"""

import logging
import re

from ..._engine.timers import Timers
from .message import Message
from .routes import Route

SUSPECT_AFTER = 5
"""How many earlier deliveries it takes. Up to then the queue's order is kept."""

_HOLD = 0.25  # Long enough for the rest of a prefetch to arrive.
_DELIVERY_COUNT = re.compile(rb"\nx-delivery-count:([0-9]{1,9})\r?\n")


class Suspects:
    """The first messages of one subscription on one link."""

    def __init__(self, route: Route, timers: Timers) -> None:
        self._route = route
        self._timers = timers
        self._held: list[Message] = []
        self._is_over = False

    def hold(self, message: Message) -> bool:
        """Take a message to hand it out later, or return false: then there will be no more."""
        found = _DELIVERY_COUNT.search(message._frame._block)
        # One more each time, so that a second culprit is passed too.
        if self._is_over or found is None or int(found[1]) - SUSPECT_AFTER < len(self._held):
            return False
        if message.headers.get("redelivered") != "true":  # The count is a sender's copy.
            return False
        if not self._held:
            self._timers.after(_HOLD, self._release)
            self._route.sender.reports.log(
                "Suspects",
                logging.WARNING,
                f"a message from {self._route.mailbox.subject!r} has come back {int(found[1])} "
                "times, and is handed out after those that were prefetched with it",
            )
        self._held.append(message)
        return True

    def _release(self) -> None:
        self._is_over = True
        while self._held and self._route.is_open:
            self._route.hand_on(self._held.pop())
