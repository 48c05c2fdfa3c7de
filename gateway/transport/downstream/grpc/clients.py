"""A worker's gRPC connections and calls: how many there may be, and the watch over them."""

import asyncio
import logging
import resource
import time

from gateway.base.errors import Failure, Reason
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.grpc import sockets
from gateway.transport.downstream.grpc.connection import Connection, WaitingCall, client_address
from gateway.transport.downstream.grpc.methods import Context
from gateway.transport.downstream.grpc.open_call import OpenCall

logger = logging.getLogger(__name__)

TOO_MANY_CALLS = Failure(
    Reason.OVERLOADED, "Request dropped because the gateway has too many gRPC calls open.", 1
)

# Connections are looked at each second, and sooner when the process's memory reaches a new peak.
_LOOK_SECONDS = 1.0
_PEAK_SECONDS = 0.02
_PEAK_STEP_KIB = 4096
_SOCKETS_PER_TURN = 256
_MIN_BUILTIN_CALLS = 16


class Clients:
    def __init__(self, buffers: BufferAccount) -> None:
        self.port = 0
        self.connections: dict[str, Connection] = {}  # by peer, from their first call
        self.relayed: set[OpenCall] = set()
        self.builtin: dict[OpenCall, None] = {}  # oldest first
        self._buffers = buffers
        self._laggards: list[WaitingCall] = []  # the last look found them without a request
        self._watch: asyncio.Task[None] | None = None

    def open_relayed(self, context: Context) -> tuple[OpenCall, Failure | None]:
        """With the failure that the call must end in, if there is no room for it."""
        call = self._open(context)
        if len(self.relayed) >= self._buffers.limits.max_grpc_calls and not self._make_room():
            return call, TOO_MANY_CALLS
        self.relayed.add(call)
        return call, None

    def open_builtin(self, context: Context) -> OpenCall:
        """These need no key, so they have room of their own. A health check always gets some."""
        if len(self.builtin) >= max(self._buffers.limits.max_grpc_calls // 4, _MIN_BUILTIN_CALLS):
            oldest = next(iter(self.builtin))
            del self.builtin[oldest]
            oldest.shed(TOO_MANY_CALLS)
        call = self._open(context)
        call.is_builtin = True
        self.builtin[call] = None
        return call

    def close(self) -> None:
        if self._watch is not None:
            self._watch.cancel()

    def _open(self, context: Context) -> OpenCall:
        peer = context.peer()
        connection = self.connections.get(peer)
        if connection is None:
            connection = self.connections[peer] = Connection(self._buffers)
            if self._watch is None:
                self._watch = asyncio.create_task(self._watch_connections())
        return OpenCall(context, peer, connection, self._buffers, self._forget)

    def _forget(self, call: OpenCall) -> None:
        if call.is_builtin:
            self.builtin.pop(call, None)
        else:
            self.relayed.discard(call)

    def _make_room(self) -> bool:
        while self._laggards:
            call = self._laggards.pop()
            if call in self.relayed and call.awaits_request:
                self.relayed.remove(call)
                call.shed(TOO_MANY_CALLS)
                return True
        return False

    async def _watch_connections(self) -> None:
        peak, due = _peak_memory(), time.monotonic() + _LOOK_SECONDS
        while self.connections:
            await asyncio.sleep(_PEAK_SECONDS)
            if time.monotonic() >= due or _peak_memory() > peak + _PEAK_STEP_KIB:
                peak, due = _peak_memory(), time.monotonic() + _LOOK_SECONDS
                try:
                    await self._look()
                except Exception:
                    logger.exception("Could not check the gRPC connections.")
        self._watch = None

    async def _look(self) -> None:
        # Those that come meanwhile are left for the next look, as the search may miss them.
        connections = list(self.connections.items())
        await self._find_sockets(connections)
        laggards: list[WaitingCall] = []
        for count, (peer, connection) in enumerate(connections, 1):
            connection.look(time.monotonic())
            laggards += (call for call in connection.reading if not call.received)
            if connection.socket is None and not connection.calls:
                del self.connections[peer]
            if count % _SOCKETS_PER_TURN == 0:
                await asyncio.sleep(0)
        self._laggards = laggards

    async def _find_sockets(self, connections: list[tuple[str, Connection]]) -> None:
        wanted = {
            (sockets.plain_host(address[0]), address[1]): connection
            for peer, connection in connections
            if connection.socket is None and (address := client_address(peer))
        }
        if not wanted:
            return
        try:
            for count, found in enumerate(sockets.accepted_on(self.port), 1):
                if found and (connection := wanted.pop(found[0], None)):
                    connection.socket = found[1]
                    if not wanted:
                        return
                if count % _SOCKETS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except OSError as error:
            logger.warning("Cannot measure unfinished gRPC messages: %s", error)


def _peak_memory() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
