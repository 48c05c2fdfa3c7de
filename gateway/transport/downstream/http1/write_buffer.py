"""The writing side of a client's connection: what is buffered, and how it ends."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
import termios
from collections.abc import Callable

from gateway.transport.buffers import BufferAccount

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_SMALL_WRITE = 16 * 1024


class WriteBatch:
    """Holds a turn's small writes until its end.

    Python runs markedly faster on a batch of responses with no system calls in between.
    """

    def __init__(self, open_requests: Callable[[], int]) -> None:
        self._open_requests = open_requests
        self._loop = asyncio.get_running_loop()
        self._writers: list[WriteBuffer] = []

    def join(self, writer: "WriteBuffer") -> None:
        if not self._writers:
            if self._open_requests() <= 1:
                writer.flush()
                return
            self._loop.call_soon(self._end)
        self._writers.append(writer)

    def _end(self) -> None:
        writers, self._writers = self._writers, []
        for writer in writers:
            writer.flush()


class WriteBuffer:
    __slots__ = (
        "_batch",
        "_buffers",
        "_descriptor",
        "_held",
        "_written",
        "backlog",
        "closing",
        "paused",
        "transport",
    )

    def __init__(
        self,
        transport: asyncio.Transport,
        descriptor: int,
        buffers: BufferAccount,
        batch: WriteBatch,
    ) -> None:
        self.transport = transport
        self.paused = False
        self.closing = False
        self.backlog = 0  # bytes charged to the budget
        self._descriptor = descriptor
        self._buffers = buffers
        self._batch = batch
        self._held = b""  # until the batch ends
        self._written = 0

    def write(self, data: bytes) -> None:
        if not data or self.closing:
            return
        is_first = not self._held
        self._held += data
        if self.paused or len(self._held) > _SMALL_WRITE:
            self.flush()
        elif is_first:
            self._batch.join(self)

    def flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.transport.is_closing():
            self._written += len(data)
            self.transport.write(data)
            if self.paused:
                self._charge(self.transport.get_write_buffer_size())

    def is_writable(self) -> bool:
        return not self.paused or self._buffers.has_room(self.backlog)

    def pause(self) -> None:
        self.paused = True
        self._charge(self.transport.get_write_buffer_size())

    def resume(self) -> None:
        self.paused = False
        self._charge(0)

    def delivered(self) -> int:
        """Bytes that the client has taken. The kernel's buffer hides a slow reader's progress."""
        unsent = self.transport.get_write_buffer_size()
        if sys.platform == "linux":
            with contextlib.suppress(OSError):
                unsent += struct.unpack(
                    "i", fcntl.ioctl(self._descriptor, termios.TIOCOUTQ, bytes(4))
                )[0]
        return self._written - unsent

    def write_eof(self) -> None:
        self.flush()
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def close(self) -> None:
        self.flush()
        self.closing = True
        self.transport.close()

    def reset(self) -> None:
        """End at once, in a way that no client can take for the end of a response."""
        self.flush()
        if not self.transport.is_closing():
            sock = socket.socket(fileno=self._descriptor)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            sock.detach()
        self.closing = True
        self.transport.abort()

    def _charge(self, backlog: int) -> None:
        self._buffers.response_bytes += backlog - self.backlog
        self.backlog = backlog
