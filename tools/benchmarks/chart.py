"""One bar for each race: moonlink's rate over the fastest rival's."""

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import NullLocator

from .workloads import TIMES

FASTER, SLOWER, INK, GRID = "#0969da", "#d1570a", "#1f2328", "#d8dee4"
STYLE = {
    "font.size": 10,
    "text.color": INK,
    "figure.constrained_layout.h_pad": 0.12,
    "figure.constrained_layout.w_pad": 0.15,
    "svg.hashsalt": "moonlink",  # The same figures then give the same file.
}


def draw(races, path):
    with matplotlib.rc_context(STYLE):
        # An opaque ground of its own keeps it legible on a dark page.
        figure = Figure((8.5, 1.5 + 0.29 * len(races)), facecolor="white", layout="constrained")
        figure.suptitle("moonlink's rate against the fastest rival's", fontweight="bold")
        axes = figure.subplots()
        for row, standings in enumerate(races):
            _draw_race(axes, row, standings)
        _draw_axes(axes, races)
        keys = [Patch(color=FASTER, label="faster"), Patch(color=SLOWER, label="slower")]
        figure.legend(handles=keys, loc="outside lower center", ncols=3, frameon=False)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_race(axes, row, standings):
    ratio = standings.ratio
    axes.barh(row, ratio - 1, left=1, height=0.62, color=FASTER if ratio >= 1 else SLOWER)
    axes.annotate(
        f"{ratio:.2f}{TIMES} {standings.fastest_rival}",
        (1.02, row),
        xycoords=axes.get_yaxis_transform(),
        verticalalignment="center",
    )


def _draw_axes(axes, races):
    # On a logarithmic scale, half as fast is as long a bar as twice as fast.
    axes.set_xscale("log", base=2)
    marks = [each.ratio for each in races]
    low, high = min(0.5, *marks) / 1.1, max(2, *marks) * 1.1
    ticks = [2**power for power in range(-8, 9) if low <= 2**power <= high]
    axes.set_xticks(ticks, [f"{tick:g}{TIMES}" for tick in ticks])
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set_yticks(range(len(races)), [each.workload.title.replace("`", "") for each in races])
    axes.set(xlim=(low, high), ylim=(len(races) - 0.4, -0.6), axisbelow=True)
    axes.grid(axis="x", color=GRID)
    axes.axvline(1, color=INK, linewidth=1)
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)
