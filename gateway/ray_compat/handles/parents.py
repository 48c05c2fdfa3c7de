"""Cancels the carried calls of a request that is cancelled."""

import asyncio
import sys
import threading
import weakref
from functools import partial
from typing import Any, Protocol

from ray.serve import context as serve_context

from ..replica.hooks import Hooks

# A cancellation needs a few turns of the loop to reach every task, so only recent ones matter.
_REMEMBERED_CANCELS = 4096


class Child(Protocol):
    def cancel(self) -> None: ...


# A call's parent and, if that was already cancelled, the task that made the call.
_Origin = tuple[Any, "asyncio.Task[Any] | None"]


class Parents:
    """A parent is a request's context. Safe on any thread.

    A cancellation reaches a request's tasks one after another, so a task can make a call after its
    request's calls were cancelled. That call is cancelled when its task is. As in Serve, calls from
    a handler's clean-up run on, and so do later calls of a task that survives the cancellation.
    """

    def __init__(self, replica: Any) -> None:
        self._lock = threading.Lock()
        self._children: dict[str, dict[Child, _Origin]] = {}  # by the parent's internal id
        self._cancelled: dict[str, None] = {}  # internal ids, oldest first
        self._watched: weakref.WeakSet[asyncio.Task[Any]] = weakref.WeakSet()
        Hooks().observe(replica, "_on_request_cancelled", self._on_cancelled_by_serve)

    def _on_cancelled_by_serve(self, arguments: tuple[Any, ...], *_: Any) -> None:
        # Serve gives one id to all of a request's calls, so their siblings may share it.
        metadata, cancelled = arguments[0], serve_context._serve_request_context.get()
        self._remember_cancel(metadata.internal_request_id)
        for child, (parent, _task) in self.family(metadata.internal_request_id):
            if parent is cancelled or getattr(metadata, "is_direct_ingress", False):
                child.cancel()

    def cancel_children(self, internal_id: str) -> None:
        """For a request that an agent runs, which has an id of its own."""
        self._remember_cancel(internal_id)
        for child, _ in self.family(internal_id):
            child.cancel()

    def adopt(self, parent: Any, child: Child) -> None:
        """Call it in the task that makes the call."""
        internal_id = parent._internal_request_id
        with self._lock:
            task = self._watch_task(internal_id) if internal_id in self._cancelled else None
            self._children.setdefault(internal_id, {})[child] = (parent, task)

    def release(self, parent: Any, child: Child) -> None:
        with self._lock:
            children = self._children[parent._internal_request_id]
            del children[child]
            if not children:
                del self._children[parent._internal_request_id]

    def family(self, internal_id: str) -> list[tuple[Child, _Origin]]:
        with self._lock:
            return list(self._children.get(internal_id, {}).items())

    def _remember_cancel(self, internal_id: str) -> None:
        with self._lock:
            self._cancelled[internal_id] = None
            if len(self._cancelled) > _REMEMBERED_CANCELS:
                del self._cancelled[next(iter(self._cancelled))]

    def _watch_task(self, internal_id: str) -> "asyncio.Task[Any] | None":
        is_clean_up = isinstance(sys.exc_info()[1], (asyncio.CancelledError, GeneratorExit))
        if is_clean_up or asyncio._get_running_loop() is None:
            return None
        task = asyncio.current_task()
        if task is not None and task not in self._watched:
            self._watched.add(task)
            task.add_done_callback(partial(self._cancel_late_calls, internal_id))
        return task

    def _cancel_late_calls(self, internal_id: str, task: "asyncio.Task[Any]") -> None:
        if task.cancelled():
            for child, (_, late_task) in self.family(internal_id):
                if late_task is task:
                    child.cancel()
