"""``python -m tests.support.install NAME`` puts a program in the tests' cache, and prints where.

These are the ones that Debian's stable suite lacks, and that the tests do not fetch unasked.
Each needs micromamba.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.executables import cache_folder, unpack_from_debian

CONDA_PACKAGES = {
    "python-3.14": "python=3.14.*=*_cp314",  # The build with a GIL.
    "rabbitmq-4.2": "rabbitmq-server=4.2",
    "rabbitmq-4.3": "erlang=29",
}


def install(name):
    prefix = cache_folder() / name
    if not (finished := prefix / "installed").exists():
        shutil.rmtree(prefix, ignore_errors=True)
        create = ["micromamba", "create", "--yes", "--quiet", "--channel", "conda-forge"]
        subprocess.run(
            [*create, "--prefix", prefix, CONDA_PACKAGES[name]], check=True, stdout=sys.stderr
        )
        if name == "rabbitmq-4.3":
            add_rabbitmq_from_sid(prefix)
        finished.touch()
    return prefix


def add_rabbitmq_from_sid(prefix):
    """It is all bytecode and scripts, so it needs nothing else of sid's."""
    with tempfile.TemporaryDirectory(dir=prefix) as scratch:
        root = unpack_from_debian("rabbitmq-server", "sid", Path(scratch))
        [server] = root.glob("usr/lib/rabbitmq/lib/rabbitmq_server-*")
        if not server.name.startswith("rabbitmq_server-4.3."):
            sys.exit(f"Debian sid has moved on from RabbitMQ 4.3, to {server.name}")
        server.rename(prefix / "lib/rabbitmq")


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in CONDA_PACKAGES:
        sys.exit(f"name one of: {', '.join(CONDA_PACKAGES)}")
    print(install(sys.argv[1]))
