"""`/v1/models` and `/v1/models/{id}`.

The gateway answers by itself when it can. Only Ray's ingress can list the adapters in storage.
"""

from collections.abc import Mapping
from typing import Any

import orjson

from gateway.base.errors import Failure, Reason
from gateway.base.request import Downstream, Request, ResponseHead, Upstream
from gateway.llm.catalog import Model, plain_card, unknown_model
from gateway.llm.inference import Forward, ask_for_plain_text
from gateway.llm.servers import Servers

Card = Mapping[str, Any]

_JSON = (b"content-type", b"application/json")
_MAX_LISTING = 16 * 1024 * 1024


def list_models(
    servers: Servers, request: Request, receiver: Downstream, forward: Forward
) -> Upstream:
    catalog = servers.catalog
    models = catalog.models.values()
    if not catalog.defers and all(map(_is_known_here, models)):
        cards = [card for model in models for card in _cards(servers, model)]
        return Answer(receiver, {"object": "list", "data": cards})
    ours = [c for m in models if m.direct and not m.discovered for c in _cards(servers, m)]
    if not ours:
        return forward(receiver)
    ask_for_plain_text(request)
    merger = Merger(receiver, ours)
    merger.upstream = forward(merger)
    return merger.upstream


def show_model(servers: Servers, name: str, receiver: Downstream, forward: Forward) -> Upstream:
    catalog = servers.catalog
    # As in Ray, `--` may stand for a slash.
    for spelling in (name, name.replace("--", "/")):
        model = catalog.find(spelling)
        if isinstance(model, Failure):
            continue
        for card in _cards(servers, model) if model.direct else ():
            if card["id"] == spelling:
                return Answer(receiver, card)
        if not _is_known_here(model):
            return forward(receiver)
    return forward(receiver) if catalog.defers else Answer(receiver, unknown_model(name))


def _is_known_here(model: Model) -> bool:
    return model.direct and bool(model.card) and not (model.discovered and model.has_adapters)


def _cards(servers: Servers, model: Model) -> list[Card]:
    adapters = [] if model.discovered else servers.loaded_adapters(model)
    return [model.card, *map(plain_card, adapters)] if model.card else []


class Answer:
    """An `Upstream` that knows its answer already."""

    def __init__(self, receiver: Downstream, answer: Card | Failure) -> None:
        self._receiver = receiver
        self._answer = answer

    def start(self) -> None:
        if isinstance(self._answer, Failure):
            self._receiver.fail(self._answer)
        else:
            self._receiver.reply((200, [_JSON]), orjson.dumps(self._answer), False)

    def feed(self, data: bytes, more: bool) -> None: ...

    def resume(self) -> None: ...

    def hang_up(self) -> None: ...

    def cancel(self) -> None: ...


class Merger:
    """A `Downstream` that adds the configured models to the ingress's listing."""

    upstream: Upstream

    def __init__(self, receiver: Downstream, cards: list[Card]) -> None:
        self._receiver = receiver
        self._cards = cards
        self._head: ResponseHead | None = None
        self._body = bytearray()

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        self._head = self._head or head
        self._body += data
        if len(self._body) > _MAX_LISTING:
            self.upstream.cancel()
            self.fail(Failure(Reason.HANDLER_FAILED, "The ingress's list of models is too long."))
        elif not more:
            try:
                listing = orjson.loads(self._body)
                listing["data"] += self._cards
            except (ValueError, TypeError, KeyError):
                # Not a listing, so a refusal or an error, which the client must see.
                self._receiver.reply(self._head, bytes(self._body), False)
            else:
                self._receiver.reply((200, [_JSON]), orjson.dumps(listing), False)

    def fail(self, failure: Failure) -> None:
        self._receiver.fail(failure)

    def is_writable(self) -> bool:
        return True

    def pause_reading(self) -> None:
        self._receiver.pause_reading()

    def resume_reading(self) -> None:
        self._receiver.resume_reading()
