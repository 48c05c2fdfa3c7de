"""Consistent hashing with bounded load.

A key belongs to the first replica after it on a ring. The ring depends on replica ids alone, so
separate gateways agree without talking. A replica that is well above the mean load is passed over.
"""

import hashlib
import struct
from bisect import bisect
from collections.abc import Iterator, Sequence

from ..replica import Replica
from .least_load import least_loaded

_POINTS = struct.Struct(">256I")
_LOAD_FACTOR = 1.25
# Without some slack, two overlapping requests on a quiet deployment would break affinity.
_SLACK = 4


def stable_hash(key: bytes) -> int:
    """32 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=4).digest(), "big")


class Ring:
    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        points = sorted(
            (point, replica.id, replica)
            for replica in replicas
            for point in _POINTS.unpack(hashlib.shake_128(replica.id.encode()).digest(_POINTS.size))
        )
        self._points = [point for point, _, _ in points]
        self._owners = [replica for _, _, replica in points]

    def walk(self, key: bytes) -> Iterator[Replica]:
        """Every replica once, in this key's order of preference."""
        index = bisect(self._points, stable_hash(key))
        seen: set[Replica] = set()
        while len(seen) < len(self.replicas):
            replica = self._owners[index % len(self._owners)]
            index += 1
            if replica not in seen:
                seen.add(replica)
                yield replica

    def pick(self, key: bytes) -> Replica | None:
        loads = [r.load for r in self.replicas if r.usable]
        if not any(r.inflight < r.limit for r in self.replicas):
            return None
        bound = _LOAD_FACTOR * sum(loads) / len(loads) + _SLACK
        for replica in self.walk(key):
            if replica.inflight < replica.limit and replica.load < bound:
                return replica
        return least_loaded(self.replicas)
