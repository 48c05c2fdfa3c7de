"""What a bridge tells an agent when it installs or renews it. It travels as a plain mapping."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class GrpcMethod(NamedTuple):
    client_streams: bool
    server_streams: bool
    request_class: tuple[str, str]  # its module, and its dotted name there


class Bootstrap(NamedTuple):
    host: str
    ports: tuple[int, int] | None  # the first and the last to try, or None for any
    keys: Sequence[bytes]  # a worker must prove that it holds one
    identity: tuple[str, str] | None  # a certificate and its key in PEM, or None for plaintext
    lease: float  # seconds that an unused agent, or a key that is not renewed, lasts
    grpc_methods: Mapping[str, GrpcMethod]  # by path
    link_handles: bool = False

    @classmethod
    def decode(cls, fields: Mapping[str, Any]) -> "Bootstrap":
        methods = {
            path: GrpcMethod._make(shape[name] for name in GrpcMethod._fields)
            for path, shape in fields["grpc_methods"].items()
        }
        known = {name: fields[name] for name in cls._fields if name in fields}
        return cls(**known)._replace(grpc_methods=methods)
