"""One request. The same for HTTP, WebSockets and gRPC."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Final, NamedTuple
from urllib.parse import quote

import msgspec

from gateway.base.errors import PLAIN_TEXT, ErrorFormat
from gateway.base.rates import Concurrency, Limit
from gateway.routing.queue import NORMAL
from gateway.wire.frames import Address, GrpcDetails, Header, HttpDetails, ModelDetails

__all__ = ["GRPC", "HTTP", "WEBSOCKET", "Address", "Header", "Request", "StreamInfo"]

HTTP: Final = "http"
WEBSOCKET: Final = "websocket"
GRPC: Final = "grpc"

# These tell the application who is calling. The gateway removes them from what a client sends.
NAME_HEADER: Final = b"x-gateway-key-name"
ISSUER_HEADER: Final = b"x-gateway-issuer"


@dataclass(frozen=True, slots=True, eq=False)
class Caller:
    """Who sent a request, once a filter has identified them."""

    name: str
    unique_name: str  # with its issuer before it, if the configuration has several issuers
    priority: int
    apps: frozenset[str]  # may hold "*"
    requests: Limit | None = None
    tokens: Limit | None = None  # on a model's tokens
    concurrency: Concurrency | None = None
    models: frozenset[str] | None = None  # None for all
    issuer: str = ""  # of its JWT; empty for a key
    is_label: bool = True  # whether metrics have room for its name
    key_digest: bytes = field(default=b"", repr=False)  # empty for a JWT

    @property
    def label(self) -> str:
        """Its name in metrics, or its issuer's once metrics have too many callers' names."""
        return self.unique_name if self.is_label else self.issuer

    @property
    def title(self) -> str:
        """The words with which a message to the client names it."""
        return f"The {'caller' if self.issuer else 'key'} {self.name}"

    def may_use(self, app: str) -> bool:
        return app in self.apps or "*" in self.apps

    def may_use_model(self, name: str) -> bool:
        return self.models is None or name in self.models


@dataclass(slots=True, eq=False)
class StreamInfo:
    """What became of a request, for metrics, spans and the access log."""

    app: str = ""
    deployment: str = ""
    route: str = ""  # the path's template, or else the application's prefix
    outcome: str = ""  # the HTTP status, close code or gRPC code; only the exchange writes it
    replica_id: str = ""
    queue_seconds: float = 0.0
    replica_seconds: float | None = None
    log_fields: dict[str, Any] | None = None
    source_app: str = ""  # the application that the client asked for, if a split chose another
    sent_path: bytes = b""  # as the client sent it, if the request's own has been changed
    used_all_time: bool = False  # it ran into the route's timeout, not a client's shorter one
    cluster: str = ""  # if the configuration names clusters


class Unverified(NamedTuple):
    """Forwarded headers have changed a request's `client` or `scheme`, and may be forged."""

    peer_host: str  # of the connection itself; empty if that is unknown
    peer_scheme: str
    claimed_hosts: tuple[str, ...]


class Request(msgspec.Struct, eq=False):
    # As the client sent it.
    protocol: str
    method: str  # for gRPC, the call's path
    raw_path: bytes
    query: bytes
    headers: list[Header]  # names in lower case
    version: str
    scheme: str
    client: Address | None
    server: Address | None
    length: int | None = None  # of the body, if it was declared
    details: GrpcDetails | HttpDetails | ModelDetails | None = None  # passed on to the agent
    authority: str = ""  # a gRPC call's; HTTP has its Host header
    via_asgi: bool = False  # that server may have applied forwarded headers already

    # Read from its target and headers.
    path: str = ""  # decoded
    id: str = ""
    grpc_app: str = ""  # the application that a gRPC call's metadata names
    model_id: str = ""
    session_id: str = ""
    timeout: float | None = None
    outlives_client: bool = False
    has_mcp_session: bool = False
    unverified: Unverified | None = None  # guards then go by the peer, and not by `client`

    # Set by its route and its filters.
    prefix: str = ""  # the application's route prefix; empty for "/"
    root_path: str = ""  # the cluster's
    by_host: bool = False  # the client sent no prefix, though `path` has been given one
    caller: Caller | None = None
    jwts: Sequence[Header] = ()  # the headers of accepted JWTs, which are taken out of `headers`
    charged: tuple[Limit, ...] = ()  # the limits that `take_once` has taken from
    priority: int = NORMAL
    affinity: tuple[bytes, ...] = ()  # what `balance: prefix` hashes, best choice first
    home: str = ""  # the id of the replica that must serve it, such as the one with its session
    home_app: str = ""  # that replica's application, which a split then chooses
    may_leave_home: bool = False  # whether another replica may serve it once that one is gone
    error_format: ErrorFormat = PLAIN_TEXT

    info: StreamInfo = msgspec.field(default_factory=StreamInfo)

    def header(self, name: bytes) -> bytes | None:
        for key, value in self.headers:
            if key == name:
                return value
        return None

    @property
    def is_grpc_over_tls(self) -> bool:
        return isinstance(self.details, GrpcDetails) and self.details.auth_context is not None

    def take_once(self, limit: Limit) -> float:
        """`Limit.take`, but a request that tries several applications pays only once."""
        if limit in self.charged:
            return 0.0
        if not (wait := limit.take()):
            self.charged += (limit,)
        return wait

    def as_mounted(self) -> tuple[str, str, bytes]:
        """ASGI's `root_path`, `path` and `raw_path`, from which an application makes its URLs."""
        prefix, path, raw_path, root = self.prefix, self.path, self.raw_path, self.root_path
        if self.by_host:
            path, raw_path = path[len(prefix) :] or "/", raw_path[len(quote(prefix)) :] or b"/"
            prefix = ""
        return root + prefix, root + path, root.encode() + raw_path if root else raw_path

    def remove_header(self, name: bytes) -> None:
        self.headers[:] = [header for header in self.headers if header[0] != name]
