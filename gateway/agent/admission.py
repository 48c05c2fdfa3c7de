"""Decides who gets the replica's next slot. Runs on the system loop.

Workers that were refused wait in line, and each freed slot is granted to the first of them.
Serve's routers cannot wait in line: they ask, back off and ask again, so they would never find a
slot free. While one is asking, the last free slot therefore alternates between us and them.
"""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..ray_compat.replica.adapter import Slots
from .call import Call

if TYPE_CHECKING:
    from .peer import Peer

# Added to a router's longest back-off, for its probe and its call to arrive.
_ROUTER_SLACK = 0.15
# Serve wakes nobody when `max_ongoing_requests` is raised, so we poll it while workers wait.
_CAPACITY_CHECK = 0.25

_SHORT_SECONDS = 0.01  # standby is offered while the last second's calls took less, on average
_LONGEST_WAIT = 0.05  # on standby
_PLACES_PER_SLOT = 2
_MOST_PLACES = 16


class Admission:
    def __init__(self, slots: Slots, on_stopping: Callable[[], None]) -> None:
        self._slots = slots
        self._on_stopping = on_stopping
        self._line: dict[Peer, None] = {}
        self._granting: asyncio.Task[None] | None = None
        self._capacity_check: asyncio.TimerHandle | None = None
        self._changed = asyncio.Event()
        self._router_asks_until = 0.0
        self._routers_turn = False
        self._reconfigures = 0  # how many `reconfigure` calls are running
        slots.watch(self)

    @property
    def is_contended(self) -> bool:
        """Whether a worker in line, or one of Serve's routers, is waiting for a slot."""
        return bool(self._line) or time.monotonic() < self._router_asks_until

    def try_acquire(self, limit: int = 0) -> bool:
        if self._line or self._reconfigures or (limit and self._slots.load >= limit):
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

    def join_line(self, peer: "Peer") -> None:
        self._line[peer] = None
        self._changed.set()
        if self._granting is None or self._granting.done():
            self._granting = asyncio.create_task(self._grant_slots())
        if self._capacity_check is None:
            self._check_capacity(self._slots.capacity)

    def leave_line(self, peer: "Peer") -> None:
        self._line.pop(peer, None)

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

    async def _grant_slots(self) -> None:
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
            elif peer := next((p for p in self._line if not 0 < p.limit < slots.load), None):
                del self._line[peer]
                self._routers_turn = True
                peer.grant(more_room=not slots.is_full and slots.load != peer.limit)
            else:
                slots.release()
                self._changed.clear()
                # Nothing tells us when one of Serve's own requests ends.
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(self._changed.wait(), _CAPACITY_CHECK)

    def _check_capacity(self, before: int) -> None:
        self._capacity_check = None
        if self._granting is None or self._granting.done():
            return
        capacity, loop = self._slots.capacity, asyncio.get_running_loop()
        if capacity > before:
            self._granting.cancel()
            self._granting = loop.create_task(self._grant_slots())
        self._capacity_check = loop.call_later(_CAPACITY_CHECK, self._check_capacity, capacity)

    def _kept_for_router(self, slot_number: int) -> bool:
        return (
            self._routers_turn
            and slot_number >= self._slots.capacity
            and time.monotonic() < self._router_asks_until
        )


class StandbyQueue:
    """Lets a few requests wait in the replica while its calls are short.

    A freed slot is then filled at once, and not a round trip later. A call on standby holds no slot
    and has run no user code, so it can still be refused. That happens as soon as calls become slow,
    or another caller waits for a slot.
    """

    def __init__(
        self,
        slots: Slots,
        admission: Admission,
        start: Callable[[Call, "Peer"], None],
        announce: Callable[[int], None],
    ) -> None:
        self.places = 0  # for each worker
        self.waiting: deque[tuple[Call, Peer]] = deque()
        self._slots = slots
        self._admission = admission
        self._start = start
        self._announce = announce
        self._timer: asyncio.TimerHandle | None = None
        self._calls, self._seconds = 0, 0.0  # since the last review

    def add(self, call: Call, peer: "Peer") -> bool:
        """Returns whether there was a place. The limit counts the worker's running calls too."""
        has_place = self.places and len(peer.calls) < self._slots.capacity + self.places
        if not has_place or self._admission.is_contended:
            return False
        self.waiting.append((call, peer))
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_LONGEST_WAIT, self._check)
        return True

    def fill(self) -> None:
        """Call it after a slot was released."""
        if not self._admission.try_acquire():
            self.refuse_all()
            return
        call, peer = self.waiting.popleft()
        now = time.monotonic()
        call.waited, call.started_at = now - call.started_at, now
        self._start(call, peer)

    def refuse_all(self) -> None:
        while self.waiting:
            call, peer = self.waiting.popleft()
            del peer.calls[call.stream]
            peer.refuse(call.stream)

    def observe(self, seconds: float) -> None:
        self._calls += 1
        self._seconds += seconds

    def review(self) -> None:
        """Called each second, to offer or withdraw standby by the mean time of its calls."""
        are_short = self._seconds < _SHORT_SECONDS * self._calls
        self._calls, self._seconds = 0, 0.0
        self._offer(min(_PLACES_PER_SLOT * self._slots.capacity, _MOST_PLACES) if are_short else 0)

    def _offer(self, places: int) -> None:
        if places != self.places:
            self.places = places
            self._announce(places)

    def _check(self) -> None:
        self._timer = None
        if not self.waiting:
            return
        left = self.waiting[0][0].started_at + _LONGEST_WAIT - time.monotonic()
        if left > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check)
        else:
            self._calls, self._seconds = 0, 0.0
            self._offer(0)
            self.refuse_all()
