"""One HTTP request or WebSocket through Serve's proxy.

What arrives is passed on at once, in both directions. Each request has a connection of its own.
A handler can fail long after its response, as in a background task, and the proxy then closes the
connection that carried it. A later request on that connection would be lost.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple, cast
from urllib.parse import quote, unquote

import httptools
from websockets.frames import CloseCode
from websockets.protocol import Side
from websockets.utils import generate_key

from gateway.base import addresses
from gateway.base.errors import HANDLER_FAILED, REPLICA_LOST, Failure, Reason
from gateway.base.request import Header, Request
from gateway.base.stream import BadResponse, Downstream
from gateway.transport import sockets
from gateway.transport.http1.response import header_line
from gateway.transport.memory import BufferAccount
from gateway.transport.websocket import Framer
from gateway.wire import messages
from gateway.wire.frames import PIECE

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = 3.0
_CLOSE_SECONDS = 10.0
_MOST_LINGERING = 128
_SMALL_BODY = 16 * 1024  # which the proxy reads together with the head

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_HANDSHAKE = {b"sec-websocket-" + name for name in (b"accept", b"extensions", b"key", b"version")}
_OURS = {b"content-length", b"expect", b"x-forwarded-for", b"x-forwarded-proto"}
_NOT_FORWARDED = _HOP_BY_HOP | _HANDSHAKE | _OURS
_NOT_RETURNED = _HOP_BY_HOP | _HANDSHAKE | {b"date", b"server", b"x-request-id"}
# The proxy would cut a target at "#", and might then match another application.
_AS_IS = bytes(range(33, 127)).replace(b"#", b"")

_OUT_OF_REACH = Failure(
    Reason.UNAVAILABLE, "This application needs Serve's proxy, which is out of reach.", 1
)
_BAD_HEADER = Failure(Reason.BAD_REQUEST, "A header has characters that HTTP forbids.")


class Origin(NamedTuple):
    host: str
    port: int
    tls: bool


class ProxyConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.relay: HttpRelay | None = None
        self.is_full = False
        self.on_lost: Callable[[ProxyConnection], None] | None = None

    def close(self) -> None:
        """An orderly end, and then a reset.

        After a reset alone, uvicorn keeps the last request until its keep-alive timer fires. After
        an orderly end alone, the kernel keeps our port for a minute.
        """
        if self.transport.is_closing():
            return
        descriptor = self.transport.get_extra_info("socket").fileno()
        sockets.reset_on_close(descriptor)
        if self.transport.can_write_eof():  # Under TLS, `close` sends the orderly end.
            with contextlib.suppress(OSError), sockets.borrow(descriptor) as sock:
                sock.shutdown(socket.SHUT_WR)
        self.transport.close()

    def reset(self) -> None:
        """End at once. A plain close would queue behind unread bytes, and the handler run on."""
        if not self.transport.is_closing():
            sockets.reset_on_close(self.transport.get_extra_info("socket").fileno())
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.relay is None:
            self.reset()
        else:
            self.relay.on_data(data)

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        if self.relay is not None:
            self.relay.regulate_client()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.on_lost is not None:
            self.on_lost(self)
        if self.relay is not None:
            self.relay.on_close()


class Lingering:
    """Connections whose response is whole, kept for a while unless the proxy closes them first.

    A response of declared length can be whole before its handler says so. The proxy would take a
    close at that moment for a client that left, and cancel the handler.
    """

    def __init__(self) -> None:
        self._expiries: dict[ProxyConnection, asyncio.TimerHandle] = {}

    def add(self, connection: ProxyConnection) -> None:
        if len(self._expiries) >= _MOST_LINGERING:
            self._close(next(iter(self._expiries)))
        loop, connection.on_lost = asyncio.get_running_loop(), self._close
        self._expiries[connection] = loop.call_later(_CLOSE_SECONDS, self._close, connection)

    def close(self) -> None:
        for connection in list(self._expiries):
            self._close(connection)

    def _close(self, connection: ProxyConnection) -> None:
        self._expiries.pop(connection).cancel()
        connection.on_lost = None
        connection.close()


@cache
def _unverified() -> ssl.SSLContext:
    """The proxy's certificate names the service, never the node that we dial."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


def request_head(request: Request, host: str, own_headers: Sequence[Header]) -> bytes:
    headers = [header for header in request.headers if header[0] not in _NOT_FORWARDED]
    if request.header(b"host") is None:
        headers.append((b"host", host.encode()))
    if request.client is not None:
        headers.append((b"x-forwarded-for", request.client[0].encode()))
    headers += [(b"x-forwarded-proto", request.scheme.replace("ws", "http").encode()), *own_headers]
    first = f"{request.method} {_target(request)} HTTP/1.1\r\n".encode()
    return b"".join([first, *(header_line(*header) for header in headers), b"\r\n"])


def _target(request: Request) -> str:
    # The prefix goes in its plain spelling, so the proxy picks the application that we did.
    depth = request.prefix.count("/") + 1
    segments = quote(request.raw_path, _AS_IS).split("/")
    if unquote("/".join(segments[:depth])) == request.prefix:
        path = "/".join([quote(request.prefix), *segments[depth:]])
    else:
        path = quote(request.path)
    return f"{path}?{quote(request.query, _AS_IS)}" if request.query else path


class ResponseParser:
    """For one response. Raises `httptools.HttpParserError`."""

    def __init__(self, is_head_request: bool) -> None:
        self.status = 0  # until the head is whole
        self.complete = False
        self.ends_by_closing = True
        self._is_head_request = is_head_request
        self._headers: list[Header] = []
        self._body: list[bytes] = []
        self._parser = httptools.HttpResponseParser(self)

    @property
    def headers(self) -> list[Header]:
        return [header for header in self._headers if header[0].lower() not in _NOT_RETURNED]

    def feed(self, data: bytes) -> bytes:
        """Returns the body in `data`, or what follows a 101."""
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return data[upgrade.args[0] :]
        body, self._body = b"".join(self._body), []
        return body

    def close(self) -> None:
        """Breaks the cycle with httptools."""
        del self._parser

    # Called by httptools

    def on_header(self, name: bytes, value: bytes) -> None:
        if not self.status:
            self._headers.append((name, value))
            if name.lower() in (b"content-length", b"transfer-encoding"):
                self.ends_by_closing = False

    def on_headers_complete(self) -> None:
        status = self._parser.get_status_code()
        if self.status:
            return
        if status < 200 and status != 101:
            self._headers.clear()
            return
        self.status = status
        self.complete = self._is_head_request

    def on_body(self, data: bytes) -> None:
        if not self.complete:
            self._body.append(data)

    def on_message_complete(self) -> None:
        self.complete = self.status >= 200


class HttpRelay:
    """The `Upstream` of one HTTP request."""

    def __init__(
        self,
        request: Request,
        downstream: Downstream,
        buffers: BufferAccount,
        lingering: Lingering,
        origin: Origin,
    ) -> None:
        self._request, self._buffers = request, buffers
        self._downstream: Downstream | None = downstream  # None once the request has ended
        self._lingering, self._origin = lingering, origin
        self._connection: ProxyConnection | None = None
        self._dialling: asyncio.Task[None] | None = None
        self._response = ResponseParser(request.method == "HEAD")
        self._early_body = bytearray()  # until there is a connection
        self._body_left: int | None = None  # None for a chunked body
        self._body_complete = self._head_passed = False
        self._client_paused = self._proxy_paused = False

    # From the downstream

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        if self._downstream is None:
            return
        self._body_complete = end_stream
        if self._connection is None:
            self._early_body += data
        else:
            self._send_body(data, end_stream)
        self.regulate_client()

    def start(self) -> None:
        if self._downstream is not None:
            self._dialling = asyncio.create_task(self._dial())

    def resume_writing(self) -> None:
        if self._proxy_paused and self._connection is not None:
            self._proxy_paused = False
            if not self._connection.transport.is_closing():
                self._connection.transport.resume_reading()

    def hang_up(self) -> None:
        """The request just runs on."""

    def cancel(self) -> None:
        self._finish()

    def shed(self, failure: Failure) -> None:
        self._fail(failure)

    # From the connection

    def on_data(self, data: bytes) -> None:
        try:
            self._receive(data)
        except Exception as error:
            self._break(repr(error))
        downstream, connection = self._downstream, self._connection
        if downstream is not None and connection is not None and not downstream.is_writable():
            self._proxy_paused = True
            connection.transport.pause_reading()

    def on_close(self) -> None:
        if self._head_passed and self._response.ends_by_closing:
            self._pass_response(b"", True)
        else:
            self._break("it closed the connection")

    # The request

    async def _dial(self) -> None:
        host, port, tls = self._origin
        opening = asyncio.get_running_loop().create_connection(
            ProxyConnection, host, port, ssl=_unverified() if tls else None
        )
        try:
            _, connection = await asyncio.wait_for(opening, _CONNECT_SECONDS)
        except (OSError, asyncio.TimeoutError):
            self._dialling = None
            self._fail(_OUT_OF_REACH)
            return
        self._dialling = None
        if self._downstream is None:
            connection.transport.abort()
        elif connection.transport.is_closing():
            self._fail(_OUT_OF_REACH)
        else:
            self._begin(connection)

    def _begin(self, connection: ProxyConnection) -> None:
        self._connection, connection.relay = connection, self
        host = addresses.join(self._origin.host, self._origin.port)
        try:
            self._write(request_head(self._request, host, self._own_headers()))
        except BadResponse:
            self._fail(_BAD_HEADER)
            return
        body, self._early_body = bytes(self._early_body), bytearray()
        self._send_body(body, self._body_complete)
        self.regulate_client()

    def _own_headers(self) -> list[Header]:
        # It is best if the proxy closes, since it knows when the handler is done. But its close
        # cuts a response short if some of the request is unread, or if TLS takes 30 s to drain.
        if self._body_complete and len(self._early_body) <= _SMALL_BODY and not self._origin.tls:
            return [*self._framing(), (b"connection", b"close")]
        return self._framing()

    def _framing(self) -> list[Header]:
        declared = self._request.header(b"content-length") or b""
        if self._body_complete:
            self._body_left = len(self._early_body)
            if not self._body_left and not declared:
                return []
        elif declared.isdigit():
            self._body_left = int(declared)
        else:
            return [(b"transfer-encoding", b"chunked")]
        return [(b"content-length", b"%d" % self._body_left)]

    def _send_body(self, data: bytes, end_stream: bool) -> None:
        if self._body_left is None:
            chunk = b"%x\r\n%s\r\n" % (len(data), data) if data else b""
            self._write(chunk + b"0\r\n\r\n" if end_stream else chunk)
            return
        self._body_left -= len(data)
        if self._body_left < 0 or (self._body_left and end_stream):
            # The proxy would read the excess as a request of its own.
            logger.error("A filter changed a body's size, and not its Content-Length.")
            self._fail(HANDLER_FAILED)
        else:
            self._write(data)

    def _write(self, data: bytes) -> None:
        if data and self._connection and not self._connection.transport.is_closing():
            self._connection.transport.write(data)

    def _unsent(self) -> int:
        if self._connection is None:
            return len(self._early_body)
        return self._connection.transport.get_write_buffer_size()

    def regulate_client(self) -> None:
        """Pause the client while the proxy is behind, and count what the proxy has yet to take."""
        downstream, connection = self._downstream, self._connection
        if downstream is None:
            return
        is_full = connection.is_full if connection else len(self._early_body) > PIECE
        if (pause := is_full and not self._body_complete) != self._client_paused:
            self._client_paused = pause
            (downstream.pause_reading if pause else downstream.resume_reading)()
        if self._downstream is not None:
            self._buffers.hold_request(self, self._unsent())

    # The response

    def _receive(self, data: bytes) -> None:
        body = self._response.feed(data)
        if self._response.status:
            self._pass_response(body, self._response.complete)

    def _pass_response(self, data: bytes, end_stream: bool) -> None:
        response = self._response
        all_sent = self._body_complete and not self._unsent()
        downstream = self._finish(completed=all_sent) if end_stream else self._downstream
        if downstream is None:
            return
        try:
            if not self._head_passed:
                self._head_passed = True
                downstream.on_response_head(response.status, response.headers, data, end_stream)
            elif data or end_stream:
                downstream.on_response_body(data, end_stream)
        except Exception:
            logger.exception("Could not relay a response of %s.", self._request.info.app)
            self._finish()
            downstream.on_failure(HANDLER_FAILED)

    # The end

    def _break(self, why: str) -> None:
        logger.warning("Serve's proxy failed on a request to %s: %s.", self._request.info.app, why)
        self._fail(REPLICA_LOST)

    def _fail(self, failure: Failure) -> None:
        if downstream := self._finish():
            downstream.on_failure(failure)

    def _finish(self, completed: bool = False) -> Downstream | None:
        """Let go of everything. Returns the downstream, the first time."""
        downstream, self._downstream = self._downstream, None
        if downstream is None:
            return None
        self._early_body = bytearray()
        self._response.close()
        self._buffers.hold_request(self, 0)
        if self._dialling is not None:
            self._dialling.cancel()
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.relay = None
            self._release(connection, completed)
        return downstream

    def _release(self, connection: ProxyConnection, completed: bool) -> None:
        if completed and not connection.transport.is_closing():
            self._lingering.add(connection)
        else:
            connection.reset()


class WebSocketRelay(HttpRelay):
    """Any answer but a 101 is relayed as an ordinary HTTP response."""

    _framer: Framer | None = None  # once the proxy has accepted
    _decoder: messages.MessageDecoder
    _closing: asyncio.TimerHandle | None = None

    def hang_up(self) -> None:
        """The client's close is in the body, and the proxy has a while to answer it."""
        self._closing = asyncio.get_running_loop().call_later(_CLOSE_SECONDS, self.on_close)

    def on_close(self) -> None:
        if self._framer is None:
            super().on_close()
        else:
            self._pass_response(messages.encode_close(CloseCode.INTERNAL_ERROR), True)

    def _own_headers(self) -> list[Header]:
        return [
            (b"connection", b"Upgrade"),
            (b"upgrade", b"websocket"),
            (b"sec-websocket-version", b"13"),
            (b"sec-websocket-key", generate_key().encode()),
        ]

    def _send_body(self, data: bytes, end_stream: bool) -> None:
        if self._framer is None:
            self._early_body += data
            return
        for kind, payload in self._decoder.feed(data):
            if kind == messages.CLOSE:
                self._end_as_the_client_did(self._framer, *messages.decode_close(payload))
            else:
                self._framer.send(kind, payload)
        self._write(self._framer.output())

    def _end_as_the_client_did(self, framer: Framer, code: int, reason: str) -> None:
        if code == CloseCode.NO_STATUS_RCVD:
            framer.send_empty_close()
        elif code != CloseCode.ABNORMAL_CLOSURE:
            framer.send_close(code, reason)
        elif self._connection is not None:
            self._write(framer.output())
            self._connection.transport.close()

    def _receive(self, data: bytes) -> None:
        framer = self._framer
        if framer is None:
            data = self._response.feed(data)
            if self._response.status != 101:
                if self._response.status:
                    self._pass_response(data, self._response.complete)
                return
            framer = self._framer = Framer(Side.CLIENT, self._buffers.max_websocket_reply)
            self._decoder = messages.MessageDecoder()
            early, self._early_body = bytes(self._early_body), bytearray()
            self._send_body(early, self._body_complete)
        whole = framer.receive(data)
        self._write(framer.output())
        self._buffers.hold_response(self, framer.size)
        if framer.ending is not None:
            code, reason = framer.ending
            if code == CloseCode.NO_STATUS_RCVD:  # This means no code, and cannot be sent.
                code = CloseCode.NORMAL_CLOSURE
            whole += messages.encode_close(code, reason)
        self._pass_response(whole, framer.ending is not None)

    def _release(self, connection: ProxyConnection, completed: bool) -> None:
        if self._closing is not None:
            self._closing.cancel()
        if framer := self._framer:
            framer.discard()
            self._buffers.hold_response(self, 0)
        if framer and framer.peer_has_closed and not connection.is_full:
            connection.transport.close()  # after our own close frame
        else:
            connection.reset()
