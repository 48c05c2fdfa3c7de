"""What the agent may ask of the replica that it runs in.

This module does not import Ray. `parts.py` puts an adapter together from parts that suit the
installed release, and the agent's unit tests use one with no Ray behind it.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NewType, Protocol

if TYPE_CHECKING:
    from .decorators import DecoratorStats

# Serve's description of one request. The agent only hands it back to the adapter.
ServeRequest = NewType("ServeRequest", object)

# Of the internal id of each request that an agent runs. No client can choose that id.
INTERNAL_ID_PREFIX = "gateway-"

CallKind = Literal["http", "websocket", "grpc", "llm"]
# The monotonic time of each step that a decode server has reached in one request.
StepTimes = dict[Literal["prefill_started", "prefill_ended", "decode_started"], float]


class Head(Protocol):
    """The fields of a request's head that Serve needs."""

    @property
    def method(self) -> str: ...
    @property
    def route(self) -> str: ...
    @property
    def request_id(self) -> str: ...
    @property
    def model_id(self) -> str: ...
    @property
    def session_id(self) -> str: ...
    @property
    def client(self) -> tuple[str, int] | None: ...
    @property
    def headers(self) -> Sequence[tuple[bytes, bytes]]: ...
    @property
    def root_path(self) -> str: ...
    @property
    def path(self) -> str: ...


class SlotWatcher(Protocol):
    def on_router_admitted(self) -> None:
        """One of Serve's routers got a slot."""

    def on_router_waiting(self, max_backoff: float) -> None:
        """A router found the replica full, and asks again within this many seconds."""

    def on_stopping(self) -> None:
        """The replica has begun its graceful shutdown."""

    def reconfiguring(self) -> AbstractContextManager[None]:
        """Surrounds the replica's `reconfigure`, during which its model may be half loaded."""


class Slots(Protocol):
    """The replica's `max_ongoing_requests`, shared with Serve's own calls. System loop only."""

    @property
    def load(self) -> int:
        """The slots that are taken, by any caller."""

    @property
    def capacity(self) -> int: ...
    @property
    def is_full(self) -> bool: ...
    @property
    def is_stopping(self) -> bool: ...

    def try_acquire(self) -> bool: ...
    async def acquire(self) -> None: ...
    def release(self) -> None: ...
    def watch(self, watcher: SlotWatcher) -> None: ...
    def unwatch(self) -> None: ...


class RequestContexts(Protocol):
    def describe(
        self, kind: CallKind, internal_id: str, head: Head, method_name: str
    ) -> ServeRequest:
        """`method_name` is the deployment's method that serves the request. Either loop."""

    def enter(self, internal_id: str, head: Head, request: ServeRequest | None) -> None:
        """Give the current task Serve's request context. Only gRPC needs `request`."""


class GrpcEntry(Protocol):
    """User loop only. Codes are `grpc.StatusCode`."""

    def attach_context(self, request: ServeRequest, servicer_context: Any) -> None:
        """Make the handler's `grpc_context` from an object with a `ServicerContext`'s getters."""

    def input_stream(self, messages: AsyncIterator[Any], cancelled: asyncio.Event) -> Any:
        """The argument of a handler whose client streams."""

    def call_unary(self, request: ServeRequest, argument: Any) -> Awaitable[Any]: ...

    def call_streaming(self, request: ServeRequest, argument: Any) -> Any:
        """Whatever the handler returns, which should be a generator."""

    def compression(self, request: ServeRequest) -> int | None:
        """The algorithm that the handler asked for."""

    def status(self, request: ServeRequest) -> tuple[Any, str, Sequence[Any]]:
        """The code or None, the details and the trailers that the handler set."""

    def explain(self, request: ServeRequest, error: Exception) -> tuple[Any, str]:
        """The code and details for a handler that raised, unless it set its own."""


class ServeMetrics(Protocol):
    """Serve's own metrics and access log. System loop only.

    Each `record_start` is followed by one `record_success` or one `record_end`.
    """

    def logs_access(self) -> bool: ...

    def record_start(self) -> None: ...

    def record_success(self, route: str, ms: float) -> None:
        """Cheaper than `record_end`: it logs nothing, and may wait for `flush`."""

    def record_end(
        self, request: ServeRequest, error: BaseException | None, status: str, ms: float
    ) -> None: ...

    def flush(self) -> None: ...


class LlmServer(Protocol):
    """One of ray.serve.llm's servers. User loop only."""

    has_adapters: bool
    batch_seconds: float  # how long it would hold tokens back, to send them together
    runs_prefill: bool  # whether it is a decode server that calls prefill itself

    def parse(self, method: str, body: dict[str, Any]) -> Any:
        """Raises pydantic's `ValidationError`, or `InvalidLlmRequest`."""

    async def generate(
        self, method: str, parsed: Any, headers: dict[str, str], one_phase: bool, steps: StepTimes
    ) -> AsyncGenerator[Any, None]:
        """With `one_phase` the gateway calls prefill, so the server does not. Fills `steps`."""

    def cause_of(self, error: Exception) -> BaseException | None:
        """The exception behind one that came from another deployment."""

    def explain(self, error: Exception, request_id: str) -> dict[str, Any]:
        """The OpenAI error object that Ray's ingress would send."""


class InvalidLlmRequest(Exception):
    """The body broke a validator before pydantic could say what is wrong with it."""


class UserCode(Protocol):
    @property
    def instance(self) -> Any:
        """The deployment's own object."""

    @property
    def runs_sync_in_threads(self) -> bool: ...

    def is_multiplexed(self) -> bool: ...

    def llm_server(self) -> LlmServer | None:
        """Hooks into the deployment if it is one of Ray's. Raises if its names have moved."""


@dataclass(frozen=True, slots=True)
class ReplicaAdapter:
    system_loop: asyncio.AbstractEventLoop
    user_loop: asyncio.AbstractEventLoop  # may be the system loop
    slots: Slots
    contexts: RequestContexts
    user_code: UserCode
    serve_metrics: ServeMetrics
    grpc: GrpcEntry
    # Runs an HTTP or WebSocket request on the user's loop, as an ASGI application does.
    call_http: Callable[[dict[str, Any], Any, Any], Awaitable[None]]
    # Serve's span around a request, given its call, which has the head and the status.
    # None while tracing is off.
    span: Callable[[ServeRequest, Any], AbstractContextManager[None]] | None
    # Cancels the handle calls made so far by the request with this internal id. User loop only.
    cancel_children: Callable[[str], None]
    # Reports to the autoscaler when that is due; call it a few times a second on the system loop.
    # Its argument returns the mean number of running calls since it was last called.
    report_load: Callable[[Callable[[], float]], None]
    # The route that Serve's logs and metrics give a request. None if that is the head's own.
    find_route: Callable[[CallKind, Head], str] | None = None
    follow_decorators: Callable[[], "DecoratorStats"] | None = None
