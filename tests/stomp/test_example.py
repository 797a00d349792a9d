import os
import sys
from pathlib import Path

import trio

EXAMPLE = Path(__file__).parents[2] / "examples" / "stomp_bounded_send.py"


async def test_the_example_runs(broker):
    url = "" if broker.name == "peer" else broker.login_url
    finished = await trio.run_process(
        [sys.executable, "-Werror", EXAMPLE],
        env=os.environ | {"STOMP_URL": url},
        capture_stdout=True,
    )
    lines = finished.stdout.decode().splitlines()
    assert [line.split(",")[0] for line in lines[:7]] == [
        *(f"{name}: WRITTEN" for name in ("first", "second", "third")),
        "pending: 0 sends",
        *(f"received {name}" for name in ("first", "second", "third")),
    ]
    assert "UNKNOWN, it may have arrived: do not send it again" in lines[7]
    assert "NOT_SENT, it never left" in lines[8]
