"""The event loop's own transports. The only engine that does TLS."""

import asyncio
import logging
import socket
import ssl

logger = logging.getLogger(__name__)

_TLS_HANDSHAKE_SECONDS = 10.0


class UvloopEngine:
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
