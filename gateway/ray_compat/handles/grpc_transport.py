"""The values and errors of a handle that uses Serve's gRPC transport.

That transport is the default in Serve's throughput and HAProxy modes. It has no object store:
everything travels by value, through the serializers that the handle's options name, up to a limit
in size. An exception arrives as it was raised, with no `RayTaskError` around it.
"""

import functools
from typing import Any

import grpc
import ray
from ray.exceptions import RayTaskError
from ray.serve._private import constants
from ray.serve._private.serialization import RPCSerializer

from .values import Encoded, Large, NotCarried, detach

_MAX_MESSAGE = constants.RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH
# The first byte of an error says whether the handler's exception follows, or a failure of gRPC.
_RAISED, _TOO_LARGE, _UNSERIALIZABLE = b"r", b"l", b"u"


class _TooLarge(Exception):
    pass


class GrpcTransport:
    def __init__(self, request_method: str, response_method: str) -> None:
        self._serializer = serializer = RPCSerializer(request_method, response_method)
        self.decode_arguments = serializer.loads_request
        self.decode = serializer.loads_response
        # Whether a result's bytes can stand for an argument, without being decoded on the way.
        self.passes_results_on = request_method == response_method

    def encode_arguments(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> list[bytes]:
        """Raises `NotCarried`."""
        # Serve's router fetches these, and passes their values.
        if any(isinstance(value, ray.ObjectRef) for value in (*arguments, *keywords.values())):
            raise NotCarried("object_ref")
        try:
            encoded = [self._serializer.dumps_request(part) for part in (arguments, keywords)]
        except Exception:
            raise NotCarried("unpicklable") from None
        self.check_size(sum(map(len, encoded)))
        return encoded

    def check_size(self, size: int) -> None:
        """Serve's router takes arguments that are over gRPC's limit, and raises its own error."""
        if size > _MAX_MESSAGE >= 0:
            raise NotCarried("large")

    def encode(self, result: Any) -> Encoded:
        encoded: bytes = self._serializer.dumps_response(result)
        if len(encoded) > _MAX_MESSAGE >= 0:
            raise _TooLarge(
                f"A result of {len(encoded)} bytes is over "
                f"RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH ({_MAX_MESSAGE})."
            )
        attachments: list[bytes] = []
        return Large(b"", attachments) if detach(encoded, attachments) is None else encoded

    def encode_error(self, error: BaseException) -> bytes:
        if isinstance(error, _TooLarge):
            return _TOO_LARGE + str(error).encode()
        try:
            return _RAISED + bytes(self._serializer.dumps_response(error))
        except Exception as problem:
            return _UNSERIALIZABLE + f"{error!r} cannot be serialized: {problem!r}".encode()

    def decode_error(self, data: bytes) -> Any:
        kind, content = data[:1], data[1:]
        if kind == _RAISED:
            error = self.decode(content)
            return error.as_instanceof_cause() if isinstance(error, RayTaskError) else error
        code = grpc.StatusCode.RESOURCE_EXHAUSTED if kind == _TOO_LARGE else grpc.StatusCode.UNKNOWN
        no_metadata = grpc.aio.Metadata()
        return grpc.aio.AioRpcError(code, no_metadata, no_metadata, content.decode())


_transport = functools.lru_cache(maxsize=32)(GrpcTransport)


def grpc_transport_of(metadata: Any) -> GrpcTransport | None:
    """None for a call that Serve would send as an actor call. Raises `NotCarried`."""
    if metadata._by_reference:
        return None
    try:
        return _transport(metadata.request_serialization, metadata.response_serialization)
    except (ImportError, ValueError):  # Serve raises these to the caller.
        raise NotCarried("unpicklable") from None
