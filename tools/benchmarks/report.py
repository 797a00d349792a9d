"""Turns the rounds into medians and ratios, as Markdown that also reads in a terminal."""

import os
import platform
import re
from collections import defaultdict
from importlib.metadata import version
from itertools import compress
from pathlib import Path
from statistics import median, quantiles

from .contestants import BASELINE, OURS, WITHOUT_C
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
        rivals = [name for name in self.finishers if name not in OURS]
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


def _race_row(standings):
    fastest = standings.fastest_rival
    others = [
        f"{name} {score}"
        for name in standings.workload.arena.rivals
        if name != fastest and (score := _score(standings, name))
    ]
    return [
        standings.workload.title,
        _score(standings, "moonlink"),
        _spread(standings.ratios("moonlink", fastest)),
        _score(standings, WITHOUT_C),
        _spread(standings.ratios(WITHOUT_C, fastest)),
        f"{fastest} {_score(standings, fastest)}" if fastest else "",
        ", ".join(others),
    ]


def _latency_rows(standings):
    for name in standings.finishers:
        if name != BASELINE:
            rounds = [result.figures for result in standings.rounds[name]]
            cuts = (median(each[cut] for each in rounds) for cut in ("p50", "p99"))
            title = f"moonlink {name}" if name == WITHOUT_C else name
            yield [title, *(f"{seconds * 1e6:,.0f} µs" for seconds in cuts)]


def _figure(standings, name):
    if name in standings.failures:
        return "failed"
    figures = standings.rounds[name]
    return f"{median(figures):.3g}{standings.workload.unit}" if figures else ""


def _table(headings, rows):
    if not rows:
        return ""
    kept = [any(column) for column in zip(*rows, strict=True)]
    headings, *rows = (list(compress(line, kept)) for line in (headings, *rows))
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    lines = [headings, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths))} |" for line in lines)


def _of_kind(kind, everything):
    return [each for each in everything if isinstance(each.workload, kind)]


def tables(everything):
    """Return the tables of the manual."""
    latencies = [
        row for each in everything if each.workload.name == "request" for row in _latency_rows(each)
    ]
    parts = [
        _table(
            [
                "Messages a second",
                *("moonlink", "Ratio (quartiles)", "Without C", "Ratio (quartiles)"),
                *("Fastest rival", "Others"),
            ],
            [_race_row(each) for each in _of_kind(Race, everything)],
        ),
        _table(["`request`, one at a time", "p50", "p99"], latencies),
        _table(
            ["moonlink alone", "Measured"],
            [[s.workload.title, _figure(s, "moonlink")] for s in _of_kind(Bound, everything)],
        ),
    ]
    return "\n\n".join(filter(None, parts))


def against_baseline(everything, commit):
    """Return the tables that show whether anything has got worse since a commit."""
    races = [
        [each.workload.title, *(_spread(each.ratios(name, BASELINE)) for name in OURS[:2])]
        for each in _of_kind(Race, everything)
    ]
    bounds = [
        [each.workload.title, _figure(each, "moonlink"), _figure(each, BASELINE)]
        for each in _of_kind(Bound, everything)
    ]
    parts = [
        _table([f"Rate against {commit}", "moonlink", "Without C"], races),
        _table(["moonlink alone", "Now", f"At {commit}"], bounds),
    ]
    return "\n\n".join(filter(None, parts))


def over_their_limits(everything):
    return [
        f"{each.workload.name} (over {each.workload.limit:g}{each.workload.unit})"
        for each in _of_kind(Bound, everything)
        if each.rounds["moonlink"] and median(each.rounds["moonlink"]) > each.workload.limit
    ]


def conditions(everything, options, broker_versions):
    counts = [max(map(len, each.rounds.values()), default=0) for each in _of_kind(Race, everything)]
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gibibytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    ran = {name for each in everything for name in each.rounds} | {"moonlink", "trio", "uvloop"}
    used = [name for name in PACKAGES if name in ran]
    software = [*sorted(broker_versions), *(f"{name} {version(name)}" for name in used)]
    fewest, most = min(counts, default=0), max(counts, default=0)
    return (
        f"- Hardware: {model[1] if model else platform.machine()}, "
        f"{len(os.sched_getaffinity(0))} cores, {gibibytes:.0f} GiB, {platform.system()}.\n"
        f"- Software: {platform.python_implementation()} {platform.python_version()}, "
        f"{', '.join(software)}.\n"
        f"- Rounds: {fewest if fewest == most else f'{fewest} to {most}'} for each workload, "
        f"of about {options.seconds:g} s for each contestant."
    )


def replace_results(page, text):
    before, rest = page.read_text(encoding="utf-8").split(BEGIN)
    _, after = rest.split(END)
    page.write_text(f"{before}{BEGIN}\n\n{text}\n\n{END}{after}", encoding="utf-8")
