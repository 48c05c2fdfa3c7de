"""One model's try at a request: through its ingress, at its server, or at prefill and decode."""

from time import monotonic
from typing import Any
from urllib.parse import quote

from gateway.base.errors import Failure
from gateway.base.stream import Downstream, Upstream
from gateway.llm import prompts
from gateway.llm.body import Body
from gateway.llm.choices import Choice
from gateway.llm.endpoints import CHAT, Endpoint
from gateway.llm.prefill import PrefillAnswer
from gateway.llm.servers import ModelServers
from gateway.llm.usage import UsageTracker
from gateway.proxy.exchange import Exchange
from gateway.transport.upstream.request import UpstreamRequest
from gateway.wire import model_stream


class Attempt:
    def __init__(
        self,
        exchange: Exchange,
        servers: ModelServers,
        endpoint: Endpoint,
        choice: Choice | None,
        downstream: Downstream,
    ) -> None:
        """With no `choice`, the ingress decides what the request's model is."""
        route = exchange.route
        self.choice = choice
        self.via_ingress = (
            choice is None
            or endpoint.ingress_only
            or bool(route and route.http_fallback)
            or servers.needs_ingress(choice.model)
        )
        self.usage = UsageTracker(exchange.started_at)
        self.upstream: Upstream | None = None  # the leg that is running
        self.hung_up = False
        self._exchange = exchange
        self._servers = servers
        self._endpoint = endpoint
        self._downstream = downstream
        self._body = b""  # kept for decode
        self._queue_seconds = self._replica_seconds = 0.0  # of the legs before this one

    @property
    def keeps_body(self) -> bool:
        return bool(self._body)

    def start(self, body: Body) -> None:
        self._end_leg()
        if self.via_ingress:
            self._to_ingress(body)
            return
        assert self.choice is not None
        request, (name, model) = self._exchange.request, self.choice
        # This replaces what the client's headers say: a server loads the adapter that it names.
        request.model_id = "" if name == model.id else name
        if self._servers.balances_by_prefix(model):
            request.affinity = prompts.affinity(body.fields, len(body.data))
        if model.prefill is None or self._endpoint.method == "embeddings":
            self._to_server(model.server, body.data, self._downstream)
            return
        self._body = body.data
        self.usage.steps[model_stream.PREFILL_STARTED] = monotonic()
        answer = PrefillAnswer(self._downstream, self._to_decode)
        self._to_server(model.prefill, body.data, answer, leg="prefill")

    def close(self) -> None:
        """Stop it, and give the request's record the time of all its legs."""
        if self.upstream is not None:
            self.upstream.cancel()
        self.upstream, self._body = None, b""
        info = self._exchange.request.info
        info.queue_seconds += self._queue_seconds
        if info.replica_seconds is not None:
            info.replica_seconds += self._replica_seconds
        self._queue_seconds = self._replica_seconds = 0.0

    def _end_leg(self) -> None:
        info = self._exchange.request.info
        self._queue_seconds += info.queue_seconds
        self._replica_seconds += info.replica_seconds or 0.0
        info.queue_seconds, info.replica_seconds, info.log_fields = 0.0, None, None

    def _to_decode(self, handoff: bytes) -> None:
        assert self.choice is not None
        steps = self.usage.steps
        steps[model_stream.PREFILL_ENDED] = steps[model_stream.DECODE_STARTED] = monotonic()
        self._end_leg()
        body, self._body = handoff + self._body, b""
        server = self.choice.model.server
        self._to_server(server, body, self._downstream, leg="decode", handoff=len(handoff))

    def _to_server(
        self, deployment: str, body: bytes, downstream: Downstream, **extra: Any
    ) -> None:
        assert self.choice is not None
        exchange, pool = self._exchange, self._servers.pool(deployment)
        if isinstance(pool, Failure):
            self._downstream.on_failure(pool)
            return
        request = exchange.request
        request.info.deployment = deployment
        request.extra = {"method": self._endpoint.method, "model": self.choice.name, **extra}
        self._send(UpstreamRequest(exchange.upstreams, pool, request, downstream, "llm"), body)

    def _to_ingress(self, body: Body) -> None:
        exchange, request = self._exchange, self._exchange.request
        assert exchange.route is not None
        request.extra, request.info.deployment = None, exchange.route.app.pool.name
        if self.choice is not None and self.choice.name != body.fields.get("model"):
            body = body.with_fields(model=self.choice.name)
        if self._endpoint.translation is not None:
            request.path = request.prefix + CHAT.path
            request.raw_path, request.query = quote(request.path).encode(), b""
            self._set_header(b"content-type", b"application/json")
        # The gateway reads the answer, for its usage.
        request.remove_header(b"accept-encoding")
        request.remove_header(b"transfer-encoding")
        request.length = len(body.data)
        self._set_header(b"content-length", b"%d" % request.length)
        upstream = exchange.connect(self._downstream)
        if isinstance(upstream, Failure):
            self._downstream.on_failure(upstream)
        else:
            self._send(upstream, body.data)

    def _set_header(self, name: bytes, value: bytes) -> None:
        self._exchange.request.remove_header(name)
        self._exchange.request.headers.append((name, value))

    def _send(self, upstream: Upstream, body: bytes) -> None:
        self.upstream = upstream
        upstream.on_request_body(body, end_stream=True)
        # A full account of memory may have ended the attempt just now.
        if self.upstream is upstream:
            upstream.start()
        if self.hung_up and self.upstream is upstream:
            upstream.hang_up()
