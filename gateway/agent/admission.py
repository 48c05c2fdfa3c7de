"""Who gets the replica's next slot. Runs on the system loop, over Serve's own semaphore.

Workers that were refused wait in line, and each freed slot is granted to the first of them.
Serve's routers cannot wait in line: they ask, back off and ask again, so they would never find a
slot free. While one is asking, gateways and routers therefore take the last slot in turns.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any, Protocol

from .host import Host

# Beyond a router's longest back-off, for its probe and its call to arrive.
_ROUTER_SLACK = 0.15


class Claimant(Protocol):
    def grant(self, more_room: bool) -> None: ...


class Admission:
    def __init__(self, host: Host, on_stopping: Callable[[], None]) -> None:
        self._replica = host.replica
        self._semaphore = host.replica._semaphore
        self._line: dict[Claimant, None] = {}
        self._granting: asyncio.Task[None] | None = None
        self._changed = asyncio.Event()
        self._router_asks_until = 0.0
        self._routers_turn = False
        self._router_entering = False
        self._hooks: list[tuple[str, Any, Any]] = []
        self._watch_serve(on_stopping)

    @property
    def load(self) -> int:
        return self._semaphore._value  # type: ignore[no-any-return]

    @property
    def stopping(self) -> bool:
        return self._replica._shutting_down  # type: ignore[no-any-return]

    def try_acquire(self) -> bool:
        if self._line or self._semaphore.locked():
            return False
        if self._router_asks_until and self._kept_for_router(self.load + 1):
            return False
        self._semaphore._value += 1
        self._routers_turn = True
        return True

    def release(self) -> None:
        self._semaphore.release()
        if self._line:
            self._changed.set()

    def join_line(self, claimant: Claimant) -> None:
        self._line[claimant] = None
        if self._granting is None or self._granting.done():
            self._granting = asyncio.create_task(self._grant_in_turn())

    def leave_line(self, claimant: Claimant) -> None:
        self._line.pop(claimant, None)

    def close(self) -> None:
        for name, original, hook in self._hooks:
            # If another agent has wrapped ours since, ours stays and only passes calls on.
            if getattr(self._replica, name) is hook:
                setattr(self._replica, name, original)

    async def _grant_in_turn(self) -> None:
        while self._line:
            await self._semaphore.acquire()
            if not self._line:
                self._semaphore.release()
            elif self._kept_for_router(self.load):
                self._semaphore.release()
                self._changed.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    patience = self._router_asks_until - time.monotonic()
                    await asyncio.wait_for(self._changed.wait(), patience)
            else:
                claimant = next(iter(self._line))
                del self._line[claimant]
                self._routers_turn = True
                claimant.grant(more_room=not self._semaphore.locked())

    def _kept_for_router(self, slot_number: int) -> bool:
        return (
            self._routers_turn
            and slot_number >= self._replica.max_ongoing_requests
            and time.monotonic() < self._router_asks_until
        )

    def _watch_serve(self, on_stopping: Callable[[], None]) -> None:
        replica = self._replica
        can_accept, count = replica._can_accept_request, replica.get_num_ongoing_requests
        shut_down = replica.perform_graceful_shutdown

        def can_accept_request(*arguments: Any, **keywords: Any) -> Any:
            accepted = can_accept(*arguments, **keywords)
            if accepted:
                self._routers_turn, self._router_entering = False, True
                self._router_asks_until = 0.0
                self._changed.set()
            return accepted

        def get_num_ongoing_requests() -> Any:
            # Serve calls this for a router's probe, for a rejection, and once after accepting.
            if self._router_entering:
                self._router_entering = False
            elif self._semaphore.locked():
                backoff = replica._deployment_config.request_router_config.max_backoff_s
                self._router_asks_until = time.monotonic() + backoff + _ROUTER_SLACK
            return count()

        def perform_graceful_shutdown() -> Any:
            on_stopping()
            return shut_down()

        for name, hook in (
            ("_can_accept_request", can_accept_request),
            ("get_num_ongoing_requests", get_num_ongoing_requests),
            ("perform_graceful_shutdown", perform_graceful_shutdown),
        ):
            self._hooks.append((name, getattr(replica, name), hook))
            setattr(replica, name, hook)
