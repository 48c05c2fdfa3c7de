"""Cancels the handle calls of a request that was cancelled."""

import asyncio
from collections.abc import Sequence

from ray.serve import context as serve_context

# A handle's router has a thread of its own, and may register a call after its caller has ended.
_SWEEP_PAUSES = (0.25, 2.0)


class ChildCalls:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._unassigned = serve_context._get_requests_pending_assignment
        self._running = serve_context._get_in_flight_requests

    def cancel(self, internal_id: str, pauses: Sequence[float] = _SWEEP_PAUSES) -> None:
        """Cancel them now, and again after each pause."""
        for task in list(self._unassigned(internal_id).values()):
            task.get_loop().call_soon_threadsafe(task.cancel)
        for call in list(self._running(internal_id).values()):
            call.cancel()
        if pauses:
            self._loop.call_later(pauses[0], self.cancel, internal_id, pauses[1:])
