"""Counts and times what a gRPC client's connection, and each of its calls, is reading and writing.

grpcio hands over whole messages only, and Python cannot set its memory quota. So a message under
way is measured from outside: the bytes that the kernel has counted on the socket, less those of
whole messages. That is known for a connection and not for a call, so the calls that are waiting
share the result. Only Linux counts a socket's bytes; elsewhere only whole messages are seen.

grpcio copies a message that it writes, and keeps ours too until the client has taken it. The memory
account counts the message once, so unread answers can take twice `total_response_buffer`.
"""

import asyncio
import contextlib
import ipaddress
import math
import os
import socket
import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc

from gateway.base import addresses
from gateway.base.errors import Failure, Reason
from gateway.base.request import Address
from gateway.config.schema import KIB, MIB, Limits
from gateway.transport.grpc.methods import Context
from gateway.transport.memory import BufferAccount, Holder
from gateway.transport.sockets import SLOW_READER, SLOW_SENDER, StallClock, borrow, byte_counts

# Built-in methods need no key, and their requests are names.
MAX_BUILTIN_MESSAGE = 16 * KIB
BUILTIN_TOO_LARGE = Failure(
    Reason.BODY_TOO_LARGE, f"This method takes messages of up to {MAX_BUILTIN_MESSAGE} bytes."
)
# The limit on their unfinished bytes is far higher, because other calls' heads count too.
_MAX_UNFINISHED_BUILTIN = MIB
# Frames and TLS records add to each message: about this much, and under a hundredth of its size.
_FRAMING = 64
_MESSAGE_PREFIX = 5  # gRPC's own flag and length
# A client may send 64 KiB before it is asked, so this much at once suggests a large message.
_BULK = 48 * KIB
# The memory account ignores a smaller response, because `max_grpc_calls` bounds their number.
COUNTED_RESPONSE = 4096

# We inflate requests ourselves, as grpcio would do so all at once and uncounted. It then drops the
# flag that marks a compressed message, so we go by the first bytes. No protobuf message starts as
# gzip does, and one that starts as zlib does fails zlib's checksum.
_COMPRESSED_STARTS = (b"\x1f\x8b", b"\x78")

_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_INPUT_STEP = 64 * 1024
_OUTPUT_STEP = 256 * 1024


class Socket(NamedTuple):
    """A socket that grpcio may close at any time, so each use checks that its ends are the same."""

    descriptor: int
    ends: tuple[object, object]

    def byte_counts(self) -> tuple[int, ...] | None:
        """What the client has acknowledged and what it has sent, or None once it is closed."""
        with contextlib.suppress(OSError), borrow(self.descriptor) as sock:
            if _ends(sock) == self.ends:
                return byte_counts(sock)
        return None

    def shut_down(self) -> None:
        # Through a copy, which cannot become another socket between the check and the act.
        with contextlib.suppress(OSError), borrow(self.descriptor) as sock, sock.dup() as copy:
            if _ends(copy) == self.ends:
                copy.shutdown(socket.SHUT_RDWR)


def accepted_on(port: int) -> Iterator[tuple[Address, Socket] | None]:
    """Search the process's descriptors for clients' sockets, which grpcio does not expose.

    Yields None for any other descriptor, so that the caller can pause in a long search.
    """
    if sys.platform != "linux":
        return
    with os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            found = None
            with contextlib.suppress(OSError), borrow(int(entry.name)) as sock:
                if sock.family != socket.AF_UNIX and sock.getsockname()[1] == port:
                    host, client_port, *_ = sock.getpeername()
                    found = (plain_host(host), client_port), Socket(sock.fileno(), _ends(sock))
            yield found


def plain_host(host: str) -> str:
    """One spelling for an address, which grpcio and the kernel write in different ways."""
    address = ipaddress.ip_address(host.partition("%")[0])
    return str(getattr(address, "ipv4_mapped", None) or address)


def _ends(sock: socket.socket) -> tuple[object, object]:
    return sock.getsockname(), sock.getpeername()


@lru_cache(maxsize=1024)
def client_address(peer: str) -> Address | None:
    try:
        return addresses.split(unquote(peer.partition(":")[2]))
    except ValueError:
        return None


@dataclass(slots=True)
class _Wait:
    """One direction of a call that each sample has found waiting for its client."""

    whole: int
    partial: int = 0
    progress: int = 0
    clock: StallClock = field(default_factory=StallClock)

    def has_stalled(self, now: float, whole: int, gain: int, size: int, limits: Limits) -> bool:
        """`gain` may be other calls' bytes, so it counts only up to the message's `size`."""
        if whole != self.whole:
            self.progress += max(whole - self.whole - self.partial, 0)
            self.whole, self.partial = whole, 0
        gain = max(min(gain, size - self.partial), 0)
        self.partial += gain
        self.progress += gain
        return self.clock.has_stalled(now, self.progress, limits)


class GrpcConnection:
    """Reports to the memory account the requests' bytes that grpcio has not yet handed over."""

    def __init__(self, buffers: BufferAccount) -> None:
        self.socket: Socket | None = None
        self.calls = 0
        self.bytes_received = 0  # as of the last sample
        self.bulk_at = -math.inf  # when a sample last found that much of a message had come
        self.reading: dict[OpenCall, int] = {}  # with `bytes_received` when each read began
        self.writing: dict[OpenCall, int] = {}  # with the message's size
        self._buffers = buffers
        self._bytes_acked = 0
        self._whole_in = self._whole_out = 0  # since the last sample
        self._unfinished = 0
        self._held = 0
        self._reads: dict[OpenCall, _Wait] = {}
        self._writes: dict[OpenCall, _Wait] = {}

    def end_read(self, call: "OpenCall", size: int) -> None:
        del self.reading[call]
        self._whole_in += size + (size >> 7) + _FRAMING
        if self._held:
            # Release it now, because the message's next holder is about to count it.
            self._hold(max(self._held - size, 0) if self.reading else 0)

    def end_write(self, call: "OpenCall") -> None:
        size = self.writing.pop(call, 0)
        self._whole_out += size + (size >> 7) + _FRAMING

    def sample(self, now: float) -> None:
        """Count what has arrived, and end the calls that are over a limit."""
        counts = self.socket.byte_counts() if self.socket else None
        if counts is None:
            self.socket = None
        acked, received = counts or (self._bytes_acked, self.bytes_received)
        gain_in = received - self.bytes_received - self._whole_in
        gain_out = acked - self._bytes_acked - self._whole_out
        self._bytes_acked, self.bytes_received = acked, received
        self._whole_in = self._whole_out = 0
        if gain_in >= _BULK:
            self.bulk_at = now

        since_oldest_read = received - next(iter(self.reading.values()), received)
        most = len(self.reading) * self._buffers.limits.max_grpc_message
        self._unfinished = max(min(self._unfinished + gain_in, since_oldest_read, most), 0)
        if self._unfinished > _MAX_UNFINISHED_BUILTIN and all(c.is_builtin for c in self.reading):
            self._end_reads(BUILTIN_TOO_LARGE, spared=0)
        self._hold(self._unfinished)
        self._end_stalled(now, gain_in, gain_out)

    def shed(self, failure: Failure) -> None:
        """End the newest reads. Keep as many as would fit even with the largest messages."""
        room = self._buffers.max_request_bytes - self._buffers.request_bytes
        fitting = room // self._buffers.limits.max_grpc_message
        self._held = 0
        self._end_reads(failure, spared=max(min(fitting, len(self.reading) - 1), 0))

    def _end_reads(self, failure: Failure, spared: int) -> None:
        self._unfinished = min(self._unfinished, spared * self._buffers.limits.max_grpc_message)
        self._hold(self._unfinished)
        for call in list(self.reading)[spared:]:
            call.shed(failure)

    def _hold(self, size: int) -> None:
        if size != self._held:
            self._held = size
            self._buffers.hold_request(self, size)

    def _end_stalled(self, now: float, gain_in: int, gain_out: int) -> None:
        limits = self._buffers.limits
        uploads = (call for call in self.reading if not call.may_be_quiet)
        self._reads = {call: self._reads.get(call) or _Wait(call.received) for call in uploads}
        self._writes = {call: self._writes.get(call) or _Wait(call.sent) for call in self.writing}
        for call, wait in self._reads.items():
            if wait.has_stalled(now, call.received, gain_in, limits.max_grpc_message, limits):
                call.shed(SLOW_SENDER)
        for call, wait in self._writes.items():
            if wait.has_stalled(now, call.sent, gain_out, self.writing.get(call, 0), limits):
                call.shed(SLOW_READER)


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


def too_large(limit: int) -> Failure:
    return Failure(Reason.BODY_TOO_LARGE, f"A message is over the limit of {limit} bytes.")


@dataclass(slots=True, eq=False)
class OpenCall:
    """A call's reads and writes, from its head until grpcio has let go of it."""

    context: Context
    peer: str
    connection: GrpcConnection
    _buffers: BufferAccount
    _on_over: Callable[["OpenCall"], None]
    relay: Holder | None = None  # it counts the response, until `finish`
    is_builtin: bool = False
    is_over: bool = False
    may_be_quiet: bool = False  # between requests, as a bidirectional stream may
    inflates: bool = True
    read_permit: asyncio.Future[None] | None = None  # its first read waits for this
    received: int = 0  # the bytes of its whole messages
    sent: int = 0
    _holds_response: bool = False

    @property
    def awaits_request(self) -> bool:
        return not self.received and not self.may_be_quiet and self in self.connection.reading

    async def read(self) -> Any:
        """The next message, or `grpc.aio.EOF`."""
        if self.read_permit is not None:
            await self.read_permit
        connection, size = self.connection, 0
        connection.reading[self] = connection.bytes_received
        try:
            message = await self.context.read()
            if message is grpc.aio.EOF:
                return message
            size = len(message)
            self.received += size + _MESSAGE_PREFIX
        finally:
            connection.end_read(self, size)
        if self.is_builtin and size > MAX_BUILTIN_MESSAGE:
            raise self._refuse(BUILTIN_TOO_LARGE)
        if message.startswith(_COMPRESSED_STARTS) and self.inflates:
            return await self._inflate(message)
        return message

    async def write(self, message: bytes) -> None:
        self._begin_write(len(message))
        try:
            await self.context.write(message)
            self.sent += len(message) + _MESSAGE_PREFIX
        finally:
            self._end_write()

    def finish(self, response: bytes | None) -> bytes | None:
        """Count the method's result, which grpcio goes on sending after the method has returned."""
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
        connection = self.connection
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
        self.connection.writing[self] = size
        if size > COUNTED_RESPONSE and self.relay is None:
            self._holds_response = True
            self._buffers.hold_response(self, size)

    def _end_write(self) -> None:
        self.connection.end_write(self)
        if self._holds_response:
            self._holds_response = False
            self._buffers.hold_response(self, 0)

    def on_done(self, _context: object) -> None:
        self.is_over = True
        self.relay = None
        self._end_write()
        self._on_over(self)
