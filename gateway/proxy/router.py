"""Decides what becomes of each request."""

import functools
import random
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

import orjson

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, HTTP, WEBSOCKET, Downstream, Request, Upstream
from gateway.config.schema import Config
from gateway.filters import cors, keys, mirror
from gateway.filters.keys import Key, Keyring
from gateway.llm.ingress import Ingress, ingress_for
from gateway.proxy.exchange import Exchange
from gateway.proxy.forwarded import TrustedProxies
from gateway.proxy.headers import HeaderReader
from gateway.proxy.route import Rules
from gateway.proxy.table import App, Table
from gateway.transport.upstream.request import UpstreamRequest, Upstreams

if TYPE_CHECKING:
    from gateway.transport.upstream.serve_proxy import ProxyClient

_OWN_PATHS = ("/-/healthz", "/-/routes")
_TEXT = (b"content-type", b"text/plain; charset=utf-8")
_JSON = (b"content-type", b"application/json")
_NO_TABLE = "Route table is not populated yet."


class Pipeline:
    def __init__(self, table: Table, trips: Upstreams) -> None:
        self.ready = False
        self.draining = False
        self.refusal: Failure | None = None  # for all HTTP traffic, when none may be served
        self.proxy_hosts: Sequence[str] = ()
        self._table = table
        self._trips = trips
        self._recorder = trips.recorder
        self._proxy: ProxyClient | None = None
        self._mirrors = mirror.Mirrors(trips)
        self._rules: dict[str, Rules] = {}
        self._ingresses: dict[str, Ingress | None] = {}
        self._copy_ingresses: dict[str, Ingress | None] = {}
        self.configure(Config(), None)

    def configure(self, config: Config, keyring: Keyring | None) -> None:
        """Also called when the cluster's options change."""
        options = self._table.options
        self._config = config
        self._keyring = keyring
        self._root_path = options.get("root_path", "")
        if config.trusted_proxies is None:
            names = options.get("forwarded_allow_ips") or "127.0.0.1,::1"
            proxies = TrustedProxies(names.split(","), strip_others=False)
        else:
            proxies = TrustedProxies(config.trusted_proxies, strip_others=True)
        self._headers = HeaderReader(options.get("session_header", "x-session-id"), proxies)
        self.forget(list(self._rules))

    def forget(self, apps: Iterable[str]) -> None:
        """These applications have changed in the table."""
        for name in apps:
            self._rules.pop(name, None)
            self._ingresses.pop(name, None)
            self._copy_ingresses.pop(name, None)

    async def close(self) -> None:
        if self._proxy is not None:
            await self._proxy.close()

    def handle(self, request: Request, client: Downstream) -> Exchange:
        exchange = Exchange(request, client, self._recorder)
        self._headers.read(request)
        app = self._match(exchange)
        if app is None:
            return exchange
        rules = self._rules.get(app.name) or self._rules_for(app)
        ingress = self._describe(request, rules)
        if self._recorder.tracer is not None:
            exchange.span = self._recorder.tracer.start(request)
        origins = rules.cors or (ingress and ingress.cors)
        if origins and request.protocol != GRPC and _answers_cors(exchange, origins):
            return exchange

        key = self._keyring.identify(request) if self._keyring else None
        if (key or rules.guarded) and (failure := _authorise(rules, key)):
            exchange.fail(failure)
            return exchange
        if request.protocol == HTTP:
            exchange.max_body = rules.max_body
            if request.length is not None and request.length > rules.max_body:
                exchange.refuse_body()
                return exchange

        copies = self._copy(request, rules, key) if rules.mirrors else None
        if rules.split is not None:
            target = self._rules_named(rules.split.choose(request.session_id))
            if target is not None and target is not rules and target.admits(key):
                rules = target
                ingress = self._redirect(request, target)
        if copies:
            tee = exchange.upstream = mirror.Tee(exchange, copies)
            tee.primary = self._upstream(request, tee, rules, ingress, key, self._trips)
        else:
            exchange.upstream = self._upstream(request, exchange, rules, ingress, key, self._trips)
        return exchange

    def health(self) -> tuple[bool, str]:
        if self.draining:
            return False, "This node is being drained."
        if not self.ready:
            return False, "No replicas are available yet." if self._table.apps else _NO_TABLE
        return True, "success"

    def visible_apps(self, request: Request) -> dict[str, str]:
        key = self._keyring.identify(request) if self._keyring else None
        apps = self._table.apps.values()
        return {app.route: app.name for app in apps if self._rules_for(app).admits(key)}

    def _match(self, exchange: Exchange) -> App | None:
        """The request's application. None means that the request has been answered."""
        request, table = exchange.request, self._table
        if request.protocol == GRPC:
            # As in Serve, a lone application answers to any name.
            apps = table.apps
            app = next(iter(apps.values())) if len(apps) == 1 else apps.get(request.path)
        else:
            path = request.raw_path.decode()
            path = request.path = unquote(path) if "%" in path else path
            if path in _OWN_PATHS:
                self._answer_own_path(exchange)
                return None
            if self.refusal is not None:
                exchange.fail(self.refusal)
                return None
            app = table.match(path)
        if app is None:
            exchange.fail(self._not_found(request))
        return app

    def _not_found(self, request: Request) -> Failure:
        if not self._table.options:
            return Failure(Reason.UNAVAILABLE, _NO_TABLE, retry_after=1)
        if request.protocol != GRPC:
            message = (
                f"Path '{self._root_path}{request.path}' not found. "
                "Ping http://.../-/routes for available routes."
            )
        else:
            name = request.path[:256]
            message = (
                f"Application '{name}' not found." if name else "Application metadata not set."
            )
            message += (
                " Ping /ray.serve.RayServeAPIService/ListApplications for available applications."
            )
        return Failure(Reason.NOT_FOUND, message)

    def _answer_own_path(self, exchange: Exchange) -> None:
        request = exchange.request
        request.route = request.path
        healthy, message = self.health()
        if healthy and request.path == "/-/routes":
            exchange.reply((200, [_JSON]), orjson.dumps(self.visible_apps(request)), False)
        else:
            exchange.reply((200 if healthy else 503, [_TEXT]), message.encode(), False)

    def _describe(self, request: Request, rules: Rules) -> Ingress | None:
        """Name the request's application and route. Returns the OpenAI ingress, if it is for it."""
        app = rules.app
        request.app, request.deployment = app.name, app.pool.name
        if request.protocol == GRPC:
            request.route = app.name
            return None
        request.prefix, request.root_path, request.route = app.prefix, self._root_path, app.route
        if app.templates is not None:
            template = app.templates.match(request.method, request.path[len(app.prefix) :])
            if template is not None:
                request.route = self._root_path + app.prefix + template
        ingress = self._ingresses[app.name]
        return ingress if ingress is not None and ingress.claims(request) else None

    def _redirect(self, request: Request, target: Rules) -> Ingress | None:
        """Give the request the path that it would have under the target's own prefix."""
        if request.protocol != GRPC:
            old, new = request.prefix, target.app.prefix
            rest = request.path[len(old) :]
            raw = request.raw_path.decode()
            raw_rest = raw[len(old) :] if raw.startswith(old + "/") else quote(rest)
            request.path = new + rest or "/"
            request.raw_path = (quote(new) + raw_rest or "/").encode()
            request.openai = False
        return self._describe(request, target)

    def _copy(self, request: Request, rules: Rules, key: Key | None) -> list[mirror.Copy]:
        copies, trips = [], self._mirrors.trips
        for name, share in rules.mirrors:
            target = self._rules_named(name) if random.random() < share else None
            # The operator chose the mirror, so any key will do; no key will not.
            if target is None or (target.guarded and key is None):
                continue
            if (copy := self._mirrors.copy(request, name)) is None:
                continue
            exchange = copy.exchange
            if ingress := self._redirect(exchange.request, target):
                if name not in self._copy_ingresses:
                    own = ingress_for(target.app, self._config, self._table, trips)
                    self._copy_ingresses[name] = own
                ingress = self._copy_ingresses[name]
            exchange.upstream = self._upstream(
                exchange.request, exchange, target, ingress, None, trips
            )
            copies.append(copy)
        return copies

    def _upstream(
        self,
        request: Request,
        receiver: Downstream,
        rules: Rules,
        ingress: Ingress | None,
        key: Key | None,
        trips: Upstreams,
    ) -> Upstream:
        is_grpc = request.protocol == GRPC
        if request.timeout is None:
            request.timeout = rules.grpc_timeout if is_grpc else rules.http_timeout
        elif request.timeout > rules.longest_timeout:
            request.timeout = rules.longest_timeout
        if reason := rules.grpc_fallback if is_grpc else rules.http_fallback:
            if ingress is None:
                return self._fall_back(request, receiver, reason)
            proxy = functools.partial(self._fall_back, request, reason=reason)
            return ingress.open(request, receiver, key, proxy)
        if ingress is not None:
            return ingress.open(request, receiver, key)
        return UpstreamRequest(trips, rules.app.pool, request, receiver)

    def _fall_back(self, request: Request, receiver: Downstream, reason: str) -> Upstream:
        if not self.proxy_hosts:
            message = (
                f"{request.app} needs Serve's proxy, because {reason}, and that proxy is off or "
                "listens only on another machine's loopback."
            )
            return Refusal(receiver, Failure(Reason.UNAVAILABLE, message))
        # The proxy matches the path again. After a split, that must not take it to a different
        # application, or to its own list of them all.
        if request.protocol != GRPC and (
            request.path in _OWN_PATHS
            or self._table.match(request.path) is not self._table.apps[request.app]
        ):
            return Refusal(receiver, self._not_found(request))
        if self._proxy is None:
            # Imported late: most workers never need the client libraries' memory.
            from gateway.transport.upstream.serve_proxy import ProxyClient

            self._proxy = ProxyClient()
        return self._proxy.relay(request, receiver, self.proxy_hosts, self._table.options)

    def _rules_named(self, name: str) -> Rules | None:
        app = self._table.apps.get(name)
        return self._rules_for(app) if app else None

    def _rules_for(self, app: App) -> Rules:
        rules = self._rules.get(app.name)
        if rules is None:
            rules = self._rules[app.name] = Rules(app, self._table.options, self._config)
            self._ingresses[app.name] = ingress_for(app, self._config, self._table, self._trips)
        return rules


class Refusal:
    """An `Upstream` that can only say no."""

    def __init__(self, receiver: Downstream, failure: Failure) -> None:
        self._receiver = receiver
        self._failure = failure

    def start(self) -> None:
        self._receiver.fail(self._failure)

    def feed(self, data: bytes, more: bool) -> None: ...

    def resume(self) -> None: ...

    def hang_up(self) -> None: ...

    def cancel(self) -> None: ...


def _answers_cors(exchange: Exchange, policy: cors.Cors) -> bool:
    request = exchange.request
    origin = request.header(b"origin")
    exchange.cors_headers = policy.response_headers(origin)
    if origin is None:
        return False
    if cors.is_preflight(request):
        if (allowed := policy.preflight_headers(request, origin)) is not None:
            exchange.cors_headers += allowed
            exchange.reply((204, ()), b"", False)
            return True
    elif request.protocol != WEBSOCKET or policy.allows(origin):
        return False
    # Browsers leave it to the server to check a WebSocket's origin.
    exchange.fail(Failure(Reason.FORBIDDEN, "This cross-origin request is not allowed."))
    return True


def _authorise(rules: Rules, key: Key | None) -> Failure | None:
    if key is None:
        return keys.NO_KEY
    if not rules.admits(key):
        return Failure(Reason.FORBIDDEN, f"The key {key.name} may not use this application.")
    if key.requests is not None and (wait := key.requests.take()):
        return Failure(Reason.RATE_LIMITED, f"The key {key.name} is over its request rate.", wait)
    return None
