"""Measures contenders in turns, so that a change in the machine's speed touches all alike."""

from collections.abc import Mapping

from loadtest import report
from loadtest.clients import Sample
from loadtest.contenders import Contender
from loadtest.ratios import Cell
from loadtest.rows import Row


def take_turns(
    rows: Mapping[str, Row], contenders: Mapping[str, Contender], rounds: int, seconds: int
) -> dict[Cell, list[Sample]]:
    samples: dict[Cell, list[Sample]] = {
        (name, key): [] for name, row in rows.items() for key in contenders if key in row.contenders
    }
    warm = set()
    for turn in range(rounds):
        for name, row in rows.items():
            keys = [key for key in contenders if key in row.contenders]
            for key in reversed(keys) if turn % 2 else keys:
                if (kind := (key, type(row.load), row.load.apps)) not in warm:
                    contenders[key].warm_up(row.load)
                    warm.add(kind)
                sample = contenders[key].measure(row.load, seconds)
                samples[name, key].append(sample)
                report.progress(f"{turn + 1}/{rounds} {name} {key}", sample)
    return samples
