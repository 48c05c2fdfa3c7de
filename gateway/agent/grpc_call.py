"""gRPC calls of all four shapes, parsed with the application's own message classes."""

import asyncio
import importlib
import inspect
from collections.abc import AsyncIterator, Mapping
from functools import cache
from operator import attrgetter
from typing import Any

import grpc
import msgpack
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.grpc_util import RayServegRPCContext, gRPCInputStream
from starlette.concurrency import iterate_in_threadpool

from ..wire import messages
from .call import Call
from .host import GRPC

# Clients reject a status whose trailers pass 8 KiB, and details are percent-encoded on the way.
_MAX_DETAILS = 4096
_CUT_MARK = "... [truncated]"

_pack = msgpack.Packer().pack  # for the user's loop alone


@cache
def _message_class(module: str, name: str) -> Any:
    return attrgetter(name)(importlib.import_module(module))


def _shorten(details: str) -> str:
    room = _MAX_DETAILS - len(_CUT_MARK)
    used, fits = 0, 0
    for character in details:
        plain = " " <= character <= "~" and character != "%"
        used += 1 if plain else 3 * len(character.encode(errors="replace"))
        fits += used <= room
        if used > _MAX_DETAILS:
            return details[:fits] + _CUT_MARK
    return details


class _Caller:
    """Stands in for the server's context, which Serve's own context is made from."""

    def __init__(self, call: Call) -> None:
        self._call = call

    def invocation_metadata(self) -> list[tuple[str, str | bytes]]:
        return [
            (name.decode(), value if name.endswith(b"-bin") else value.decode())
            for name, value in self._call.headers
        ]

    def trailing_metadata(self) -> list[tuple[str, str]]:
        return [("request_id", self._call.metadata.request_id)]

    def auth_context(self) -> dict[str, list[bytes]]:
        return {name: list(values) for name, values in self._call.extra.get("auth", {}).items()}

    def peer(self) -> Any:
        return self._call.extra["peer"]

    def peer_identities(self) -> Any:
        return self._call.extra.get("identities")

    def peer_identity_key(self) -> Any:
        return self._call.extra.get("identity_key")

    def code(self) -> None:
        return None

    def details(self) -> str:
        return ""


class GrpcCall(Call):
    protocol = GRPC
    _compression = None
    _input_cancelled: asyncio.Event | None = None

    def prepare(self) -> Any:
        metadata = self.metadata
        metadata._http_method = ""
        metadata.call_method = self.head[0].rpartition("/")[2]
        metadata.grpc_context = RayServegRPCContext(_Caller(self))
        return metadata.grpc_context

    async def serve(self) -> None:
        self._head = (200, ())  # It says nothing, so it waits for the first output.
        try:
            # Only registered methods: Serve itself would call any attribute of the deployment.
            method = self.services.grpc_methods.get(self.head[0])
            if method is None:
                await self._finish(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
            else:
                await self._call(method)
        except Exception as error:
            code, details = grpc.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"
            if self.metadata.grpc_context.code() not in (None, grpc.StatusCode.OK):
                details = str(error)
            else:
                self.metadata.grpc_context.set_code(None)
            if isinstance(error, BackPressureError):
                code, details = grpc.StatusCode.RESOURCE_EXHAUSTED, error.message
            elif isinstance(error, DeploymentUnavailableError):
                code, details = grpc.StatusCode.UNAVAILABLE, error.message
            await self._finish(code, details)
            raise

    def hang_up(self, interrupt: bool) -> None:
        if self._input_cancelled is not None:
            self._input_cancelled.set()
        super().hang_up(interrupt)

    async def _call(self, method: Mapping[str, Any]) -> None:
        host = self.services.host
        request_class = _message_class(*method["request_class"])
        if method["client_streams"]:
            self._input_cancelled = asyncio.Event()
            requests = self._requests(request_class)
            argument = gRPCInputStream(requests, cancel_event=self._input_cancelled)
        elif record := await self.read_record():
            argument = request_class.FromString(record[1])
        else:
            raise ValueError("The call ended before its request had arrived.")
        handler = host.wrapper.get_user_method_info(self.metadata.call_method)
        context = self.metadata.grpc_context
        keywords = {"grpc_context": context} if handler.takes_grpc_context_kwarg else {}

        if method["server_streams"]:
            await self._stream(handler.callable(argument, **keywords))
            await self._finish(grpc.StatusCode.OK, "")
        else:
            result = await host.call_method(host.wrapper, self.metadata, (argument,), keywords)
            await self._finish(grpc.StatusCode.OK, "", self._encode(result))

    async def _requests(self, message_class: Any) -> AsyncIterator[Any]:
        while record := await self.read_record():
            yield message_class.FromString(record[1])

    async def _stream(self, results: Any) -> None:
        if inspect.iscoroutine(results):
            results = await results
        if inspect.isasyncgen(results):
            try:
                async for result in results:
                    await self.write(self._encode(result), True)
            except asyncio.CancelledError as cancelled:
                # The generator may be paused at a yield. It sees the cancel all the same.
                await results.athrow(cancelled)
                raise
        elif not inspect.isgenerator(results):
            raise TypeError(f"{self.metadata.call_method} must return a generator.")
        elif self.services.host.wrapper._run_sync_methods_in_threadpool:
            async for result in iterate_in_threadpool(results):
                await self.write(self._encode(result), True)
        else:
            for result in results:
                await self.write(self._encode(result), True)

    def _encode(self, message: Any) -> bytes:
        data = messages.encode(messages.BINARY, message.SerializeToString())
        compression = self.metadata.grpc_context._compression
        if compression != self._compression:
            self._compression = compression
            return messages.encode(messages.COMPRESSION, bytes([compression or 0])) + data
        return data

    async def _finish(self, code: grpc.StatusCode, details: str, message: bytes = b"") -> None:
        context = self.metadata.grpc_context
        self.status = (context.code() or code).name
        details = _shorten(context.details() or details)
        status = _pack((self.status, details, context.trailing_metadata()))
        await self.write(message + messages.encode(messages.STATUS, status), False)
