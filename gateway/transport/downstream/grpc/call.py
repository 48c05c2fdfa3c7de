"""Relays one gRPC call."""

import asyncio
import logging
import math
import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc

from gateway.base import addresses
from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Address, Request
from gateway.base.stream import Handler
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.grpc.methods import Context, Metadata
from gateway.transport.downstream.response_queue import ResponseQueue
from gateway.wire import messages

logger = logging.getLogger(__name__)

_TRAILER_NAME = re.compile(r"[0-9a-z_.-]+")
_NO_MESSAGE = Failure(Reason.BAD_REQUEST, "The call carried no readable request message.")


def make_request(path: str, context: Context, secure: bool) -> Request:
    headers = [
        (name.encode(), value if isinstance(value, bytes) else value.encode(errors="replace"))
        for name, value in context.invocation_metadata()
    ]
    peer = context.peer()
    extra = {"peer": peer}
    if secure:
        extra["auth"] = context.auth_context()
        extra["identities"] = context.peer_identities()
        extra["identity_key"] = context.peer_identity_key()
    return Request(GRPC, path, b"", b"", headers, "2", "grpc", _address(peer), None, None, extra)


@lru_cache(maxsize=1024)
def _address(peer: str) -> Address | None:
    try:
        return addresses.split(unquote(peer.partition(":")[2]))
    except ValueError:
        return None


class GrpcDownstream(ResponseQueue):
    def __init__(self, buffers: BufferAccount, request: Request, context: Context) -> None:
        super().__init__(buffers)
        self._request = request
        self._context = context
        self._decoder = messages.MessageDecoder()
        self._status: messages.Status | None = None
        self._has_message = False

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        for kind, payload in self._decoder.feed(data):
            if kind == messages.BINARY:
                self._has_message = True
                self.put(payload)
            elif kind == messages.STATUS:
                self._status = messages.decode_status(payload)
                if self.stream is not None:
                    self.stream.report_status(self._status.code)
            elif kind == messages.COMPRESSION and not self._has_message:
                # The head names the algorithm, and leaves with the first message.
                self._context.set_compression(grpc.Compression(payload[0]))
        super().on_response_body(b"", end_stream)

    async def run(
        self, handler: Handler, client_streams: bool, server_streams: bool
    ) -> bytes | None:
        """Returns the response, if the method has just one."""
        context, reading, response = self._context, None, b""
        # Keys and limits are checked before any message is read.
        stream = self.stream = handler(self._request, self)
        try:
            if self.ended:
                pass
            elif client_streams:
                stream.start()
                reading = asyncio.create_task(self._read_all())
            elif (message := await context.read()) is grpc.aio.EOF:
                stream.fail(_NO_MESSAGE)
            else:
                stream.on_request_body(messages.encode(messages.BINARY, message), end_stream=True)
                stream.start()
            while (message := await self.take()) is not None:
                if server_streams:
                    await context.write(message)
                else:
                    response = message
        finally:
            if reading is not None:
                reading.cancel()
            if not self.ended and context.time_remaining() == 0:
                stream.report_status("DEADLINE_EXCEEDED")
            self.close()
        self._set_status()
        return None if server_streams else response

    async def _read_all(self) -> None:
        stream, context = self.stream, self._context
        assert stream is not None
        while (message := await context.read()) is not grpc.aio.EOF:
            stream.on_request_body(messages.encode(messages.BINARY, message), end_stream=False)
            await self.wait_until_reading()
        # A cancelled call also reads as an end, just before grpcio cancels its handler. Reading
        # once more lets that news arrive first, so a broken upload does not look complete.
        await context.read()
        stream.on_request_body(b"", end_stream=True)

    def _set_status(self) -> None:
        if self._status is not None:
            code, details, trailers = self._status
        else:
            assert self.failure is not None
            code, details = self.failure.reason.grpc_code, self.failure.message
            trailers = (("request_id", self._request.id),)
            if self.failure.retry_after is not None:
                trailers += (("retry-after", str(math.ceil(self.failure.retry_after))),)
        self._context.set_trailing_metadata(self._sendable(trailers))
        if code != "OK":
            self._context.set_code(grpc.StatusCode[code])
        if details:
            self._context.set_details(details)

    def _sendable(self, trailers: Metadata) -> Metadata:
        """grpcio would refuse the whole status for one bad trailer, and leave the call open."""
        good = [trailer for trailer in trailers if _is_legal(*trailer)]
        if len(good) < len(trailers):
            names = [name for name, value in trailers if not _is_legal(name, value)]
            logger.warning("gRPC forbids the trailers %.200r of %s.", names, self._request.info.app)
        return good


def _is_legal(name: Any, value: Any) -> bool:
    name = name.decode("latin-1") if isinstance(name, bytes) else name
    if not isinstance(name, str) or not _TRAILER_NAME.fullmatch(name):
        return False
    if name.endswith("-bin"):
        return isinstance(value, bytes)
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return isinstance(text, str) and text.isascii() and text.isprintable()
