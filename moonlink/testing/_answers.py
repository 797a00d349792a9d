"""What a handler did with a message that has no connection behind it."""

from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Literal

from moonlink._common.content import Headers
from moonlink._common.options import SendBudget
from moonlink._engine.outbox import Outbox
from moonlink._engine.parcel import Parcel
from moonlink._engine.tasks import ThreadGuard
from moonlink._engine.timers import Timers

# Both nats-server's default max_payload and the STOMP client's default max_frame_bytes.
_LARGEST_MESSAGE = 2**20


@dataclass(frozen=True, repr=False)
class Answer:
    """One thing that a handler sent because of a message, as a broker would have read it."""

    kind: Literal["respond", "respond_error", "ack", "nak", "term", "in_progress", "nack"]
    """The name of the message's method."""
    data: bytes = b""
    """A reply's body."""
    _: KW_ONLY
    headers: Headers = field(default_factory=Headers)
    """A reply's headers, without those that route it, frame it or hold ``code`` and ``reason``."""
    code: int | None = None
    """That of ``respond_error``."""
    reason: str | None = None
    """That of ``term``, or the description of ``respond_error``."""
    delay: float | None = None
    """That of ``nak``."""
    requeue: bool | None = None
    """That of ``nack``."""

    def __repr__(self) -> str:
        bare = Answer(self.kind)
        given = [
            f"{each.name}={getattr(self, each.name)!r}"
            for each in fields(self)
            if getattr(self, each.name) != getattr(bare, each.name)
        ]
        return f"Answer({', '.join([repr(self.kind), *given])})"


class DeadEnd(Outbox):
    """The outbox of no link. It is never full, since each parcel is confirmed as it is put."""

    def __init__(self) -> None:
        budget = SendBudget(max_items=1, max_bytes=2 * _LARGEST_MESSAGE)
        super().__init__("no server", budget, budget, Timers(), ThreadGuard())
        self.largest_message = _LARGEST_MESSAGE

    def put(self, parcel: Parcel, *, charge: bool = True) -> None:
        parcel.mark_written()
        parcel.confirm()
