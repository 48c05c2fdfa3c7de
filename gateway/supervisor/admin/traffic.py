"""Adds up the workers' reports: totals since the start, and the traffic of the last seconds."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any, NamedTuple

from gateway.control.messages import FailedRequest, Measurements
from gateway.telemetry.metrics import (
    CALLER_REQUESTS,
    CALLER_TOKENS,
    METRICS,
    TIME_TO_FIRST_TOKEN,
    Histogram,
    Labels,
)
from gateway.telemetry.recorder import LAST_ERRORS, kind_of_error

WINDOW_SECONDS = 10.0
_SHORTEST_SPAN = 2.0
_REPORT_SECONDS = 0.5
MAX_REPORTS = 4096
PHASES = ("total", "queue", "replica", "overhead")
MAX_SERIES = 5000  # of one metric
_FORGET_SECONDS = 3600.0
_TOP_CALLERS = 10
_RATES = ("requests", "input_tokens", "output_tokens")

ERROR_METRICS = ("http_errors", "grpc_errors")

ERROR_KINDS = ("client_errors", "server_errors", "clients_left")


def count_errors(series: Iterable[tuple[Labels, float]]) -> dict[str, Counter[str]]:
    """By application and kind, from series of `ERROR_METRICS`, whose labels end with the code."""
    errors: dict[str, Counter[str]] = {}
    for labels, count in series:
        errors.setdefault(labels[0], Counter())[kind_of_error(labels[-1])] += int(count)
    return errors


class Totals:
    """Counters and histograms since the gateway started. They outlive any one worker."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.series: dict[str, dict[Labels, Any]] = {name: {} for name in METRICS}
        self.last_errors = defaultdict[str, deque[FailedRequest]](lambda: deque(maxlen=LAST_ERRORS))
        self._clock = clock
        self._changed_at: dict[str, dict[Labels, float]] = {name: {} for name in METRICS}

    def add(self, report: Measurements) -> None:
        for error in report.last_errors:
            self.last_errors[error.application].append(error)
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


def span_of(age: float) -> float:
    """The seconds that reports cover, given the age of the oldest."""
    return min(max(age + _REPORT_SECONDS, _SHORTEST_SPAN), WINDOW_SECONDS)


class Traffic:
    """One application's requests in the last seconds."""

    def __init__(self, seconds: float = WINDOW_SECONDS) -> None:
        self.seconds = seconds  # shorter than the window if the traffic has just begun
        self.errors = Counter[str]()  # by their kind, of `ERROR_KINDS`
        self.phases = {name: Histogram(METRICS[name].buckets) for name in PHASES}
        self.intervals: list[tuple[float, float]] = []  # a sample: when it ended, how long it took

    @property
    def requests(self) -> int:
        return self.phases["total"].count

    @property
    def server_errors(self) -> int:
        return self.errors["server_errors"]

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
    errors: dict[str, Counter[str]]
    intervals: Any


class Recent:
    """Keeps the reports of the last `WINDOW_SECONDS`."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: deque[_Report] = deque(maxlen=MAX_REPORTS)
        self._seen_at: dict[str, float] = {}

    def add(self, report: Measurements) -> None:
        phases = [entry for entry in report.histograms if entry[0] in PHASES]
        errors = count_errors(
            (labels, n) for name, labels, n in report.counts if name in ERROR_METRICS
        )
        if phases or errors:
            now = self._clock()
            self._reports.append(_Report(now, phases, errors, report.intervals))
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
        for at, phases, errors, intervals in self._reports:
            for app in {*errors, *(labels[0] for _, labels, _, _ in phases)} - found.keys():
                found[app] = Traffic(span_of(now - at))
            for name, (app,), counts, total in phases:
                found[app].phases[name].add(counts, total)
            for app, kinds in errors.items():
                found[app].errors += kinds
            for app, sample in intervals.items():
                found[app].intervals += sample
        return found

    def _expire(self) -> None:
        cutoff = self._clock() - WINDOW_SECONDS
        while self._reports and self._reports[0].at < cutoff:
            self._reports.popleft()


class ModelUsage:
    """The last seconds of model traffic, by model and by caller."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._reports: deque[tuple[float, list[Any], list[Any]]] = deque(maxlen=MAX_REPORTS)

    def add(self, report: Measurements) -> None:
        counts = [c for c in report.counts if c[0] in (CALLER_REQUESTS.name, CALLER_TOKENS.name)]
        waits = [h for h in report.histograms if h[0] == TIME_TO_FIRST_TOKEN.name]
        if counts or waits:
            self._reports.append((self._clock(), counts, waits))
        self._expire()

    def summary(self) -> dict[str, Any]:
        """The status document's `models` and `top_callers`."""
        self._expire()
        models = defaultdict[tuple[str, str], Counter[str]](Counter)
        callers = defaultdict[str, Counter[str]](Counter)
        first_token = defaultdict[tuple[str, str], Histogram](
            lambda: Histogram(TIME_TO_FIRST_TOKEN.buckets)
        )
        for _, counts, waits in self._reports:
            for name, (app, model, caller, kind), amount in counts:
                rate = "requests" if name == CALLER_REQUESTS.name else f"{kind}_tokens"
                models[app, model][rate] += amount
                callers[caller][rate] += amount
            for _, (app, _, model), buckets, total in waits:
                first_token[app, model].add(buckets, total)
        seconds = span_of(self._clock() - self._reports[0][0]) if self._reports else WINDOW_SECONDS
        busiest = sorted(callers.items(), key=lambda item: _weight(item[1]), reverse=True)
        return {
            "models": [
                {"application": app, "name": model, **_rates(sums, seconds)}
                | _percentiles(first_token[app, model])
                for (app, model), sums in sorted(models.items())
            ],
            "top_callers": [
                {"name": name, **_rates(sums, seconds)} for name, sums in busiest[:_TOP_CALLERS]
            ],
        }

    def _expire(self) -> None:
        cutoff = self._clock() - WINDOW_SECONDS
        while self._reports and self._reports[0][0] < cutoff:
            self._reports.popleft()


def _weight(sums: Counter[str]) -> tuple[int, int]:
    return sums["input_tokens"] + sums["output_tokens"], sums["requests"]


def _rates(sums: Counter[str], seconds: float) -> dict[str, Any]:
    return {f"{name}_per_second": round(sums[name] / seconds, 2) for name in _RATES}


def _percentiles(waits: Histogram) -> dict[str, Any]:
    found = {"p50": waits.quantile(0.5), "p99": waits.quantile(0.99)}
    return {f"first_token_{p}_ms": s and round(s * 1000, 3) for p, s in found.items()}
