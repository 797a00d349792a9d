"""The long run: 1,000 faults and 5 million messages. It prints its figures as Markdown."""

import argparse
import logging
import sys
import tempfile
from functools import partial
from pathlib import Path

import trio

from moonlink import Outcome
from tests.chaos.brokers import Stomp, open_nats
from tests.chaos.run import Report, Run
from tests.stomp.brokers import LAUNCHERS
from tests.support import Certificates

# Faults, kills among them, and messages. Each broker gets these over TCP and again over TLS.
SHARES = {
    "nats": (400, 40, 2_300_000),
    "activemq": (70, 2, 140_000),
    "rabbitmq": (30, 1, 60_000),
}
MAX_GROWTH_BYTES = 8 * 2**20
COLUMNS = [Outcome.CONFIRMED, Outcome.WRITTEN, Outcome.UNKNOWN, Outcome.NOT_SENT]


async def perform(name, tls, **plan):
    if name == "nats":
        with tempfile.TemporaryDirectory() as directory:
            async with open_nats(Certificates(Path(directory)) if tls else None) as broker:
                return broker.name, await Run(broker, **plan).perform()
    with LAUNCHERS[name]() as launched:
        broker = Stomp(launched, tls=tls)
        return broker.name, await Run(broker, **plan).perform()


def check_memory(report):
    """Compare the last tenths with the second to the fifth. Caches fill during the first."""
    resident = [size for size, _ in report.memory]
    growth = max(resident[5:], default=0) - max(resident[1:5], default=0)
    if growth > MAX_GROWTH_BYTES:
        report.problems.append(f"memory grew by {growth / 2**20:.1f} MiB")


def print_row(*cells):
    print("|", " | ".join(f"{cell:,}" if type(cell) is int else cell for cell in cells), "|")


def print_report(title, report):
    print_row(
        title,
        report.faults.total(),
        report.counts["reconnects"],
        report.outcomes.total(),
        *(report.outcomes[outcome] for outcome in COLUMNS),
        report.counts["arrived"],
        len(report.problems),
        round(report.seconds),
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--scale", type=float, default=1.0, help="a factor on the run's length")
    parser.add_argument("--broker", action="append", choices=SHARES, help="all, if none is named")
    options = parser.parse_args()
    logging.getLogger("moonlink").setLevel(logging.ERROR)
    sys.stdout.reconfigure(line_buffering=True)

    headings = ["Run", "Faults", "Reconnects", "Messages", *(f"`{each.name}`" for each in COLUMNS)]
    headings += ["Arrived", "Problems", "Seconds"]
    print_row(*headings)
    print_row("---", *["--:"] * (len(headings) - 1))
    reports, total = {}, Report()
    for name in options.broker or SHARES:
        faults, kills, messages = (max(1, round(n * options.scale)) for n in SHARES[name])
        for tls in (False, True):
            plan = {"faults": faults, "kills": kills, "messages": messages}
            title, report = trio.run(partial(perform, name, tls, seed=options.seed + tls, **plan))
            title += ", TLS" if tls else ", TCP"
            check_memory(report)
            print_report(title, report)
            reports[title] = report
            total.faults += report.faults
            total.outcomes += report.outcomes
            total.counts += report.counts
            total.problems += [f"{title}: {problem}" for problem in report.problems]
            total.seconds += report.seconds
    print_report("All", total)

    print(f"\nFaults: {listing(total.faults)}\nAlso: {listing(total.counts)}\n")
    for title, report in reports.items():
        print(f"{title}, MiB resident:", *(f"{size / 2**20:.1f}" for size, _ in report.memory))
        print(f"{title}, thousand blocks:", *(blocks // 1000 for _, blocks in report.memory))
    for problem in total.problems:
        print("PROBLEM:", problem)
    return bool(total.problems)


def listing(counts):
    return ", ".join(f"{count:,} {name}" for name, count in sorted(counts.items()))


if __name__ == "__main__":
    sys.exit(main())
