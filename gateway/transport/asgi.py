"""Relays one request of an ASGI server."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any
from urllib.parse import quote

from gateway.base.errors import Failure, Reason
from gateway.base.request import HTTP, WEBSOCKET, Request
from gateway.base.stream import ClientStream, Handler, Headers
from gateway.telemetry.recorder import close_label
from gateway.transport.http1.response import header_line, is_event_stream, unbuffered
from gateway.transport.memory import BufferAccount
from gateway.transport.response_queue import ResponseQueue
from gateway.transport.sockets import SLOW_READER, SLOW_SENDER, StallClock
from gateway.transport.websocket import sendable_close
from gateway.wire import messages

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_SERVERS_OWN = (b"connection", b"keep-alive", b"transfer-encoding")
# A send that returns is the only sign of a client's progress, so each is small.
_SEND_SIZE = 64 * 1024
_TICK_SECONDS = 1.0


class BrokenResponse(Exception):
    """Raised to the server, which is ASGI's only way to say that a response is incomplete."""


def _make_request(scope: Scope) -> Request:
    is_http = scope["type"] == "http"
    path = scope.get("raw_path") or quote(scope["path"]).encode()
    client, server = scope.get("client"), scope.get("server")
    request = Request(
        HTTP if is_http else WEBSOCKET,
        scope.get("method", "GET"),
        quote(path.partition(b"?")[0], safe=bytes(range(33, 127))).encode(),
        scope.get("query_string", b""),
        [(bytes(name).lower(), bytes(value)) for name, value in scope["headers"]],
        scope.get("http_version", "1.1"),
        scope.get("scheme", "http" if is_http else "ws"),
        (client[0], int(client[1] or 0)) if client else None,
        (server[0], int(server[1] or 0)) if server else None,
        via_asgi=True,
    )
    length = request.header(b"content-length") or b""
    request.length = int(length) if length.isdigit() and len(length) < 20 else None
    return request


class AsgiDownstream(ResponseQueue):
    def __init__(self, buffers: BufferAccount, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(buffers, asyncio.get_running_loop())
        self._request = _make_request(scope)
        self._can_deny = "websocket.http.response" in (scope.get("extensions") or {})
        self._receive = receive
        self._server_send = send
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._received = self._sent = 0
        self._awaits_body = self._awaits_send = self._cut_off = False
        self._upload_clock, self._download_clock = StallClock(), StallClock()

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        for name, value in headers:
            header_line(name, value)  # Raises for a bad header, which not every server would.
        kept = [
            (name.lower(), value) for name, value in headers if name.lower() not in _SERVERS_OWN
        ]
        if any(is_event_stream(*header) for header in kept):
            kept += unbuffered(kept)
        super().on_response_head(status, kept, data, end_stream)

    def shed(self, failure: Failure) -> None:
        super().shed(failure)
        if self._awaits_send and self._task is not None and not self._cut_off:
            self._cut_off = True
            self._task.cancel()

    async def run(self, handler: Handler) -> None:
        is_http = self._request.protocol == HTTP
        stream = self.stream = handler(self._request, self)
        reading = asyncio.create_task(
            self._read_body(stream) if is_http else self._read_messages(stream)
        )
        self._task = asyncio.current_task()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._check)
        try:
            while not self.status and not self.ended:
                await self.arrival()
            if not self.status:
                return
            if self.status == 101:
                await self._write_messages()
            elif is_http or self._can_deny:
                await self._write_body("http" if is_http else "websocket.http")
            else:
                await self._send({"type": "websocket.close"})
        except asyncio.CancelledError:
            if self._cut_off and self.failure is not None:
                raise BrokenResponse(self.failure.message) from None
            raise
        finally:
            self._timer.cancel()
            reading.cancel()
            self.close()

    def _check(self) -> None:
        """End a stalled request, which holds a replica's slot. Not every ASGI server would."""
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._check)
        now, limits = time.monotonic(), self._buffers.limits
        if not self._awaits_send:
            self._download_clock.stop()
        elif self._download_clock.has_stalled(now, self._sent, limits):
            self.shed(SLOW_READER)
        if not self._awaits_body or self.stream is None:
            self._upload_clock.stop()
        elif self._upload_clock.has_stalled(now, self._received, limits):
            self.stream.fail(SLOW_SENDER)

    async def _send(self, message: MutableMapping[str, Any], size: int = 0) -> None:
        self._awaits_send = True
        await self._server_send(message)
        self._awaits_send = False
        self._sent += size

    async def _read_body(self, stream: ClientStream) -> None:
        started, more = False, True
        while not self.ended:
            self._awaits_body = more
            message = await self._receive()
            self._awaits_body = False
            if message["type"] == "http.disconnect":
                self._client_left(stream)
                return
            body, more = message.get("body", b""), bool(message.get("more_body"))
            self._received += len(body)
            stream.on_request_body(body, not more)
            del message, body  # Otherwise they would stay in memory, uncounted, while we wait.
            if not started:
                started = True
                stream.start()
            await self.wait_until_reading()

    async def _read_messages(self, stream: ClientStream) -> None:
        while True:
            message = await self._receive()
            if message["type"] == "websocket.connect":
                stream.start()
            elif message["type"] == "websocket.disconnect":
                code = message.get("code") or 1005
                if self.status and not self.ended:
                    stream.report_status(close_label(code))
                    stream.on_request_body(
                        messages.encode_close(code, message.get("reason") or ""), True
                    )
                self._client_left(stream)
                return
            elif message.get("text") is not None:
                stream.on_request_body(
                    messages.encode(messages.TEXT, message["text"].encode()), False
                )
            else:
                stream.on_request_body(messages.encode(messages.BINARY, message["bytes"]), False)
            del message
            await self.wait_until_reading()

    def _client_left(self, stream: ClientStream) -> None:
        if not self.ended:
            stream.on_client_gone()
            self.close()
            self.on_response_body(b"", True)

    async def _write_body(self, kind: str) -> None:
        await self._send(
            {"type": f"{kind}.response.start", "status": self.status, "headers": self.headers}
        )
        more = True
        while more:
            data = await self.take()
            if data is None and self.failure is not None:
                raise BrokenResponse(self.failure.message)
            if self.stream is None:
                return
            more = not self.is_drained or self.failure is not None
            data = data or b""
            for start in range(0, len(data) or 1, _SEND_SIZE):
                piece = data[start : start + _SEND_SIZE]
                follows = more or start + _SEND_SIZE < len(data)
                message = {"type": f"{kind}.response.body", "body": piece, "more_body": follows}
                await self._send(message, len(piece))

    async def _write_messages(self) -> None:
        headers = dict(self.headers)
        subprotocol = headers.pop(b"sec-websocket-protocol", b"").decode() or None
        others = [header for header in self.headers if header[0] in headers]
        await self._send(
            {"type": "websocket.accept", "subprotocol": subprotocol, "headers": others}
        )
        decoder = messages.MessageDecoder()
        while (data := await self.take()) is not None:
            self.hold_partial(decoder.size + len(data))
            await self._write_whole(decoder.feed(data))
            if decoder.size > self._buffers.max_websocket_reply + messages.START_SIZE:
                await self._send({"type": "websocket.close", "code": 1009})
                return
            self.hold_partial(decoder.size)
        if self.failure is not None:
            code = 1013 if self.failure.reason is Reason.OVERLOADED else 1011
            await self._send({"type": "websocket.close", "code": code})

    async def _write_whole(self, whole: list[tuple[int, bytes]]) -> None:
        for kind, payload in whole:
            if kind == messages.TEXT:
                await self._send({"type": "websocket.send", "text": payload.decode()}, len(payload))
            elif kind == messages.BINARY:
                await self._send({"type": "websocket.send", "bytes": payload}, len(payload))
            else:
                code, reason = sendable_close(*messages.decode_close(payload))
                await self._send({"type": "websocket.close", "code": code, "reason": reason})
