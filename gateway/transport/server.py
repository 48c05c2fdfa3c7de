"""The HTTP listener. It accepts connections, hands them to an engine, and drains them at a stop.

One timer checks every connection's time limits each second, so that no request needs its own.
"""

import asyncio
import contextlib
import logging
import resource
import socket
import ssl
import time
from collections.abc import Callable
from email.utils import formatdate

from gateway.base.errors import Failure
from gateway.base.stream import Handler, Headers
from gateway.transport.buffers import ParseQueue, WriteBatch
from gateway.transport.engines import Engine, UvloopEngine
from gateway.transport.http1.connection import HttpConnection
from gateway.transport.http2.connection import Http2Connection
from gateway.transport.memory import BufferAccount

logger = logging.getLogger(__name__)

# Workers share the socket, so each accepts only a few at a time and leaves the rest to the others.
_ACCEPTS_PER_TURN = 8
# At a stop, a connection must be idle for this long, as its next request may be on the way.
_IDLE_GRACE = 1.0
# Each connection costs memory beside what the account counts, so their number needs a bound too.
_MAX_CONNECTIONS = 20_000
_TICK_SECONDS = 1.0
_CHECKS_PER_TURN = 1000

ClientConnection = HttpConnection | Http2Connection


def _descriptors_for_clients() -> int:
    """Most of what the process may open. The rest is for links, gRPC and files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
        soft = hard
    return soft - min(soft // 4, 8192)


class HttpServer:
    def __init__(
        self,
        sock: socket.socket,
        engine: Engine,
        handler: Handler,
        buffers: BufferAccount,
        on_refusal: Callable[[Failure], None],
        open_requests: Callable[[], int],
    ) -> None:
        self.handler = handler
        self.buffers = buffers
        self.writes = WriteBatch(open_requests)
        self.parse_queue = ParseQueue()
        self.on_refusal = on_refusal
        self.tls: ssl.SSLContext | None = None
        self.keep_alive = 90.0
        self.draining = False
        self.common_headers: Headers = ()  # of every response
        self.common_lines = b""  # the same, as HTTP/1.1 writes them
        self.connections: set[ClientConnection] = set()
        self._sock = sock
        self._engine = engine
        self._tls_engine = UvloopEngine()
        self._loop = asyncio.get_running_loop()
        self._default_max_connections = min(_descriptors_for_clients(), _MAX_CONNECTIONS)
        self._listening = self._accepting = self._warned_full = False
        sock.setblocking(False)

    def start(self) -> None:
        self._listening = True
        self._tick()

    def use_tls(self, context: ssl.SSLContext | None) -> None:
        """Ends plaintext connections, which may open before the table says to use HTTPS."""
        if context is not None and self.tls is None:
            for connection in list(self.connections):
                connection.shut_down()
        self.tls = context

    async def stop(self, timeout: float) -> None:
        """Stop listening, and give open requests `timeout` seconds."""
        self.draining = True
        deadline = time.monotonic() + timeout
        # Closing the socket would reset connections that the kernel has already let in.
        while self._listening and self._has_room() and self._accept_one():
            pass
        self._listening = False
        self._update_accepting()
        self._sock.close()
        while self.connections and (now := time.monotonic()) < deadline:
            for connection in list(self.connections):
                connection.close_if_idle(now - _IDLE_GRACE)
            await asyncio.sleep(0.05)
        for connection in list(self.connections):
            connection.shut_down()
        await asyncio.sleep(0.05)

    def forget(self, connection: ClientConnection) -> None:
        """Each connection calls this when it has ended."""
        self.connections.discard(connection)
        if not self._accepting:
            self._update_accepting()

    def _tick(self) -> None:
        if self._listening or self.connections:
            self._loop.call_later(_TICK_SECONDS, self._tick)
        date = formatdate(usegmt=True).encode()
        self.common_headers = ((b"date", date), (b"server", b"serve-gateway"))
        self.common_lines = b"".join(b"%s: %s\r\n" % header for header in self.common_headers)
        self._update_accepting()
        self._check(list(self.connections))

    def _check(self, connections: list[ClientConnection]) -> None:
        if rest := connections[_CHECKS_PER_TURN:]:
            self._loop.call_soon(self._check, rest)
        now = time.monotonic()
        for connection in connections[:_CHECKS_PER_TURN]:
            connection.check(now)

    def _has_room(self) -> bool:
        limit = self.buffers.limits.max_connections or self._default_max_connections
        return len(self.connections) < limit

    def _update_accepting(self) -> None:
        self._set_accepting(self._listening and self._has_room())

    def _set_accepting(self, accepting: bool) -> None:
        if accepting and not self._accepting:
            self._loop.add_reader(self._sock.fileno(), self._accept)
        elif self._accepting and not accepting:
            self._loop.remove_reader(self._sock.fileno())
        self._accepting = accepting

    def _accept(self) -> None:
        for _ in range(_ACCEPTS_PER_TURN):
            if not self._has_room():
                count = len(self.connections)
                self._pause_accepting(f"{count} are open, which is limits.max_connections")
                return
            if not self._accept_one():
                return

    def _accept_one(self) -> bool:
        try:
            sock, client = self._sock.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return False
        except OSError as error:
            self._pause_accepting(str(error))
            return False
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        scheme = "https" if self.tls else "http"
        connection = HttpConnection(self, sock.fileno(), scheme, client[:2], sock.getsockname()[:2])
        self.connections.add(connection)
        if self.tls:
            self._tls_engine.attach(sock, connection, self.tls)
        else:
            self._engine.attach(sock, connection)
        return True

    def _pause_accepting(self, why: str) -> None:
        self._set_accepting(False)
        if not self._warned_full:
            self._warned_full = True
            logger.warning("New connections wait until others close: %s.", why)
