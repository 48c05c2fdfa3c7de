"""Measures contenders in turns, so that a change in the machine's speed touches all alike."""

from collections.abc import Mapping

import click
import grpc

from loadtest import report
from loadtest.clients import MeasurementError, Sample
from loadtest.contenders import Contender
from loadtest.ratios import Cell
from loadtest.rows import Row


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
