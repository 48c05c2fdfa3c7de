"""Power of two choices: on this node first, then in this zone, then anywhere."""

from collections.abc import Callable, Sequence
from operator import attrgetter

from ..replica import Replica

_load = attrgetter("load")


def least_loaded(replicas: Sequence[Replica]) -> Replica | None:
    return min((r for r in replicas if r.inflight < r.limit), key=_load, default=None)


class LeastLoad:
    def __init__(
        self,
        replicas: Sequence[Replica],
        node: str | None,
        zone: str | None,
        random: Callable[[], float],
    ) -> None:
        self._random = random
        on_node = [r for r in replicas if node and r.node == node]
        in_zone = [r for r in replicas if zone and r.zone == zone and not (node and r.node == node)]
        near = {*on_node, *in_zone}
        far = [r for r in replicas if r not in near]
        self._tiers = [tier for tier in (on_node, in_zone, far) if tier]

    def pick(self) -> Replica | None:
        for tier in self._tiers:
            count = len(tier)
            if count == 1:
                only = tier[0]
                if only.inflight < only.limit:
                    return only
                continue
            index = int(self._random() * count)
            first, second = tier[index], tier[index - 1 - int(self._random() * (count - 1))]
            if second.inflight + second.others < first.inflight + first.others:
                first, second = second, first
            if first.inflight < first.limit:
                return first
            if second.inflight < second.limit:
                return second
            if replica := least_loaded(tier):
                return replica
        return None
