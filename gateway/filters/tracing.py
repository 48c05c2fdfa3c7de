"""One span for each request."""

from collections.abc import Callable

from gateway.base.request import Request
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.telemetry.recorder import Tracer


class TracingFilter(Filter):
    def __init__(self, tracer: Tracer, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._end_span: Callable[[Request], None] = tracer.start(self.request)

    def on_end(self) -> None:
        self._end_span(self.request)
