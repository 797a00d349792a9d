"""The two things done to a target: searching it with atheris, and growing what that found."""

import multiprocessing
import os
import random
import re
import sys
import tempfile
import time
from pathlib import Path

from .properties import require_linear_memory, require_linear_time

FINDINGS = Path("build/fuzz")

# libFuzzer ends its process, so each search has one. They share the cost of instrumenting.
processes = multiprocessing.get_context("forkserver")
processes.set_forkserver_preload([f"{__package__}.instrumented"])


def search(name, tokens, seconds, seed):
    """Return how many inputs were tried, and those that reached new code."""
    FINDINGS.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as scratch:
        corpus, dictionary, log = (Path(scratch, each) for each in ("corpus", "tokens", "log"))
        corpus.mkdir()
        escaped = ("".join(f"\\x{byte:02x}" for byte in token) for token in tokens)
        dictionary.write_text("".join(f'"{token}"\n' for token in escaped))
        arguments = [
            *(name, str(corpus), f"-dict={dictionary}", f"-artifact_prefix={FINDINGS / name}-"),
            *(f"-seed={seed}", f"-max_total_time={seconds}", "-timeout=30"),
            *("-max_len=256", "-len_control=0", "-verbosity=0", "-print_final_stats=1"),
        ]
        process = processes.Process(target=_run_libfuzzer, args=(arguments, log), daemon=True)
        process.start()
        process.join()
        report = log.read_text(errors="replace")
        assert process.exitcode == 0, report
        tried = int(re.search(r"number_of_executed_units: (\d+)", report)[1])
        return tried, [path.read_bytes() for path in sorted(corpus.iterdir())]


def _run_libfuzzer(arguments, log):
    import atheris

    from .instrumented import TARGETS

    tempfile.tempdir = str(log.parent)  # Nothing here gets to clean up after itself.
    with log.open("w") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    atheris.Setup(arguments, TARGETS[arguments[0]].parse)
    atheris.Fuzz()


def grow(target, corpus, seconds, seed):
    """Repeat one piece of an input thousands of times, and return for how many that was done."""
    rng, deadline, grown = random.Random(seed), time.monotonic() + seconds, 0
    while time.monotonic() < deadline:
        if corpus and grown % 2:
            data = rng.choice(corpus)
            cut = rng.randint(0, len(data))
            before, after = data[:cut], data[cut:]
        else:  # Coverage does not see inside a regular expression, so the corpus is not enough.
            before, after = target.phrase(rng, 2), target.phrase(rng, 2)
        piece = rng.choice([after[: rng.choice([1, 2, 8, 64])], target.phrase(rng, 2)]) or b" "
        try:
            require_linear_time(target.parse, before, piece, after)
            if grown % 32 == 0:
                require_linear_memory(target.parse, before, piece, after)
        except Exception as error:
            error.add_note(f"The input was {before!r} + {piece!r} * n + {after!r}")
            raise
        grown += 1
    return grown
