"""The sockets that grpcio accepted in this process. It offers no way to reach them.

Only Linux lists a process's descriptors and counts a socket's bytes. Elsewhere none is found.
"""

import contextlib
import ipaddress
import os
import socket
import struct
import sys
from collections.abc import Iterator
from typing import NamedTuple

from gateway.base.request import Address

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
