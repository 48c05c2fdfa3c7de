"""Stand-ins for what older releases of Ray lack. docs/internals.md says which needs which.

This module loads on every release, so each part imports Ray's private names when it is used.
"""

import asyncio
import dataclasses
import functools
import inspect
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from ray.serve import context as serve_context
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from starlette.requests import Request
from starlette.responses import Response

from ..version import LLM_TOO_OLD
from .adapter import Head, InvalidLlmRequest, SlotWatcher
from .hooks import Hooks
from .metrics import ReplicaMetrics

logger = logging.getLogger("ray.serve")

# The longest that a router of these releases waits before it asks a full replica again.
_MAX_BACKOFF = 1.0
# Nothing tells a waiter that `max_ongoing_requests` was raised.
_RECHECK_SECONDS = 0.25


def admits_by_count(replica: Any) -> bool:
    return hasattr(replica, "_wrap_user_method_call") and not hasattr(replica, "_semaphore")


class CountedSlots:
    """The slots of a replica that has no semaphore, and admits by its count of running requests.

    Taking a slot raises that count, so Serve also drains the call and reports it as running.
    """

    def __init__(self, replica: Any) -> None:
        self._replica = replica
        self._metrics = replica._metrics_manager
        self._waiters: deque[asyncio.Future[None]] = deque()
        self._router_entering = False
        self._hooks = Hooks()

    @property
    def load(self) -> int:
        return self._metrics._num_ongoing_requests  # type: ignore[no-any-return]

    @property
    def capacity(self) -> int:
        return self._replica._deployment_config.max_ongoing_requests  # type: ignore[no-any-return]

    @property
    def is_full(self) -> bool:
        return self.load >= self.capacity

    @property
    def is_stopping(self) -> bool:
        return self._replica._shutting_down  # type: ignore[no-any-return]

    def try_acquire(self) -> bool:
        if self.is_full:
            return False
        # Go round the instance's hooks, or every agent would think that a router had been admitted.
        type(self._metrics).inc_num_ongoing_requests(self._metrics)
        return True

    async def acquire(self) -> None:
        if self.try_acquire():
            return
        waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters.append(waiter)
        try:
            while not waiter.done():
                await asyncio.wait([waiter], timeout=_RECHECK_SECONDS)
                self._hand_over()
        except asyncio.CancelledError:
            if waiter.done():
                self.release()
            else:
                self._waiters.remove(waiter)
            raise

    def release(self) -> None:
        self._metrics.dec_num_ongoing_requests()  # through the hooks, which hand the slot over

    def watch(self, watcher: SlotWatcher) -> None:
        replica, metrics, hooks = self._replica, self._metrics, self._hooks

        def on_enter(*_: Any) -> None:
            self._router_entering = True
            watcher.on_router_admitted()

        def on_count(*_: Any) -> None:
            # Serve calls this for a router's probe, before each admission, and once after it.
            if self._router_entering:
                self._router_entering = False
            elif self.is_full:
                watcher.on_router_waiting(_MAX_BACKOFF)

        hooks.observe(metrics, "inc_num_ongoing_requests", on_enter)
        hooks.observe(metrics, "dec_num_ongoing_requests", lambda *_: self._hand_over())
        hooks.observe(replica, "get_num_ongoing_requests", on_count)
        hooks.observe(replica, "perform_graceful_shutdown", lambda *_: watcher.on_stopping())
        hooks.surround(replica, "reconfigure", watcher.reconfiguring)

    def unwatch(self) -> None:
        self._hooks.remove_all()

    def _hand_over(self) -> None:
        while self._waiters and self.try_acquire():
            self._waiters.popleft().set_result(None)


class CountedMetrics(ReplicaMetrics):
    """Serve's metrics and log beside `CountedSlots`, which already counts running requests."""

    def record_start(self) -> None:
        pass

    def record_success(self, route: str, ms: float) -> None:
        self._metrics.record_request_metrics(route=route, latency_ms=ms, was_error=False)

    def record_end(self, request: Any, error: BaseException | None, status: str, ms: float) -> None:
        from ray.serve._private.logging_utils import access_log_msg

        if not status:
            cancelled = isinstance(error, asyncio.CancelledError)
            status = "OK" if error is None else "CANCELLED" if cancelled else "ERROR"
        route = request.route
        line = access_log_msg(
            method=request._http_method or "CALL",
            route=route or request.call_method,
            status=status,
            latency_ms=ms,
        )
        # This loop has no request context, from which Serve's log would take these.
        fields = {"route": route, "request_id": request.request_id, "application": request.app_name}
        logger.info(line, extra={"serve_access_log": True, **fields})
        self._metrics.record_request_metrics(
            route=route, latency_ms=ms, was_error=error is not None
        )


def needs_the_proxy(wrapper: Any) -> bool:
    """Whether Serve's HTTP entry point works only with the `receive` of Serve's own proxy."""
    if not hasattr(wrapper, "_call_http_entrypoint"):
        return hasattr(wrapper, "_prepare_args_for_http_request")
    # The first such entry point always calls this method of `receive`. Later ones check for it with
    # `hasattr`, which puts its name among their constants.
    code = inspect.unwrap(wrapper._call_http_entrypoint).__code__
    fetch = "fetch_until_disconnect"
    return fetch in code.co_names and fetch not in code.co_consts


class DirectMethods:
    """Runs the deployment's methods where Serve's entry point reads bodies only from its proxy."""

    def __init__(self, wrapper: Any) -> None:
        from ray.serve._private.http_util import ASGIArgs

        self._asgi_args = ASGIArgs
        self.loop: asyncio.AbstractEventLoop = wrapper._user_code_event_loop
        self._wrapper = wrapper
        self.info = getattr(wrapper, "get_user_method_info", None) or wrapper._get_user_method_info

    async def call(self, request: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        return await self._run(self.info(request.call_method), arguments, keywords)

    async def call_http(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        method = self.info("__call__")
        if method.is_asgi_app:
            await self._run(method, (scope, receive, send), {})
            return
        answer = self._wrapper._send_user_result_over_asgi
        connection = self._asgi_args(scope, receive, send)
        arguments = (Request(scope, receive, send),) if method.takes_any_args else ()
        try:
            await answer(await self._run(method, arguments, {}), connection)
        except (BackPressureError, DeploymentUnavailableError) as error:
            await answer(Response(error.message, 503), connection)
            raise
        except Exception:
            await answer(Response("Internal Server Error", 500), connection)
            raise

    async def _run(self, method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        # Serve would run a plain generator to its end in a thread, and return nothing.
        if not inspect.isgeneratorfunction(method.callable):
            result, _ = await self._wrapper._call_func_or_gen(
                method.callable, args=arguments, kwargs=keywords
            )
            if not (inspect.isgenerator(result) or inspect.isasyncgen(result)):
                return result
        raise TypeError(f"{method.name} returned a generator, and this call takes one result.")


def running_calls() -> Callable[[str], Mapping[Any, Any]]:
    """Returns a function from a request's internal id to its calls, each with a `cancel`."""
    _keep_batches_apart()
    return getattr(serve_context, "_get_in_flight_requests", None) or _track_calls()


def is_the_agents(context: Any) -> bool:
    """Whether the agent made this request context."""
    return bool(getattr(context, "cancel_on_parent_request_cancel", False))


@functools.cache
def _track_calls() -> Callable[[str], Mapping[Any, Any]]:
    """Lists running handle calls where Serve does not, because it relies on Ray's cancelling."""
    from ray.serve._private.replica_result import ActorReplicaResult

    calls: dict[str, dict[int, Any]] = {}
    # Calls start on the routers' thread, and end on one of Ray's own.
    lock = threading.Lock()

    def forget(parent: str, key: int, _result: Any) -> None:
        with lock:
            calls.get(parent, {}).pop(key, None)
            if not calls.get(parent):
                calls.pop(parent, None)

    def track(arguments: tuple[Any, ...], _keywords: Any, _result: Any) -> None:
        call, context = arguments[0], serve_context._serve_request_context.get(None)
        if is_the_agents(context):
            parent = context._internal_request_id
            with lock:
                calls.setdefault(parent, {})[id(call)] = call
            call.add_done_callback(functools.partial(forget, parent, id(call)))

    def calls_of(parent: str) -> Mapping[int, Any]:
        with lock:
            return dict(calls.get(parent, {}))

    Hooks().observe(ActorReplicaResult, "__init__", track)
    return calls_of


@functools.cache
def _keep_batches_apart() -> None:
    """Gives the loop of `serve.batch` a context of its own, where Serve does not.

    In its first request's context, its handle calls would be cancelled with that request.
    """
    if hasattr(serve_context, "_unset_request_context"):
        return
    from ray.serve import batching

    process = batching._BatchQueue._process_batches

    async def process_for_everyone(*arguments: Any, **keywords: Any) -> None:
        context = serve_context._serve_request_context.get(None)
        if is_the_agents(context):
            shared = serve_context._RequestContext(route=context.route, app_name=context.app_name)
            serve_context._serve_request_context.set(shared)
        await process(*arguments, **keywords)

    Hooks().replace(batching._BatchQueue, "_process_batches", process_for_everyone)


def route_finder(replica: Any) -> Callable[[str, Head], str] | None:
    """Finds a request's route template. None if the gateway gets templates, or there are none."""
    from ray.serve._private.common import EndpointInfo
    from ray.serve._private.thirdparty.get_asgi_route_name import get_asgi_route_name

    if any(field.name == "route_patterns" for field in dataclasses.fields(EndpointInfo)):
        return None
    app = replica._user_callable_asgi_app
    if not hasattr(app, "routes"):
        return None

    def find_route(kind: str, head: Head) -> str:
        if kind not in ("http", "websocket"):
            return head.route
        scope = {
            "type": kind,
            "method": head.method,
            "path": head.path,
            "root_path": head.root_path,
            "headers": head.headers,
        }
        return get_asgi_route_name(app, scope) or head.route

    return find_route


class UncallableServer:
    """Refuses requests to a ray.serve.llm server that is too old, but is configured as a model."""

    has_adapters = runs_prefill = False
    batch_seconds = 0.0

    def parse(self, method: str, body: dict[str, Any]) -> NoReturn:
        raise InvalidLlmRequest(f"{LLM_TOO_OLD}; send the request to the application's own route")
