"""Decides who gets the replica's next slot. Runs on the system loop.

Workers that were refused wait in line, and each freed slot is granted to the first of them.
Serve's routers cannot wait in line: they ask, back off and ask again, so they would never find a
slot free. While one is asking, gateways and routers therefore take the last slot in turns.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Protocol

from ..ray_compat.adapter import Slots

# Added to a router's longest back-off, for its probe and its call to arrive.
_ROUTER_SLACK = 0.15
# Serve wakes nobody when `max_ongoing_requests` is raised, so a line looks for itself this often.
_CAPACITY_CHECK = 0.25


class Claimant(Protocol):
    def grant(self, more_room: bool) -> None:
        """The claimant now holds a slot, and must use or release it."""


class Admission:
    def __init__(self, slots: Slots, on_stopping: Callable[[], None]) -> None:
        self._slots = slots
        self._on_stopping = on_stopping
        self._line: dict[Claimant, None] = {}
        self._granting: asyncio.Task[None] | None = None
        self._capacity_check: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._router_asks_until = 0.0
        self._routers_turn = False
        self._reconfigures = 0  # that are running
        slots.watch(self)

    @property
    def is_contended(self) -> bool:
        """Whether a worker in line, or one of Serve's routers, is waiting for a slot."""
        return bool(self._line) or time.monotonic() < self._router_asks_until

    def try_acquire(self) -> bool:
        if self._line or self._reconfigures:
            return False
        if self._router_asks_until and self._kept_for_router(self._slots.load + 1):
            return False
        if not self._slots.try_acquire():
            return False
        self._routers_turn = True
        return True

    def release(self) -> None:
        self._slots.release()
        if self._line:
            self._changed.set()

    def join_line(self, claimant: Claimant) -> None:
        self._line[claimant] = None
        if self._granting is None or self._granting.done():
            self._granting = asyncio.create_task(self._grant_in_turn())
        if self._capacity_check is None:
            self._check_capacity(self._slots.capacity)

    def leave_line(self, claimant: Claimant) -> None:
        self._line.pop(claimant, None)

    def close(self) -> None:
        self._slots.unwatch()

    # From the replica, as its `SlotWatcher`

    def on_router_admitted(self) -> None:
        self._routers_turn = False
        self._router_asks_until = 0.0
        self._changed.set()

    def on_router_waiting(self, max_backoff: float) -> None:
        self._router_asks_until = time.monotonic() + max_backoff + _ROUTER_SLACK

    @contextlib.contextmanager
    def reconfiguring(self) -> Iterator[None]:
        self._reconfigures += 1
        try:
            yield
        finally:
            self._reconfigures -= 1
            self._changed.set()

    def on_stopping(self) -> None:
        self._on_stopping()

    async def _grant_in_turn(self) -> None:
        slots = self._slots
        while self._line:
            await slots.acquire()
            # Serve hands a freed slot to its waiter even if the limit has been lowered since.
            if not self._line or slots.load > slots.capacity:
                slots.release()
            elif self._reconfigures:
                slots.release()
                self._changed.clear()
                await self._changed.wait()
            elif self._kept_for_router(slots.load):
                slots.release()
                self._changed.clear()
                with contextlib.suppress(asyncio.TimeoutError):
                    timeout = self._router_asks_until - time.monotonic()
                    await asyncio.wait_for(self._changed.wait(), timeout)
            else:
                claimant = next(iter(self._line))
                del self._line[claimant]
                self._routers_turn = True
                claimant.grant(more_room=not slots.is_full)

    def _check_capacity(self, before: int) -> None:
        self._capacity_check = None
        if self._granting is None or self._granting.done():
            return
        capacity, loop = self._slots.capacity, asyncio.get_running_loop()
        if capacity > before:
            self._granting.cancel()
            self._granting = loop.create_task(self._grant_in_turn())
        self._capacity_check = loop.call_later(_CAPACITY_CHECK, self._check_capacity, capacity)

    def _kept_for_router(self, slot_number: int) -> bool:
        return (
            self._routers_turn
            and slot_number >= self._slots.capacity
            and time.monotonic() < self._router_asks_until
        )
