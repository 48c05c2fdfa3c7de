"""Rate limits that hold across a gateway's workers.

Each limit is a leaky bucket in shared memory: how full it was, and when. There is no lock, so no
worker ever waits for another. When two update it in the same instant, one request goes uncounted.
"""

import mmap
import time
import zlib
from collections.abc import Callable

MAX_KEYS = 10_000

_LEVEL, _TIME, _OWNER = range(3)
_CELLS = 3
BUCKETS_SIZE = 2 * MAX_KEYS * _CELLS * 8


class Buckets:
    def __init__(self, descriptor: int = -1, clock: Callable[[], float] = time.monotonic) -> None:
        """`descriptor` is the file that the workers share; -1 for a process on its own."""
        self.cells = memoryview(mmap.mmap(descriptor, BUCKETS_SIZE)).cast("d")
        self.clock = clock


class Limit:
    def __init__(
        self, buckets: Buckets, index: int, per_second: float, burst: float, owner: str = ""
    ) -> None:
        # What was asked for since the last report, granted or not, in seconds of the whole limit.
        self.demand = 0.0
        self._bucket = buckets.cells[index * _CELLS : (index + 1) * _CELLS]
        self._clock = buckets.clock
        self._whole_rate = self._rate = per_second
        self._whole_slack = self._slack = max(burst - 1, 0)
        self._last_charge = 1.0
        # A reload keeps the level of a limit that is unchanged, and of no other.
        signature = zlib.crc32(f"{owner} {per_second} {burst}".encode())
        if self._bucket[_OWNER] != signature:
            self._bucket[_LEVEL], self._bucket[_OWNER] = 0, signature

    def set_share(self, share: float) -> None:
        """This gateway's part of the limit."""
        if self._rate != self._whole_rate * share:
            self._add(0)  # The past drained at the old rate.
            self._rate, self._slack = self._whole_rate * share, self._whole_slack * share

    def take(self) -> float:
        """Take one. Returns 0, or the seconds until there is one to take."""
        self.demand += 1 / self._whole_rate
        level, now = self._level()
        if level > self._slack + 1e-6:
            return (level - self._slack) / self._rate
        self._bucket[_LEVEL], self._bucket[_TIME] = level + 1, now
        return 0.0

    def wait(self) -> float:
        """For amounts that are known only afterwards: the seconds until the debt is paid."""
        excess = self._level()[0] - self._slack
        if excess <= 0:
            return 0.0
        self.demand += self._last_charge / self._whole_rate
        return excess / self._rate

    def charge(self, amount: float) -> None:
        self.demand += amount / self._whole_rate
        self._last_charge = max(amount, 1.0)
        self._add(amount)

    def _add(self, amount: float) -> None:
        level, now = self._level()
        self._bucket[_LEVEL], self._bucket[_TIME] = level + amount, now

    def _level(self) -> tuple[float, float]:
        """The level now, and the time."""
        # The clock comes last, so that another worker's update is never in the future.
        then, level, now = self._bucket[_TIME], self._bucket[_LEVEL], self._clock()
        level -= (now - then) * self._rate
        return (level if level > 0 else 0.0), now
