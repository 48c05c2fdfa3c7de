"""Ratios between samples of the same round, and whether they meet their targets."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from loadtest.harness.clients import Sample

Metric = Literal["rate", "p50_ms", "p99_ms"]
# A row's name and a contender's.
Cell = tuple[str, str]
Samples = Mapping[Cell, Sequence[Sample]]


@dataclass(frozen=True)
class Target:
    """How many times better `subject` must be than `peer`. With no bounds, it is only reported."""

    title: str
    metric: Metric
    subject: Cell
    peer: Cell
    at_least: float | None = None
    at_most: float | None = None


@dataclass(frozen=True)
class Outcome:
    target: Target
    median: float
    lowest: float
    highest: float
    verdict: Literal["met", "missed", "wrong answers", ""]


def times_better(metric: Metric, subject: Sample, peer: Sample) -> float:
    ratio: float = getattr(subject, metric) / getattr(peer, metric)
    return ratio if metric == "rate" else 1 / ratio


def judge(target: Target, samples: Samples) -> Outcome:
    rounds = list(zip(samples[target.subject], samples[target.peer], strict=True))
    ratios = [times_better(target.metric, subject, peer) for subject, peer in rounds]
    median = statistics.median(ratios)
    figures = (target, median, min(ratios), max(ratios))
    if any(subject.failed or peer.failed for subject, peer in rounds):
        return Outcome(*figures, "wrong answers")
    if target.at_least is None:
        return Outcome(*figures, "")
    met = target.at_least <= median <= (target.at_most or median)
    return Outcome(*figures, "met" if met else "missed")


def judge_all(targets: Sequence[Target], samples: Samples) -> list[Outcome]:
    """Leaves out the targets whose rows or contenders did not run."""
    return [judge(t, samples) for t in targets if t.subject in samples and t.peer in samples]


def median_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """The sign test's 95% confidence interval for the median. It takes at least six values."""
    count, outside, tail = len(values), 0, 1
    # `tail` counts the ways in which at most `outside` values fall on one side of the median.
    while 40 * tail <= 2**count:
        outside += 1
        tail += math.comb(count, outside)
    ordered = sorted(values)
    return (ordered[outside - 1], ordered[-outside]) if outside else None
