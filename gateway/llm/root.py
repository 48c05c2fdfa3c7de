"""`/v1` at the root: the models of all applications, routed by the request's `model`.

A request is sent into its model's application, and passes that one's whole chain of filters.
"""

from collections.abc import Callable
from itertools import takewhile
from typing import Any

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import Headers
from gateway.config import schema
from gateway.filters.cors import Cors, CorsFilter
from gateway.llm import endpoints
from gateway.llm.body import NO_BODY, Steps, read
from gateway.llm.catalog import RootCatalog, ServedModel, plain_card, unknown_model
from gateway.llm.choices import Aliases, Choice, Chooser
from gateway.llm.errors import Refusal
from gateway.llm.listing import Card, send_card, send_listing, spellings
from gateway.llm.reader import BodyReader
from gateway.llm.servers import ModelServers
from gateway.llm.unserved import unknown_route
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.route import RouteConfig
from gateway.proxy.router import Router

_OPEN = Cors(schema.Cors.model_construct(origins=["*"]))
_NO_CREDENTIAL = Failure(
    Reason.NO_KEY, "Send a valid API key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
)
_NO_MODELS = Failure(Reason.FORBIDDEN, "No application with models is open to this request.")
_CROSS_ORIGIN = Failure(Reason.FORBIDDEN, "This cross-origin request is not allowed.")


class RootRoutes:
    """Its public methods are filter factories, for requests that match no application."""

    def __init__(self, config: schema.Config, identify: Callable[[Exchange], Filter | None]):
        self._config = config
        self._identify = identify
        self._catalog = RootCatalog({}, config)
        self._generation = -1

    def label(self, exchange: Exchange) -> Filter | None:
        request = exchange.request
        if (path := self._claim(exchange)) is None:
            return None
        request.error_format = endpoints.error_format(request, path)
        request.info.route = endpoints.template_of(path) or "/v1"
        return CorsFilter(_OPEN, exchange)

    def identify(self, exchange: Exchange) -> Filter | None:
        return self._identify(exchange) if self._claim(exchange) else None

    def handler(self, exchange: Exchange) -> Filter | None:
        if (path := self._claim(exchange)) is None:
            return None
        request, view = exchange.request, _View(self._catalog, exchange)
        if not any(map(view.is_open, self._catalog.apps)):
            exchange.fail(_NO_CREDENTIAL if view.needs_credential() else _NO_MODELS)
        elif request.method == "POST" and path in endpoints.ENDPOINTS:
            return RootFilter(view, self._config.llm.aliases, path, exchange)
        elif request.method == "GET" and endpoints.is_listing(path):
            self._list(exchange, view, path)
        else:
            exchange.fail(unknown_route(request))
        return None

    def _claim(self, exchange: Exchange) -> str | None:
        """With no model on the cluster, /v1 is a path like any other."""
        path, router = endpoints.api_path(exchange.request), exchange.router
        if path is not None and self._generation != router.generation:
            records = {name: app.record for name, app in router.table.apps.items()}
            self._catalog, self._generation = RootCatalog(records, self._config), router.generation
        return path if self._catalog.apps else None

    def _list(self, exchange: Exchange, view: "_View", path: str) -> None:
        catalog, router = self._catalog, exchange.router
        chooser = Chooser(catalog, self._config.llm.aliases, exchange.request, view.is_listed)
        cards: dict[str, Card] = {}
        for id, model in catalog.models.items():
            if id in catalog.duplicates or not view.is_listed(model):
                continue
            cards[id] = {**plain_card(id), **(model.card or {})}
            if not model.discovered:
                servers = ModelServers(router.table.apps[model.app], self._config, router.table)
                cards |= {name: plain_card(name) for name in servers.loaded_adapters(model)}
        cards = {name: card for name, card in cards.items() if chooser.may_use(name)}
        cards = {alias: plain_card(alias) for alias in chooser.usable_aliases()} | cards
        if path == endpoints.MODELS_PATH:
            send_listing(exchange, list(cards.values()))
        elif card := next(filter(None, map(cards.get, spellings(path))), None):
            send_card(exchange, card)
        else:
            exchange.fail(unknown_model(spellings(path)[0]))


class _View:
    """The applications with models, as one request finds them."""

    def __init__(self, catalog: RootCatalog, exchange: Exchange) -> None:
        self.catalog = catalog
        self._router: Router = exchange.router
        self._request: Request = exchange.request

    def is_open(self, app: str) -> bool:
        route = self._router.route(app)
        return route is not None and route.is_open_to(self._request)

    def may_enter(self, model: ServedModel) -> bool:
        return any(map(self.is_open, self.catalog.owners[model.id]))

    def is_listed(self, model: ServedModel) -> bool:
        """Only a customised ingress knows whom it shows its models."""
        own, route = self.catalog.apps[model.app], self._router.route(model.app)
        is_hidden = own.customised and own.defers
        return not is_hidden and route is not None and route.is_listed_for(self._request)

    def needs_credential(self) -> bool:
        routes = filter(None, map(self._router.route, self.catalog.apps))
        return self._request.caller is None and any(route.guarded for route in routes)

    def allows_origin(self, route: RouteConfig) -> bool:
        """The root lets every preflight pass, because a preflight names no model."""
        origin, cors = self._request.header(b"origin"), route.settings.cors
        if origin is None:
            return True
        return Cors(cors).allows(origin) if cors else not self.catalog.apps[route.app.name].defers


class RootFilter(BodyReader):
    """Stays first in the chain while the request tries one application after another."""

    def __init__(self, view: _View, aliases: Aliases, path: str, exchange: Exchange) -> None:
        super().__init__(exchange)
        self.body = NO_BODY
        self.asked: Any = None  # the request's `model`
        self._view = view
        self._aliases = aliases
        self._path = path
        self._names: list[str] = []  # for the application that the request is in
        self._later: list[Choice] = []
        request = self.request
        self._as_sent = (list(request.headers), request.query, request.length, request.timeout)

    def on_body(self, data: bytes) -> Steps[None]:
        view = self._view
        self.body = yield from read(data)
        self.asked = self.body.fields.get("model")
        choices = Chooser(view.catalog, self._aliases, self.request, view.may_enter).choose(
            self.asked
        )
        if isinstance(choices, Failure):
            is_hidden = choices.reason is Reason.NOT_FOUND and view.needs_credential()
            raise Refusal(_NO_CREDENTIAL if is_hidden else choices)
        self._later = choices
        yield
        self._enter_next()

    def take_choices(self) -> tuple[list[str], Callable[[], None] | None]:
        """For the application's filter: its models to try, and what to call if they all fail."""
        if not self._later:
            self.body = NO_BODY
        return self._names, self._enter_next if self._later else None

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        self.body = NO_BODY
        self.hold(0)
        return headers

    def _enter_next(self) -> None:
        exchange, request, app = self.exchange, self.request, self._later[0].model.app
        self._names = [c.name for c in takewhile(lambda c: c.model.app == app, self._later)]
        del self._later[: len(self._names)]
        route = exchange.router.route(app)
        if route is None and self._later:
            self._enter_next()
        elif route is None:
            exchange.fail(unknown_model(self.asked or "for this request"))
        elif not self._view.allows_origin(route):
            exchange.fail(_CROSS_ORIGIN)
        else:
            # Undo what the application before has changed.
            headers, request.query, request.length, request.timeout = self._as_sent
            request.headers[:] = headers
            request.prefix, request.path, request.raw_path = "", self._path, self._path.encode()
            request.extra, request.affinity = None, ()
            exchange.router.headers.read_steering(request)
            self.hold(len(self.body.data) if self._later else 0)
            exchange.enter(route, self, self.body.data)
