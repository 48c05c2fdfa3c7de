"""Serve's own metrics and access log for the agent's calls. Runs on the system loop."""

import contextlib
import inspect
import logging
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import names
from .adapter import ServeRequest

if TYPE_CHECKING:
    from .access_log import AccessLog

logger = logging.getLogger("ray.serve")

# Enough to be cheaper than one by one, and too few to hold up the next request for long.
_SUCCESSES_AT_ONCE = 32


class ReplicaMetrics:
    """If a batch fails, Serve records each later request itself."""

    def __init__(self, replica: Any, blank_request: ServeRequest) -> None:
        self._replica = replica
        self._metrics = metrics = replica._metrics_manager
        # Serve's counters look at a request only to tell whether it came through HAProxy.
        self._blank_request = blank_request
        self._config: Any = None  # the one that `_logs_access` was read from
        self._logs_access = True
        self._successes: list[tuple[str, float]] = []
        self._access_log: AccessLog | None = None  # None if nothing is batched
        self._export: Callable[[], None] | None = None
        if names.REPLICA_METRICS.lost or names.BATCHED_RECORDS.lost:
            return
        from . import access_log

        self._access_log = access_log.AccessLog(replica)
        parameters = inspect.signature(metrics.record_request_metrics).parameters
        self._no_error = {"is_error" if "is_error" in parameters else "was_error": False}
        with contextlib.suppress(AttributeError):  # Without it, Serve's own timer exports.
            if metrics._cached_metrics_enabled:
                self._export = metrics._report_cached_metrics

    def logs_access(self) -> bool:
        if self._access_log is None:
            return True  # Each request then goes to Serve, which applies the setting.
        config = self._replica._deployment_config
        if config is not self._config:
            self._config = config
            self._logs_access = dict(config.logging_config or {}).get("enable_access_log", True)
        return self._logs_access

    def record_start(self) -> None:
        self._metrics.inc_num_ongoing_requests(self._blank_request)

    def record_success(self, route: str, ms: float) -> None:
        self._metrics.dec_num_ongoing_requests(self._blank_request)
        self._successes.append((route, ms))
        if len(self._successes) >= _SUCCESSES_AT_ONCE:
            self.flush()

    def record_end(self, request: Any, error: BaseException | None, status: str, ms: float) -> None:
        log = self._access_log
        if error is None and log is not None and log.is_batching:
            log.add(request, status, ms)
            self.record_success(request.route, ms)
            return
        self._metrics.dec_num_ongoing_requests(self._blank_request)
        if error is None and log is not None:
            log.record_through_serve(request, status, ms)
        elif not names.REPLICA_METRICS.lost:
            self.flush()  # so that the lines stay in order
            self._replica._record_errors_and_metrics(error, status or None, ms, request)

    def flush(self) -> None:
        metrics, successes, self._successes = self._metrics, self._successes, []
        try:
            for route, ms in successes:
                metrics.record_request_metrics(route=route, latency_ms=ms, **self._no_error)
            # Left to its timer, Serve would block this loop for milliseconds to export them all.
            if successes and self._export is not None:
                self._export()
            if self._access_log is not None:
                self._access_log.flush()
        except Exception:
            self._access_log = None
            logger.exception("The gateway's agent leaves its requests' metrics and log to Serve.")
