"""Keeps links out of the processes that user code forks.

A child that held a copy of a link's socket would keep the link open after the replica's death, so
requests would hang for as long as the child lives. `exec` closes the copies, but a bare fork, as
`multiprocessing` makes, does not.
"""

import contextlib
import os
import socket
import weakref

_NONBLOCK: int = getattr(socket, "SOCK_NONBLOCK", 0)

_listeners: "weakref.WeakSet[socket.socket]" = weakref.WeakSet()


def close_in_forks(listener: socket.socket) -> None:
    """Covers the listener, and every connection that it has accepted at the time of a fork."""
    _listeners.add(listener)


def _after_fork() -> None:
    ports = {_tcp_port(listener.fileno()) for listener in _listeners} - {None}
    if not ports:
        return
    # Replaced and not closed: their objects live on, and would close a number that is in use again.
    null = os.open(os.devnull, os.O_RDWR)
    for descriptor in map(int, os.listdir("/dev/fd")):
        if _tcp_port(descriptor) in ports:
            os.dup2(null, descriptor, inheritable=False)
    os.close(null)


def _tcp_port(descriptor: int) -> int | None:
    with contextlib.suppress(OSError, ValueError):  # It is closed, or is not a socket.
        # Told that it is non-blocking, Python leaves alone the mode, which the parent shares.
        sock = socket.socket(type=socket.SOCK_STREAM | _NONBLOCK, fileno=descriptor)
        try:
            is_tcp = sock.getsockopt(socket.SOL_SOCKET, socket.SO_TYPE) == socket.SOCK_STREAM
            if is_tcp and sock.family in (socket.AF_INET, socket.AF_INET6):
                return int(sock.getsockname()[1])
        finally:
            sock.detach()
    return None


os.register_at_fork(after_in_child=_after_fork)
