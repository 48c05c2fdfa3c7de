"""Each application's traffic in the last few seconds."""

import time
from collections import Counter, deque
from collections.abc import Callable
from itertools import accumulate
from typing import Any, NamedTuple

from gateway.admin import faults
from gateway.control.child_messages import Measurements
from gateway.telemetry.metric import Histogram
from gateway.telemetry.metrics import METRICS

WINDOW_SECONDS = 10.0
_SHORTEST_SPAN = 2.0
_REPORT_SECONDS = 0.5
MAX_REPORTS = 4096
PHASES = ("total", "queue", "replica", "overhead")


def span_of(age: float) -> float:
    """The seconds that reports cover, given the age of the oldest."""
    return min(max(age + _REPORT_SECONDS, _SHORTEST_SPAN), WINDOW_SECONDS)


class Traffic:
    def __init__(self, seconds: float = WINDOW_SECONDS) -> None:
        self.seconds = seconds  # shorter than the window if the traffic has just begun
        self.errors = self.client_errors = 0
        self.phases = {name: Histogram(METRICS[name].buckets) for name in PHASES}
        self.intervals: list[tuple[float, float]] = []  # a sample: when it ended, how long it took

    @property
    def requests(self) -> int:
        return self.phases["total"].count

    @property
    def server_errors(self) -> int:
        return self.errors - self.client_errors

    @property
    def mean_at_once(self) -> float:
        return self.phases["total"].sum / self.seconds

    @property
    def most_at_once(self) -> int:
        steps = [step for end, took in self.intervals for step in ((end - took, 1), (end, -1))]
        return max(accumulate(change for _, change in sorted(steps)), default=0)


class _Report(NamedTuple):
    at: float
    phases: list[Any]
    errors: dict[str, int]
    client_errors: Counter[str]
    intervals: Any


class Recent:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: deque[_Report] = deque(maxlen=MAX_REPORTS)
        self._seen_at: dict[str, float] = {}

    def add(self, report: Measurements) -> None:
        phases = [entry for entry in report.histograms if entry[0] in PHASES]
        clients = Counter[str]()
        for name, labels, count in report.counts:
            if name in faults.ERROR_METRICS and faults.is_clients(labels):
                clients[labels[0]] += int(count)
        if phases or report.errors:
            now = self._clock()
            self._reports.append(_Report(now, phases, report.errors, clients, report.intervals))
            self._seen_at.update(dict.fromkeys(report.intervals, now))
        self._expire()

    def applications(self) -> list[str]:
        """Those that have had traffic within the window."""
        cutoff = self._clock() - WINDOW_SECONDS
        self._seen_at = {app: at for app, at in self._seen_at.items() if at >= cutoff}
        return list(self._seen_at)

    def by_application(self) -> dict[str, Traffic]:
        self._expire()
        now = self._clock()
        found: dict[str, Traffic] = {}
        for at, phases, errors, client_errors, intervals in self._reports:
            for app in {*errors, *(labels[0] for _, labels, _, _ in phases)} - found.keys():
                found[app] = Traffic(span_of(now - at))
            for name, (app,), counts, total in phases:
                found[app].phases[name].add(counts, total)
            for app, count in errors.items():
                found[app].errors += count
                found[app].client_errors += client_errors[app]
            for app, sample in intervals.items():
                found[app].intervals += sample
        return found

    def _expire(self) -> None:
        cutoff = self._clock() - WINDOW_SECONDS
        while self._reports and self._reports[0].at < cutoff:
            self._reports.popleft()
