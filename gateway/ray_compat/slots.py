"""A replica's slots, on the semaphore that Serve's own calls take."""

from typing import Any

from . import names
from .adapter import SlotWatcher
from .hooks import Hooks


class SemaphoreSlots:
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
        """Serve has no events for these, so four of the replica's methods are observed."""
        replica, hooks = self._replica, self._hooks

        def on_verdict(_arguments: Any, _keywords: Any, accepted: Any) -> None:
            if accepted:
                self._router_entering = True
                watcher.on_router_admitted()

        def on_count(*_: Any) -> None:
            # Serve calls this for a router's probe, for a rejection, and once after accepting.
            if self._router_entering:
                self._router_entering = False
            elif self._semaphore.locked():
                watcher.on_router_waiting(_max_backoff(replica._deployment_config))

        hooks.observe(replica, "_can_accept_request", on_verdict)
        hooks.observe(replica, "get_num_ongoing_requests", on_count)
        # It returns a coroutine, so the watcher hears of the shutdown before any of it has run.
        hooks.observe(replica, "perform_graceful_shutdown", lambda *_: watcher.on_stopping())
        hooks.surround(replica, "reconfigure", watcher.reconfiguring)

    def unwatch(self) -> None:
        self._hooks.remove_all()


def _max_backoff(config: Any) -> float:
    """A deployment's option, or in older releases a variable, or in the oldest a fixed time."""
    own: float | None = getattr(config.request_router_config, "max_backoff_s", None)
    return names.constant("RAY_SERVE_ROUTER_RETRY_MAX_BACKOFF_S", 1.0) if own is None else own
