"""An admitted attempt on its way to a model: at its server, or through the application's ingress.

A configured pair of prefill and decode takes two legs, one after the other. Prefill's answer is
its kv_transfer_params, which go to decode ahead of the body.
"""

import asyncio
import contextlib
from time import monotonic
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from pydantic import TypeAdapter, ValidationError

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers, Upstream
from gateway.llm.apis import CHAT, Api, Translation
from gateway.llm.apis.chat import Translator
from gateway.llm.body import (
    CHARACTERS_PER_TOKEN,
    NO_BODY,
    SMALL,
    Body,
    Steps,
    affinity,
    encode,
    estimate_tokens,
    read,
    read_whole,
    refuse_two_models,
)
from gateway.llm.catalog import Chooser, ModelServers, ServedModel
from gateway.llm.errors import Refusal, bad_request
from gateway.llm.usage import TokenUsage, UsageTracker, count_usage
from gateway.telemetry import metrics
from gateway.transport.link_request import UpstreamRequest
from gateway.wire.frames import ModelDetails
from gateway.wire.model_stream import DECODE_STARTED, PREFILL_ENDED, PREFILL_STARTED

if TYPE_CHECKING:
    from gateway.llm.request import ModelFilter

_NO_REPLICA = Failure(Reason.UNAVAILABLE, "The model has no replica.", retry_after=1)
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
        self.estimate = 0  # of the prompt's tokens, if anything needs it
        self._owner, self._exchange, self._writer = owner, owner.exchange, owner.writer
        self._request = owner.exchange.request
        self._servers, self._api = servers, api
        self._via_proxy = bool(owner.exchange.route and owner.exchange.route.http_fallback)
        self._name = ""  # of the model, with any adapter
        self._model: ServedModel | None = None  # None if only the ingress knows that name
        self._translator: Translator | None = None
        self._usage = UsageTracker(self._exchange.started_at)
        self._has_started = False
        self._via_ingress = api.ingress_only or self._via_proxy
        self._leg: Upstream | None = None
        self._handoff: bytearray | None = None  # prefill's answer so far, while that leg runs
        self._timer: asyncio.TimerHandle | None = None  # for the model's first item
        self._queue_seconds = self._replica_seconds = 0.0  # of earlier legs and attempts

    def prepare(self, body: Body, name: Any, is_resolved: bool) -> Steps[None]:
        """Find the model in the application that admitted the attempt, and make its body.

        Unless it `is_resolved`, `name` is whatever the client sent. Raises `Refusal`.
        """
        caller, servers, translation = self._request.caller, self._servers, self._api.translation
        is_restricted = caller is not None and caller.models is not None
        # An ingress may accept a body or a model that the gateway does not understand.
        is_lenient = servers.catalog.uses_ingress or self._via_proxy
        # An alias may have the name of one of its models, so it is never resolved twice.
        chooser = Chooser(servers.catalog, {} if is_resolved else servers.aliases, self._request)
        if is_restricted and is_lenient and body.error is None:
            yield from refuse_two_models(body.data)
        found = body.error or chooser.choose(name)
        if not isinstance(found, Failure):
            self._name, self._model = found[0]
        elif not is_lenient or (is_restricted and found.reason is not Reason.NOT_FOUND):
            raise Refusal(found)
        elif isinstance(name, str):
            self._name = name
        if translation is not None:
            body, options = yield from _translate(translation, body)
        if translation is not None or (caller is not None and caller.tokens is not None):
            self.estimate = yield from estimate_tokens(body)
        if translation is not None:
            self._translator = translation.translator(self._name, self.estimate, options)
        self.body = body
        # Ray's ingress also takes 1 or "true" for `stream`. A plain model is promised a boolean.
        if isinstance(flag := body.fields.get("stream"), bool | None):
            return
        if is_lenient or servers.catalog.discovered:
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
        if model is not None and self._owner.choices and servers.is_down(model):
            self.on_failure(_NO_REPLICA)
        elif self._via_ingress or model is None or servers.needs_ingress(model):
            self._to_ingress(body)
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
        self._stop_timer()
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
        request, self._via_ingress = self._request, True
        if self._name and self._name != body.fields.get("model"):
            body = body.with_fields(model=self._name)
        request.length = len(body.data)
        ours = {b"content-length": b"%d" % request.length}
        if self._translator is not None:
            request.path = request.prefix + CHAT.path
            request.raw_path, request.query = quote(request.path).encode(), b""
            ours[b"content-type"] = b"application/json"
        # The gateway reads the answer for its usage, so that must not be compressed.
        dropped = (b"accept-encoding", b"transfer-encoding", *ours)
        request.headers[:] = [*(h for h in request.headers if h[0] not in dropped), *ours.items()]
        self._send(self._exchange.connect(self, self._discovered_id()), body.data)

    def _to_model(self, model: ServedModel, body: Body) -> None:
        request, servers = self._request, self._servers
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(servers.first_item_seconds, self._time_out)
        # This replaces what the client's headers say: a server loads the adapter that it names.
        request.model_id = "" if self._name == model.id else self._name
        if servers.balances_by_prefix(model):
            request.affinity = affinity(body.fields, len(body.data))
        if model.prefill is None or self._api.method == "embeddings":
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
            self._send(UpstreamRequest(upstreams, pool, request, self, "llm"), body)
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
        """Forget what was kept for decode."""
        if self._handoff is not None:
            self.body, self._handoff = NO_BODY, None
            self._exchange.upstreams.buffers.hold_request(self, 0)

    def _time_out(self) -> None:
        message = f"The model gave no answer in {self._servers.first_item_seconds:g} s."
        self.on_failure(Failure(Reason.TIMEOUT, message))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    # From the leg

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        # Prefill's error is the client's answer, like any other.
        if self._handoff is None or status != 200:
            self._stop_timer()
            self._drop_body()
            headers = self._usage.read_head(status, headers)
            if _is_models_fault(status) and self._owner.choices:
                self._fail_over(status)
                return
            self._writer.on_head(status, headers, self._usage.streams)
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if self._handoff is not None:
            self._read_handoff(self._handoff, data, end_stream)
            return
        usage = self._usage
        if usage.streams:
            usage.read_events(data)
        else:
            usage.answer_size += len(data)
        if self._via_ingress:
            usage.read_usage(data)
        self._writer.on_body(data, end_stream)

    def on_failure(self, failure: Failure) -> None:
        may_fail_over = failure.reason is Reason.OVERLOADED or _is_models_fault(failure.http_status)
        if may_fail_over and not self._usage.status and self._owner.choices:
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
        prompt, answer = self._measure(error)
        if self._model is not None:
            info.log_fields = {"model": self._name, **(info.log_fields or {})}
        # A name that only an ingress knows is the client's text, so it must not become a label.
        count_usage(self._exchange, self._model.id if self._model else "")
        # A request that was refused costs nothing. One that was abandoned has been worked on.
        if usage.status >= 400 or not (usage.status or info.replica_id):
            return 0
        if prompt is None and self._api.method != "embeddings":
            answer = answer or usage.answer_size // CHARACTERS_PER_TOKEN
        return (self.estimate if prompt is None else prompt) + answer

    def _fail_over(self, status: int) -> None:
        self.cancel()
        self._measure(str(status))
        labels = (self._request.info.app, self._model.id if self._model else "")
        self._exchange.recorder.count(metrics.FAILOVERS.name, labels)
        self._owner.fail_over(status)

    def _measure(self, error: str) -> TokenUsage:
        info, model = self._request.info, self._model
        labels = (info.app, self._api.operation, model.id) if model else None
        return self._usage.close(info, self._exchange.recorder, labels, error)


def _is_models_fault(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def _translate(translation: Translation, body: Body) -> Steps[tuple[Body, dict[str, Any]]]:
    """The chat completion request, and the options for its answer's translator."""
    fields = yield from read_whole(body)
    yield
    try:
        chat, options = yield from translation.to_chat(fields)
        yield
        data = encode(chat)
    except RecursionError:
        raise bad_request("The request's body is nested too deeply.") from None
    body = Body(data, chat) if len(data) <= SMALL else (yield from read(data))
    if body.error is not None:
        raise Refusal(body.error)
    return body, options
