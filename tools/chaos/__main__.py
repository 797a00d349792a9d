"""The long run: 3,000 faults and 20 million messages. It prints its figures as Markdown."""

import argparse
import multiprocessing
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from moonlink import Outcome
from tools.chaos.audit import Report
from tools.chaos.parts import PARTS, Size, perform

SIDE_BY_SIDE = 3
COLUMNS = [each for each in Outcome if each is not Outcome.PENDING]


def print_row(*cells):
    print("|", " | ".join(f"{cell:,}" if type(cell) is int else cell for cell in cells), "|")


def print_table(reports):
    headings = ["Part", "Faults", "Reconnects", "Messages", *(f"`{each.name}`" for each in COLUMNS)]
    headings += ["Arrived", "Problems", "Seconds"]
    print_row(*headings)
    print_row("---", *["--:"] * (len(headings) - 1))
    for name, report in reports.items():
        print_row(
            name,
            report.faults.total(),
            report.counts["reconnects"],
            report.outcomes.total(),
            *(report.outcomes[outcome] for outcome in COLUMNS),
            report.counts["arrived"],
            len(report.problems),
            round(report.seconds),
        )


def print_details(name, report):
    print(f"\n{name}\n- Faults: {listing(report.faults)}\n- Also: {listing(report.counts)}")
    if report.memory:
        print("- MiB resident:", *(f"{size / 2**20:.1f}" for size, _ in report.memory))
        print("- Thousand blocks:", *(blocks // 1000 for _, blocks in report.memory))
    else:
        print("- Memory was not measured: the run was too short.")


def listing(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


def main():
    parser = argparse.ArgumentParser(prog="python -m tools.chaos", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"by default all: {', '.join(PARTS)}")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the run's length")
    parser.add_argument("--short", action="store_true", help="about a minute, of four parts")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    sizes = {name: PARTS[name].short if options.short else PARTS[name].full for name in PARTS}
    if options.short and not all(sizes[name] for name in options.parts):
        parser.error(f"only these have a short form: {', '.join(filter(sizes.get, sizes))}")

    started, spawning = time.monotonic(), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(SIDE_BY_SIDE, spawning, max_tasks_per_child=1) as pool:
        runs = {
            name: pool.submit(
                perform, name, options.seed, Size(*(round(n * options.scale) for n in sizes[name]))
            )
            for name in options.parts or filter(sizes.get, sizes)
        }
        reports = {name: run.result() for name, run in runs.items()}

    total = Report(seconds=time.monotonic() - started)
    for name, report in reports.items():
        total.faults += report.faults
        total.outcomes += report.outcomes
        total.counts += report.counts
        total.problems += [f"{name}: {problem}" for problem in report.problems]
    print_table(reports | {"All": total})
    for name, report in reports.items():
        print_details(name, report)
    for problem in total.problems:
        print("PROBLEM:", problem)
    return bool(total.problems)


if __name__ == "__main__":
    sys.exit(main())
