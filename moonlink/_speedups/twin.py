"""The steps that every message takes, in Python."""

import threading
from collections.abc import Callable
from functools import partial
from itertools import repeat
from operator import lt


class Turn(threading.local):
    """A stretch of time, and a number of calls, that one thread may use."""

    has_turn: Callable[[], bool] = bool
    """Use up one call, and say whether the turn was still on."""

    def start(self, clock: Callable[[], float], seconds: float, calls: int) -> None:
        # Made of built-ins, because a method would cost twice as much.
        is_in_time = map(lt, iter(clock, None), repeat(clock() + seconds, calls))
        self.has_turn = partial(next, is_in_time, False)
