"""The last few seconds of model traffic, by model and by caller."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable
from typing import Any

from gateway.admin.recent import MAX_REPORTS, WINDOW_SECONDS, span_of
from gateway.control.child_messages import Measurements
from gateway.telemetry.llm_metrics import CALLER_REQUESTS, CALLER_TOKENS, TIME_TO_FIRST_TOKEN
from gateway.telemetry.metric import Histogram

_TOP_CALLERS = 10
_RATES = ("requests", "input_tokens", "output_tokens")


class ModelUsage:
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
