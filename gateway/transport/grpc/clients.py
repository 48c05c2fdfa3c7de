"""A worker's gRPC connections and calls: how many there may be, and how much memory they may take.

One task samples every connection each second. Large messages can fill memory faster than that, so
the task also watches the process's size. For a short while after it has grown, the connections
that are being read are sampled every few milliseconds.

Memory is under pressure after a request was shed, or after the process grew with half of the
budget in use. grpcio cannot pause a read that has begun. So under pressure a new call's first read
waits for the next sample, and if its message then proves large, until few other large ones are
being read.
"""

import asyncio
import logging
import time
from typing import NamedTuple

from gateway.base.errors import Failure, Reason
from gateway.config.schema import MIB
from gateway.transport.grpc.connection import (
    GrpcConnection,
    OpenCall,
    accepted_on,
    client_address,
    plain_host,
)
from gateway.transport.grpc.methods import Context
from gateway.transport.memory import BufferAccount, resident_bytes, return_freed_memory

logger = logging.getLogger(__name__)

TOO_MANY_CALLS = Failure(
    Reason.OVERLOADED, "Request dropped because the gateway has too many gRPC calls open.", 1
)

_SAMPLE_SECONDS = 1.0
_GROWTH = 4 * MIB
_CALM_SECONDS, _ALERT_SECONDS = 0.02, 0.002
_ALERT_FOR_SECONDS = 0.25
_TRIM_SECONDS = 0.05
_PAUSE_PER_SOCKET = 0.00005  # several times what it costs to sample one
_LARGE_READS = 2
_MAX_PERMIT_WAIT = 5.0
_SOCKETS_PER_TURN = 256
_MIN_BUILTIN_CALLS = 16


class _Permit(NamedTuple):
    """A call that waits for permission to read its first message."""

    granted: asyncio.Future[None]
    connection: GrpcConnection
    since: float


class Clients:
    def __init__(self, buffers: BufferAccount) -> None:
        self.port = 0
        self.connections: dict[str, GrpcConnection] = {}  # by peer, from their first call
        self.relayed: set[OpenCall] = set()
        self.builtin: dict[OpenCall, None] = {}  # oldest first
        self._buffers = buffers
        self._silent_calls: list[OpenCall] = []  # still without a request at the last sample
        self._pressure_until = 0.0  # 0 while memory is not under pressure
        self._permits: list[_Permit] = []
        self._watch: asyncio.Task[None] | None = None

    def open_relayed(self, context: Context) -> tuple[OpenCall, Failure | None]:
        """Also returns the failure that the call must end in, if there is no room for it."""
        call = self._open(context)
        if len(self.relayed) >= self._buffers.limits.max_grpc_calls and not self._make_room():
            return call, TOO_MANY_CALLS
        self.relayed.add(call)
        if self._pressure_until:
            call.read_permit = asyncio.get_running_loop().create_future()
            self._permits.append(_Permit(call.read_permit, call.connection, time.monotonic()))
        return call, None

    def open_builtin(self, context: Context) -> OpenCall:
        """Built-in methods need no key, so they have their own limit. The oldest call gives way."""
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
            connection = self.connections[peer] = GrpcConnection(self._buffers)
            if self._watch is None:
                self._watch = asyncio.create_task(self._watch_connections())
        connection.calls += 1
        call = OpenCall(context, peer, connection, self._buffers, self._forget)
        context.add_done_callback(call.on_done)
        return call

    def _forget(self, call: OpenCall) -> None:
        call.connection.calls -= 1
        if call.is_builtin:
            self.builtin.pop(call, None)
        else:
            self.relayed.discard(call)

    def _make_room(self) -> bool:
        """End one call that holds a place without having sent its request."""
        while self._silent_calls:
            call = self._silent_calls.pop()
            if call in self.relayed and call.awaits_request:
                self.relayed.remove(call)
                call.shed(TOO_MANY_CALLS)
                return True
        return False

    async def _watch_connections(self) -> None:
        buffers, memory = self._buffers, resident_bytes() or 0
        due, pause = time.monotonic() + _SAMPLE_SECONDS, _CALM_SECONDS
        shed, alert_until, trimmed_at = buffers.requests_shed, 0.0, 0.0
        while self.connections:
            await asyncio.sleep(pause)
            now, pause = time.monotonic(), _CALM_SECONDS
            has_grown = (resident_bytes() or 0) > memory + _GROWTH
            is_half_full = 2 * buffers.request_bytes > buffers.max_request_bytes
            if shed != buffers.requests_shed or (has_grown and is_half_full):
                shed, self._pressure_until = buffers.requests_shed, now + _ALERT_FOR_SECONDS
            if has_grown or self._pressure_until:
                alert_until = now + _ALERT_FOR_SECONDS
            if is_due := now >= due:
                due = now + _SAMPLE_SECONDS
            elif now >= alert_until:
                continue
            if self._pressure_until and now > trimmed_at + _TRIM_SECONDS:
                # Otherwise new messages would fill freed memory, and not show as growth.
                return_freed_memory()
                trimmed_at = now
            memory = resident_bytes() or 0
            # Connections that open during the sample wait for the next, as it may miss them.
            waiting = {permit.connection for permit in self._permits}
            connections = [
                (peer, connection)
                for peer, connection in self.connections.items()
                if is_due or connection.reading or connection in waiting
            ]
            if now < alert_until:
                pause = _ALERT_SECONDS + len(connections) * _PAUSE_PER_SOCKET
            try:
                await self._sample(connections)
            except Exception:
                logger.exception("Could not check the gRPC connections.")
            self._give_permits(now, [connection for _, connection in connections])
        self._watch, self._pressure_until = None, 0.0

    def _give_permits(self, now: float, connections: list[GrpcConnection]) -> None:
        if now > self._pressure_until:
            self._pressure_until = 0.0
        busy = sum(len(c.reading) for c in connections if c.bulk_at > now - _MAX_PERMIT_WAIT)
        permits, self._permits = self._permits, []
        for permit in permits:
            granted, connection, since = permit
            if self._pressure_until and now - since < _MAX_PERMIT_WAIT and not granted.done():
                is_large = connection.bulk_at > since
                if since > now or (is_large and busy >= _LARGE_READS):
                    self._permits.append(permit)
                    continue
                busy += is_large
            if not granted.done():
                granted.set_result(None)

    async def _sample(self, connections: list[tuple[str, GrpcConnection]]) -> None:
        await self._find_sockets(connections)
        silent: list[OpenCall] = []
        for count, (peer, connection) in enumerate(connections, 1):
            connection.sample(time.monotonic())
            silent += (call for call in connection.reading if not call.received)
            if connection.socket is None and not connection.calls:
                del self.connections[peer]
            if count % _SOCKETS_PER_TURN == 0:
                await asyncio.sleep(0)
        self._silent_calls = silent

    async def _find_sockets(self, connections: list[tuple[str, GrpcConnection]]) -> None:
        wanted = {
            (plain_host(address[0]), address[1]): connection
            for peer, connection in connections
            if connection.socket is None and (address := client_address(peer))
        }
        if not wanted:
            return
        try:
            for count, found in enumerate(accepted_on(self.port), 1):
                if found and (connection := wanted.pop(found[0], None)):
                    connection.socket = found[1]
                    if not wanted:
                        return
                if count % _SOCKETS_PER_TURN == 0:
                    await asyncio.sleep(0)
        except OSError as error:
            logger.warning("Cannot measure unfinished gRPC messages: %s", error)
