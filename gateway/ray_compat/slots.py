"""A replica's slots, on the semaphore that Serve's own calls take."""

from typing import Any

from ray.serve._private import constants

from .adapter import SlotWatcher
from .hooks import Hooks


class SemaphoreSlots:
    REQUIRED_NAMES = (
        "_can_accept_request",
        "_deployment_config.request_router_config",
        "_semaphore._value",
        "_semaphore.locked",
        "max_ongoing_requests",
    )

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
        """Serve has no events for these, so three of the replica's methods are wrapped."""
        replica = self._replica
        can_accept, count = replica._can_accept_request, replica.get_num_ongoing_requests
        shut_down = replica.perform_graceful_shutdown

        def can_accept_request(*arguments: Any, **keywords: Any) -> Any:
            accepted = can_accept(*arguments, **keywords)
            if accepted:
                self._router_entering = True
                watcher.on_router_admitted()
            return accepted

        def get_num_ongoing_requests() -> Any:
            # Serve calls this for a router's probe, for a rejection, and once after accepting.
            if self._router_entering:
                self._router_entering = False
            elif self._semaphore.locked():
                watcher.on_router_waiting(_max_backoff(replica._deployment_config))
            return count()

        def perform_graceful_shutdown() -> Any:
            watcher.on_stopping()
            return shut_down()

        self._hooks.add(replica, "_can_accept_request", can_accept_request)
        self._hooks.add(replica, "get_num_ongoing_requests", get_num_ongoing_requests)
        self._hooks.add(replica, "perform_graceful_shutdown", perform_graceful_shutdown)

    def unwatch(self) -> None:
        self._hooks.remove_all()


def _max_backoff(config: Any) -> float:
    """A deployment's option, or in older releases a variable, or in the oldest a fixed time."""
    default = getattr(constants, "RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S", 1.0)
    return getattr(config.request_router_config, "max_backoff_s", default)
