"""A replica's slots where it has no semaphore, and admits by its count of running requests."""

import asyncio
from collections import deque
from typing import Any

from ..adapter import SlotWatcher
from ..hooks import Hooks

# These releases' routers have no option for it.
_MAX_BACKOFF = 1.0
# Nothing tells a waiter that `max_ongoing_requests` was raised.
_RECHECK_SECONDS = 0.25


def admits_by_count(replica: Any) -> bool:
    return hasattr(replica, "_wrap_user_method_call") and not hasattr(replica, "_semaphore")


class CountedSlots:
    """A slot is one of that count, so Serve also drains it and reports it as a running request."""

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
        # The class's own method, because the hooks of all agents take a call for a router's.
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
