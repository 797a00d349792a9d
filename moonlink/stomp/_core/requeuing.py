"""Giving back the messages that RabbitMQ would hold after their subscription has ended.

It frees them by itself only when the connection closes. A NACK before the UNSUBSCRIBE brings them
straight back, and one after it is refused. So the NACKs go into transactions, which are committed
after the UNSUBSCRIBE.

That leaves the messages which are on their way, and which it does not even show once their
subscription has gone. So where the dialect has an empty queue, the subscription's id is first moved
there, and they all arrive. A connection can have only one subscription to that queue at a time.
"""

import logging
from collections import Counter, OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from ..._engine.tasks import WaitList
from ..._engine.timers import Timers
from .._wire.decoder import Frame
from .message import AckState
from .parcels import Marker
from .sender import Sender

MAX_RETURNS = 10
"""A quorum queue drops a message that has come back twenty times, so after ten it stays held."""

_WARNING_DELAY = 5.0  # Most clients close sooner, and need not hear of it.


@dataclass(slots=True)
class _Ending:
    destination: str
    owed: dict[AckState, Frame]
    """The subscription's own record, as a COMMIT that is on its way may still settle some."""
    is_queue: bool
    """Whether it is known not to be a stream, so that an offset is only a sender's header."""
    returns_all: bool
    """Whether their order matters more than their counts, which the subscriber watches itself."""
    late: list[Frame] = field(default_factory=list)


class Requeuer:
    """The subscriptions that are ending on one link, which take turns."""

    def __init__(self, sender: Sender, timers: Timers, is_read: Callable[[str], bool]) -> None:
        self._sender = sender
        self._timers = timers
        self._is_read = is_read
        self._ending: OrderedDict[str, _Ending] = OrderedDict()  # By their ids.
        self._emptied = WaitList()
        self._destinations: dict[str, str] = {}  # By id, of those that have lately ended.
        self._held: Counter[str] = Counter()

    @property
    def is_busy(self) -> bool:
        return bool(self._ending)

    @property
    def empty_queue(self) -> str | None:
        """The dialect's, unless the user has subscribed to it."""
        queue = self._sender.dialect.empty_queue
        return None if queue is None or self._is_read(queue) else queue

    def unsubscribe(
        self,
        id: str,
        destination: str,
        owed: dict[AckState, Frame],
        *,
        is_queue: bool,
        returns_all: bool,
    ) -> None:
        self._ending[id] = _Ending(destination, owed, is_queue, returns_all)
        if len(self._ending) == 1:
            self._begin(id)

    def note_late(self, id: str, message: Frame) -> None:
        # A stream holds nothing, and RabbitMQ 3 hangs up on a NACK of its message.
        ending = self._ending.get(id)
        if "x-stream-offset" in message.headers and not (ending and ending.is_queue):
            return
        if ending:
            ending.late.append(message)
        elif id in self._destinations:
            self._held[id] += 1

    async def wait_until_returned(self) -> None:
        """Wait until all the frames are queued. The ids and the empty queue are then free."""
        if self._ending and not self._sender.outbox.accepting:
            # The client is closing, which frees all that is held.
            self._put(self._sender.encode("UNSUBSCRIBE", {"id": next(iter(self._ending))}))
            self.clear()
        while self._ending:
            await self._emptied.wait()

    def clear(self) -> None:
        self._ending.clear()
        self._emptied.wake_all()

    def _begin(self, id: str) -> None:
        sender = self._sender
        if (queue := self.empty_queue) is None:
            self._await_arrivals(id)
            return
        frame, receipt = sender.confirmed("SUBSCRIBE", (("id", id), ("destination", queue)))
        moving = Marker(sender.encode("UNSUBSCRIBE", {"id": id}) + frame, receipt)
        self._exchange(moving, partial(self._await_arrivals, id))

    def _await_arrivals(self, id: str) -> None:
        self._exchange(self._sender.new_marker(), partial(self._give_back, id))

    def _exchange(self, marker: Marker, then: Callable[[], None]) -> None:
        def go_on(_: Marker) -> None:
            if self._ending and self._sender.outbox.cause is None:
                then()

        marker.on_settled(go_on)
        self._sender.outbox.put(marker, charge=False)

    def _give_back(self, id: str) -> None:
        sender = self._sender
        ending = self._ending.pop(id)
        unsettled = [*ending.owed.values(), *ending.late]
        ending.owed.clear()
        size = sender.dialect.most_transaction_frames
        is_harmless = ending.returns_all or not sender.dialect.counts_nacks
        returned = [each for each in unsettled if is_harmless or _may_return(each)]
        del returned[size * sender.count_free_transactions() :]
        frames, commits = [], []
        for start in range(0, len(returned), size):
            transaction = {"transaction": sender.new_id("return")}
            frames.append(sender.encode("BEGIN", transaction))
            for each in returned[start : start + size]:
                frames.append(sender.encode("NACK", _requeuing(id, each) | transaction))
            commits.append(sender.encode("COMMIT", transaction))
        self._put(b"".join((*frames, sender.encode("UNSUBSCRIBE", {"id": id}), *commits)))
        if id not in self._destinations:
            self._timers.after(_WARNING_DELAY, partial(self._warn_if_held, id))
        self._destinations[id] = ending.destination
        self._held[id] += len(unsettled) - len(returned)
        if self._ending:
            self._begin(next(iter(self._ending)))
        else:
            self._emptied.wake_all()

    def _put(self, frames: bytes) -> None:
        self._sender.outbox.put(Marker(frames, None), charge=False)

    def _warn_if_held(self, id: str) -> None:
        destination = self._destinations.pop(id)
        if count := self._held.pop(id):
            self._sender.reports.log(
                "unsubscribe",
                logging.WARNING,
                f"{self._sender.dialect.title} gives {count} unsettled message(s) of "
                f"{destination!r} to nobody until this client closes: they arrived after their "
                f"subscription had ended, have come back {MAX_RETURNS} times, or were more than "
                "its transactions can hold",
            )


def _requeuing(id: str, message: Frame) -> dict[str, str]:
    """Name it for STOMP 1.2 and 1.1. One that came after the move has no ``ack`` header."""
    name = message.headers.get("message-id", "")
    return {"id": name, "message-id": name, "subscription": id, "requeue": "true"}


def _may_return(message: Frame) -> bool:
    count = message.headers.get("x-delivery-count", "")
    is_counted = message.headers.get("redelivered") == "true" and count.isdecimal()
    return not (is_counted and int(count[:9]) >= MAX_RETURNS)
