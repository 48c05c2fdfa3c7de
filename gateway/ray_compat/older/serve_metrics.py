"""Serve's metrics and access log where the replica counts a request by its slot."""

import asyncio
import logging
from typing import Any

from ray.serve._private.logging_utils import access_log_msg

from ..serve_metrics import ReplicaMetrics

logger = logging.getLogger("ray.serve")


class CountedMetrics(ReplicaMetrics):
    """`CountedSlots` keeps the count of running requests, so this must not."""

    def record_start(self) -> None:
        pass

    def record_success(self, route: str, ms: float) -> None:
        self._metrics.record_request_metrics(route=route, latency_ms=ms, was_error=False)

    def record_end(self, request: Any, error: BaseException | None, status: str, ms: float) -> None:
        if not status:
            cancelled = isinstance(error, asyncio.CancelledError)
            status = "OK" if error is None else "CANCELLED" if cancelled else "ERROR"
        route = request.route
        line = access_log_msg(
            method=request._http_method or "CALL",
            route=route or request.call_method,
            status=status,
            latency_ms=ms,
        )
        # This loop has no request context, from which Serve's log would take these.
        fields = {"route": route, "request_id": request.request_id, "application": request.app_name}
        logger.info(line, extra={"serve_access_log": True, **fields})
        self._metrics.record_request_metrics(
            route=route, latency_ms=ms, was_error=error is not None
        )
