"""What a gRPC method is to the listeners that run it."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import grpc

Metadata = Sequence[tuple[str, str | bytes]]


class Context(Protocol):
    """The part of `grpc.aio.ServicerContext` that methods use, and `cancel`. Messages are bytes."""

    authority: str  # empty where grpcio does not tell
    cancels_writes: bool  # whether `cancel` also drops a message that the client does not take

    def cancel(self, code: grpc.StatusCode, details: str) -> None:
        """End the call with this status, and cancel the method's task."""

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        """A call has one callback. It runs when the status has left, or the call was cancelled."""

    def read(self) -> Awaitable[Any]:
        """The next message, or `grpc.aio.EOF`."""

    def write(self, message: bytes) -> Awaitable[None]: ...

    def invocation_metadata(self) -> Metadata: ...

    def time_remaining(self) -> float | None: ...

    def peer(self) -> str: ...

    def peer_identities(self) -> Any: ...

    def peer_identity_key(self) -> Any: ...

    def auth_context(self) -> Any: ...

    def set_compression(self, compression: grpc.Compression) -> None:
        """Only before the first `write`."""

    def set_code(self, code: grpc.StatusCode) -> None: ...

    def set_details(self, details: str) -> None: ...

    def set_trailing_metadata(self, trailers: Metadata) -> None: ...


def set_status(context: Context, code: grpc.StatusCode, details: str) -> None:
    context.set_code(code)
    context.set_details(details)


class Method(NamedTuple):
    """`serve` reads its own requests, so that it can refuse a call before taking in a message.

    It writes its responses if `server_streams`, and otherwise returns the one. Its task is
    cancelled when the client leaves.
    """

    serve: Callable[[Context], Awaitable[bytes | None]]
    server_streams: bool


class GrpcListener(Protocol):
    def bind(self, address: str, credentials: grpc.ServerCredentials | None) -> object:
        """Raises RuntimeError if the address cannot be used."""

    async def start(self) -> None: ...

    async def stop(self, timeout: float) -> None:
        """Send GOAWAY, and give open calls `timeout` seconds."""


FindMethod = Callable[[str], Method | None]
Options = Mapping[str, int]
