"""Each application's traffic in the last few seconds."""

import time
from collections import deque
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from gateway.control.child_messages import Measurements
from gateway.telemetry.metric import Histogram
from gateway.telemetry.metrics import METRICS

WINDOW_SECONDS = 10.0
_SHORTEST_SPAN = 2.0
_REPORT_SECONDS = 0.5
_MAX_REPORTS = 4096
PHASES = ("total", "queue", "replica", "overhead")


class Traffic:
    def __init__(self, seconds: float = WINDOW_SECONDS) -> None:
        self.seconds = seconds  # shorter than the window if the traffic has just begun
        self.errors = 0
        self.phases = {name: Histogram(METRICS[name].buckets) for name in PHASES}
        self.intervals: list[tuple[float, float]] = []  # a sample: when it ended, how long it took

    @property
    def requests(self) -> int:
        return self.phases["total"].count

    @property
    def mean_at_once(self) -> float:
        return self.phases["total"].sum / self.seconds

    @property
    def most_at_once(self) -> int:
        steps = [step for end, took in self.intervals for step in ((end - took, 1), (end, -1))]
        return max(accumulate(change for _, change in sorted(steps)), default=0)


class Recent:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: deque[tuple[float, list[Any], Any, Any]] = deque(maxlen=_MAX_REPORTS)

    def add(self, report: Measurements) -> None:
        phases = [entry for entry in report.histograms if entry[0] in PHASES]
        if phases or report.errors:
            self._reports.append((self._clock(), phases, report.errors, report.intervals))
        self._expire()

    def by_application(self) -> dict[str, Traffic]:
        self._expire()
        now = self._clock()
        found: dict[str, Traffic] = {}
        for at, phases, errors, intervals in self._reports:
            for app in {*errors, *(labels[0] for _, labels, _, _ in phases)} - found.keys():
                span = now - at + _REPORT_SECONDS
                found[app] = Traffic(min(max(span, _SHORTEST_SPAN), WINDOW_SECONDS))
            for name, (app,), counts, total in phases:
                found[app].phases[name].add(counts, total)
            for app, count in errors.items():
                found[app].errors += count
            for app, sample in intervals.items():
                found[app].intervals += sample
        return found

    def _expire(self) -> None:
        cutoff = self._clock() - WINDOW_SECONDS
        while self._reports and self._reports[0][0] < cutoff:
            self._reports.popleft()
