"""Admits one request for a model: read it, choose the models, translate it and reserve tokens."""

import contextlib

import orjson
from pydantic import TypeAdapter, ValidationError

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers
from gateway.llm import prompts
from gateway.llm.body import SMALL, Body, Steps, encode, read, read_whole, refuse_two_models
from gateway.llm.budget import Reservation
from gateway.llm.call import ModelCall, Plan, count_usage
from gateway.llm.choices import Choice, Chooser
from gateway.llm.endpoints import COUNT_TOKENS, Endpoint
from gateway.llm.errors import Refusal, bad_request
from gateway.llm.reader import BodyReader
from gateway.llm.root import RootFilter
from gateway.llm.servers import ModelServers
from gateway.proxy.exchange import Exchange

# While a body is translated it exists as JSON, as values, and as JSON again.
_COPIES_IN_TRANSLATION = 3
_as_flag = TypeAdapter(bool).validate_python


class InferenceFilter(BodyReader):
    def __init__(self, servers: ModelServers, endpoint: Endpoint, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._servers = servers
        self._endpoint = endpoint
        route = exchange.route
        # An ingress that stays in charge may accept what the gateway cannot read.
        self._defers = servers.catalog.defers or bool(route and route.http_fallback)
        self._first: Choice | None = None
        self._reservation: Reservation | None = None
        self._call: ModelCall | None = None

    def on_body(self, data: bytes) -> Steps[None]:
        endpoint, caller = self._endpoint, self.request.caller
        plan = yield from self._route(data)
        self._first = plan.choices[0] if plan.choices else None
        if endpoint.translation is not None:
            yield from self._translate(plan)
        limit = caller.tokens if caller else None
        if limit is not None or endpoint.translation is not None:
            plan.estimate = yield from prompts.estimate_tokens(plan.body)
        if endpoint is COUNT_TOKENS:
            answer = orjson.dumps({"input_tokens": plan.estimate, "estimated": True})
            self.exchange.respond(200, [(b"content-type", b"application/json")], answer)
            return
        self._read_stream_flag(plan)
        if self.exchange.ended:
            return
        if caller is not None and limit is not None:
            generates = endpoint.method != "embeddings" and endpoint.path != COUNT_TOKENS.path
            fields = plan.body.fields if generates else None
            self._reservation = Reservation(caller, limit, plan.estimate, fields)
        self.hold(0)
        self.exchange.upstream = self._call = ModelCall(self.exchange, self._servers, plan)
        self.exchange.resume(b"")

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        caller = self.request.caller
        if caller is None or caller.tokens is None:
            return headers
        ours = caller.tokens.headers(b"tokens")
        names = {name for name, _ in ours}
        return [*(header for header in headers if header[0].lower() not in names), *ours]

    def on_end(self) -> None:
        super().on_end()
        used = self._call.finish() if self._call else 0
        if self._reservation is not None:
            self._reservation.settle(used)
        elif self._call is None and self._first is not None and self.exchange.failure:
            count_usage(self.exchange, self._first)

    def _route(self, data: bytes) -> Steps[Plan]:
        root, caller = self.exchange.find(RootFilter), self.request.caller
        is_restricted = caller is not None and caller.models is not None
        try:
            body = root.body if root and root.body.data is data else (yield from read(data))
        except Refusal:
            if is_restricted or not self._defers or self._endpoint.translation is not None:
                raise
            return Plan(self._endpoint, Body(data, {}), [])
        if is_restricted and self._defers:
            yield from refuse_two_models(data)
        name, catalog = body.fields.get("model"), self._servers.catalog
        chooser = Chooser(catalog, self._servers.aliases, self.request)
        # The root has chosen already, unless a filter has changed the model since.
        if root is not None and name == root.asked:
            names, elsewhere = root.take_choices()
            found = [Choice(each, model) for each in names if (model := catalog.find(each))]
            if found and not any(choice.model.id in catalog.duplicates for choice in found):
                return Plan(self._endpoint, body, found, elsewhere)
        choices = chooser.choose(name)
        if not isinstance(choices, Failure):
            return Plan(self._endpoint, body, choices)
        if not self._defers or (is_restricted and choices.reason is not Reason.NOT_FOUND):
            raise Refusal(choices)
        return Plan(self._endpoint, body, [])

    def _translate(self, plan: Plan) -> Steps[None]:
        assert plan.endpoint.translation is not None
        self.hold(_COPIES_IN_TRANSLATION * len(plan.body.data))
        yield
        fields = yield from read_whole(plan.body)
        yield
        try:
            chat, plan.options = yield from plan.endpoint.translation.to_chat(fields)
            yield
            data = encode(chat)
        except RecursionError:
            raise bad_request("The request's body is nested too deeply.") from None
        plan.body = Body(data, chat) if len(data) <= SMALL else (yield from read(data))

    def _read_stream_flag(self, plan: Plan) -> None:
        """Ray's ingress also takes 1 or "true". A plain model is promised a boolean."""
        flag = plan.body.fields.get("stream")
        if isinstance(flag, bool | None):
            return
        if self._defers or self._servers.catalog.discovered:
            with contextlib.suppress(ValidationError):
                plan.body = plan.body.with_fields(stream=_as_flag(flag))
                return
        if not self._defers:
            raise bad_request("The request's stream must be true or false.", "stream")
