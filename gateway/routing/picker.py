"""Chooses the balancer for a request."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

from .balancers.least_load import LeastLoad
from .balancers.multiplex import Multiplexer
from .balancers.prefix import PrefixAffinity
from .balancers.ring import Ring
from .balancers.round_robin import RoundRobin
from .context import RoutingContext
from .replica import Replica


class Hints(Protocol):
    model_id: str
    session_id: str
    affinity: tuple[bytes, ...]


class Picker:
    """Made anew when a deployment's replicas change."""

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
            RoundRobin(replicas, context.random).pick
            if balance == "round-robin"
            else LeastLoad(replicas, *context.locality, context.random).pick
        )

    def pick(self, hints: Hints) -> Replica | None:
        if self._sticky and hints.session_id:
            return self._ring.pick(hints.session_id.encode())
        if hints.model_id:
            in_turn = self._balance == "round-robin"
            return self._multiplexer.pick(self._replicas, hints.model_id, in_turn)
        if hints.affinity and self._balance == "prefix":
            return self._prefixes.pick(hints.affinity)
        return self._spread()

    @cached_property
    def _prefixes(self) -> PrefixAffinity:
        return PrefixAffinity(self._ring)

    @cached_property
    def _ring(self) -> Ring:
        return Ring(self._replicas)
