"""Ways to choose a replica.

Every balancer returns a replica with room whenever there is one. So a deployment's queue is
non-empty only while all its replicas are full, and one queue can serve all kinds of request.
The exception is `ServeRing`, whose sessions wait for their own replicas while others pass them.
"""

import math
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

from .replica import Replica, RoutingContext, least_loaded
from .ring import Ring, stable_hash

_NEAR_ADVANTAGE = 1.1  # how much busier a near replica may be than a far one, and still win

_MEMORY_SECONDS = 10.0  # how long a worker remembers where it sent a model
_MAX_REMEMBERED = 256
# LLM servers never fill up, so one also counts as busy this far above twice the lowest load.
_BUSY_MARGIN = 16

# The load bound for prefixes is tighter than for sessions: one system prompt may be all traffic.
_LOAD_FACTOR = 1.15
_SLACK = 1.5
# An agent's session has a long prompt in its replica's cache, so it never leaves one this quiet.
_QUIET_LOAD = 6
# Sessions are long, so a few too many overload a replica for longer. They get less of a margin.
_SESSION_NOISE = 0.75
_RECENT = 32  # requests that are remembered, for each replica
_POPULAR = 48  # a prefix is popular if more of the remembered requests than this have it


@dataclass(slots=True)
class _TwoChoices:
    """The less loaded of two random replicas."""

    _replicas: tuple[Replica, ...]
    _random: Callable[[], float]

    def pick(self) -> Replica | None:
        tier = self._replicas
        count = len(tier)
        if count == 1:
            return tier[0] if tier[0].inflight < tier[0].limit else None
        index = int(self._random() * count)
        first, second = tier[index], tier[index - 1 - int(self._random() * (count - 1))]
        if first.inflight >= first.limit:
            return second if second.inflight < second.limit else least_loaded(tier)
        if second.inflight < second.limit and (
            second.inflight + second.others < first.inflight + first.others
        ):
            return second
        return first


@dataclass(slots=True)
class _NearestFirst:
    """The nearest tier's candidate wins, unless it is clearly busier than a farther one.

    Preferring it whenever it has room would send it everything, as a model server never fills up.
    """

    _tiers: list[_TwoChoices]

    def pick(self) -> Replica | None:
        best = None
        for tier in self._tiers:
            candidate = tier.pick()
            if best is None or (candidate and best.load > _NEAR_ADVANTAGE * candidate.load):
                best = candidate
        return best


def least_load_balancer(
    replicas: Sequence[Replica], node: str | None, zone: str | None, random: Callable[[], float]
) -> _TwoChoices | _NearestFirst:
    """It compares two random replicas in each tier: this node, this zone and elsewhere."""
    on_node = [r for r in replicas if node and r.node == node]
    in_zone = [r for r in replicas if zone and r.zone == zone and not (node and r.node == node)]
    near = {*on_node, *in_zone}
    far = [r for r in replicas if r not in near]
    tiers = [_TwoChoices(tuple(tier), random) for tier in (on_node, in_zone, far) if tier]
    return tiers[0] if len(tiers) == 1 else _NearestFirst(tiers)


class Multiplexer:
    """Picks a replica that holds the request's model or, if those are busy, has the fewest models.

    The table learns late that a model was loaded, so the worker also remembers where it has just
    sent each model. Ties are broken by hash, so that separate workers make the same first choice.
    """

    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._sent: dict[tuple[str, str], float] = {}  # by replica id and model, oldest first
        self._counters: dict[str, int] = {}  # by model, for round robin

    def pick(
        self, replicas: Sequence[Replica], model: str, round_robin: bool = False
    ) -> Replica | None:
        idlest = least_loaded(replicas)
        if idlest is None:
            return None
        self._forget_old()
        busy = 2 * idlest.load + _BUSY_MARGIN
        free = [r for r in replicas if r.inflight < r.limit and r.load < busy]
        holders = [r for r in free if model in r.models or (r.id, model) in self._sent]
        if round_robin and len(holders) > 1:
            chosen = holders[self._count(model) % len(holders)]
        else:
            chosen = least_loaded(holders) or self._emptiest(free, model)
        if model not in chosen.models:
            self._sent.setdefault((chosen.id, model), self._clock())
        return chosen

    def _count(self, model: str) -> int:
        count = self._counters[model] = self._counters.pop(model, 0) + 1
        if len(self._counters) > _MAX_REMEMBERED:
            del self._counters[next(iter(self._counters))]
        return count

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


class PrefixAffinity:
    """Sends prompts that start alike to one replica, unless that one is well above the mean load.

    A request has two keys: one for the prefix that it shares with others, and one for its
    conversation. Overflow is hashed by the second, so it spreads evenly and a conversation stays on
    one replica. On a busy deployment, a very popular prefix is hashed by conversation from the
    start. Otherwise every worker would overload its replica before hearing what the others sent.
    """

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._recent = deque[bytes]()
        self._counts = Counter[bytes]()

    def pick(self, keys: Sequence[bytes]) -> Replica | None:
        replicas = self._ring.replicas
        is_popular = self._counts[keys[0]] > _POPULAR
        spreads = is_popular and sum(r.load for r in replicas) >= len(replicas)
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


def pick_by_prefix(ring: Ring, keys: Sequence[bytes], is_session: bool = False) -> Replica | None:
    usable = [replica for replica in ring.replicas if replica.usable]
    if not usable:
        return None
    mean = sum(replica.load for replica in usable) / len(usable)
    bound = max(_LOAD_FACTOR * mean, mean + _SLACK, _QUIET_LOAD if is_session else 0)
    home = next(ring.walk(keys[0]))
    if home.inflight < home.limit and home.load < bound:
        return home
    # Other workers' load is stale and noisy. This keeps the noise from moving a conversation.
    noise = math.sqrt(sum(replica.others for replica in usable) / len(usable))
    bound += _SESSION_NOISE * noise if is_session else noise
    for replica in ring.walk(keys[-1]):
        if replica.inflight < replica.limit and replica.load < bound:
            return replica
    return least_loaded(usable)


class RoundRobin:
    """Each replica in turn, passing over those that are full."""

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


class Hints(Protocol):
    model_id: str
    session_id: str
    home: str  # the id of the only replica that may serve the request, if it has one
    affinity: tuple[bytes, ...]


class Picker:
    """Chooses the balancer for each request. It is made anew when the replicas change."""

    # `__dict__` is for the cached properties.
    __slots__ = ("__dict__", "_balance", "_multiplexer", "_replicas", "_spread", "_sticky")

    def __init__(
        self,
        replicas: Sequence[Replica],
        balance: str,
        context: RoutingContext,
        multiplexer: Multiplexer,
    ) -> None:
        self._replicas = replicas
        self._balance = balance
        self._sticky = balance in ("session", "prefix")
        self._multiplexer = multiplexer
        self._spread = (
            RoundRobin(replicas, context.random)
            if balance == "round-robin"
            else least_load_balancer(replicas, *context.locality, context.random)
        )

    def pick(self, hints: Hints) -> Replica | None:
        if self._sticky and hints.session_id:
            return self._pick_for_session(hints)
        if hints.model_id:
            round_robin = self._balance == "round-robin"
            return self._multiplexer.pick(self._replicas, hints.model_id, round_robin)
        if hints.affinity and self._balance == "prefix":
            return self._prefixes.pick(hints.affinity)
        # Only a request for a model has both, and its session's prompt is in one replica's cache.
        if hints.affinity and hints.session_id and self._balance == "least-load":
            return self._pick_for_session(hints)
        return self._spread.pick()

    def _pick_for_session(self, hints: Hints) -> Replica | None:
        key = hints.session_id.encode()
        if hints.affinity:
            return pick_by_prefix(self._ring, (key,), is_session=True)
        return self._ring.pick(key)

    @cached_property
    def _prefixes(self) -> PrefixAffinity:
        return PrefixAffinity(self._ring)

    @cached_property
    def _ring(self) -> Ring:
        return Ring(self._replicas)
