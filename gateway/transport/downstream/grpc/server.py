"""The gRPC listener. Its methods come from the table, and change without a restart."""

import logging
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

import grpc

from gateway.base.errors import UserError
from gateway.base.stream import Handler
from gateway.config.schema import Tls
from gateway.control.records import GrpcMethod, GrpcServices
from gateway.transport.buffers import BufferAccount
from gateway.transport.downstream.grpc.aio import AioListener
from gateway.transport.downstream.grpc.builtin import BuiltinServices, Directory
from gateway.transport.downstream.grpc.call import GrpcDownstream, make_request
from gateway.transport.downstream.grpc.methods import (
    Context,
    FindMethod,
    GrpcListener,
    Method,
    Options,
    set_status,
)

logger = logging.getLogger(__name__)


class GrpcServer:
    def __init__(self, handler: Handler, directory: Directory, buffers: BufferAccount) -> None:
        self._handler = handler
        self._directory = directory
        self._buffers = buffers
        self._listener: GrpcListener
        self._certificates: Any = None
        self._wants_client_certificate = False
        self._methods: dict[str, Method] = {}
        self._problem: str | None = None
        self.set_services(GrpcServices(error="Route table is not populated yet."), False)

    def set_services(self, services: GrpcServices, with_reflection: bool) -> None:
        methods = services.methods
        builtin = BuiltinServices(self._directory, methods, services.files)
        relays = {path: self._relay(path, shape) for path, shape in methods.items()}
        own = builtin.methods(with_reflection)
        # As on Serve's proxy, an application's own health service is called, but not its `Healthz`.
        self._methods = own | relays | {p: own[p] for p in own if p.startswith("/ray.serve.")}
        self._problem = services.error

    def set_certificates(self, tls: Tls) -> None:
        """New connections use these; open ones carry on."""
        pair = (Path(tls.key).read_bytes(), Path(tls.cert).read_bytes())
        authority = Path(tls.client_ca).read_bytes() if tls.client_ca else None
        self._certificates = grpc.ssl_server_certificate_configuration([pair], authority)
        self._wants_client_certificate = authority is not None

    async def start(self, address: str) -> None:
        limits = self._buffers.limits
        options = {
            "grpc.so_reuseport": 1,
            "grpc.enable_channelz": 0,
            "grpc.max_receive_message_length": limits.max_grpc_message,
            "grpc.max_send_message_length": limits.max_grpc_message,
            "grpc.max_metadata_size": limits.max_header_bytes,
            "grpc.absolute_max_metadata_size": limits.max_header_bytes,
            # Clients reconnect now and then, so that new gateways get their share. Calls finish.
            "grpc.max_connection_age_ms": int(limits.grpc_connection_age * 1000),
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 10_000,
        }
        self._listener = _make_listener(self._find, list(options.items()))
        try:
            self._listener.bind(address, self._credentials())
        except RuntimeError:
            raise UserError(f"Cannot listen on {address}; choose another --grpc-port.") from None
        await self._listener.start()

    async def stop(self, timeout: float) -> None:
        """Send GOAWAY, and give open calls `timeout` seconds."""
        await self._listener.stop(timeout)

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

        def relay(context: Context) -> Awaitable[bytes | None]:
            request = make_request(path, context, self._certificates is not None)
            call = GrpcDownstream(self._buffers, request, context)
            return call.run(self._handler, client_streams, server_streams)

        return Method(relay, server_streams)


def _make_listener(find: FindMethod, options: Options) -> GrpcListener:
    try:
        from gateway.transport.downstream.grpc.core.listener import CoreListener

        return CoreListener(find, options)
    except (ImportError, AttributeError, TypeError) as error:
        logger.warning(
            "gRPC runs on the slower grpc.aio, because the core of grpcio %s has changed: %s",
            grpc.__version__,
            error,
        )
        return AioListener(find, options)
