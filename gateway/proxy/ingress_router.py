"""Asks one of Ray's routers which replica must serve a request, as HAProxy does.

An *ingress request router* is a deployment beside an application's ingress, and names a replica of
that ingress. A *router application* is itself an ingress. It names a replica of another
application, or answers the request. Both take the question as `POST /internal/route`.

A request goes only to the replica that was named, and waits if that one is full. If the replica is
gone, the router is asked again. If an ingress request router gives no usable answer, the gateway
chooses the replica, as HAProxy would.
"""

import asyncio
import logging
import math
from collections.abc import Callable
from time import monotonic
from urllib.parse import quote

import msgspec

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, HTTP, Header, Request, StreamInfo
from gateway.base.stream import Downstream, Headers
from gateway.proxy.table import AppEntry, Table
from gateway.routing.pool import Pool, RejectReason
from gateway.routing.replica import Replica
from gateway.transport.link_request import NEW, UpstreamContext, UpstreamRequest
from gateway.wire.channel import Channel

logger = logging.getLogger(__name__)

_PATH = "/internal/route"
# Replicas trust the headers with this prefix, so a client's own are removed.
_ROUTERS_PREFIX = b"x-serve-router-"
_REQUEST_PATH = b"x-serve-router-request-path"
_ORIGINAL_METHOD = b"x-serve-router-original-method"
_DIRECT_RESPONSE = b"x-serve-router-direct-response"
_MODEL_ID = b"serve_multiplexed_model_id"
_TRUNCATED = b"x-body-truncated"
# A router application is shown only these of the client's headers, and its session's id.
_SHOWN_TO_APPLICATIONS = frozenset(
    b"authorization content-type host origin x-request-id "
    b"access-control-request-headers access-control-request-method".split()
)
# An ingress request router is shown all but these.
_NOT_SHOWN = frozenset(
    b"connection content-length expect keep-alive proxy-authenticate proxy-authorization te "
    b"trailer transfer-encoding upgrade x-body-truncated".split()
)
_MAX_ANSWER = 4 * 1024 * 1024
# A replica that has just started is known to Ray's router before its agent is in our table.
_LOOKUP_SECONDS, _LOOKUPS = 0.05, 20
# How long a request waits for an ingress request router that has no replica.
_START_SECONDS = 1.0
_LOG_SECONDS = 10.0
# While the router names replicas that are gone, it is asked again after ever longer pauses.
_ASK_AGAIN_SECONDS, _FIRST_PAUSE, _LONGEST_PAUSE = 30.0, 0.01, 1.0


class Decision(msgspec.Struct):
    replica_id: str  # such as SERVE_REPLICA::app#Model#a1b2c3d4
    application: str = ""
    request_headers: dict[str, str] = {}


_read_decision = msgspec.json.Decoder(Decision).decode


def link_request(
    upstreams: UpstreamContext,
    table: Table,
    pool: Pool,
    request: Request,
    downstream: Downstream,
    kind: str = "",
) -> UpstreamRequest:
    """A request to `pool`, which asks Ray's router first if there is one."""
    if is_routed(table, pool, request):
        return RoutedRequest(upstreams, table, table.apps[pool.app], request, downstream, kind)
    return UpstreamRequest(upstreams, pool, request, downstream, kind)


def is_routed(table: Table, pool: Pool, request: Request) -> bool:
    """HAProxy asks no router about a gRPC call."""
    app = table.apps.get(pool.app)
    return bool(app and app.record.ingress_router and app.pool is pool and request.protocol != GRPC)


class RoutedRequest(UpstreamRequest):
    """It stays `NEW`, with its body buffered, until the router has answered."""

    __slots__ = (
        *("_app", "_asked", "_chooses_app", "_is_pinned", "_missed_at", "_missing", "_original"),
        *("_question", "_shown", "_started_at", "_table", "_timer"),
    )
    _logged_at = -math.inf

    def __init__(
        self,
        upstreams: UpstreamContext,
        table: Table,
        app: AppEntry,
        request: Request,
        downstream: Downstream,
        kind: str,
    ) -> None:
        super().__init__(upstreams, app.pool, request, downstream, kind)
        self._table, self._app = table, app
        self._original = request  # `request` becomes a copy, with the router's changes
        self._chooses_app = app.record.is_router
        sees_body = request.protocol == HTTP and (self._chooses_app or table.options.router_body)
        self._shown: list[bytes] = []  # the start of the body, for the router
        self._missing = table.options.router_max_body if sees_body else 0  # bytes yet to show it
        # Until the router is asked, the request may be queued only to wait for a first replica.
        self._asked = False
        self._is_pinned = False  # to the replica that the router named
        self._question: Question | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._started_at = 0.0
        self._missed_at = 0.0  # when the router first named a replica that is gone

    # From the downstream

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        was_missing = self._missing
        if was_missing:
            self._shown.append(data[:was_missing])
            self._missing = 0 if end_stream else max(0, was_missing - len(data))
        super().on_request_body(data, end_stream)
        if was_missing and not self._missing and self._started_at:
            self._begin()

    def start(self) -> None:
        self._started_at = monotonic()
        if not self._missing:
            self._begin()
        elif not self._chooses_app:
            # The client may be waiting for the response before it sends more.
            self._after(self._table.options.router_timeout, self._begin)

    def _set_paused(self, paused: bool) -> None:
        super()._set_paused(paused and not self._missing)

    # The question

    def _begin(self) -> None:
        self._missing = 0
        self._stop_waiting()
        if self._downstream is None:
            return
        if self._chooses_app or not self._pool.is_cold():
            self._ask()
        else:
            # There is nothing to choose from, so it queues for a first replica, which wakes one.
            self._asked = False
            self.request = self._changed({}, self._original.model_id)
            super().start()

    def _ask(self) -> None:
        app, seconds = self._app, self._table.options.router_timeout
        self._asked = True
        pool = self._table.pools.get((app.name, app.record.ingress_router or ""))
        if pool is None:
            self._on_no_answer("it is not deployed")
            return
        if not (self._chooses_app or pool.has_usable_replica()):
            seconds = min(seconds, _START_SECONDS)
        self._after(seconds, self._on_no_answer, f"it gave no answer in {seconds:g} s")
        body = b"".join(self._shown)
        self._question = Question(self._on_answer, self._on_no_answer)
        self._question.send(self._upstreams, pool, self._make_question(len(body)), body)

    def _make_question(self, size: int) -> Request:
        sent, prefix = self._original, self._app.prefix if self._chooses_app else ""
        if self._chooses_app:
            target = (_path_below(sent) or b"/") + (b"?" + sent.query if sent.query else b"")
            headers = [h for h in sent.headers if h[0] in _SHOWN_TO_APPLICATIONS]
            headers += [(_REQUEST_PATH, target), (_ORIGINAL_METHOD, sent.method.encode())]
            if sent.session_id:
                name = self._table.options.session_header.lower()
                headers.append((name.encode(), sent.session_id.encode()))
        else:
            headers = [h for h in _from_client(sent.headers) if h[0] not in _NOT_SHOWN]
            headers.append((_REQUEST_PATH, sent.raw_path))
            if sent.model_id:
                headers.append((_MODEL_ID, sent.model_id.encode()))
        headers.append((b"content-length", b"%d" % size))
        if size and size < (sent.length or 0):
            headers.append((_TRUNCATED, b"%d/%d" % (size, sent.length or 0)))
        path = prefix + _PATH
        return Request(
            *(HTTP, "POST", quote(path).encode(), b"", headers),
            *("1.1", "http", sent.client, sent.server, size),
            path=path,
            id=sent.id,  # Ray's KV-aware router knows the request by it.
            prefix=prefix,
            priority=sent.priority,
            info=StreamInfo(route=path),
        )

    # The answer

    def _on_answer(self, status: int, headers: Headers, body: bytes) -> None:
        self._stop_waiting()
        if self._chooses_app and (status >= 300 or (_DIRECT_RESPONSE, b"1") in headers):
            if downstream := self._detach():
                kept = [header for header in headers if header[0] != _DIRECT_RESPONSE]
                self._relay(downstream, (status, kept), body, True)
            return
        # A router that has seen the client's model id and not passed it on may have refused it.
        if status != 200:
            self._go_unrouted(f"it answered with the status {status}", "")
            return
        try:
            decision = _read_decision(body)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            self._go_unrouted(f"its answer is no decision ({error})", "")
        else:
            self._follow(decision, _LOOKUPS)

    def _on_no_answer(self, why: str) -> None:
        self._stop_waiting()
        self._go_unrouted(why, self._original.model_id)

    def _follow(self, decision: Decision, lookups: int) -> None:
        app = self._table.apps.get(decision.application if self._chooses_app else self._app.name)
        replica = app and app.pool.replicas.get(decision.replica_id.rpartition("#")[2])
        if app and replica and not (replica.stopping or replica.unreachable):
            request = self.request = self._changed(decision.request_headers, "")
            request.home, self._pool, self._is_pinned = replica.id, app.pool, True
            if self._chooses_app:
                rest = request.path[len(request.prefix) :]
                request.raw_path = quote(app.prefix).encode() + _path_below(request) or b"/"
                request.prefix, request.path = app.prefix, app.prefix + rest or "/"
            super().start()
        elif app and app.record.fallback:
            self._give_up(f"it names {app.name}, which needs Serve's proxy; set `via: proxy`")
        elif replica is None and lookups:
            self._after(_LOOKUP_SECONDS, self._follow, decision, lookups - 1)
        else:
            self._ask_again()

    def _changed(self, added: dict[str, str], model_id: str) -> Request:
        """A copy of the request, in which only the router's headers choose a multiplexed model."""
        sent = self._original
        ours = {name.lower().encode(): value.encode() for name, value in added.items()}
        if model_id:
            ours[_MODEL_ID] = model_id.encode()
        headers = [*(h for h in _from_client(sent.headers) if h[0] not in ours), *ours.items()]
        named = (value.decode() for name, value in ours.items() if _is_model_id(name))
        # For a call to a model's server, the gateway has read the adapter from the body itself.
        model_id = next(named, "") if self._kind == sent.protocol else sent.model_id
        return msgspec.structs.replace(sent, headers=headers, model_id=model_id)

    def _ask_again(self) -> None:
        """Ray's router goes on naming a dead replica until the controller has noticed its end."""
        self._state, self._is_pinned, now = NEW, False, monotonic()
        self._missed_at = self._missed_at or now
        if (waited := now - self._missed_at) > _ASK_AGAIN_SECONDS:
            self._give_up("it names only replicas that the gateway cannot reach")
            return
        self._upstreams.count_retry(self._app.name, "asked_again")
        self._after(min(waited + _FIRST_PAUSE, _LONGEST_PAUSE), self._begin)

    def _go_unrouted(self, why: str, model_id: str) -> None:
        if self._chooses_app:
            self._give_up(why)
            return
        self._report(why)
        self.request = self._changed({}, model_id)
        super().start()

    def _give_up(self, why: str) -> None:
        self._report(why)
        message = f"The router of {self._app.name} failed: {why}."
        self._fail(Failure(Reason.UNAVAILABLE, message, retry_after=1))

    def _report(self, why: str) -> None:
        self._upstreams.count_retry(self._app.name, "router_failed")
        if monotonic() > RoutedRequest._logged_at + _LOG_SECONDS:
            RoutedRequest._logged_at = monotonic()
            logger.warning("The router of %s failed: %s.", self._app.name, why)

    # From the pool and the link

    def on_assigned(self, replica: Replica, granted: bool) -> None:
        if self._asked:
            super().on_assigned(replica, granted)
            return
        # The first replica has come. The pool is still dispatching, so its slot goes back later.
        asyncio.get_running_loop().call_soon(self._pool.release, replica)
        self._state = NEW
        self._after(0, self._ask)

    def on_rejected(self, why: RejectReason) -> None:
        if why is RejectReason.HOME_GONE and self._is_pinned:
            self._ask_again()
        else:
            super().on_rejected(why)

    def on_open(self, channel: Channel, stream_id: int, granted: bool) -> bool:
        is_sent = super().on_open(channel, stream_id, granted)
        # The wait for the router counts as time in the queue.
        self.request.info.queue_seconds = monotonic() - self._started_at
        return is_sent

    def _resubmit(self) -> None:
        home = self._pool.replicas.get(self.request.home)
        if self._is_pinned and home is not None and home.unreachable:
            self._ask_again()
        else:
            super()._resubmit()

    def _accept(self) -> None:
        self._shown = []
        super()._accept()

    def _detach(self) -> Downstream | None:
        self._shown, self._missing = [], 0
        self._stop_waiting()
        return super()._detach()

    def _after(self, seconds: float, then: Callable[..., None], *arguments: object) -> None:
        self._timer = asyncio.get_running_loop().call_later(seconds, then, *arguments)

    def _stop_waiting(self) -> None:
        timer, question, self._timer, self._question = self._timer, self._question, None, None
        if timer is not None:
            timer.cancel()
        if question is not None:
            question.cancel()


class Question:
    """One request to a router, and the `Downstream` that collects its answer."""

    def __init__(
        self, on_answer: Callable[[int, Headers, bytes], None], on_no_answer: Callable[[str], None]
    ) -> None:
        self._on_answer, self._on_no_answer = on_answer, on_no_answer
        self._upstream: UpstreamRequest | None = None
        self._status = 0
        self._headers: Headers = ()
        self._body = bytearray()

    def send(self, upstreams: UpstreamContext, pool: Pool, request: Request, body: bytes) -> None:
        upstream = self._upstream = UpstreamRequest(upstreams, pool, request, self)
        upstream.on_request_body(body, True)
        if self._upstream is not None:  # The body may have been too much for the worker's memory.
            upstream.start()

    def cancel(self) -> None:
        upstream, self._upstream = self._upstream, None
        if upstream is not None:
            upstream.cancel()

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        self._status, self._headers = status, [(name.lower(), value) for name, value in headers]
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        self._body += data
        if len(self._body) > _MAX_ANSWER:
            self._on_no_answer(f"its answer is over the limit of {_MAX_ANSWER} bytes")
        elif end_stream:
            self._on_answer(self._status, self._headers, bytes(self._body))

    def on_failure(self, failure: Failure) -> None:
        self._on_no_answer(failure.message.removesuffix("."))

    def is_writable(self) -> bool:
        return True

    def pause_reading(self) -> None:
        """The whole question is here already."""

    def resume_reading(self) -> None: ...


def _from_client(headers: Headers) -> list[Header]:
    return [h for h in headers if not (h[0].startswith(_ROUTERS_PREFIX) or _is_model_id(h[0]))]


def _is_model_id(name: bytes) -> bool:
    return name.replace(b"-", b"_") == _MODEL_ID


def _path_below(request: Request) -> bytes:
    """The path after the application's prefix, spelled as the client did if that is possible."""
    prefix, raw = quote(request.prefix).encode(), request.raw_path
    if raw.startswith(prefix + b"/"):
        return raw[len(prefix) :]
    return quote(request.path[len(request.prefix) :]).encode()
