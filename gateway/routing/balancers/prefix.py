"""Keeps prompts that start alike on one replica, for as long as that one is not the busiest by far.

A request has two keys: that of the prefix it shares with others, and that of its conversation.
It spills by the second, so a popular prefix spreads evenly and each conversation still has a home.
"""

import math
from collections.abc import Sequence

from ..replica import Replica
from .least_load import least_loaded
from .ring import Ring

# Tighter than for sessions, because one system prompt may be all of the traffic.
_LOAD_FACTOR = 1.15
_SLACK = 1.5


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
