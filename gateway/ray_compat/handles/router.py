"""What Serve's router knows of a callee, and the router's own metrics.

`router_of` and `HandleRequest` run on the thread that calls `.remote()`. Everything else belongs
to the router's loop.
"""

import asyncio
import contextvars
import functools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ray.exceptions import ActorDiedError, ActorUnavailableError, RayActorError, RayError
from ray.serve import context as serve_context
from ray.serve._private import constants, default_impl, tracing_utils
from ray.serve.exceptions import BackPressureError
from ray.serve.handle import DeploymentResponse, DeploymentResponseGenerator
from ray.util.tracing import tracing_helper

from ..replica.adapter import INTERNAL_ID_PREFIX
from . import hook
from .grpc_transport import grpc_transport_of
from .values import NotCarried

_REPORTS_RUNNING = constants.RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE
_PREFERS_ZONE = constants.RAY_SERVE_PROXY_PREFER_LOCAL_AZ_ROUTING
# Compared by name, because Serve pickles the class by value, so each process has its own copy.
_DEFAULT_ROUTER = (
    "ray.serve._private.request_router.pow_2_router",
    "PowerOfTwoChoicesRequestRouter",
)
# How long a call whose link broke waits to hear from Ray whether the replica has died.
_VERDICT_SECONDS = 5.0
_CALLS_AT_ONCE = 1024
# Queue waits are recorded in batches, which are small so that none delays the next call for long.
_WAITS_AT_ONCE = 32
# The attribute that holds a `ServeRouter`. Each release of the agent has its own.
_VIEW = "_gateway_view_" + __name__.partition(".")[0]


class CalleeReplica(NamedTuple):
    id: str
    host: str
    capacity: int
    node: str | None
    zone: str | None
    models: tuple[str, ...]
    is_java: bool
    serve_id: Any
    actor: Any

    async def ask_for_endpoint(self) -> hook.HandleEndpoint | None:
        try:
            return None if self.is_java else await hook.ask_for_endpoint(self.actor)
        except RayError:
            return None  # Most likely it has died, and is about to leave the list.

    def unavailable(self) -> BaseException:
        return ActorUnavailableError("its link broke", self.actor._actor_id.binary())  # type: ignore[no-any-return]

    async def explain_lost_link(self) -> BaseException:
        """Ray's own error if the replica has died, which takes Ray a moment to know."""

        async def wait_for_death() -> Any:
            while True:
                try:
                    await hook.ask_for_endpoint(self.actor)
                except ActorDiedError as error:
                    return error.with_traceback(None)
                except RayActorError:
                    await asyncio.sleep(0.1)
                else:
                    return None

        try:
            died = await asyncio.wait_for(wait_for_death(), _VERDICT_SECONDS)
        except (asyncio.TimeoutError, RayError):
            died = None
        return died or self.unavailable()


async def is_fetched(ref: Any) -> bool:
    """False if the `fetch` may never have reached the replica."""
    try:
        await ref
    except Exception as error:  # The result's own errors are for whoever reads it.
        return not isinstance(error, RayActorError)
    return True


@functools.cache
def log_fault() -> None:
    """Logs the exception that is being handled, but only the first time: it may hit every call."""
    logging.getLogger("ray.serve").exception("The link failed, so Serve's router takes the call.")


def _guarded(count: Callable[..., None]) -> Callable[..., None]:
    """A metric that cannot be updated fails no call, and gives later calls to Serve's router."""

    def guarded(router: "ServeRouter", *arguments: Any) -> None:
        try:
            count(router, *arguments)
        except Exception:
            router.has_failed = True
            log_fault()

    return guarded


class ServeRouter:
    """One handle's router. Carried calls count in its metrics, which also feed the autoscaler."""

    __slots__ = ("_metrics", "_router", "callee", "has_failed", "key", "loop", "node", "zone")

    def __init__(self, router: Any) -> None:
        self.has_failed = False
        self._router = router
        self._metrics = metrics = router._metrics_manager
        self.loop: asyncio.AbstractEventLoop = router._event_loop
        self.callee = (router.deployment_id.app_name, router.deployment_id.name)
        self.node = router._node_id if router._prefer_local_node_routing else None
        self.zone = router._availability_zone if _PREFERS_ZONE else None
        self.key = (self.callee, self.node)  # routers with one key choose replicas alike
        # Read now, so that a name that has moved fails no call.
        _ = metrics.wrap_request_assignment, metrics.inc_num_total_requests
        _ = metrics.inc_num_queued_requests, metrics.inc_num_running_requests_for_replica
        _ = router._deployment_available, router._request_router.curr_replicas

    def replica_list(self) -> dict[Any, Any]:
        """Opaque. It is replaced at each update, and shrinks when a replica is found dead."""
        return self._router._request_router.curr_replicas  # type: ignore[no-any-return]

    def replicas(self) -> Iterator[CalleeReplica]:
        for replica in self.replica_list().values():
            info = replica._replica_info
            yield CalleeReplica(
                info.replica_id.unique_id,
                info.node_ip,
                info.max_ongoing_requests,
                info.node_id,
                info.availability_zone,
                tuple(info.multiplexed_model_ids),
                info.is_cross_language,
                info.replica_id,
                replica._actor_handle,
            )

    @property
    def is_available(self) -> bool:
        return self._router._deployment_available  # type: ignore[no-any-return]

    def check_queue(self, request: "HandleRequest") -> BaseException | None:
        """Serve's error, if the queue is full. Calls that wait in Serve's router count too."""
        metrics = self._metrics
        limit = metrics._deployment_config.max_queued_requests
        if limit != -1 and metrics.num_queued_requests >= limit:
            try:
                with metrics.wrap_request_assignment(request.metadata):
                    pass
            except BackPressureError as error:
                return error  # type: ignore[no-any-return]
        return None

    @_guarded
    def count_queued(self, change: int) -> None:
        metrics = self._metrics
        (metrics.inc_num_queued_requests if change > 0 else metrics.dec_num_queued_requests)()

    @_guarded
    def count_running(self, replica: CalleeReplica, change: int) -> None:
        if not _REPORTS_RUNNING:
            return
        if change > 0:
            self._metrics.inc_num_running_requests_for_replica(replica.serve_id)
        else:
            self._metrics.dec_num_running_requests_for_replica(replica.serve_id)

    @_guarded
    def count_routed(self, route: str) -> None:
        self._metrics.inc_num_total_requests(route)

    @_guarded
    def observe_wait(self, queue_seconds: float) -> None:
        histogram = getattr(self._router._request_router, "queue_wait_time_ms_histogram", None)
        if histogram is not None:
            histogram.observe(queue_seconds * 1000)


def came_through_a_gateway() -> bool:
    """Whether the running code serves a gateway's request, or a batch of only such requests.

    Serve passes a request's internal id down the whole chain, and agents mark theirs.
    """
    context = serve_context._serve_request_context.get()
    if context is not None and (internal_id := context._internal_request_id):
        return internal_id.startswith(INTERNAL_ID_PREFIX)  # type: ignore[no-any-return]
    batch = serve_context._serve_batch_request_context.get()
    return bool(batch) and all(
        each._internal_request_id.startswith(INTERNAL_ID_PREFIX) for each in batch
    )


def router_of(handle: Any, user_loop: asyncio.AbstractEventLoop) -> ServeRouter:
    """Raises `NotCarried`."""
    if handle._router is None:
        raise NotCarried("new_handle")
    try:
        router = handle._router._asyncio_router
        if router._request_router is None or router._metrics_manager._deployment_config is None:
            raise NotCarried("new_handle")
        cls = type(router._request_router)
        if (cls.__module__, cls.__name__) != _DEFAULT_ROUTER:
            raise NotCarried("custom_router")
        if tracing_helper._is_tracing_enabled():
            raise NotCarried("ray_tracing")
        if not handle._is_router_running_in_separate_loop() and router._event_loop is not user_loop:
            raise NotCarried("unsupported")
        view: ServeRouter | None = vars(router).get(_VIEW)
        if view is None:
            view = vars(router)[_VIEW] = ServeRouter(router)
    except AttributeError:
        raise NotCarried("unsupported") from None
    if view.has_failed:
        raise NotCarried("unsupported")
    return view


class HandleRequest:
    """One call as Serve describes it. Made on the thread and in the context of `.remote()`."""

    __slots__ = ("_arguments", "_context", "_handle", "grpc", "headers", "metadata", "parent")

    def __init__(self, handle: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        self.metadata = default_impl.get_request_metadata(
            handle.init_options, handle.handle_options
        )
        self.grpc = grpc_transport_of(self.metadata)
        self.parent = serve_context._get_serve_request_context()
        self.headers: tuple[tuple[bytes, bytes], ...] = ()
        self._handle = handle
        self._arguments = (arguments, keywords)
        self._context = contextvars.copy_context()

    def describe(self) -> tuple[str, str, str, str, str]:
        """The method, the route, and the ids of the request, the model and the session."""
        m = self.metadata
        session_id = getattr(m, "session_id", "")
        return m.call_method, m.route, m.request_id, m.multiplexed_model_id, session_id

    @property
    def is_streaming(self) -> bool:
        return self.metadata.is_streaming  # type: ignore[no-any-return]

    @property
    def has_separate_loop(self) -> bool:
        return self._handle._is_router_running_in_separate_loop()  # type: ignore[no-any-return]

    @property
    def parent_id(self) -> str:
        return self.parent._internal_request_id  # type: ignore[no-any-return]

    @property
    def counter(self) -> tuple[Any, str, str]:
        """Serve's count of `.remote()` calls on this handle, with the route and the application."""
        return self._handle.request_counter, self.metadata.route, self.metadata.app_name

    def trace(self) -> None:
        """Record the router's span, and name it in `headers` as the parent of the callee's."""
        if tracing_utils.is_tracing_enabled():
            self._context.copy().run(self._trace)

    def forget_arguments(self) -> None:
        self._arguments = ((), {})

    def send_by_serve(self) -> Any:
        """Returns Serve's own response."""
        handle, (arguments, keywords) = self._handle, self._arguments
        future = self._context.run(
            lambda: handle._router.assign_request(self.metadata, *arguments, **keywords)
        )
        cls = DeploymentResponseGenerator if self.is_streaming else DeploymentResponse
        return cls(future, self.metadata, self.has_separate_loop)

    def _trace(self) -> None:
        m, (app, name) = self.metadata, hook.callee_of(self._handle)
        with tracing_utils.TraceContextManager(f"route_to_replica {name} {m.call_method}"):
            if not tracing_utils.is_span_recording():
                return
            copied = ("request_id", "call_method", "route", "multiplexed_model_id", "is_streaming")
            attributes = {field: getattr(m, field) for field in copied}
            tracing_utils.set_span_attributes(attributes | {"deployment": name, "app": app})
            context = tracing_utils.create_propagated_context() or {}
            self.headers = tuple((key.encode(), value.encode()) for key, value in context.items())


class HandleCounters:
    """Batches those of Serve's metrics that are too slow to update for each call."""

    def __init__(self) -> None:
        self._calls: list[tuple[Any, str, str]] = []
        self._waits: list[tuple[ServeRouter, float]] = []

    def add_call(self, request: HandleRequest) -> None:
        self._calls.append(request.counter)
        if len(self._calls) >= _CALLS_AT_ONCE:
            self._flush_calls()

    def add_wait(self, router: ServeRouter, queue_seconds: float) -> None:
        self._waits.append((router, queue_seconds))
        if len(self._waits) >= _WAITS_AT_ONCE:
            self._flush_waits()

    def flush(self) -> None:
        self._flush_calls()
        self._flush_waits()

    def _flush_calls(self) -> None:
        calls, self._calls = self._calls, []
        for (counter, route, app), count in Counter(calls).items():
            counter.inc(count, tags={"route": route, "application": app})

    def _flush_waits(self) -> None:
        waits, self._waits = self._waits, []
        for router, queue_seconds in waits:
            router.observe_wait(queue_seconds)
