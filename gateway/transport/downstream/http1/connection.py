"""One client's connection. It serves requests one at a time, in order."""

import asyncio
import time
from collections.abc import Callable
from typing import Protocol, cast

from gateway.base.errors import Failure, Reason
from gateway.base.request import WEBSOCKET, Address, Call, Handler, ResponseHead
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.http1.parser import Message, RequestParser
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
    budget: BufferAccount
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
        self._parser = RequestParser(server.budget.limits, scheme, client, local)
        self._outlet: WriteBuffer
        self._connected = False
        self._message: Message | None = None  # the request being served, or having its body skipped
        self._call: Call | None = None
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
        self._outlet = WriteBuffer(
            cast(asyncio.Transport, transport), self._descriptor, server.budget, server.writes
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
        self._outlet.pause()

    def resume_writing(self) -> None:
        self._outlet.resume()
        if self._websocket is not None:
            self._websocket.drained()
        elif self._call is not None:
            self._call.resume()
        else:
            self._idle_since = time.monotonic()
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)
        if not self._connected:
            return
        self._connected = False
        self._outlet.closing = True
        self._outlet.resume()
        self._parser.close()
        call, self._call = self._call, None
        if self._websocket is not None:
            self._websocket.connection_lost()
        elif call is not None:
            call.cancel()

    # From the exchange

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        message, encoder = self._message, self._encoder
        assert message is not None
        if head is not None:
            # After a refusal, a body that is still on its way is not worth reading.
            reusable = message.complete or (head[0] < 400 and not message.expects_continue)
            encoder = ResponseEncoder(
                message.request.method == "HEAD",
                message.request.version == "1.1",
                message.keep_alive and reusable and not self._server.draining,
            )
            output = encoder.start(head, self._server.common_lines, data, more)
            self._encoder = encoder
        else:
            assert encoder is not None
            output = encoder.body(data, more)
        self._outlet.write(output)
        if not more:
            self._finish(encoder.keep_alive)

    def fail(self, failure: Failure) -> None:
        self._call = None
        if self._encoder is None or self._encoder.ends_by_closing:
            self._outlet.reset()
        else:
            self._outlet.close()

    def is_writable(self) -> bool:
        return self._outlet.is_writable()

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
        outlet, limits = self._outlet, self._server.budget.limits
        if self._linger_until is not None and now > self._linger_until and not outlet.closing:
            outlet.close()
        if outlet.paused or outlet.closing:
            if self._has_stalled(now, outlet.delivered()):
                outlet.reset()
        elif self._websocket is not None:
            self._stall = None
            self._websocket.check(now)
        elif self._linger_until is not None:
            return
        elif self._message is not None:
            if self._message.complete or self._reading_paused:
                self._stall = None
            elif self._has_stalled(now, 0):
                self._give_up(_SLOW_BODY)
        elif self._head_since is not None:
            if now - self._head_since > limits.header_timeout:
                self._give_up(_SLOW_HEAD)
        else:
            self._stall = None
            patience = self._server.keep_alive if self._served_any else limits.header_timeout
            if now - self._idle_since > patience:
                outlet.close()

    def close_if_idle(self, idle_since: float) -> None:
        idle = self._message is None and self._head_since is None
        if self._connected and idle and self._idle_since < idle_since:
            self._outlet.close()

    def shut_down(self) -> None:
        if self._websocket is not None:
            self._websocket.going_away()
        elif self._connected:
            self._outlet.reset()

    def _advance(self) -> None:
        """Act on what the parser has: start the next request, pass on body, or refuse."""
        parser, message = self._parser, self._message
        if self._outlet.closing or self._linger_until is not None or self._websocket is not None:
            return
        # A client that does not read its answers gets no more of them.
        if message is None and parser.messages and not self._outlet.paused:
            message = self._message = parser.messages.popleft()
            self._encoder = self._head_since = self._stall = None
            self._started = self._body_fed = False
            self._served_any = True
            if message.request.protocol == WEBSOCKET:
                self._start_websocket(message)
                return
            call = self._server.handler(message.request, self)
            # The handler may have answered already.
            if self._encoder is None:
                self._call = call
            message = self._message

        if message is not None and not self._body_fed:
            self._pass_body(message)
            message = self._message
        if parser.failure is not None and not parser.messages:
            if message is None or not message.complete:
                self._give_up(parser.failure)
        elif parser.in_head and message is None and self._head_since is None:
            self._head_since = time.monotonic()
        if parser.messages or self._reading_paused:
            self._update_reading()

    def _pass_body(self, message: Message) -> None:
        body, complete = b"".join(message.body), message.complete
        message.body.clear()
        self._body_fed = complete
        call = self._call
        if call is None:
            if complete:
                self._next()
            return
        if body or complete:
            call.feed(body, not complete)
        if self._started or self._call is None or (self._parser.failure and not complete):
            return
        if message.expects_continue and not complete:
            message.expects_continue = False
            self._outlet.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        length = message.request.length
        if complete or length is None or length > _SMALL_BODY:
            self._started = True
            call.start()

    def _finish(self, keep_alive: bool) -> None:
        assert self._message is not None
        self._call = None
        if self._body_paused:
            self.resume_reading()
        if self._outlet.paused and self._server.budget.responses_overflow:
            self._outlet.reset()
        elif not keep_alive:
            self._close(linger=not self._message.complete or bool(self._parser.messages))
        elif self._message.complete:
            self._next()

    def _next(self) -> None:
        self._message = None
        self._idle_since = time.monotonic()
        parser = self._parser
        if parser.messages or parser.failure or parser.in_head:
            # On a later turn: a long pipeline must neither recurse nor starve other clients.
            asyncio.get_running_loop().call_soon(self._advance)

    def _give_up(self, failure: Failure) -> None:
        """Refuse what the client is sending now, and end the connection."""
        if self._outlet.closing or self._linger_until is not None:
            return
        if self._call is not None:
            self._call.fail(failure)
            return
        if self._message is None:
            self._server.on_refusal(failure)
            headers, body = failure.http_form()
            head, encoder = (failure.http_status, headers), ResponseEncoder(False, False, False)
            self._outlet.write(encoder.start(head, self._server.common_lines, body, False))
        self._close(linger=True)

    def _close(self, linger: bool) -> None:
        if self._linger_until is not None:
            return
        if not linger or self._outlet.transport.is_closing():
            self._outlet.close()
            return
        self._linger_until = time.monotonic() + _LINGER_SECONDS
        self._update_reading()
        self._outlet.write_eof()

    def _start_websocket(self, message: Message) -> None:
        message.keep_alive = False
        self._websocket = WebSocket(self, self._outlet, self._server.budget.limits, self._close)
        self._websocket.start(
            message.request,
            self._server.handler,
            self._server.common_lines,
            self._parser.upgrade_data or b"",
        )
        self._update_reading()

    def _update_reading(self) -> None:
        pause = self._linger_until is None and (self._body_paused or bool(self._parser.messages))
        if pause != self._reading_paused and not self._outlet.transport.is_closing():
            self._reading_paused = pause
            if pause:
                self._outlet.transport.pause_reading()
            else:
                self._outlet.transport.resume_reading()

    def _has_stalled(self, now: float, delivered: int) -> bool:
        limits = self._server.budget.limits
        progress = delivered or self._received
        expected = limits.min_bytes_per_second * limits.stall_timeout
        # A fall means that the other direction was being measured.
        if self._stall is None or not 0 <= progress - self._stall[1] < expected:
            self._stall = (now, progress)
        return now - self._stall[0] >= limits.stall_timeout
