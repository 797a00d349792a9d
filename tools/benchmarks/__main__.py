"""Measure moonlink beside its rivals. docs/performance.md describes the method."""

import argparse
import pstats
import subprocess
import sys
import tempfile
from contextlib import ExitStack, closing
from fnmatch import fnmatch
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import trio

from . import contestants, report
from .brokers import LAUNCHERS
from .job import TrialFailed
from .trial import Runner
from .workloads import WORKLOADS, Bound, Race

DOCS = Path(__file__).parents[2] / "docs"


def parse_arguments():
    parser = argparse.ArgumentParser("python -m tools.benchmarks", description=__doc__)
    add = parser.add_argument
    add("workloads", nargs="*", default=["*"], help="names, or patterns such as 'stomp-*'")
    add("--list", action="store_true", help="show the workloads and stop")
    add("-c", "--contestant", action="append", choices=contestants.NAMES, help="may be repeated")
    add("-r", "--rounds", type=int, default=9, help="default: %(default)s")
    add("-s", "--seconds", type=float, default=0.25, help="of one timed run (default: %(default)s)")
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


def require_rivals(plan):
    names = {name for _, turns in plan for _, name in turns} & set(report.PACKAGES)
    if sys.version_info < (3, 13) and names & {"nats-core", "nats-jetstream", "natsio"}:
        sys.exit("nats-core and natsio need Python 3.13: use it, or pick others with --contestant")
    try:
        for name in names:
            version(name)
    except PackageNotFoundError as error:
        sys.exit(f"{error.name} is missing: pip install -r tools/benchmarks/requirements.txt")


def turns_of(workload, options, has_baseline):
    """Interleave the contestants, and let a different one go first in each round."""
    names = [name for name in workload.contestants if name in options.contestant]
    if has_baseline and "moonlink" in names:
        names.append(contestants.BASELINE)
    rounds = options.rounds
    if isinstance(workload, Bound):  # Their jobs are long.
        rounds = 1 if workload.once else min(rounds, 3)
    return [
        (number + 1, names[(number + place) % len(names)])
        for number in range(rounds)
        for place in range(len(names))
    ]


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


async def run(plan, options, baseline):
    everything, broker_versions = [], set()
    done, total = 0, sum(len(turns) for _, turns in plan)
    for workload, turns in plan:
        everything.append(standings := report.Standings(workload))
        async with LAUNCHERS[workload.arena.broker]() as broker:
            broker_versions.add(broker.version)
            with ExitStack() as stack:
                runners = {}
                for number, name in turns:
                    if name not in runners:
                        runner = Runner(
                            workload, name, broker, seconds=options.seconds, baseline=baseline
                        )
                        runners[name] = stack.enter_context(closing(runner))
                    done += 1
                    label = f"[{done:3}/{total}] {workload.name:19} round {number}  {name:14}"
                    print(label, end=" ", file=sys.stderr, flush=True)
                    print(await take_turn(standings, name, runners[name], options), file=sys.stderr)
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
        plan = [
            (workload, turns_of(workload, options, Path(baseline, workload.needs).exists()))
            for workload in options.workloads
        ]
        require_rivals(plan)
        everything, broker_versions = trio.run(run, plan, options, baseline)
    print(f"\n{report.tables(everything)}")
    if options.write:
        write_docs(everything, report.conditions(options, broker_versions))
    if failed := [f"{each.workload.name} ({n})" for each in everything for n in each.failures]:
        sys.exit(f"\nFailed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
