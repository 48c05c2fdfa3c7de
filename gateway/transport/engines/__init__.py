"""Engines move a connection's bytes. docs/servers.md describes how to add one."""

import asyncio
import logging
import socket
import ssl
from importlib.metadata import entry_points
from typing import Protocol

from gateway.base.errors import UserError
from gateway.transport.engines.socketify import SocketifyEngine

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "serve_gateway.engines"
_TLS_HANDSHAKE_SECONDS = 10.0


class Engine(Protocol):
    def attach(self, sock: socket.socket, protocol: asyncio.Protocol) -> None:
        """Take over an accepted socket, and drive `protocol` as an asyncio transport would."""


class UvloopEngine:
    """The event loop's own transports. This is the only engine that does TLS."""

    def __init__(self) -> None:
        self._attaching: set[asyncio.Task[None]] = set()

    def attach(
        self, sock: socket.socket, protocol: asyncio.Protocol, tls: ssl.SSLContext | None = None
    ) -> None:
        task = asyncio.create_task(self._attach(sock, protocol, tls))
        self._attaching.add(task)
        task.add_done_callback(self._attaching.discard)

    @staticmethod
    async def _attach(
        sock: socket.socket, protocol: asyncio.Protocol, tls: ssl.SSLContext | None
    ) -> None:
        try:
            await asyncio.get_running_loop().connect_accepted_socket(
                lambda: protocol,
                sock,
                ssl=tls,
                ssl_handshake_timeout=_TLS_HANDSHAKE_SECONDS if tls else None,
            )
        except OSError as error:
            logger.debug("A client's connection ended before it was set up: %r", error)
            sock.close()
            protocol.connection_lost(error)


def create(name: str, tls: bool) -> tuple[Engine, str]:
    """The engine, and a phrase that says which it is and why."""
    if tls and name not in ("auto", "uvloop"):
        raise UserError(f"The {name} engine cannot do TLS; use --engine auto or uvloop.")
    if name == "uvloop":
        return UvloopEngine(), "uvloop, as asked"
    if tls:
        return UvloopEngine(), "uvloop, because TLS is on"
    if name in ("auto", "socketify"):
        try:
            why = "the default" if name == "auto" else "as asked"
            return SocketifyEngine(), f"socketify, {why}"
        except OSError as error:
            if name == "auto":
                return UvloopEngine(), f"uvloop, because socketify does not load: {error}"
            raise UserError(f"socketify does not load ({error}); use --engine uvloop.") from None
    plugins = entry_points(group=ENTRY_POINT_GROUP)
    if name not in plugins.names:
        known = ", ".join(["auto", "socketify", "uvloop", *sorted(plugins.names)])
        raise UserError(f"There is no engine called {name}; choose one of {known}.")
    return plugins[name].load()(), f"{name}, a plug-in"
