"""What the gateway says about itself on the traffic ports: its health, and its routes."""

from collections.abc import Callable

import orjson

from gateway.base.request import GRPC, Request
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.router import Router
from gateway.proxy.table import NO_TABLE, OWN_PATHS

_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_JSON = (b"content-type", b"application/json")


class Directory:
    """The gateway's health and its list of applications, for HTTP and gRPC."""

    def __init__(self, router: Router) -> None:
        self.ready = False
        self.draining = False
        self.identify: Callable[[Request], object] = lambda _: None
        self._router = router

    def health(self) -> tuple[bool, str]:
        if self.draining:
            return False, "This node is being drained."
        if not self.ready:
            return False, "No replicas are available yet." if self._router.table.apps else NO_TABLE
        return True, "success"

    def visible_apps(self, request: Request) -> dict[str, str]:
        if request.protocol == GRPC and not request.id:
            self._router.headers.read(request)
        self.identify(request)
        routes = filter(None, map(self._router.route, self._router.table.apps))
        return {route.app.route: route.app.name for route in routes if route.is_listed_for(request)}


class OwnPathsFilter(Filter):
    def __init__(self, directory: Directory, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._directory = directory

    def on_request_head(self) -> None:
        request = self.request
        if request.protocol == GRPC or request.path not in OWN_PATHS:
            return
        request.info.route = request.path
        healthy, message = self._directory.health()
        if healthy and request.path == "/-/routes":
            self.exchange.respond(200, [_JSON], orjson.dumps(self._directory.visible_apps(request)))
        else:
            self.exchange.respond(200 if healthy else 503, [_TEXT], message.encode())
