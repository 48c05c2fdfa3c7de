"""The comparison as a picture: a panel a row, a bar a contender."""

import math
import statistics
from collections.abc import Mapping
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

from loadtest.harness.contenders import LABELS
from loadtest.harness.ratios import Samples
from loadtest.harness.report import machine, number
from loadtest.harness.rows import Row

_COLOURS = {"gateway": "#1565c0", "haproxy": "#78838d", "stock": "#78838d", "uvicorn": "#cfd5da"}
_UNITS = {
    "rate": "requests a second, more is better",
    "p50_ms": "median latency in ms, less is better",
    "p99_ms": "p99 latency in ms, less is better",
}


def _panel(axes: Axes, row: Row, values: Mapping[str, list[float]]) -> None:
    for place, (contender, rounds) in enumerate(values.items()):
        median = statistics.median(rounds)
        axes.barh(place, median, 0.68, color=_COLOURS[contender])
        axes.hlines(place, min(rounds), max(rounds), color="#222222", linewidth=0.8)
        axes.text(max(rounds), place, f"  {number(median)}", va="center", fontsize=9)
    axes.set_yticks(range(len(values)), [LABELS[contender] for contender in values], fontsize=9)
    axes.set_ylim(len(_COLOURS) - 0.5, -0.6)
    axes.set_xlim(0, 1.25 * max(max(rounds) for rounds in values.values()))
    axes.set_title(row.title, loc="left", fontsize=10, fontweight="bold", pad=15)
    axes.text(0, 1.03, _UNITS[row.metric], transform=axes.transAxes, fontsize=8, color="#555555")
    axes.set_xticks([])
    axes.tick_params(length=0)
    axes.spines[:].set_visible(False)


def draw(samples: Samples, rows: Mapping[str, Row], path: Path) -> bool:
    """Returns False if no row has two contenders to compare."""
    panels = []
    for name, row in rows.items():
        values = {
            contender: [getattr(sample, row.metric) for sample in samples[name, contender]]
            for contender in _COLOURS
            if (name, contender) in samples
        }
        if len(values) > 1:
            panels.append((row, values))
    if not panels:
        return False
    columns = min(2, len(panels))
    lines = math.ceil(len(panels) / columns)
    layout = ConstrainedLayoutEngine(h_pad=0.12, w_pad=0.12)
    figure = Figure(figsize=(5 * columns, 1.7 * lines + 0.5), layout=layout)
    for place, (row, values) in enumerate(panels, 1):
        _panel(figure.add_subplot(lines, columns, place), row, values)
    note = f"Bars are medians; lines span the rounds.\n{machine()}."
    figure.supxlabel(note, fontsize=8, color="#555555")
    figure.savefig(path, dpi=130)
    return True
