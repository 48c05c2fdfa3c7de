"""The two buffers of a client's connection, for any version of HTTP.

Input waits in an `InputBuffer`. One read can hold tens of thousands of empty frames or pipelined
requests, and parsing them all at once would block the loop. So a connection parses in slices for
`PARSE_SECONDS`, and the `ParseQueue` then shares the loop among the connections that have more.

Output passes a `WriteBuffer`, which joins small writes and reports its size to the memory account.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from gateway.base.errors import Failure
from gateway.transport import sockets
from gateway.transport.memory import BufferAccount

# This many bytes take at worst a few milliseconds to parse.
SLICE = 4 * 1024
# The inside of a body or a large frame is cheap to parse, so its slices are larger.
BULK_SLICE = 16 * 1024
PARSE_SECONDS = 0.001
_SECONDS_PER_TURN = 0.005
_SMALL_WRITE = 16 * 1024


class InputBuffer:
    __slots__ = ("_data", "_position", "size")

    def __init__(self) -> None:
        self.size = 0  # includes what was taken, as that memory is freed with the last byte
        self._data = b""
        self._position = 0

    def append(self, data: bytes) -> None:
        self._replace(self._data[self._position :] + data)

    def prepend(self, data: bytes) -> None:
        self._replace(data + self._data[self._position :])

    def peek(self, size: int) -> bytes:
        return self._data[self._position : self._position + size]

    def take(self, size: int, as_view: bool = False) -> bytes:
        """A view saves a copy, for a reader that joins what it takes."""
        start, self._position = self._position, self._position + size
        data: Any = memoryview(self._data) if as_view else self._data
        piece: bytes = data[start : self._position]
        if self._position >= self.size:
            self.clear()
        return piece

    def clear(self) -> None:
        self._replace(b"")

    def _replace(self, data: bytes) -> None:
        self._data, self._position, self.size = data, 0, len(data)


class ParseQueue:
    """Connections with unparsed input. They share a few milliseconds of each loop iteration."""

    def __init__(self) -> None:
        self._waiting: dict[Callable[[], None], None] = {}
        self._due = False

    def join(self, parse: Callable[[], None]) -> None:
        self._waiting[parse] = None
        self._run_soon()

    def _run_soon(self) -> None:
        if self._waiting and not self._due:
            self._due = True
            asyncio.get_running_loop().call_soon(self._run)

    def _run(self) -> None:
        deadline = monotonic() + _SECONDS_PER_TURN
        try:
            while self._waiting and monotonic() < deadline:
                parse = next(iter(self._waiting))
                del self._waiting[parse]
                parse()
        finally:
            self._due = False
            self._run_soon()


class WriteBatch:
    """Delays small writes until the end of the loop's iteration, if several requests are open.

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


@dataclass(slots=True, eq=False, repr=False)
class WriteBuffer:
    """Writes to one connection, times its reader, and ends it."""

    transport: asyncio.Transport
    descriptor: int
    _buffers: BufferAccount
    _batch: WriteBatch
    _is_tls: bool = False
    paused: bool = False  # the engine's buffer is full
    closing: bool = False
    failure: Failure | None = None  # set if the memory account reset the connection
    _backlog: int = 0  # bytes charged to the memory account
    _held: bytes = b""  # until the batch ends
    _written: int = 0
    _ended: bool = False
    _clock: sockets.StallClock = field(default_factory=sockets.StallClock)

    def write(self, data: bytes) -> None:
        if not data or self._ended:
            return
        is_first = not self._held
        self._held += data
        if len(self._held) > _SMALL_WRITE:
            self.flush()
        elif self.paused:
            # Keep it here: an engine's buffer spends far more memory on a piece than a few bytes.
            self._recount()
        elif is_first:
            self._batch.join(self)

    def flush(self) -> None:
        data, self._held = self._held, b""
        if data and not self.transport.is_closing():
            self._written += len(data)
            self.transport.write(data)
            if self.paused:
                self._recount()

    def is_writable(self) -> bool:
        return not self.paused or self._buffers.has_room(self._backlog)

    def pause(self) -> None:
        self.paused = True
        self._recount()

    def resume(self) -> None:
        self.paused = False
        self._charge(0)
        if self._held:
            self._batch.join(self)

    def shed(self, failure: Failure) -> None:
        self.failure, self._backlog, self._held = failure, 0, b""
        self.reset()

    def connection_lost(self) -> None:
        self.closing = self._ended = True
        self._held = b""
        self.resume()

    def engine_is_closing(self) -> bool:
        """Whether the engine discards our writes, and only waits to send what it still has."""
        if self.transport.is_closing():
            return True
        # When a TLS client closes its side of the socket, uvloop starts to close and does not say
        # so. If the client then reads nothing, a stream would run on for ever.
        return self._is_tls and sockets.is_read_to_its_end(self.descriptor)

    def has_stalled(self, now: float) -> bool:
        """Whether the client reads too slowly. Call this each second, which also recounts."""
        self._recount()
        if not (self.paused or self.closing):
            self._clock.stop()
            return False
        # The kernel's count is the better one, because the buffers of the kernel and of TLS would
        # hide a slow reader's progress.
        handed_on = self._written - self.transport.get_write_buffer_size()
        progress = sockets.acknowledged_bytes(self.descriptor) or handed_on
        return self._clock.has_stalled(now, progress, self._buffers.limits)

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
            sockets.reset_on_close(self.descriptor)
        self.closing = self._ended = True
        self.transport.abort()

    def _recount(self) -> None:
        """Ask the engine for its backlog, as it reports neither a small nor a shrinking one."""
        if self.failure is None:
            self._charge(self.transport.get_write_buffer_size() + len(self._held))

    def _charge(self, backlog: int) -> None:
        if backlog != self._backlog:
            self._backlog = backlog
            self._buffers.hold_response(self, backlog)
