"""Consistent hashing: ours, with bounded load, and one that agrees with Ray's.

A key belongs to the first replica after it on a ring. The ring depends on replica ids alone, so
separate gateways agree without talking.
"""

import hashlib
import heapq
import struct
from array import array
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .replica import Replica, least_loaded

_POINTS = struct.Struct(">256I")
_LOAD_FACTOR = 1.25
# Without some slack, two overlapping requests on a quiet deployment would break affinity.
_SLACK = 4
_SERVE_SEED = 0xF9B4CA77


def stable_hash(key: bytes) -> int:
    """32 bits that are the same in every process."""
    return int.from_bytes(hashlib.blake2b(key, digest_size=4).digest(), "big")


def _points_of(replica_id: str) -> Sequence[int]:
    points = sorted(_POINTS.unpack(hashlib.shake_128(replica_id.encode()).digest(_POINTS.size)))
    # The first point again, one turn later, for keys that lie after the last.
    return array("Q", [*points, points[0] + 2**32])


class Ring:
    """Passes over a replica that is well above the mean load.

    Each replica keeps its own points, so a change of one replica leaves nothing to rebuild.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self.replicas = replicas
        for replica in replicas:
            replica.ring_points = replica.ring_points or _points_of(replica.id)

    def walk(self, key: bytes) -> Iterator[Replica]:
        """Every replica once, in this key's order of preference."""
        start = stable_hash(key)
        ahead = [(r.ring_points[bisect(r.ring_points, start)], r.id, r) for r in self.replicas]
        heapq.heapify(ahead)
        while ahead:
            yield heapq.heappop(ahead)[-1]

    def pick(self, key: bytes) -> Replica | None:
        loads = [r.load for r in self.replicas if r.usable]
        if not any(r.inflight < r.limit for r in self.replicas):
            return None
        bound = _LOAD_FACTOR * sum(loads) / len(loads) + _SLACK
        for replica in self.walk(key):
            if replica.inflight < replica.limit and replica.load < bound:
                return replica
        return least_loaded(self.replicas)


class RingLayout(NamedTuple):
    replicas: tuple[str, ...]  # all that Serve lists, by id
    points: int  # for each replica
    successors: int  # how many other replicas a session may use when its own is full


class ServeRing:
    """Gives a session the replicas that Ray's `ConsistentHashRouter` does, and no others."""

    def __init__(self, layout: RingLayout) -> None:
        # Imported late, because replicas load this module, and an older Ray does not install it.
        from mmh3 import hash64

        self.layout = layout
        self._hash = partial(hash64, seed=_SERVE_SEED, signed=False)
        owners = {
            self._hash(f"{id}:{number}".encode())[0]: id
            for id in layout.replicas
            for number in range(layout.points)
        }
        self._points = sorted(owners)
        self._owners = [owners[point] for point in self._points]
        self._home_count = min(1 + layout.successors, len(layout.replicas))

    def homes(self, session: str) -> Iterator[str]:
        """The ids of the replicas that may serve this session, the best first."""
        position = bisect(self._points, self._hash(session.encode())[0])
        found: set[str] = set()
        while len(found) < self._home_count:
            owner = self._owners[position % len(self._owners)]
            position += 1
            if owner not in found:
                found.add(owner)
                yield owner

    def admits(self, session: str, replica_id: str) -> bool:
        """A request with no session may go anywhere."""
        return not session or replica_id in self.homes(session)
