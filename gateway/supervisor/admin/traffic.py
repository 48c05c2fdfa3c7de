"""Adds up the workers' reports: totals since the start, and the traffic of the last seconds."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable
from itertools import accumulate
from typing import Any

from gateway.control.messages import FailedRequest, Labels, Measurements
from gateway.telemetry.metrics import (
    CALLER_REQUESTS,
    CALLER_TOKENS,
    METRICS,
    TIME_TO_FIRST_TOKEN,
    Histogram,
)
from gateway.telemetry.recorder import LAST_ERRORS, kind_of_error

_WINDOW_SECONDS = 10.0
_SHORTEST_SPAN = 2.0
_REPORT_SECONDS = 0.5
_MAX_REPORTS = 4096
MAX_SERIES = 5000  # of one metric
_FORGET_SECONDS = 3600.0
_TOP_CALLERS = 10

_PHASES = ("total", "queue", "replica", "overhead")
ERROR_METRICS = ("http_errors", "grpc_errors")
ERROR_KINDS = ("client_errors", "server_errors", "clients_left")
MODEL_RATES = ("requests", "input_tokens", "output_tokens")
# The metrics that `Recent` keeps.
_OF_REQUESTS = (*_PHASES, *ERROR_METRICS)
_OF_MODELS = (CALLER_REQUESTS.name, CALLER_TOKENS.name, TIME_TO_FIRST_TOKEN.name)


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else round(seconds * 1000, 3)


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


class Traffic:
    """One application's requests in the last seconds."""

    def __init__(self, seconds: float = _WINDOW_SECONDS) -> None:
        self.seconds = seconds  # shorter than the window if the traffic has just begun
        self.errors = Counter[str]()  # by their kind, of `ERROR_KINDS`
        self.phases = {name: Histogram(METRICS[name].buckets) for name in _PHASES}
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


class Recent:
    """The reports of the last `_WINDOW_SECONDS`, added up by application or by model."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # Each with the time at which it arrived.
        self._requests: deque[tuple[float, Measurements]] = deque(maxlen=_MAX_REPORTS)
        self._models: deque[tuple[float, Measurements]] = deque(maxlen=_MAX_REPORTS)
        self._seen_at: dict[str, float] = {}

    def add(self, report: Measurements) -> None:
        now = self._clock()
        for reports, names in ((self._requests, _OF_REQUESTS), (self._models, _OF_MODELS)):
            counts = [entry for entry in report.counts if entry[0] in names]
            histograms = [entry for entry in report.histograms if entry[0] in names]
            if counts or histograms:
                reports.append((now, Measurements(counts, histograms, report.intervals)))
        self._seen_at.update(dict.fromkeys(report.intervals, now))
        self._expire()

    def applications(self) -> list[str]:
        """Those that have had traffic within the window."""
        cutoff = self._clock() - _WINDOW_SECONDS
        self._seen_at = {app: at for app, at in self._seen_at.items() if at >= cutoff}
        return list(self._seen_at)

    def by_application(self) -> dict[str, Traffic]:
        self._expire()
        found: dict[str, Traffic] = {}
        for at, report in self._requests:
            errors = count_errors((labels, count) for _, labels, count in report.counts)
            timed = {app for _, (app,), _, _ in report.histograms}
            for app in {*errors, *timed} - found.keys():
                found[app] = Traffic(self._span_since(at))
            for phase, (app,), counts, total in report.histograms:
                found[app].phases[phase].add(counts, total)
            for app, kinds in errors.items():
                found[app].errors += kinds
            for app, sample in report.intervals.items():
                found[app].intervals += sample
        return found

    def model_usage(self) -> dict[str, Any]:
        """The status document's `models` and `top_callers`."""
        self._expire()
        models = defaultdict[tuple[str, str], Counter[str]](Counter)
        callers = defaultdict[str, Counter[str]](Counter)
        first_token = defaultdict[tuple[str, str], Histogram](
            lambda: Histogram(TIME_TO_FIRST_TOKEN.buckets)
        )
        for _, report in self._models:
            for name, (app, model, caller, kind), amount in report.counts:
                rate = "requests" if name == CALLER_REQUESTS.name else f"{kind}_tokens"
                models[app, model][rate] += int(amount)
                callers[caller][rate] += int(amount)
            for _, (app, _, model), counts, total in report.histograms:
                first_token[app, model].add(counts, total)
        seconds = self._span_since(self._models[0][0]) if self._models else _WINDOW_SECONDS
        busiest = sorted(callers.items(), key=lambda item: _weight(item[1]), reverse=True)
        return {
            "models": [
                {
                    "application": app,
                    "name": model,
                    **_rates(sums, seconds),
                    "first_token_p50_ms": milliseconds(first_token[app, model].quantile(0.5)),
                    "first_token_p99_ms": milliseconds(first_token[app, model].quantile(0.99)),
                }
                for (app, model), sums in sorted(models.items())
            ],
            "top_callers": [
                {"name": name, **_rates(sums, seconds)} for name, sums in busiest[:_TOP_CALLERS]
            ],
        }

    def _span_since(self, oldest_at: float) -> float:
        """The seconds that reports cover, given when the oldest of them arrived."""
        span = self._clock() - oldest_at + _REPORT_SECONDS
        return min(max(span, _SHORTEST_SPAN), _WINDOW_SECONDS)

    def _expire(self) -> None:
        cutoff = self._clock() - _WINDOW_SECONDS
        for reports in (self._requests, self._models):
            while reports and reports[0][0] < cutoff:
                reports.popleft()


def _weight(sums: Counter[str]) -> tuple[int, int]:
    return sums["input_tokens"] + sums["output_tokens"], sums["requests"]


def _rates(sums: Counter[str], seconds: float) -> dict[str, Any]:
    return {f"{name}_per_second": round(sums[name] / seconds, 2) for name in MODEL_RATES}
