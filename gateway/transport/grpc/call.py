"""Relays one gRPC call."""

import asyncio
import logging
import math
import re
from typing import Any

import grpc

from gateway.base.errors import Failure, Reason
from gateway.base.request import GRPC, Request
from gateway.base.stream import ClientStream, Handler
from gateway.transport.grpc.connection import COUNTED_RESPONSE, OpenCall, client_address, too_large
from gateway.transport.grpc.methods import Metadata
from gateway.transport.memory import BufferAccount
from gateway.transport.response_queue import ResponseQueue
from gateway.wire import messages
from gateway.wire.frames import GrpcDetails

logger = logging.getLogger(__name__)

_TRAILER_NAME = re.compile(r"[0-9a-z_.-]+")
_MAX_COPIED = 2**20
_NO_MESSAGE = Failure(Reason.BAD_REQUEST, "The call carried no readable request message.")


def make_request(path: str, call: OpenCall, secure: bool) -> Request:
    context, peer = call.context, call.peer
    headers = []
    for item in context.invocation_metadata():
        name, value = item[0], item[1]  # Unpacking a named tuple is slower.
        data = value.encode("utf-8", "replace") if isinstance(value, str) else value
        headers.append((name.encode(), data))
    if secure:
        details = GrpcDetails(
            peer, context.auth_context(), context.peer_identities(), context.peer_identity_key()
        )
    else:
        details = GrpcDetails(peer)
    client = client_address(peer)
    return Request(
        GRPC, path, b"", b"", headers, "2", "grpc", client, None, None, details, context.authority
    )


class GrpcDownstream(ResponseQueue):
    def __init__(
        self,
        buffers: BufferAccount,
        loop: asyncio.AbstractEventLoop,
        request: Request,
        call: OpenCall,
        server_streams: bool,
    ) -> None:
        ResponseQueue.__init__(self, buffers, loop)
        self._server_streams = server_streams
        self._small_response: bytes | None = None
        self._request = request
        self._call = call
        self._context = call.context
        self._decoder = messages.MessageDecoder()
        self._status: messages.Status | None = None
        self._has_message = False
        call.relay = self

    def on_response_body(self, data: bytes, end_stream: bool) -> None:
        decoder = self._decoder
        was_unfinished, whole = decoder.size, decoder.feed(data)
        if was_unfinished and whole:
            self.hold_partial(0)  # Release it before `put`, or the message would count twice.
        # Most methods end with one small response, which skips the queue and the memory account.
        is_small = end_stream and was_unfinished + len(data) <= COUNTED_RESPONSE
        for kind, payload in whole:
            if kind == messages.BINARY:
                self._has_message = True
                if is_small and not self._server_streams:
                    self._small_response = payload
                else:
                    self.put(payload)
            elif kind == messages.STATUS:
                self._status = messages.decode_status(payload)
                if self.stream is not None:
                    self.stream.report_status(self._status.code)
            elif kind == messages.COMPRESSION and not self._has_message:
                # The head names the algorithm, and leaves with the first message.
                self._context.set_compression(grpc.Compression(payload[0]))
        if decoder.size:
            self._hold_unfinished(decoder.size)
        self.wake(end_stream)
        if end_stream and self._reading_resumed is not None:
            self.resume_reading()

    def on_failure(self, failure: Failure) -> None:
        super().on_failure(failure)
        self.resume_reading()

    def shed(self, failure: Failure) -> None:
        self._decoder = messages.MessageDecoder()
        super().shed(failure)
        self._call.cancel(failure)

    async def run(
        self, handler: Handler, client_streams: bool, refusal: Failure | None
    ) -> bytes | None:
        """Returns the response, if the method has just one."""
        call, server_streams, reading = self._call, self._server_streams, None
        response = None if server_streams else b""
        # Keys and limits are checked before any message is read.
        stream = self.stream = handler(self._request, self)
        try:
            if self._reading_resumed is not None and not self.ended:
                await self.wait_until_reading()  # A guard is still deciding.
            if self.ended:
                pass
            elif refusal is not None:
                stream.fail(refusal)
            elif client_streams:
                stream.start()
                reading = asyncio.create_task(self._read_all(stream))
            elif _pass_on(await call.read(), stream, end_stream=True):
                stream.start()
            else:
                stream.fail(_NO_MESSAGE)
            while (message := await self.take()) is not None:
                if server_streams:
                    await call.write(message)
                    del message  # It is no longer counted, and the next may be long in coming.
                else:
                    response = message
        finally:
            if reading is not None:
                reading.cancel()
            if not self.ended and self._context.time_remaining() == 0:
                stream.report_status("DEADLINE_EXCEEDED")
            call.relay = None
            self.close()
        self._set_status()
        return call.finish(response if self._small_response is None else self._small_response)

    async def _read_all(self, stream: ClientStream) -> None:
        call = self._call
        while _pass_on(await call.read(), stream, end_stream=False):
            await self.wait_until_reading()
            if self.ended:
                return
        # A cancelled call also reads as an end, just before grpcio cancels its handler. Reading
        # once more lets that news arrive first, so a broken upload does not look complete.
        await call.read()
        stream.on_request_body(b"", end_stream=True)

    def _hold_unfinished(self, size: int) -> None:
        limit = self._buffers.limits.max_grpc_message
        if size > limit + messages.START_SIZE:
            self.shed(too_large(limit))
        else:
            self.hold_partial(size)

    def _set_status(self) -> None:
        if self._status is not None and self.failure is None:
            status = self._status
            code, details, trailers = status.code, status.details, status.trailers
        else:
            assert self.failure is not None
            code, details = self.failure.reason.grpc_code, self.failure.message
            trailers = (("request_id", self._request.id),)
            if self.failure.retry_after is not None:
                trailers += (("retry-after", str(math.ceil(self.failure.retry_after))),)
        if self.headers:  # Only filters add any.
            trailers = (*trailers, *((name.decode("latin-1"), v) for name, v in self.headers))
        self._context.set_trailing_metadata(self._sendable(trailers))
        if code != "OK":
            self._context.set_code(grpc.StatusCode[code])
        if details:
            self._context.set_details(details)

    def _sendable(self, trailers: Metadata) -> Metadata:
        """grpcio would refuse the whole status for one bad trailer, and leave the call open."""
        for name, value in trailers:
            if not _is_legal(name, value):
                break
        else:
            return trailers
        names = [name for name, value in trailers if not _is_legal(name, value)]
        logger.warning("gRPC forbids the trailers %.200r of %s.", names, self._request.info.app)
        return [trailer for trailer in trailers if _is_legal(*trailer)]


def _pass_on(message: Any, stream: ClientStream, end_stream: bool) -> bool:
    """Returns False at the end. As a plain function, it keeps no message alive across an await."""
    if message is grpc.aio.EOF:
        return False
    if len(message) > _MAX_COPIED:
        stream.on_request_body(messages.encode_start(messages.BINARY, len(message)), False)
        stream.on_request_body(message, end_stream)
    else:
        stream.on_request_body(messages.encode(messages.BINARY, message), end_stream)
    return True


def _is_legal(name: Any, value: Any) -> bool:
    if name != "request_id":  # Every call ends with that one.
        name = name.decode("latin-1") if isinstance(name, bytes) else name
        if not isinstance(name, str) or not _TRAILER_NAME.fullmatch(name):
            return False
        if name.endswith("-bin"):
            return isinstance(value, bytes)
    text = value.decode("latin-1") if type(value) is bytes else value
    return isinstance(text, str) and text.isascii() and text.isprintable()
