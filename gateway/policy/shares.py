"""Divides each rate limit among gateways, in proportion to what each is asked for."""

from collections import Counter
from collections.abc import Mapping, Sequence

Demand = Mapping[str, float]

# Spread evenly, so that a gateway that was idle can serve until its share catches up.
_RESERVE = 0.04


def divide(demands: Sequence[Demand]) -> list[dict[str, float]]:
    """Each gateway's shares of the limits that it has. One limit's shares add up to 1."""
    holders = Counter(name for demand in demands for name in demand)
    totals = {name: sum(demand.get(name, 0) for demand in demands) for name in holders}
    return [
        {
            name: _RESERVE / holders[name] + (1 - _RESERVE) * asked / totals[name]
            if totals[name]
            else 1 / holders[name]
            for name, asked in demand.items()
        }
        for demand in demands
    ]
