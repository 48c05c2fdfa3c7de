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

# Of one request. Older ones have most likely ended.
_REMEMBERED_TASKS = 10_000
_TASKS = "_gateway_tasks_" + __name__.partition(".")[0]

# Ids and not references, which would keep each result in the object store until the request ends.
# The request's context owns the list, so it goes with the request.
_tasks: "weakref.WeakValueDictionary[str, deque[bytes]]" = weakref.WeakValueDictionary()


class ChildCalls:
    """A call is known to Serve only from the first step of its task on its router's loop.

    Loops run their work in order. So a sweep that takes the same way to a router's loop as a call
    finds every call that was made before it, and runs ahead of every later one.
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
    """Ray cancels the tasks and actor calls of a cancelled task, but our requests are no tasks."""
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
