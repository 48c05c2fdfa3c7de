"""Tells a worker which of its requests a dead replica never started, so that they can go elsewhere.

Before the agent starts a request, it writes the stream's id to the link's second connection. That
connection is corked, so a receipt costs no packet and wakes nobody. When the process dies, its
kernel sends what is left and then the end of the stream. So a worker that reads the end has every
receipt.

The link's own socket cannot promise that: a socket that is closed with unread input discards its
unsent output. The worker never writes on the second connection, so that one has no unread input.
"""

import asyncio
import contextlib
import socket
import struct

from .handshake import open_greeted

_RECEIPT = struct.Struct(">Q")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)
_READ_SIZE = 64 * 1024


class ReceiptWriter:
    """The agent's end."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._written = -1
        sock.setblocking(False)
        if hasattr(socket, "TCP_CORK"):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_CORK, 1)

    def write(self, last_started: int) -> None:
        if last_started <= self._written or self._sock.fileno() < 0:
            return
        self._written = last_started
        try:
            if self._sock.send(_RECEIPT.pack(last_started)) == _RECEIPT.size:
                return
        except OSError:
            pass  # The worker has gone, or reads nothing.
        # A reset, because an orderly end would tell the worker that it has every receipt.
        with contextlib.suppress(OSError):
            self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self.close()

    def close(self) -> None:
        self._sock.close()


class ReceiptReader:
    """The worker's end. Once it is closed, any request may have started."""

    def __init__(self, sock: socket.socket) -> None:
        self._sock = sock
        self._size = 0
        self._last = b""
        self._has_ended = False

    def drain(self) -> None:
        """Call it regularly while the link is open, so that the agent's writes find room."""
        try:
            while data := self._sock.recv(_READ_SIZE):
                self._keep(data)
        except BlockingIOError:
            return
        except OSError:
            self.close()  # It was reset, or is closed already.
        # When a replica dies, this connection may end a moment before the link does. If the link
        # is still open at the next call, the replica lives, and its receipts can no longer be used.
        if self._has_ended:
            self.close()
        self._has_ended = True

    async def last_started(self, host: str, port: int) -> int | None:
        """After the link has broken: the last stream that may have started. None if unknown."""
        loop = asyncio.get_running_loop()
        try:
            if self._sock.fileno() < 0 or not await _has_died(host, port):
                return None
            while data := await loop.sock_recv(self._sock, _READ_SIZE):
                self._keep(data)
        except OSError:
            return None
        is_whole = self._size and not self._size % _RECEIPT.size
        return _RECEIPT.unpack(self._last)[0] if is_whole else None

    def close(self) -> None:
        self._sock.close()

    def _keep(self, data: bytes) -> None:
        self._size += len(data)
        self._last = (self._last + data)[-_RECEIPT.size :]


async def _has_died(host: str, port: int) -> bool:
    """If the agent still answers, a proxy in between may have ended the receipts too early."""
    try:
        sock, _ = await open_greeted(host, port)
    except ConnectionError:
        return True
    sock.close()
    return False
