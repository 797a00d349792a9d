"""Runs each ``pip install`` that an error or the manual gives, and then uses what it installed.

``python -m tests.support.install_extras VENV WHEEL`` changes that virtual environment.
"""

import os
import re
import sys
from pathlib import Path

import nkeys
import trio

from tests.support import real_nats_server

ROOT = Path(__file__).parents[2]
# After "name @", an older pip takes only a URL that has a host.
GIT_URL = ROOT.as_uri().replace("file://", "git+file://localhost")
PACKAGES = {"nkeys": "nkeys", "websocket": "wsproto", "otel": "opentelemetry-api"}

USE = """
import sys, trio
from moonlink import nats

async def main(extra, url, seed):
    async with nats.connect(url, nkey_seed=seed if extra == "nkeys" else None) as nc:
        if extra == "otel":
            from moonlink import otel
            otel.instrument(nc)
            await nc.publish("traced")
        await nc.flush()

trio.run(main, *sys.argv[1:])
"""


def commands_in_the_manual():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    text = " ".join(" ".join(page.read_text().split()) for page in pages)
    return sorted(set(re.findall(r"`(pip install [^`]+)`", text)))


class Trial:
    def __init__(self, venv, urls, seed):
        self._venv, self._urls, self._seed = Path(venv), urls, seed
        self._environment = os.environ | {"PATH": f"{venv}/bin{os.pathsep}{os.environ['PATH']}"}
        self._environment.pop("PYTHONPATH", None)

    async def shell(self, command):
        print("---", command, flush=True)
        await trio.run_process(
            command, shell=True, cwd=ROOT, env=self._environment | {"PIP_QUIET": "1"}
        )

    async def use(self, extra):
        """Return the last line of the error, or nothing if the extra works."""
        program = [self._venv / "bin" / "python", "-c", USE, extra, self._urls[extra], self._seed]
        finished = await trio.run_process(
            program, cwd=self._venv, env=self._environment, capture_stderr=True, check=False
        )
        return finished.stderr.decode().splitlines()[-1] if finished.returncode else ""

    async def prove(self, command, extras):
        await self.shell(command)
        for extra in extras:
            if error := await self.use(extra):
                sys.exit(f"after {command}, {extra} does not work: {error}")
            print(extra, "works", flush=True)


async def follow_the_errors(trial):
    for extra in PACKAGES:
        error = await trial.use(extra)
        if not (advice := re.fullmatch(r"ImportError: .*: (pip install .*)", error)):
            sys.exit(f"without {extra}, the error is not advice: {error!r}")
        await trial.prove(advice[1], [extra])


async def follow_the_manual(trial, wheel):
    covered = set()
    for command in commands_in_the_manual():
        if "moonlink" in command and " @ git+" not in command:
            sys.exit(f"{command} would look for moonlink on an index")
        extras = [extra for extra, name in PACKAGES.items() if extra in command or name in command]
        covered.update(extras)
        await trial.shell(f"pip uninstall --yes moonlink {' '.join(PACKAGES.values())} 2>/dev/null")
        if not re.search(r"moonlink| '?\.", command):  # It adds to a moonlink that is there.
            await trial.shell(f"pip install '{wheel}'")
        await trial.prove(command.replace("git+URL", GIT_URL), extras)
    if missing := PACKAGES.keys() - covered:
        sys.exit(f"the manual does not say how to install {sorted(missing)}")


async def main(venv, wheel):
    seed = nkeys.encode_seed(os.urandom(32), nkeys.PREFIX_BYTE_USER).decode()
    user = nkeys.from_seed(bytearray(seed.encode())).public_key.decode()
    async with (
        real_nats_server(config=f"authorization {{ users: [{{ nkey: {user} }}] }}") as guarded,
        real_nats_server(config="websocket { listen: $WEBSOCKET_ADDRESS, no_tls: true }") as server,
    ):
        urls = {"nkeys": guarded.url, "websocket": server.websocket_url, "otel": server.url}
        trial = Trial(venv, urls, seed)
        await follow_the_errors(trial)
        await follow_the_manual(trial, wheel)


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
