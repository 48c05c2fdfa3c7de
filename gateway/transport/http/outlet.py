"""The writing side of a client's connection: its buffer's accounts, and how it ends."""

import asyncio
import contextlib
import fcntl
import socket
import struct
import sys
import termios

from gateway.transport.budget import Budget

_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class Outlet:
    __slots__ = ("_budget", "_descriptor", "_written", "backlog", "closing", "paused", "transport")

    def __init__(self, transport: asyncio.Transport, descriptor: int, budget: Budget) -> None:
        self.transport = transport
        self.paused = False
        self.closing = False
        self.backlog = 0  # bytes charged to the budget
        self._descriptor = descriptor
        self._budget = budget
        self._written = 0

    def write(self, data: bytes) -> None:
        if not data or self.closing or self.transport.is_closing():
            return
        self._written += len(data)
        self.transport.write(data)
        if self.paused:
            self._charge(self.transport.get_write_buffer_size())

    def has_room(self) -> bool:
        return not self.paused or self._budget.welcomes_more(self.backlog)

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

    def close(self) -> None:
        self.closing = True
        self.transport.close()

    def reset(self) -> None:
        """End at once, in a way that no client can take for the end of a response."""
        if not self.transport.is_closing():
            sock = socket.socket(fileno=self._descriptor)
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
            sock.detach()
        self.closing = True
        self.transport.abort()

    def _charge(self, backlog: int) -> None:
        self._budget.response_bytes += backlog - self.backlog
        self.backlog = backlog
