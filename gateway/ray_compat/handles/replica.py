"""What handle calls on the link need of the replica that the agent runs in."""

import asyncio
import inspect
import os
import pickle
import sys
import threading
import weakref
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import ray
from ray.serve import context as serve_context

from ..replica.entry import WrapperMethods
from ..replica.hooks import Hooks
from .values import encode_error


class LocalReplica:
    """The replica that this code runs in. Making one patches the replica, so make only one."""

    def __init__(self, actor: Any) -> None:
        replica = actor._replica_impl
        self.id: str = replica._replica_id.unique_id
        self.user_loop: asyncio.AbstractEventLoop = replica._user_callable_wrapper.event_loop
        # If user code shares the system loop, it must never block waiting for that loop.
        self.has_one_loop = self.user_loop is replica._event_loop
        self.actor_handle = ray.get_runtime_context().current_actor
        self.methods = HandleMethods(actor)
        self.pending_results = PendingResults(replica)
        self.open_calls = OpenCalls(replica)


class HandleMethods:
    """Runs the user's method for a handle call, as Serve's replica does. On the user's loop."""

    def __init__(self, actor: Any) -> None:
        self._actor = actor
        self._wrapper = wrapper = actor._replica_impl._user_callable_wrapper
        self.call = WrapperMethods(wrapper).call
        # Calls already run on the user's loop, so skip the decorator that moves them there.
        self._call_generator = wrapper._call_user_generator.__wrapped__
        self._generators_use_threads = (
            wrapper._run_sync_methods_in_threadpool and wrapper._run_user_code_in_separate_thread
        )

    def name_client(self, request: Any) -> None:
        """Copy the client's address into the request context. A call's head lacks it."""
        context = serve_context._serve_request_context.get()
        vars(context)["_client"] = getattr(request, "_client", "")

    def generate(
        self, request: Any, arguments: Any, keywords: Any
    ) -> Awaitable[AsyncGenerator[Any, None]]:
        return self._call_generator(self._wrapper, request, arguments, keywords)  # type: ignore[no-any-return]

    def threaded_generator(
        self, request: Any, arguments: Any, keywords: Any
    ) -> Callable[[], Generator[Any, None, Any]] | None:
        """What starts the generator, if Serve would run it on a thread."""
        if not self._generators_use_threads:
            return None
        info = self._wrapper.get_user_method_info(request.call_method)
        method = info.callable
        if not (inspect.isfunction(method) or inspect.ismethod(method)):
            return None
        if inspect.iscoroutinefunction(method) or inspect.isasyncgenfunction(method):
            return None

        def start() -> Any:
            if not inspect.isgenerator(generator := method(*arguments, **keywords)):
                # Callers may match on the text, so it is the one that Serve raises.
                raise TypeError(
                    f"Called method '{info.name}' with `handle.options(stream=True)` "
                    "but it did not return a generator."
                )
            return generator

        return start

    def encode_error(self, error: BaseException) -> bytes:
        return encode_error(error, self._actor)


class PendingResults:
    """Values that wait to be fetched through Ray, as the result of an actor call.

    Whoever makes that call owns the object, exactly as after one of Serve's own calls. `ray.put`
    would not do: it needs the value at once, and its object dies with the replica that made it.
    Each value's source runs on the system loop. The methods are safe on any thread.
    """

    def __init__(self, replica: Any) -> None:
        self._sources: dict[str, Callable[[], Any]] = {}
        self.running = 0  # each takes one of the actor's concurrent calls
        handle = replica.handle_request

        def handle_request(metadata: Any, /, *arguments: Any, **keywords: Any) -> Any:
            source = self._sources.pop(getattr(metadata, "gateway_ticket", ""), None)
            return self._run(source) if source else handle(metadata, *arguments, **keywords)

        # The patch is never removed, because a fetch may be on its way.
        Hooks().replace(replica, "handle_request", handle_request)

    def __len__(self) -> int:
        return len(self._sources) + self.running

    def add(self, source: Callable[[], Awaitable[Any]]) -> str:
        """Returns a ticket, which is good for one `fetch`."""
        ticket = os.urandom(16).hex()
        self._sources[ticket] = source
        return ticket

    def withdraw(self, ticket: str) -> None:
        self._sources.pop(ticket, None)

    async def _run(self, source: Callable[[], Awaitable[Any]]) -> Any:
        self.running += 1
        try:
            return await source()
        finally:
            self.running -= 1


def fetch(actor: Any, ticket: str) -> Any:
    """An `ObjectRef` to one of that actor's pending results."""
    request = SimpleNamespace(gateway_ticket=ticket, is_http_request=False, is_grpc_request=False)
    return actor.handle_request.remote(pickle.dumps(request))


# A cancellation needs a few turns of the loop to reach every task, so only recent ones matter.
_REMEMBERED_CANCELS = 4096


class Child(Protocol):
    def cancel(self) -> None: ...


class _Origin(NamedTuple):
    parent: Any  # Serve's context of the request that made the call
    late_task: "asyncio.Task[Any] | None"  # what made the call, if the request was cancelled before


class OpenCalls:
    """Each request's open calls on the link, which are cancelled with it. Safe on any thread.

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
        for child, (parent, _task) in self.of_request(metadata.internal_request_id):
            if parent is cancelled or getattr(metadata, "is_direct_ingress", False):
                child.cancel()

    def cancel_children(self, internal_id: str) -> None:
        """For a request that an agent runs, which has an id of its own."""
        self._remember_cancel(internal_id)
        for child, _ in self.of_request(internal_id):
            child.cancel()

    def add(self, parent: Any, child: Child) -> None:
        """Call it in the task that makes the call."""
        internal_id = parent._internal_request_id
        with self._lock:
            task = self._watch_task(internal_id) if internal_id in self._cancelled else None
            self._children.setdefault(internal_id, {})[child] = _Origin(parent, task)

    def remove(self, parent: Any, child: Child) -> None:
        with self._lock:
            children = self._children[parent._internal_request_id]
            del children[child]
            if not children:
                del self._children[parent._internal_request_id]

    def of_request(self, internal_id: str) -> list[tuple[Child, _Origin]]:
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
            for child, (_, late_task) in self.of_request(internal_id):
                if late_task is task:
                    child.cancel()
