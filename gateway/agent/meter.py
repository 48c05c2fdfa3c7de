"""Measures a replica for the status. It needs no link: a bridge reads it through Ray.

It runs in a few replicas of each deployment of a composed application, with or without an agent,
and removes itself when no bridge reads it.
"""

import contextvars
import time
from collections import deque
from typing import Any

from ..ray_compat.replica.adapter import ReplicaAdapter
from ..ray_compat.replica.call_timing import CallTiming, uses_handles
from ..ray_compat.replica.parts import adapt, system_loop_of
from . import stats
from .stats import WINDOW_SECONDS, ReplicaStats

_LEASE_SECONDS = 600.0

Totals = dict[tuple[Any, str], float]  # by callee, or None for the replica itself, and by name


class Meter:
    """Runs on the system loop. `reading` is replaced each second, and never changed."""

    def __init__(self, adapter: ReplicaAdapter, timing: CallTiming) -> None:
        self.reading: dict[str, Any] | None = None
        self.read_at = time.monotonic()
        self.removed = False
        self._loop = adapter.system_loop
        self._timing = timing
        self._stats = ReplicaStats(adapter)
        self._carried_before = {key: t.carried for key, t in stats.by_callee.copy().items()}
        self._totals = deque([(time.monotonic(), self._add_up())], maxlen=WINDOW_SECONDS + 1)
        self._loop.call_later(1, self._tick)

    def _tick(self) -> None:
        now = time.monotonic()
        if now - self.read_at > _LEASE_SECONDS:
            self.removed = True
            self._stats.close()
            self._timing.close()
            return
        self._loop.call_later(1, self._tick)
        self._totals.append((now, self._add_up()))
        (began, first), (_, last) = self._totals[0], self._totals[-1]
        seconds = max(now - began, WINDOW_SECONDS)
        rates: dict[Any, dict[str, Any]] = {}
        for (whose, name), total in last.items():
            rates.setdefault(whose, {})[name] = (total - first.get((whose, name), 0)) / seconds
        for callee, tally in stats.by_callee.copy().items():
            rates.setdefault(callee, {})["counts"] = {"": tally.carried, **tally.not_carried}
            rates[callee]["unreachable"] = tally.unreachable
        self.reading = {"stats": self._stats.sample(), "served": rates.pop(None), "calls": rates}

    def _add_up(self) -> Totals:
        timing = self._timing
        totals: Totals = {
            (None, "per_second"): timing.served,
            (None, "errors_per_second"): timing.failed,
            (None, "busy"): timing.served_seconds,
        }
        for callee, (calls, queued, running) in timing.handle_calls().items():
            tally = stats.by_callee.get(callee)
            carried = tally.carried if tally else 0
            totals[callee, "per_second"] = calls
            totals[callee, "carried_per_second"] = carried - self._carried_before.get(callee, 0)
            totals[callee, "open"] = queued + running
            totals[callee, "queued"] = queued
        return totals


_meter: Meter | None = None
_error: Exception | None = None


def read(actor: Any) -> dict[str, Any] | None:
    """The last five seconds. The first call starts the meter, and gets None. Any thread."""
    if _error is not None:
        raise _error.with_traceback(None)  # Otherwise each reading would lengthen its traceback.
    if _meter is None or _meter.removed:
        # An empty context, so that the timers inherit nothing from the bridge's call.
        system_loop_of(actor).call_soon_threadsafe(_start, actor, context=contextvars.Context())
        return None
    _meter.read_at = time.monotonic()
    return _meter.reading


def calls_others(actor: Any) -> bool:
    """Serve knows only the handles that a replica had when it started."""
    return bool(stats.by_callee) or uses_handles(actor)


def _start(actor: Any) -> None:
    global _meter, _error
    if _meter is None or _meter.removed:
        try:
            _meter = Meter(adapt(actor), CallTiming(actor))
        except Exception as error:
            _error = error
