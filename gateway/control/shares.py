"""Divides each rate limit among gateways, by what each is asked for."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence

# By limit, as a fraction of it: 2 means that the gateway is asked for twice the whole limit.
Demand = Mapping[str, float]

# Never handed out by demand, so that a gateway that was idle can serve until its share catches up.
_RESERVE = 0.04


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
