"""A call's reads and writes, counted and timed, from its head until grpcio has let go of it."""

import asyncio
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from gateway.base.errors import Failure, Reason
from gateway.transport.grpc.connection import BUILTIN_TOO_LARGE, MAX_BUILTIN_MESSAGE, GrpcConnection
from gateway.transport.grpc.methods import Context
from gateway.transport.memory import BufferAccount, Holder

# Inflates requests, which grpcio would do all at once, uncounted and with one limit for all.
#
# With its own inflating turned off, grpcio drops the flag that marks a compressed message. But no
# protobuf message starts as gzip does, and one that starts as zlib does fails zlib's checksum.

STARTS = (b"\x1f\x8b", b"\x78")

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INPUT_STEP = 64 * 1024
_OUTPUT_STEP = 256 * 1024


def inflate(message: bytes) -> Iterator[bytes]:
    """The message in pieces. Raises `zlib.error` unless it is one whole compressed stream."""
    inflater, view = zlib.decompressobj(_GZIP_OR_ZLIB), memoryview(message)
    for start in range(0, len(message), _INPUT_STEP):
        data: bytes | memoryview = view[start : start + _INPUT_STEP]
        while data and not inflater.eof:
            yield inflater.decompress(data, _OUTPUT_STEP)
            data = inflater.unconsumed_tail
        if data or inflater.unused_data:
            raise zlib.error("bytes follow the compressed stream")
    if not inflater.eof:
        raise zlib.error("the compressed stream is cut short")


# A smaller response is part of what any open call costs, and their number is limited.
COUNTED_RESPONSE = 4096


def too_large(limit: int) -> Failure:
    return Failure(Reason.BODY_TOO_LARGE, f"A message is over the limit of {limit} bytes.")


class OpenCall:
    __slots__ = (
        "_buffers",
        "_connection",
        "_holds_response",
        "_on_over",
        "context",
        "inflates",
        "is_builtin",
        "is_over",
        "may_be_quiet",
        "peer",
        "received",
        "relay",
        "sent",
        "turn",
    )

    def __init__(
        self,
        context: Context,
        peer: str,
        connection: GrpcConnection,
        buffers: BufferAccount,
        on_over: Callable[["OpenCall"], None],
    ) -> None:
        self.context = context
        self.peer = peer
        self.relay: Holder | None = None  # it counts the response, until `finish`
        self.is_builtin = self.is_over = False
        self.may_be_quiet = False  # between requests, as a bidirectional stream may
        self.turn: asyncio.Future[None] | None = None  # its first read waits for this
        self.inflates = True
        self.received = self.sent = 0
        self._connection = connection
        self._buffers = buffers
        self._holds_response = False
        self._on_over = on_over
        connection.calls += 1
        context.add_done_callback(self._on_done)

    @property
    def awaits_request(self) -> bool:
        return not self.received and not self.may_be_quiet and self in self._connection.reading

    async def read(self) -> Any:
        """The next message, or `grpc.aio.EOF`."""
        if self.turn is not None:
            await self.turn
        connection, size = self._connection, 0
        connection.reading[self] = connection.bytes_received
        try:
            message = await self.context.read()
            if message is grpc.aio.EOF:
                return message
            size = len(message)
            self.received += size + 5
        finally:
            connection.end_read(self, size)
        if self.is_builtin and size > MAX_BUILTIN_MESSAGE:
            raise self._refuse(BUILTIN_TOO_LARGE)
        if message.startswith(STARTS) and self.inflates:
            return await self._inflate(message)
        return message

    async def write(self, message: bytes) -> None:
        self._begin_write(len(message))
        try:
            await self.context.write(message)
            self.sent += len(message) + 5
        finally:
            self._end_write()

    def finish(self, response: bytes | None) -> bytes | None:
        """For the method's result, which grpcio goes on sending after the method has returned."""
        self.relay = None
        if not self.is_over:
            self._begin_write(len(response) if response else 0)
        return response

    def shed(self, failure: Failure) -> None:
        if self.relay is not None:
            self.relay.shed(failure)
        self.cancel(failure)

    def cancel(self, failure: Failure) -> None:
        """End the call now, whatever it waits for."""
        if self.is_over:
            return
        connection = self._connection
        self.context.cancel(grpc.StatusCode[failure.reason.grpc_code], failure.message)
        if not self.context.cancels_writes and self in connection.writing and connection.socket:
            connection.socket.shut_down()

    async def _inflate(self, message: bytes) -> bytes:
        limit = MAX_BUILTIN_MESSAGE if self.is_builtin else self._buffers.limits.max_grpc_message
        pieces: list[bytes] = []
        size = 0
        try:
            for piece in inflate(message):
                size += len(piece)
                if size > limit:
                    raise self._refuse(too_large(limit))
                if pieces:
                    self._buffers.hold_request(self, len(message) + size)
                    await asyncio.sleep(0)
                pieces.append(piece)
            return b"".join(pieces)
        except zlib.error:
            return message  # It was not compressed; or it is corrupt, and will not parse.
        finally:
            pieces.clear()  # A traceback would keep them.
            self._buffers.hold_request(self, 0)

    def _refuse(self, failure: Failure) -> BaseException:
        self.shed(failure)
        return asyncio.CancelledError()

    def _begin_write(self, size: int) -> None:
        self._connection.writing[self] = size
        if size > COUNTED_RESPONSE and self.relay is None:
            self._holds_response = True
            self._buffers.hold_response(self, size)

    def _end_write(self) -> None:
        self._connection.end_write(self)
        if self._holds_response:
            self._holds_response = False
            self._buffers.hold_response(self, 0)

    def _on_done(self, _context: object) -> None:
        self.is_over = True
        self.relay = None
        self._end_write()
        self._connection.calls -= 1
        self._on_over(self)
