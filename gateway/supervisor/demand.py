"""What a gateway's clients ask of each rate limit, from which the bridge works out its share."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping

from gateway.config.callers import TOKEN_LIMITS, Key

_MEMORY = 0.5  # how much of the demand so far counts in the next report
# Callers with tokens come in any number, so only the busiest share their limits.
MAX_TOKEN_LIMITS = 2000
_IDLE = 0.01


class Demand:
    def __init__(self) -> None:
        self.recent: dict[str, float] = {}
        self._asked = Counter[str]()

    def add(self, asked: Mapping[str, float]) -> None:
        self._asked.update(asked)

    def turn(self, keys: Iterable[Key]) -> None:
        """Called at a steady interval."""

        def level(name: str) -> float:
            return round(_MEMORY * self.recent.get(name, 0) + self._asked[name], 3)

        known = (name for name in {*self.recent, *self._asked} if name.startswith(TOKEN_LIMITS))
        busy = heapq.nlargest(MAX_TOKEN_LIMITS, (n for n in known if level(n) > _IDLE), key=level)
        of_keys = [name for key in keys for name in key.limit_names()]
        self.recent = {name: level(name) for name in (*of_keys, *busy)}
        self._asked.clear()
