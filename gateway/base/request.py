"""One request, and the roles that carry it. The same for HTTP, WebSockets and gRPC.

    Client  <->  Exchange  <->  Upstream

A client is the protocol's end, and an upstream is the way to a replica. They talk by plain calls,
with no task per request. Bodies are bytes; WebSocket and gRPC messages are `wire.records`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol

from gateway.base.errors import Failure

HTTP: Final = "http"
WEBSOCKET: Final = "websocket"
GRPC: Final = "grpc"

Header = tuple[bytes, bytes]
ResponseHead = tuple[int, Sequence[Header]]
Address = tuple[str, int]


@dataclass(slots=True, eq=False)
class Request:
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
    extra: dict[str, Any] | None = None  # plain data for the agent's side of this kind of call

    # Filled in by the pipeline.
    path: str = ""
    id: str = ""
    model_id: str = ""
    session_id: str = ""
    timeout: float | None = None
    outlives_client: bool = False
    app: str = ""
    deployment: str = ""
    route: str = ""
    prefix: str = ""  # the application's route prefix; empty for "/"
    root_path: str = ""  # the cluster's
    key_name: str = ""
    priority: int = 1
    affinity: tuple[bytes, ...] = ()  # what `balance: prefix` hashes, best choice first
    openai: bool = False  # errors take OpenAI's shape
    openai_stream: bool = False  # a failure after the head is announced by an error event

    # Filled in on the way, for metrics and the access log.
    outcome: str = ""  # the HTTP status, WebSocket close code or gRPC code name
    replica_id: str = ""
    queue_seconds: float = 0.0
    replica_seconds: float | None = None
    facts: dict[str, Any] | None = None  # more fields for the access log

    def header(self, name: bytes) -> bytes | None:
        for key, value in self.headers:
            if key == name:
                return value
        return None


class Downstream(Protocol):
    """Takes an upstream's response, and regulates the request body that feeds the upstream."""

    def reply(self, head: ResponseHead | None, data: bytes, more: bool) -> None:
        """The first call has the head. Nothing follows a call with `more` false."""

    def fail(self, failure: Failure) -> None:
        """End with an error; after the head, in a way that cannot look complete."""

    def is_writable(self) -> bool:
        """Whether more of the response is welcome. After a no, call the upstream's `resume`."""

    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class Upstream(Protocol):
    def feed(self, data: bytes, more: bool) -> None:
        """Take request body, before or after `start`."""

    def start(self) -> None: ...

    def resume(self) -> None:
        """The receiver has room again."""

    def hang_up(self) -> None:
        """Tell the handler that the client left, and let it run on."""

    def cancel(self) -> None:
        """Stop the work. The receiver hears nothing more."""


class Call(Upstream, Protocol):
    """An exchange, as its client sees it. Here `cancel` means that the client has gone."""

    def fail(self, failure: Failure) -> None: ...


class BadResponse(Exception):
    """Raised by a client's `reply`, before it writes, for a response that must not go out."""


Handler = Callable[[Request, Downstream], Call]
