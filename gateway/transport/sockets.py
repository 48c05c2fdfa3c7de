"""Finds clients that are too slow, or have gone.

One rule serves every protocol and both directions: a client that we wait for must move
`min_bytes_per_second` on average in each `stall_timeout`. The functions ask the kernel what an
engine does not report.
"""

import contextlib
import fcntl
import select
import socket
import struct
import sys
import termios
from collections.abc import Iterator
from enum import Enum, auto

from gateway.base.errors import Failure, Reason
from gateway.config.schema import Limits

SLOW_HEAD = Failure(Reason.SLOW_CLIENT, "The request's headers did not arrive in time.")
SLOW_SENDER = Failure(Reason.SLOW_CLIENT, "The request's body arrived too slowly.")
SLOW_READER = Failure(Reason.SLOW_CLIENT, "The response was read too slowly.")
# Only Linux tells of a close that waits behind unread bytes.
_CLOSED: int = getattr(select, "POLLRDHUP", 0)
_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received of tcp_info
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


class StallClock:
    """Times one direction. Its owner checks it about once a second, so requests need no timers."""

    __slots__ = ("_progress", "_since")

    def __init__(self) -> None:
        self._since: float | None = None
        self._progress = 0

    def stop(self) -> None:
        """Nothing is expected of the client for now."""
        self._since = None

    def has_stalled(self, now: float, progress: int, limits: Limits) -> bool:
        """Call this while waiting for the client. `progress` is all the bytes it has moved."""
        expected = limits.min_bytes_per_second * limits.stall_timeout
        if self._since is None or progress - self._progress >= max(expected, 1):
            self._since, self._progress = now, progress
        return now - self._since >= limits.stall_timeout


class PeerState(Enum):
    PRESENT = auto()
    CLOSED = auto()  # it sends no more, and what it sent can still be read
    GONE = auto()


def peer_state(descriptor: int) -> PeerState:
    """For a socket that is not being read, whose engine therefore learns nothing."""
    poll = select.poll()
    poll.register(descriptor, _CLOSED)
    for _, events in poll.poll(0):
        return PeerState.GONE if events & (select.POLLHUP | select.POLLERR) else PeerState.CLOSED
    return PeerState.PRESENT


def is_read_to_its_end(descriptor: int) -> bool:
    """Whether the peer has closed its side, and the engine has read all that it sent."""
    if peer_state(descriptor) is PeerState.PRESENT:
        return False
    with contextlib.suppress(OSError):  # The socket is closed already.
        return fcntl.ioctl(descriptor, termios.FIONREAD, bytes(4)) == bytes(4)
    return True


def byte_counts(sock: socket.socket) -> tuple[int, ...] | None:
    """What the peer has acknowledged and what it has sent. Only Linux knows, for an open socket."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError, struct.error):
            info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
            return _BYTE_COUNTS.unpack(info)
    return None


def acknowledged_bytes(descriptor: int) -> int:
    """0 if the kernel does not say."""
    with contextlib.suppress(OSError), borrow(descriptor) as sock:
        acknowledged, _ = byte_counts(sock) or (0, 0)
        return acknowledged
    return 0


def reset_on_close(descriptor: int) -> None:
    # Under TLS, the socket can be closed a turn before its transport says so.
    with contextlib.suppress(OSError), borrow(descriptor) as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)


@contextlib.contextmanager
def borrow(descriptor: int) -> Iterator[socket.socket]:
    """A socket object for a descriptor that its owner will close."""
    sock = socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()
