"""Fuzz each parser, from no corpus. An input that fails is printed."""

import argparse
import math
import sys
import traceback

from .phases import grow, search
from .targets import TARGETS

parser = argparse.ArgumentParser(prog="nox -s fuzz --", description=__doc__)
parser.add_argument("seconds", type=int, nargs="?", default=2, help="for each target")
parser.add_argument("--seed", type=int, default=1)
parser.add_argument("--only", nargs="+", choices=TARGETS, default=TARGETS, metavar="TARGET")
options = parser.parse_args()
if min(options.seconds, options.seed) < 1:  # To libFuzzer, 0 is no limit and no seed.
    parser.error("the seconds and the seed must be at least 1")

failed = []
for name in options.only:
    target, growing = TARGETS[name], options.seconds / 4
    searching = max(1, math.floor(options.seconds - growing))
    try:
        tried, corpus = search(name, target.tokens, searching, options.seed)
        grown = grow(target, corpus, growing, options.seed)
    except Exception:
        failed.append(name)
        print(f"{name}: FAILED\n{traceback.format_exc()}", flush=True)
    else:
        print(f"{name}: {tried:,} inputs, {grown:,} grown", flush=True)
sys.exit(f"failed: {', '.join(failed)}" if failed else 0)
