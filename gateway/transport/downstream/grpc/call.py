"""Relays one gRPC call."""

import asyncio
import logging
import math
import re
from functools import lru_cache
from typing import Any
from urllib.parse import unquote

import grpc
import msgpack

from gateway.base import addresses
from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Address, Handler, Request, ResponseHead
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


class GrpcCall(ResponseQueue):
    def __init__(self, budget: BufferAccount, request: Request, context: Context) -> None:
        super().__init__(budget)
        self._request = request
        self._context = context
        self._decoder = messages.MessageDecoder()
        self._status: tuple[str, str, Any] | None = None
        self._has_message = False

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        for kind, payload in self._decoder.feed(data):
            if kind == messages.BINARY:
                self._has_message = True
                self.put(payload)
            elif kind == messages.STATUS:
                self._status = msgpack.unpackb(payload, use_list=False)
                self._request.outcome = self._status[0]
            elif kind == messages.COMPRESSION and not self._has_message:
                # The head names the algorithm, and leaves with the first message.
                self._context.set_compression(grpc.Compression(payload[0]))
        super().reply(head, b"", more)

    async def run(
        self, handler: Handler, client_streams: bool, server_streams: bool
    ) -> bytes | None:
        """Returns the response, if the method has just one."""
        context, reading, response = self._context, None, b""
        # Keys and limits are checked before any message is read.
        call = self.call = handler(self._request, self)
        try:
            if self.ended:
                pass
            elif client_streams:
                call.start()
                reading = asyncio.create_task(self._read_all())
            elif (message := await context.read()) is grpc.aio.EOF:
                call.fail(_NO_MESSAGE)
            else:
                call.feed(messages.encode(messages.BINARY, message), False)
                call.start()
            while (message := await self.take()) is not None:
                if server_streams:
                    await context.write(message)
                else:
                    response = message
        finally:
            if reading is not None:
                reading.cancel()
            if not self.ended and context.time_remaining() == 0:
                self._request.outcome = "DEADLINE_EXCEEDED"
            self.close()
        self._set_status()
        return None if server_streams else response

    async def _read_all(self) -> None:
        call, context = self.call, self._context
        assert call is not None
        while (message := await context.read()) is not grpc.aio.EOF:
            call.feed(messages.encode(messages.BINARY, message), True)
            await self.body_is_welcome()
        # A cancelled call also reads as an end, just before grpcio cancels its handler. Reading
        # once more lets that news arrive first, so a broken upload does not look complete.
        await context.read()
        call.feed(b"", False)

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
            logger.warning("gRPC forbids the trailers %.200r of %s.", names, self._request.app)
        return good


def _is_legal(name: Any, value: Any) -> bool:
    name = name.decode("latin-1") if isinstance(name, bytes) else name
    if not isinstance(name, str) or not _TRAILER_NAME.fullmatch(name):
        return False
    if name.endswith("-bin"):
        return isinstance(value, bytes)
    text = value.decode("latin-1") if isinstance(value, bytes) else value
    return isinstance(text, str) and text.isascii() and text.isprintable()
