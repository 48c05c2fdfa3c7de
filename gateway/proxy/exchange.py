"""One request as its client experiences it. Success and failure both end in `_record`."""

import asyncio
import logging
import math
from collections.abc import Callable
from time import monotonic

from gateway.base.errors import HANDLER_FAILED, Failure, Reason
from gateway.base.request import (
    GRPC,
    HTTP,
    BadResponse,
    Downstream,
    Header,
    Request,
    ResponseHead,
    Upstream,
)
from gateway.filters.cors import without_cors
from gateway.telemetry.recorder import Recorder

logger = logging.getLogger(__name__)

# The loop's timers cannot go much further.
_LONGEST_TIMEOUT = 10 * 365 * 86400


class Exchange:
    """A `Call` to its client, and a `Downstream` to its upstream."""

    __slots__ = (
        "_body_complete",
        "_body_size",
        "_client",
        "_recorder",
        "_responded",
        "_started_at",
        "_timer",
        "cors_headers",
        "done",
        "max_body",
        "request",
        "span",
        "upstream",
    )

    def __init__(self, request: Request, client: Downstream, recorder: Recorder) -> None:
        self.request = request
        self.upstream: Upstream | None = None
        self.max_body: float = math.inf
        self.cors_headers: list[Header] | None = None
        self.span: Callable[[Request], None] | None = None  # ends the request's trace span
        self.done = False
        self._client: Downstream | None = client
        self._recorder = recorder
        self._started_at = monotonic()
        self._timer: asyncio.TimerHandle | None = None
        self._body_size = 0
        self._body_complete = self._responded = False
        recorder.ongoing[request.protocol] += 1

    # From the client

    def feed(self, data: bytes, more: bool) -> None:
        if self.upstream is None:
            return
        self._body_size += len(data)
        self._body_complete = not more
        if self._body_size > self.max_body:
            self.refuse_body()
        else:
            self.upstream.feed(data, more)

    def start(self) -> None:
        if self.upstream is None:
            return
        timeout = self.request.timeout
        if timeout is not None and timeout < _LONGEST_TIMEOUT:
            self._timer = asyncio.get_running_loop().call_later(timeout, self._time_out)
        self.upstream.start()

    def resume(self) -> None:
        if self.upstream is not None:
            self.upstream.resume()

    def hang_up(self) -> None:
        self.cancel()

    def cancel(self) -> None:
        request, upstream = self.request, self.upstream
        if upstream is None or self._client is None:
            return
        self._client = None
        if request.protocol == GRPC:
            request.outcome = request.outcome or "CANCELLED"
        elif request.protocol == HTTP or not self._responded:
            request.outcome = "499"
        # An accepted WebSocket's handler learns of the end from a message, and tidies up itself.
        is_open_websocket = self._responded and request.protocol not in (HTTP, GRPC)
        if self._body_complete and (request.outlives_client or is_open_websocket):
            upstream.hang_up()
            upstream.resume()
        else:
            upstream.cancel()
            self._record(None)

    # From the upstream

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        if self.done:
            return
        if (client := self._client) is not None:
            if head is not None and self.request.protocol != GRPC:
                self.request.outcome = str(head[0])
                head = self._with_our_headers(head)
            try:
                client.reply(head, data, more)
            except BadResponse as error:
                logger.error("%s sent an invalid response: %s.", self.request.app, error)
                self.fail(HANDLER_FAILED)
                return
        self._responded = True
        if not more:
            self._record(None)

    def fail(self, failure: Failure) -> None:
        if self.done:
            return
        request, client = self.request, self._client
        if self.upstream is not None:
            self.upstream.cancel()
        if client is None:
            pass
        elif request.protocol == GRPC:
            request.outcome = failure.reason.grpc_code
            client.fail(failure)
        elif self._responded:
            request.outcome = str(failure.http_status)
            if request.openai_stream:
                client.reply(None, b"data: %s\n\n" % failure.openai_body(), True)
            client.fail(failure)
        else:
            request.outcome = str(failure.http_status)
            headers, body = failure.http_form(request.openai)
            client.reply(self._with_our_headers((failure.http_status, headers)), body, False)
        self._record(failure)

    def is_writable(self) -> bool:
        return self._client is None or self._client.is_writable()

    def pause_reading(self) -> None:
        if self._client is not None:
            self._client.pause_reading()

    def resume_reading(self) -> None:
        if self._client is not None:
            self._client.resume_reading()

    def refuse_body(self) -> None:
        message = f"The request's body is over the limit of {self.max_body} bytes."
        self.fail(Failure(Reason.BODY_TOO_LARGE, message))

    def _with_our_headers(self, head: ResponseHead) -> ResponseHead:
        status, headers = head
        if self.cors_headers is not None:
            headers = [*without_cors(headers), *self.cors_headers]
        ours = [*headers, (b"x-request-id", self.request.id.encode())]
        if self._recorder.server_timing:
            ours.append(self._recorder.timing_header(self.request, monotonic() - self._started_at))
        return status, ours

    def _time_out(self) -> None:
        request = self.request
        subject = "Request" if request.protocol == GRPC else f"Request {request.id}"
        self.fail(Failure(Reason.TIMEOUT, f"{subject} timed out after {request.timeout}s."))

    def _record(self, failure: Failure | None) -> None:
        if self.done:
            return
        self.done = True
        self.upstream = self._client = None
        if self._timer is not None:
            self._timer.cancel()
        if self.span is not None:
            self.span(self.request)
        self._recorder.finished(self.request, monotonic() - self._started_at, failure)
