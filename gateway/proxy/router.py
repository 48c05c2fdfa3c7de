"""Routes, and the router that finds a request's route.

A route holds what the configuration and the table say about one application. It is built on its
first use after either has changed.
"""

import math
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Protocol
from urllib.parse import quote, unquote

from gateway.base.errors import PLAIN_TEXT, Failure, Reason
from gateway.base.request import GRPC, HTTP, Caller, Request
from gateway.base.stream import Downstream, Upstream
from gateway.config.schema import Config
from gateway.control.records import AppRecord, ClusterOptions
from gateway.proxy.client_address import Networks, TrustedProxies, client_host
from gateway.proxy.filter import FilterFactory
from gateway.proxy.headers import HeaderReader, host_name
from gateway.proxy.table import OWN_PATHS, AppEntry, Table
from gateway.routing.pool import Pool
from gateway.transport.buffers import ParseQueue
from gateway.transport.memory import BufferAccount

if TYPE_CHECKING:
    from gateway.proxy.clusters import Clusters
    from gateway.transport.serve_proxy import ProxyClient

MAX_KNOWN_PATHS = 1024
LONGEST_KNOWN_PATH = 256


def fallback_reason(
    name: str, app: AppRecord, options: ClusterOptions, config: Config, grpc: bool = False
) -> str | None:
    """Why this application's requests go through Serve's proxy, if they do."""
    settings = config.app(name)
    if settings.via == "proxy":
        return "the configuration says via: proxy"
    if options.has_middleware and not grpc:
        return "Serve's proxy has middleware, which the link would bypass"
    return app.fallback or (None if settings.balance else app.router_difference)


class RouteConfig:
    def __init__(self, app: AppEntry, options: ClusterOptions, config: Config) -> None:
        self.app = app
        self.settings = own = config.app(app.name)
        self.guarded = config.has_callers and own.auth != "none"
        self.max_body = own.max_body
        self.compress = own.compress
        self.http_fallback = fallback_reason(app.name, app.record, options, config)
        self.grpc_fallback = fallback_reason(app.name, app.record, options, config, grpc=True)
        # worker/chains.py fills in the next five.
        self.filters: Sequence[FilterFactory] = ()  # for a request that matches this route
        self.session_filters: Sequence[FilterFactory] = ()  # for one with an MCP session's id
        self.target_filters: Sequence[FilterFactory] = ()  # for one from a split or a mirror
        self.root_filters: Sequence[FilterFactory] = ()  # for an attempt from /v1 at the root
        self.models: Any = None  # its `ModelServers`, if the application has models
        self._allowed = Networks(own.allow) if own.allow else None
        self._knows_models = options.finds_models
        self._root_path = options.root_path
        self._http_timeout = own.timeout or options.http_timeout
        self._grpc_timeout = own.timeout or options.grpc_timeout
        self.has_timeout = (self._http_timeout, self._grpc_timeout) != (None, None)
        self._longest_timeout = own.timeout or math.inf

    def admits(self, caller: Caller | None) -> bool:
        if not self.guarded:
            return True
        if caller is None or (caller.models is not None and not self._knows_models):
            return False
        return caller.may_use(self.app.name)

    def allows_address(self, request: Request) -> bool:
        """An unverified forwarded address can keep a request out, but never admit it."""
        if (allowed := self._allowed) is None:
            return True
        claimed = request.unverified.claimed_hosts if request.unverified else ()
        return client_host(request) in allowed and all(host in allowed for host in claimed)

    def is_open_to(self, request: Request) -> bool:
        """Whether its caller and address may use the application. Identify the caller first."""
        return self.admits(request.caller) and self.allows_address(request)

    def is_listed_for(self, request: Request) -> bool:
        """Whether a listing may name this application and its models."""
        return self.is_open_to(request) and self.settings.forward_auth is None

    def timeout_for(self, request: Request) -> float | None:
        """A client may replace the cluster's timeout, but only shorten the configuration's."""
        if request.timeout is None:
            return self._grpc_timeout if request.protocol == GRPC else self._http_timeout
        return min(request.timeout, self._longest_timeout)

    def gives_all_time(self, request: Request) -> bool:
        """Whether the request had the route's full timeout, so a replica that misses it is slow."""
        own = self._grpc_timeout if request.protocol == GRPC else self._http_timeout
        return own is not None and (request.timeout or 0) >= own

    def label(self, request: Request) -> None:
        """Note the request's application, deployment and route, for metrics and the log."""
        app, info = self.app, request.info
        info.app, info.deployment = app.name, app.pool.name
        if request.protocol == GRPC:
            info.route = app.name
            return
        request.prefix, request.root_path, info.route = app.prefix, self._root_path, app.route
        if app.templates is not None:
            template = app.templates.match(request.method, request.path[len(app.prefix) :])
            if template is not None:
                info.route = self._root_path + app.prefix + template

    def take_over(self, request: Request) -> None:
        """Move a request here from another application, by replacing its path's prefix."""
        if request.protocol != GRPC:
            old, new = request.prefix, self.app.prefix
            rest = request.path[len(old) :]
            raw = request.raw_path.decode()
            raw_rest = raw[len(old) :] if raw.startswith(old + "/") else quote(rest)
            request.path = new + rest or "/"
            request.raw_path = (quote(new) + raw_rest or "/").encode()
            request.error_format = PLAIN_TEXT
        self.label(request)


class ChainBuilder(Protocol):
    """`worker/chains.py`, which this package may not import."""

    def add_filters(self, route: RouteConfig) -> None: ...

    def for_unmatched(self) -> Sequence[FilterFactory]:
        """For requests that belong to no application."""

    def root_takes_over(self, route: RouteConfig, path: str) -> bool:
        """Whether a path that matches the application at / is treated as unmatched."""


class Router:
    def __init__(self, table: Table) -> None:
        """Call `configure` before the first request."""
        self.table = table
        self.fallback = Fallback(table)
        self.clusters: Clusters | None = None  # set if the configuration names clusters
        self.compression_steps = ParseQueue()
        self.generation = 0  # rises whenever a route may have changed
        self._routes: dict[str, RouteConfig] = {}
        self._url_routes: dict[str, RouteConfig] = {}  # of applications that no cluster has
        # Most requests repeat a few paths, so each raw path's decoded form and route are cached.
        self._known_paths: dict[bytes, tuple[str, RouteConfig]] = {}
        self._known_methods: dict[str, str] = {}  # the application of each gRPC method

    def configure(self, config: Config, chains: ChainBuilder) -> None:
        """Also called when the cluster's options change."""
        options = self.table.options
        if config.trusted_proxies is None:
            names = options.forwarded_allow_ips or "127.0.0.1,::1"
            proxies = TrustedProxies(names.split(","), is_configured=False)
        else:
            proxies = TrustedProxies(config.trusted_proxies, is_configured=True)
        self.headers = HeaderReader(options.session_header, proxies)
        self._hosts = {host: name for name, app in config.apps.items() for host in app.hosts}
        # Under /v1 at the root, the application is unknown until the body has been decoded.
        self.compress_unmatched = any(app.compress for app in config.apps.values())
        self._config, self._chains = config, chains
        self.unmatched = chains.for_unmatched()
        self._routes.clear()
        self._url_routes.clear()
        self._forget_matches()

    def forget(self, apps: Iterable[str]) -> None:
        """These applications have changed in the table."""
        for name in apps:
            self._routes.pop(name, None)
            self._forget_matches()

    def _forget_matches(self) -> None:
        self._known_paths.clear()
        self._known_methods.clear()
        self.generation += 1

    def match(self, request: Request) -> RouteConfig | None:
        self.headers.read(request)
        hosted = self._hosts.get(host_name(request)) if self._hosts else None
        route: RouteConfig | None
        if request.protocol == GRPC:
            route = self.route(request.grpc_app or hosted or "")
            if route is None and len(self.table.apps) == 1:
                # As in Serve, a lone application answers to any name.
                route = self.route(next(iter(self.table.apps)))
            elif route is None and not (request.grpc_app or hosted):
                route = self._match_method(request.method)
        elif hosted is None and (known := self._known_paths.get(request.raw_path)):
            request.path, route = known
        else:
            route = self._match_path(request, hosted)
        if route is not None:
            route.label(request)
        return route

    def _match_method(self, method: str) -> RouteConfig | None:
        """The one application that has this gRPC method. Its canaries and mirrors do not count."""
        if method not in self._known_methods:
            names = set(self.table.apps_with(method))
            for name in list(names):
                own = self._config.app(name)
                names -= {*own.split, *own.mirror} - {name}
            if len(names) != 1:
                return None
            # The listener takes calls only of the cluster's methods, so this stays small.
            self._known_methods[method] = names.pop()
        return self.route(self._known_methods[method])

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
        if not app.prefix and self._chains.root_takes_over(route, path):
            return None if request.protocol == HTTP else route
        if len(request.raw_path) <= LONGEST_KNOWN_PATH:
            if len(self._known_paths) >= MAX_KNOWN_PATHS:
                self._known_paths.clear()
            self._known_paths[request.raw_path] = (path, route)
        return route

    def _match_host(self, request: Request, app_name: str) -> RouteConfig | None:
        """Every path under the host belongs to this application, even while it is not deployed."""
        route = self.route(app_name) if request.raw_path.startswith(b"/") else None
        if route is None:
            return None
        # The prefix is added, so that filters see one form of path. Behind Serve's proxy an
        # application puts its prefix in its URLs, so such a path may have it already.
        prefix = route.app.prefix
        if not (route.http_fallback and (request.path + "/").startswith(prefix + "/")):
            request.by_host, request.path = True, prefix + request.path
            request.info.sent_path = request.raw_path
            request.raw_path = quote(prefix).encode() + request.raw_path
        return route

    def route(self, app_name: str) -> RouteConfig | None:
        app = self.table.apps.get(app_name)
        return None if app is None else self._routes.get(app_name) or self._build(app)

    def model_route(self, app_name: str) -> RouteConfig | None:
        """`route`, but an application with a model at a URL needs no cluster. It has no prefix."""
        route = self.route(app_name) or self._url_routes.get(app_name)
        if route is None and app_name in self._config.url_apps:
            pool = Pool(app_name, "", self.table.context, set())
            app = AppEntry(app_name, AppRecord("/", ""), pool)
            options = ClusterOptions(root_path=self.table.options.root_path)
            route = self._url_routes[app_name] = RouteConfig(app, options, self._config)
            self._chains.add_filters(route)
        return route

    def _build(self, app: AppEntry) -> RouteConfig:
        route = RouteConfig(app, self.table.options, self._config)
        self._chains.add_filters(route)
        self._routes[app.name] = route
        return route


class Fallback:
    """The way through Serve's own proxy, for a request that the link cannot take."""

    def __init__(self, table: Table) -> None:
        self.bridge_is_local = False
        self._table = table
        self._client: ProxyClient | None = None

    def hosts(self) -> Sequence[str]:
        return self._table.options.proxy.reachable_hosts(self.bridge_is_local)

    def connect(
        self, request: Request, downstream: Downstream, reason: str, buffers: BufferAccount
    ) -> Upstream | Failure:
        table, hosts = self._table, self.hosts()
        if not hosts:
            message = (
                f"{request.info.app} needs Serve's proxy, because {reason}, and that proxy is off "
                "or listens only on another machine's loopback."
            )
            return Failure(Reason.UNAVAILABLE, message)
        # The proxy matches the path again. After a split, that must not take it to a different
        # application, or to its own list of them all.
        if request.protocol != GRPC:
            app = None if request.path in OWN_PATHS else table.match(request.path)
            if app is None or app.name != request.info.app:
                return table.not_found(request)
        if self._client is None:
            # Imported late: most workers never need the client libraries' memory.
            from gateway.transport.serve_proxy import ProxyClient

            self._client = ProxyClient()
        return self._client.relay(request, downstream, hosts, table.options, buffers)

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()
