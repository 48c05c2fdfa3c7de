"""Believes `X-Forwarded-*` headers only from trusted proxies."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable

from gateway.base.request import WEBSOCKET, Address, Request
from gateway.proxy.networks import Networks

# The ones that the gateway itself acts on.
HEADERS = (b"x-forwarded-for", b"x-forwarded-proto")
# Many frameworks read an underscore as a dash.
_CLAIM = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip").fullmatch
_SECURE = {b"http": False, b"ws": False, b"https": True, b"wss": True}


class TrustedProxies:
    def __init__(self, networks: Iterable[object], strip_others: bool) -> None:
        """With `strip_others`, applications do not even see an untrusted peer's headers."""
        names = [str(network).strip() for network in networks]
        self._everyone = "*" in names
        self.strip_others = strip_others
        parsed = []
        for name in names:
            # Uvicorn's setting may also hold names, which no TCP peer can match.
            with contextlib.suppress(ValueError):
                parsed.append(ipaddress.ip_network(name, strict=False))
        self._networks = Networks(parsed)

    def apply(self, request: Request) -> None:
        if request.client is None or not self._trusts(request.client[0]):
            if self.strip_others:
                request.headers[:] = [h for h in request.headers if not _CLAIM(h[0])]
            return
        chain: list[Address] = []
        for name, value in request.headers:
            if name == b"x-forwarded-for":
                chain += (_address(part) for part in value.decode("latin-1").split(","))
            elif name == b"x-forwarded-proto" and value in _SECURE:
                scheme = "ws" if request.protocol == WEBSOCKET else "http"
                request.scheme = scheme + "s" * _SECURE[value]
        if chain:
            # Each proxy appends its peer, so the last untrusted address is the client's. What
            # comes before it may be forged.
            client = next((a for a in reversed(chain) if not self._trusts(a[0])), chain[0])
            if client[0]:
                request.client = client

    def _trusts(self, host: str) -> bool:
        return self._everyone or host in self._networks


def _address(text: str) -> Address:
    text = text.strip()
    host, _, port = text.rpartition(":")
    if port.isdecimal() and len(port) <= 5 and (host.endswith("]") or (host and ":" not in host)):
        return host.strip("[]"), int(port)
    return text.strip("[]"), 0
