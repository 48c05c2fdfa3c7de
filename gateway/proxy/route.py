"""What the configuration and the table say about one application, worked out once."""

import math
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from gateway.base.errors import PLAIN_TEXT
from gateway.base.request import GRPC, Caller, Request
from gateway.config.schema import Config
from gateway.control.records import AppRecord, ClusterOptions
from gateway.proxy.client_address import Networks, client_host
from gateway.proxy.filter import FilterFactory
from gateway.proxy.table import App


def fallback_reason(
    name: str, app: AppRecord, options: ClusterOptions, config: Config, grpc: bool = False
) -> str | None:
    """Why this application's requests go through Serve's proxy, if they do."""
    if config.app(name).via == "proxy":
        return "the configuration says via: proxy"
    if options.has_middleware and not grpc:
        return "Serve's proxy has middleware, which the link would bypass"
    return app.fallback or (None if config.app(name).balance else app.router_difference)


class RouteConfig:
    def __init__(self, app: App, options: ClusterOptions, config: Config) -> None:
        self.app = app
        self.settings = own = config.app(app.name)
        self.guarded = config.has_callers and own.auth != "none"
        self.max_body = own.max_body
        self.http_fallback = fallback_reason(app.name, app.record, options, config)
        self.grpc_fallback = fallback_reason(app.name, app.record, options, config, grpc=True)
        # worker/chains.py fills in the next four.
        self.filters: Sequence[FilterFactory] = ()  # for a request that matches this route
        self.handlers: Sequence[FilterFactory] = ()  # for one that a split or a mirror sends here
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
        """Whether the client has not shortened the timeout, so that a replica is to blame."""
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
