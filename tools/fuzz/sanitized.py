"""Fuzz the C module against its twin, under AddressSanitizer and UBSan. It needs gcc."""

import argparse
import importlib.util
import itertools
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

from moonlink import _speedups

from .twins import try_one

FLAGS = "-g -O1 -Wall -Wextra -Werror -fsanitize=address,undefined -fno-sanitize-recover=all"


def build_and_rerun():
    source = Path(_speedups.__file__).with_name("compiled.c")
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    with tempfile.TemporaryDirectory() as scratch:
        module, include = Path(scratch, "compiled.so"), f"-I{sysconfig.get_path('include')}"
        command = ["gcc", *FLAGS.split(), "-shared", "-fPIC", include, source, "-o", module]
        subprocess.run(command, check=True)
        # Python's own allocator would hide an overrun, and Python does not free all at its exit.
        env = {"LD_PRELOAD": runtime, "PYTHONMALLOC": "malloc", "ASAN_OPTIONS": "detect_leaks=0"}
        command = [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--module", module]
        return subprocess.run(command, env=os.environ | env).returncode


def fuzz(path, seconds, first_seed):
    spec = importlib.util.spec_from_file_location("compiled", path)
    compiled, deadline = importlib.util.module_from_spec(spec), time.monotonic() + seconds
    for seed in itertools.count(first_seed):
        try:
            try_one(compiled, random.Random(seed))
        except Exception as error:
            error.add_note(f"To see it again, use --seed {seed}")
            raise
        if time.monotonic() > deadline:
            print(f"{seed - first_seed + 1:,} seeds, and no finding")
            return


parser = argparse.ArgumentParser(prog="nox -s sanitize --", description=__doc__)
parser.add_argument("seconds", type=int, nargs="?", default=20)
parser.add_argument("--seed", type=int, default=1, help="the first one")
parser.add_argument("--module", help=argparse.SUPPRESS)
options = parser.parse_args()
if options.module:
    fuzz(options.module, options.seconds, options.seed)
else:
    sys.exit(build_and_rerun())
