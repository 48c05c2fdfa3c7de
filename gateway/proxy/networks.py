"""Clients' addresses, as the guards compare them."""

import functools
import ipaddress
from collections.abc import Iterable

from gateway.base.request import Request

_LONGEST_ADDRESS = 64


def client_host(request: Request) -> str:
    """The address that guards go by, or "" if it is unknown. A proxy can make it any text."""
    if request.unverified is not None:
        return request.unverified.peer_host
    host = request.client[0] if request.client else ""
    return host if len(host) <= _LONGEST_ADDRESS else ""


def subscriber(host: str) -> str:
    """An IPv4 address, or an IPv6 /64, because one subscriber has all of that."""
    address = _parse(host)
    if isinstance(address, ipaddress.IPv6Address):
        return f"{int(address) >> 64:x}/64"
    return str(address or "unknown")


class Networks:
    def __init__(self, networks: Iterable[ipaddress.IPv4Network | ipaddress.IPv6Network]) -> None:
        self._networks = list(networks)
        self._has = functools.lru_cache(4096)(self._look_up)

    def __contains__(self, host: str) -> bool:
        return len(host) <= _LONGEST_ADDRESS and self._has(host)

    def _look_up(self, host: str) -> bool:
        address = _parse(host)
        return address is not None and any(address in network for network in self._networks)


def _parse(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    # A listener on `::` sees IPv4 clients in this form.
    return getattr(address, "ipv4_mapped", None) or address
