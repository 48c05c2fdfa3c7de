"""The gRPC listener. Its methods come from the table, and change without a restart."""

import asyncio
import resource
from collections.abc import Awaitable
from typing import Any

import grpc

from gateway.base import addresses
from gateway.base.certificates import Certificate
from gateway.base.errors import UserError
from gateway.base.stream import Handler
from gateway.config.schema import Limits
from gateway.control.records import GrpcMethod, GrpcServices
from gateway.transport.grpc import trial
from gateway.transport.grpc.aio import AioListener
from gateway.transport.grpc.builtin import AppDirectory, BuiltinServices
from gateway.transport.grpc.call import GrpcDownstream, make_request
from gateway.transport.grpc.clients import Clients
from gateway.transport.grpc.methods import (
    Context,
    FindMethod,
    GrpcListener,
    Method,
    Options,
    set_status,
)
from gateway.transport.memory import BufferAccount

# What a client may send on a call before the gateway asks for a message.
_READ_AHEAD = 64 * 1024
_MAX_CONNECTIONS = 4096
_IDLE_SECONDS = 90
_MIN_PING_SECONDS = 20
_LARGEST = 2**31 - 2  # one more means no limit to grpcio


def server_options(limits: Limits) -> dict[str, int]:
    """The limits that grpcio enforces itself. They are fixed when the listener starts."""
    ping = _milliseconds(max(limits.stall_timeout, _MIN_PING_SECONDS))
    return {
        "grpc.so_reuseport": 1,
        "grpc.enable_channelz": 0,
        "grpc.max_receive_message_length": limits.max_grpc_message,
        "grpc.max_send_message_length": limits.max_grpc_message,
        "grpc.per_message_decompression": 0,  # `OpenCall` inflates, within our limits
        "grpc.max_metadata_size": limits.max_header_bytes,
        "grpc.absolute_max_metadata_size": limits.max_header_bytes,
        # With its probe, grpcio lets each call send megabytes that nobody has asked for.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": _READ_AHEAD,
        "grpc.max_concurrent_streams": min(2 * limits.max_grpc_calls + 64, _LARGEST),
        "grpc.max_allowed_incoming_connections": _max_connections(limits),
        "grpc.server_handshake_timeout_ms": _milliseconds(limits.header_timeout),
        "grpc.max_connection_idle_ms": _milliseconds(limits.keep_alive or _IDLE_SECONDS),
        # Clients reconnect now and then, so that new gateways get their share. Calls finish.
        "grpc.max_connection_age_ms": _milliseconds(limits.grpc_connection_age),
        # A quiet stream may stay for as long as its client answers pings.
        "grpc.keepalive_time_ms": ping,
        "grpc.keepalive_timeout_ms": ping,
        "grpc.http2.ping_timeout_ms": ping,
        "grpc.http2.max_pings_without_data": 0,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 10_000,
    }


def _max_connections(limits: Limits) -> int:
    """At most half of the descriptors that HTTP leaves."""
    descriptors, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    share = descriptors // 8 if descriptors != resource.RLIM_INFINITY else _MAX_CONNECTIONS
    return min(limits.max_connections or _MAX_CONNECTIONS, share, _LARGEST)


def _milliseconds(seconds: float) -> int:
    return max(int(min(seconds * 1000, _LARGEST)), 1)


class GrpcServer:
    def __init__(self, handler: Handler, directory: AppDirectory, buffers: BufferAccount) -> None:
        self._handler = handler
        self._directory = directory
        self._buffers = buffers
        self._loop = asyncio.get_running_loop()
        self.clients = Clients(buffers)
        self.warning: str | None = None  # for the status, once it has started
        self._listener: GrpcListener
        self._services: tuple[GrpcServices, bool] | None = None
        self._certificates: Any = None
        self._wants_client_certificate = False
        self._methods: dict[str, Method] = {}
        self._problem: str | None = None
        self.set_services(GrpcServices(error="Route table is not populated yet."), False)

    def set_services(self, services: GrpcServices, with_reflection: bool) -> None:
        if (services, with_reflection) == self._services:
            return
        self._services = services, with_reflection
        own = BuiltinServices(self._directory, self.clients, services).methods(with_reflection)
        relays = {path: self._relay(path, shape) for path, shape in services.methods.items()}
        # As on Serve's proxy, an application's own health service is called, but not its `Healthz`.
        self._methods = own | relays | {p: own[p] for p in own if p.startswith("/ray.serve.")}
        self._problem = services.error

    def set_certificates(self, certificate: Certificate) -> None:
        """New connections use these; open ones carry on."""
        pair, authority = (certificate.key, certificate.cert), certificate.client_ca
        self._certificates = grpc.ssl_server_certificate_configuration([pair], authority)
        self._wants_client_certificate = authority is not None

    async def start(self, address: str) -> None:
        self.clients.port = addresses.split(address)[1]
        self._listener = await self._make_listener(self._find, server_options(self._buffers.limits))
        try:
            self._listener.bind(address, self._credentials())
        except RuntimeError:
            raise UserError(f"Cannot listen on {address}; choose another --grpc-port.") from None
        await self._listener.start()

    async def stop(self, timeout: float) -> None:
        """Send GOAWAY, and give open calls `timeout` seconds."""
        await self._listener.stop(timeout)
        self.clients.close()

    async def _make_listener(self, find: FindMethod, options: Options) -> GrpcListener:
        if problem := await asyncio.to_thread(trial.find_problem):
            self.warning = (
                f"This grpcio ({grpc.__version__}) lacks a private name as the gateway knows it, "
                f"so gRPC runs on the slower grpc.aio: {problem}."
            )
            return AioListener(find, options)
        from gateway.transport.grpc.core import CoreListener

        return CoreListener(find, options)

    def _credentials(self) -> grpc.ServerCredentials | None:
        if self._certificates is None:
            return None
        return grpc.dynamic_ssl_server_credentials(
            self._certificates, lambda: self._certificates, self._wants_client_certificate
        )

    def _find(self, path: str) -> Method | None:
        method = self._methods.get(path)
        if method is None and self._problem is not None:
            return Method(self._unavailable, False)
        return method

    async def _unavailable(self, context: Context) -> bytes:
        set_status(context, grpc.StatusCode.UNAVAILABLE, self._problem or "")
        return b""

    def _relay(self, path: str, shape: GrpcMethod) -> Method:
        client_streams, server_streams = shape.client_streams, shape.server_streams
        may_be_quiet = client_streams and server_streams
        # Raw bytes may be a compressed file, which must arrive as it was sent.
        inflates = shape.request_class != ("builtins", "bytes")

        def relay(context: Context) -> Awaitable[bytes | None]:
            call, refusal = self.clients.open_relayed(context)
            call.may_be_quiet, call.inflates = may_be_quiet, inflates
            request = make_request(path, call, self._certificates is not None)
            downstream = GrpcDownstream(self._buffers, self._loop, request, call, server_streams)
            return downstream.run(self._handler, client_streams, refusal)

        return Method(relay, server_streams)
