"""Keeps prompts that start alike on one replica, for as long as that one is not the busiest by far.

A request has two keys: that of the prefix it shares with others, and that of its conversation.
It spills by the second, so a popular prefix spreads evenly and each conversation still has a home.
"""

import math
from collections import Counter, deque
from collections.abc import Sequence

from ..replica import Replica
from .least_load import least_loaded
from .ring import Ring

# Tighter than for sessions, because one system prompt may be all of the traffic.
_LOAD_FACTOR = 1.15
_SLACK = 1.5
# Requests remembered for each replica. A prefix with 1.5 times that many of them is popular.
_RECENT, _POPULAR = 32, 48


class PrefixAffinity:
    """Gives no home to a prefix that has far more than one replica's share of a busy deployment.

    Every worker would fill that home to the bound, before it hears what the others have sent.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._recent = deque[bytes]()
        self._counts = Counter[bytes]()

    def pick(self, keys: Sequence[bytes]) -> Replica | None:
        replicas = self._ring.replicas
        spreads = self._counts[keys[0]] > _POPULAR and sum(r.load for r in replicas) >= len(
            replicas
        )
        replica = pick_by_prefix(self._ring, keys[-1:] if spreads else keys)
        if replica is not None:
            self._remember(keys[0])
        return replica

    def _remember(self, key: bytes) -> None:
        self._recent.append(key)
        self._counts[key] += 1
        if len(self._recent) > _RECENT * len(self._ring.replicas):
            oldest = self._recent.popleft()
            self._counts[oldest] -= 1
            if not self._counts[oldest]:
                del self._counts[oldest]


def pick_by_prefix(ring: Ring, keys: Sequence[bytes]) -> Replica | None:
    usable = [replica for replica in ring.replicas if replica.usable]
    if not usable:
        return None
    mean = sum(replica.load for replica in usable) / len(usable)
    bound = max(_LOAD_FACTOR * mean, mean + _SLACK)
    home = next(ring.walk(keys[0]))
    if home.inflight < home.limit and home.load < bound:
        return home
    # Other workers' load is old news, and chance in it must not move a conversation.
    bound += math.sqrt(sum(replica.others for replica in usable) / len(usable))
    for replica in ring.walk(keys[-1]):
        if replica.inflight < replica.limit and replica.load < bound:
            return replica
    return least_loaded(usable)
