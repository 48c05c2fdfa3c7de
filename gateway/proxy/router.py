"""Finds a request's route. A route is built on first use after it has changed."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol
from urllib.parse import unquote

from gateway.base.request import GRPC, Request
from gateway.config.schema import Config
from gateway.proxy import hosts
from gateway.proxy.fallback import Fallback
from gateway.proxy.filter import FilterFactory
from gateway.proxy.forwarded import TrustedProxies
from gateway.proxy.headers import HeaderReader
from gateway.proxy.route import RouteConfig
from gateway.proxy.table import OWN_PATHS, App, Table

MAX_KNOWN_PATHS = 1024
LONGEST_KNOWN_PATH = 256


class Chain(NamedTuple):
    filters: Sequence[FilterFactory]
    handlers: Sequence[FilterFactory]  # for a request that another route sends here


class ChainBuilder(Protocol):
    def for_route(self, route: RouteConfig) -> Chain: ...

    def for_unmatched(self) -> Sequence[FilterFactory]:
        """For requests that belong to no application."""


class Router:
    def __init__(self, table: Table) -> None:
        """Call `configure` before the first request."""
        self.table = table
        self.fallback = Fallback(table)
        self.generation = 0  # rises whenever a route may have changed
        self._routes: dict[str, RouteConfig] = {}
        # By raw path: the decoded one, and its route. Most requests repeat a few.
        self._known_paths: dict[bytes, tuple[str, RouteConfig]] = {}

    def configure(self, config: Config, chains: ChainBuilder) -> None:
        """Also called when the cluster's options change."""
        options = self.table.options
        if config.trusted_proxies is None:
            names = options.forwarded_allow_ips or "127.0.0.1,::1"
            proxies = TrustedProxies(names.split(","), is_configured=False)
        else:
            proxies = TrustedProxies(config.trusted_proxies, is_configured=True)
        self._headers = HeaderReader(options.session_header, proxies)
        self._hosts = {host: name for name, app in config.apps.items() for host in app.hosts}
        self._config, self._chains = config, chains
        self.unmatched = chains.for_unmatched()
        self._routes.clear()
        self._known_paths.clear()
        self.generation += 1

    def forget(self, apps: Iterable[str]) -> None:
        """These applications have changed in the table."""
        for name in apps:
            self._routes.pop(name, None)
            self._known_paths.clear()
            self.generation += 1

    def read_headers(self, request: Request) -> None:
        """For a request that is not matched, such as a built-in gRPC call."""
        self._headers.read(request)

    def read_steering(self, request: Request) -> None:
        self._headers.read_steering(request)

    def drop_overridden_headers(self, request: Request) -> None:
        self._headers.drop_overridden(request)

    def match(self, request: Request) -> RouteConfig | None:
        self._headers.read(request)
        hosted = self._hosts.get(hosts.name(request)) if self._hosts else None
        route: RouteConfig | None
        if request.protocol == GRPC:
            route = self.route(request.grpc_app or hosted or "")
            if route is None and len(self.table.apps) == 1:
                # As in Serve, a lone application answers to any name.
                route = self.route(next(iter(self.table.apps)))
        elif hosted is None and (known := self._known_paths.get(request.raw_path)):
            request.path, route = known
        else:
            route = self._match_path(request, hosted)
        if route is not None:
            route.label(request)
        return route

    def _match_path(self, request: Request, hosted: str | None) -> RouteConfig | None:
        path = request.raw_path.decode()
        path = request.path = unquote(path) if "%" in path else path
        if path in OWN_PATHS:
            return None
        if hosted is not None:
            return self._match_host(request, hosted)
        if (app := self.table.match(path)) is None:
            return None
        route = self._routes.get(app.name) or self._build(app)
        if len(request.raw_path) <= LONGEST_KNOWN_PATH:
            if len(self._known_paths) >= MAX_KNOWN_PATHS:
                self._known_paths.clear()
            self._known_paths[request.raw_path] = (path, route)
        return route

    def _match_host(self, request: Request, app_name: str) -> RouteConfig | None:
        """Every path under the host is this application's, and no other's while it is away."""
        route = self.route(app_name) if request.raw_path.startswith(b"/") else None
        if route is not None:
            hosts.add_prefix(request, route.app.prefix, via_proxy=bool(route.http_fallback))
        return route

    def route(self, app_name: str) -> RouteConfig | None:
        app = self.table.apps.get(app_name)
        return None if app is None else self._routes.get(app_name) or self._build(app)

    def _build(self, app: App) -> RouteConfig:
        route = RouteConfig(app, self.table.options, self._config)
        route.filters, route.handlers = self._chains.for_route(route)
        self._routes[app.name] = route
        return route
