"""Counters and histograms since the gateway started. They outlive any one worker."""

import time
from collections import Counter
from collections.abc import Callable
from typing import Any

from gateway.control.child_messages import Measurements
from gateway.telemetry.metric import Histogram, Labels
from gateway.telemetry.metrics import METRICS

MAX_SERIES = 5000  # of one metric
_FORGET_SECONDS = 3600.0


class Totals:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.series: dict[str, dict[Labels, Any]] = {name: {} for name in METRICS}
        self._clock = clock
        self._changed_at: dict[str, dict[Labels, float]] = {name: {} for name in METRICS}

    def add(self, report: Measurements) -> None:
        for name, labels, amount in report.counts:
            labels = self._place(name, labels)
            self.series[name][labels] = self.series[name].get(labels, 0) + amount
        for name, labels, counts, total in report.histograms:
            labels = self._place(name, labels)
            if labels not in self.series[name]:
                self.series[name][labels] = Histogram(METRICS[name].buckets)
            self.series[name][labels].add(counts, total)

    def by_application(self, *names: str) -> Counter[str]:
        sums = Counter[str]()
        for name in names:
            for labels, amount in self.series[name].items():
                sums[labels[0]] += amount
        return sums

    def _place(self, name: str, labels: Labels) -> Labels:
        """A full metric gives up a series that is long unused, or else lumps new ones together."""
        changed_at, now = self._changed_at[name], self._clock()
        if labels not in changed_at and len(changed_at) >= MAX_SERIES:
            oldest = next(iter(changed_at))
            if now - changed_at[oldest] > _FORGET_SECONDS:
                del changed_at[oldest], self.series[name][oldest]
            else:
                labels = ("other",) * len(labels)
        changed_at.pop(labels, None)
        changed_at[labels] = now
        return labels
