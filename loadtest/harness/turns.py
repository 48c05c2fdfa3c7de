"""Measures contenders in turns, so that a change in the machine's speed touches all alike."""

import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import TypeVar

import click
import grpc
import psutil

from loadtest.harness import report
from loadtest.harness.clients import MeasurementError, Sample
from loadtest.harness.contenders import Contender
from loadtest.harness.ratios import Cell
from loadtest.harness.rows import Row

# Runs two measurements in short turns, so that a change in the machine's speed touches both.

_CLIENTS = ("wrk", "h2load")
_TURN_SECONDS = 0.05

T = TypeVar("T")


def interleave(first: Callable[[], T], second: Callable[[], T], swapped: bool) -> tuple[T, T]:
    """Each must run one client, which gets half of the time. `swapped` starts the second first."""
    jobs = (first, second)
    with ThreadPoolExecutor(2) as threads:
        runs = {side: threads.submit(jobs[side]) for side in ((1, 0) if swapped else (0, 1))}
        _alternate_clients(list(runs.values()))
    return runs[0].result(), runs[1].result()


def _alternate_clients(runs: Sequence[Future[T]]) -> None:
    """Lets one client run at a time, until one ends. By themselves, they count in whole seconds."""
    found: list[psutil.Process] = []
    while len(found) < 2:
        if any(run.done() for run in runs):
            return
        time.sleep(0.005)
        with suppress(psutil.NoSuchProcess):
            found = [child for child in psutil.Process().children() if child.name() in _CLIENTS]
    active, resting = found
    with suppress(psutil.NoSuchProcess):
        while not any(run.done() for run in runs):
            resting.suspend()
            try:
                time.sleep(_TURN_SECONDS)
            finally:
                resting.resume()
            active, resting = resting, active


def take_turns(
    rows: Mapping[str, Row], contenders: Mapping[str, Contender], rounds: int, seconds: int
) -> tuple[dict[Cell, list[Sample]], list[str]]:
    """Also returns what could not be measured. That is left out, and the rest goes on."""
    samples: dict[Cell, list[Sample]] = {
        (name, key): [] for name, row in rows.items() for key in contenders if key in row.contenders
    }
    warm, problems = set(), []
    for turn in range(rounds):
        for name, row in rows.items():
            keys = [key for key in contenders if (name, key) in samples]
            for key in reversed(keys) if turn % 2 else keys:
                try:
                    if (kind := (key, type(row.load), row.load.apps)) not in warm:
                        contenders[key].warm_up(row.load)
                        warm.add(kind)
                    sample = contenders[key].measure(row.load, seconds)
                except (MeasurementError, grpc.RpcError) as error:
                    del samples[name, key]
                    problems.append(f"Could not measure {name} on {key}: {error}")
                    click.echo(problems[-1], err=True)
                else:
                    samples[name, key].append(sample)
                    report.progress(f"{turn + 1}/{rounds} {name} {key}", sample)
    return samples, problems
