"""`/v1/models` and `/v1/models/{id}`.

The gateway answers by itself when it can. Only Ray's ingress can list the adapters in storage.
"""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers
from gateway.llm.catalog import ServedModel, plain_card, unknown_model
from gateway.llm.servers import ModelServers
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter

Card = Mapping[str, Any]

MODELS_PATH = "/v1/models"
_JSON = (b"content-type", b"application/json")
_MAX_LISTING = 16 * 1024 * 1024
_TOO_LONG = Failure(Reason.HANDLER_FAILED, "The ingress's list of models is too long.")


class ListingFilter(Filter):
    def __init__(self, servers: ModelServers, path: str, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._servers = servers
        self._name = path[len(MODELS_PATH) + 1 :]
        self._to_add: list[Card] = []  # the configured models, which the ingress's listing lacks
        self._body = bytearray()

    def on_request_head(self) -> None:
        if self._name:
            self._show_model()
        else:
            self._list_models()

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        if not self._to_add:
            return headers
        return [header for header in headers if header[0].lower() != b"content-length"]

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes | None:
        if not self._to_add:
            return data
        self._body += data
        if len(self._body) > _MAX_LISTING:
            self.exchange.fail(_TOO_LONG)
        if not end_stream:
            return None
        try:
            listing = orjson.loads(self._body)
            listing["data"] += self._to_add
        except (ValueError, TypeError, KeyError):
            # Not a listing, so a refusal or an error, which the client must see.
            return bytes(self._body)
        return orjson.dumps(listing)

    def _list_models(self) -> None:
        catalog = self._servers.catalog
        models = catalog.models.values()
        if not catalog.defers and all(map(_is_known_here, models)):
            cards = [card for model in models for card in self._cards(model)]
            self._answer({"object": "list", "data": cards})
            return
        self._to_add = [c for m in models if m.direct and not m.discovered for c in self._cards(m)]
        if self._to_add:
            self.request.remove_header(b"accept-encoding")

    def _show_model(self) -> None:
        catalog = self._servers.catalog
        # As in Ray, `--` may stand for a slash.
        for spelling in (self._name, self._name.replace("--", "/")):
            model = catalog.find(spelling)
            if isinstance(model, Failure):
                continue
            for card in self._cards(model) if model.direct else ():
                if card["id"] == spelling:
                    self._answer(card)
                    return
            if not _is_known_here(model):
                return
        if not catalog.defers:
            self.exchange.fail(unknown_model(self._name))

    def _cards(self, model: ServedModel) -> list[Card]:
        adapters = [] if model.discovered else self._servers.loaded_adapters(model)
        return [model.card, *map(plain_card, adapters)] if model.card else []

    def _answer(self, document: Card) -> None:
        self.exchange.respond(200, [_JSON], orjson.dumps(document))


def _is_known_here(model: ServedModel) -> bool:
    return model.direct and bool(model.card) and not (model.discovered and model.has_adapters)
