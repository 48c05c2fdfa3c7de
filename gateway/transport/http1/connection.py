"""One client's connection. It serves requests one at a time, in order."""

import asyncio
import time
from typing import cast

from gateway.base.errors import Failure, Reason
from gateway.base.request import WEBSOCKET, Address
from gateway.base.stream import BadResponse, ClientStream, Headers
from gateway.transport.http1.buffers import BULK_SLICE, MOMENT, SLICE, Backlog, Shared, WriteBuffer
from gateway.transport.http1.parser import ParsedRequest, RequestParser
from gateway.transport.http1.response import ResponseEncoder, refusal
from gateway.transport.http1.websocket import WebSocket
from gateway.transport.sockets import SLOW_SENDER, Peer, StallClock, peer_state

# A body this small is awaited before the request takes a slot, and travels in the first frame.
_SMALL_BODY = 64 * 1024
# Closing with input unread resets the connection, and the client might lose our answer.
_LINGER_SECONDS = 5.0
# An ordinary head is part of a connection's fixed cost, and skips the account.
_UNCOUNTED = 4 * 1024

_SLOW_HEAD = Failure(Reason.SLOW_CLIENT, "The request's headers did not arrive in time.")


class HttpConnection(asyncio.Protocol):
    """An asyncio protocol towards the engine, and the `Downstream` of the current request."""

    def __init__(
        self, server: Shared, descriptor: int, scheme: str, client: Address, local: Address
    ) -> None:
        self._server = server
        self._descriptor = descriptor
        self._parser = RequestParser(server.buffers.limits, scheme, client, local)
        self._backlog = Backlog()
        self._writer: WriteBuffer
        self._connected = False
        self._parsed: ParsedRequest | None = None  # being served, or having its body skipped
        self._stream: ClientStream | None = None
        self._encoder = ResponseEncoder()
        self._responded = False  # the head of the current request's response has left
        self._websocket: WebSocket | None = None
        self._started = self._body_fed = False
        self._body_paused = self._reading_paused = self._input_ended = False
        self._served_any = False
        self._idle_since = time.monotonic()
        self._head_since: float | None = None
        self._linger_until: float | None = None
        self._received = self._counted = 0
        self._sending, self._reading = StallClock(), StallClock()  # as the client sees them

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
        if self._backlog.size or SLICE < len(data) > self._parser.body_left:
            self._backlog.append(data)
            self._parse_backlog()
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
            self._idle_since = time.monotonic()
            self._advance()

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.forget(self)
        if not self._connected:
            return
        self._connected = False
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
        self._body_paused = not self._input_ended
        self._update_reading()

    def resume_reading(self) -> None:
        self._body_paused = False
        self._update_reading()
        if self._stream is not None and not self._responded:
            self._invite_body()

    # From the WebSocket

    def parse_later(self, data: bytes) -> None:
        self._backlog.prepend(data)
        self._update_reading()

    def close(self, linger: bool) -> None:
        if self._linger_until is not None:
            return
        self._drop_input()
        self._parsed = None
        if not linger or self._writer.transport.is_closing():
            self._writer.close()
            return
        self._linger_until = time.monotonic() + _LINGER_SECONDS
        self._update_reading()
        self._writer.write_eof()

    # From the server

    def check(self, now: float) -> None:
        """Enforce the time limits. Called every second, so that requests need no timers."""
        if not self._connected:
            return
        writer, limits = self._writer, self._server.buffers.limits
        if self._linger_until is not None and now > self._linger_until and not writer.closing:
            writer.close()
        if not writer.closing and (self._reading_paused or writer.transport.is_closing()):
            self._look_for_client()
        writer.recount()
        if writer.paused or writer.closing:
            if self._reading.has_stalled(now, writer.delivered(), limits):
                writer.reset()
            return
        self._reading.stop()
        if self._linger_until is not None:
            return
        if self._websocket is not None:
            self._websocket.check(now, is_read=not self._reading_paused)
        elif self._parsed is not None:
            if self._parsed.complete or self._reading_paused:
                self._sending.stop()
            elif self._sending.has_stalled(now, self._received, limits):
                self._give_up(SLOW_SENDER)
        elif self._head_since is not None:
            if now - self._head_since > limits.header_timeout:
                self._give_up(_SLOW_HEAD)
        else:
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

    def _look_for_client(self) -> None:
        """An engine reports no end while it does not read, nor while it has more to write."""
        writer, parsed = self._writer, self._parsed
        peer = Peer.CLOSED if writer.transport.is_closing() else peer_state(self._descriptor)
        if peer is Peer.PRESENT:
            return
        websocket = self._websocket
        waits = not websocket.accepted if websocket else self._stream and parsed and parsed.complete
        if peer is Peer.GONE:
            writer.reset()
        elif waits or writer.transport.is_closing():
            writer.close()
            self._client_left()
        elif websocket is None:
            # The rest of the body is in the kernel, and the engine finds the end behind it.
            self._input_ended = True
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
        """How much to parse next. Nothing, while what was parsed before is waiting."""
        parser = self._parser
        if self._body_paused or self._writer.closing:
            return 0
        if self._websocket is not None:
            return self._websocket.next_slice
        if len(parser.requests) > (self._parsed is None and not self._writer.paused):
            return 0
        return parser.body_left or (BULK_SLICE if parser.in_body else SLICE)

    def _parse_backlog(self) -> None:
        deadline = time.monotonic() + MOMENT
        while self._backlog.size and (size := self._next_slice()):
            if self._websocket is not None:
                self._websocket.data_received(self._backlog.take(size))
            else:
                self._parser.feed(self._backlog.take(size))
            if time.monotonic() > deadline:
                break
        self._advance()
        self._update_reading()
        self._count_input()

    def _count_input(self) -> None:
        size = self._backlog.size + self._parser.size
        if size <= _UNCOUNTED:
            size = 0
        if size != self._counted:
            self._counted = size
            self._server.buffers.hold_request(self, size)

    def _drop_input(self) -> None:
        self._backlog.clear()
        self._parser.close()
        if self._counted:
            self._count_input()

    def _advance(self) -> None:
        """Act on what the parser has: start the next request, pass on body, or refuse."""
        parser, parsed = self._parser, self._parsed
        if self._writer.closing or self._linger_until is not None or self._websocket is not None:
            return
        # A client that does not read its answers gets no more of them.
        if parsed is None and parser.requests and not self._writer.paused:
            parsed = self._parsed = parser.requests.popleft()
            self._head_since = None
            if not parsed.complete:
                self._sending.stop()
            self._started = self._body_fed = self._responded = False
            self._served_any = True
            if parsed.request.protocol == WEBSOCKET:
                self._start_websocket(parsed)
                return
            stream = self._server.handler(parsed.request, self)
            # The handler may have answered already.
            if not self._responded:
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
        if self._counted or parser.unaccounted or parser.heads_cost > _UNCOUNTED:
            self._count_input()

    def _pass_body(self, parsed: ParsedRequest) -> None:
        body = b""
        if parsed.body:
            body = b"".join(parsed.body)
            parsed.body.clear()
        self._body_fed = complete = parsed.complete
        stream = self._stream
        if stream is None:
            if complete:
                self._next()
            return
        if body or complete:
            stream.on_request_body(body, complete)
        if self._started or self._stream is None or (self._parser.failure and not complete):
            return
        if parsed.expects_continue:
            self._invite_body()
        if complete or (length := parsed.request.length) is None or length > _SMALL_BODY:
            self._started = True
            stream.start()

    def _invite_body(self) -> None:
        """Not while a filter is deciding, so that a refusal comes before the body is sent."""
        parsed = self._parsed
        if parsed and parsed.expects_continue and not (parsed.complete or self._body_paused):
            parsed.expects_continue = False
            self._writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def _finish(self, keep_alive: bool) -> None:
        self._stream = None
        if self._parsed is None or self._writer.closing:
            return
        if self._body_paused:
            self.resume_reading()
        if not keep_alive:
            unread = self._parser.requests or self._backlog.size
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
        self._idle_since = time.monotonic()
        if parser.requests or parser.failure or parser.in_head or self._counted:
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
        behind = self._backlog.size
        if behind and self._next_slice():
            self._server.turns.join(self._parse_backlog)
        waiting = self._body_paused or behind or self._parser.requests
        pause = self._linger_until is None and bool(waiting)
        if pause != self._reading_paused and not self._writer.transport.is_closing():
            self._reading_paused = pause
            if pause:
                self._writer.transport.pause_reading()
            else:
                self._writer.transport.resume_reading()
