"""The gRPC listener. Its methods come from the table, and change without a restart."""

import asyncio
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import grpc

from gateway.config.schema import Tls
from gateway.errors import UserError
from gateway.request import Handler
from gateway.transport.budget import Budget
from gateway.transport.grpc.builtin import BuiltinServices, Directory
from gateway.transport.grpc.call import GrpcCall, make_request

# A grpcio server takes up one new call in each round trip to its polling thread. With the
# connections spread over several, calls arrive in batches and share their writes to the link.
_SERVERS = 8


class GrpcServer(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, handler: Handler, directory: Directory, budget: Budget) -> None:
        self._handler = handler
        self._directory = directory
        self._budget = budget
        self._servers: list[Any] = []
        self._certificates: Any = None
        self._wants_client_certificate = False
        self._handlers: dict[str, Any] = {}
        self._problem: str | None = None
        self.set_services({"error": "Route table is not populated yet."}, False)

    def set_services(self, services: Mapping[str, Any], with_reflection: bool) -> None:
        methods = services.get("methods", {})
        builtin = BuiltinServices(self._directory, methods, services.get("files", ()))
        relays = {path: self._relay(path, shape) for path, shape in methods.items()}
        self._handlers = relays | builtin.handlers(with_reflection)
        self._problem = services.get("error")

    def set_certificates(self, tls: Tls) -> None:
        """New connections use these; open ones carry on."""
        pair = (Path(tls.key).read_bytes(), Path(tls.cert).read_bytes())
        authority = Path(tls.client_ca).read_bytes() if tls.client_ca else None
        self._certificates = grpc.ssl_server_certificate_configuration([pair], authority)
        self._wants_client_certificate = authority is not None

    async def start(self, address: str) -> None:
        limits = self._budget.limits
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
        for _ in range(_SERVERS):
            server = grpc.aio.server(handlers=[self], options=list(options.items()))
            self._listen(server, address)
            await server.start()
            self._servers.append(server)

    async def stop(self, timeout: float) -> None:
        """Send GOAWAY, and give open calls `timeout` seconds."""
        await asyncio.gather(*(server.stop(timeout) for server in self._servers))

    def _listen(self, server: Any, address: str) -> None:
        try:
            if self._certificates is None:
                server.add_insecure_port(address)
            else:
                credentials = grpc.dynamic_ssl_server_credentials(
                    self._certificates, lambda: self._certificates, self._wants_client_certificate
                )
                server.add_secure_port(address, credentials)
        except RuntimeError:
            raise UserError(f"Cannot listen on {address}; choose another --grpc-port.") from None

    def service(self, handler_call_details: Any) -> Any:
        handler = self._handlers.get(handler_call_details.method)
        if handler is None and self._problem is not None:
            return grpc.stream_unary_rpc_method_handler(self._unavailable)
        return handler

    async def _unavailable(self, _requests: Any, context: Any) -> None:
        await context.abort(grpc.StatusCode.UNAVAILABLE, self._problem or "")

    def _relay(self, path: str, shape: Mapping[str, Any]) -> Any:
        client_streams, server_streams = shape["client_streams"], shape["server_streams"]

        async def relay(_requests: Any, context: Any) -> bytes | None:
            request = make_request(path, context, self._certificates is not None)
            call = GrpcCall(self._budget, request, context)
            response = await call.run(self._handler, client_streams, server_streams)
            return None if server_streams else response

        # Declared as reading a stream, or grpcio would take in the message before we can refuse.
        if server_streams:
            return grpc.stream_stream_rpc_method_handler(relay)
        return grpc.stream_unary_rpc_method_handler(relay)
