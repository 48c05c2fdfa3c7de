"""Runs methods on `grpc.aio`, for a grpcio whose core is not what `core` expects."""

import asyncio
import contextlib
import logging
import math
from typing import Any

import grpc

from gateway.transport.grpc.methods import FindMethod, Method, Options, set_status

# A server takes up one new call in each round trip to its polling thread. With the connections
# spread over several, calls arrive in batches and share their writes to the link.
_SERVERS = 8
_CONNECTIONS = "grpc.max_allowed_incoming_connections"


class AioContext:
    """grpcio's context, with the `cancel` of `methods.Context`."""

    authority = ""
    cancels_writes = False

    def __init__(self, context: Any) -> None:
        self._context = context
        self._task = asyncio.current_task()
        self._is_cancelled = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._context, name)

    def cancel(self, code: grpc.StatusCode, details: str) -> None:
        if self._task is not None and not self._is_cancelled:
            self._is_cancelled = True
            set_status(self._context, code, details)
            self._task.cancel()

    async def run(self, method: Method) -> bytes | None:
        try:
            response = await method.serve(self)
            if self._is_cancelled:
                await asyncio.sleep(0)  # Takes the cancel here, so that the status can leave.
            return response
        except asyncio.CancelledError:
            if not self._is_cancelled:
                raise
            await _absorb_cancel()
            return None if method.server_streams else b""
        finally:
            self._task = None


async def _absorb_cancel() -> None:
    """A method that cancels its own call raises before its task's cancel has been delivered."""
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(0)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """grpcio logs a traceback for each client that leaves while its response is being sent."""
    return not record.getMessage().startswith("ExecuteBatchError raised in core")


class AioListener(grpc.GenericRpcHandler):  # type: ignore[misc]
    def __init__(self, find: FindMethod, options: Options) -> None:
        self._find = find
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_worth_logging)
        share = math.ceil(options[_CONNECTIONS] / _SERVERS)
        each = list({**options, _CONNECTIONS: share}.items())
        self._servers = [grpc.aio.server(handlers=[self], options=each) for _ in range(_SERVERS)]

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

        async def serve(_requests: Any, context: Any) -> bytes | None:
            return await AioContext(context).run(method)

        # Declared as reading a stream, or grpcio would take in the message first.
        if method.server_streams:
            return grpc.stream_stream_rpc_method_handler(serve)
        return grpc.stream_unary_rpc_method_handler(serve)
