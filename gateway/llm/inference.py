"""One request for a model: read the body, choose the model, send it there, and meter the answer."""

import asyncio
from time import monotonic
from typing import Any, NamedTuple

import orjson

from gateway.base.errors import TOO_MANY_QUEUED_BYTES, Failure, Reason
from gateway.base.stream import Downstream, Headers, Upstream
from gateway.llm import prompts
from gateway.llm.catalog import ServedModel
from gateway.llm.errors import OPENAI_STREAM
from gateway.llm.prefill import PrefillAnswer
from gateway.llm.servers import ModelServers
from gateway.llm.usage import UsageTracker
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import HOLD, Filter
from gateway.transport.upstream.request import UpstreamRequest
from gateway.wire import chunks

FIRST_ITEM_SECONDS = 600.0
# The body is parsed in one go, on the loop that all requests share.
MAX_BODY = 64 * 1024 * 1024


class Operation(NamedTuple):
    method: str  # of the model server
    name: str  # in OpenTelemetry's conventions


class InferenceFilter(Filter):
    def __init__(
        self, servers: ModelServers, operation: Operation, via_proxy: bool, exchange: Exchange
    ) -> None:
        """With `via_proxy` the request must go to the ingress, and is only metered here."""
        super().__init__(exchange)
        self._servers = servers
        self._operation = operation
        self._via_proxy = via_proxy
        self._limit = self.request.caller.tokens if self.request.caller else None
        self._usage = UsageTracker()
        self._body: list[bytes] = []
        self._buffered_bytes = 0  # of the body, counted against the queues' limit
        self._via_ingress = self._answered = False
        self._prefill: Upstream | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._model: ServedModel | None = None
        self._name = ""  # as the client spelled it, with any adapter
        self._estimate = 0  # of the prompt's tokens
        self._answer_size = 0

    def on_request_head(self) -> bool:
        if (caller := self.request.caller) and self._limit and (wait := self._limit.wait()):
            message = f"The key {caller.name} is over its tokens per minute."
            self.exchange.fail(Failure(Reason.RATE_LIMITED, message, wait))
        return HOLD

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        buffers = self.exchange.upstreams.buffers
        self._body.append(data)
        self._buffered_bytes += len(data)
        buffers.queued_bytes += len(data)
        if self._buffered_bytes > MAX_BODY:
            message = f"The request's body is over the limit of {MAX_BODY} bytes."
            self.exchange.fail(Failure(Reason.BODY_TOO_LARGE, message))
        elif data and buffers.queued_bytes > buffers.limits.max_queued_bytes:
            self.exchange.fail(TOO_MANY_QUEUED_BYTES)
        elif end_stream:
            self._route()

    def on_response_head(self, status: int, headers: Headers) -> Headers:
        if self.exchange.failure is not None:
            return headers
        self._stop_timer()
        headers = self._usage.read_head(status, headers)
        if self._usage.streams:
            self.request.error_format = OPENAI_STREAM
        return headers

    def on_response_body(self, data: bytes, end_stream: bool) -> bytes:
        usage = self._usage
        if usage.streams:
            usage.read_events(data)
        else:
            self._answer_size += len(data)
        if self._via_ingress:
            usage.read_usage(data)
        self._answered = end_stream
        return data

    def on_end(self) -> None:
        self._stop_timer()
        self._take_body()
        if self._prefill is not None:
            self._prefill.cancel()
        info, model, usage = self.request.info, self._model, self._usage
        failure = self.exchange.failure
        error = str(failure.http_status) if failure else "" if self._answered else "cancelled"
        labels = (info.app, self._operation.name, model.id) if model else None
        read, written = usage.close(info, self.exchange.upstreams.recorder, labels, error)
        if model is not None:
            info.log_fields = {"model": self._name, **(info.log_fields or {})}
        # A request that was refused costs nothing. One that was abandoned has been worked on.
        worked_on = usage.status < 400 and (usage.status or info.replica_id)
        if worked_on and self._limit is not None:
            if read is None:
                read = self._estimate
                if self._operation.method != "embeddings":
                    written = written or self._answer_size // prompts.CHARACTERS_PER_TOKEN
            self._limit.charge(read + written)

    def _route(self) -> None:
        data = b"".join(self._body)
        self._body = [data]
        body = _parse(data)
        if isinstance(body, Failure):
            self._refuse_or_defer(body)
            return
        if self._limit is not None:
            self._estimate = prompts.estimate_tokens(body)
        model = self._servers.catalog.find(body.get("model"))
        if isinstance(model, Failure):
            self._refuse_or_defer(model)
            return
        self._model, self._name = model, body.get("model") or model.id
        if self._via_proxy or self._servers.needs_ingress(model):
            self._to_ingress()
        else:
            self._to_model(model, body, len(data))

    def _refuse_or_defer(self, failure: Failure) -> None:
        """An ingress that stays in charge may accept what the gateway cannot read."""
        if self._via_proxy or self._servers.catalog.defers:
            self._to_ingress()
        else:
            self.exchange.fail(failure)

    def _to_ingress(self) -> None:
        self._via_ingress = True
        if self._limit is not None:
            self.request.remove_header(b"accept-encoding")  # The usage must be readable.
        self.exchange.resume(self._take_body())

    def _to_model(self, model: ServedModel, body: dict[str, Any], size: int) -> None:
        request = self.request
        if not isinstance(body.get("stream"), bool | None):
            message = "The request's stream must be true or false."
            self.exchange.fail(Failure(Reason.BAD_REQUEST, message))
            return
        # This replaces what the client's headers say: a server loads the adapter that it names.
        request.model_id = "" if self._name == model.id else self._name
        if self._servers.balances_by_prefix(model):
            request.affinity = prompts.affinity(body, size)
        self._timer = asyncio.get_running_loop().call_later(FIRST_ITEM_SECONDS, self._time_out)
        if model.prefill is None or self._operation.method == "embeddings":
            self._to_server(model.server, self._take_body())
            return
        self._usage.steps[chunks.PREFILL_STARTED] = monotonic()
        answer = PrefillAnswer(self.exchange, self._to_decode)
        if prefill := self._upstream(model.prefill, answer, leg="prefill"):
            self._prefill = prefill
            prefill.on_request_body(self._body[0], end_stream=True)
            prefill.start()

    def _to_decode(self, handoff: bytes) -> None:
        assert self._model is not None
        steps = self._usage.steps
        steps[chunks.PREFILL_ENDED] = steps[chunks.DECODE_STARTED] = monotonic()
        self.request.info.log_fields = None
        body = handoff + self._take_body()
        self._to_server(self._model.server, body, leg="decode", handoff=len(handoff))

    def _to_server(self, deployment: str, body: bytes, **extra: Any) -> None:
        if upstream := self._upstream(deployment, self.exchange, **extra):
            self.exchange.upstream = upstream
            self.exchange.resume(body)

    def _upstream(self, deployment: str, downstream: Downstream, **extra: Any) -> Upstream | None:
        """None if the request has failed for want of the deployment."""
        request, pool = self.request, self._servers.pool(deployment)
        if isinstance(pool, Failure):
            self.exchange.fail(pool)
            return None
        request.info.deployment = deployment
        request.extra = {"method": self._operation.method, "model": self._name, **extra}
        return UpstreamRequest(self.exchange.upstreams, pool, request, downstream, "llm")

    def _take_body(self) -> bytes:
        self.exchange.upstreams.buffers.queued_bytes -= self._buffered_bytes
        body, self._body, self._buffered_bytes = self._body, [], 0
        return body[0] if body else b""

    def _time_out(self) -> None:
        message = f"The model gave no answer in {FIRST_ITEM_SECONDS:g} s."
        self.exchange.fail(Failure(Reason.TIMEOUT, message))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _parse(data: bytes) -> dict[str, Any] | Failure:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        return Failure(Reason.BAD_REQUEST, f"The request's body is not JSON: {error}.")
    if not isinstance(body, dict):
        return Failure(Reason.BAD_REQUEST, "The request's body must be a JSON object.")
    return body
