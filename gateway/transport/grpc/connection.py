"""What one client's connection is in the middle of.

grpcio hands over whole messages only, and Python cannot set its memory quota. So a message under
way is measured from outside: the bytes that the kernel has counted, less those of whole messages.
That is known for a connection and not for a call, so its waiting calls share the result.
"""

import contextlib
import ipaddress
import math
import os
import socket
import struct
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple, Protocol
from urllib.parse import unquote

from gateway.base import addresses
from gateway.base.errors import Failure, Reason
from gateway.base.request import Address
from gateway.config.schema import Limits
from gateway.config.values import KIB, MIB
from gateway.transport.memory import BufferAccount
from gateway.transport.sockets import SLOW_READER, SLOW_SENDER, StallClock

# The sockets that grpcio accepted in this process. It offers no way to reach them.
#
# Only Linux lists a process's descriptors and counts a socket's bytes. Elsewhere none is found.

_BYTE_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received of tcp_info


class Socket(NamedTuple):
    """grpcio may close the descriptor at any time, so each use checks whose it is."""

    descriptor: int
    ends: tuple[object, object]

    def byte_counts(self) -> tuple[int, ...] | None:
        """What the client has acknowledged and what it has sent, or None once it is closed."""
        with contextlib.suppress(OSError, struct.error), _borrow(self.descriptor) as sock:
            if _ends(sock) == self.ends and sys.platform == "linux":
                info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTE_COUNTS.size)
                return _BYTE_COUNTS.unpack(info)
        return None

    def shut_down(self) -> None:
        # Through a copy, which cannot become another socket between the check and the act.
        with contextlib.suppress(OSError), _borrow(self.descriptor) as sock, sock.dup() as copy:
            if _ends(copy) == self.ends:
                copy.shutdown(socket.SHUT_RDWR)


def accepted_on(port: int) -> Iterator[tuple[Address, Socket] | None]:
    """A client's address and socket, or None, for each descriptor: the caller sets the pace."""
    if sys.platform != "linux":
        return
    with os.scandir("/proc/self/fd") as entries:
        for entry in entries:
            found = None
            with contextlib.suppress(OSError), _borrow(int(entry.name)) as sock:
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


@contextlib.contextmanager
def _borrow(descriptor: int) -> Iterator[socket.socket]:
    sock = socket.socket(fileno=descriptor)
    try:
        yield sock
    finally:
        sock.detach()


# Built-in methods need no key, and their requests are names.
MAX_BUILTIN_MESSAGE = 16 * KIB
BUILTIN_TOO_LARGE = Failure(
    Reason.BODY_TOO_LARGE, f"This method takes messages of up to {MAX_BUILTIN_MESSAGE} bytes."
)
# Well above that, because other calls' heads and refused messages are counted too.
_MAX_UNFINISHED_BUILTIN = MIB
# Frames and TLS records add to each message: about this much, and under a hundredth of its size.
_FRAMING = 64
# Most of what a client may send before it is asked, and so the sign of a large message.
_BULK = 48 * KIB


class WaitingCall(Protocol):
    is_builtin: bool
    may_be_quiet: bool
    received: int  # the bytes of its whole messages
    sent: int

    def shed(self, failure: Failure) -> None: ...


@lru_cache(maxsize=1024)
def client_address(peer: str) -> Address | None:
    try:
        return addresses.split(unquote(peer.partition(":")[2]))
    except ValueError:
        return None


@dataclass(slots=True)
class _Wait:
    """One direction of a call that each look has found waiting for its client."""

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
    """A holder of the requests' bytes that grpcio has not yet handed over."""

    def __init__(self, buffers: BufferAccount) -> None:
        self.socket: Socket | None = None
        self.calls = 0
        self.bytes_received = 0  # as of the last look
        self.bulk_at = -math.inf  # when a look last found that much of a message had come
        self.reading: dict[WaitingCall, int] = {}  # with `bytes_received` when each read began
        self.writing: dict[WaitingCall, int] = {}  # with the message's size
        self._buffers = buffers
        self._bytes_acked = 0
        self._whole_in = self._whole_out = 0  # since the last look
        self._unfinished = 0
        self._held = 0
        self._reads: dict[WaitingCall, _Wait] = {}
        self._writes: dict[WaitingCall, _Wait] = {}

    def end_read(self, call: WaitingCall, size: int) -> None:
        del self.reading[call]
        self._whole_in += size + (size >> 7) + _FRAMING
        if self._held:
            # At once, because the message's next holder is about to count it.
            self._hold(max(self._held - size, 0) if self.reading else 0)

    def end_write(self, call: WaitingCall) -> None:
        size = self.writing.pop(call, 0)
        self._whole_out += size + (size >> 7) + _FRAMING

    def look(self, now: float) -> None:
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
        """The oldest reads go on, as many as would fit even with the largest messages."""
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
