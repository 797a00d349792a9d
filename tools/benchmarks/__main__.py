"""Measure moonlink beside its rivals. docs/performance.md describes the method."""

import argparse
import pstats
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import trio

from . import contestants, report
from .brokers import LAUNCHERS
from .job import TrialFailed
from .trial import Runner
from .workloads import WORKLOADS, Bound, Race

DOCS = Path(__file__).parents[2] / "docs"
FEWEST_ROUNDS = 3


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tools.benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=["*"], help="names, or patterns such as 'stomp-*'")
    add("--list", action="store_true", help="show the workloads and stop")
    add("-c", "--contestant", action="append", choices=contestants.NAMES, help="may be repeated")
    add("-r", "--rounds", type=int, default=15, help="at most (default: %(default)s)")
    add("-s", "--seconds", type=float, default=0.1, help="of one timed run (default: %(default)s)")
    add("-m", "--minutes", type=float, default=7.5, help="to share out (default: %(default)s)")
    add("--against", metavar="COMMIT", help="also race moonlink as it was at this commit")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--profile", action="store_true", help="run moonlink alone, once, under cProfile")
    mode("--write", action="store_true", help="update docs/performance.md and its chart")
    options = parser.parse_args()

    if options.rounds < 1 or not options.seconds > 0:
        parser.error("--rounds and --seconds must be positive")
    if options.write and (options.contestant or options.workloads != ["*"]):
        parser.error("--write replaces every figure, so it takes all workloads and contestants")
    if options.profile:
        options.rounds, options.contestant = 1, options.contestant or ["moonlink"]
    options.contestant = options.contestant or contestants.NAMES
    for pattern in options.workloads:
        if not any(fnmatch(workload.name, pattern) for workload in WORKLOADS):
            parser.error(f"no workload matches {pattern!r}: see --list")
    options.workloads = [
        workload
        for workload in WORKLOADS
        if any(fnmatch(workload.name, pattern) for pattern in options.workloads)
        and set(workload.contestants) & set(options.contestant)
    ]
    if not options.workloads:
        parser.error("those contestants take part in none of those workloads: see --list")
    return options


def require_contestants(plan):
    names = {name for _, names in plan for name in names} & set(report.PACKAGES)
    if "moonlink" in names and not find_spec("moonlink._speedups.compiled"):
        sys.exit("moonlink's C module is not built: pip install -e . with a C compiler at hand")
    if sys.version_info < (3, 13) and names & {"nats-core", "nats-jetstream", "natsio"}:
        sys.exit("nats-core and natsio need Python 3.13: use it, or pick others with --contestant")
    try:
        for name in names:
            version(name)
    except PackageNotFoundError as error:
        sys.exit(f"{error.name} is missing: pip install -r tools/benchmarks/requirements.txt")


def names_in(workload, options):
    names = [name for name in workload.contestants if name in options.contestant]
    is_long = isinstance(workload, Bound) and workload.is_long
    if options.against and "moonlink" in names and not is_long:
        names.append(contestants.BASELINE)
    return names


async def take_turn(standings, name, runner, options):
    """Add one trial to the standings, and return a few words on it."""
    if name in standings.failures:
        return "skipped"
    with tempfile.NamedTemporaryFile() as profile:
        try:
            score = await runner.round(profile.name if options.profile else None)
        except TrialFailed as failure:
            standings.failures[name] = failure
            return f"FAILED\n{failure}"
        if options.profile:
            pstats.Stats(profile.name).strip_dirs().sort_stats("tottime").print_stats(35)
    standings.rounds[name].append(score)
    if isinstance(standings.workload, Bound):
        return f"{score:.3g}{standings.workload.unit}"
    return (
        f"{report.rate_text(score.rate):>6}/s {score.cpu_seconds / score.count * 1e6:8.2f} µs of "
        f"CPU each, {score.cpu_seconds / score.seconds:4.0%} busy"
    )


async def play(standings, runners, options, deadline):
    """Play rounds while there is time, and let a different contestant go first in each."""
    workload, names, lasted = standings.workload, list(runners), 0
    for number in range(1 if isinstance(workload, Bound) else options.rounds):
        began = time.monotonic()
        if number >= FEWEST_ROUNDS and began + lasted > deadline:
            return
        for place in range(len(names)):
            name = names[(number + place) % len(names)]
            label = f"{workload.name:19} round {number + 1:2}  {name:14}"
            print(label, end=" ", file=sys.stderr, flush=True)
            print(await take_turn(standings, name, runners[name], options), file=sys.stderr)
        lasted = time.monotonic() - began


async def run(plan, options, baseline):
    everything, broker_versions = [], set()
    end = time.monotonic() + 60 * options.minutes
    # A bound's work is fixed, so those go first, and the races share the time that is left.
    plan = sorted(plan, key=lambda entry: isinstance(entry[0], Race))
    for done, (workload, names) in enumerate(plan):
        everything.append(standings := report.Standings(workload))
        share = len(names) / sum(len(later) for _, later in plan[done:])
        deadline = time.monotonic() + share * (end - time.monotonic())
        async with LAUNCHERS[workload.arena.broker]() as broker:
            broker_versions.add(broker.version)
            with ExitStack() as stack:
                runners = {}
                for name in names:
                    runner = Runner(
                        workload, name, broker, seconds=options.seconds, baseline=baseline
                    )
                    runners[name] = stack.enter_context(closing(runner))
                for runner in runners.values():
                    await runner.wait_until_ready()
                await play(standings, runners, options, deadline)
    return everything, broker_versions - {None}


def export(commit, directory):
    command = ["git", "-C", DOCS.parent, "archive", commit, "moonlink"]
    archive = subprocess.run(command, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"--against: git has no moonlink at {commit!r}")
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)


def write_docs(everything, conditions):
    from . import chart  # matplotlib is slow to import, and only this needs it.

    races = [each for each in everything if isinstance(each.workload, Race) and each.ratio]
    chart.draw(races, DOCS / "performance.svg")
    picture = "![moonlink's rate against the fastest rival's, by workload](performance.svg)"
    text = "\n\n".join([picture, report.tables(everything), conditions])
    report.replace_results(DOCS / "performance.md", text)


def main():
    options = parse_arguments()
    if options.list:
        for workload in options.workloads:
            print(f"{workload.name:20} {workload.title} ({', '.join(workload.contestants)})")
        return
    with tempfile.TemporaryDirectory() as baseline:
        if options.against:
            export(options.against, baseline)
        plan = [(workload, names_in(workload, options)) for workload in options.workloads]
        require_contestants(plan)
        everything, broker_versions = trio.run(run, plan, options, baseline)
    if options.against:
        print(f"\n{report.against_baseline(everything, options.against)}")
    conditions = report.conditions(everything, options, broker_versions)
    print(f"\n{report.tables(everything)}\n\n{conditions}")
    if options.write:
        write_docs(everything, conditions)
    failed = [
        f"{each.workload.name} ({name})"
        for each in everything
        for name in each.failures
        if name != contestants.BASELINE  # An earlier commit may lack what a workload measures.
    ]
    if failed := failed + report.over_their_limits(everything):
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
