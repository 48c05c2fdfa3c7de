"""What the gateway tells about itself: its health, its routes, `Server-Timing` and spans."""

from collections.abc import Callable
from time import monotonic

import orjson

from gateway.base.request import GRPC, Request
from gateway.base.stream import Headers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.router import Router
from gateway.proxy.table import NO_TABLE, OWN_PATHS
from gateway.telemetry.recorder import Tracer

_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_JSON = (b"content-type", b"application/json")


class Directory:
    """The gateway's health and its list of applications, for HTTP and gRPC."""

    def __init__(self, router: Router) -> None:
        self.ready = False
        self.draining = False
        self.all_lost = False  # no cluster answers
        self.has_url_models = False  # which can be served even then
        self.identify: Callable[[Request], object] = lambda _: None
        self._router = router

    def health(self) -> tuple[bool, str]:
        if self.draining:
            return False, "This node is being drained."
        if self.all_lost and self._router.table.populated and not self.has_url_models:
            return False, "The cluster does not answer."
        if not self.ready:
            return False, "No replicas are available yet." if self._router.table.apps else NO_TABLE
        return True, "success"

    def visible_apps(self, request: Request) -> dict[str, str]:
        if request.protocol == GRPC and not request.id:
            self._router.headers.read(request)
        self.identify(request)
        routes = filter(None, map(self._router.route, self._router.table.apps))
        return {route.app.route: route.app.name for route in routes if route.is_listed_for(request)}

    def answer_own_paths(self, exchange: Exchange) -> None:
        """The filter that answers `/-/healthz` and `/-/routes`, as Serve's proxy does."""
        request = exchange.request
        if request.protocol == GRPC or request.path not in OWN_PATHS:
            return
        request.info.route = request.path
        healthy, message = self.health()
        if healthy and request.path == "/-/routes":
            exchange.respond(200, [_JSON], orjson.dumps(self.visible_apps(request)))
        else:
            exchange.respond(200 if healthy else 503, [_TEXT], message.encode())


class ServerTimingFilter(Filter):
    """Adds `Server-Timing`, which covers the time up to the response's head."""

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
    """Makes one span for each request."""

    def __init__(self, tracer: Tracer, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._end_span: Callable[[Request], None] = tracer.start(self.request)

    def on_end(self) -> None:
        self._end_span(self.request)
