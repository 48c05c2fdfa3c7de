"""One gRPC call through Serve's proxy."""

import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import grpc
import msgpack

from gateway.base import addresses
from gateway.base.errors import REPLICA_LOST, Failure
from gateway.base.request import Request
from gateway.base.stream import Downstream
from gateway.transport.memory import ITEM_COST, BufferAccount
from gateway.wire import messages
from gateway.wire.frames import WINDOW

logger = logging.getLogger(__name__)

_OPTIONS = (
    # The gateway's own limits have been applied.
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", -1),
    ("grpc.client_idle_timeout_ms", 60_000),
    # By default grpcio obeys `http_proxy`, takes policy from DNS and sends calls again.
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
    # It would also read megabytes ahead of a slow client, and wait minutes to dial again.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.max_reconnect_backoff_ms", 2000),
)


class Channels:
    def __init__(self) -> None:
        self._channels: dict[str, Any] = {}

    def to(self, host: str, port: int) -> Any:
        address = addresses.join(host, port)
        if address not in self._channels:
            self._channels[address] = grpc.aio.insecure_channel(address, _OPTIONS)
        return self._channels[address]

    async def close(self) -> None:
        for channel in self._channels.values():
            await channel.close()


class GrpcRelay:
    def __init__(
        self, request: Request, downstream: Downstream, buffers: BufferAccount, channel: Any
    ) -> None:
        self._request, self._downstream = request, downstream
        self._buffers, self._channel = buffers, channel
        self._decoder = messages.MessageDecoder()
        self._unsent: deque[bytes] = deque()
        self._size = 0  # of those, and of the one that grpcio is writing
        self._more = True
        self._fed, self._room = asyncio.Event(), asyncio.Event()
        self._task: asyncio.Task[None] | None = None
        self._finished = False

    def on_request_body(self, data: bytes, end_stream: bool) -> None:
        if self._finished:
            return
        for _, payload in self._decoder.feed(data):
            self._unsent.append(payload)
            self._size += len(payload) + ITEM_COST
        self._more = not end_stream
        self._fed.set()
        if self._size > WINDOW and not end_stream:
            self._downstream.pause_reading()
        self._buffers.hold_request(self, self._size)

    def start(self) -> None:
        if not self._finished:
            self._task = asyncio.create_task(self._run())

    def resume_writing(self) -> None:
        self._room.set()

    def hang_up(self) -> None:
        """The call just runs on."""

    def cancel(self) -> None:
        if self._finish() and self._task is not None:
            self._task.cancel()

    def shed(self, failure: Failure) -> None:
        self.cancel()
        self._downstream.on_failure(failure)

    async def _run(self) -> None:
        try:
            await self._relay()
        except Exception as error:
            app = self._request.info.app
            logger.warning("Serve's proxy failed on a request to %s: %r.", app, error)
            if self._finish():
                self._downstream.on_failure(REPLICA_LOST)

    async def _relay(self) -> None:
        # On the wire, every shape of call is a pair of streams.
        method = self._channel.stream_stream(self._request.method)
        call = method(self._requests(), metadata=self._metadata())
        try:
            self._downstream.on_response_head(200, (), b"", False)
            try:
                async for message in call:
                    await self._send(message)
            except grpc.aio.AioRpcError as error:
                code, details, trailers = error.code(), error.details(), error.trailing_metadata()
            else:
                code, details = await call.code(), await call.details()
                trailers = await call.trailing_metadata()
            status = msgpack.packb(messages.Status(code.name, details or "", list(trailers or ())))
            if self._finish():
                self._downstream.on_response_body(messages.encode(messages.STATUS, status), True)
        finally:
            call.cancel()

    def _metadata(self) -> list[tuple[str, str | bytes]]:
        request = self._request
        ours = {b"application": request.info.app, b"request_id": request.id}
        metadata: list[tuple[str, str | bytes]] = [
            (name.decode(), value if name.endswith(b"-bin") else value.decode())
            for name, value in request.headers
            if name not in ours and name != b"user-agent"
        ]
        return metadata + [(name.decode(), value) for name, value in ours.items()]

    async def _requests(self) -> AsyncIterator[bytes]:
        while not self._finished and (self._unsent or self._more):
            if not self._unsent:
                self._fed.clear()
                self._downstream.resume_reading()
                await self._fed.wait()
                continue
            size = len(self._unsent[0]) + ITEM_COST
            yield self._unsent.popleft()
            if not self._finished:
                self._size -= size
                self._buffers.hold_request(self, self._size)
        if self._finished:
            # An end here would make a broken upload look complete.
            raise asyncio.CancelledError

    async def _send(self, message: bytes) -> None:
        if not self._finished:
            self._downstream.on_response_body(messages.encode(messages.BINARY, message), False)
        while not self._finished and not self._downstream.is_writable():
            self._room.clear()
            await self._room.wait()

    def _finish(self) -> bool:
        """Drop the request. Returns whether the call was still open."""
        was_open, self._finished = not self._finished, True
        self._unsent.clear()
        self._buffers.hold_request(self, 0)
        return was_open
