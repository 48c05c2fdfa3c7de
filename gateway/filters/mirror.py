"""Sends copies of a request to other applications, without the client noticing."""

import dataclasses
import random
from collections.abc import Mapping

import msgspec

from gateway.base.errors import Failure
from gateway.base.request import GRPC, Request, StreamInfo
from gateway.base.stream import Headers
from gateway.config.schema import MIB, Limits
from gateway.proxy.exchange import Exchange
from gateway.proxy.filter import Filter
from gateway.proxy.router import RouteConfig, Router
from gateway.routing.queue import LOW
from gateway.telemetry.recorder import Recorder
from gateway.transport.link_request import UpstreamContext
from gateway.transport.memory import SHED, BufferAccount
from gateway.wire import messages

# Bounds on what slow mirrors can cost a worker.
MAX_COPIES = 128
MAX_BYTES = 32 * MIB
COPY_TIMEOUT = 60.0
_LIMITS = Limits(
    max_queued_bytes=MAX_BYTES, max_grpc_message=MAX_BYTES, total_response_buffer=MAX_BYTES
)


class Mirrors:
    """A worker's open copies."""

    def __init__(self, router: Router, upstreams: UpstreamContext, recorder: Recorder) -> None:
        self.router = router
        self.recorder = recorder
        # Copies have their own account, so that they cannot use up the room for clients' requests.
        self.buffers = BufferAccount(_LIMITS)
        self.upstreams = UpstreamContext(
            upstreams.links, self.buffers, upstreams.open_requests, upstreams.count_retry
        )
        self.open: set[Copy] = set()

    def count_dropped(self, app: str) -> None:
        self.recorder.count("mirrors_dropped", (app,))


class MirrorFilter(Filter):
    """Copies start only once the request itself is dispatched, so a refused one has none."""

    def __init__(
        self, mirrors: Mirrors, percentages: Mapping[str, float], exchange: Exchange
    ) -> None:
        super().__init__(exchange)
        self._mirrors = mirrors
        self._percentages = percentages
        self._planned: list[tuple[RouteConfig, Request]] = []
        self._early_body = bytearray()  # what has come before the copies start
        self._body_complete = False
        self._copies: list[Copy] = []

    def on_request_head(self) -> None:
        request = self.request
        for name, percent in self._percentages.items():
            target = self._mirrors.router.route(name) if 100 * random.random() < percent else None
            if target is not None and target.is_open_to(request):
                self._planned.append((target, _copy_of(request)))

    def on_request_body(self, data: bytes, end_stream: bool) -> bytes:
        self._body_complete = end_stream
        if self._planned:
            self._early_body += data
            self._mirrors.buffers.hold_request(self, len(self._early_body))
        for copy in self._copies:
            copy.exchange.on_request_body(data, end_stream)
        return data

    def on_dispatch(self) -> None:
        body = bytes(self._early_body)
        for target, request in self._take_planned():
            if len(self._mirrors.open) >= MAX_COPIES:
                self._mirrors.count_dropped(target.app.name)
                continue
            copy = Copy(self._mirrors, target, request)
            self._copies.append(copy)
            copy.exchange.on_request_body(body, self._body_complete)
            copy.exchange.start()

    def on_end(self) -> None:
        self._take_planned()
        # The rest of the request will never come, and copies must not hold slots for it.
        if not self._body_complete:
            for copy in self._copies:
                copy.abandon()

    def shed(self, failure: Failure) -> None:
        for target, _ in self._take_planned():
            self._mirrors.count_dropped(target.app.name)

    def _take_planned(self) -> list[tuple[RouteConfig, Request]]:
        planned, self._planned = self._planned, []
        if self._early_body:
            self._early_body = bytearray()
            self._mirrors.buffers.hold_request(self, 0)
        return planned


class Copy:
    """Acts as a copy's client. It discards the answer, and never slows the original request."""

    def __init__(self, mirrors: Mirrors, target: RouteConfig, request: Request) -> None:
        self._mirrors = mirrors
        self._grpc_messages = messages.MessageDecoder() if request.protocol == GRPC else None
        mirrors.open.add(self)
        target.take_over(request)
        self.exchange = Exchange(mirrors.router, mirrors.upstreams, mirrors.recorder, request, self)
        self.exchange.begin(target, target.target_filters)

    def shed(self, failure: Failure) -> None:
        self.exchange.fail(failure)

    def abandon(self) -> None:
        self._end()
        self.exchange.on_client_gone()

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        # A gRPC call's status is in its body, and metrics need it.
        for kind, payload in self._grpc_messages.feed(data) if self._grpc_messages else ():
            if kind == messages.STATUS:
                self.exchange.report_status(messages.decode_status(payload).code)
        if end_stream:
            self._end()
        elif self._grpc_messages is not None:
            self._mirrors.buffers.hold_response(self, self._grpc_messages.size)

    def on_failure(self, failure: Failure) -> None:
        self._end()

    def is_writable(self) -> bool:
        return True

    def pause_reading(self) -> None:
        """The body piles up in the upstream, until the mirrors' account sheds it."""

    def resume_reading(self) -> None:
        """It was never paused."""

    def _end(self) -> None:
        if self in self._mirrors.open and self.exchange.failure in SHED:
            self._mirrors.count_dropped(self.exchange.request.info.app)
        self._mirrors.open.discard(self)
        self._mirrors.buffers.hold_response(self, 0)


def _copy_of(request: Request) -> Request:
    # It keeps the caller's name for the log, and costs the caller no tokens.
    caller = request.caller and dataclasses.replace(request.caller, tokens=None)
    return msgspec.structs.replace(
        request,
        headers=list(request.headers),
        timeout=COPY_TIMEOUT,
        outlives_client=False,
        priority=LOW,
        home="",
        caller=caller,
        info=StreamInfo(),
    )
