"""Believes `X-Forwarded-*` headers only from trusted proxies."""

import contextlib
import ipaddress
from collections.abc import Iterable

from gateway.request import WEBSOCKET, Address, Request

HEADERS = (
    b"forwarded",
    b"x-forwarded-for",
    b"x-forwarded-host",
    b"x-forwarded-port",
    b"x-forwarded-prefix",
    b"x-forwarded-proto",
    b"x-real-ip",
)
_SECURE = {b"http": False, b"ws": False, b"https": True, b"wss": True}


class TrustedProxies:
    def __init__(self, networks: Iterable[object], strip_others: bool) -> None:
        """With `strip_others`, applications do not even see an untrusted peer's headers."""
        names = [str(network).strip() for network in networks]
        self._everyone = "*" in names
        self._strip_others = strip_others
        self._networks = []
        for name in names:
            # Uvicorn's setting may also hold names, which no TCP peer can match.
            with contextlib.suppress(ValueError):
                self._networks.append(ipaddress.ip_network(name, strict=False))

    def apply(self, request: Request) -> None:
        if request.client is None or not self._trusts(request.client[0]):
            if self._strip_others:
                request.headers[:] = [h for h in request.headers if h[0] not in HEADERS]
            return
        chain: list[Address] = []
        for name, value in request.headers:
            if name == b"x-forwarded-for":
                chain += (_address(part) for part in value.decode("latin-1").split(","))
            elif name == b"x-forwarded-proto" and value in _SECURE:
                scheme = "ws" if request.protocol == WEBSOCKET else "http"
                request.scheme = scheme + "s" * _SECURE[value]
        if chain:
            # Each proxy appends its peer. Whatever precedes the first stranger is that one's claim.
            client = next((a for a in reversed(chain) if not self._trusts(a[0])), chain[0])
            if client[0]:
                request.client = client

    def _trusts(self, host: str) -> bool:
        if self._everyone:
            return True
        try:
            address = ipaddress.ip_address(host.removeprefix("::ffff:"))
        except ValueError:
            return False
        return any(address in network for network in self._networks)


def _address(text: str) -> Address:
    text = text.strip()
    host, _, port = text.rpartition(":")
    if port.isdecimal() and len(port) <= 5 and (host.endswith("]") or (host and ":" not in host)):
        return host.strip("[]"), int(port)
    return text.strip("[]"), 0
