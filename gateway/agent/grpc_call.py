"""gRPC calls of all four shapes, parsed with the application's own message classes."""

import asyncio
import importlib
import inspect
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import aclosing, closing, suppress
from functools import cache
from operator import attrgetter
from typing import Any

import grpc
import msgpack

from ..wire import messages
from ..wire.frames import GrpcDetails
from .call import Call, MethodShape
from .threads import iterate_in_thread

# Clients reject a status whose trailers pass 8 KiB, and details are percent-encoded on the way.
_MAX_DETAILS = 4096
_CUT_MARK = "... [truncated]"
_OK = grpc.StatusCode.OK
_CODES = {code.value[0]: code for code in grpc.StatusCode}
_SERVER_FAULTS = frozenset({"UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"})
_PLAINTEXT = {"transport_security_type": [b"insecure"], "security_level": [b"TSI_SECURITY_NONE"]}

_pack = msgpack.Packer().pack  # not thread-safe, so only the user's loop calls it


@cache
def _parser(module: str, name: str) -> Callable[[bytes], Any]:
    """The name is a message class's, or that of a servicer's own deserializer."""
    found = attrgetter(name)(importlib.import_module(module))
    return getattr(found, "FromString", found)  # type: ignore[no-any-return]


def _packable(text: Any) -> str | bytes | None:
    if isinstance(text, str):
        return text.encode(errors="replace").decode()
    return text if isinstance(text, bytes) else None


def _pack_status(code: str, details: str, trailers: Sequence[Any]) -> bytes:
    try:
        return _pack((code, details, [(name, value) for name, value in trailers]))  # type: ignore[no-any-return]
    except (TypeError, ValueError, OverflowError):
        # The worker leaves out a trailer that holds None, and warns of it.
        pairs = [t if isinstance(t, tuple | list) and len(t) == 2 else (t, None) for t in trailers]
        trailers = [(_packable(name), _packable(value)) for name, value in pairs]
        return _pack((code, _packable(details), trailers))  # type: ignore[no-any-return]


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


class _ServicerContext:
    """The getters of grpcio's `ServicerContext`, from which Serve makes a handler's context."""

    def __init__(self, call: Call) -> None:
        self._call = call
        self._details = GrpcDetails._make(call.head.details or ())

    def invocation_metadata(self) -> list[tuple[str, str | bytes]]:
        return [
            (name.decode(), value if name.endswith(b"-bin") else value.decode())
            for name, value in self._call.head.headers
        ]

    def trailing_metadata(self) -> list[tuple[str, str]]:
        return [("request_id", self._call.head.request_id)]

    def auth_context(self) -> dict[str, list[bytes]]:
        auth = self._details.auth_context or _PLAINTEXT
        return {name: list(values) for name, values in auth.items()}

    def peer(self) -> Any:
        return self._details.peer

    def peer_identities(self) -> Any:
        return self._details.identities

    def peer_identity_key(self) -> Any:
        return self._details.identity_key

    def code(self) -> None:
        return None

    def details(self) -> str:
        return ""


class GrpcCall(Call):
    kind = "grpc"
    _compression: int | None = None
    _input_cancelled: asyncio.Event | None = None

    @property
    def method_name(self) -> str:
        return self.head.method.rpartition("/")[2]

    def prepare(self) -> None:
        self.context.adapter.grpc.attach_context(self.serve_request, _ServicerContext(self))

    async def serve(self) -> None:
        # Not posted: the head carries nothing, so it can leave with the first output.
        self._response_head = (200, ())
        try:
            # Only registered methods: Serve itself would call any attribute of the deployment.
            method = self.context.grpc_methods.get(self.head.method)
            if method is None:
                await self._finish(grpc.StatusCode.UNIMPLEMENTED, "Method not found!")
            else:
                await self._call(method)
        except Exception as error:
            self.note_exception(error)
            code, details = self.context.adapter.grpc.explain(self.serve_request, error)
            await self._finish(code, details, failed=True)
            raise
        except asyncio.CancelledError:
            if not self.client_left and not self.finished:
                await self._finish(grpc.StatusCode.INTERNAL, "The handler was cancelled.")
            raise

    def has_failed(self) -> bool:
        return self.status in _SERVER_FAULTS if self.status else super().has_failed()

    def hang_up(self, interrupt: bool) -> None:
        if self._input_cancelled is not None:
            self._input_cancelled.set()
        super().hang_up(interrupt)

    async def _call(self, method: MethodShape) -> None:
        entry = self.context.adapter.grpc
        parse = _parser(*method.request_class)
        if method.client_streams:
            self._input_cancelled = asyncio.Event()
            argument = entry.input_stream(self._requests(parse), self._input_cancelled)
        elif message := await self.read_message():
            argument = parse(message[1])
        else:
            raise ValueError("The call ended before its request had arrived.")

        if method.server_streams:
            await self._stream(entry.call_streaming(self.serve_request, argument))
            await self._finish(_OK, "")
        else:
            result = await entry.call_unary(self.serve_request, argument)
            await self._finish(_OK, "", self._encode(result))

    async def _requests(self, parse: Callable[[bytes], Any]) -> AsyncIterator[Any]:
        while message := await self.read_message():
            yield parse(message[1])

    async def _stream(self, results: Any) -> None:
        in_thread = self.context.adapter.user_code.runs_sync_in_threads
        if inspect.iscoroutine(results):
            in_thread = False
            results = await results
        if inspect.isasyncgen(results):
            try:
                async for result in results:
                    await self.write(self._encode(result), True)
            except BaseException:
                # As in Serve. A generator that is paused at a yield would otherwise never know.
                with suppress(StopAsyncIteration, asyncio.CancelledError):
                    await results.athrow(asyncio.CancelledError())
                raise
        elif not inspect.isgenerator(results):
            raise TypeError(f"{self.method_name} must return a generator.")
        elif in_thread:
            generator: Any = results
            async with aclosing(iterate_in_thread(lambda: generator)) as items:
                async for result in items:
                    await self.write(self._encode(result), True)
        else:
            with closing(results):
                for result in results:
                    await self.write(self._encode(result), True)

    def _encode(self, message: Any) -> bytes:
        data = messages.encode(messages.BINARY, message.SerializeToString())
        compression = self.context.adapter.grpc.compression(self.serve_request)
        if compression != self._compression:
            self._compression = compression
            return messages.encode(messages.COMPRESSION, bytes([compression or 0])) + data
        return data

    async def _finish(
        self, code: grpc.StatusCode, details: str, message: bytes = b"", failed: bool = False
    ) -> None:
        """A code or details that the handler set win over these."""
        own_code, own_details, trailers = self.context.adapter.grpc.status(self.serve_request)
        code, details = own_code or code, str(own_details or details)
        if not isinstance(code, grpc.StatusCode):
            # grpcio also takes a code's number.
            code = _CODES.get(code if isinstance(code, int) else None, grpc.StatusCode.UNKNOWN)
        self.status = code.name
        status = _pack_status(self.status, _shorten(details) if failed else details, trailers)
        await self.write(message + messages.encode(messages.STATUS, status), False)
