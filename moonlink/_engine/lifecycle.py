"""Where a client is in its life: one enum, and one table of the moves that are legal.

Nothing else stores any of this. The public `State`, the error that refuses a call, and the time
that is left to the user's block all follow from the moves made here.
"""

import enum
import math
from collections.abc import Callable

import trio
from trio_util import AsyncValue

from .._common.errors import ClientClosed, MoonlinkError, Outcome, restate
from .._common.events import State


class Phase(enum.Enum):
    CONNECTING = enum.auto()
    CONNECTED = enum.auto()
    RECONNECTING = enum.auto()
    MOVING = enum.auto()
    """Changing server on purpose, with the next link ready. The pause is short."""
    DRAINING = enum.auto()
    LEAVING = enum.auto()
    """New calls are refused, and the last round trip is under way."""
    DRAINED = enum.auto()
    """The same, at the end of a drain."""
    STOPPING = enum.auto()
    """Everything is settled, and the tasks are ending."""
    STOPPED = enum.auto()


class Move(enum.Enum):
    CONNECT = enum.auto()
    LOSE_LINK = enum.auto()
    """A link has closed, and the policy allows another."""
    CHANGE_SERVER = enum.auto()
    LOSE_SUCCESSOR = enum.auto()
    """The link that the client was changing to has closed as well."""
    DRAIN = enum.auto()
    LEAVE = enum.auto()
    CLOSE = enum.auto()
    GIVE_UP = enum.auto()
    """There will be no more links, though the user has not asked for that."""
    END_TASKS = enum.auto()


_ENDINGS = {Move.CLOSE: Phase.STOPPING, Move.GIVE_UP: Phase.STOPPING}

MOVES: dict[Phase, dict[Move, Phase]] = {
    Phase.CONNECTING: {Move.CONNECT: Phase.CONNECTED},
    Phase.CONNECTED: {
        Move.LOSE_LINK: Phase.RECONNECTING,
        Move.CHANGE_SERVER: Phase.MOVING,
        Move.DRAIN: Phase.DRAINING,
        Move.LEAVE: Phase.LEAVING,
        **_ENDINGS,
    },
    Phase.RECONNECTING: {Move.CONNECT: Phase.CONNECTED, **_ENDINGS},
    Phase.MOVING: {
        Move.LOSE_LINK: Phase.MOVING,
        Move.LOSE_SUCCESSOR: Phase.RECONNECTING,
        Move.CONNECT: Phase.CONNECTED,
        Move.LEAVE: Phase.LEAVING,
        **_ENDINGS,
    },
    Phase.DRAINING: {Move.DRAIN: Phase.DRAINING, Move.LEAVE: Phase.DRAINED, **_ENDINGS},
    Phase.LEAVING: {Move.CLOSE: Phase.STOPPING},
    Phase.DRAINED: {Move.CLOSE: Phase.STOPPING},
    Phase.STOPPING: {Move.END_TASKS: Phase.STOPPED},
    Phase.STOPPED: {},
}

STATES = {
    Phase.CONNECTING: State.RECONNECTING,
    Phase.CONNECTED: State.CONNECTED,
    Phase.RECONNECTING: State.RECONNECTING,
    Phase.MOVING: State.RECONNECTING,
    Phase.DRAINING: State.DRAINING,
    Phase.LEAVING: State.CONNECTED,
    Phase.DRAINED: State.DRAINING,
    Phase.STOPPING: State.CLOSED,
    Phase.STOPPED: State.CLOSED,
}


class Lifecycle:
    def __init__(self, close_timeout: float) -> None:
        self.close_timeout = close_timeout
        self.cause: MoonlinkError | None = None
        """Why the client is ending, which is what every new call raises from then on."""
        self.ends_by = math.inf
        """When the time for leaving runs out."""
        self.reported = False
        """Whether the user knows of the ending, so that the block's exit has nothing to raise."""
        self.body = trio.CancelScope()
        """Round the user's block, which must not outlive for long a client that has given up."""
        self.phase = Phase.CONNECTING
        self._announced = AsyncValue(self.phase)  # For waiters. Reading it costs a call.

    @property
    def state(self) -> State:
        return STATES[self.phase]

    def allows(self, move: Move) -> bool:
        return move in MOVES[self.phase]

    def make(self, move: Move, cause: MoonlinkError | None = None) -> None:
        """Make a move. Giving up takes a ``cause``."""
        if not self.allows(move):
            raise RuntimeError(f"a client that is {self.phase.name} cannot {move.name}")
        if self.cause is None and move in (Move.LEAVE, Move.CLOSE, Move.GIVE_UP):
            self.cause = cause or ClientClosed("the client is closed")
            self.ends_by = trio.current_time() + self.close_timeout
        if move is Move.GIVE_UP:
            self.body.deadline = self.ends_by
        self._announced.value = self.phase = MOVES[self.phase][move]

    def mark_reported(self) -> None:
        self.reported = True
        self.body.deadline = math.inf  # With a quiet exit, nothing would explain a cancellation.

    def raise_if_ending(self) -> None:
        if self.cause is not None:
            raise restate(self.cause, Outcome.NOT_SENT)

    async def wait_for(self, is_wanted: Callable[[Phase], bool]) -> Phase:
        """Return the first such phase, even one that is over before the caller runs again."""
        phase: Phase = await self._announced.wait_value(is_wanted)
        return phase
