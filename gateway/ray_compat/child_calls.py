"""Cancels the handle calls that a request has made so far, and none that it makes afterwards."""

import asyncio

from ray.serve import context as serve_context
from ray.serve._private.router import SingletonThreadRouter

from .older.child_calls import running_calls


class ChildCalls:
    """A call is known to Serve only from the first step of its task on its router's loop.

    Loops run their work in order. So a sweep that takes the same way to a router's loop as a call
    finds every call that was made before it, and runs ahead of every later one.
    """

    def __init__(self) -> None:
        self._unassigned = serve_context._get_requests_pending_assignment
        self._running = running_calls()

    def cancel(self, internal_id: str) -> None:
        """Call it on the user's loop, just before the request's task is cancelled."""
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
