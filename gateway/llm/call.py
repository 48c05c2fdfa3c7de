"""An admitted attempt on its way to a model: at its server, through an ingress, or at a URL.

A configured pair of prefill and decode takes two legs, one after the other. Prefill's answer is
its kv_transfer_params, which go to decode ahead of the body.
"""

import asyncio
import contextlib
import re
from functools import partial
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers, Upstream
from gateway.llm.apis import CHAT, COUNT_TOKENS, TOKENIZE, Api, Translation
from gateway.llm.apis.chat import ChatRequest, LeftOut, Translator
from gateway.llm.apis.repairs import FOR_CHAT, FOR_TRANSLATED, REFUSALS, Change, Repair
from gateway.llm.body import (
    NO_BODY,
    SMALL,
    Body,
    Form,
    Steps,
    affinity,
    encode,
    estimate_tokens,
    read,
    read_whole,
    refuse_two_models,
)
from gateway.llm.catalog import Chooser, ModelServers, ServedModel
from gateway.llm.errors import Refusal, bad_request, model_failure
from gateway.llm.usage import TokenUsage, UsageHider, UsageTracker, choice_count, count_usage
from gateway.proxy.ingress_router import link_request
from gateway.telemetry import metrics
from gateway.transport.link_request import UpstreamRequest
from gateway.wire.frames import HttpDetails, ModelDetails
from gateway.wire.model_stream import (
    DECODE_STARTED,
    PREFILL_ENDED,
    PREFILL_STARTED,
    data_of,
    options_for_usage,
)

if TYPE_CHECKING:
    from gateway.llm.request import ModelFilter

_NO_REPLICA = Failure(Reason.UNAVAILABLE, "The model has no replica.", retry_after=1)
_REPLICA_CHECK_SECONDS = 0.5
_ERROR_EVENT = (b'data: {"error"', b'data:{"error"')
# The account at a URL has no credit left, or its model is retired.
_NOT_ON_OFFER = (402, 404)
_REFUSAL_START = 8 * 1024  # the bytes of an error that are searched for its cause
_COUNT = re.compile(rb'"(?:count|input_tokens)":\s*(\d{1,12})\s*[,}]')
_COUNT_SECONDS = 5  # An agent waits for the count, so a busy or starting model is not worth more.
_MAX_HANDOFF = 16 * 1024 * 1024
_TOO_LARGE = Failure(
    Reason.HANDLER_FAILED,
    f"Prefill's kv_transfer_params are over the limit of {_MAX_HANDOFF} bytes.",
)
_as_flag = TypeAdapter(bool).validate_python


class ModelCall:
    """An `Upstream` to the client's exchange, and a `Downstream` to the leg that is running."""

    def __init__(self, owner: "ModelFilter", servers: ModelServers, api: Api) -> None:
        self.body = NO_BODY  # as the model takes it
        self.estimate = 0  # of the prompt's tokens
        self.repairs: list[Repair] = []  # those that could help, if the model refuses the request
        self._owner, self._exchange, self._writer = owner, owner.exchange, owner.writer
        self._request = owner.exchange.request
        self._servers, self._api = servers, api
        self._via_proxy = bool(owner.exchange.route and owner.exchange.route.http_fallback)
        self._name = ""  # of the model, with any adapter
        self._model: ServedModel | None = None  # None if only the ingress knows that name
        self._is_url = False
        # For metrics. A name that only an ingress knows is the client's text, so it is no label.
        self._model_label = ""
        self._translator: Translator | None = None
        self._new_path = CHAT.path if api.translation else ""  # if it is not the client's
        self._left_out = LeftOut()  # by the translation
        # The status, headers and text so far of a refusal that a repair may answer.
        self._refusal: tuple[int, Headers, bytearray] | None = None
        self._usage = UsageTracker(self._exchange.started_at)
        self._hider: UsageHider | None = None
        self._has_started = self._has_answered = False
        self._over_http = False  # so the answer must be read for its usage, which no agent reports
        self._may_lack_route = False  # the body is with an ingress whose routes are unknown
        self._leg: Upstream | None = None
        self._handoff: bytearray | None = None  # prefill's answer so far, while that leg runs
        self._timer: asyncio.TimerHandle | None = None  # for the model's first item
        self._replica_check: asyncio.TimerHandle | None = None
        self._queue_seconds = self._replica_seconds = 0.0  # of earlier legs and attempts

    def prepare(self, body: Body, name: Any, is_resolved: bool) -> Steps[None]:
        """Find the model in the application that admitted the attempt, and make its body.

        Unless it `is_resolved`, `name` is whatever the client sent. Raises `Refusal`.
        """
        servers, catalog, translation = self._servers, self._servers.catalog, self._api.translation
        # An ingress may accept a body or a model that the gateway does not understand.
        is_lenient = catalog.uses_ingress or self._via_proxy
        is_lenient |= self._api.is_extra and not catalog.discovered
        # An alias may have the name of one of its models, so it is never resolved twice.
        chooser = Chooser(catalog, {} if is_resolved else servers.aliases, self._request)
        ingress_may_parse = (is_lenient or self._api.is_extra) and not isinstance(body, Form)
        if chooser.is_restricted and ingress_may_parse and body.error is None:
            yield from refuse_two_models(body.data)
        found = body.error or chooser.choose(name)
        if not isinstance(found, Failure):
            self._name, self._model = found[0]
            self._is_url, self._model_label = self._model.is_url, self._model.id
        elif not is_lenient or (chooser.is_restricted and found.reason is not Reason.NOT_FOUND):
            raise Refusal(found)
        elif isinstance(name, str):
            self._name = name
        fields, done = body.fields, self._owner.repairs
        if translation is not None or done:
            body, chat = yield from _rewrite(body, translation, list(done.values()))
            fields, self._left_out = chat.fields, chat.left_out
        elif self._is_url and not body.is_whole:
            # A server of another kind must not be left to choose between two members of one name.
            body = Body(body.data, (yield from read_whole(body)))
        if translation is not None or self._api.path == CHAT.path:
            known = FOR_CHAT if translation is None else FOR_TRANSLATED
            self.repairs = [each for each in known if each not in done and each.applies(fields)]
        self.estimate = yield from estimate_tokens(body)
        if translation is not None:
            self._translator = translation.translator(self._name, self.estimate, chat.options)
        self.body = body
        # Ray's ingress also takes 1 or "true" for `stream`. A plain model is promised a boolean.
        if isinstance(flag := body.fields.get("stream"), bool | None):
            return
        if is_lenient or catalog.discovered:
            with contextlib.suppress(ValidationError):
                self.body = body.with_fields(stream=_as_flag(flag))
                return
        if not is_lenient:
            raise bad_request("The request's stream must be true or false.", "stream")

    # From the exchange

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        """`prepare` has had the whole body already."""

    def start(self) -> None:
        model, servers = self._model, self._servers
        body, self.body, self._has_started = self.body, NO_BODY, True
        self._end_leg()
        self._writer.begin(self._translator, body.fields.get("stream") is True, servers.keep_alive)
        if model is not None and self._owner.choices:
            if servers.is_down(model):
                self.on_failure(_NO_REPLICA)
                return
            self._check_replicas(model)
        api = self._api
        if model is not None and model.is_url:
            self._to_url(model, body)
        elif model is None or api.ingress_only or self._via_proxy or servers.needs_ingress(model):
            self._to_ingress(body)
        elif not api.is_extra or (api is TOKENIZE and model.discovered):
            self._to_model(model, body)
        elif servers.ingress_route("POST", api.path):
            self._to_ingress(body)
        elif not servers.knows_routes:
            self._try_ingress(body)
        else:
            self._to_model(model, body)

    def resume_writing(self) -> None:
        if self._leg is not None:
            self._leg.resume_writing()

    def hang_up(self) -> None:
        self._owner.hung_up = True
        if self._leg is not None:
            self._leg.hang_up()

    def cancel(self) -> None:
        """Stop the leg, and give the request's record the time of all legs."""
        self._stop_timers()
        self._drop_body()
        if self._leg is not None:
            self._leg.cancel()
        self._leg, info = None, self._request.info
        info.queue_seconds += self._queue_seconds
        if info.replica_seconds is not None:
            info.replica_seconds += self._replica_seconds
        self._queue_seconds = self._replica_seconds = 0.0

    def shed(self, failure: Failure) -> None:
        self._exchange.fail(failure)

    # The legs

    def _to_ingress(self, body: Body) -> None:
        request, body = self._request, self._for_http(body, self._name)
        self._fit_head(body)
        ours = {b"content-length": b"%d" % len(body.data)}
        if self._new_path or isinstance(body, Form):
            ours[b"content-type"] = body.content_type
        # The gateway reads the answer for its usage, so that must not be compressed.
        dropped = (b"accept-encoding", b"transfer-encoding", *ours)
        request.headers[:] = [*(h for h in request.headers if h[0] not in dropped), *ours.items()]
        self._send(self._exchange.connect(self, self._discovered_id()), body.data)

    def _fit_head(self, body: Body) -> None:
        """Gives the request the length and the path of a body that may have been translated."""
        request = self._request
        request.length = len(body.data)
        if self._new_path:
            request.path = request.prefix + self._new_path
            request.raw_path, request.query = quote(request.path).encode(), b""

    def _try_ingress(self, body: Body) -> None:
        """If the ingress answers 404, the model's own method gets the request."""
        self._request.details = HttpDetails(may_lack_handler=True)
        self.body, self._may_lack_route = body, True
        self._to_ingress(body)
        if self._may_lack_route:
            self._exchange.upstreams.buffers.hold_request(self, len(body.data))

    def _to_url(self, model: ServedModel, body: Body) -> None:
        request, server = self._request, self._servers.url_server(model)
        self._await_first_item(model, body)
        request.model_id, request.info.deployment = "", ""
        body = self._for_http(body, server.name, must_encode=True)
        path = self._new_path or self._api.path
        buffers = self._exchange.upstreams.buffers
        self._send(server.connect(request, self, buffers, path, body.content_type), body.data)

    def _for_http(self, body: Body, name: str, must_encode: bool = False) -> Body:
        """Names the model, and asks for usage. With `must_encode`, no member is left repeated."""
        self._over_http, changes = True, dict[str, Any]()
        if name and (must_encode or isinstance(body, Form) or name != body.fields.get("model")):
            changes["model"] = name
        is_chat = self._api.generates and not self._api.ingress_only
        if is_chat and body.fields.get("stream") and (asking := options_for_usage(body.fields)):
            changes["stream_options"], self._hider = asking, UsageHider()
        if is_chat and "n" in body.fields:
            self._usage.choice_count = choice_count(body.fields)
        return body.with_fields(**changes) if changes else body

    def _await_first_item(self, model: ServedModel, body: Body) -> None:
        """Starts the timer, and says which replica's cache may have the prompt."""
        request, servers = self._request, self._servers
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(servers.first_item_seconds, self._time_out)
        if request.session_id and not servers.has_own_balance:
            request.affinity = (request.session_id.encode(),)
        elif servers.balances_by_prefix(model):
            request.affinity = affinity(body.fields, len(body.data))

    def _to_model(self, model: ServedModel, body: Body) -> None:
        request = self._request
        self._await_first_item(model, body)
        # This replaces what the client's headers say: a server loads the adapter that it names.
        request.model_id = "" if self._name == model.id else self._name
        if (route := self._exchange.route) and route.app.record.ingress_router:
            # Ray's router reads the path and the body, and knows none of our aliases.
            if self._name != body.fields.get("model"):
                body = body.with_fields(model=self._name)
            self._fit_head(body)
        if model.prefill is None or not self._api.generates:
            self._to_server(model.server, body.data)
            return
        self.body, self._handoff = Body(body.data, {}), bytearray()
        self._usage.steps[PREFILL_STARTED] = monotonic()
        self._to_server(model.prefill, body.data, leg="prefill")
        if self._leg is not None:
            self._exchange.upstreams.buffers.hold_request(self, len(body.data))

    def _read_handoff(self, handoff: bytearray, data: bytes, end_stream: bool) -> None:
        assert self._model is not None
        handoff += data
        if len(handoff) > _MAX_HANDOFF:
            self.on_failure(_TOO_LARGE)
        elif end_stream:
            self._usage.steps[PREFILL_ENDED] = self._usage.steps[DECODE_STARTED] = monotonic()
            body = bytes(handoff) + self.body.data
            self._drop_body()
            self._end_leg()
            self._to_server(self._model.server, body, leg="decode", handoff_size=len(handoff))

    def _to_server(
        self, deployment: str, body: bytes, leg: str = "", handoff_size: int = 0
    ) -> None:
        request, pool = self._request, self._servers.pool(deployment)
        if isinstance(pool, Failure):
            self.on_failure(pool)
            return
        request.info.deployment = deployment
        request.details = ModelDetails(self._api.method, self._name, leg, handoff_size)
        upstreams, clusters = self._exchange.upstreams, self._exchange.router.clusters
        if clusters is None:
            table = self._exchange.router.table
            self._send(link_request(upstreams, table, pool, request, self, "llm"), body)
            return
        # Decode reads the cache of the prefill replica, so both legs stay in one cluster.
        assert self._model is not None
        needed = (deployment, self._model.server) if leg == "prefill" else (deployment,)
        model, only = self._discovered_id(), request.info.cluster if leg == "decode" else ""
        self._send(clusters.to_server(upstreams, request, self, needed, model, only), body)

    def _discovered_id(self) -> str:
        return self._model.id if self._model and self._model.discovered else ""

    def _send(self, leg: Upstream | Failure, body: bytes) -> None:
        if isinstance(leg, Failure):
            self.on_failure(leg)
            return
        self._leg = leg
        # Each call below may end the leg at once, as when memory or a queue is full.
        leg.on_request_body(body, end_stream=True)
        if self._leg is leg:
            leg.start()
        if self._owner.hung_up and self._leg is leg:
            leg.hang_up()

    def _end_leg(self) -> None:
        """Each leg overwrites the record's times, so those so far are put aside until `cancel`."""
        info = self._request.info
        self._queue_seconds += info.queue_seconds
        self._replica_seconds += info.replica_seconds or 0.0
        info.queue_seconds, info.replica_seconds, info.log_fields = 0.0, None, None

    def _drop_body(self) -> None:
        """Forget what was kept for a second leg."""
        if self._handoff is not None or self._may_lack_route:
            self.body, self._handoff, self._may_lack_route = NO_BODY, None, False
            self._exchange.upstreams.buffers.hold_request(self, 0)

    def _check_replicas(self, model: ServedModel) -> None:
        """A model may lose its last replica while the request waits, as when its cluster dies."""
        leg = self._leg
        if isinstance(leg, UpstreamRequest) and leg.is_queued and self._servers.is_down(model):
            self.on_failure(_NO_REPLICA)
        else:
            later = asyncio.get_running_loop().call_later
            self._replica_check = later(_REPLICA_CHECK_SECONDS, self._check_replicas, model)

    def _time_out(self) -> None:
        message = f"The model gave no answer in {self._servers.first_item_seconds:g} s."
        self.on_failure(Failure(Reason.TIMEOUT, message))

    def _stop_timers(self) -> None:
        for timer in filter(None, (self._timer, self._replica_check)):
            timer.cancel()
        self._timer = self._replica_check = None

    # From the leg

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        if status == 404 and self._may_lack_route:
            assert self._leg is not None and self._model is not None
            body, self._over_http = self.body, False
            self._leg.cancel()
            self._drop_body()
            self._end_leg()
            self._to_model(self._model, body)
            return
        if status in REFUSALS and self.repairs:
            self._refusal = (status, headers, bytearray())
            self._read_refusal(data, end_stream)
            return
        # Prefill's error is the client's answer, like any other.
        if self._handoff is None or status != 200:
            self._drop_body()
            headers = self._usage.read_head(status, headers)
            is_its_fault = _is_models_fault(status) or (self._is_url and status in _NOT_ON_OFFER)
            if is_its_fault and self._owner.choices:
                self._fail_over(status)
                return
            if not self._usage.streams:
                self._hider = None
            elif self._hider is not None:
                headers = [header for header in headers if header[0].lower() != b"content-length"]
            self._writer.on_head(status, headers, self._usage.streams)
        self.on_response_body(data, end_stream)

    def _read_refusal(self, data: bytes, end_stream: bool) -> None:
        """Send the request again if a repair fits the model's error. Otherwise pass that on."""
        assert self._refusal is not None
        status, headers, text = self._refusal
        text += data
        if not end_stream and len(text) < _REFUSAL_START:
            return
        repairs, self.repairs, self._refusal = self.repairs, [], None
        for repair in repairs:
            if found := repair.refusal.search(bytes(text[:_REFUSAL_START])):
                self.cancel()
                self._owner.try_again(repair, partial(repair.apply, found))
                return
        self.on_response_head(status, headers, bytes(text), end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if self._refusal is not None:
            self._read_refusal(data, end_stream)
            return
        if self._handoff is not None:
            self._read_handoff(self._handoff, data, end_stream)
            return
        if not self._has_answered and not self._begin_answer(data, end_stream):
            return
        usage = self._usage
        if usage.streams:
            usage.read_events(data)
        elif self._api.generates:
            usage.answer_size += len(data)
        if self._over_http:
            usage.read_usage(data)
            if self._hider is not None:
                data = self._hider.feed(data, end_stream)
        self._writer.on_body(data, end_stream)

    def _begin_answer(self, data: bytes, end_stream: bool) -> bool:
        """Servers send a stream's head before its first item, which may still be an error."""
        if not data and not end_stream:
            return False
        if self._owner.choices and data.startswith(_ERROR_EVENT):
            status = model_failure(0, data_of(data.partition(b"\n")[0])).http_status
            if _is_models_fault(status):
                self._fail_over(status)
                return False
        self._has_answered = True
        self._stop_timers()
        self._owner.on_answer()
        return True

    def on_failure(self, failure: Failure) -> None:
        may_fail_over = failure.reason is Reason.OVERLOADED or _is_models_fault(failure.http_status)
        if may_fail_over and self._owner.choices:
            self._fail_over(failure.http_status)
        else:
            self._exchange.fail(failure)

    def is_writable(self) -> bool:
        return self._handoff is not None or self._exchange.is_writable()

    def pause_reading(self) -> None:
        """The whole request is here already."""

    def resume_reading(self) -> None: ...

    # The end

    def finish(self) -> int:
        """Record the request, and return the tokens that it costs its caller."""
        self.cancel()
        info, failure, usage = self._request.info, self._exchange.failure, self._usage
        if not self._has_started:
            if failure is not None and self._model is not None:
                count_usage(self._exchange, self._model.id)
            return 0
        if failure is not None:
            error = str(failure.http_status)
        else:
            error = "" if self._writer.is_complete else "cancelled"
        # A request that was refused costs nothing. One that was abandoned has been worked on.
        # Serve's proxy does not say when a replica has it, so there only our own refusal is free.
        is_relayed = self._via_proxy and self._over_http and not self._is_url
        is_relayed &= failure is None or failure.reason is Reason.TIMEOUT
        was_sent = usage.status or info.replica_id or is_relayed
        is_charged = was_sent and usage.status < 400 and self._api.path != COUNT_TOKENS.path
        prompt, answer = self._measure(error, self.estimate if is_charged else None)
        if self._model is not None:
            info.log_fields = {"model": self._name, **(info.log_fields or {})}
        if names := self._left_out.names:
            info.log_fields = {**(info.log_fields or {}), "left_out": ",".join(names)}
        for kind, count in self._left_out.counts.items():
            labels = (info.app, self._model_label, kind)
            self._exchange.recorder.count(metrics.LEFT_OUT.name, labels, count)
        count_usage(self._exchange, self._model_label)
        return (prompt or 0) + answer

    def _fail_over(self, status: int) -> None:
        self.cancel()
        self._measure(str(status))
        labels = (self._request.info.app, self._model_label)
        self._exchange.recorder.count(metrics.FAILOVERS.name, labels)
        self._owner.fail_over(status)

    def _measure(self, error: str, estimate: int | None = None) -> TokenUsage:
        info, model = self._request.info, self._model
        labels = (info.app, self._api.operation, model.id) if model else None
        return self._usage.close(info, self._exchange.recorder, labels, error, estimate)


class TokenCount(ModelCall):
    """Anthropic's `count_tokens`: the model's own count of the translated chat, or an estimate."""

    _tail = b""  # of the answer so far, which also lists every token
    _untranslated = NO_BODY  # kept while a server at a URL may still be asked to count it

    def prepare(self, body: Body, name: Any, is_resolved: bool) -> Steps[None]:
        yield from super().prepare(body, name, is_resolved)
        if self._is_url:
            self._untranslated = Body(body.data, (yield from read_whole(body)))

    def start(self) -> None:
        model, servers, body = self._model, self._servers, self.body
        self.body, self.repairs, self._api, self._new_path = NO_BODY, [], TOKENIZE, TOKENIZE.path
        if body.fields.get("stream"):
            body = body.with_fields(stream=False)
        if model is None or servers.is_down(model):
            self._answer(None)
        elif model.is_url:
            self._to_url(model, body)
        elif not (self._via_proxy or servers.needs_ingress(model)):
            self._to_model(model, body)
        elif servers.ingress_route("POST", TOKENIZE.path):
            self._to_ingress(body)
        else:
            self._answer(None)
        self._limit_wait()

    def _limit_wait(self) -> None:
        """Answers with the estimate if the model takes too long."""
        if self._leg is not None:
            self._stop_timers()
            self._timer = asyncio.get_running_loop().call_later(_COUNT_SECONDS, self._answer, None)

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        if status == 200:
            self.on_response_body(data, end_stream)
        else:
            self._answer(None)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        text = self._tail + data
        self._tail = text[-64:]
        if found := _COUNT.search(text):
            self._answer(int(found[1]))
        elif end_stream and self._untranslated is not NO_BODY:
            self._ask_as_anthropic()
        elif end_stream:
            self._answer(None)

    def _ask_as_anthropic(self) -> None:
        """llama.cpp's /tokenize ignores a chat, but it has Anthropic's route."""
        assert self._model is not None
        body, self._untranslated, self._new_path = self._untranslated, NO_BODY, COUNT_TOKENS.path
        self.cancel()
        self._to_url(self._model, body)
        self._limit_wait()

    def on_failure(self, failure: Failure) -> None:
        self._answer(None)

    def _answer(self, count: int | None) -> None:
        self.cancel()
        estimate = {"input_tokens": self.estimate, "estimated": True}
        answer = encode(estimate if count is None else {"input_tokens": count})
        self._exchange.respond(200, [(b"content-type", b"application/json")], answer)


def _is_models_fault(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _rewrite(
    body: Body, translation: Translation | None, repairs: list[Change]
) -> Steps[tuple[Body, ChatRequest]]:
    """The chat completion request for a body that must be translated, repaired, or both."""
    fields = yield from read_whole(body)
    yield
    try:
        if translation is not None:
            chat = yield from translation.to_chat(fields)
        else:
            chat = ChatRequest({}, (), {})
            chat.fields |= fields
        for repair in repairs:
            yield from repair(chat.fields, chat.left_out)
        yield
        data = encode(chat.fields)
    except RecursionError:
        raise bad_request("The request's body is nested too deeply.") from None
    body = Body(data, chat.fields) if len(data) <= SMALL else (yield from read(data))
    if body.error is not None:
        raise Refusal(body.error)
    return body, chat
