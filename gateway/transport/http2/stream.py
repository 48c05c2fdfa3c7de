"""One request on an HTTP/2 connection, as the `Downstream` of its exchange."""

import contextlib
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import ngh2
from ngh2 import ErrorCode

from gateway.base.errors import PLAIN_TEXT, Failure
from gateway.base.request import HTTP, Header, Request
from gateway.base.stream import SMALL_BODY, BadResponse, ClientStream, Headers
from gateway.transport.http1.parser import BAD_HOST, MALFORMED, head_cost, head_too_large
from gateway.transport.http1.response import (
    content_length,
    header_line,
    is_event_stream,
    unbuffered,
)
from gateway.transport.memory import ITEM_COST
from gateway.transport.sockets import SLOW_READER, SLOW_SENDER, StallClock

if TYPE_CHECKING:
    from gateway.transport.http2.connection import Http2Connection

# Some clients read no answer until they have sent all their body, so it is dropped for this long.
_LINGER_SECONDS = 5.0
_HOP_BY_HOP = frozenset(
    b"connection keep-alive proxy-connection te transfer-encoding upgrade".split()
)
_STATUSES = {status: (b":status", b"%d" % status) for status in range(200, 600)}
# By default the library sends one response whole before the next, which would hold events back.
_IN_TURNS = ngh2.Priority(incremental=True)
_MAX_CACHED = 2048
_WRONG_LENGTH = "the body does not match its Content-Length"

# Most responses repeat a few headers, and checking one costs more than finding it here.
_checked: dict[Header, Header] = {}


class Http2Stream:
    __slots__ = (
        *("_answered_at", "_backlog", "_body", "_bodiless", "_complete", "_connection", "_cost"),
        *("_download_clock", "_exchange", "_expects_continue", "_failed", "_fields", "_id"),
        *("_is_open", "_length", "_must_resume", "_paused", "_queued", "_received", "_remaining"),
        *("_responded", "_started", "_unacked", "_upload_clock", "_written"),
    )

    def __init__(
        self, connection: "Http2Connection", stream_id: int, fields: Headers, complete: bool
    ) -> None:
        self._connection = connection
        self._id = stream_id
        self._is_open = True  # until either side resets it, or both have ended it
        self._exchange: ClientStream | None = None  # None again once the response has ended
        self._upload_clock, self._download_clock = StallClock(), StallClock()
        # The request
        self._fields: Headers = fields  # until the exchange has them
        self._body: list[bytes] = []
        self._complete = complete
        self._length: int | None = None
        self._cost = self._received = self._unacked = 0
        self._started = self._paused = self._expects_continue = False
        # The response
        self._responded = self._bodiless = self._failed = self._must_resume = False
        self._answered_at: float | None = None
        self._remaining: int | None = None  # of its Content-Length
        self._written = self._queued = 0  # bytes given to the library, and those still in it
        self._backlog = 0  # the memory that the queued bytes take

    # From the connection

    def on_data(self, data: bytes, end_stream: bool) -> None:
        self._body.append(data)
        self._received += len(data)
        self._unacked += len(data)
        self._complete = end_stream

    def advance(self) -> None:
        """Pass on what has arrived of the request."""
        if self._fields and self._is_open:
            self._begin()
        body = b"".join(self._body)
        self._body.clear()
        if self._exchange is not None and (body or self._complete):
            self._exchange.on_request_body(body, self._complete)
        self._invite_body()
        is_due = self._complete or self._length is None or self._length > SMALL_BODY
        if is_due and self._exchange is not None and not self._started:
            self._started = True
            self._exchange.start()

    def recount(self) -> bool:
        """Returns whether the library has sent any of the queued body since the last call."""
        if not self._is_open:
            return False
        connection, before = self._connection, self._queued
        queued = self._queued = connection.h2.queued_body_size(self._id)
        self._backlog = self._backlog * queued // before if queued else 0
        if queued:
            connection.h2.set_stream_priority(self._id, _IN_TURNS, ignore_client_signal=True)
        else:
            connection.backlogged.discard(self)
        connection.server.buffers.hold_response(self, self._backlog)
        if not queued and self._failed:
            self._reset(ErrorCode.INTERNAL_ERROR)
            return True
        if not queued and self._must_resume and self._exchange is not None:
            self._must_resume = False
            self._exchange.resume_writing()
        return queued != before

    def check(self, now: float, reading_paused: bool, writing_paused: bool) -> None:
        """While the socket itself is full, the connection times the client instead."""
        limits = self._connection.server.buffers.limits
        if not self._queued:
            self._download_clock.stop()
        elif not writing_paused:
            sent = self._written - self._queued
            if self._download_clock.has_stalled(now, sent, limits):
                self.shed(SLOW_READER)
        if self._answered_at is not None:
            is_sent = not (self._queued or writing_paused)
            if is_sent and now - self._answered_at > _LINGER_SECONDS:
                self._reset(ErrorCode.NO_ERROR)
        elif self._complete or self._paused or reading_paused:
            self._upload_clock.stop()
        elif self._exchange and self._upload_clock.has_stalled(now, self._received, limits):
            self._exchange.fail(SLOW_SENDER)

    def on_closed(self, failure: Failure | None = None) -> None:
        """The stream takes nothing more. `failure` is the reason, if the gateway ended it."""
        connection = self._connection
        self._is_open = False
        connection.heads_cost -= self._cost
        self._cost = 0
        if self._unacked:
            self._acknowledge()
        if self in connection.backlogged:
            connection.backlogged.remove(self)
            connection.server.buffers.hold_response(self, 0)
        exchange, self._exchange = self._exchange, None
        if exchange is not None and failure is not None:
            exchange.fail(failure)
        elif exchange is not None:
            exchange.on_client_gone()

    def shed(self, failure: Failure) -> None:
        self._reset(ErrorCode.CANCEL, failure)

    # From the exchange

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        if not self._is_open or self._connection.closed:
            return
        if status not in _STATUSES:
            raise BadResponse(f"the status {status} is not a final one")
        fields = [_STATUSES[status], *self._connection.server.common_headers]
        length = _add_headers(headers, fields)
        bodiless = self._bodiless or status == 204 or status == 304
        if not bodiless:
            if length is None:
                length = len(data) if end_stream else None
            elif len(data) > length or (end_stream and len(data) < length):
                raise BadResponse(_WRONG_LENGTH)
        if length is not None and status != 204:
            fields.append((b"content-length", b"%d" % length))
        self._responded, self._bodiless, self._remaining = True, bodiless, length
        try:
            self._connection.h2.send_response(self._id, fields)
        except ngh2.StreamUnavailableError:
            # The client has reset the stream, and the event that says so is yet to be read.
            self._is_open = False
        self.on_response_body(data, end_stream)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        connection = self._connection
        if self._bodiless:
            data = b""
        elif self._remaining is not None:
            self._remaining -= len(data)
            if self._remaining < 0 or (self._remaining and end_stream):
                raise BadResponse(_WRONG_LENGTH)
        if end_stream:
            self._finish()
        if not self._is_open or connection.closed:
            return
        if data or end_stream:
            try:
                connection.h2.send_data(self._id, data, end_stream=end_stream)
            except ngh2.StreamProtocolError:
                self._is_open = False  # as in `on_response_head`
                return
        # A client may answer every piece with window updates, and follow it with a new request.
        connection.frames_allowed += 4 + len(data) // 64
        if data:
            self._written += len(data)
            self._queued += len(data)
            self._backlog += len(data) + ITEM_COST
            connection.backlogged.add(self)
        connection.flush()

    def on_failure(self, failure: Failure) -> None:
        """The stream is reset once what was written has left, such as an event with the error."""
        self._failed = True
        self._finish()
        if self._is_open:
            self._connection.backlogged.add(self)
            self._connection.flush()

    def is_writable(self) -> bool:
        if not self._queued or self._connection.server.buffers.has_room(self._backlog):
            return True
        self._must_resume = True
        return False

    def pause_reading(self) -> None:
        """The client gets no more credit. What it may still send is passed on, and counted."""
        self._paused = self._exchange is not None or not self._responded

    def resume_reading(self) -> None:
        if self._paused:
            self._paused = False
            self._invite_body()
            self._connection.flush()

    def _begin(self) -> None:
        server, fields, self._fields = self._connection.server, self._fields, ()
        request = self._read_head(fields)
        if isinstance(request, Failure):
            server.on_refusal(request)
            headers, body = PLAIN_TEXT.response(request)
            self.on_response_head(request.http_status, headers, body, True)
            return
        exchange = server.handler(request, self)
        if not self._is_open:
            exchange.on_client_gone()
        elif self._answered_at is None:
            self._exchange = exchange

    def _read_head(self, fields: Sequence[Header]) -> Request | Failure:
        """The library has checked the characters, the pseudo-headers and the Content-Length."""
        connection = self._connection
        method = target = host = b""
        headers: list[Header] = []
        cookies = []
        size, has_two_hosts = 0, False
        for name, value in fields:
            size += len(name) + len(value)
            if name == b":method":
                method = value
            elif name == b":path":
                target = value
            elif name == b":authority" or name == b"host":
                has_two_hosts |= bool(host) and host.lower() != value.lower()
                host = value
            elif name == b"cookie":
                cookies.append(value)
            elif name != b":scheme":
                headers.append((name, value))
                if name == b"content-length":
                    self._length = int(value)
                elif name == b"expect":
                    self._expects_continue = value.lower() == b"100-continue"
        # Applications and filters see the head as HTTP/1.1 would have it.
        if host:
            headers.insert(0, (b"host", host))
        if cookies:
            headers.append((b"cookie", b"; ".join(cookies)))
        self._bodiless = method == b"HEAD"
        limits = connection.server.buffers.limits
        if size > limits.max_header_bytes or len(headers) > limits.max_header_fields:
            return head_too_large(limits.max_header_bytes, limits.max_header_fields)
        path, _, query = target.partition(b"#")[0].partition(b"?")
        # The library leaves the path of an unknown scheme unchecked, and CONNECT has none.
        is_path = path.startswith(b"/") or path == b"*"
        if has_two_hosts or BAD_HOST.search(host) or not (is_path and path.isascii()):
            return MALFORMED
        self._cost = head_cost(size, len(headers), target)
        connection.heads_cost += self._cost
        scheme, client, local = connection.scheme, connection.client, connection.local
        return Request(
            HTTP, method.decode(), path, query, headers, "2", scheme, client, local, self._length
        )

    def _invite_body(self) -> None:
        """Give credit and send 100 Continue, unless the exchange takes no more for now."""
        if self._paused or self._connection.closed:
            return
        if self._unacked:
            self._acknowledge()
        if self._expects_continue and self._is_open and not (self._complete or self._responded):
            self._expects_continue = False
            with contextlib.suppress(ngh2.StreamUnavailableError):  # as in `on_response_head`
                self._connection.h2.send_informational_response(self._id, [(b":status", b"100")])

    def _acknowledge(self) -> None:
        size, self._unacked = self._unacked, 0
        if not self._connection.closed:
            self._connection.h2.acknowledge_received_data(size, self._id)

    def _finish(self) -> None:
        self._exchange, self._answered_at = None, time.monotonic()
        if self._paused:
            self._paused = False
            self._invite_body()

    def _reset(self, code: ErrorCode, failure: Failure | None = None) -> None:
        if self._is_open and not self._connection.closed:
            self._connection.h2.reset_stream(self._id, code)
            self.on_closed(failure)
            # The library keeps the stream's queued body until the reset has been written.
            self._connection.flush(even_if_paused=True)


def _add_headers(headers: Headers, fields: list[Header]) -> int | None:
    """Append the headers to `fields`, except for the Content-Length, which is returned."""
    length = None
    for header in headers:
        if (field := _checked.get(header)) is not None:
            fields.append(field)
            continue
        name, value = field = header[0].lower(), header[1].strip(b" \t")
        if name == b"content-length":
            length = content_length(value, length)
        elif name not in _HOP_BY_HOP:
            header_line(name, value)  # for its check of the characters
            fields.append(field)
            if is_event_stream(name, value):
                fields += unbuffered(headers)
            elif name != b"x-request-id" and len(name) + len(value) < 256:
                if len(_checked) >= _MAX_CACHED:
                    _checked.clear()
                _checked[header] = field
    return length
