"""`/v1/models` and `/v1/models/{id}`.

The gateway answers by itself when it can. Only Ray's ingress can list the adapters in storage.
"""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.base.errors import Failure, Reason
from gateway.base.request import Request
from gateway.base.stream import Headers
from gateway.llm.apis import MODELS_PATH, speaks_anthropic
from gateway.llm.catalog import (
    Aliases,
    Chooser,
    ModelServers,
    RootCatalog,
    ServedModel,
    plain_card,
    unknown_model,
)
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter

Card = Mapping[str, Any]

_JSON = (b"content-type", b"application/json")
_MAX_LISTING = 16 * 1024 * 1024
_TOO_LONG = Failure(Reason.HANDLER_FAILED, "The ingress's list of models is too long.")
_UNREADABLE = Failure(Reason.HANDLER_FAILED, "The ingress's answer is not a list of models.")


def list_at_root(exchange: Exchange, catalog: RootCatalog, aliases: Aliases, path: str) -> None:
    def is_listed(model: ServedModel) -> bool:
        # Only a customised ingress knows who may see its models.
        own, route = catalog.apps[model.app], exchange.router.model_route(model.app)
        is_hidden = own.customised and own.uses_ingress
        return not is_hidden and route is not None and route.is_listed_for(exchange.request)

    chooser = Chooser(catalog, aliases, exchange.request, is_listed)
    cards: dict[str, Card] = {}
    for id, model in catalog.models.items():
        if id not in catalog.duplicates and is_listed(model):
            cards[id] = {**plain_card(id), **(model.card or {})}
            if not model.discovered and (route := exchange.router.route(model.app)):
                cards |= {name: plain_card(name) for name in route.models.loaded_adapters(model)}
    cards = {name: card for name, card in cards.items() if chooser.may_use(name)}
    cards = {alias: plain_card(alias) for alias in chooser.usable_aliases()} | cards
    if path == MODELS_PATH:
        _send_listing(exchange, list(cards.values()))
    elif card := next(filter(None, map(cards.get, _spellings(path))), None):
        _send_card(exchange, card)
    else:
        exchange.fail(unknown_model(_spellings(path)[0]))


def _spellings(path: str) -> tuple[str, str]:
    """The ids that a path may mean. As in Ray, `--` may stand for a slash."""
    name = path[len(MODELS_PATH) + 1 :]
    return name, name.replace("--", "/")


def _send_listing(exchange: Exchange, cards: list[Card]) -> None:
    exchange.respond(200, [_JSON], orjson.dumps(_listing(exchange.request, cards)))


def _send_card(exchange: Exchange, card: Card) -> None:
    exchange.respond(200, [_JSON], orjson.dumps(_listing(exchange.request, [card])["data"][0]))


def _listing(request: Request, cards: list[Card]) -> dict[str, Any]:
    if not speaks_anthropic(request, MODELS_PATH):
        return {"object": "list", "data": cards}
    common = {"type": "model", "created_at": "1970-01-01T00:00:00Z", "lifecycle": "active"}
    data = [{"id": card["id"], "display_name": card["id"], **common} for card in cards]
    first, last = (cards[0]["id"], cards[-1]["id"]) if cards else (None, None)
    return {"data": data, "has_more": False, "first_id": first, "last_id": last}


class ListingFilter(Filter):
    """Lists one application's models, or edits the list that its ingress sends."""

    def __init__(self, servers: ModelServers, path: str, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._servers = servers
        self._path = path
        self._chooser = Chooser(servers.catalog, servers.aliases, self.request)
        self._via_proxy = bool(exchange.route and exchange.route.http_fallback)
        self._uses_ingress = servers.catalog.uses_ingress or self._via_proxy
        self._to_add: list[Card] = []  # what the ingress's listing lacks
        self._edits = False
        self._body = bytearray()

    def on_request_head(self) -> None:
        if self._path == MODELS_PATH:
            self._list_models()
        else:
            self._show_model()

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        # Anything else is a refusal or an error, which the client must see.
        self._edits = self._edits and status == 200
        if not self._edits:
            return headers
        return [header for header in headers if header[0].lower() != b"content-length"]

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        if not self._edits:
            return data
        self._body += data
        if len(self._body) > _MAX_LISTING:
            self.exchange.fail(_TOO_LONG)
        if not end_stream:
            return None
        try:
            listing = orjson.loads(self._body)
            cards = self._usable(listing["data"] + self._to_add)
            return orjson.dumps(listing | _listing(self.request, cards))
        except (ValueError, TypeError, KeyError, AttributeError):
            if self._chooser.is_restricted:
                self.exchange.fail(_UNREADABLE)
            return bytes(self._body)

    def _list_models(self) -> None:
        models = self._servers.catalog.models.values()
        aliases: list[Card] = list(map(plain_card, self._chooser.usable_aliases()))
        if not self._uses_ingress and all(map(_is_known_here, models)):
            cards = [card for model in models for card in self._cards(model)]
            _send_listing(self.exchange, self._usable(cards + aliases))
            return
        reached = (m for m in models if m.is_url or (m.direct and not self._via_proxy))
        configured = [model for model in reached if not model.discovered]
        self._to_add = [card for model in configured for card in self._cards(model)] + aliases
        reformats = speaks_anthropic(self.request, MODELS_PATH) and not self._uses_ingress
        self._edits = bool(self._to_add) or self._chooser.is_restricted or reformats
        if self._edits:
            self.request.remove_header(b"accept-encoding")

    def _show_model(self) -> None:
        catalog, names = self._servers.catalog, _spellings(self._path)
        for name in filter(self._chooser.may_use, names):
            model = catalog.find(name)
            for card in self._cards(model) if model and model.direct else ():
                if card["id"] == name:
                    _send_card(self.exchange, card)
                    return
            if name in self._chooser.usable_aliases():
                _send_card(self.exchange, plain_card(name))
                return
            if self._uses_ingress or (model and not _is_known_here(model)):
                return
        self.exchange.fail(unknown_model(names[0]))

    def _usable(self, cards: list[Card]) -> list[Card]:
        """The cards that the caller may use. Of two with one id, the first is kept."""
        kept: dict[str, Card] = {}
        for card in cards:
            if self._chooser.may_use(card["id"]):
                kept.setdefault(card["id"], card)
        return list(kept.values())

    def _cards(self, model: ServedModel) -> list[Card]:
        adapters = [] if model.discovered else self._servers.loaded_adapters(model)
        return [model.card, *map(plain_card, adapters)] if model.card else []


def _is_known_here(model: ServedModel) -> bool:
    return model.direct and bool(model.card) and not (model.discovered and model.has_adapters)
