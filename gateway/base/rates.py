"""Rate and concurrency limits that hold across a gateway's workers, in memory that they share.

A rate limit is a leaky bucket: how full it was, and when. There is no lock, so no worker ever waits
for another. When two update a bucket in the same instant, one request goes uncounted.
"""

import fcntl
import hashlib
import math
import mmap
import os
import struct
import time
import zlib
from collections.abc import Callable
from functools import lru_cache

MAX_KEYS = 10_000
BUCKET_CELLS = 4
COUNTERS = 2**16  # in each worker's row

_LEVEL, _TIME, _OWNER, _EMPTY_AT = range(BUCKET_CELLS)
_WAYS = 8  # buckets in each set of a `HashedLimit`'s table
_HASHED_BUCKETS = 2**16
_MARKS = 2**16
_LABELS = 200
_ROWS = 256
# The sizes, in doubles, of the parts before the rows: the keys' buckets, the tables of buckets for
# callers and for addresses, the marks, the labels, and the number of rows in use.
_PARTS = (2 * MAX_KEYS * BUCKET_CELLS, *[_HASHED_BUCKETS * BUCKET_CELLS] * 2, _MARKS, _LABELS, 1)
_ROWS_START = 8 * sum(_PARTS)
BUCKETS_SIZE = _ROWS_START + 4 * COUNTERS * _ROWS


def fingerprint(data: bytes) -> int:
    """The same in every worker, never 0, and small enough for a double to hold exactly."""
    return (int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "big") >> 12) + 1


class Buckets:
    """The shared memory. Its size is fixed, and only the pages that are used take any."""

    def __init__(self, descriptor: int = -1, clock: Callable[[], float] = time.monotonic) -> None:
        """`descriptor` is the file that the workers share; -1 for a process on its own."""
        self.clock = clock
        memory = memoryview(mmap.mmap(descriptor, BUCKETS_SIZE))
        doubles, parts = memory[:_ROWS_START].cast("d"), []
        for size in _PARTS:
            parts.append(doubles[:size])
            doubles = doubles[size:]
        # Addresses have a table of their own, so that a flood of them displaces no caller.
        self.cells, self.callers, self.addresses, self._marks, self._labels, self._in_use = parts
        self._counters = memory[_ROWS_START:].cast("i")
        row = _claim_row(descriptor) if descriptor >= 0 else 0
        self.own_counters = self._counters[row * COUNTERS : (row + 1) * COUNTERS]
        if self._in_use[0] > row:
            # The requests that a dead worker counted here ended with it.
            self.own_counters.cast("B")[:] = bytes(4 * COUNTERS)
        self._rows = row + 1
        self.announce_row()

    def announce_row(self) -> None:
        """Make `total` include our row. A worker that starts with us may undo it, so repeat it."""
        if self._in_use[0] < self._rows:
            self._in_use[0] = self._rows

    def total(self, counter: int) -> int:
        """One counter's sum over all workers."""
        return sum(self._counters[counter : int(self._in_use[0]) * COUNTERS : COUNTERS])

    def is_marked(self, mark: int) -> bool:
        return self._marks[mark % _MARKS] == mark

    def mark(self, mark: int) -> None:
        """Remember a fingerprint for all workers, until another one hashes to its place."""
        self._marks[mark % _MARKS] = mark

    def claim_label(self, name: str) -> bool:
        """Whether this name is among the first few, which may be a metric's label."""
        labels, wanted = self._labels.tolist(), fingerprint(name.encode())
        if wanted in labels:
            return True
        if 0 not in labels:
            return False
        self._labels[labels.index(0)] = wanted
        return True


def _claim_row(descriptor: int) -> int:
    """The kernel drops a process's lock when it dies, which frees its row for its successor."""
    for row in range(_ROWS):
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, row)
        except (BlockingIOError, PermissionError):
            continue
        return row
    return os.getpid() % _ROWS


class Concurrency:
    """A bound on one caller's open requests.

    Each worker counts in a row that only it writes, so no update is lost, and a dead worker's row
    can be wiped. A row is a counting Bloom filter: a caller has four counters, which others may
    share, so the smallest of them is the best estimate of its count.
    """

    __slots__ = ("_buckets", "_counters", "_most")

    def __init__(self, buckets: Buckets, most: int, owner: str) -> None:
        self._buckets = buckets
        self._most = most
        digest = hashlib.blake2b(owner.encode(), digest_size=8).digest()
        self._counters: set[int] = set(struct.unpack("4H", digest))

    def acquire(self) -> bool:
        buckets = self._buckets
        buckets.announce_row()
        # Count first, then look: two workers that race may both refuse, but not both admit.
        self._add(1)
        for counter in self._counters:
            if buckets.total(counter) <= self._most:
                return True
        self._add(-1)
        return False

    def release(self) -> None:
        self._add(-1)

    def _add(self, amount: int) -> None:
        own = self._buckets.own_counters
        for counter in self._counters:
            own[counter] += amount


@lru_cache(maxsize=1024)
def _headers(
    unit: bytes, capacity: float, left: int, reset_ms: int
) -> tuple[tuple[bytes, bytes], ...]:
    """Cached, because a caller that is within its limit keeps seeing the same few figures."""
    reset = b"%dms" % reset_ms if reset_ms < 1000 else b"%ds" % math.ceil(reset_ms / 1000)
    return (
        (b"x-ratelimit-limit-" + unit, b"%d" % capacity),
        (b"x-ratelimit-remaining-" + unit, b"%d" % left if left > 0 else b"0"),
        (b"x-ratelimit-reset-" + unit, reset),
    )


class Limit:
    """A rate limit whose bucket has a fixed index in shared memory. API keys use these."""

    __slots__ = (
        *("_bucket", "_clock", "_last_charge", "_rate", "_slack"),
        *("_whole_rate", "_whole_slack", "demand"),
    )

    def __init__(
        self, buckets: Buckets, index: int, per_second: float, burst: float, owner: str = ""
    ) -> None:
        self._set_up(buckets, per_second, burst)
        self._bucket = buckets.cells[index * BUCKET_CELLS : (index + 1) * BUCKET_CELLS]
        # A reload keeps the level of a limit that is unchanged, and of no other.
        signature = zlib.crc32(f"{owner} {per_second} {burst}".encode())
        if self._bucket[_OWNER] != signature:
            self._bucket[_LEVEL], self._bucket[_OWNER] = 0, signature

    def _set_up(self, buckets: Buckets, per_second: float, burst: float) -> None:
        # What was asked for since the last report, granted or not, in seconds of the whole limit.
        self.demand = 0.0
        self._clock = buckets.clock
        self._whole_rate = self._rate = per_second
        self._whole_slack = self._slack = max(burst - 1, 0)
        self._last_charge = 1.0

    @property
    def capacity(self) -> float:
        return self._slack + 1

    def set_share(self, share: float) -> None:
        """Set the fraction of the limit that this gateway may use."""
        if self._rate != self._whole_rate * share:
            self._add(0)  # Drain the time so far at the old rate.
            self._rate, self._slack = self._whole_rate * share, self._whole_slack * share

    def take(self) -> float:
        """Take one. Returns 0, or the seconds until there is one to take."""
        self.demand += 1.0 / self._whole_rate
        level, now = self._level()
        if level > self._slack + 1e-6:
            return (level - self._slack) / self._rate
        self._store(level + 1.0, now)
        return 0.0

    def time_until_room(self) -> float:
        """What `take` would return, without taking."""
        excess = self._level()[0] - self._slack
        return excess / self._rate if excess > 1e-6 else 0.0

    def settle(self, reserved: float, used: float) -> None:
        """Replace an amount that `charge` has added by the one that was really used."""
        self.demand += max(used - reserved, 0) / self._whole_rate
        self._add(used - reserved)

    def wait(self) -> float:
        """For amounts that `charge` adds afterwards: the seconds until the bucket has room."""
        excess = self._level()[0] - self._slack
        if excess <= 0:
            return 0.0
        self.demand += self._last_charge / self._whole_rate
        return excess / self._rate

    def charge(self, amount: float) -> None:
        self.demand += amount / self._whole_rate
        self._last_charge = max(amount, 1.0)
        self._add(amount)

    def headers(self, unit: bytes) -> tuple[tuple[bytes, bytes], ...]:
        """OpenAI's headers: the burst, how much of it is left, and when all of it is back."""
        level, capacity = self._level()[0], self._slack + 1.0
        left = math.floor(capacity - level + 1e-6)
        return _headers(unit, capacity, left, math.ceil(1000.0 * level / self._rate))

    def _add(self, amount: float) -> None:
        level, now = self._level()
        self._store(level + amount, now)

    def _level(self) -> tuple[float, float]:
        """The level now, and the time."""
        # The clock comes last, so that another worker's update is never in the future.
        then, level, now = self._bucket[_TIME], self._bucket[_LEVEL], self._clock()
        level -= (now - then) * self._rate
        return (level if level > 0.0 else 0.0), now

    def _store(self, level: float, now: float) -> None:
        bucket = self._bucket
        bucket[_LEVEL], bucket[_TIME], bucket[_EMPTY_AT] = level, now, now + level / self._rate


class HashedLimit(Limit):
    """A limit for one of any number of addresses or callers, in a set-associative table.

    An owner hashes to a set of eight buckets. If none is its own, it takes over the one that is
    closest to empty. So when the table is full, the least active owners are dropped and start again
    with a full burst. Two owners never share a bucket.
    """

    __slots__ = ("__weakref__", "_owner", "_table")

    def __init__(
        self,
        buckets: Buckets,
        table: "memoryview[float]",
        per_second: float,
        burst: float,
        owner: str,
    ) -> None:
        self._set_up(buckets, per_second, burst)
        self._table = table
        self._owner = fingerprint(f"{owner} {per_second} {burst}".encode())
        self._bucket = self._find()

    def _level(self) -> tuple[float, float]:
        if self._bucket[_OWNER] != self._owner:
            self._bucket = self._find()
        return Limit._level(self)

    def _find(self) -> "memoryview[float]":
        size = _WAYS * BUCKET_CELLS
        start = self._owner % (len(self._table) // size) * size
        ways = self._table[start : start + size]
        owners = ways[_OWNER::BUCKET_CELLS].tolist()
        if self._owner in owners:
            at = owners.index(self._owner) * BUCKET_CELLS
        else:
            empty_at = ways[_EMPTY_AT::BUCKET_CELLS].tolist()
            at = empty_at.index(min(empty_at)) * BUCKET_CELLS
            ways[at + _OWNER], ways[at + _LEVEL] = self._owner, 0
            ways[at + _EMPTY_AT] = self._clock()
        return ways[at : at + BUCKET_CELLS]
