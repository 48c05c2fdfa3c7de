"""An admitted request on its way to a model: try each choice in turn, and meter the answer."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass

from gateway.base.errors import Failure, Reason
from gateway.base.stream import Headers
from gateway.llm.answer import AnswerWriter
from gateway.llm.attempt import Attempt
from gateway.llm.body import NO_BODY, Body
from gateway.llm.choices import Choice
from gateway.llm.endpoints import Endpoint
from gateway.llm.prompts import CHARACTERS_PER_TOKEN
from gateway.llm.servers import ModelServers
from gateway.llm.translation import Json
from gateway.proxy.exchange import Exchange
from gateway.telemetry import llm_metrics

_NO_REPLICA = Failure(Reason.UNAVAILABLE, "The model has no replica.", retry_after=1)


@dataclass(slots=True)
class Plan:
    endpoint: Endpoint
    body: Body  # as the model takes it
    choices: list[Choice]  # of this application; empty if only its ingress can tell
    elsewhere: Callable[[], None] | None = None  # goes on to another application's models
    estimate: int = 0  # of the prompt's tokens, if anything needs it
    options: Json | None = None  # for the translator


class ModelCall:
    """An `Upstream` to the exchange, and a `Downstream` to the attempt that is running."""

    def __init__(self, exchange: Exchange, servers: ModelServers, plan: Plan) -> None:
        self._exchange = exchange
        self._servers = servers
        self._plan = plan
        self._attempt: Attempt | None = None
        self._writer = AnswerWriter(
            exchange, plan.body.fields.get("stream") is True, servers.keep_alive
        )
        self._timer: asyncio.Handle | None = None  # for the first item, or the next attempt
        self._hung_up = False

    # From the exchange

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        """The plan has it already."""

    def start(self) -> None:
        plan, servers, loop = self._plan, self._servers, asyncio.get_running_loop()
        choice, body = plan.choices.pop(0) if plan.choices else None, plan.body
        attempt = self._attempt = Attempt(self._exchange, servers, plan.endpoint, choice, self)
        attempt.hung_up = self._hung_up
        if translation := plan.endpoint.translation:
            name = choice.name if choice else str(body.fields.get("model", ""))
            self._writer.translator = translation.translator(
                name, plan.estimate, plan.options or {}
            )
        if choice and self._has_next() and servers.is_down(choice.model):
            self.on_failure(_NO_REPLICA)
            return
        if not attempt.via_ingress:
            self._timer = loop.call_later(servers.first_item_seconds, self._time_out)
        if not plan.choices:
            self._drop_body()
        attempt.start(body)
        # The leg that is running counts its own copy.
        if self._attempt is attempt and (plan.body.data or attempt.keeps_body):
            self._exchange.upstreams.buffers.hold_request(self, len(body.data))

    def resume_writing(self) -> None:
        if self._attempt and self._attempt.upstream:
            self._attempt.upstream.resume_writing()

    def hang_up(self) -> None:
        self._hung_up = True
        if attempt := self._attempt:
            attempt.hung_up = True
            if attempt.upstream:
                attempt.upstream.hang_up()

    def cancel(self) -> None:
        self._stop_timer()
        self._drop_body()
        self._writer.close()
        if self._attempt is not None:
            self._attempt.close()

    def shed(self, failure: Failure) -> None:
        self._exchange.fail(failure)

    # From the attempt

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        assert self._attempt is not None
        self._stop_timer()
        usage = self._attempt.usage
        headers = usage.read_head(status, headers)
        if _is_models_fault(status) and self._has_next():
            self._fall_back(status)
            return
        self._drop_body()
        self._writer.on_head(status, headers, usage.streams)
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        attempt = self._attempt
        assert attempt is not None
        usage = attempt.usage
        if usage.streams:
            usage.read_events(data)
        else:
            usage.answer_size += len(data)
        if attempt.via_ingress:
            usage.read_usage(data)
        self._writer.on_body(data, end_stream)

    def on_failure(self, failure: Failure) -> None:
        is_models = failure.reason is Reason.OVERLOADED or _is_models_fault(failure.http_status)
        if is_models and self._attempt and not self._attempt.usage.status and self._has_next():
            self._fall_back(failure.http_status)
        else:
            self._exchange.fail(failure)

    def is_writable(self) -> bool:
        return self._exchange.is_writable()

    def pause_reading(self) -> None:
        """The whole request is here already."""

    def resume_reading(self) -> None: ...

    # The end

    def finish(self) -> int:
        """Record the request, and return the tokens that it costs its caller."""
        self.cancel()
        attempt, self._attempt = self._attempt, None
        if attempt is None:
            return 0
        exchange, usage = self._exchange, attempt.usage
        info, failure = exchange.request.info, exchange.failure
        if failure is not None:
            error = str(failure.http_status)
        else:
            error = "" if self._writer.is_complete else "cancelled"
        read, written = self._measure(attempt, error)
        if attempt.choice is not None:
            info.log_fields = {"model": attempt.choice.name, **(info.log_fields or {})}
        count_usage(exchange, attempt.choice)
        # A request that was refused costs nothing. One that was abandoned has been worked on.
        if usage.status >= 400 or not (usage.status or info.replica_id):
            return 0
        if read is None:
            read = self._plan.estimate
            if self._plan.endpoint.method != "embeddings":
                written = written or usage.answer_size // CHARACTERS_PER_TOKEN
        return read + written

    def _measure(self, attempt: Attempt, error: str) -> tuple[int | None, int]:
        info, choice = self._exchange.request.info, attempt.choice
        labels = (info.app, self._plan.endpoint.operation, choice.model.id) if choice else None
        return attempt.usage.close(info, self._exchange.upstreams.recorder, labels, error)

    def _has_next(self) -> bool:
        return bool(self._plan.choices or self._plan.elsewhere) and not self._writer.has_begun

    def _fall_back(self, status: int) -> None:
        attempt, self._attempt = self._attempt, None
        assert attempt is not None and attempt.choice is not None
        self._stop_timer()
        attempt.close()
        self._measure(attempt, str(status))
        info = self._exchange.request.info
        labels = (info.app, attempt.choice.model.id)
        self._exchange.upstreams.recorder.count(llm_metrics.FALLBACKS.name, labels)
        info.replica_id, info.log_fields = "", None
        elsewhere = self._plan.elsewhere
        if self._plan.choices or elsewhere is None:
            following: Callable[[], None] = self.start
        else:
            following = elsewhere
            self._writer.close()  # No keep-alive may leave in between.
        # In the next turn, because a pool or a link is in the middle of its own work.
        self._timer = asyncio.get_running_loop().call_soon(following)

    def _drop_body(self) -> None:
        self._plan.body = NO_BODY
        self._exchange.upstreams.buffers.hold_request(self, 0)

    def _time_out(self) -> None:
        message = f"The model gave no answer in {self._servers.first_item_seconds:g} s."
        self.on_failure(Failure(Reason.TIMEOUT, message))

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None


def _is_models_fault(status: int) -> bool:
    return status >= 500 or status in (408, 429)


def count_usage(exchange: Exchange, choice: Choice | None) -> None:
    """A model that only its ingress knows has no label: its name is the client's text."""
    request, count = exchange.request, exchange.upstreams.recorder.count
    info, caller, fields = request.info, request.caller, request.info.log_fields or {}
    labels = (info.app, choice.model.id if choice else "", caller.label if caller else "")
    count(
        llm_metrics.CALLER_REQUESTS.name, (*labels, str(fields.get("stream_error", info.outcome)))
    )
    for kind in ("input", "output", "cached"):
        if tokens := fields.get(f"{kind}_tokens"):
            count(llm_metrics.CALLER_TOKENS.name, (*labels, kind), tokens)
