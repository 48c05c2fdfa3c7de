"""The writing side of a client's connection: what is buffered, and how it ends."""

import asyncio
from collections.abc import Callable

from gateway.base.errors import Failure
from gateway.transport import sockets
from gateway.transport.buffers import BufferAccount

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
        "_ended",
        "_held",
        "_written",
        "backlog",
        "closing",
        "failure",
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
        self.failure: Failure | None = None  # why the account had it reset
        self.backlog = 0  # bytes charged to the budget
        self._descriptor = descriptor
        self._buffers = buffers
        self._batch = batch
        self._held = b""  # until the batch ends
        self._written = 0
        self._ended = False

    def write(self, data: bytes) -> None:
        if not data or self._ended:
            return
        is_first = not self._held
        self._held += data
        if len(self._held) > _SMALL_WRITE:
            self.flush()
        elif self.paused:
            # Gathered here, as an engine spends far more on each piece than a token's few bytes.
            self.recount()
        elif is_first:
            self._batch.join(self)

    def flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.transport.is_closing():
            self._written += len(data)
            self.transport.write(data)
            if self.paused:
                self.recount()

    def is_writable(self) -> bool:
        return not self.paused or self._buffers.has_room(self.backlog)

    def pause(self) -> None:
        self.paused = True
        self.recount()

    def resume(self) -> None:
        self.paused = False
        self._charge(0)
        if self._held:
            self._batch.join(self)

    def recount(self) -> None:
        """An engine tells neither of a small backlog, nor of one that shrinks."""
        if self.failure is None:
            self._charge(self.transport.get_write_buffer_size() + len(self._held))

    def shed(self, failure: Failure) -> None:
        self.failure, self.backlog, self._held = failure, 0, b""
        self.reset()

    def connection_lost(self) -> None:
        self.closing = self._ended = True
        self._held = b""
        self.resume()

    def delivered(self) -> int:
        """Bytes that the client has taken. The kernel's buffer hides a slow reader's progress."""
        unsent = self.transport.get_write_buffer_size() + sockets.unsent_bytes(self._descriptor)
        return self._written - unsent

    def write_eof(self) -> None:
        self.flush()
        self._ended = True
        if self.transport.can_write_eof() and not self.transport.is_closing():
            self.transport.write_eof()

    def close(self) -> None:
        self.flush()
        self.closing = self._ended = True
        self.transport.close()

    def reset(self) -> None:
        """End at once, in a way that no client can take for the end of a response."""
        self.flush()
        if not self.transport.is_closing() or self.transport.get_write_buffer_size():
            sockets.reset_on_close(self._descriptor)
        self.closing = self._ended = True
        self.transport.abort()

    def _charge(self, backlog: int) -> None:
        if backlog != self.backlog:
            self.backlog = backlog
            self._buffers.hold_response(self, backlog)
