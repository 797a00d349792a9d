"""Turns the rounds into medians, ratios and verdicts, as Markdown that also reads in a terminal."""

import os
import platform
import re
from collections import defaultdict
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from statistics import median, quantiles

from .contestants import BASELINE
from .workloads import TIMES, Bound, Race

BEGIN, END = "<!-- results:begin -->", "<!-- results:end -->"
PACKAGES = (
    *("moonlink", "trio", "nats-py", "nats-core", "nats-jetstream", "natsio", "uvloop"),
    *("stomp.py", "stompman"),
)


class Standings:
    """What each contestant scored in each round of one workload."""

    def __init__(self, workload):
        self.workload = workload
        self.rounds = defaultdict(list)
        self.failures = {}

    @property
    def finishers(self):
        names = (*self.workload.contestants, BASELINE)
        return [name for name in names if self.rounds[name] and name not in self.failures]

    def rate(self, name):
        return median(result.rate for result in self.rounds[name])

    @property
    def fastest_rival(self):
        rivals = [name for name in self.finishers if name not in ("moonlink", BASELINE)]
        return max(rivals, key=self.rate, default=None)

    def ratios(self, name, other):
        """Return the one's rate over the other's in each round, if both finished."""
        if not {name, other} <= set(self.finishers):
            return []
        return [a.rate / b.rate for a, b in zip(self.rounds[name], self.rounds[other], strict=True)]

    @property
    def ratio(self):
        ratios = self.ratios("moonlink", self.fastest_rival)
        return median(ratios) if ratios else None


def _spread(ratios):
    if len(ratios) < 2:
        return "".join(f"{ratio:.2f}{TIMES}" for ratio in ratios)
    low, middle, high = quantiles(ratios, method="inclusive")
    return f"{middle:.2f}{TIMES} ({low:.2f} to {high:.2f})"


def rate_text(rate):
    if rate >= 999_500:
        return f"{rate / 1e6:.2f}M"
    return f"{rate / 1e3:.3g}k" if rate >= 999.5 else f"{rate:.0f}"


def _score(standings, name):
    if name in standings.failures:
        return "failed"
    return rate_text(standings.rate(name)) if standings.rounds[name] else ""


def _verdict(met):
    return "met" if met else "**missed**"


def _race_row(standings):
    race, ratio, fastest = standings.workload, standings.ratio, standings.fastest_rival
    others = [
        f"{name} {score}"
        for name in race.arena.rivals
        if name != fastest and (score := _score(standings, name))
    ]
    target = "none" if race.target is None else f"{race.target:g}{TIMES}"
    if race.target is not None and ratio is not None:
        target += f", {_verdict(ratio >= race.target)}"
    return [
        race.title,
        _score(standings, "moonlink"),
        f"{fastest} {_score(standings, fastest)}" if fastest else "",
        _spread(standings.ratios("moonlink", fastest)),
        target,
        _spread(standings.ratios("moonlink", BASELINE)),
        ", ".join(others),
    ]


def _latency_rows(standings):
    for name in standings.finishers:
        rounds = [result.figures for result in standings.rounds[name]]
        yield [name, *(f"{median(r[cut] for r in rounds) * 1e6:,.0f} µs" for cut in ("p50", "p99"))]


def _bound_row(standings):
    bound, figures = standings.workload, standings.rounds["moonlink"]
    limit = f"{bound.limit:g}{bound.unit}"
    if standings.failures:
        return [bound.title, "failed", "", limit, ""]
    before = standings.rounds[BASELINE]
    return [
        bound.title,
        f"{median(figures):.3g}{bound.unit}",
        f"{min(figures):.3g} to {max(figures):.3g}" if len(figures) > 1 else "",
        f"{limit}, {_verdict(median(figures) <= bound.limit)}",
        f"{median(before):.3g}{bound.unit}" if before else "",
    ]


def _table(headings, rows):
    if not rows:
        return ""
    kept = [any(column) for column in zip(*rows, strict=True)]
    headings, *rows = (list(compress(line, kept)) for line in (headings, *rows))
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def tables(everything):
    races = [_race_row(each) for each in everything if isinstance(each.workload, Race)]
    latencies = [
        row for each in everything if each.workload.name == "request" for row in _latency_rows(each)
    ]
    bounds = [_bound_row(each) for each in everything if isinstance(each.workload, Bound)]
    parts = [
        _table(
            [
                "Messages a second",
                "moonlink",
                "Fastest rival",
                "Ratio (quartiles)",
                "Target",
                "Against the baseline",
                "Others",
            ],
            races,
        ),
        _table(["`request`, one at a time", "p50", "p99"], latencies),
        _table(["moonlink alone", "Measured", "Range", "At most", "The baseline"], bounds),
    ]
    return "\n\n".join(filter(None, parts))


def conditions(options, broker_versions):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    software = [*sorted(broker_versions), *(f"{name} {version(name)}" for name in PACKAGES)]
    return (
        f"- Hardware: {model[1] if model else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, {gibibytes:.0f} GiB, {platform.system()}.\n"
        f"- Software: {platform.python_implementation()} {platform.python_version()}, "
        f"{', '.join(software)}.\n"
        f"- Rounds: {options.rounds}, of about {options.seconds:g} s for each contestant."
        + (f" The baseline is commit {options.against}." if options.against else "")
    )


def replace_results(page, text):
    before, rest = page.read_text(encoding="utf-8").split(BEGIN)
    _, after = rest.split(END)
    page.write_text(f"{before}{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")
