"""Every move of the lifecycle, legal and illegal, against a table that is written out again."""

import itertools
import math

import pytest
import trio

from moonlink import ClientClosed, Disconnected, Outcome, State
from moonlink._engine.lifecycle import Lifecycle, Move, Phase

TABLE = """
              CONNECT   LOSE_LINK    CHANGE_SERVER DRAIN    LEAVE   CLOSE    GIVE_UP  END_TASKS
CONNECTING    CONNECTED -            -             -        -       -        -        -
CONNECTED     -         RECONNECTING MOVING        DRAINING LEAVING STOPPING STOPPING -
RECONNECTING  CONNECTED -            -             -        -       STOPPING STOPPING -
MOVING        CONNECTED MOVING       -             -        LEAVING STOPPING STOPPING -
DRAINING      -         -            -             DRAINING DRAINED STOPPING STOPPING -
LEAVING       -         -            -             -        -       STOPPING -        -
DRAINED       -         -            -             -        -       STOPPING -        -
STOPPING      -         -            -             -        -       -        -        STOPPED
STOPPED       -         -            -             -        -       -        -        -
"""
HEAD, *ROWS = (line.split() for line in TABLE.strip().splitlines())
EXPECTED = {(row[0], move): to for row in ROWS for move, to in zip(HEAD, row[1:], strict=True)}
EXPECTED |= {(row[0], "LOSE_SUCCESSOR"): "-" for row in ROWS}
EXPECTED["MOVING", "LOSE_SUCCESSOR"] = "RECONNECTING"

WAYS = {
    "CONNECTING": ("", State.RECONNECTING),
    "CONNECTED": ("CONNECT", State.CONNECTED),
    "RECONNECTING": ("CONNECT LOSE_LINK", State.RECONNECTING),
    "MOVING": ("CONNECT CHANGE_SERVER", State.RECONNECTING),
    "DRAINING": ("CONNECT DRAIN", State.DRAINING),
    "LEAVING": ("CONNECT LEAVE", State.CONNECTED),
    "DRAINED": ("CONNECT DRAIN LEAVE", State.DRAINING),
    "STOPPING": ("CONNECT CLOSE", State.CLOSED),
    "STOPPED": ("CONNECT CLOSE END_TASKS", State.CLOSED),
}


def brought_to(phase):
    lifecycle = Lifecycle(close_timeout=5)
    for name in WAYS[phase.name][0].split():
        lifecycle.make(Move[name])
    assert (lifecycle.phase, lifecycle.state) == (phase, WAYS[phase.name][1])
    return lifecycle


@pytest.mark.parametrize(("phase", "move"), list(itertools.product(Phase, Move)))
async def test_a_move_is_made_or_is_refused_and_changes_nothing(phase, move):
    lifecycle, expected = brought_to(phase), EXPECTED[phase.name, move.name]
    assert lifecycle.allows(move) == (expected != "-")
    if expected == "-":
        before = dict(vars(lifecycle))
        with pytest.raises(RuntimeError, match=f"{phase.name} cannot {move.name}"):
            lifecycle.make(move)
        assert (lifecycle.phase, vars(lifecycle)) == (phase, before)
    else:
        lifecycle.make(move)
        assert lifecycle.phase is Phase[expected]


@pytest.mark.parametrize("phase", Phase)
async def test_calls_are_refused_from_the_moment_that_leaving_begins(phase):
    lifecycle = brought_to(phase)
    if phase.name in ("LEAVING", "DRAINED", "STOPPING", "STOPPED"):
        with pytest.raises(ClientClosed) as caught:
            lifecycle.raise_if_ending()
        assert caught.value.outcome is Outcome.NOT_SENT
    else:
        assert lifecycle.cause is None
    assert lifecycle.body.deadline == math.inf


async def test_giving_up_limits_the_body_until_the_user_has_dealt_with_it(autojump_clock):
    lifecycle = brought_to(Phase.CONNECTED)
    await trio.sleep(10)
    lifecycle.make(Move.GIVE_UP, Disconnected("gone"))
    with pytest.raises(Disconnected, match="gone"):
        lifecycle.raise_if_ending()
    assert lifecycle.body.deadline == 15
    lifecycle.mark_reported()
    assert lifecycle.body.deadline == math.inf
