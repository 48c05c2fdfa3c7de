"""A bound on one caller's open requests, across a gateway's workers.

Each worker counts in a row that only it writes, so no update is lost and a dead worker's share can
be wiped. A row is a counting Bloom filter: a caller has a few counters, and the least is its count.
"""

import hashlib
import struct

from gateway.base.shared import Buckets


class Concurrency:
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
