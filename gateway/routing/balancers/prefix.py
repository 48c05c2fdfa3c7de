"""Keeps prompts that start alike on one replica."""

from collections.abc import Sequence

from gateway.routing.balancers.ring import Ring
from gateway.routing.replica import Replica


def pick_by_prefix(ring: Ring, keys: Sequence[bytes]) -> Replica | None:
    return ring.pick(keys[0])
