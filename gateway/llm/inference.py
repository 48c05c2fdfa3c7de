"""One request for a model: read the body, choose the model, and run one leg or two."""

import asyncio
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

import orjson

from gateway.base.errors import TOO_MANY_QUEUED_BYTES, Failure, Reason
from gateway.base.request import Downstream, Request, ResponseHead, Upstream
from gateway.filters.keys import Key
from gateway.llm import prompts
from gateway.llm.catalog import Model
from gateway.llm.servers import Servers
from gateway.llm.usage import UsageTracker
from gateway.transport.upstream.request import UpstreamRequest
from gateway.wire import chunks

FIRST_ITEM_SECONDS = 600.0
# The body is parsed in one go, on the loop that all requests share.
MAX_BODY = 64 * 1024 * 1024
_MAX_HANDOFF = 16 * 1024 * 1024

Forward = Callable[[Downstream], Upstream]  # to the application's own ingress


class Operation(NamedTuple):
    method: str  # of the model server
    name: str  # in OpenTelemetry's conventions


class InferenceRequest:
    """An `Upstream` to the exchange, and a `Downstream` to whichever leg is running."""

    def __init__(
        self,
        servers: Servers,
        operation: Operation,
        request: Request,
        receiver: Downstream,
        key: Key | None,
        forward: Forward,
        must_forward: bool,
    ) -> None:
        self._servers = servers
        self._operation = operation
        self._request = request
        self._receiver = receiver
        self._limit = key.tokens if key else None
        self._forward = forward
        self._must_forward = must_forward
        self._meter = UsageTracker()
        self._body: list[bytes] = []
        self._held = 0  # bytes of the body that count against the worker's budget
        self._complete = self._started = self._closed = self._hung_up = False
        self._forwarded = self._prefilling = False
        self._handoff = bytearray()
        self._leg: Upstream | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._model: Model | None = None
        self._name = ""
        self._estimate = 0  # of the prompt's tokens
        self._answer_size = 0

    # From the exchange

    def feed(self, data: bytes, more: bool) -> None:
        if self._closed or self._complete:
            return
        budget = self._servers.trips.budget
        self._body.append(data)
        self._held += len(data)
        budget.queued_bytes += len(data)
        self._complete = not more
        if self._held > MAX_BODY:
            message = f"The request's body is over the limit of {MAX_BODY} bytes."
            self.fail(Failure(Reason.BODY_TOO_LARGE, message))
        elif data and budget.queued_bytes > budget.limits.max_queued_bytes:
            self.fail(TOO_MANY_QUEUED_BYTES)
        elif self._complete and self._started:
            self._route()

    def start(self) -> None:
        if self._closed:
            return
        self._started = True
        if self._limit is not None and (wait := self._limit.wait()):
            message = f"The key {self._request.key_name} is over its tokens per minute."
            self.fail(Failure(Reason.RATE_LIMITED, message, wait))
        elif self._complete:
            self._route()

    def resume(self) -> None:
        if self._leg is not None:
            self._leg.resume()

    def hang_up(self) -> None:
        self._hung_up = True
        if self._leg is not None:
            self._leg.hang_up()

    def cancel(self) -> None:
        if not self._closed:
            self._close("cancelled")

    # From the leg

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        meter = self._meter
        if self._prefilling and (head is None or head[0] == 200):
            self._take_handoff(data, more)
            return
        if head is not None:
            self._prefilling = False
            head = meter.read_head(head)
            self._request.openai_stream = meter.streams
            self._stop_timer()
        if meter.streams:
            meter.read_events(data)
        else:
            self._answer_size += len(data)
        if self._forwarded:
            meter.read_usage(data)
        if not more:
            self._leg = None
            self._close("")
        self._receiver.reply(head, data, more)

    def fail(self, failure: Failure) -> None:
        if not self._closed:
            self._close(str(failure.http_status))
            self._receiver.fail(failure)

    def is_writable(self) -> bool:
        return self._prefilling or self._receiver.is_writable()

    def pause_reading(self) -> None:
        """The whole body is here already."""

    def resume_reading(self) -> None: ...

    def _route(self) -> None:
        data = b"".join(self._body)
        self._body = [data]
        body = _parse(data)
        if isinstance(body, Failure):
            self._refuse(body)
            return
        if self._limit is not None:
            self._estimate = prompts.estimate_tokens(body)
        model = self._servers.catalog.find(body.get("model"))
        if isinstance(model, Failure):
            self._refuse(model)
            return
        self._model, self._name = model, body.get("model") or model.id
        if self._must_forward or self._servers.needs_ingress(model):
            self._to_ingress()
        else:
            self._to_model(model, body, len(data))

    def _refuse(self, failure: Failure) -> None:
        """Unless the ingress has the last word."""
        if self._must_forward or self._servers.catalog.defers:
            self._to_ingress()
        else:
            self.fail(failure)

    def _to_ingress(self) -> None:
        self._forwarded = True
        if self._limit is not None:
            ask_for_plain_text(self._request)
        self._run(self._forward(self), self._let_go_of_body())

    def _to_model(self, model: Model, body: dict[str, Any], size: int) -> None:
        request = self._request
        if not isinstance(body.get("stream"), bool | None):
            self.fail(Failure(Reason.BAD_REQUEST, "The request's stream must be true or false."))
            return
        # Whatever the client's headers say: a server loads the adapter that this names.
        request.model_id = "" if self._name == model.id else self._name
        if self._servers.balances_by_prefix(model):
            request.affinity = prompts.affinity(body, size)
        self._timer = asyncio.get_running_loop().call_later(FIRST_ITEM_SECONDS, self._time_out)
        if model.prefill is None or self._operation.method == "embeddings":
            self._call(model.server, self._let_go_of_body())
        else:
            self._prefilling = True
            self._meter.steps[chunks.PREFILL_STARTED] = monotonic()
            self._call(model.prefill, self._body[0], leg="prefill")

    def _take_handoff(self, data: bytes, more: bool) -> None:
        """Prefill's answer is its kv_transfer_params, which go on as they are."""
        assert self._model is not None
        self._handoff += data
        if len(self._handoff) > _MAX_HANDOFF:
            message = f"Prefill's kv_transfer_params are over the limit of {_MAX_HANDOFF} bytes."
            self.fail(Failure(Reason.HANDLER_FAILED, message))
        elif not more:
            steps = self._meter.steps
            steps[chunks.PREFILL_ENDED] = steps[chunks.DECODE_STARTED] = monotonic()
            self._prefilling, self._request.facts = False, None
            handoff, self._handoff = bytes(self._handoff), bytearray()
            body = handoff + self._let_go_of_body()
            self._call(self._model.server, body, leg="decode", handoff=len(handoff))

    def _call(self, deployment: str, body: bytes, **extra: Any) -> None:
        request = self._request
        pool = self._servers.pool(deployment)
        if isinstance(pool, Failure):
            self.fail(pool)
            return
        request.deployment = deployment
        request.extra = {"method": self._operation.method, "model": self._name, **extra}
        self._run(UpstreamRequest(self._servers.trips, pool, request, self, "llm"), body)

    def _run(self, leg: Upstream, body: bytes) -> None:
        self._leg = leg
        leg.feed(body, False)
        leg.start()
        if self._hung_up and self._leg is leg:
            leg.hang_up()

    def _let_go_of_body(self) -> bytes:
        self._servers.trips.budget.queued_bytes -= self._held
        body, self._body, self._held = self._body, [], 0
        return body[0] if body else b""

    def _time_out(self) -> None:
        message = f"The model gave no answer in {FIRST_ITEM_SECONDS:g} s."
        self.fail(Failure(Reason.TIMEOUT, message))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _close(self, error: str) -> None:
        self._closed = True
        self._stop_timer()
        self._let_go_of_body()
        leg, self._leg = self._leg, None
        if leg is not None:
            leg.cancel()
        request, model, meter = self._request, self._model, self._meter
        labels = (request.app, self._operation.name, model.id) if model else None
        read, written = meter.close(request, self._servers.trips.recorder, labels, error)
        if model is not None:
            request.facts = {"model": self._name, **(request.facts or {})}
        # A request that was refused costs nothing. One that was abandoned has been worked on.
        worked_on = meter.status < 400 and (meter.status or request.replica_id)
        if worked_on and self._limit is not None:
            if read is None:
                read = self._estimate
                if self._operation.method != "embeddings":
                    written = written or self._answer_size // prompts.CHARACTERS_PER_TOKEN
            self._limit.charge(read + written)


def ask_for_plain_text(request: Request) -> None:
    """For an answer that the gateway must read."""
    request.headers[:] = [header for header in request.headers if header[0] != b"accept-encoding"]


def _parse(data: bytes) -> dict[str, Any] | Failure:
    try:
        body = orjson.loads(data)
    except orjson.JSONDecodeError as error:
        return Failure(Reason.BAD_REQUEST, f"The request's body is not JSON: {error}.")
    if not isinstance(body, dict):
        return Failure(Reason.BAD_REQUEST, "The request's body must be a JSON object.")
    return body
