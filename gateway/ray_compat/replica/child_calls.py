"""Cancels the calls and tasks that a request has started so far, and none that it starts later."""

import asyncio
import contextlib
import functools
import weakref
from collections import deque
from typing import Any

import ray
from ray.serve import context as serve_context
from ray.serve._private.router import SingletonThreadRouter

from .. import names
from .hooks import Hooks
from .older import is_the_agents, running_calls

# Only this many of a request's Ray tasks can be cancelled. Earlier ones have most likely ended.
_REMEMBERED_TASKS = 10_000
_TASKS = "_gateway_tasks_" + __name__.partition(".")[0]

# Each request's Ray tasks, by its internal id. They are kept as ids, because a reference would pin
# the task's result until the request ends. Only the request's context holds its list strongly.
_tasks: "weakref.WeakValueDictionary[str, deque[bytes]]" = weakref.WeakValueDictionary()


class ChildCalls:
    """Cancels a request's handle calls, Ray tasks and actor calls.

    Serve learns of a handle call only when the call's task first runs on its router's loop, so a
    call that was just made cannot be found yet. The search for calls is therefore queued on that
    loop as a call is. A loop runs its work in order, so the search finds every call that was made
    before the cancellation, and none that was made after it.
    """

    def __init__(self) -> None:
        self._unassigned = serve_context._get_requests_pending_assignment
        self._running = running_calls()
        if not names.RAY_TASKS.lost:
            _track_ray_tasks()

    def cancel(self, internal_id: str) -> None:
        """Call it on the user's loop, just before the request's task is cancelled."""
        for task_id in tuple(_tasks.pop(internal_id, ())):
            # Ray raises for a task that it has forgotten, since nobody has its reference.
            with contextlib.suppress(TypeError, ValueError):
                ray.cancel(ray.ObjectRef(task_id))
        router_loop = SingletonThreadRouter._asyncio_loop
        if router_loop is not None:
            # Two turns, as for a call: one makes its task, and the next starts it.
            router_loop.call_soon_threadsafe(router_loop.call_soon, self._sweep, internal_id, True)
        # With RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP=0, routers are on the user's loop.
        asyncio.get_running_loop().call_soon(self._sweep, internal_id, router_loop is None)

    def _sweep(self, internal_id: str, running_too: bool) -> None:
        loop = asyncio.get_running_loop()
        for task in list(self._unassigned(internal_id).values()):
            if task.get_loop() is loop:
                task.cancel()
        if running_too:
            for call in list(self._running(internal_id).values()):
                call.cancel()


@functools.cache
def _track_ray_tasks() -> None:
    """Ray cancels a cancelled task's children, but a request on the link is not a Ray task."""
    hooks = Hooks()
    hooks.observe(ray.remote_function.RemoteFunction, "_remote", _track)
    hooks.observe(ray.actor.ActorHandle, "_actor_method_call", _track)


def _track(arguments: tuple[Any, ...], _keywords: Any, result: Any) -> None:
    context = serve_context._serve_request_context.get(None)
    if is_the_agents(context) and not _is_serves_actor(arguments[0]):
        ref = result[0] if isinstance(result, list) and result else result
        ref = ref.completed() if isinstance(ref, ray.ObjectRefGenerator) else ref
        if isinstance(ref, ray.ObjectRef):
            tasks = vars(context).setdefault(_TASKS, deque(maxlen=_REMEMBERED_TASKS))
            _tasks[context._internal_request_id] = tasks
            tasks.append(ref.binary())


def _is_serves_actor(target: Any) -> bool:
    """A handle that is made during a request polls the controller in that request's context."""
    creator = vars(target).get("_ray_actor_creation_function_descriptor")
    return str(getattr(creator, "module_name", "")).startswith("ray.serve")
