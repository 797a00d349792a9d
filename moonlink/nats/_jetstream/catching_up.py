"""Has an ordered reader seen everything? Backlogs, watchers and object reads all ask here.

The server's count of pending messages is not enough. The consumer may live on a node that has
not caught up with the stream's leader, and no message says "none left" if the last ones were
removed before their turn. So the word counts only from the leader's node, or from a consumer that
has got as far as the *horizon*: the leader's last sequence when reading began.
"""

import trio

from .info import ConsumerInfo, StreamInfo


class CatchUp:
    def __init__(self) -> None:
        self.end: int | None = None
        """How many messages make up everything, once that is known."""
        self.accepted = 0
        self.horizon: int | None = None
        self.waiters: set[trio.CancelScope] = set()
        self.is_authoritative = True
        """Whether the consumer's node is the one that leads the stream, as far as can be told."""
        self._leader: str | None = None
        self._expected: int | None = None
        self._is_extended = False

    def note_stream(self, info: StreamInfo) -> None:
        self._leader = None if info.cluster is None else info.cluster.leader
        if self.horizon is None:
            self.horizon = info.state.last_seq

    def note_consumer(self, info: ConsumerInfo, position: int) -> None:
        """A new one has counted its messages afresh, under the stream's lock."""
        node = None if info.cluster is None else info.cluster.leader
        self.is_authoritative = node is None or self._leader in (None, node)
        if self._expected is None:
            self._expected = info.num_pending
        if not info.num_pending and (self.is_authoritative or self._is_past(position)):
            self._finish()

    def note_last_pending(self, position: int) -> None:
        # The running count dips while a message is being replaced, so it is not believed early.
        is_believed = self._is_past(position) or (self.is_authoritative and not self._is_extended)
        if is_believed and self.accepted >= (self._expected or 0):
            self._finish()

    def note_heartbeat(self, searched: int) -> None:
        """The consumer has looked as far as this sequence, and found nothing more."""
        if self._is_past(searched):
            self._finish()

    def was_disturbed(self, position: int) -> bool:
        """Whether anything came or went while it was being read."""
        return self.accepted != self._expected or position > (self.horizon or 0)

    def extend(self, horizon: int, position: int) -> None:
        """Go on until this sequence has been passed too."""
        if horizon > position:
            self.end, self.horizon, self._is_extended = None, horizon, True
        else:
            self.end = self.accepted

    def _is_past(self, sequence: int) -> bool:
        return self.horizon is not None and sequence >= self.horizon

    def _finish(self) -> None:
        if self.end is None:
            self.end = self.accepted
            for waiter in self.waiters:
                waiter.cancel()
