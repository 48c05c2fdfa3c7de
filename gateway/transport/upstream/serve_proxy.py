"""Forwards to Serve's own proxy, for applications that cannot take the link."""

import asyncio
import logging
import random
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
import grpc
import msgpack
from yarl import URL

from gateway.base import addresses
from gateway.base.errors import REPLICA_LOST, Failure, Reason
from gateway.base.request import GRPC, HTTP, Header, Request
from gateway.base.stream import Downstream, Headers, Upstream
from gateway.control.records import ClusterOptions
from gateway.wire import messages
from gateway.wire.frames import WINDOW

logger = logging.getLogger(__name__)

_HOP_BY_HOP = {b"connection", b"keep-alive", b"te", b"trailer", b"transfer-encoding", b"upgrade"}
_NOT_FORWARDED = _HOP_BY_HOP | {b"expect", b"x-forwarded-for", b"x-forwarded-proto"}
_NOT_RETURNED = _HOP_BY_HOP | {b"date", b"server", b"x-request-id"}
_HANDSHAKE = {b"sec-websocket-accept", b"sec-websocket-extensions"}
_CONNECT_SECONDS = 3.0


def _returned(headers: Sequence[Header], dropped: set[bytes]) -> list[Header]:
    return [(bytes(name), bytes(value)) for name, value in headers if name.lower() not in dropped]


class ProxyClient:
    def __init__(self) -> None:
        self._channels: dict[str, Any] = {}
        self.session = aiohttp.ClientSession(
            # The proxy's certificate names the service, never the node that we dial.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4, ssl=False),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            skip_auto_headers=("accept", "accept-encoding", "content-type", "user-agent"),
            max_line_size=2**16,
            max_field_size=2**16,
        )

    def relay(
        self,
        request: Request,
        downstream: Downstream,
        hosts: Sequence[str],
        options: ClusterOptions,
    ) -> Upstream:
        port = options.proxy.grpc_port if request.protocol == GRPC else options.proxy.http_port
        address = addresses.join(random.choice(hosts), port)
        kind = {HTTP: _HttpRelay, GRPC: _GrpcRelay}.get(request.protocol, _WebSocketRelay)
        return kind(self, request, downstream, address, options)

    def channel(self, address: str) -> Any:
        if address not in self._channels:
            unlimited = [(f"grpc.max_{way}_message_length", -1) for way in ("send", "receive")]
            options = [*unlimited, ("grpc.client_idle_timeout_ms", 60_000)]
            self._channels[address] = grpc.aio.insecure_channel(address, options)
        return self._channels[address]

    async def close(self) -> None:
        await self.session.close()
        for channel in self._channels.values():
            await channel.close()


class _Relay:
    """An `Upstream` that a coroutine drives."""

    def __init__(
        self,
        client: ProxyClient,
        request: Request,
        downstream: Downstream,
        address: str,
        options: ClusterOptions,
    ) -> None:
        self._client, self._request, self._downstream = client, request, downstream
        self._address, self._options = address, options
        self._body: deque[bytes] = deque()
        self._buffered_bytes = 0
        self._more = True
        self._fed = asyncio.Event()
        self._room = asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._finished = False

    async def relay(self) -> None:
        raise NotImplementedError

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        self._body.append(data)
        self._buffered_bytes += len(data)
        self._more = not end_stream
        self._fed.set()
        if self._buffered_bytes > WINDOW and not end_stream:
            self._downstream.pause_reading()

    def start(self) -> None:
        self._task = asyncio.create_task(self._run())

    def resume_writing(self) -> None:
        self._room.set()

    def hang_up(self) -> None:
        """Nothing to do: a WebSocket's close is in the body, and other requests just run on."""

    def cancel(self) -> None:
        if self._task is not None and not self._finished:
            self._finished = True
            self._task.cancel()

    async def _run(self) -> None:
        try:
            await self.relay()
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
            message = "This application needs Serve's proxy, which is out of reach."
            self._fail(Failure(Reason.UNAVAILABLE, message, retry_after=1))
        except Exception as error:
            logger.warning(
                "Serve's proxy failed on a request to %s: %r", self._request.info.app, error
            )
            self._fail(REPLICA_LOST)

    def _fail(self, failure: Failure) -> None:
        if not self._finished:
            self._finished = True
            self._downstream.on_failure(failure)

    async def _chunks(self) -> AsyncIterator[bytes]:
        while self._body or self._more:
            if self._body:
                data = self._body.popleft()
                self._buffered_bytes -= len(data)
                yield data
            else:
                self._fed.clear()
                if not self._finished:
                    self._downstream.resume_reading()
                await self._fed.wait()

    async def _messages(self) -> AsyncIterator[tuple[int, bytes]]:
        decoder = messages.MessageDecoder()
        async for data in self._chunks():
            for message in decoder.feed(data):
                yield message

    def _send_head(self, status: int, headers: Headers, end_stream: bool = False) -> None:
        if not self._finished:
            self._finished = end_stream
            self._downstream.on_response_head(status, headers, b"", end_stream)

    async def _send(self, data: bytes, end_stream: bool = False) -> None:
        if self._finished:
            return
        self._finished = end_stream
        self._downstream.on_response_body(data, end_stream)
        while not self._finished and not self._downstream.is_writable():
            self._room.clear()
            await self._room.wait()

    def _url(self) -> URL:
        request = self._request
        # The prefix goes in its plain spelling, so the proxy picks the application that we did.
        depth = request.prefix.count("/") + 1
        segments = request.raw_path.decode().split("/")
        if unquote("/".join(segments[:depth])) == request.prefix:
            path = "/".join([quote(request.prefix), *segments[depth:]])
        else:
            path = quote(request.path)
        query = "?" + quote(request.query, safe="%!$&'()*+,/:;=?@[]") if request.query else ""
        scheme = "https" if self._options.tls_files else "http"
        return URL(f"{scheme}://{self._address}{path}{query}", encoded=True)

    def _headers(self) -> list[tuple[str, str]]:
        request = self._request
        headers = [
            (name.decode(), value.decode(errors="replace"))
            for name, value in request.headers
            if name not in _NOT_FORWARDED and not name.startswith(b"sec-websocket-")
        ]
        if request.client is not None:
            headers.append(("x-forwarded-for", request.client[0]))
        return [*headers, ("x-forwarded-proto", request.scheme.replace("ws", "http"))]


class _HttpRelay(_Relay):
    async def relay(self) -> None:
        body = self._chunks() if self._more else b"".join(self._body) or None
        async with self._client.session.request(
            self._request.method,
            self._url(),
            headers=self._headers(),
            data=body,
            allow_redirects=False,
        ) as response:
            headers = _returned(response.raw_headers, _NOT_RETURNED)
            self._send_head(response.status, headers)
            async for data in response.content.iter_any():
                await self._send(data)
            await self._send(b"", end_stream=True)


class _WebSocketRelay(_Relay):
    async def relay(self) -> None:
        offered = (self._request.header(b"sec-websocket-protocol") or b"").decode("latin-1")
        try:
            socket = await self._client.session.ws_connect(
                self._url(),
                headers=self._headers(),
                protocols=[name.strip() for name in offered.split(",") if name],
                max_msg_size=0,
            )
        except aiohttp.WSServerHandshakeError as refusal:
            self._send_head(refusal.status, (), end_stream=True)
            return
        sending = asyncio.create_task(self._send_all(socket))
        try:
            # aiohttp has no public way to the handshake's headers.
            headers = _returned(socket._response.raw_headers, _NOT_RETURNED | _HANDSHAKE)
            self._send_head(101, headers)
            while True:
                message = await socket.receive()
                if message.type is aiohttp.WSMsgType.TEXT:
                    await self._send(messages.encode(messages.TEXT, message.data.encode()))
                elif message.type is aiohttp.WSMsgType.BINARY:
                    await self._send(messages.encode(messages.BINARY, message.data))
                else:
                    break
            said_why = message.type is aiohttp.WSMsgType.CLOSE
            close = (message.data or 1000, message.extra or "") if said_why else (1011, "")
            if not self._more:
                await sending
            await self._send(messages.encode_close(*close), end_stream=True)
        finally:
            sending.cancel()
            await socket.close()

    async def _send_all(self, socket: aiohttp.ClientWebSocketResponse[Any]) -> None:
        try:
            async for kind, payload in self._messages():
                if kind == messages.TEXT:
                    await socket.send_str(payload.decode())
                elif kind == messages.BINARY:
                    await socket.send_bytes(payload)
                else:
                    code, reason = messages.decode_close(payload)
                    # These two describe a missing close frame, and cannot be sent in one.
                    code = {1005: 1000, 1006: 1001}.get(code, code)
                    await socket.close(code=code, message=reason.encode())
        except ConnectionError as error:
            logger.debug("The proxy's WebSocket closed first; the reader reports it: %r", error)


class _GrpcRelay(_Relay):
    async def relay(self) -> None:
        request = self._request
        ours = {b"application": request.info.app, b"request_id": request.id}
        metadata: list[tuple[str, str | bytes]] = [
            (name.decode(), value if name.endswith(b"-bin") else value.decode())
            for name, value in request.headers
            if name not in ours and name != b"user-agent"
        ]
        metadata += [(name.decode(), value) for name, value in ours.items()]
        requests = (payload async for _, payload in self._messages())
        # On the wire, every shape of call is a pair of streams.
        method = self._client.channel(self._address).stream_stream(request.method)
        call = method(requests, metadata=metadata)
        try:
            self._send_head(200, ())
            try:
                async for message in call:
                    await self._send(messages.encode(messages.BINARY, message))
            except grpc.aio.AioRpcError as error:
                code, details, trailers = error.code(), error.details(), error.trailing_metadata()
            else:
                code, details = await call.code(), await call.details()
                trailers = await call.trailing_metadata()
            status = msgpack.packb(messages.Status(code.name, details or "", list(trailers or ())))
            await self._send(messages.encode(messages.STATUS, status), end_stream=True)
        finally:
            call.cancel()
