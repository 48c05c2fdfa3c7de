"""The CPU that one request costs the worker and the replica, here and in another revision.

Each side has a cluster of its own, because a bridge installs its agent in every replica. In a round
the sides take turns of 50 ms, so a change in the machine's speed touches both alike. Two processes
with the same code also differ a little, so all are started afresh several times. `--against HEAD`
on a clean tree shows how much noise is left.
"""

import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import click

from loadtest.harness import apps, clients, report, usage
from loadtest.harness.clients import Load, MeasurementError
from loadtest.harness.contenders import Arena, Contender
from loadtest.harness.ratios import median_interval
from loadtest.harness.rows import ROWS
from loadtest.harness.turns import interleave
from tests.support import releases

# A title, the load, and the kind of gateway.
_CASES = {
    "noop": (ROWS["noop"].title, ROWS["noop"].load, "gateway"),
    "latency": (ROWS["latency"].title, ROWS["latency"].load, "gateway"),
    "keys": ("No-op HTTP with a key, 64 connections", ROWS["noop"].load, "keys"),
    "grpc": (ROWS["grpc"].title, ROWS["grpc"].load, "gateway"),
}
_PROCESSES = {"worker": "front", "replica": "handler"}

# By case and process: for each start, each round's microseconds here and in the other revision.
Costs = dict[tuple[str, str], list[list[tuple[float, float]]]]


def measure(contender: Contender, load: Load, seconds: int) -> dict[str, float]:
    """Microseconds of CPU a request, by process."""
    everything = contender.processes()
    watched = {}
    for name, role in _PROCESSES.items():
        found = [process for process in everything if usage.role(process) == role]
        if len(found) != 1:
            raise MeasurementError(f"Expected one {name}, and found {len(found)}.")
        watched[name] = found[0]
    before = {name: usage.exact_cpu_seconds(process) for name, process in watched.items()}
    sample = load.run(contender.address, seconds)
    if sample.failed:
        raise MeasurementError(f"{sample.failed} requests failed or got a wrong answer.")
    return {
        name: 1e6 * (usage.exact_cpu_seconds(process) - before[name]) / sample.answers
        for name, process in watched.items()
    }


def compare(
    theirs: Mapping[str, Any], cases: Sequence[str], starts: int, rounds: int, seconds: int
) -> Costs:
    costs: Costs = {(case, name): [] for case in cases for name in _PROCESSES}
    for start in range(starts):
        with ExitStack() as stack:
            arenas = [
                Arena(stack, {"plain": apps.plain}, stock_proxy=False, code=code)
                for code in ({}, theirs)
            ]
            kinds = sorted({_CASES[case][2] for case in cases})
            sides = {kind: [arena.start(kind) for arena in arenas] for kind in kinds}
            for case in cases:
                _, load, kind = _CASES[case]
                click.echo(f"Start {start + 1}/{starts}: {case}", err=True)
                for name, pairs in _run_rounds(sides[kind], load, rounds, seconds).items():
                    costs[case, name].append(pairs)
    return costs


def _run_rounds(
    sides: Sequence[Contender], load: Load, rounds: int, seconds: int
) -> dict[str, list[tuple[float, float]]]:
    for side in sides:
        side.warm_up(load)
    here, there = (partial(measure, side, load, seconds) for side in sides)
    pairs = defaultdict(list)
    for number in range(rounds):
        ours, theirs = interleave(here, there, swapped=number % 2 == 1)
        for name in _PROCESSES:
            pairs[name].append((ours[name], theirs[name]))
    return pairs


def _with_quartiles(values: Sequence[float]) -> str:
    low, middle, high = map(report.number, quantiles(values, method="inclusive"))
    return f"{middle} ({low} to {high})"


def tabulate(costs: Costs, revision: str) -> str:
    lines = []
    for (case, name), starts in costs.items():
        pairs = [pair for rounds in starts for pair in rounds]
        ratios = [ours / theirs for ours, theirs in pairs]
        interval = median_interval(ratios)
        lines.append(
            [
                *(_CASES[case][0], name, *map(_with_quartiles, zip(*pairs, strict=True))),
                f"{median(ratios):.3f}",
                "{:.3f} to {:.3f}".format(*interval) if interval else "too few rounds",
                ", ".join(f"{median(a / b for a, b in rounds):.3f}" for rounds in starts),
            ]
        )
    head = ["Work", "Process", "Here, µs", f"{revision}, µs", "Ratio", "95% interval", "By start"]
    return report.table(head, lines)


@click.command(help=__doc__)
@click.option("--against", "revision", metavar="REV", required=True, help="A git revision.")
@click.option("--case", "cases", type=click.Choice(list(_CASES)), multiple=True, default=[*_CASES])
@click.option("--starts", type=click.IntRange(1), default=3, help="Of all processes.")
@click.option("--rounds", type=click.IntRange(2), default=10, help="After each start.")
@click.option("--seconds", type=click.IntRange(1), default=2, help="Of each round.")
def main(revision: str, cases: Sequence[str], starts: int, rounds: int, seconds: int) -> None:
    cases = list(dict.fromkeys(cases))
    clients.require(*{"h2load" if case == "grpc" else "wrk" for case in cases})
    with tempfile.TemporaryDirectory() as folder:
        try:
            theirs = releases.unpack(revision, Path(folder))
        except releases.NoSuchRevision as error:
            raise click.ClickException(str(error)) from None
        costs = compare(theirs, cases, starts, rounds, seconds)
    method = (
        f"CPU a request: medians and quartiles of {starts} x {rounds} rounds of {seconds} s. "
        f"The ratio is the median of each round's own; above 1, {revision} is cheaper."
    )
    text = f"{report.machine()}. {method}\n\n{tabulate(costs, revision)}"
    click.echo(f"\n{text}")
    measured = [{"case": case, "process": name, "starts": v} for (case, name), v in costs.items()]
    results = {"method": method, "against": revision, "costs": measured}
    report.save("cost", results).with_suffix(".md").write_text(text)
