"""One application's OpenAI routes."""

from gateway.base.request import HTTP, Downstream, Request, Upstream
from gateway.config import schema
from gateway.filters.cors import Cors, is_preflight
from gateway.filters.keys import Key
from gateway.llm import listing
from gateway.llm.inference import Forward, InferenceRequest, Operation
from gateway.llm.servers import Servers
from gateway.proxy.table import App, Table
from gateway.transport.upstream.request import UpstreamRequest, Upstreams

_MODELS = "/v1/models"
_OPERATIONS = {
    "/v1/chat/completions": Operation("chat", "chat"),
    "/v1/completions": Operation("completions", "text_completion"),
    "/v1/embeddings": Operation("embeddings", "embeddings"),
}


class Ingress:
    def __init__(self, app: App, servers: Servers) -> None:
        self._app = app
        self._servers = servers
        catalog = servers.catalog
        self.cors: Cors | None = None
        if not catalog.defers:
            # Open, as Ray's ingress is. An ingress that stays in charge has its own rules.
            rules = schema.Cors.model_construct(origins=["*"], credentials=catalog.discovered)
            self.cors = Cors(rules)

    def claims(self, request: Request) -> bool:
        """Whether the gateway serves this route. May set `request.openai` and `request.route`."""
        path = request.path[len(self._app.prefix) :]
        if request.protocol != HTTP or not path.startswith("/v1/"):
            return False
        if path in _OPERATIONS:
            method = "POST"
        elif path == _MODELS:
            method = "GET"
        elif path.startswith(_MODELS + "/") and path != _MODELS + "/":
            method, path = "GET", _MODELS + "/{model:path}"
        else:
            request.openai = self._servers.catalog.discovered
            return False
        request.openai = True
        request.route = request.root_path + self._app.prefix + path
        return request.method == method or is_preflight(request)

    def open(
        self, request: Request, receiver: Downstream, key: Key | None, proxy: Forward | None = None
    ) -> Upstream:
        """With `proxy`, the request must take that way, and is only measured and limited here.

        Does not call the receiver before the upstream is fed or started.
        """
        servers, path = self._servers, request.path[len(self._app.prefix) :]
        forward = proxy or (lambda to: UpstreamRequest(servers.trips, self._app.pool, request, to))
        if request.method == "POST":
            operation = _OPERATIONS[path]
            return InferenceRequest(
                servers, operation, request, receiver, key, forward, bool(proxy)
            )
        if proxy or request.method != "GET":
            return forward(receiver)
        if path == _MODELS:
            return listing.list_models(servers, request, receiver, forward)
        return listing.show_model(servers, path[len(_MODELS) + 1 :], receiver, forward)


def ingress_for(app: App, config: schema.Config, table: Table, trips: Upstreams) -> Ingress | None:
    servers = Servers(app, config, table, trips)
    catalog = servers.catalog
    return Ingress(app, servers) if catalog.models or catalog.discovered or catalog.defers else None
