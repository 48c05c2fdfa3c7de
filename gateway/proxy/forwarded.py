"""Believes `X-Forwarded-*` headers only from trusted proxies."""

import contextlib
import ipaddress
import re
from collections.abc import Iterable

from gateway.base.request import WEBSOCKET, Address, Request, Unverified
from gateway.proxy.networks import Networks

# The ones that the gateway itself acts on.
HEADERS = (b"x-forwarded-for", b"x-forwarded-proto")
# Many frameworks read an underscore as a dash.
_CLAIM = re.compile(rb"x[-_]forwarded[-_].*|forwarded|x[-_]real[-_]ip").fullmatch
_SECURE = {b"http": False, b"ws": False, b"https": True, b"wss": True}


class TrustedProxies:
    def __init__(self, networks: Iterable[object], is_configured: bool) -> None:
        """`is_configured` means that the networks are the file's `trusted_proxies`.

        Otherwise they are Serve's. Those decide what an application sees, but guards do not
        believe them, because a tunnel on loopback passes on whatever its client sends.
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
        peer, scheme = request.client, request.scheme
        # By default, uvicorn replaces a peer on loopback with the address in the header.
        is_replaced = request.via_asgi and peer in _chain(request)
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
        if chain := _chain(request):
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


def _chain(request: Request) -> list[Address]:
    lines = [value for name, value in request.headers if name == b"x-forwarded-for"]
    return [_address(part) for line in lines for part in line.decode("latin-1").split(",")]


def _address(text: str) -> Address:
    text = text.strip()
    host, _, port = text.rpartition(":")
    if port.isdecimal() and len(port) <= 5 and (host.endswith("]") or (host and ":" not in host)):
        return host.strip("[]"), int(port)
    return text.strip("[]"), 0
