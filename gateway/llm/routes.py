"""Which requests belong to the model APIs, under an application's prefix and at the root.

The methods that take an exchange are filter factories. worker/chains.py puts them in order.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from urllib.parse import parse_qs, quote

from gateway.base.errors import Failure, Reason
from gateway.base.request import HTTP, Request
from gateway.base.stream import Headers
from gateway.config import schema
from gateway.filters.auth.credentials import NO_KEY
from gateway.filters.cors import ORIGIN_REFUSED, CorsFilter, CorsRules, is_preflight
from gateway.filters.split import Split
from gateway.llm.apis import APIS, api_path, error_format, is_listing, template_of, usual_path
from gateway.llm.body import Body
from gateway.llm.catalog import (
    Choice,
    Chooser,
    ModelServers,
    RootCatalog,
    ServedModel,
    UrlModels,
    forbidden_model,
    keeps_route,
)
from gateway.llm.errors import Refusal, safe_text
from gateway.llm.listing import ListingFilter, list_at_root
from gateway.llm.request import Attempt, ModelFilter
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter, FilterFactory
from gateway.proxy.router import RouteConfig, Router
from gateway.proxy.table import Table
from gateway.wire.frames import HttpDetails

_OPEN = CorsRules(schema.Cors.model_construct(origins=["*"]))
_NO_MODELS = Failure(Reason.FORBIDDEN, "No application with models is open to this request.")


class ModelRoutes:
    """The model APIs under one application's prefix."""

    def __init__(self, route: RouteConfig, servers: ModelServers, split: Split | None) -> None:
        self._servers, self._catalog, self._split = servers, servers.catalog, split
        self._own_cors = CorsRules(route.settings.cors) if route.settings.cors else None
        # CORS is open by default, as in Ray's ingress.
        credentials = servers.catalog.discovered
        self._open_cors = CorsRules(
            schema.Cors.model_construct(origins=["*"], credentials=credentials)
        )

    @classmethod
    def of(
        cls,
        route: RouteConfig,
        config: schema.Config,
        table: Table,
        urls: UrlModels,
        split: Split | None,
    ) -> "ModelRoutes | None":
        """Also sets `route.models`. None for an application that has no models."""
        servers = ModelServers(route.app, config, table, urls)
        catalog = servers.catalog
        if not (catalog.models or catalog.discovered or catalog.uses_ingress):
            return None
        route.models = servers
        return cls(route, servers, split)

    def label(self, exchange: Exchange) -> None:
        """Comes first, so that spans have the route and refusals have the API's envelope."""
        request = exchange.request
        if (path := self._path(exchange)) is not None:
            request.error_format = error_format(request, path)
            if template := template_of(path):
                request.info.route = request.root_path + request.prefix + template
        if isinstance(exchange, Attempt):  # An earlier attempt may have opened the client's stream.
            request.error_format = exchange.owner.request.error_format

    def default_cors(self, exchange: Exchange) -> Filter | None:
        request, path = exchange.request, api_path(exchange.request)
        # An ingress that gets the requests has its own rules.
        if path is None or self._catalog.uses_ingress or not template_of(path):
            return None
        if path in APIS and APIS[path].is_extra and not self._catalog.discovered:
            return None
        is_ours = request.method == ("POST" if path in APIS else "GET")
        return CorsFilter(self._open_cors, exchange) if is_ours or is_preflight(request) else None

    def check_origin(self, exchange: Exchange) -> None:
        """For attempts from the root, where a preflight names no model and so always passes."""
        origin, cors = exchange.request.header(b"origin"), self._own_cors
        if origin is not None and (not cors.allows(origin) if cors else self._catalog.uses_ingress):
            exchange.fail(ORIGIN_REFUSED)

    def check_rights(self, exchange: Exchange) -> None:
        """Holds a caller to its `models`. The model in a body is checked when that is read."""
        request, catalog = exchange.request, self._catalog
        if (caller := request.caller) is None or caller.models is None:
            return
        may_use = Chooser(catalog, self._servers.aliases, request).may_use
        query = parse_qs(request.query.decode("latin-1"))
        for name in filter(None, (request.model_id, *query.get("model", ()))):
            if not may_use(name):
                exchange.fail(forbidden_model(caller, name))
                return
        has_every_model = catalog.models and all(map(caller.may_use_model, catalog.models))
        if not has_every_model and self._needs_every_model(exchange):
            message = f"{caller.title} may not use every model here, which this route needs."
            exchange.fail(Failure(Reason.FORBIDDEN, message))

    def split_and_serve(self, exchange: Exchange) -> Filter | None:
        """The last filter for a request that matches this application."""
        request, split = exchange.request, self._split
        # A listing stays here, and a request for a model is split when its model is known.
        path = self._path(exchange)
        stays = _names_a_model(request, path) or is_listing(path)
        if split and not stays and (target := split.target(exchange)):
            exchange.redirect(target)
            return None
        return self.serve(exchange, (self.split_attempt,) if split else ())

    def split_attempt(self, attempt: Exchange) -> None:
        """An attempt moves only to a target that has its model."""
        assert self._split is not None and isinstance(attempt, Attempt)
        target = self._split.target(attempt)
        if target and target.models and target.models.catalog.may_serve(attempt.model_name):
            attempt.redirect(target)

    def serve(
        self, exchange: Exchange, attempt_filters: Sequence[FilterFactory] = ()
    ) -> Filter | None:
        request, path = exchange.request, self._path(exchange)
        # An attempt that a split has moved here needs only this application's guards.
        if path is None or isinstance(exchange, Attempt):
            return None
        if path in APIS and request.method == "POST":
            return ModelFilter(exchange, path, partial(self._choose, request), attempt_filters)
        if is_listing(path) and request.method == "GET":
            return ListingFilter(self._servers, path, exchange)
        is_own = not path.startswith("/v1") or self._servers.ingress_route(request.method, path)
        return None if is_own else _Unserved(exchange)

    def _path(self, exchange: Exchange) -> str | None:
        """Beside configured models, a path such as /score is one of the application's own."""
        path, catalog = api_path(exchange.request), self._catalog
        if path not in APIS or not APIS[path].is_ambiguous or isinstance(exchange, Attempt):
            return path
        return path if catalog.discovered or catalog.uses_ingress else None

    def _choose(self, request: Request, body: Body) -> list[Choice]:
        """An unknown model is no error yet, because the ingress or a split's target may know it."""
        chooser = Chooser(self._catalog, self._servers.aliases, request)
        choices = body.error or chooser.choose(body.fields.get("model"))
        return [] if isinstance(choices, Failure) else choices

    def _needs_every_model(self, exchange: Exchange) -> bool:
        """Whether it may reach any model, because the gateway cannot tell which one it is for."""
        request, path = exchange.request, self._path(exchange)
        if path in APIS and request.method == "POST":
            # Only Ray's own ingress is known to obey `model` on these routes.
            is_rays = self._catalog.discovered and not self._catalog.customised
            return APIS[path].is_extra and not is_rays
        if path is not None:
            return not (is_listing(path) and request.method == "GET")
        # An application with configured models may also have pages of its own.
        is_page = request.protocol == HTTP and request.method in ("GET", "HEAD")
        return not is_page or self._catalog.discovered or self._catalog.uses_ingress


class RootRoutes:
    """The model APIs at /v1, for requests that no application has a better claim to."""

    def __init__(self, config: schema.Config) -> None:
        self._config = config
        self._catalog = RootCatalog({}, config)
        self._generation = -1

    def takes_over(self, router: Router, route: RouteConfig, path: str) -> bool:
        """Whether the root serves `path`, although the application of `route` is at /."""
        has_others = any(app != route.app.name for app in self._current(router).apps)
        if not has_others or (usual := usual_path(path)) is None or not template_of(usual):
            return False
        own = route.models.catalog if route.models else None
        return not keeps_route(own, route.app.templates, usual)

    def claim(self, exchange: Exchange) -> Filter | None:
        """Gives 404 outside /v1, and also under /v1 while the cluster has no model."""
        request, path = exchange.request, api_path(exchange.request)
        if path is None or not self._current(exchange.router).apps:
            exchange.fail(exchange.router.table.not_found(request))
            return None
        request.error_format = error_format(request, path)
        request.info.route = template_of(path) or "/v1"
        return _RootCors(_OPEN, exchange)

    def answer_without_model(self, exchange: Exchange) -> None:
        """Lets only a request for a model go on, and only if some model is open to it."""
        request, catalog = exchange.request, self._current(exchange.router)
        path = api_path(request) or ""
        if not any(_is_open(exchange, app) for app in catalog.apps):
            exchange.fail(NO_KEY if self._needs_credential(exchange) else _NO_MODELS)
        elif request.method == "GET" and is_listing(path):
            list_at_root(exchange, catalog, self._config.llm.aliases, path)
        elif _names_a_model(request, path):
            request.path, request.raw_path = path, path.encode()
        else:
            exchange.fail(_unknown_route(request))

    def serve(self, exchange: Exchange) -> Filter:
        return ModelFilter(exchange, exchange.request.path, partial(self._choose, exchange))

    def _choose(self, exchange: Exchange, body: Body) -> list[Choice]:
        catalog = self._current(exchange.router)

        def is_open(model: ServedModel) -> bool:
            return any(_is_open(exchange, app) for app in catalog.owners[model.id])

        chooser = Chooser(catalog, self._config.llm.aliases, exchange.request, is_open)
        choices = body.error or chooser.choose(body.fields.get("model"))
        if not isinstance(choices, Failure):
            return choices
        is_hidden = choices.reason is Reason.NOT_FOUND and self._needs_credential(exchange)
        raise Refusal(NO_KEY if is_hidden else choices)

    def _needs_credential(self, exchange: Exchange) -> bool:
        routes = filter(None, map(exchange.router.model_route, self._catalog.apps))
        return exchange.request.caller is None and any(route.guarded for route in routes)

    def _current(self, router: Router) -> RootCatalog:
        if self._generation != router.generation:
            records = {name: app.record for name, app in router.table.apps.items()}
            self._catalog, self._generation = RootCatalog(records, self._config), router.generation
        return self._catalog


class _RootCors(CorsFilter):
    def on_response_head(self, status: int, headers: Headers) -> Headers:
        # Once the request has reached an application, that application's rules apply.
        return headers if self.exchange.route else super().on_response_head(status, headers)


class _Unserved(Filter):
    """For another route under /v1. If the ingress lacks it too, its 404 gets the API's envelope."""

    _is_missing = False

    def on_request_head(self) -> None:
        # A model that is its own ingress often has no handler for HTTP at all.
        self.request.details = HttpDetails(may_lack_handler=True)

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        self._is_missing = status == 404 and self.exchange.failure is None
        if not self._is_missing:
            return headers
        kept = [header for header in headers if not header[0].lower().startswith(b"content-")]
        return [*kept, (b"content-type", self.request.error_format.content_type)]

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        if not self._is_missing:
            return data
        request = self.request
        return request.error_format.body(_unknown_route(request)) if end_stream else None


def normalize_path(apps: Iterable[str], exchange: Exchange) -> None:
    """A filter that rewrites a model API's path to its usual spelling, for the guards to check.

    `apps` are the applications that may get the request. If none has models, the path stays.
    """
    request = exchange.request
    path, sent = api_path(request), request.path[len(request.prefix) :]
    if path is None or path == sent or not template_of(path):
        return
    routes = filter(None, map(exchange.router.route, apps))
    for servers in filter(None, (route.models for route in routes)):
        # An ingress that gets the requests may have a route with exactly the spelling sent.
        if not servers.catalog.uses_ingress or servers.ingress_route(request.method, sent) != sent:
            request.path = request.prefix + path
            request.raw_path = quote(request.path).encode()
            return


def _names_a_model(request: Request, path: str | None) -> bool:
    return request.method == "POST" and path in APIS


def _is_open(exchange: Exchange, app: str) -> bool:
    route = exchange.router.model_route(app)
    return route is not None and route.is_open_to(exchange.request)


def _unknown_route(request: Request) -> Failure:
    route = safe_text(f"{request.method} {request.path[:256]}")
    return Failure(Reason.NOT_FOUND, f"Nothing serves {route}.")
