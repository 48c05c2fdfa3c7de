"""Lets a few requests wait in the replica while its calls are short. Runs on the system loop.

A freed slot is then filled at once, and not a round trip later. A call on standby holds no slot
and has run no user code, so it can still be refused. That happens as soon as calls turn slow, or
another caller is owed the slot.
"""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING

from ..ray_compat.adapter import Slots
from .admission import Admission
from .call import Call

if TYPE_CHECKING:
    from .peer import Peer

_SHORT_SECONDS = 0.01  # the mean time of the calls in the last second
_LONGEST_WAIT = 0.05
_PLACES_PER_SLOT = 2
_MOST_PLACES = 16


class Standby:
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
        """Returns whether there was a place. A worker's other calls hold the slots or wait too."""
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
        """Called each second."""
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
