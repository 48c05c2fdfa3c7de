"""One request from top to bottom: match, filter, connect, dispatch, relay and record.

The client's side calls `on_request_body` and `start`, and the upstream calls `on_response_head`
and `on_response_body`. Either side, a filter or the timer can end the request at any moment, even
in the middle of one of these calls, so each step checks the state again after it has called out.
"""

import asyncio
import logging
import math
from collections.abc import Sequence
from enum import Enum, auto
from time import monotonic

from gateway.base.errors import HANDLER_FAILED, Failure, Reason, body_too_large
from gateway.base.request import GRPC, HTTP, WEBSOCKET, Request
from gateway.base.stream import BadResponse, ClientStream, Downstream, Headers, Upstream
from gateway.proxy.compression import Compression
from gateway.proxy.filter import FilterChain, FilterFactory
from gateway.proxy.headers import MCP_SESSION, with_tag
from gateway.proxy.ingress_router import link_request
from gateway.proxy.router import RouteConfig, Router
from gateway.telemetry.recorder import Recorder
from gateway.transport.link_request import UpstreamContext, UpstreamRequest

logger = logging.getLogger(__name__)

# The loop's timers cannot go much further.
_LONGEST_TIMEOUT = 10 * 365 * 86400
# While a filter holds a request, reading stops once this much of its body waits.
_HELD_BODY = 64 * 1024
_MCP_LENGTH = len(MCP_SESSION)
_OUTCOMES = {status: str(status) for status in range(100, 600)}


class ExchangeState(Enum):
    """They follow in this order, though HELD returns to FILTERING. Any may lead to ENDED."""

    FILTERING = auto()  # the filters are reading the request's head
    HELD = auto()  # one of them is waiting for something
    CONNECTED = auto()  # it has an upstream, and waits for `start`
    DISPATCHED = auto()  # it is queued, or in a replica
    RESPONDING = auto()  # the response's head has left
    ENDED = auto()


# Every request uses these, and a module's name is found 90 ns faster than an enum's member.
FILTERING, HELD, CONNECTED, DISPATCHED, RESPONDING, ENDED = ExchangeState


def handle(
    router: Router,
    upstreams: UpstreamContext,
    recorder: Recorder,
    request: Request,
    client: Downstream,
) -> ClientStream:
    route, compression = router.match(request), None
    if (route.compress if route else router.compress_unmatched) and request.protocol == HTTP:
        steps = router.compression_steps
        client = compression = Compression(request, client, upstreams.buffers, steps)
    exchange = Exchange(router, upstreams, recorder, request, client)
    if route is None:
        exchange.begin(None, router.unmatched)
    else:
        if request.protocol == HTTP:
            exchange.max_body = route.max_body
        exchange.begin(route, route.session_filters if request.has_mcp_session else route.filters)
    return exchange if compression is None else compression.attach(exchange, exchange.max_body)


class Exchange:
    """A `ClientStream` to its client, and a `Downstream` to its upstream."""

    __slots__ = (
        *("_body_size", "_chain", "_client", "_head", "_held_body"),
        *("_may_start", "_state", "_timer", "ended", "failure", "max_body", "request", "route"),
        *("body_complete", "recorder", "router", "source", "started_at", "upstream", "upstreams"),
    )
    is_recorded = True  # False for a subclass that does only a part of another exchange's work

    def __init__(
        self,
        router: Router,
        upstreams: UpstreamContext,
        recorder: Recorder,
        request: Request,
        client: Downstream | None,
    ) -> None:
        self.router = router
        self.upstreams = upstreams
        self.recorder = recorder
        self.request = request
        self.route: RouteConfig | None = None
        self.source: RouteConfig | None = None  # the route whose split sent the request to `route`
        self.upstream: Upstream | None = None  # a filter may choose it, in place of the route's
        self.failure: Failure | None = None  # why the gateway itself ended the request
        self.max_body: float = math.inf
        self.started_at = monotonic()
        self._state = FILTERING
        self._client = client  # None once it has gone
        self._chain: FilterChain | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._body_size = 0
        self.body_complete = self._may_start = self.ended = False
        self._held_body: tuple[bytes, bool] | None = None  # with whether it is the end
        self._head: tuple[int, Headers] | None = None  # while a filter keeps the body back
        if self.is_recorded:
            recorder.ongoing[request.protocol] += 1

    # The request's head

    def begin(self, route: RouteConfig | None, filters: Sequence[FilterFactory]) -> None:
        """Without a route, one of the filters must answer the request, or give it an upstream."""
        self.route = route
        if filters:
            self._chain = FilterChain(filters)
            self._filter_head(self._chain)
        else:
            self._connect()
        if (length := self.request.length) and length > self.max_body:
            self.fail(body_too_large(self.max_body))

    def redirect(self, target: RouteConfig) -> None:
        """For a filter: have another application serve the request, if its guards admit it."""
        assert self._chain is not None
        self.source, self.route = self.route, target
        info = self.request.info
        info.source_app, info.sent_path = info.app, info.sent_path or self.request.raw_path
        target.take_over(self.request)
        self._chain.replace_rest(target.target_filters)

    def resume(self, body: bytes | None = None) -> None:
        """For the filter that holds the request. One that kept the whole body passes it here."""
        if self._state is ENDED:
            return
        if self._state is not HELD or self._chain is None:
            raise RuntimeError(f"a request that is {self._state.name} cannot resume")
        held = self._held_body if body is None else (body, True)
        self._drop_held_body()
        reached = self._chain.reached
        self._state = FILTERING
        self.resume_reading()
        self._filter_head(self._chain)
        if held is not None:
            self._pass_body(*held, skip=reached)
        if self._may_start:
            self._dispatch()

    def _filter_head(self, chain: FilterChain) -> None:
        try:
            is_held = chain.request_head(self)
            if self._state is not FILTERING:
                return
            if is_held:
                self._state = HELD
                return
            if not chain.reached:
                self._chain = None  # No factory made a filter, so the later phases have no work.
            self._connect()
        except Exception:
            self._crash()

    def _connect(self) -> None:
        upstream = self.upstream or self.connect(self)
        if type(upstream) is Failure:
            self.fail(upstream)
        else:
            self.upstream, self._state = upstream, CONNECTED

    def connect(self, downstream: Downstream, model: str = "") -> Upstream | Failure:
        """The route's own upstream: the link, or the fallback, in a cluster that has `model`."""
        request, route = self.request, self.route
        assert route is not None
        if (clusters := self.router.clusters) is not None:
            return clusters.to_ingress(self.upstreams, request, downstream, model)
        if reason := route.grpc_fallback if request.protocol == GRPC else route.http_fallback:
            return self.router.fallback.connect(request, downstream, reason, self.upstreams.buffers)
        if route.app.record.ingress_router:
            table = self.router.table
            return link_request(self.upstreams, table, route.app.pool, request, downstream)
        return UpstreamRequest(self.upstreams, route.app.pool, request, downstream)

    # The request's body, and its dispatch

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        self._body_size += len(data)
        self.body_complete = end_stream
        if self._body_size > self.max_body:
            self.fail(body_too_large(self.max_body))
        elif self._chain is not None and (self._chain.sees_request_body or self._state is HELD):
            self._pass_body(data, end_stream, skip=0)
        elif self.upstream is not None:
            self.upstream.on_request_body(data, end_stream)

    def start(self) -> None:
        if self._state is ENDED:
            return
        self._may_start = True
        if self.request.timeout is not None or (self.route and self.route.has_timeout):
            self.set_timer(0.0)
        self._dispatch()

    def set_timer(self, elapsed: float) -> None:
        """Apply the route's timeout, of which `elapsed` seconds are used. Needs `start` first."""
        if not self._may_start or self._state is ENDED:
            return
        request = self.request
        if self._timer is not None:
            self._timer.cancel()
        if self.route is not None:
            request.timeout = self.route.timeout_for(request)
        if request.timeout is not None and request.timeout < _LONGEST_TIMEOUT:
            left = request.timeout - elapsed
            self._timer = asyncio.get_running_loop().call_later(left, self._time_out)

    def _pass_body(self, data: bytes, end_stream: bool, skip: int) -> None:
        """The first `skip` filters have seen this data already, before the request was held."""
        if self._chain is None:
            return
        try:
            passed = self._chain.request_body(data, end_stream, skip)
        except Exception:
            self._crash()
            return
        if passed is None:
            return
        if self._state is HELD:
            passed = self._held_body[0] + passed if self._held_body else passed
            self._held_body = (passed, end_stream)
            if len(passed) > _HELD_BODY and not end_stream:
                self.pause_reading()
            self.upstreams.buffers.hold_request(self, len(passed))
        elif self.upstream is not None:
            self.upstream.on_request_body(passed, end_stream)

    def _drop_held_body(self) -> None:
        if self._held_body is not None:
            self._held_body = None
            self.upstreams.buffers.hold_request(self, 0)

    def _dispatch(self) -> None:
        upstream = self.upstream
        if self._state is not CONNECTED or upstream is None:
            return
        self._state = DISPATCHED
        upstream.start()
        if self._client is None and self.upstream is upstream:
            upstream.hang_up()
        if self._chain is not None and self._chain.sees_dispatch:
            try:
                self._chain.dispatch()
            except Exception:
                self._crash()

    # The response

    def respond(self, status: int, headers: Headers = (), body: bytes = b"") -> None:
        """For a filter: answer in place of the application."""
        if self.upstream is not None:
            self.upstream.cancel()
        self.on_response_head(status, headers, body, True)

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        # A new MCP session's id gets its replica's tag. This is not a filter, because nothing in a
        # request says that it begins a session, so every request would pay for one.
        for name, _ in headers:
            if len(name) == _MCP_LENGTH and name.lower() == MCP_SESSION:
                if replica_id := self.request.info.replica_id:
                    headers = with_tag(headers, MCP_SESSION, replica_id)
                # A client closes this response as soon as it has the result, and a server that
                # is cancelled before the response's end throws the new session away.
                self.request.outlives_client |= not self.request.has_mcp_session
                break
        if (chain := self._chain) is not None:
            try:
                headers = chain.response_head(status, headers)
            except Exception:
                self._crash()
            if chain.sees_response_body:
                self._head = (status, headers)
                self.on_response_body(data, end_stream)
                return
        self._send(status, headers, data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if self._chain is None or not self._chain.sees_response_body:
            self._send(0, (), data, end_stream)
            return
        try:
            passed = self._chain.response_body(data, end_stream)
        except Exception:
            self._crash()
            return
        if passed is not None:
            (status, headers), self._head = self._head or (0, ()), None
            self._send(status, headers, passed, end_stream)

    def _send(self, status: int, headers: Headers, data: bytes, end_stream: bool) -> None:
        """A `status` of 0 means that the head has left already."""
        if self._state is ENDED:
            return
        request, client = self.request, self._client
        try:
            if client is None:
                pass
            elif status:
                if request.protocol != GRPC:
                    request.info.outcome = _OUTCOMES.get(status) or str(status)
                    headers = [*headers, (b"x-request-id", request.id.encode())]
                client.on_response_head(status, headers, data, end_stream)
            else:
                client.on_response_body(data, end_stream)
        except BadResponse as error:
            logger.error("%s sent an invalid response: %s.", request.info.app, error)
            self.fail(HANDLER_FAILED)
        if end_stream:
            self._end()
        elif self._state is not ENDED:
            self._state = RESPONDING

    def report_status(self, status: str) -> None:
        info = self.request.info
        # Only the first status is kept, because a WebSocket's second close code is an echo.
        if info.outcome in ("", "101"):
            info.outcome = status

    # Flow control

    def is_writable(self) -> bool:
        return self._client is None or self._client.is_writable()

    def resume_writing(self) -> None:
        if self.upstream is not None:
            self.upstream.resume_writing()

    def pause_reading(self) -> None:
        if self._client is not None:
            self._client.pause_reading()

    def resume_reading(self) -> None:
        if self._client is not None:
            self._client.resume_reading()

    # The other ways to end

    def on_client_gone(self) -> None:
        if self._client is None:
            return
        self._client = None
        request, upstream = self.request, self.upstream
        # An accepted WebSocket's handler learns of the end from a message, and cleans up itself.
        is_open_websocket = request.protocol == WEBSOCKET and self._state is RESPONDING
        if request.protocol == GRPC:
            self.report_status("CANCELLED")
        elif not is_open_websocket:
            request.info.outcome = "499"
        # The handler runs on only if it has its whole request, and is meant to outlive the client.
        if not (self.body_complete and (request.outlives_client or is_open_websocket)):
            if upstream is not None:
                upstream.cancel()
            self._end()
        elif upstream is not None:
            upstream.hang_up()
            upstream.resume_writing()

    def fail(self, failure: Failure) -> None:
        """End with an error of the gateway's own, in the form that the client's protocol has."""
        if self._state is ENDED or self.failure is not None:
            return
        self.failure = failure
        try:
            if self.upstream is not None:
                self.upstream.cancel()
            if self._client is not None:
                self._send_failure(self._client, failure)
        finally:
            self._end()

    on_failure = shed = fail

    def _send_failure(self, client: Downstream, failure: Failure) -> None:
        request, status = self.request, failure.http_status
        request.info.outcome = failure.reason.grpc_code if request.protocol == GRPC else str(status)
        if request.protocol == GRPC:
            client.on_failure(failure)
        elif self._state is RESPONDING:
            try:
                if event := request.error_format.event:
                    client.on_response_body(event(failure), False)
            except BadResponse as error:
                logger.debug("The error event does not fit the response: %s.", error)
            client.on_failure(failure)
        else:
            headers, body = request.error_format.response(failure)
            request_id = (b"x-request-id", request.id.encode())
            try:
                filtered = self._chain.response_head(status, headers) if self._chain else headers
                client.on_response_head(status, [*filtered, request_id], body, True)
            except Exception:
                logger.exception("A filter failed on an error response; it goes out unfiltered.")
                client.on_response_head(status, headers, body, True)

    def _time_out(self) -> None:
        request = self.request
        request.info.used_all_time = self.route is not None and self.route.gives_all_time(request)
        subject = "Request" if request.protocol == GRPC else f"Request {request.id}"
        self.fail(Failure(Reason.TIMEOUT, f"{subject} timed out after {request.timeout}s."))

    def _crash(self) -> None:
        logger.exception("A filter failed on a request to %s.", self.request.info.app)
        self.fail(HANDLER_FAILED)

    def _end(self) -> None:
        """Every request ends here, once."""
        if self._state is ENDED:
            return
        self._state, self.ended = ENDED, True
        chain = self._chain
        self.upstream = self._client = self._chain = None
        if self._timer is not None:
            self._timer.cancel()
        if chain is not None:
            if self._held_body is not None:
                self._drop_held_body()
            chain.end()
        if self.is_recorded:
            seconds = monotonic() - self.started_at
            self.recorder.finished(self.request, seconds, self.failure)
