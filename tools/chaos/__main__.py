"""The long run: over 4,000 faults and 30 million messages. It prints its figures as Markdown."""

import argparse
import os
import pickle
import platform
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

import trio

from moonlink import Outcome
from tools.chaos.audit import Report
from tools.chaos.parts import PARTS

SIDE_BY_SIDE = 6
COLUMNS = [each for each in Outcome if each is not Outcome.PENDING]


def perform_apart(name, seed, size):
    """Run a part in a process of its own, which decides on the C module as it imports moonlink."""
    variables = {"MOONLINK_NO_SPEEDUPS": "1"} if PARTS[name].pure else {}
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "tools.chaos.parts", file.name, name]
        status = subprocess.call([*command, *map(str, (seed, *size))], env=os.environ | variables)
        return Report(problems=[f"exit status {status}"]) if status else pickle.load(file)


def print_row(*cells):
    print("|", " | ".join(f"{cell:,}" if type(cell) is int else cell for cell in cells), "|")


def print_table(reports):
    headings = ["Part", "C module", "Faults", "Messages", *(f"`{each.name}`" for each in COLUMNS)]
    headings += ["Arrived", "Jobs done", "Dead letters", "Problems"]
    print_row(*headings)
    print_row("---", "---", *["--:"] * (len(headings) - 2))
    for name, report in reports.items():
        print_row(
            f"`{name}`" if name in PARTS else name,
            {True: "yes", False: "no", None: ""}[report.has_speedups],
            report.faults.total(),
            report.outcomes.total(),
            *(report.outcomes[outcome] for outcome in COLUMNS),
            *(report.counts[each] for each in ("arrived", "jobs finished", "dead letters")),
            len(report.problems),
        )


def print_details(name, report):
    print(f"\n{name}\n- Faults: {listing(report.faults)}\n- Also: {listing(report.counts)}")
    if report.memory:
        print("- MiB resident:", *(f"{size / 2**20:.1f}" for size, _ in report.memory))
        print("- Thousand blocks:", *(blocks // 1000 for _, blocks in report.memory))
    else:
        print("- Memory was not measured.")


def listing(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.chaos", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the run's length")
    parser.add_argument("--short", action="store_true", help="about a minute and a half")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    sizes = {name: PARTS[name].short if options.short else PARTS[name].full for name in PARTS}
    if options.short and not all(sizes[name] for name in options.parts):
        parser.error(f"only these have a short form: {', '.join(filter(sizes.get, sizes))}")

    started = time.monotonic()
    with ThreadPoolExecutor(SIDE_BY_SIDE) as pool:
        runs = {
            name: pool.submit(
                perform_apart, name, options.seed, [round(n * options.scale) for n in sizes[name]]
            )
            for name in options.parts or filter(sizes.get, sizes)
        }
        reports = {name: run.result() for name, run in runs.items()}

    total = Report(seconds=time.monotonic() - started)
    for name, report in reports.items():
        total.add(name, report)
    print(
        f"\nWith seed {options.seed}, the run found {len(total.problems) or 'no'} problems in "
        f"{total.faults.total():,} faults and {total.outcomes.total():,} messages. It took "
        f"{total.seconds / 60:.1f} minutes on {len(os.sched_getaffinity(0))} cores,\n"
        f"with Python {platform.python_version()} and trio {trio.__version__}.\n"
    )
    print_table(reports | {"All": total})
    for name, report in reports.items():
        print_details(name, report)
    for problem in total.problems:
        print("PROBLEM:", problem)
    return bool(total.problems)


if __name__ == "__main__":
    sys.exit(main())
