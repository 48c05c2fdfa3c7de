"""One client's connection. It serves requests one at a time, in order."""

import asyncio
import time
from enum import Enum, auto
from typing import TYPE_CHECKING, cast

from gateway.base.errors import Failure
from gateway.base.request import WEBSOCKET, Address
from gateway.base.stream import SMALL_BODY, BadResponse, ClientStream, Headers
from gateway.transport.buffers import BULK_SLICE, PARSE_SECONDS, SLICE, InputBuffer, WriteBuffer
from gateway.transport.http1.parser import ParsedRequest, RequestParser
from gateway.transport.http1.response import ResponseEncoder, refusal
from gateway.transport.http2.connection import Http2Connection
from gateway.transport.sockets import SLOW_HEAD, SLOW_SENDER, PeerState, StallClock, peer_state
from gateway.transport.websocket import WebSocket

if TYPE_CHECKING:
    from gateway.transport.server import HttpServer

# Closing with input unread resets the connection, and the client might lose our answer.
_LINGER_SECONDS = 5.0
# An ordinary head is part of a connection's fixed cost, so the memory account ignores it.
_UNCOUNTED = 4 * 1024

_HTTP2_START = b"PRI "


class Phase(Enum):
    """What a connection waits for, which decides the time limit that applies to it."""

    OPENING = auto()  # the engine has not attached it yet, as during a TLS handshake
    NEW = auto()  # the first byte of its first request
    HEAD = auto()  # the rest of a request's head
    SERVING = auto()  # the end of a request and its response, or of a WebSocket
    IDLE = auto()  # the next request
    LINGERING = auto()  # the client's close; we have sent ours, and drop what still arrives
    CLOSED = auto()


class Upload(Enum):
    """How far the current request has been passed to its exchange."""

    AWAITED = auto()  # the exchange is not started until a small body is complete
    STREAMING = auto()  # it is started, and more of the body will follow
    PASSED = auto()


class Flow(Enum):
    """Whether the exchange takes more of the request's body."""

    FLOWING = auto()
    PAUSED = auto()
    FLUSHING = auto()  # the client has closed its side, so the rest is read without a pause


# Every request uses these, and a module's name is found 90 ns faster than an enum's member.
OPENING, NEW, HEAD, SERVING, IDLE, LINGERING, CLOSED = Phase
AWAITED, STREAMING, PASSED = Upload
FLOWING, PAUSED, FLUSHING = Flow


class HttpConnection(asyncio.Protocol):
    """An asyncio protocol towards the engine, and the `Downstream` of the current request."""

    def __init__(
        self, server: "HttpServer", descriptor: int, scheme: str, client: Address, local: Address
    ) -> None:
        self._server = server
        self._descriptor = descriptor
        self._parser = RequestParser(server.buffers.limits, scheme, client, local)
        self._input = InputBuffer()
        self._writer: WriteBuffer
        self._phase = OPENING
        self._since = time.monotonic()  # when the phase began; not kept for SERVING
        self._upload = PASSED
        self._flow = FLOWING
        self._parsed: ParsedRequest | None = None  # being served, or having its body skipped
        self._stream: ClientStream | None = None
        self._encoder = ResponseEncoder()
        self._responded = False  # the head of the current request's response has left
        self._websocket: WebSocket | None = None
        self._reading_paused = False  # what the engine was last told
        self._received = self._counted = 0
        self._upload_clock = StallClock()

    # From the engine

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        server, transport = self._server, cast(asyncio.Transport, transport)
        is_tls = self._parser.scheme == "https"
        self._writer = WriteBuffer(
            transport, self._descriptor, server.buffers, server.writes, is_tls
        )
        self._phase = NEW

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._phase is LINGERING or (self._phase is NEW and self._may_be_http2(data)):
            return
        # A large read is parsed in slices, unless all of it belongs to a declared body.
        if self._input.size or SLICE < len(data) > self._parser.body_left:
            self._input.append(data)
            self._parse_input()
        elif self._websocket is not None:
            self._websocket.data_received(data)
        else:
            self._parser.feed(data)
            self._advance()

    def pause_writing(self) -> None:
        self._writer.pause()

    def resume_writing(self) -> None:
        self._writer.resume()
        if self._websocket is not None:
            self._websocket.drained()
        elif self._stream is not None:
            self._stream.resume_writing()
        else:
            if self._phase is IDLE:
                self._since = time.monotonic()
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)
        phase, self._phase = self._phase, CLOSED
        if phase is OPENING or phase is CLOSED:
            return
        self._writer.connection_lost()
        self._client_left()
        self._websocket = None

    def shed(self, failure: Failure) -> None:
        if self._websocket is not None:
            self._websocket.shed(failure)
        else:
            self._give_up(failure)
        self.close(linger=True)

    # From the exchange

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        parsed = self._parsed
        if parsed is None:
            return  # The connection is closing.
        # After a refusal, a body that is still on its way is not worth reading.
        reusable = parsed.complete or (status < 400 and not parsed.expects_continue)
        server, encoder = self._server, self._encoder
        keep_alive = parsed.keep_alive and reusable and not server.draining
        output = encoder.start(
            parsed.request, keep_alive, status, headers, server.common_lines, data, end_stream
        )
        self._responded = True
        self._writer.write(output)
        if encoder.has_wrong_length:
            self._cut_off()
        if end_stream:
            self._finish(encoder.keep_alive)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        if self._responded:
            self._writer.write(self._encoder.body(data, end_stream))
            if self._encoder.has_wrong_length:
                self._cut_off()
            if end_stream:
                self._finish(self._encoder.keep_alive)

    def on_failure(self, failure: Failure) -> None:
        self._stream = None
        if not self._responded or self._encoder.ends_by_closing:
            self._writer.reset()
        else:
            self.close(linger=False)

    def is_writable(self) -> bool:
        return self._writer.is_writable()

    def pause_reading(self) -> None:
        if self._flow is FLOWING:
            self._flow = PAUSED
        self._update_reading()

    def resume_reading(self) -> None:
        if self._flow is PAUSED:
            self._flow = FLOWING
        self._update_reading()
        if self._stream is not None and not self._responded:
            self._invite_body()

    # From the WebSocket

    def parse_later(self, data: bytes) -> None:
        """Take these bytes back, and hand them over again before any others."""
        self._input.prepend(data)
        self._update_reading()

    def close(self, linger: bool) -> None:
        if self._phase is LINGERING or self._phase is CLOSED:
            return
        self._drop_input()
        self._parsed = None
        if not linger or self._writer.transport.is_closing():
            self._writer.close()
            return
        self._phase, self._since = LINGERING, time.monotonic()
        self._update_reading()
        self._writer.write_eof()

    # From the server

    def check(self, now: float) -> None:
        """Enforce the time limits. Called every second, so that requests need no timers."""
        if self._phase is OPENING or self._phase is CLOSED:
            return
        writer, limits = self._writer, self._server.buffers.limits
        if self._phase is LINGERING and now - self._since > _LINGER_SECONDS and not writer.closing:
            writer.close()
        if not writer.closing:
            self._check_client_left()
        if writer.has_stalled(now):
            writer.reset()
        if writer.paused or writer.closing or self._phase is LINGERING:
            return
        if self._websocket is not None:
            self._websocket.check(now, is_read=not self._reading_paused)
        elif self._parsed is not None:
            if self._parsed.complete or self._reading_paused:
                self._upload_clock.stop()
            elif self._upload_clock.has_stalled(now, self._received, limits):
                self._give_up(SLOW_SENDER)
        elif self._phase is HEAD:
            if now - self._since > limits.header_timeout:
                self._give_up(SLOW_HEAD)
        else:
            idle_limit = self._server.keep_alive if self._phase is IDLE else limits.header_timeout
            if now - self._since > idle_limit:
                writer.close()

    def close_if_idle(self, idle_since: float) -> None:
        """The server is stopping: close, if no request has been open since that time."""
        if self._phase in (NEW, IDLE, LINGERING) and self._since < idle_since:
            self._writer.close()

    def shut_down(self) -> None:
        """End now, whatever is open."""
        if self._websocket is not None:
            self._websocket.going_away()
        elif self._phase not in (OPENING, CLOSED):
            self._writer.reset()

    def _may_be_http2(self, data: bytes) -> bool:
        """Switch to HTTP/2 on its preface. Returns whether the bytes are, or may yet be, that."""
        if self._received > len(data) + self._input.size:
            return False  # The parser has had the first bytes.
        start = self._input.peek(len(_HTTP2_START)) + data[: len(_HTTP2_START)]
        if not _HTTP2_START.startswith(start[: len(_HTTP2_START)]):
            return False
        self._input.append(data)
        if len(start) >= len(_HTTP2_START):
            data = self._input.take(self._input.size)
            self._drop_input()
            self._phase = CLOSED
            parser = self._parser
            http2 = Http2Connection(
                self._server, self._writer, parser.scheme, parser.client, parser.local
            )
            self._writer.transport.set_protocol(http2)
            self._server.connections.remove(self)
            self._server.connections.add(http2)
            http2.data_received(data)
        return True

    def _check_client_left(self) -> None:
        """Ask the kernel, as an engine sees no close while it is paused or has more to write."""
        writer, parsed = self._writer, self._parsed
        is_closing = writer.engine_is_closing()
        if not (is_closing or self._reading_paused):
            return
        peer = PeerState.CLOSED if is_closing else peer_state(self._descriptor)
        if peer is PeerState.PRESENT:
            return
        websocket = self._websocket
        if websocket is not None:
            awaits_response = not websocket.accepted
        else:
            awaits_response = bool(self._stream and parsed and parsed.complete)
        if peer is PeerState.GONE:
            writer.reset()
        elif awaits_response or is_closing:
            writer.close()
            self._client_left()
        elif websocket is None:
            # The rest of the body is in the kernel, and the engine finds the end behind it.
            self._flow = FLUSHING
            self.resume_reading()

    def _client_left(self) -> None:
        self._drop_input()
        stream, self._stream = self._stream, None
        if self._websocket is not None:
            self._websocket.connection_lost()
        elif stream is not None and self._writer.failure is not None:
            stream.fail(self._writer.failure)
        elif stream is not None:
            stream.on_client_gone()

    def _next_slice(self) -> int:
        """How many bytes to parse next: 0 while what was parsed before has not been taken."""
        parser = self._parser
        if self._flow is PAUSED or self._writer.closing:
            return 0
        if self._websocket is not None:
            return self._websocket.next_slice
        can_start_one = self._parsed is None and not self._writer.paused
        if len(parser.requests) > (1 if can_start_one else 0):
            return 0
        return parser.body_left or (BULK_SLICE if parser.in_body else SLICE)

    def _parse_input(self) -> None:
        deadline = time.monotonic() + PARSE_SECONDS
        while self._input.size and (size := self._next_slice()):
            if self._websocket is not None:
                self._websocket.data_received(self._input.take(size))
            else:
                self._parser.feed(self._input.take(size, as_view=self._parser.body_left > 0))
            if time.monotonic() > deadline:
                break
        self._advance()
        self._update_reading()
        self._count_input()

    def _count_input(self) -> None:
        size = self._input.size + self._parser.size
        if size <= _UNCOUNTED:
            size = 0
        if size != self._counted:
            self._counted = size
            self._server.buffers.hold_request(self, size)

    def _drop_input(self) -> None:
        self._input.clear()
        self._parser.close()
        if self._counted:
            self._count_input()

    def _advance(self) -> None:
        """Act on what the parser has: start the next request, pass on body, or refuse."""
        parser, parsed = self._parser, self._parsed
        if self._writer.closing or self._phase is LINGERING or self._websocket is not None:
            return
        # A client that does not read its answers gets no more of them.
        if parsed is None and parser.requests and not self._writer.paused:
            parsed = self._parsed = parser.requests.popleft()
            self._phase, self._upload, self._responded = SERVING, AWAITED, False
            if not parsed.complete:
                self._upload_clock.stop()
            if parsed.request.protocol == WEBSOCKET:
                self._start_websocket(parsed)
                return
            stream = self._server.handler(parsed.request, self)
            # The handler may have answered already.
            if not self._responded:
                self._stream = stream
            parsed = self._parsed

        if parsed is not None and self._upload is not PASSED:
            self._pass_body(parsed)
            parsed = self._parsed
        if parser.failure is not None and not parser.requests:
            if parsed is None or not parsed.complete:
                self._give_up(parser.failure)
        elif parser.in_head and self._phase in (NEW, IDLE):
            self._phase, self._since = HEAD, time.monotonic()
        if parser.requests or self._reading_paused:
            self._update_reading()
        if self._counted or parser.unfinished or parser.heads_cost > _UNCOUNTED:
            self._count_input()

    def _pass_body(self, parsed: ParsedRequest) -> None:
        body = b""
        if parsed.body:
            body = b"".join(parsed.body)
            parsed.body.clear()
        complete, was_started = parsed.complete, self._upload is STREAMING
        if complete:
            self._upload = PASSED
        stream = self._stream
        if stream is None:
            if complete:
                self._next()
            return
        if body or complete:
            stream.on_request_body(body, complete)
        if was_started or self._stream is None or (self._parser.failure and not complete):
            return
        if parsed.expects_continue:
            self._invite_body()
        if complete or (length := parsed.request.length) is None or length > SMALL_BODY:
            self._upload = PASSED if complete else STREAMING
            stream.start()

    def _invite_body(self) -> None:
        """Send 100 Continue, unless a filter is still deciding and might refuse the body."""
        parsed = self._parsed
        if parsed and parsed.expects_continue and not (parsed.complete or self._flow is PAUSED):
            parsed.expects_continue = False
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _finish(self, keep_alive: bool) -> None:
        self._stream = None
        if self._parsed is None or self._writer.closing:
            return
        if self._flow is PAUSED:
            self.resume_reading()
        if not keep_alive:
            unread = self._parser.requests or self._input.size
            self.close(linger=not self._parsed.complete or bool(unread))
        elif self._parsed.complete:
            self._next()

    def _cut_off(self) -> None:
        self._finish(keep_alive=False)
        raise BadResponse("the body does not match its Content-Length")

    def _next(self) -> None:
        assert self._parsed is not None
        parser = self._parser
        parser.heads_cost -= self._parsed.cost
        self._parsed = None
        self._phase, self._since = IDLE, time.monotonic()
        if parser.requests or parser.failure or parser.in_head or self._counted:
            # Go on later, because a long pipeline must neither recurse nor starve other clients.
            asyncio.get_running_loop().call_soon(self._advance)

    def _give_up(self, failure: Failure) -> None:
        """Refuse what the client is sending now, and end the connection."""
        if self._writer.closing or self._phase is LINGERING:
            return
        if self._stream is not None:
            self._stream.fail(failure)
            return
        if self._parsed is None:
            self._server.on_refusal(failure)
            self._writer.write(refusal(failure, self._server.common_lines))
        self.close(linger=True)

    def _start_websocket(self, parsed: ParsedRequest) -> None:
        parsed.keep_alive = False
        self._websocket = WebSocket(self, self._writer, self._server.buffers)
        early, self._parser.upgrade_data = self._parser.upgrade_data or b"", b""
        server = self._server
        self._websocket.start(parsed.request, server.handler, server.common_lines, early)
        self._update_reading()
        self._count_input()

    def _update_reading(self) -> None:
        unparsed = self._input.size
        if unparsed and self._next_slice():
            self._server.parse_queue.join(self._parse_input)
        waiting = self._flow is PAUSED or unparsed or self._parser.requests
        pause = self._phase is not LINGERING and bool(waiting)
        transport = self._writer.transport
        if pause != self._reading_paused and not transport.is_closing():
            self._reading_paused = pause
            (transport.pause_reading if pause else transport.resume_reading)()
