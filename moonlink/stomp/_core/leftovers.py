"""Telling of messages that a broker keeps from everybody after their subscription has ended.

RabbitMQ frees them only when the connection closes. A NACK before the UNSUBSCRIBE brings them
straight back, and one after it is refused. Most clients close soon afterwards, and hear nothing.
"""

import logging
from collections import Counter
from functools import partial

from ..._engine.timers import Timers
from .sender import Sender

_PATIENCE = 5.0
_LASTING_QUEUES = ("/queue/", "/amq/queue/")


class Leftovers:
    def __init__(self, sender: Sender, timers: Timers) -> None:
        self._sender = sender
        self._timers = timers
        self._counts: Counter[bytes] = Counter()  # By subscription id.

    def note_ended(self, id: bytes, destination: str, unsettled: int) -> None:
        if self._sender.dialect.holds_after_unsubscribe and destination.startswith(_LASTING_QUEUES):
            if id not in self._counts:
                self._timers.after(_PATIENCE, partial(self._tell, id, destination))
            self._counts[id] += unsettled

    def note_late(self, id: bytes) -> None:
        if id in self._counts:
            self._counts[id] += 1

    def _tell(self, id: bytes, destination: str) -> None:
        if count := self._counts.pop(id):
            self._sender.reports.log(
                "unsubscribe",
                logging.WARNING,
                f"{self._sender.dialect.title} gives {count} unsettled message(s) of "
                f"{destination!r} to nobody until this client closes, as their subscription has "
                "ended: give one that ends early a client of its own",
            )
