"""Connections to Serve's HTTP proxies, kept for a few seconds between requests."""

import asyncio
import ssl
from functools import cache
from typing import NamedTuple, Protocol, cast

from gateway.transport import sockets

_CONNECT_SECONDS = 3.0
# Below uvicorn's shortest usual keep-alive, so that the proxy never closes one as we reuse it.
_IDLE_SECONDS = 4.0


class Origin(NamedTuple):
    host: str
    port: int
    tls: bool


class User(Protocol):
    def on_data(self, data: bytes) -> None: ...

    def on_room(self) -> None: ...

    def on_close(self) -> None: ...


class ProxyConnection(asyncio.Protocol):
    def __init__(self) -> None:
        self.transport: asyncio.Transport
        self.user: User | None = None
        self.is_full = False

    def reset(self) -> None:
        """A close would wait behind what the proxy has not read, and its handler would run on."""
        if not self.transport.is_closing():
            sockets.reset_on_close(self.transport.get_extra_info("socket").fileno())
        self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self.user is None:
            self.transport.abort()
        else:
            self.user.on_data(data)

    def pause_writing(self) -> None:
        self.is_full = True

    def resume_writing(self) -> None:
        self.is_full = False
        if self.user is not None:
            self.user.on_room()

    def connection_lost(self, exc: Exception | None) -> None:
        if self.user is not None:
            self.user.on_close()


class Connections:
    def __init__(self) -> None:
        self._idle: dict[Origin, dict[ProxyConnection, asyncio.TimerHandle]] = {}

    def take(self, origin: Origin) -> ProxyConnection | None:
        idle = self._idle.get(origin)
        while idle:
            connection, expiry = idle.popitem()
            expiry.cancel()
            if not connection.transport.is_closing():
                return connection
        return None

    async def dial(self, origin: Origin) -> ProxyConnection:
        opening = asyncio.get_running_loop().create_connection(
            ProxyConnection, origin.host, origin.port, ssl=_unverified() if origin.tls else None
        )
        return (await asyncio.wait_for(opening, _CONNECT_SECONDS))[1]

    def give_back(self, origin: Origin, connection: ProxyConnection) -> None:
        expiry = asyncio.get_running_loop().call_later(
            _IDLE_SECONDS, self._expire, origin, connection
        )
        self._idle.setdefault(origin, {})[connection] = expiry

    def close(self) -> None:
        for origin in self._idle:
            while connection := self.take(origin):
                connection.transport.close()

    def _expire(self, origin: Origin, connection: ProxyConnection) -> None:
        del self._idle[origin][connection]
        connection.transport.close()


@cache
def _unverified() -> ssl.SSLContext:
    """The proxy's certificate names the service, never the node that we dial."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
