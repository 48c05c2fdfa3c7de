"""Markdown for the docs, and JSON under loadtest/results/."""

import datetime
import json
import os
import platform
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

import click

from loadtest.harness.clients import Sample
from loadtest.harness.ratios import Outcome, Samples, Target

RESULTS = Path(__file__).parents[1] / "results"
METRICS = {"rate": "req/s", "p50_ms": "median", "p99_ms": "p99"}


@dataclass(frozen=True)
class Figure:
    """One measurement, with at most one bound."""

    what: str
    value: float
    unit: str
    under: float | None = None
    at_least: float | None = None

    @property
    def cells(self) -> tuple[str, str, str, str]:
        measured = (self.what, f"{self.value:,.1f} {self.unit}")
        if self.under is not None:
            target, met = f"under {self.under:,g}", self.value < self.under
        elif self.at_least is not None:
            target, met = f"at least {self.at_least:,g}", self.value >= self.at_least
        else:
            return (*measured, "", "")
        return (*measured, target, "met" if met else "missed")

    def shown(self) -> "Figure":
        click.echo(": ".join(self.cells[:2]), err=True)
        return self


def number(value: float) -> str:
    """Three significant digits, or a whole number."""
    return f"{value:,.0f}" if abs(value) >= 99.95 or value == 0 else f"{value:#.3g}"


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [head, ["---"] * len(head), *rows]
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def machine() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return (
        f"{os.cpu_count()} cores ({model[1] if model else platform.machine()}), "
        f"Python {platform.python_version()}, Ray {version('ray')}"
    )


def save(name: str, results: Mapping[str, Any]) -> Path:
    RESULTS.mkdir(exist_ok=True)
    path = RESULTS / f"{name}.json"
    when = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    path.write_text(json.dumps({"time": when, "machine": machine(), **results}, indent=2) + "\n")
    click.echo(f"Wrote {path}", err=True)
    return path


def progress(place: str, sample: Sample) -> None:
    cpu = ", ".join(f"{role} {number(micros)}" for role, micros in sorted(sample.cpu_us.items()))
    click.echo(
        f"{place:<36}{number(sample.rate):>7}/s  p50 {number(sample.p50_ms)} ms  "
        f"p99 {number(sample.p99_ms)} ms  CPU µs: {cpu}"
        + (f"  {sample.failed} FAILED" if sample.failed else ""),
        err=True,
    )


def samples_table(samples: Samples, titles: Mapping[str, str], labels: Mapping[str, str]) -> str:
    lines, previous = [], None
    for (row, contender), rounds in samples.items():
        columns = zip(
            *((s.rate, s.p50_ms, s.p99_ms, sum(s.cpu_us.values())) for s in rounds), strict=True
        )
        medians = [number(statistics.median(column)) for column in columns]
        failed = sum(sample.failed for sample in rounds)
        lines.append([titles[row] if row != previous else "", labels[contender], *medians, failed])
        previous = row
    head = ["Work", "Server", "req/s", "Median ms", "p99 ms", "CPU µs a request", "Failed"]
    return table(head, lines)


def _bounds(target: Target) -> str:
    if target.at_least is None:
        return ""
    return f"{target.at_least:g}" + (f" to {target.at_most:.3g}" if target.at_most else "")


def outcomes_table(outcomes: Sequence[Outcome], titles: Mapping[str, str]) -> str:
    lines, previous = [], None
    for outcome in outcomes:
        target, row = outcome.target, outcome.target.subject[0]
        lines.append(
            [
                *(titles[row] if row != previous else "", target.title, METRICS[target.metric]),
                *(number(outcome.median), f"{number(outcome.lowest)} to {number(outcome.highest)}"),
                *(_bounds(target), outcome.verdict),
            ]
        )
        previous = row
    return table(["Work", "Against", "By", "Times better", "Spread", "Target", "Result"], lines)


def publish(
    name: str,
    samples: Samples,
    outcomes: Sequence[Outcome],
    titles: Mapping[str, str],
    labels: Mapping[str, str],
    method: str,
    more_tables: Sequence[str] = (),
) -> None:
    """Print the tables, and save them beside the JSON."""
    text = "\n".join(
        [
            f"{machine()}. {method}\n",
            samples_table(samples, titles, labels),
            outcomes_table(outcomes, titles),
            *more_tables,
        ]
    )
    click.echo(f"\n{text}")
    measured = [
        {"row": row, "contender": contender, "rounds": [asdict(sample) for sample in rounds]}
        for (row, contender), rounds in samples.items()
    ]
    results = {"method": method, "samples": measured, "ratios": [asdict(o) for o in outcomes]}
    save(name, results).with_suffix(".md").write_text(text)


def publish_figures(name: str, figures: Sequence[Figure], method: str) -> None:
    """Print the table and save it beside the JSON. A missed target fails the command."""
    lines = [figure.cells for figure in figures]
    text = f"{machine()}. {method}\n\n{table(['Case', 'Measured', 'Target', 'Result'], lines)}"
    click.echo(f"\n{text}")
    results = {"method": method, "figures": [asdict(figure) for figure in figures]}
    save(name, results).with_suffix(".md").write_text(text)
    if any(line[-1] == "missed" for line in lines):
        raise click.ClickException("A target was missed.")


def require_right_answers(samples: Samples, problems: Sequence[str]) -> None:
    if failed := sum(sample.failed for rounds in samples.values() for sample in rounds):
        problems = [*problems, f"{failed} requests failed or got a wrong answer."]
    if problems:
        raise click.ClickException("\n".join(problems))
