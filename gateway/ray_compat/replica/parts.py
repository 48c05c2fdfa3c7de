"""Puts together the adapter for a running replica, from the parts that suit its Ray.

A module that imports private names of Ray is itself imported only once they are known to exist.
"""

import asyncio
import contextlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, cast

from .. import names, version
from ..load_report import LoadReporter, autoscaling_window
from . import older
from .adapter import LlmServer, ReplicaAdapter, SlotWatcher
from .decorators import DecoratorStats
from .hooks import Hooks
from .metrics import ReplicaMetrics


def system_loop_of(actor: Any) -> asyncio.AbstractEventLoop:
    """Raises if this Ray lacks a name that no request can do without."""
    names.LINK.require()
    loop: asyncio.AbstractEventLoop = actor._replica_impl._event_loop
    return loop


def adapt(actor: Any) -> ReplicaAdapter:
    """Call it on the loop that `system_loop_of` returns."""
    from .entry import ReplicaContexts, WrapperGrpcEntry, methods_class

    replica = actor._replica_impl
    wrapper = replica._user_callable_wrapper
    contexts = ReplicaContexts(replica._deployment_id.app_name)
    methods = methods_class(wrapper)(wrapper)
    is_counted = older.admits_by_count(replica)
    metrics_class = older.CountedMetrics if is_counted else ReplicaMetrics
    return ReplicaAdapter(
        system_loop=replica._event_loop,
        user_loop=methods.loop,
        slots=older.CountedSlots(replica) if is_counted else SemaphoreSlots(replica),
        contexts=contexts,
        user_code=WrappedUserCode(wrapper),
        serve_metrics=metrics_class(replica, contexts.blank_request),
        grpc=WrapperGrpcEntry(wrapper),
        call_http=methods.call_http,
        span=None if names.SPANS.lost else _span_factory(replica),
        cancel_children=_child_canceller(),
        report_load=_do_nothing if names.AUTOSCALING.lost else _ReplicaLoad(replica).report,
        find_route=older.route_finder(replica) if names.IS_OLDER else None,
        follow_decorators=DecoratorStats,
    )


def _child_canceller() -> Any:
    if names.CHILD_CALLS.lost:
        return _do_nothing
    from .child_calls import ChildCalls

    return ChildCalls().cancel


def _do_nothing(_: object) -> None:
    pass


class SemaphoreSlots:
    """A replica's slots, on the semaphore that Serve's own calls take."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self._semaphore = replica._semaphore
        self._router_entering = False
        self._hooks = Hooks()
        self.release = self._semaphore.release

    @property
    def load(self) -> int:
        # Unlike asyncio's semaphore, Serve's counts up.
        return self._semaphore._value  # type: ignore[no-any-return]

    @property
    def capacity(self) -> int:
        return self._replica.max_ongoing_requests  # type: ignore[no-any-return]

    @property
    def is_full(self) -> bool:
        return self._semaphore.locked()  # type: ignore[no-any-return]

    @property
    def is_stopping(self) -> bool:
        return self._replica._shutting_down  # type: ignore[no-any-return]

    def try_acquire(self) -> bool:
        if self._semaphore.locked():
            return False
        self._semaphore._value += 1
        return True

    async def acquire(self) -> None:
        await self._semaphore.acquire()

    def watch(self, watcher: SlotWatcher) -> None:
        """Serve has no events for these, so four of the replica's methods are observed."""
        replica, hooks = self._replica, self._hooks

        def on_verdict(_arguments: Any, _keywords: Any, accepted: Any) -> None:
            if accepted:
                self._router_entering = True
                watcher.on_router_admitted()

        def on_count(*_: Any) -> None:
            # Serve calls this for a router's probe, for a rejection, and once after accepting.
            if self._router_entering:
                self._router_entering = False
            elif self._semaphore.locked():
                watcher.on_router_waiting(_max_backoff(replica._deployment_config))

        hooks.observe(replica, "_can_accept_request", on_verdict)
        hooks.observe(replica, "get_num_ongoing_requests", on_count)
        # It returns a coroutine, so the watcher hears of the shutdown before any of it has run.
        hooks.observe(replica, "perform_graceful_shutdown", lambda *_: watcher.on_stopping())
        hooks.surround(replica, "reconfigure", watcher.reconfiguring)

    def unwatch(self) -> None:
        self._hooks.remove_all()


def _max_backoff(config: Any) -> float:
    """The longest that a router waits before it asks a full replica again."""
    own: float | None = getattr(config.request_router_config, "max_backoff_s", None)
    return names.constant("RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S", 1.0) if own is None else own


class WrappedUserCode:
    """The deployment's own object, and how Serve runs it."""

    def __init__(self, wrapper: Any) -> None:
        self.instance = wrapper.user_callable
        self.runs_sync_in_threads: bool = wrapper._run_sync_methods_in_threadpool

    def is_multiplexed(self) -> bool:
        return any(
            _is_multiplexed(member)
            for cls in type(self.instance).__mro__
            for member in vars(cls).values()
        )

    def llm_server(self) -> LlmServer | None:
        if not _speaks_rays_protocol(self.instance):
            return None
        if not version.llm_servers_can_be_called():
            return cast(LlmServer, older.UncallableServer())
        names.LLM_SERVERS.require()
        # Imported late, because only such a replica has ray.serve.llm's dependencies.
        from .llm_server import RayLlmServer

        return RayLlmServer(self.instance)


def _speaks_rays_protocol(instance: Any) -> bool:
    """Whether its methods take Ray's request objects, and not the dicts that plain models take."""
    if any(names.is_llm_server(cls.__module__, cls.__name__) for cls in type(instance).__mro__):
        return True
    methods = (
        getattr(type(instance), name, None) for name in ("chat", "completions", "embeddings")
    )
    return "ray.llm" in sys.modules and any(
        "raw_request_info" in inspect.signature(method).parameters
        for method in methods
        if inspect.isfunction(method)
    )


def _is_multiplexed(member: Any) -> bool:
    while inspect.isfunction(member):
        if member.__code__.co_name == "_multiplex_wrapper":
            return True
        member = getattr(member, "__wrapped__", None)
    return False


class _ReplicaLoad:
    """Tells Serve's autoscaler how many of the agent's calls are running."""

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self._reports_for_itself: Callable[[], bool] = getattr(
            replica._metrics_manager,
            "should_collect_ongoing_requests",
            lambda: not names.constant("RAY_SERVE_COLLECT_AUTOSCALING_METRICS_ON_HANDLE", True),
        )
        self._reporter = LoadReporter(
            (replica._deployment_id.app_name, replica._deployment_id.name),
            f"gateway-agent-{os.urandom(8).hex()}",
            replica._replica_id.unique_id,
        )

    def report(self, take_mean_load: Callable[[], float]) -> None:
        replica = self._replica
        window = autoscaling_window(replica._deployment_config)
        # A replica that reports for itself already counts the agent's calls.
        if window is None or self._reports_for_itself():
            take_mean_load()  # so that the first sample after a change of config is fresh
            return
        if self._reporter.sample_is_due(window):
            self._reporter.add(take_mean_load(), window)
        self._reporter.push(window)


def _span_factory(replica: Any) -> Callable[..., contextlib.AbstractContextManager[None]] | None:
    """Makes Serve's span around a request, as a child of the trace that its headers name.

    None while Serve's tracing is off, and in releases that have none.
    """
    if not hasattr(replica, "_tracing_context"):
        return None
    tracing = importlib.import_module("ray.serve._private.tracing_utils")
    if not tracing.is_tracing_enabled():
        return None

    def describe(request: Any, status: str | None) -> None:
        if request.is_http_request:
            tracing.set_http_span_attributes(request._http_method, status, request.route)
        else:
            service = replica._deployment_id.name
            system = request._request_protocol
            tracing.set_rpc_span_attributes(system, request.call_method, status, service)

    @contextlib.contextmanager
    def span(request: Any, call: Any) -> Iterator[None]:
        """`call` has the request's `head`, and by the end the response's `status`."""
        request.tracing_context = {
            name.decode(): value.decode("latin-1")
            for name, value in call.head.headers
            if name in (b"traceparent", b"tracestate")
        }
        with replica._tracing_context(request):
            try:
                yield
            except BaseException as error:
                tracing.set_span_exception(error, escaped=False)
                raise
            finally:
                describe(request, call.status or None)

    return span
