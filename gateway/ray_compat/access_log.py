"""Serve's access log for successful requests, written in batches. Runs on the system loop.

Each line has the time at which its request ended. It passes the same filters and formatters as
Serve's own, unless `plain_log` can tell what those would make of it.
"""

import contextlib
import logging
import time
from collections.abc import Sequence
from logging.handlers import MemoryHandler
from typing import Any

from ray._private.log import INTERNAL_TIMESTAMP_LOG_KEY
from ray.serve._private import constants

from . import plain_log

_logger = logging.getLogger("ray.serve")
_LOGS_CLIENT = getattr(constants, "RAY_SERVE_LOG_CLIENT_ADDRESS", False)
_NAMES = ("_access_log_context", "_ingress")

Entry = tuple[int, Any, str, float]  # the time in nanoseconds, the request, its status and its ms


class AccessLog:
    """Serve logs the first request itself. Batching starts if we would have logged the same."""

    def __init__(self, replica: Any) -> None:
        self.is_batching = False
        self._replica = replica
        self._has_compared = not all(hasattr(replica, name) for name in _NAMES)
        self._source = ("", 0, "")  # the file, line and function that Serve logs from
        self._entries: list[Entry] = []

    def record_through_serve(self, request: Any, status: str, ms: float) -> None:
        """Also records the request's metrics."""
        if self._has_compared or not _logger.isEnabledFor(logging.INFO):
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

        _logger.addFilter(compare)
        try:
            self._replica._record_errors_and_metrics(None, status or None, ms, request)
        finally:
            _logger.removeFilter(compare)

    def add(self, request: Any, status: str, ms: float) -> None:
        if _logger.isEnabledFor(logging.INFO):
            self._entries.append((time.time_ns(), request, status, ms))

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        if not entries:
            return
        if _logger.propagate or _logger.filters:
            for entry in entries:
                _logger.handle(self._record(*entry))
            return
        handlers = [handler for handler in _logger.handlers if handler.level <= logging.INFO]
        if formatter := plain_log.shared_formatter(handlers):
            lines = (
                (at, request.request_id, self._message(request, status, ms))
                for at, request, status, ms in entries
            )
            texts = plain_log.format_all(formatter, lines)
            for handler in handlers:
                self._write(handler, texts, entries)
        else:
            records = [self._record(*entry) for entry in entries]
            for handler in handlers:
                _handle_all(handler, records)

    def _write(self, handler: Any, texts: list[str], entries: list[Entry]) -> None:
        target = _flushed_target(handler)
        try:
            if not _write_at_once(target, texts):
                for entry in entries:
                    target.handle(self._record(*entry))
        except Exception:
            target.handleError(self._record(*entries[0]))

    def _record(self, at: int, request: Any, status: str, ms: float) -> logging.LogRecord:
        path, line, function = self._source
        message = self._message(request, status, ms)
        record = _logger.makeRecord(
            _logger.name, logging.INFO, path, line, message, (), None, function
        )
        record.relativeCreated -= 1000 * (record.created - at / 1e9)
        record.created, record.msecs = at / 1e9, float(at // 1_000_000 % 1000)
        fields = record.__dict__
        if INTERNAL_TIMESTAMP_LOG_KEY in fields:
            fields[INTERNAL_TIMESTAMP_LOG_KEY] = at
        fields.update(self._replica._access_log_context)
        fields[constants.SERVE_LOG_ROUTE] = request.route
        fields[constants.SERVE_LOG_REQUEST_ID] = request.request_id
        return record

    def _message(self, request: Any, status: str, ms: float) -> str:
        route = request.route if self._replica._ingress and request.route else request.call_method
        message = f"{request._http_method or 'CALL'} {route} {status or 'OK'} {ms:.1f}ms"
        return f"{request._client} {message}" if _LOGS_CLIENT and request._client else message


def _flushed_target(handler: Any) -> Any:
    if type(handler) is not MemoryHandler:
        return handler
    handler.flush()  # what it holds is older
    return handler.target


def _handle_all(handler: logging.Handler, records: Sequence[logging.LogRecord]) -> None:
    if not plain_log.writes_a_stream(handler):
        for record in records:
            handler.handle(record)
        return
    passed = [record for record in records if handler.filter(record)]
    if (target := _flushed_target(handler)) is not handler:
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
