"""Relays one request of an ASGI server."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any
from urllib.parse import quote

from gateway.base.request import HTTP, WEBSOCKET, Request
from gateway.base.stream import ClientStream, Handler, Headers
from gateway.telemetry.outcomes import close_label
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.http1.response import header_line
from gateway.transport.downstream.response_queue import ResponseQueue
from gateway.wire import messages

Scope = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Mapping[str, Any]]]
Send = Callable[[MutableMapping[str, Any]], Awaitable[None]]

_SERVERS_OWN = (b"connection", b"keep-alive", b"transfer-encoding")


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
    )
    length = request.header(b"content-length") or b""
    request.length = int(length) if length.isdigit() and len(length) < 20 else None
    return request


class AsgiDownstream(ResponseQueue):
    def __init__(self, buffers: BufferAccount, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(buffers)
        self._request = _make_request(scope)
        self._can_deny = "websocket.http.response" in (scope.get("extensions") or {})
        self._receive = receive
        self._send = send

    def on_response_head(
        self, status: int, headers: Headers, data: bytes, end_stream: bool
    ) -> None:
        for name, value in headers:
            header_line(name, value)  # Not every server checks.
        kept = [
            (name.lower(), value) for name, value in headers if name.lower() not in _SERVERS_OWN
        ]
        super().on_response_head(status, kept, data, end_stream)

    async def run(self, handler: Handler) -> None:
        is_http = self._request.protocol == HTTP
        stream = self.stream = handler(self._request, self)
        reading = asyncio.create_task(
            self._read_body(stream) if is_http else self._read_messages(stream)
        )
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
        finally:
            reading.cancel()
            self.close()

    async def _read_body(self, stream: ClientStream) -> None:
        started = False
        while not self.ended:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._client_left(stream)
                return
            stream.on_request_body(message.get("body", b""), not message.get("more_body"))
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
            await self._send(
                {"type": f"{kind}.response.body", "body": data or b"", "more_body": more}
            )

    async def _write_messages(self) -> None:
        headers = dict(self.headers)
        subprotocol = headers.pop(b"sec-websocket-protocol", b"").decode() or None
        others = [header for header in self.headers if header[0] in headers]
        await self._send(
            {"type": "websocket.accept", "subprotocol": subprotocol, "headers": others}
        )
        decoder = messages.MessageDecoder()
        while (data := await self.take()) is not None:
            for kind, payload in decoder.feed(data):
                if kind == messages.TEXT:
                    await self._send({"type": "websocket.send", "text": payload.decode()})
                elif kind == messages.BINARY:
                    await self._send({"type": "websocket.send", "bytes": payload})
                else:
                    code, reason = messages.decode_close(payload)
                    await self._send({"type": "websocket.close", "code": code, "reason": reason})
        if self.failure is not None:
            await self._send({"type": "websocket.close", "code": 1011})
