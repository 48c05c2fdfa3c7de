"""One span for each request."""

from collections.abc import Callable
from time import monotonic

from gateway.base.request import Request
from gateway.base.stream import Headers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.telemetry.recorder import Tracer

# The `Server-Timing` header. It covers the time up to the response's head.


class ServerTimingFilter(Filter):
    def on_response_head(self, status: int, headers: Headers) -> Headers:
        info, total = self.request.info, monotonic() - self.exchange.started_at
        queue, replica = info.queue_seconds, info.replica_seconds
        parts = {"total": total}
        if info.replica_id:
            parts["queue"] = queue
        # A stream's replica is still at work, so its time is not known yet.
        if replica is not None:
            parts |= {"replica": replica, "gateway": max(0, total - queue - replica)}
        text = ", ".join(f"{name};dur={value * 1000:.2f}" for name, value in parts.items())
        return [*headers, (b"server-timing", text.encode())]


class TracingFilter(Filter):
    def __init__(self, tracer: Tracer, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._end_span: Callable[[Request], None] = tracer.start(self.request)

    def on_end(self) -> None:
        self._end_span(self.request)
