"""Runs methods on `grpc.aio`, for a grpcio whose core is not what `core` expects."""

import asyncio
from typing import Any

import grpc

from gateway.transport.downstream.grpc.methods import Context, FindMethod, Options

# A server takes up one new call in each round trip to its polling thread. With the connections
# spread over several, calls arrive in batches and share their writes to the link.
_SERVERS = 8


class AioListener(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, find: FindMethod, options: Options) -> None:
        self._find = find
        self._servers = [grpc.aio.server(handlers=[self], options=options) for _ in range(_SERVERS)]

    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> None:
        for server in self._servers:
            if credentials is None:
                server.add_insecure_port(address)
            else:
                server.add_secure_port(address, credentials)

    async def start(self) -> None:
        for server in self._servers:
            await server.start()

    async def stop(self, timeout: float) -> None:
        await asyncio.gather(*(server.stop(timeout) for server in self._servers))

    def service(self, handler_call_details: Any) -> Any:
        method = self._find(handler_call_details.method)
        if method is None:
            return None

        async def serve(_requests: Any, context: Context) -> bytes | None:
            return await method.serve(context)

        # Declared as reading a stream, or grpcio would take in the message first.
        if method.server_streams:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)
