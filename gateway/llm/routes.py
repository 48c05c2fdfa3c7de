"""Which of an application's requests belong to the model APIs, and the filters for those."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from urllib.parse import parse_qs, quote
from weakref import WeakKeyDictionary

from gateway.base.errors import Failure, Reason
from gateway.base.request import HTTP, Request
from gateway.config import schema
from gateway.filters.cors import Cors, CorsFilter, is_preflight
from gateway.filters.split import SplitFilter
from gateway.llm import endpoints
from gateway.llm.catalog import ModelCatalog
from gateway.llm.choices import Chooser, forbidden_model
from gateway.llm.endpoints import ENDPOINTS, Endpoint
from gateway.llm.inference import InferenceFilter
from gateway.llm.listing import ListingFilter
from gateway.llm.servers import ModelServers
from gateway.llm.split import ModelSplitFilter
from gateway.llm.unserved import UnservedFilter
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter, FilterFactory
from gateway.proxy.route import RouteConfig
from gateway.proxy.table import Table


class ModelRoutes:
    """Its methods that take an exchange are filter factories."""

    def __init__(self, route: RouteConfig, config: schema.Config, servers: ModelServers) -> None:
        self._app = route.app
        self._config = config
        self._servers = servers
        self._endpoints = {path: self._own_version(each) for path, each in ENDPOINTS.items()}
        self._targets = WeakKeyDictionary[RouteConfig, ModelCatalog]()  # of its split
        # Open, as Ray's ingress is.
        self._cors = Cors(
            schema.Cors.model_construct(origins=["*"], credentials=servers.catalog.discovered)
        )

    @classmethod
    def of(cls, route: RouteConfig, config: schema.Config, table: Table) -> "ModelRoutes | None":
        """None for an application that has no models."""
        servers = ModelServers(route.app, config, table)
        catalog = servers.catalog
        has_models = catalog.models or catalog.discovered or catalog.defers
        return cls(route, config, servers) if has_models else None

    def label(self, exchange: Exchange) -> None:
        """Comes first, so that spans have the route and refusals have the API's shape."""
        self._claim(exchange.request)

    def default_cors(self, exchange: Exchange) -> Filter | None:
        request = exchange.request
        path = self._claim(request)
        # An ingress that stays in charge has its own rules.
        if path is None or self._servers.catalog.defers or not endpoints.template_of(path):
            return None
        is_ours = request.method == ("POST" if path in ENDPOINTS else "GET")
        return CorsFilter(self._cors, exchange) if is_ours or is_preflight(request) else None

    def check_rights(self, exchange: Exchange) -> None:
        """Holds a caller to its `models`. The model in a body is checked when that is read."""
        request, catalog = exchange.request, self._servers.catalog
        if (caller := request.caller) is None or caller.models is None:
            return
        self._claim(request)
        may_use = Chooser(catalog, self._servers.aliases, request).may_use
        query = parse_qs(request.query.decode("latin-1"))
        for name in filter(None, (request.model_id, *query.get("model", ()))):
            if not may_use(name):
                exchange.fail(forbidden_model(caller, name))
                return
        has_every_model = catalog.models and all(map(caller.may_use_model, catalog.models))
        if not has_every_model and self._needs_every_model(request):
            message = f"{caller.title} may not use every model here, which this route needs."
            exchange.fail(Failure(Reason.FORBIDDEN, message))

    def splitting(self, split: Callable[[Exchange], SplitFilter]) -> FilterFactory:
        def make(exchange: Exchange) -> Filter | None:
            request, plain = exchange.request, split(exchange)
            path = endpoints.api_path(request)
            if path is not None and endpoints.is_listing(path):
                return None  # The source has every model that a client can reach here.
            if request.method != "POST" or path not in ENDPOINTS:
                return plain
            if (target := plain.target()) is None:
                return None
            if target not in self._targets:
                app = target.app
                self._targets[target] = ModelCatalog(app.name, app.record.llm, self._config)
            return ModelSplitFilter(exchange, self._servers, target, self._targets[target])

        return make

    def handler(self, exchange: Exchange) -> Filter | None:
        request = exchange.request
        path = self._claim(request)
        if path in ENDPOINTS and request.method == "POST":
            return InferenceFilter(self._servers, self._endpoints[path], exchange)
        if path is not None and endpoints.is_listing(path) and request.method == "GET":
            return ListingFilter(self._servers, path, exchange)
        if path is not None and not self._ingress_route(request.method, path):
            return UnservedFilter(exchange)
        return None

    def leaves_to_ingress(self, method: str, path: str) -> bool:
        """Whether an ingress that stays in charge has a route with just this spelling."""
        return self._servers.catalog.defers and self._ingress_route(method, path) == path

    def _claim(self, request: Request) -> str | None:
        """The path after the prefix, if it is under /v1. Sets the route and the error format."""
        path = endpoints.api_path(request)
        if path is not None:
            request.error_format = endpoints.error_format(request, path)
            if template := endpoints.template_of(path):
                request.info.route = request.root_path + request.prefix + template
        return path

    def _needs_every_model(self, request: Request) -> bool:
        """Whether it may reach any model, because the gateway cannot tell which one it is for."""
        path, catalog = endpoints.api_path(request), self._servers.catalog
        if path is not None:
            is_listing = endpoints.is_listing(path) and request.method == "GET"
            return not (is_listing or (path in ENDPOINTS and request.method == "POST"))
        # An application with configured models may also have pages of its own.
        is_page = request.protocol == HTTP and request.method in ("GET", "HEAD")
        return not is_page or catalog.discovered or catalog.defers

    def _ingress_route(self, method: str, path: str) -> str | None:
        return self._app.templates.match(method, path) if self._app.templates else None

    def _own_version(self, endpoint: Endpoint) -> Endpoint:
        """An ingress that has a translated API's route keeps it."""
        catalog, route = self._servers.catalog, self._ingress_route("POST", endpoint.path)
        # A server that is not Ray's may have routes that Serve cannot see.
        may_have = catalog.defers and not catalog.discovered and (route or not self._app.templates)
        if endpoint.translation is not None and (route == endpoint.path or may_have):
            return replace(endpoint, translation=None, ingress_only=True)
        return endpoint


def normalize_path(config: schema.Config, apps: Iterable[str], exchange: Exchange) -> None:
    """A filter that lets guards judge a model route in its usual spelling.

    `apps` are the applications that may get the request. If none has models, the path stays.
    """
    request, router = exchange.request, exchange.router
    path, sent = endpoints.api_path(request), request.path[len(request.prefix) :]
    if path is None or path == sent or not endpoints.template_of(path):
        return
    for route in filter(None, map(router.route, apps)):
        models = ModelRoutes.of(route, config, router.table)
        if models is not None and not models.leaves_to_ingress(request.method, sent):
            request.path = request.prefix + path
            request.raw_path = quote(request.path).encode()
            return
