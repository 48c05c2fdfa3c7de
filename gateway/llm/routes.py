"""Which of an application's requests belong to the OpenAI API, and the filters for those."""

from gateway.base.request import HTTP, Request
from gateway.config import schema
from gateway.filters.cors import Cors, CorsFilter, is_preflight
from gateway.llm.errors import OPENAI
from gateway.llm.inference import InferenceFilter, Operation
from gateway.llm.listing import MODELS_PATH, ListingFilter
from gateway.llm.servers import ModelServers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.route import RouteConfig
from gateway.proxy.table import Table

_OPERATIONS = {
    "/v1/chat/completions": Operation("chat", "chat"),
    "/v1/completions": Operation("completions", "text_completion"),
    "/v1/embeddings": Operation("embeddings", "embeddings"),
}


class ModelRoutes:
    """Its public methods are filter factories."""

    def __init__(self, route: RouteConfig, servers: ModelServers) -> None:
        self._route = route
        self._prefix = route.app.prefix
        self._servers = servers
        # Open, as Ray's ingress is.
        self._cors = Cors(
            schema.Cors.model_construct(origins=["*"], credentials=servers.catalog.discovered)
        )

    @classmethod
    def of(cls, route: RouteConfig, config: schema.Config, table: Table) -> "ModelRoutes | None":
        """None for an application that has no models."""
        servers = ModelServers(route.app, config, table)
        catalog = servers.catalog
        return (
            cls(route, servers) if catalog.models or catalog.discovered or catalog.defers else None
        )

    def label(self, exchange: Exchange) -> None:
        """Comes first, so that spans have the route and refusals have OpenAI's shape."""
        self._claim(exchange.request)

    def default_cors(self, exchange: Exchange) -> Filter | None:
        # An ingress that stays in charge has its own rules.
        if self._servers.catalog.defers or not self._claim(exchange.request):
            return None
        return CorsFilter(self._cors, exchange)

    def handler(self, exchange: Exchange) -> Filter | None:
        request = exchange.request
        path = self._claim(request)
        via_proxy = bool(self._route.http_fallback)
        if path and request.method == "POST":
            return InferenceFilter(self._servers, _OPERATIONS[path], via_proxy, exchange)
        if path and request.method == "GET" and not via_proxy:
            return ListingFilter(self._servers, path, exchange)
        return None

    def _claim(self, request: Request) -> str | None:
        """The path after the prefix, if the gateway serves it. Sets the route and error format."""
        template = path = request.path[len(self._prefix) :]
        if request.protocol != HTTP or not path.startswith("/v1/"):
            return None
        if path in _OPERATIONS:
            method = "POST"
        elif path == MODELS_PATH:
            method = "GET"
        elif path.startswith(MODELS_PATH + "/") and path != MODELS_PATH + "/":
            method, template = "GET", MODELS_PATH + "/{model:path}"
        else:
            if self._servers.catalog.discovered:
                request.error_format = OPENAI
            return None
        request.error_format = OPENAI
        request.info.route = request.root_path + self._prefix + template
        return path if request.method == method or is_preflight(request) else None
