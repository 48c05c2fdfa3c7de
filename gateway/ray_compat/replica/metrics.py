"""Serve's own metrics and access log for the agent's calls. Runs on the system loop.

Successful requests are recorded in batches, which costs less than Serve's way of one at a time.
"""

import contextlib
import inspect
import logging
import time
from collections.abc import Callable, Sequence
from logging.handlers import MemoryHandler, RotatingFileHandler
from typing import Any

from .. import names
from .adapter import ServeRequest

logger = logging.getLogger("ray.serve")

# A batch of this size saves most of the cost, and does not hold up the next request for long.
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
        self._access_log: BatchedAccessLog | None = None  # None if nothing is batched
        self._export: Callable[[], None] | None = None
        if names.REPLICA_METRICS.lost or names.BATCHED_RECORDS.lost:
            return
        self._access_log = BatchedAccessLog(replica)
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


class BatchedAccessLog:
    """Writes the access lines of successful requests in batches, with one write for each handler.

    Serve logs the first request itself, and batching starts only if we would have logged the same.
    Each line has the time at which its request ended, and passes Serve's filters and formatters.
    """

    def __init__(self, replica: Any) -> None:
        from ray._private.log import INTERNAL_TIMESTAMP_LOG_KEY
        from ray.serve._private import constants

        self._time_key = INTERNAL_TIMESTAMP_LOG_KEY
        self._route_key, self._id_key = constants.SERVE_LOG_ROUTE, constants.SERVE_LOG_REQUEST_ID
        self._logs_client = getattr(constants, "RAY_SERVE_LOG_CLIENT_ADDRESS", False)
        self.is_batching = False
        self._replica = replica
        self._has_compared = not all(
            hasattr(replica, name) for name in ("_access_log_context", "_ingress")
        )
        self._source = ("", 0, "")  # the file, line and function that Serve logs from
        self._entries: list[tuple[int, Any, str, float]] = []  # arguments for `_record`

    def record_through_serve(self, request: Any, status: str, ms: float) -> None:
        """Also records the request's metrics."""
        if self._has_compared or not logger.isEnabledFor(logging.INFO):
            self._replica._record_errors_and_metrics(None, status or None, ms, request)
            return
        self._has_compared = True

        def compare(record: logging.LogRecord) -> bool:
            # If we cannot make Serve's line, Serve goes on making it.
            with contextlib.suppress(Exception):
                if record.msg == self._message(request, status, ms):
                    self._source = (record.pathname, record.lineno, record.funcName)
                    self.is_batching = True
            return True

        logger.addFilter(compare)
        try:
            self._replica._record_errors_and_metrics(None, status or None, ms, request)
        finally:
            logger.removeFilter(compare)

    def add(self, request: Any, status: str, ms: float) -> None:
        if logger.isEnabledFor(logging.INFO):
            self._entries.append((time.time_ns(), request, status, ms))

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        if not entries:
            return
        records = [self._record(*entry) for entry in entries]
        if logger.propagate or logger.filters:
            for record in records:
                logger.handle(record)
            return
        for handler in logger.handlers:
            if handler.level <= logging.INFO:
                _handle_all(handler, records)

    def _record(self, at: int, request: Any, status: str, ms: float) -> logging.LogRecord:
        path, line, function = self._source
        message = self._message(request, status, ms)
        record = logger.makeRecord(
            logger.name, logging.INFO, path, line, message, (), None, function
        )
        record.relativeCreated -= 1000 * (record.created - at / 1e9)
        record.created, record.msecs = at / 1e9, float(at // 1_000_000 % 1000)
        fields = record.__dict__
        if self._time_key in fields:
            fields[self._time_key] = at
        fields.update(self._replica._access_log_context)
        fields[self._route_key] = request.route
        fields[self._id_key] = request.request_id
        return record

    def _message(self, request: Any, status: str, ms: float) -> str:
        route = request.route if self._replica._ingress and request.route else request.call_method
        message = f"{request._http_method or 'CALL'} {route} {status or 'OK'} {ms:.1f}ms"
        return f"{request._client} {message}" if self._logs_client and request._client else message


def _handle_all(handler: logging.Handler, records: Sequence[logging.LogRecord]) -> None:
    target: Any = handler.target if type(handler) is MemoryHandler else handler
    # Exact types, because a subclass may do anything with a record.
    if type(target) not in (logging.StreamHandler, RotatingFileHandler):
        for record in records:
            handler.handle(record)
        return
    passed = [record for record in records if handler.filter(record)]
    if target is not handler:
        handler.flush()  # The records that it holds are older than these.
        passed = [record for record in passed if target.filter(record)]
    try:
        if not _write_at_once(target, [target.format(record) for record in passed]):
            with target.lock:
                for record in passed:
                    target.emit(record)
    except Exception:
        target.handleError(records[0])


def _write_at_once(handler: Any, lines: Sequence[str]) -> bool:
    """False if the handler must get them one by one, so that it opens or rotates its file."""
    text = handler.terminator.join([*lines, ""])
    with handler.lock:
        stream, limit = handler.stream, getattr(handler, "maxBytes", 0)
        if stream is None or (limit and stream.tell() + len(text) >= limit):
            return False
        stream.write(text)
        handler.flush()
    return True
