"""Tells which running handle calls belong to which of the agent's requests."""

import functools
import threading
from collections.abc import Callable, Mapping
from typing import Any

from ray.serve import batching
from ray.serve import context as serve_context
from ray.serve._private.replica_result import ActorReplicaResult

from ..hooks import Hooks


def running_calls() -> Callable[[str], Mapping[Any, Any]]:
    """Returns a function from a request's internal id to its calls, each with a `cancel`."""
    _keep_batches_apart()
    return getattr(serve_context, "_get_in_flight_requests", None) or _track_calls()


def is_the_agents(context: Any) -> bool:
    return bool(getattr(context, "cancel_on_parent_request_cancel", False))


@functools.cache
def _track_calls() -> Callable[[str], Mapping[Any, Any]]:
    """Serve leaves running calls to Ray's cancelling of tasks, and the agent's calls are none."""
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
    """A batch loop that kept its first request's context would be cancelled with that request."""
    if hasattr(serve_context, "_unset_request_context"):
        return
    process = batching._BatchQueue._process_batches

    async def process_for_everyone(*arguments: Any, **keywords: Any) -> None:
        context = serve_context._serve_request_context.get(None)
        if is_the_agents(context):
            shared = serve_context._RequestContext(route=context.route, app_name=context.app_name)
            serve_context._serve_request_context.set(shared)
        await process(*arguments, **keywords)

    batching._BatchQueue._process_batches = process_for_everyone
