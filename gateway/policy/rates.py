"""Rate limits that hold across a gateway's workers.

Each limit is one number in shared memory: the time at which its bucket will be full again. There
is no lock, so no worker ever waits for another. When two update it in the same instant, one
request goes uncounted.
"""

import mmap
import time
from collections.abc import Callable

from gateway.config.schema import MAX_KEYS

BUCKETS_SIZE = 2 * MAX_KEYS * 8


class Buckets:
    def __init__(self, descriptor: int = -1, clock: Callable[[], float] = time.monotonic) -> None:
        """`descriptor` is the file that the workers share; -1 for a process on its own."""
        self.full_at = memoryview(mmap.mmap(descriptor, BUCKETS_SIZE)).cast("d")
        self.clock = clock


class Limit:
    def __init__(self, buckets: Buckets, slot: int, per_second: float, burst: float) -> None:
        self.demand = 0.0  # what was asked for since the last report, granted or not
        self._full_at = buckets.full_at
        self._clock = buckets.clock
        self._slot = slot
        self._per_second = per_second
        self._burst = burst
        self._last_charge = 1.0
        self.set_share(1.0)

    def set_share(self, share: float) -> None:
        """This gateway's part of the limit."""
        self._cost = 1 / (self._per_second * share)
        self._tolerance = (max(1.0, self._burst * share) - 1) * self._cost

    def take(self) -> float:
        """Take one. Returns 0, or the seconds until there is one to take."""
        self.demand += 1
        now = self._clock()
        full_at = max(self._full_at[self._slot], now)
        wait = full_at - self._tolerance - now
        if wait > 1e-9:
            return wait
        self._full_at[self._slot] = full_at + self._cost
        return 0.0

    def wait(self) -> float:
        """For amounts that are known only afterwards: the seconds until the debt is paid."""
        wait = self._full_at[self._slot] - self._tolerance - self._clock()
        if wait <= 0:
            return 0.0
        self.demand += self._last_charge
        return wait

    def charge(self, amount: float) -> None:
        self.demand += amount
        self._last_charge = max(amount, 1.0)
        full_at = max(self._full_at[self._slot], self._clock())
        self._full_at[self._slot] = full_at + amount * self._cost
