"""One client's connection. It serves requests one at a time, in order."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast

from gateway.base.errors import PLAIN_TEXT, Failure, Reason
from gateway.base.request import WEBSOCKET, Address
from gateway.base.stream import ClientStream, Handler, Headers
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.http1.parser import ParsedRequest, RequestParser
from gateway.transport.downstream.http1.response import ResponseEncoder
from gateway.transport.downstream.http1.websocket import WebSocket
from gateway.transport.downstream.http1.write_buffer import WriteBatch, WriteBuffer

# A body this small is awaited before the request takes a slot, and travels in the first frame.
_SMALL_BODY = 64 * 1024
# Closing with input unread resets the connection, and the client might lose our answer.
_LINGER_SECONDS = 5.0

_SLOW_HEAD = Failure(Reason.SLOW_CLIENT, "The request's headers did not arrive in time.")
_SLOW_BODY = Failure(Reason.SLOW_CLIENT, "The request's body arrived too slowly.")


class Shared(Protocol):
    """What connections need from their server."""

    handler: Handler
    buffers: BufferAccount
    writes: WriteBatch
    on_refusal: Callable[[Failure], None]
    common_lines: bytes
    keep_alive: float
    draining: bool

    def forget(self, connection: "HttpConnection") -> None: ...


class HttpConnection(asyncio.Protocol):
    """An asyncio protocol towards the engine, and the `Downstream` of the current request."""

    def __init__(
        self, server: Shared, descriptor: int, scheme: str, client: Address, local: Address
    ) -> None:
        self._server = server
        self._descriptor = descriptor
        self._parser = RequestParser(server.buffers.limits, scheme, client, local)
        self._writer: WriteBuffer
        self._connected = False
        self._parsed: ParsedRequest | None = None  # being served, or having its body skipped
        self._stream: ClientStream | None = None
        self._encoder: ResponseEncoder | None = None
        self._websocket: WebSocket | None = None
        self._started = self._body_fed = False
        self._body_paused = self._reading_paused = False
        self._served_any = False
        self._idle_since = time.monotonic()
        self._head_since: float | None = None
        self._linger_until: float | None = None
        self._received = 0
        self._stall: tuple[float, int] | None = None  # since when, and the progress made by then

    # From the engine

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        server = self._server
        self._writer = WriteBuffer(
            cast(asyncio.Transport, transport), self._descriptor, server.buffers, server.writes
        )
        self._connected = True

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._linger_until is not None:
            return
        if self._websocket is not None:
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
            self._idle_since = time.monotonic()
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)
        if not self._connected:
            return
        self._connected = False
        self._writer.closing = True
        self._writer.resume()
        self._parser.close()
        stream, self._stream = self._stream, None
        if self._websocket is not None:
            self._websocket.connection_lost()
        elif stream is not None:
            stream.on_client_gone()

    # From the exchange

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        parsed = self._parsed
        assert parsed is not None
        # After a refusal, a body that is still on its way is not worth reading.
        reusable = parsed.complete or (status < 400 and not parsed.expects_continue)
        encoder = ResponseEncoder(
            parsed.request.method == "HEAD",
            parsed.request.version == "1.1",
            parsed.keep_alive and reusable and not self._server.draining,
        )
        output = encoder.start(status, headers, self._server.common_lines, data, end_stream)
        self._encoder = encoder
        self._writer.write(output)
        if end_stream:
            self._finish(encoder.keep_alive)

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        assert self._encoder is not None
        self._writer.write(self._encoder.body(data, end_stream))
        if end_stream:
            self._finish(self._encoder.keep_alive)

    def on_failure(self, failure: Failure) -> None:
        self._stream = None
        if self._encoder is None or self._encoder.ends_by_closing:
            self._writer.reset()
        else:
            self._writer.close()

    def is_writable(self) -> bool:
        return self._writer.is_writable()

    def pause_reading(self) -> None:
        self._body_paused = True
        self._update_reading()

    def resume_reading(self) -> None:
        self._body_paused = False
        self._update_reading()

    # From the server

    def check(self, now: float) -> None:
        """Enforce the time limits. Called every second, so that requests need no timers."""
        if not self._connected:
            return
        writer, limits = self._writer, self._server.buffers.limits
        if self._linger_until is not None and now > self._linger_until and not writer.closing:
            writer.close()
        if writer.paused or writer.closing:
            if self._has_stalled(now, writer.delivered()):
                writer.reset()
        elif self._websocket is not None:
            self._stall = None
            self._websocket.check(now)
        elif self._linger_until is not None:
            return
        elif self._parsed is not None:
            if self._parsed.complete or self._reading_paused:
                self._stall = None
            elif self._has_stalled(now, 0):
                self._give_up(_SLOW_BODY)
        elif self._head_since is not None:
            if now - self._head_since > limits.header_timeout:
                self._give_up(_SLOW_HEAD)
        else:
            self._stall = None
            idle_limit = self._server.keep_alive if self._served_any else limits.header_timeout
            if now - self._idle_since > idle_limit:
                writer.close()

    def close_if_idle(self, idle_since: float) -> None:
        idle = self._parsed is None and self._head_since is None
        if self._connected and idle and self._idle_since < idle_since:
            self._writer.close()

    def shut_down(self) -> None:
        if self._websocket is not None:
            self._websocket.going_away()
        elif self._connected:
            self._writer.reset()

    def _advance(self) -> None:
        """Act on what the parser has: start the next request, pass on body, or refuse."""
        parser, parsed = self._parser, self._parsed
        if self._writer.closing or self._linger_until is not None or self._websocket is not None:
            return
        # A client that does not read its answers gets no more of them.
        if parsed is None and parser.requests and not self._writer.paused:
            parsed = self._parsed = parser.requests.popleft()
            self._encoder = self._head_since = self._stall = None
            self._started = self._body_fed = False
            self._served_any = True
            if parsed.request.protocol == WEBSOCKET:
                self._start_websocket(parsed)
                return
            stream = self._server.handler(parsed.request, self)
            # The handler may have answered already.
            if self._encoder is None:
                self._stream = stream
            parsed = self._parsed

        if parsed is not None and not self._body_fed:
            self._pass_body(parsed)
            parsed = self._parsed
        if parser.failure is not None and not parser.requests:
            if parsed is None or not parsed.complete:
                self._give_up(parser.failure)
        elif parser.in_head and parsed is None and self._head_since is None:
            self._head_since = time.monotonic()
        if parser.requests or self._reading_paused:
            self._update_reading()

    def _pass_body(self, parsed: ParsedRequest) -> None:
        body, complete = b"".join(parsed.body), parsed.complete
        parsed.body.clear()
        self._body_fed = complete
        stream = self._stream
        if stream is None:
            if complete:
                self._next()
            return
        if body or complete:
            stream.on_request_body(body, complete)
        if self._started or self._stream is None or (self._parser.failure and not complete):
            return
        if parsed.expects_continue and not complete:
            parsed.expects_continue = False
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = parsed.request.length
        if complete or length is None or length > _SMALL_BODY:
            self._started = True
            stream.start()

    def _finish(self, keep_alive: bool) -> None:
        assert self._parsed is not None
        self._stream = None
        if self._body_paused:
            self.resume_reading()
        if self._writer.paused and self._server.buffers.responses_overflow:
            self._writer.reset()
        elif not keep_alive:
            self._close(linger=not self._parsed.complete or bool(self._parser.requests))
        elif self._parsed.complete:
            self._next()

    def _next(self) -> None:
        self._parsed = None
        self._idle_since = time.monotonic()
        parser = self._parser
        if parser.requests or parser.failure or parser.in_head:
            # On a later turn: a long pipeline must neither recurse nor starve other clients.
            asyncio.get_running_loop().call_soon(self._advance)

    def _give_up(self, failure: Failure) -> None:
        """Refuse what the client is sending now, and end the connection."""
        if self._writer.closing or self._linger_until is not None:
            return
        if self._stream is not None:
            self._stream.fail(failure)
            return
        if self._parsed is None:
            self._server.on_refusal(failure)
            headers, body = PLAIN_TEXT.response(failure)
            encoder, common = ResponseEncoder(False, False, False), self._server.common_lines
            self._writer.write(encoder.start(failure.http_status, headers, common, body, True))
        self._close(linger=True)

    def _close(self, linger: bool) -> None:
        if self._linger_until is not None:
            return
        if not linger or self._writer.transport.is_closing():
            self._writer.close()
            return
        self._linger_until = time.monotonic() + _LINGER_SECONDS
        self._update_reading()
        self._writer.write_eof()

    def _start_websocket(self, parsed: ParsedRequest) -> None:
        parsed.keep_alive = False
        self._websocket = WebSocket(self, self._writer, self._server.buffers.limits, self._close)
        self._websocket.start(
            parsed.request,
            self._server.handler,
            self._server.common_lines,
            self._parser.upgrade_data or b"",
        )
        self._update_reading()

    def _update_reading(self) -> None:
        pause = self._linger_until is None and (self._body_paused or bool(self._parser.requests))
        if pause != self._reading_paused and not self._writer.transport.is_closing():
            self._reading_paused = pause
            if pause:
                self._writer.transport.pause_reading()
            else:
                self._writer.transport.resume_reading()

    def _has_stalled(self, now: float, delivered: int) -> bool:
        limits = self._server.buffers.limits
        progress = delivered or self._received
        expected = limits.min_bytes_per_second * limits.stall_timeout
        # A fall means that the other direction was being measured.
        if self._stall is None or not 0 <= progress - self._stall[1] < expected:
            self._stall = (now, progress)
        return now - self._stall[0] >= limits.stall_timeout
