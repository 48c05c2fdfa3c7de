"""Network addresses as text, and listening sockets."""

import errno
import ipaddress
import random
import socket
from collections.abc import Iterator

from gateway.base.errors import UserError

_BACKLOG = 4096
# Linux gives out lower ports by itself, so one of those could be taken before its owner binds it.
_SPARE_PORTS = range(61000, 65536)


def join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split(address: str) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or {"/", ","} & set(host) or not port.isdecimal() or int(port) > 65535:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def listen(host: str, port: int, option: str) -> socket.socket:
    """`option` is the flag that chooses this port, for the error message."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        sock = socket.create_server(
            (host, port), family=family, backlog=_BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        address = join(host, port)
        if error.errno == errno.EADDRINUSE:
            problem = f"{address} is in use; stop what listens there"
        else:
            cause = str(error.strerror).partition(" (while")[0]
            problem = f"Cannot listen on {address} ({cause}); check the host"
        raise UserError(f"{problem}, or choose another port with {option}.") from None
    sock.setblocking(False)
    return sock


def free_ports() -> Iterator[int]:
    """Different ports, each for another process to bind soon."""
    for port in random.sample(_SPARE_PORTS, len(_SPARE_PORTS)):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        yield port
    raise UserError(f"No port from {min(_SPARE_PORTS)} up is free for Serve's proxy.")
