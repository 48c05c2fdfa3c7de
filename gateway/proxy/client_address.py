"""Who the client is: its address and scheme, also when it comes through other proxies."""

import contextlib
import functools
import ipaddress
import re
from collections.abc import Iterable

from gateway.base.request import WEBSOCKET, Address, Request, Unverified

# The forwarded headers that the gateway itself acts on.
FORWARDED_HEADERS = (b"x-forwarded-for", b"x-forwarded-proto")
# Every header that claims to describe the client. Many frameworks read an underscore as a dash.
_CLAIM = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip").fullmatch
_SECURE = {b"http": False, b"ws": False, b"https": True, b"wss": True}
_LONGEST_ADDRESS = 64


def client_host(request: Request) -> str:
    """The address that guards check, or "" if unknown. A forwarded one may be any text."""
    if request.unverified is not None:
        return request.unverified.peer_host
    host = request.client[0] if request.client else ""
    return host if len(host) <= _LONGEST_ADDRESS else ""


def subscriber(host: str) -> str:
    """The key for limits by address. For IPv6 it is the /64, which one subscriber owns whole."""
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


class TrustedProxies:
    def __init__(self, networks: Iterable[object], is_configured: bool) -> None:
        """`is_configured` means that the networks are the configuration's `trusted_proxies`.

        Otherwise they are Serve's setting, which decides only what an application sees. Guards
        ignore it, because it trusts loopback, where a tunnel passes on whatever its client sends.
        """
        names = [str(network).strip() for network in networks]
        self._everyone = "*" in names
        self.is_configured = is_configured
        parsed = []
        for name in names:
            # Uvicorn's setting may also hold names, which no TCP peer can match.
            with contextlib.suppress(ValueError):
                parsed.append(ipaddress.ip_network(name, strict=False))
        self._networks = Networks(parsed)

    def apply(self, request: Request) -> None:
        """Take the client's address and scheme from forwarded headers, if the peer is trusted."""
        peer, scheme = request.client, request.scheme
        # By default, uvicorn replaces a peer on loopback with the address in the header.
        is_replaced = request.via_asgi and peer in _forwarded_for(request)
        if peer and is_replaced and not (self.is_configured and self._trusts("127.0.0.1")):
            request.unverified = Unverified("", scheme, (peer[0],))
        if peer is None or not self._trusts(peer[0]):
            if self.is_configured:
                request.headers[:] = [h for h in request.headers if not _CLAIM(h[0])]
            return
        for name, value in request.headers:
            if name == b"x-forwarded-proto" and value in _SECURE:
                plain = "ws" if request.protocol == WEBSOCKET else "http"
                request.scheme = plain + "s" * _SECURE[value]
        if chain := _forwarded_for(request):
            # Each proxy appends its peer, so the last untrusted address is the client's. What
            # comes before it may be forged.
            client = next((a for a in reversed(chain) if not self._trusts(a[0])), chain[0])
            del chain[: chain.index(client)]
            if client[0]:
                request.client = client
        if not self.is_configured and not is_replaced:
            request.unverified = Unverified(peer[0], scheme, tuple(a[0] for a in chain if a[0]))

    def _trusts(self, host: str) -> bool:
        return self._everyone or host in self._networks


def _forwarded_for(request: Request) -> list[Address]:
    lines = [value for name, value in request.headers if name == b"x-forwarded-for"]
    return [_address(part) for line in lines for part in line.decode("latin-1").split(",")]


def _address(text: str) -> Address:
    text = text.strip()
    host, _, port = text.rpartition(":")
    if port.isdecimal() and len(port) <= 5 and (host.endswith("]") or (host and ":" not in host)):
        return host.strip("[]"), int(port)
    return text.strip("[]"), 0


def _parse(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    # A listener on `::` sees IPv4 clients in this form.
    return getattr(address, "ipv4_mapped", None) or address
