"""Each replica in turn, passing over those that are full."""

from collections.abc import Callable, Sequence

from ..replica import Replica


class RoundRobin:
    def __init__(self, replicas: Sequence[Replica], random: Callable[[], float]) -> None:
        self._replicas = replicas
        # A random start keeps workers from moving in step.
        self._last = int(random() * len(replicas))

    def pick(self) -> Replica | None:
        for _ in self._replicas:
            self._last = (self._last + 1) % len(self._replicas)
            replica = self._replicas[self._last]
            if replica.inflight < replica.limit:
                return replica
        return None
