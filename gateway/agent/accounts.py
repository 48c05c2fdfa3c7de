"""Serve's own metrics and access log for the agent's calls. Runs on the system loop."""

import asyncio
import contextlib
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ray.serve import context as serve_context

from .call import Call
from .host import Host

# A handle's router has a thread of its own, and may register a call after its caller's end.
_CHILD_SWEEP_PAUSES = (0.25, 2.0)
# Enough to be cheaper than one by one, and too few to hold up the next request for long.
_SUCCESSES_AT_ONCE = 32


class Accounts:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._metrics = metrics = host.metrics
        parameters = inspect.signature(metrics.record_request_metrics).parameters
        self._no_error = {"is_error" if "is_error" in parameters else "was_error": False}
        self._unassigned_children = serve_context._get_requests_pending_assignment
        self._running_children = serve_context._get_in_flight_requests
        self._logging_of: Any = None
        self._logs_access = True
        self._successes: list[tuple[str, float]] = []
        self._export: Callable[[], None] | None = None
        with contextlib.suppress(AttributeError):  # Requests are served as well without it.
            if metrics._cached_metrics_enabled:
                self._export = metrics._report_cached_metrics

    def started(self) -> None:
        # Serve looks at the metadata only to tell whether a request came through HAProxy.
        self._metrics.inc_num_ongoing_requests(self._host.sample_metadata)

    def ended(self, call: Call, ms: float) -> None:
        self._metrics.dec_num_ongoing_requests(self._host.sample_metadata)
        error, call.error = call.error, None
        if error is None and not self._wants_access_log():
            # Serve would build the log record only to filter it out.
            self._successes.append((call.route, ms))
            if len(self._successes) >= _SUCCESSES_AT_ONCE:
                self.settle()
            return
        if isinstance(error, asyncio.CancelledError):
            self._cancel_children(call.metadata.internal_request_id, _CHILD_SWEEP_PAUSES)
        self._host.replica._record_errors_and_metrics(error, call.status or None, ms, call.metadata)

    def settle(self) -> None:
        """Hand over the successes. Also called a few times a second."""
        metrics, successes, self._successes = self._metrics, self._successes, []
        for route, ms in successes:
            metrics.record_request_metrics(route=route, latency_ms=ms, **self._no_error)
        # Left to its timer, Serve would stop this loop for milliseconds to export them all.
        if successes and self._export is not None:
            self._export()

    def _cancel_children(self, request_id: str, pauses: Sequence[float]) -> None:
        """Cancel a request's calls to other deployments, now and again after each pause."""
        for task in list(self._unassigned_children(request_id).values()):
            task.get_loop().call_soon_threadsafe(task.cancel)
        for call in list(self._running_children(request_id).values()):
            call.cancel()
        if pauses:
            self._host.system_loop.call_later(
                pauses[0], self._cancel_children, request_id, pauses[1:]
            )

    def _wants_access_log(self) -> bool:
        config = self._host.replica._deployment_config
        if config is not self._logging_of:
            self._logging_of = config
            self._logs_access = dict(config.logging_config or {}).get("enable_access_log", True)
        return self._logs_access
