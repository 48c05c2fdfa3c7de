"""What a metric is, and the sums behind a histogram."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from operator import add
from typing import NamedTuple

Labels = tuple[str, ...]


class Metric(NamedTuple):
    """A counter, or with `buckets` a histogram. `name` is exactly what Prometheus shows."""

    name: str
    help: str
    labels: Labels = ()
    buckets: Sequence[float] = ()


class Histogram:
    """`counts` is not cumulative, and its last place is for values above every bound."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def add(self, counts: Sequence[int], total: float) -> None:
        self.counts = list(map(add, self.counts, counts))
        self.sum += total

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def mean(self) -> float | None:
        return self.sum / count if (count := self.count) else None

    def quantile(self, share: float) -> float | None:
        """Interpolated within its bucket, as Prometheus does."""
        rank = share * self.count
        if not rank:
            return None
        for (low, high), count in zip(pairwise((0, *self.bounds)), self.counts, strict=False):
            if rank <= count:
                return low + (high - low) * rank / count
            rank -= count
        return self.bounds[-1]


def fold(values: Sequence[float], bounds: Sequence[float]) -> tuple[list[int], float]:
    """Arguments for `Histogram.add`. Sorting keeps the work per value out of Python."""
    ordered = sorted(values)
    edges = (0, *(bisect_right(ordered, bound) for bound in bounds), len(ordered))
    return [high - low for low, high in pairwise(edges)], sum(ordered)
