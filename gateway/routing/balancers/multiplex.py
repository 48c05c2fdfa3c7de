"""A replica that holds the request's model; when those are busy, the one with the fewest models.

The table learns of a loaded model a moment late, so the worker also remembers where it has just
sent each model. Ties are broken by hash, so that separate workers make the same first choice.
"""

from collections.abc import Callable, Sequence

from ..replica import Replica
from .least_load import least_loaded
from .ring import stable_hash

_MEMORY_SECONDS = 10.0
_MAX_REMEMBERED = 256
# LLM servers have no real capacity limit. A holder this far ahead of the idlest is busy too.
_BUSY_MARGIN = 16


class Multiplexer:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sent: dict[tuple[str, str], float] = {}  # by replica id and model, oldest first
        self._turns: dict[str, int] = {}  # by model, for round robin

    def pick(
        self, replicas: Sequence[Replica], model: str, in_turn: bool = False
    ) -> Replica | None:
        """With `in_turn`, a model's holders take turns. Otherwise the least loaded one wins."""
        idlest = least_loaded(replicas)
        if idlest is None:
            return None
        self._forget_old()
        busy = 2 * idlest.load + _BUSY_MARGIN
        free = [r for r in replicas if r.inflight < r.limit and r.load < busy]
        holders = [r for r in free if model in r.models or (r.id, model) in self._sent]
        if in_turn and len(holders) > 1:
            chosen = holders[self._next_turn(model) % len(holders)]
        else:
            chosen = least_loaded(holders) or self._emptiest(free, model)
        if model not in chosen.models:
            self._sent.setdefault((chosen.id, model), self._clock())
        return chosen

    def _next_turn(self, model: str) -> int:
        turn = self._turns[model] = self._turns.pop(model, 0) + 1
        if len(self._turns) > _MAX_REMEMBERED:
            del self._turns[next(iter(self._turns))]
        return turn

    def _emptiest(self, replicas: Sequence[Replica], model: str) -> Replica:
        held = {replica.id: set(replica.models) for replica in replicas}
        for replica_id, sent_model in self._sent:
            if replica_id in held:
                held[replica_id].add(sent_model)
        return min(replicas, key=lambda r: (len(held[r.id]), stable_hash((r.id + model).encode())))

    def _forget_old(self) -> None:
        cutoff = self._clock() - _MEMORY_SECONDS
        while self._sent:
            oldest, sent_at = next(iter(self._sent.items()))
            if sent_at > cutoff and len(self._sent) < _MAX_REMEMBERED:
                return
            del self._sent[oldest]
