"""Runs every example outside the checkout: with no broker, and against a real nats-server.

``python -m tests.support.run_examples [PYTHON]`` uses that interpreter's moonlink.
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

import trio

from tests.support import real_nats_server

EXAMPLES = Path(__file__).parents[2] / "examples"


async def run(python, script, **variables):
    print(f"--- {script.name} {variables.get('NATS_URL', '')}", flush=True)
    inherited = {name: value for name, value in os.environ.items() if name != "NATS_URL"}
    environment = inherited | {"NATS_SERVER": "/there/is/none"} | variables
    with trio.fail_after(60):
        await trio.run_process([python, "-Werror", script], cwd=script.parent, env=environment)


async def main(python=sys.executable):
    with tempfile.TemporaryDirectory() as scratch:
        scripts = sorted(shutil.copytree(EXAMPLES, Path(scratch) / "examples").glob("*.py"))
        if not scripts:
            sys.exit(f"no examples in {EXAMPLES}")
        for script in scripts:
            await run(python, script)
            async with real_nats_server(jetstream=True) as server:
                await run(python, script, NATS_URL=server.url)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
