"""Serve's access log for successful requests, written in batches. Runs on the system loop.

Each record is made when its request ends, so its time is true. It later passes the same filters
and formatters as Serve's own. Only the writes are joined.
"""

import logging
from collections.abc import Sequence
from logging.handlers import MemoryHandler, RotatingFileHandler
from typing import Any

from ray.serve._private import constants

_logger = logging.getLogger(constants.SERVE_LOGGER_NAME)
_LOGS_CLIENT = getattr(constants, "RAY_SERVE_LOG_CLIENT_ADDRESS", False)
_NAMES = ("_access_log_context", "_ingress")


class AccessLog:
    """Serve logs the first request itself. Batching starts if we would have logged the same."""

    def __init__(self, replica: Any) -> None:
        self.is_batching = False
        self._replica = replica
        self._has_compared = not all(hasattr(replica, name) for name in _NAMES)
        self._source = ("", 0, "")  # the file, line and function that Serve logs from
        self._records: list[logging.LogRecord] = []

    def record_through_serve(self, request: Any, status: str, ms: float) -> None:
        """Also records the request's metrics."""
        if self._has_compared or not _logger.isEnabledFor(logging.INFO):
            self._replica._record_errors_and_metrics(None, status or None, ms, request)
            return
        self._has_compared, expected = True, self._message(request, status, ms)

        def compare(record: logging.LogRecord) -> bool:
            if record.msg == expected:
                self._source = (record.pathname, record.lineno, record.funcName)
                self.is_batching = True
            return True

        _logger.addFilter(compare)
        try:
            self._replica._record_errors_and_metrics(None, status or None, ms, request)
        finally:
            _logger.removeFilter(compare)

    def add(self, request: Any, status: str, ms: float) -> None:
        if not _logger.isEnabledFor(logging.INFO):
            return
        path, line, function = self._source
        message = self._message(request, status, ms)
        record = _logger.makeRecord(
            _logger.name, logging.INFO, path, line, message, (), None, function
        )
        fields = record.__dict__
        fields.update(self._replica._access_log_context)
        fields[constants.SERVE_LOG_ROUTE] = request.route
        fields[constants.SERVE_LOG_REQUEST_ID] = request.request_id
        self._records.append(record)

    def flush(self) -> None:
        records, self._records = self._records, []
        if _logger.propagate or _logger.filters:
            for record in records:
                _logger.handle(record)
        elif records:
            for handler in _logger.handlers:
                if handler.level <= logging.INFO:
                    _handle_all(handler, records)

    def _message(self, request: Any, status: str, ms: float) -> str:
        route = request.route if self._replica._ingress and request.route else request.call_method
        message = f"{request._http_method or 'CALL'} {route} {status or 'OK'} {ms:.1f}ms"
        return f"{request._client} {message}" if _LOGS_CLIENT and request._client else message


def _handle_all(handler: logging.Handler, records: Sequence[logging.LogRecord]) -> None:
    target = handler.target if type(handler) is MemoryHandler else handler
    # Exact types, because a subclass may do anything with a record.
    if type(target) is not logging.StreamHandler and type(target) is not RotatingFileHandler:
        for record in records:
            handler.handle(record)
        return
    passed = [record for record in records if handler.filter(record)]
    if target is not handler:
        handler.flush()  # what it holds is older
        passed = [record for record in passed if target.filter(record)]
    if passed:
        target.acquire()
        try:
            _write_all(target, passed)
        finally:
            target.release()


def _write_all(handler: Any, records: Sequence[logging.LogRecord]) -> None:
    try:
        text = "".join([handler.format(record) + handler.terminator for record in records])
        stream, limit = handler.stream, getattr(handler, "maxBytes", 0)
        if stream is None or (limit and stream.tell() + len(text) >= limit):
            for record in records:  # so that the handler opens or rotates its file
                handler.emit(record)
        else:
            stream.write(text)
            handler.flush()
    except Exception:
        handler.handleError(records[0])
