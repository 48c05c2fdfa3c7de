"""Relays one request of an ASGI server."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, MutableMapping
from typing import Any
from urllib.parse import quote

from gateway.base.request import HTTP, WEBSOCKET, Call, Handler, Request, ResponseHead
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


class AsgiCall(ResponseQueue):
    def __init__(self, budget: BufferAccount, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(budget)
        self._request = _make_request(scope)
        self._can_deny = "websocket.http.response" in (scope.get("extensions") or {})
        self._receive = receive
        self._send = send

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        if head is not None:
            for name, value in head[1]:
                header_line(name, value)  # Not every server checks.
            head = (head[0], [(n.lower(), v) for n, v in head[1] if n.lower() not in _SERVERS_OWN])
        super().reply(head, data, more)

    async def run(self, handler: Handler) -> None:
        is_http = self._request.protocol == HTTP
        call = self.call = handler(self._request, self)
        reading = asyncio.create_task(
            self._read_body(call) if is_http else self._read_messages(call)
        )
        try:
            while self.head is None and not self.ended:
                await self.arrival()
            if self.head is None:
                return
            if self.head[0] == 101:
                await self._write_messages(self.head)
            elif is_http or self._can_deny:
                await self._write_body(self.head, "http" if is_http else "websocket.http")
            else:
                await self._send({"type": "websocket.close"})
        finally:
            reading.cancel()
            self.close()

    async def _read_body(self, call: Call) -> None:
        started = False
        while not self.ended:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                self._client_left(call)
                return
            call.feed(message.get("body", b""), message.get("more_body", False))
            if not started:
                started = True
                call.start()
            await self.body_is_welcome()

    async def _read_messages(self, call: Call) -> None:
        while True:
            message = await self._receive()
            if message["type"] == "websocket.connect":
                call.start()
            elif message["type"] == "websocket.disconnect":
                code = message.get("code") or 1005
                if self.head is not None and not self.ended:
                    self._request.outcome = str(int(code)) if code < 3000 else "other"
                    call.feed(messages.encode_close(code, message.get("reason") or ""), False)
                self._client_left(call)
                return
            elif message.get("text") is not None:
                call.feed(messages.encode(messages.TEXT, message["text"].encode()), True)
            else:
                call.feed(messages.encode(messages.BINARY, message["bytes"]), True)
            await self.body_is_welcome()

    def _client_left(self, call: Call) -> None:
        if not self.ended:
            call.cancel()
            self.close()
            super().reply(None, b"", False)

    async def _write_body(self, head: ResponseHead, kind: str) -> None:
        await self._send({"type": f"{kind}.response.start", "status": head[0], "headers": head[1]})
        more = True
        while more:
            data = await self.take()
            if data is None and self.failure is not None:
                raise BrokenResponse(self.failure.message)
            if self.call is None:
                return
            more = not self.is_spent or self.failure is not None
            await self._send(
                {"type": f"{kind}.response.body", "body": data or b"", "more_body": more}
            )

    async def _write_messages(self, head: ResponseHead) -> None:
        headers = dict(head[1])
        subprotocol = headers.pop(b"sec-websocket-protocol", b"").decode() or None
        others = [header for header in head[1] if header[0] in headers]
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
