"""Shares each rate limit among the gateways, by how much of it their clients ask for.

Each supervisor reports its demand to the bridge twice a second. The bridge divides every limit,
and sends each gateway its shares with the next heartbeat.
"""

import heapq
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from gateway.config.schema import JWT_LIMITS, Key

# By limit, as a fraction of it: 2 means that the gateway is asked for twice the whole limit.
Demand = Mapping[str, float]

# This part of a limit is always spread evenly, so that a gateway that was idle can serve at once.
_RESERVE = 0.04
_DECAY = 0.5  # how much of the demand so far counts in the next report
# There may be any number of callers with tokens, so only the busiest have their limits shared.
MAX_JWT_LIMITS = 2000
_IDLE = 0.01


class DemandMeter:
    """One gateway's demand, as a moving sum of what its workers report."""

    def __init__(self) -> None:
        self.recent: dict[str, float] = {}
        self._asked = Counter[str]()

    def add(self, asked: Mapping[str, float]) -> None:
        self._asked.update(asked)

    def advance(self, keys: Iterable[Key]) -> None:
        """Fold the latest reports into `recent`. Call this at a steady interval."""

        def level(name: str) -> float:
            return round(_DECAY * self.recent.get(name, 0) + self._asked[name], 3)

        known = (name for name in {*self.recent, *self._asked} if name.startswith(JWT_LIMITS))
        busy = heapq.nlargest(MAX_JWT_LIMITS, (n for n in known if level(n) > _IDLE), key=level)
        of_keys = [name for key in keys for name in key.limit_names()]
        self.recent = {name: level(name) for name in (*of_keys, *busy)}
        self._asked.clear()


def checked(demand: Demand) -> Demand:
    """Raises for a report that would spoil the other gateways' shares."""
    if not all(0 <= asked < math.inf for asked in demand.values()):
        raise ValueError("a demand is not a finite, positive number")
    return demand


def divide(demands: Sequence[Demand]) -> list[dict[str, float]]:
    """Each gateway's shares of the limits that it has. One limit's shares add up to 1."""
    holders = Counter(name for demand in demands for name in demand)
    totals = {name: sum(demand.get(name, 0) for demand in demands) for name in holders}

    def share(name: str, asked: float) -> float:
        # What nobody asks for is spread evenly: the next request may arrive anywhere.
        used = min(totals[name], 1 - _RESERVE)
        return (1 - used) / holders[name] + (used * asked / totals[name] if asked else 0)

    return [{name: share(name, asked) for name, asked in demand.items()} for demand in demands]
